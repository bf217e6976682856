//! Rates and the pauses of keys: what they must never allow, and from when they certainly allow a lease.

use std::{collections::BTreeMap, time::Duration};

use popq_protocol::wire;

use super::times::{During, MOST_LATE};
use crate::time::ms;

/// The time for a new setting to reach every key.
pub const RESCANS_WITHIN: Duration = ms(200);
/// A pause without an end lasts this long, which no run does.
pub const FOR_EVER: Duration = Duration::from_secs(1 << 40);

#[derive(Clone, Copy, Debug, PartialEq)]
struct Limit {
    interval: Duration,
    burst: u32,
}

/// The leases that one rate has allowed since it was set.
#[derive(Default)]
struct Use {
    leases: Vec<During>,
    /// By then the whole burst is certainly available.
    full_by: Duration,
}

#[derive(Default)]
pub struct Flow {
    rate: Option<Limit>,
    key_rate: Option<Limit>,
    of_group: Use,
    of_key: BTreeMap<String, Use>,
    /// Until then, any key may count as having used its rate.
    keys_full_by: Duration,
    /// When the rate per key changed, until that has certainly reached every key.
    key_rate_changed_at: Option<Duration>,
    /// When the last pause of each key ends.
    pauses: BTreeMap<String, During>,
}

impl Limit {
    fn of(rate: wire::Rate, burst: u64) -> Option<Self> {
        let interval = ms(rate.period_ms).checked_div(rate.count as u32)?;
        let by_default = ms(100).as_nanos().div_ceil(interval.as_nanos()) as u32;
        Some(Self { interval, burst: if burst == 0 { by_default } else { burst as u32 } })
    }

    /// The leases that are certainly allowed at this time.
    fn allows(self, full_by: Duration, time: Duration) -> u64 {
        let lacking = full_by.saturating_sub(time).as_nanos().div_ceil(self.interval.as_nanos());
        u64::from(self.burst).saturating_sub(lacking as u64)
    }
}

impl Use {
    /// Checks every span that ends with this lease.
    fn add(&mut self, limit: Limit, when: During) {
        self.leases.push(when);
        for (count, first) in (1u32..).zip(self.leases.iter().rev()) {
            let (span, needed) = (when.to - first.from, limit.interval * count.saturating_sub(limit.burst));
            assert!(span >= needed, "{count} leases within {span:?} are past {limit:?}");
        }
        self.full_by = self.full_by.max(when.to) + limit.interval;
    }
}

impl Flow {
    /// Applies the rates that the settings have, and says whether the one per key has changed.
    pub fn set(&mut self, settings: &wire::GroupSettings, now: Duration) -> bool {
        let rate = settings.rate.map_or(self.rate, |rate| Limit::of(rate, settings.burst()));
        if std::mem::replace(&mut self.rate, rate) != rate {
            let recovery = rate.map_or(Duration::ZERO, |limit| limit.interval * limit.burst);
            self.of_group = Use { leases: Vec::new(), full_by: now + recovery };
        }
        let key_rate = settings.key_rate.map_or(self.key_rate, |rate| Limit::of(rate, settings.key_burst()));
        let has_changed = std::mem::replace(&mut self.key_rate, key_rate) != key_rate;
        if has_changed {
            self.mix_up_keys();
            (self.of_key, self.key_rate_changed_at) = (BTreeMap::new(), Some(now));
        }
        has_changed
    }

    /// After a start or a seek, the broker may take any key for the one that has used most of its rate.
    pub fn mix_up_keys(&mut self) {
        self.keys_full_by =
            self.of_key.values().map(|used| used.full_by).fold(self.keys_full_by, Duration::max);
    }

    /// A restart can set the broker's clock back by `rewind`.
    pub fn absent(&mut self, rewind: Duration) {
        self.mix_up_keys();
        self.keys_full_by += rewind;
        self.of_group.full_by += rewind;
        self.pauses.values_mut().for_each(|until| until.to += rewind);
    }

    pub fn catch_up(&mut self, calm_since: Duration, now: Duration) {
        if let Some((changed_at, limit)) = self.key_rate_changed_at.zip(self.key_rate) {
            let rescanned_by = changed_at.max(calm_since) + RESCANS_WITHIN;
            self.keys_full_by = self.keys_full_by.max(rescanned_by + limit.interval * limit.burst);
            self.key_rate_changed_at.take_if(|_| rescanned_by < now);
        }
    }

    /// Replaces the key's pause, or if it `only_lengthens` keeps one that is longer.
    pub fn pause(&mut self, key: &str, until: During, only_lengthens: bool) {
        let old = self.pauses.get(key).copied().filter(|_| only_lengthens).unwrap_or(until);
        self.pauses.insert(key.into(), During { from: until.from.max(old.from), to: until.to.max(old.to) });
    }

    /// The keys that may be paused at this time.
    pub fn paused_keys(&self, time: Duration) -> impl Iterator<Item = &String> {
        self.pauses.iter().filter(move |(_, until)| until.to >= time).map(|(key, _)| key)
    }

    pub fn is_certainly_paused(&self, key: &str, when: During) -> bool {
        self.pauses.get(key).is_some_and(|until| when.to < until.from)
    }

    pub fn certainly_paused_keys(&self, when: During) -> usize {
        self.pauses.keys().filter(|key| self.is_certainly_paused(key, when)).count()
    }

    pub fn lease(&mut self, key: Option<&String>, when: During) {
        self.rate.into_iter().for_each(|limit| self.of_group.add(limit, when));
        let Some(key) = key else { return };
        assert!(!self.is_certainly_paused(key, when), "the key {key} is paused");
        if let Some(limit) = self.key_rate {
            let used = self.of_key.entry(key.clone()).or_default();
            used.full_by = used.full_by.max(self.keys_full_by);
            used.add(limit, when);
        }
    }

    /// How many leases the group's rate certainly allows.
    pub fn allowance(&self, when: During) -> u64 {
        self.rate.map_or(u64::MAX, |limit| limit.allows(self.of_group.full_by, when.from))
    }

    /// Whether time alone may have made the key wait, or stop waiting.
    pub fn may_time(&self, key: &str) -> bool {
        self.key_rate.is_some() || self.pauses.contains_key(key)
    }

    /// How many leases the key's rate and pause certainly allow.
    pub fn key_allowance(&self, key: &str, when: During, calm_since: Duration) -> u64 {
        let time = when.from.saturating_sub(MOST_LATE);
        if self.may_time(key)
            && (time <= calm_since || self.pauses.get(key).is_some_and(|until| time <= until.to))
        {
            return 0;
        }
        let full_by = self.of_key.get(key).map_or(Duration::ZERO, |used| used.full_by).max(self.keys_full_by);
        self.key_rate.map_or(u64::MAX, |limit| limit.allows(full_by, time))
    }
}
