//! Durations as the simulator writes them.

use std::time::Duration;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The simulated broker's `revive_grace`.
pub const GRACE: Duration = secs(5);
