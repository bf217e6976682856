//! How a handler says that a job did not succeed.

use std::{error::Error, fmt, time::Duration};

use popq_protocol::{MessageId, limits};

use crate::Message;

/// What is to become of a job.
#[derive(Clone, Debug)]
pub enum Verdict {
    Ack {
        sends: Vec<(String, Message)>,
        result: Option<bytes::Bytes>,
    },
    Nack {
        error: String,
        delay: Option<Duration>,
    },
    Reject {
        error: String,
    },
    Release {
        delay: Duration,
    },
    PauseKey(Duration),
    /// The lease is lost, or its message was dropped.
    Lost,
}

impl Verdict {
    pub const ACK: Self = Self::Ack { sends: Vec::new(), result: None };
    pub const RELEASE: Self = Self::Release { delay: Duration::ZERO };

    /// Whether it is an ack with no sends and no result, which can share a request with others or ride on a pop.
    pub fn is_plain_ack(&self) -> bool {
        matches!(self, Self::Ack { sends, result: None } if sends.is_empty())
    }

    pub fn nack(error: impl fmt::Display) -> Self {
        Self::Nack { error: error.to_string(), delay: None }
    }
}

/// Why a job did not succeed, and what should become of it.
///
/// `?` makes one from any error or text. That nacks the job with the text of the error and its
/// sources, so it is retried after the group's backoff. A [`DecodeError`] rejects it instead.
#[derive(Clone, Debug)]
pub struct JobError(Box<Failure>);

#[derive(Clone, Debug)]
struct Failure {
    verdict: Verdict,
    /// The one job of a batch that is to blame.
    culprit: Option<MessageId>,
}

impl JobError {
    fn new(verdict: Verdict) -> Self {
        Self(Box::new(Failure { verdict, culprit: None }))
    }

    /// The attempt failed, and the next should come after `delay` (at most 30 days).
    pub fn retry_after(delay: Duration, error: impl fmt::Display) -> Self {
        Self::new(Verdict::Nack { error: error.to_string(), delay: Some(delay.min(limits::MAX_DELAY)) })
    }

    /// It is not yet time: the job comes back after `delay` (at most 30 days), with no attempt counted.
    pub fn snooze(delay: Duration) -> Self {
        Self::new(Verdict::Release { delay: delay.min(limits::MAX_DELAY) })
    }

    /// The job's key must rest for `pause` (at most 30 days), as after an HTTP 429. Until then the key gets no new
    /// lease, and this worker gives back the jobs of it that it has popped ahead. Other keys go on.
    /// This job stays first in its key, with no attempt counted.
    /// A job without a key is snoozed.
    pub fn pause_key(pause: Duration) -> Self {
        Self::new(Verdict::PauseKey(pause.min(limits::MAX_DELAY)))
    }

    /// No attempt can succeed: the message becomes a dead letter now.
    pub fn reject(error: impl fmt::Display) -> Self {
        Self::new(Verdict::Reject { error: error.to_string() })
    }

    /// Jobs that only shared a batch with the culprit are given back.
    pub(super) fn verdict_on(&self, job: MessageId) -> Verdict {
        if self.0.culprit.is_some_and(|culprit| culprit != job) {
            Verdict::RELEASE
        } else {
            self.0.verdict.clone()
        }
    }

    /// For a handler that was given these jobs. If it blames none of them, it holds for all.
    pub(super) fn among(mut self, mut jobs: impl Iterator<Item = MessageId>) -> Self {
        self.0.culprit = self.0.culprit.filter(|&culprit| jobs.any(|job| job == culprit));
        self
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for JobError {
    fn from(error: E) -> Self {
        const MAX_SOURCES: usize = 16;
        let (error, mut text, mut culprit) = (error.into(), String::new(), None);
        for cause in std::iter::successors(Some(&*error as &(dyn Error + 'static)), |&cause| cause.source())
            .take(MAX_SOURCES)
        {
            culprit = culprit.or(cause.downcast_ref::<Undecodable>().map(|undecodable| undecodable.id));
            let part = cause.to_string();
            if !text.contains(&part) {
                text = if text.is_empty() { part } else { format!("{text}: {part}") };
            }
        }
        let verdict = if culprit.is_some() { Verdict::Reject { error: text } } else { Verdict::nack(text) };
        Self(Box::new(Failure { verdict, culprit }))
    }
}

/// A job's body is not what its handler expects. No retry can mend that, so a handler that returns
/// this, even inside another error, rejects the job.
#[derive(Debug)]
pub struct DecodeError(Undecodable);

/// It is the source of a [`DecodeError`], because wrappers such as anyhow's hide the type of the
/// error that they hold, but not of its sources.
#[derive(Debug)]
struct Undecodable {
    id: MessageId,
    cause: String,
}

impl DecodeError {
    pub(super) fn new(id: MessageId, cause: impl fmt::Display) -> Self {
        Self(Undecodable { id, cause: cause.to_string() })
    }
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the body cannot be decoded")
    }
}

impl Error for DecodeError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

impl fmt::Display for Undecodable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl Error for Undecodable {}
