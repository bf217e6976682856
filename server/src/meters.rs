//! What the broker measures as it runs. The engine's counts are in its rows.

use popq_storage::DISK_SECONDS;
use prometheus_client::metrics::{counter::Counter, histogram::Histogram};

const WAIT_SECONDS: [f64; 15] =
    [0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0, 86400.0];

/// Clones count into the same meters. `frontend/metrics` says what each means.
#[derive(Clone, Debug)]
pub struct Meters {
    pub commit: Histogram,
    pub send_to_pop: Histogram,
    pub lease_lost: Counter,
    pub failed_chores: Counter,
}

impl Meters {
    pub fn new() -> Self {
        let (commit, send_to_pop) = (Histogram::new(DISK_SECONDS), Histogram::new(WAIT_SECONDS));
        Self { commit, send_to_pop, lease_lost: Counter::default(), failed_chores: Counter::default() }
    }
}
