//! Rate limits, by the generic cell rate algorithm. All that is kept of a rate is when its bucket is full again.

use std::time::Duration;

use popq_protocol::wire;

use crate::{
    rows::{key_lines::Bucket, settings::Rate},
    time::Tick,
};

/// What a rate takes longer than this to recover is worth a write of its own.
pub const SHORT_RECOVERY: Duration = Duration::from_secs(1);

/// A bucket holds `burst` leases, and gains one in each interval. The default limits nothing.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct RateLimit {
    interval_ns: u64,
    burst: u64,
}

fn nanos(time: Tick) -> u64 {
    time.as_micros().saturating_mul(1000)
}

/// When the whole burst is available again.
pub fn full_at(bucket: Bucket) -> Tick {
    Tick::from_micros(bucket.full_at_ns.div_ceil(1000))
}

impl RateLimit {
    pub fn of(rate: Option<Rate>) -> Self {
        let Some(Rate { count, period_ms, burst }) = rate else { return Self::default() };
        Self {
            interval_ns: period_ms.saturating_mul(1_000_000).div_ceil(count.max(1)),
            burst: wire::Rate { count, period_ms }.burst(burst),
        }
    }

    pub fn is_set(self) -> bool {
        self.interval_ns > 0
    }

    /// How long an empty bucket takes to fill.
    pub fn recovery(self) -> Duration {
        Duration::from_nanos(self.interval_ns.saturating_mul(self.burst))
    }

    /// Gives a bucket that is full at this time.
    pub fn bucket(self, full_at_ns: u64) -> Bucket {
        Bucket { full_at_ns, interval_ns: self.interval_ns }
    }

    /// Gives the bucket under this limit. If it was used under another, it lacks as many leases, up to the burst.
    pub fn adopt(self, bucket: Bucket, now: Tick) -> Bucket {
        let mut lacking_ns = u128::from(bucket.full_at_ns.saturating_sub(nanos(now)));
        if bucket.interval_ns != self.interval_ns {
            lacking_ns = lacking_ns * u128::from(self.interval_ns) / u128::from(bucket.interval_ns.max(1));
        }
        match lacking_ns.min(self.recovery().as_nanos()) as u64 {
            0 => self.bucket(0),
            lacking_ns => self.bucket(nanos(now).saturating_add(lacking_ns)),
        }
    }

    /// How many leases the bucket allows now.
    pub fn allowance(self, bucket: Bucket, now: Tick) -> u64 {
        match self.interval_ns {
            0 => u64::MAX,
            each => self.burst.saturating_sub(bucket.full_at_ns.saturating_sub(nanos(now)).div_ceil(each)),
        }
    }

    /// Whether over half of the burst is used.
    pub fn is_low(self, bucket: Bucket, now: Tick) -> bool {
        self.allowance(bucket, now) < self.burst.div_ceil(2)
    }

    /// When the bucket allows a lease.
    pub fn opens_at(self, bucket: Bucket) -> Tick {
        let spare_ns = self.interval_ns.saturating_mul(self.burst.saturating_sub(1));
        full_at(self.bucket(bucket.full_at_ns.saturating_sub(spare_ns)))
    }

    /// Gives the bucket after `count` leases, which it must allow.
    pub fn take(self, bucket: Bucket, count: u64, now: Tick) -> Bucket {
        match self.interval_ns.saturating_mul(count) {
            0 => bucket,
            taken_ns => self.bucket(bucket.full_at_ns.max(nanos(now)).saturating_add(taken_ns)),
        }
    }
}
