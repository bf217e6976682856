//! What the broker measures as it runs. The engine's counts are in its rows.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use popq_storage::DISK_SECONDS;
use prometheus_client::{
    encoding::{MetricEncoder, NoLabelSet},
    metrics::{counter::Counter, histogram::Histogram},
};

const WAIT_MS: [u64; 15] =
    [1, 2, 5, 10, 25, 100, 250, 1000, 5000, 15_000, 60_000, 300_000, 1_800_000, 7_200_000, 86_400_000];

/// Clones count into the same meters. `frontend/metrics` says what each means.
#[derive(Clone, Debug)]
pub struct Meters {
    pub commit: Histogram,
    pub send_to_pop: Waits,
    pub requests: Counter,
    pub lease_lost: Counter,
    pub failed_chores: Counter,
}

/// A histogram of how long messages have waited. It takes a whole pop at once, where [`Histogram`] would lock
/// and search for each message.
#[derive(Clone, Debug, Default)]
pub struct Waits(Arc<Mutex<(f64, [u64; WAIT_MS.len() + 1])>>);

impl Waits {
    pub fn observe(&self, waits_ms: impl Iterator<Item = u64>) {
        let (sum_ms, counts) = &mut *self.0.lock();
        let (mut last_ms, mut bucket) = (0, 0);
        waits_ms.for_each(|ms| {
            if std::mem::replace(&mut last_ms, ms) != ms {
                bucket = WAIT_MS.partition_point(|&bound| bound < ms);
            }
            *sum_ms += ms as f64;
            counts[bucket] += 1;
        });
    }

    pub fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let (sum_ms, counts) = *self.0.lock();
        let bounds = WAIT_MS.iter().map(|&ms| ms as f64 / 1000.0).chain([f64::INFINITY]);
        let buckets = Vec::from_iter(bounds.zip(counts));
        encoder.encode_histogram::<NoLabelSet>(sum_ms / 1000.0, counts.iter().sum(), &buckets, None)
    }
}

impl Meters {
    pub fn new() -> Self {
        let (commit, send_to_pop) = (Histogram::new(DISK_SECONDS), Waits::default());
        let (requests, lease_lost, failed_chores) = Default::default();
        Self { commit, send_to_pop, requests, lease_lost, failed_chores }
    }
}

#[test]
fn a_wait_is_counted_under_the_first_bound_that_it_does_not_pass() {
    let waits = Waits::default();
    waits.observe([0, 1, 2, 2, 3, 0, 86_400_001].into_iter());
    assert_eq!(*waits.0.lock(), (86_400_009.0, [3, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]));
}
