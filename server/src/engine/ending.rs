//! Where a message goes when its lease ends.

use std::time::Duration;

use super::{
    Engine, Now, Tick,
    catalog::{Group, Topic},
    forget::Forget,
    leases::{Checkpoint, Unleased},
    retries::backoff,
};
use crate::store::{
    Rows, keys,
    rows::{self, Outcome, Span},
};

/// A message's first revives make it ready at once: most likely its worker was at fault. Later
/// ones wait, and the jitter parts it from the batch that it may keep dying with.
const PROMPT_REVIVES: u32 = 2;
const RAN_OUT: &str = "the lease ran out: its worker died, hung or was too slow";

#[derive(Clone, Copy)]
pub enum Ending<'a> {
    Acked,
    AckedWithSends,
    Released {
        delay: Duration,
    },
    /// Without a delay, the group's backoff applies.
    Nacked {
        delay: Option<Duration>,
        error: &'a str,
    },
    Rejected {
        error: &'a str,
    },
    Revived,
    /// It ran out, and its message is not to blame.
    NeverStarted,
    /// Its group is deleted or moved.
    Voided,
}

impl Ending<'_> {
    pub fn outcome(self) -> Outcome {
        match self {
            Self::Acked => Outcome::Acked,
            Self::AckedWithSends => Outcome::AckedWithSends,
            Self::Released { .. } => Outcome::Released,
            Self::Nacked { .. } => Outcome::Nacked,
            Self::Rejected { .. } => Outcome::Rejected,
            Self::Revived | Self::NeverStarted => Outcome::Revived,
            Self::Voided => Outcome::Voided,
        }
    }
}

/// A message that is to be delivered again.
struct Return<'a> {
    span: Span,
    delay: Duration,
    error: &'a str,
}

impl Engine {
    /// Stores a checkpoint, and sends on each message whose lease has `ended`.
    pub(super) fn finish(&mut self, checkpoint: Checkpoint, ended: Vec<(Unleased, Ending)>, now: Now) {
        let (id, owner) = (checkpoint.group, self.catalog.owner(&checkpoint));
        let defers_death = checkpoint.defers_death;
        self.leases.store(checkpoint, &mut self.rows, &mut self.forget);
        let Some((topic, group)) = owner.filter(|_| !ended.is_empty()) else { return };
        group.in_flight -= ended.len() as u64;

        let (mut ready, mut freed) = (Vec::new(), Vec::new());
        for (Unleased { span, key }, ending) in ended {
            group.counts.revived += u64::from(ending.outcome() == Outcome::Revived);
            group.counts.failed +=
                u64::from(matches!(ending, Ending::Nacked { .. } | Ending::Rejected { .. }));
            let (mut returns, mut dies) = ending.fate(span, &group.settings, self.state.epoch);
            if let Some(back) = returns
                .as_mut()
                .filter(|_| dies && defers_death && !matches!(ending, Ending::Rejected { .. }))
            {
                (back.span.spent, back.delay, dies) = (true, Duration::ZERO, false);
            }
            if returns.is_none() {
                group.count_acked(&mut self.rows, &mut self.forget, topic, span, key.as_deref(), now.tick);
            }
            if let Some(Return { error, .. }) = returns.as_ref().filter(|_| dies) {
                let run = self.log.run_for(&mut self.rows, topic, id, span);
                match run.and_then(|run| group.bury(&mut self.rows, &run, span, error, now)) {
                    Ok(()) => returns = None,
                    Err(error) => {
                        tracing::error!(%error, "cannot make a dead letter; the message is retried")
                    }
                }
            }
            if let Some(key) = key {
                group.end_lease_of(
                    &mut self.rows,
                    &key,
                    returns.as_mut().map(|back| &mut back.span),
                    &mut freed,
                );
            }
            match returns {
                None => {}
                Some(Return { span, delay: Duration::ZERO, .. }) => ready.push(span),
                Some(Return { span, delay, error }) => {
                    group.retry_at(&mut self.rows, span, now.tick + delay, error);
                    self.retries.no_later_than(id, now.tick + delay);
                }
            }
        }
        group.give_back(&mut self.rows, ready);
        group.ready_freed(&mut self.rows, freed);
        group.save_counts(&mut self.rows);
        if group.has_letters_to_forward() {
            self.forwards.no_later_than(id, now.tick);
        }
        self.rouse(id, now.tick);
    }
}

impl Group {
    /// The caller saves the counts, and sees to what waits for the key.
    pub fn count_acked(
        &mut self,
        rows: &mut Rows,
        forget: &mut Forget,
        topic: &Topic,
        span: Span,
        key: Option<&[u8]>,
        now: Tick,
    ) {
        self.counts.acked += 1;
        self.drop_copy(rows, topic, span);
        if let Some(key) = key.filter(|_| self.settings.marks_keys_done()) {
            let until = now + Duration::from_millis(self.settings.once_for_ms);
            forget.put_mark(rows, keys::done_mark(self.id, key), 0, until);
        }
    }
}

impl<'a> Ending<'a> {
    /// How the message would come back, unless it is acked, and whether it dies instead.
    fn fate(self, span: Span, group: &rows::Group, epoch: u64) -> (Option<Return<'a>>, bool) {
        let failed = Span { attempt: span.attempt.saturating_add(1), ..span };
        let is_last = span.is_last_attempt(group.max_attempts);
        let (next, delay, error, dies) = match self {
            Self::Acked | Self::AckedWithSends => return (None, false),
            Self::Released { delay } => (span, Some(delay), "", false),
            Self::NeverStarted | Self::Voided => (span, Some(Duration::ZERO), "", false),
            Self::Nacked { delay, error } => (failed, delay, error, is_last),
            Self::Rejected { error } => (failed, None, error, true),
            Self::Revived => {
                let delay = (span.revives < PROMPT_REVIVES).then_some(Duration::ZERO);
                (Span { revives: span.revives.saturating_add(1), ..failed }, delay, RAN_OUT, is_last)
            }
        };
        (
            Some(Return { span: next, delay: delay.unwrap_or_else(|| backoff(group, span, epoch)), error }),
            dies,
        )
    }
}
