//! Rate limits.

use std::time::Duration;

use popq_protocol::wire;

use crate::{Error, ErrorKind, time::millis};

/// How many leases a group, or each of its keys, may get in a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rate {
    /// On average `count` leases in each `period`, evenly spread.
    Limited {
        /// It is at least 1.
        count: u64,
        /// It is rounded up to milliseconds.
        period: Duration,
    },
    /// There is no limit.
    Unlimited,
}

impl Rate {
    /// The rate of `count` leases in each `period`.
    pub const fn new(count: u64, period: Duration) -> Self {
        Self::Limited { count, period }
    }

    /// The rate of `count` leases a second.
    pub const fn per_second(count: u64) -> Self {
        Self::new(count, Duration::from_secs(1))
    }

    /// The rate of `count` leases a minute.
    pub const fn per_minute(count: u64) -> Self {
        Self::new(count, Duration::from_secs(60))
    }

    /// The rate of `count` leases an hour.
    pub const fn per_hour(count: u64) -> Self {
        Self::new(count, Duration::from_secs(3600))
    }

    pub(crate) fn into_wire(self) -> Result<wire::Rate, Error> {
        match self {
            Self::Limited { count: 0, .. } => Err(Error::new(
                ErrorKind::Limit,
                "a rate allows at least 1 lease; to allow none, pause the group",
            )),
            Self::Limited { count, period } => Ok(wire::Rate { count, period_ms: millis(period) }),
            Self::Unlimited => Ok(wire::Rate::default()),
        }
    }

    /// Gives the rate, and the burst that is in force if it limits anything.
    pub(crate) fn from_wire(rate: Option<wire::Rate>, burst: u64) -> (Self, Option<u64>) {
        match rate.filter(|rate| rate.count > 0) {
            Some(rate) => {
                (Self::new(rate.count, Duration::from_millis(rate.period_ms)), Some(rate.burst(burst)))
            }
            None => (Self::Unlimited, None),
        }
    }
}
