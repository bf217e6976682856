//! The kinds of work. Each gives figures by name.

pub mod cycle;
pub mod fleet;
pub mod latency;
pub mod scale;
pub mod traffic;

use std::time::Duration;

/// `value` a second.
fn rate(value: u64, time: Duration) -> f64 {
    value as f64 / time.as_secs_f64()
}
