//! A group's settings, with its filter parsed.

use std::time::Duration;

use super::rate::RateLimit;
use crate::{
    filter::Filter,
    receipt::mix,
    rows::{OffsetRange, settings::GroupSettings},
};

pub struct GroupConfig {
    pub settings: GroupSettings,
    /// A group without a filter takes every message.
    pub filter: Option<Box<Filter>>,
}

impl GroupConfig {
    pub fn defaults(name: &str) -> Self {
        Self { settings: GroupSettings::defaults(name), filter: None }
    }

    pub fn rate(&self) -> RateLimit {
        RateLimit::of(self.settings.rate)
    }

    /// How long a message waits after its attempt has failed: the least backoff, doubled for each
    /// earlier attempt, give or take a quarter, and always within the group's bounds.
    pub fn backoff(&self, failed: OffsetRange, epoch: u64) -> Duration {
        let (least, most) = (self.settings.backoff_min_ms, self.settings.backoff_max_ms);
        let middle =
            least.max(1).saturating_mul(2u64.saturating_pow(failed.attempt.saturating_sub(1))).min(most);
        let (from, to) = ((middle - middle / 4).max(least), (middle + middle / 4).min(most));
        let jitter =
            mix(mix(epoch ^ failed.offset) ^ (u64::from(failed.queue) << 32 | u64::from(failed.attempt)));
        Duration::from_millis(from + jitter % (to - from + 1))
    }

    /// Whether a message that became ready at this time is past the group's `max_age`.
    pub fn is_too_old(&self, ready_at_ms: u64, now_ms: u64) -> bool {
        self.settings.max_age_ms > 0 && ready_at_ms.saturating_add(self.settings.max_age_ms) < now_ms
    }
}
