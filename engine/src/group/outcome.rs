//! How a lease can end, and where its message goes then.

use std::time::Duration;

use super::config::GroupConfig;
use crate::rows::{OffsetRange, checkpoints::OutcomeCode};

/// A message's first revives make it ready at once, since most likely its worker was at fault. Later
/// ones wait, and the jitter parts it from the batch that it may keep dying with.
const PROMPT_REVIVES: u32 = 2;
const RAN_OUT: &str = "the lease ran out: its worker died, hung or was too slow";

#[derive(Clone, Debug)]
pub enum LeaseOutcome {
    Acked,
    /// The ack has sends, or a result.
    AckedWithSends,
    /// The message's key is paused for `pause_key`.
    Released {
        delay: Duration,
        pause_key: Duration,
    },
    /// Without a delay, the group's backoff applies.
    Nacked {
        delay: Option<Duration>,
        error: String,
    },
    Rejected {
        error: String,
    },
    /// The lease ran out.
    Revived,
    /// The lease ran out, and its message is not to blame.
    RevivedUnstarted,
}

/// What a client asks for with a receipt.
#[derive(Clone, Debug)]
pub enum Settlement {
    End(LeaseOutcome),
    /// With `starts`, the worker begins a suspect message, so that the lease now counts as an attempt.
    /// With `will_release`, the lease of a dropped message goes on until its worker has stopped the job.
    Extend {
        invisible: Duration,
        starts: bool,
        will_release: bool,
    },
}

/// How a message that is not acked is delivered again.
pub struct Redelivery<'a> {
    /// The place has the next attempt.
    pub place: OffsetRange,
    pub delay: Duration,
    pub error: &'a str,
    /// The message becomes a dead letter instead, and is delivered again only if that fails.
    pub dies: bool,
}

impl LeaseOutcome {
    pub fn code(&self) -> OutcomeCode {
        match self {
            Self::Acked => OutcomeCode::Acked,
            Self::AckedWithSends => OutcomeCode::AckedWithSends,
            Self::Released { .. } => OutcomeCode::Released,
            Self::Nacked { .. } => OutcomeCode::Nacked,
            Self::Rejected { .. } => OutcomeCode::Rejected,
            Self::Revived | Self::RevivedUnstarted => OutcomeCode::Revived,
        }
    }

    pub fn key_pause(&self) -> Duration {
        if let Self::Released { pause_key, .. } = self { *pause_key } else { Duration::ZERO }
    }

    /// Gives `None` if the message is acked. With `defers_death`, a message that is out of attempts is ready at
    /// once, and the pop that reaches it makes it a dead letter.
    pub fn redelivery(
        &self,
        leased: OffsetRange,
        config: &GroupConfig,
        defers_death: bool,
        epoch: u64,
    ) -> Option<Redelivery<'_>> {
        let failed = OffsetRange { attempt: leased.attempt.saturating_add(1), ..leased };
        let is_last = leased.is_last_attempt(config.settings.max_attempts);
        let (place, delay, error, dies) = match self {
            Self::Acked | Self::AckedWithSends => return None,
            Self::Released { delay, .. } => (leased, Some(*delay), "", false),
            Self::RevivedUnstarted => (leased, Some(Duration::ZERO), "", false),
            Self::Nacked { delay, error } => (failed, *delay, &**error, is_last),
            Self::Rejected { error } => (failed, None, &**error, true),
            Self::Revived => {
                let delay = (leased.revives < PROMPT_REVIVES).then_some(Duration::ZERO);
                (OffsetRange { revives: leased.revives.saturating_add(1), ..failed }, delay, RAN_OUT, is_last)
            }
        };
        if dies && defers_death && !matches!(self, Self::Rejected { .. }) {
            let place = OffsetRange { is_exhausted: true, ..place };
            return Some(Redelivery { place, delay: Duration::ZERO, error, dies: false });
        }
        Some(Redelivery { place, delay: delay.unwrap_or_else(|| config.backoff(leased, epoch)), error, dies })
    }
}
