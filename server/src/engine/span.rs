//! Spans: how leases, retries and dead letters refer to messages in the log.

use crate::store::{
    keys::{LogId, QueueId},
    rows::Span,
};

impl Span {
    pub fn new(log: LogId, offset: u64, count: u32) -> Self {
        Self { queue: log.queue.0.into(), priority: log.priority.into(), offset, count, ..Default::default() }
    }

    pub fn log(&self) -> LogId {
        LogId { queue: QueueId(self.queue as u16), priority: self.priority as u8 }
    }

    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.count)
    }

    /// Without its first `count` messages.
    pub fn after(self, count: u32) -> Self {
        Self { offset: self.offset + u64::from(count), count: self.count - count, ..self }
    }

    /// A span for each of its messages.
    pub fn singles(self) -> impl Iterator<Item = Self> {
        (self.offset..self.end()).map(move |offset| Self { offset, count: 1, ..self })
    }

    /// Whether a group that allows `max_attempts` allows no attempt after this one.
    pub fn is_last_attempt(&self, max_attempts: u32) -> bool {
        max_attempts != 0 && self.attempt >= max_attempts
    }

    /// Whether it may be what killed a worker, and one more such death would be blamed on it for good.
    pub fn is_suspect(&self, max_attempts: u32) -> bool {
        self.revives > 0 && self.is_last_attempt(max_attempts)
    }

    pub fn is_continued_by(&self, next: &Self) -> bool {
        let fate =
            |span: &Self| (span.log(), span.attempt, span.revives, span.fresh, span.claims, span.spent);
        self.end() == next.offset && fate(self) == fate(next)
    }

    /// Joins each span to the one before it, where it continues that one.
    pub fn joined(spans: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut joined: Vec<Self> = Vec::new();
        for span in spans {
            match joined.last_mut() {
                Some(last) if last.is_continued_by(&span) => {
                    last.count += span.count;
                }
                _ => joined.push(span),
            }
        }
        joined
    }
}
