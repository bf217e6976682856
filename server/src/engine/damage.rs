//! Naming damage in a log, and getting past it.

use std::{ops::Range, sync::Arc};

use super::{Run, catalog::Topic, heads::Heads, log::Log};
use crate::store::{
    Rows, StoreError,
    keys::{GroupId, LogId, RunId},
    rows::Span,
};

/// The most damaged rows and blocks that one slice gets past.
const PROBES: usize = 1024;

pub fn missing() -> StoreError {
    StoreError::Damaged("no row holds it".into())
}

pub fn place(topic: &str, log: LogId, offsets: Range<u64>) -> String {
    let priority = if log.priority > 0 { format!(", priority {}", log.priority) } else { String::new() };
    let offsets = match offsets.end - offsets.start {
        1 => format!("offset {}", offsets.start),
        _ => format!("offsets {} to {}", offsets.start, offsets.end - 1),
    };
    format!("topic {topic:?}, queue {}{priority}, {offsets}", log.queue.0)
}

/// Says which messages the damage is in.
pub fn named(error: StoreError, topic: &str, log: LogId, offsets: Range<u64>) -> StoreError {
    match error {
        StoreError::Damaged(fault) => StoreError::Damaged(format!("{}: {fault}", place(topic, log, offsets))),
        other => other,
    }
}

/// How many of `offsets`, from the first, are in runs whose header cannot be read: all of those, or
/// a slice. Gives the offset after them. `log` is any run of their log.
pub fn unreadable_until(rows: &Rows, log: RunId, offsets: Range<u64>) -> Result<u64, StoreError> {
    let mut offset = offsets.start;
    for _ in 0..PROBES {
        offset = match Run::scan(rows, RunId { end: offset + 1, ..log }, 1).map(|mut runs| runs.pop()) {
            Ok(Some((_, Ok(run)))) => return Ok(run.offsets().start.clamp(offset, offsets.end)),
            Ok(Some((id, Err(_)))) => id.end,
            Ok(None) => offsets.end,
            Err(StoreError::Damaged(_)) => past_block(rows, log, offset..offsets.end),
            Err(other) => return Err(other),
        };
        if offset >= offsets.end {
            return Ok(offsets.end);
        }
    }
    Ok(offset)
}

/// RocksDB cannot read the block that the first of `offsets` leads to. Gives the next that leads elsewhere.
fn past_block(rows: &Rows, log: RunId, offsets: Range<u64>) -> u64 {
    let fails = |offset: u64| Run::scan(rows, RunId { end: offset + 1, ..log }, 1).is_err();
    let (mut bad, mut step) = (offsets.start, 1);
    while bad + step < offsets.end && fails(bad + step) {
        (bad, step) = (bad + step, step * 2);
    }
    let mut good = offsets.end.min(bad + step);
    while bad + 1 < good {
        let middle = bad.midpoint(good);
        if fails(middle) { bad = middle } else { good = middle }
    }
    good
}

/// Whether the group can read the header of the span's message.
pub fn is_readable(rows: &Rows, group: GroupId, span: Span) -> bool {
    let in_log = Run::scan(rows, RunId::new(group.topic, span.log(), span.offset + 1), 1);
    matches!(in_log.as_deref(), Ok([(_, Ok(run))]) if run.offsets().contains(&span.offset))
        || matches!(Run::get(rows, RunId::kept(group, span.log(), span.offset)), Ok(Some(_)))
}

impl Log {
    /// The first of `offsets` whose header can be read, with its run, unless there is none or it is too far.
    pub fn first_readable(
        &mut self,
        rows: &mut Rows,
        topic: &Topic,
        log: LogId,
        offsets: Range<u64>,
    ) -> Result<Option<(u64, Arc<Run>)>, StoreError> {
        let mut offset = offsets.start;
        for _ in 0..2 {
            match (offset < offsets.end)
                .then(|| self.run_of(rows, topic, Span::new(log, offset, 1)))
                .transpose()
            {
                Err(StoreError::Damaged(_)) => {
                    offset = unreadable_until(rows, RunId::new(topic.id, log, 0), offset..offsets.end)?
                }
                read => return Ok(read?.map(|run| (offset, run))),
            }
        }
        Ok(None)
    }
}

impl Heads<'_> {
    /// Counts the log's first messages as damaged if their header is, so that those behind them flow.
    /// Says whether there were any.
    pub fn pass_damage(&mut self, log: LogId) -> Result<bool, StoreError> {
        let progress = self.group.progress(log);
        let redriven = progress.first_redriven(self.rows)?.map(|redrive| (redrive.span, true));
        let first = progress.head(self.rows, self.topic.tail(log))?.map(|span| (span, false));
        for (span, is_redriven) in first.into_iter().chain(redriven) {
            let Err(error @ StoreError::Damaged(_)) =
                self.log.run_for(self.rows, self.topic, self.group.id, span)
            else {
                continue;
            };
            let end = match self.topic.has_trimmed(span) {
                true => span.offset + 1,
                false => {
                    unreadable_until(self.rows, RunId::new(self.topic.id, log, 0), span.offset..span.end())?
                }
            };
            let count @ 1.. = (end - span.offset) as u32 else { continue };
            let progress = self.group.progress(log);
            if is_redriven {
                progress.take_redriven(self.rows, false)
            } else {
                // Whether they are on the tally cannot be told any more, so it is made anew.
                drop(progress.take_outlook());
                progress.take(self.rows, count)
            }
            self.group.counts.damaged += u64::from(count);
            if span.claims {
                // Its key is not known, so all are looked at.
                self.group.loosen();
            }
            let (group, place) =
                (&self.group.settings.name, place(&self.topic.settings.name, log, span.offset..end));
            tracing::error!(%error, "group {group:?} passes over {place}; `popq verify` says what else is damaged");
            return Ok(true);
        }
        Ok(false)
    }
}
