//! The wall clock.

use std::time::SystemTime;

/// The present time, in Unix milliseconds.
pub fn wall_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}
