//! What the broker measures as it runs. The engine's counts are in its rows.

use prometheus::{Histogram, HistogramOpts, IntCounter};

#[derive(Clone)]
pub struct Meters {
    pub commit: Histogram,
    pub send_to_pop: Histogram,
    pub lease_lost: IntCounter,
    pub failed_chores: IntCounter,
}

impl Meters {
    pub fn new() -> Self {
        let waits = [
            0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0, 86400.0,
        ];
        let lost =
            IntCounter::new("popq_lease_lost_total", "Settles and extends that were answered lease_lost.");
        Self {
            commit: disk_times(
                "popq_commit_seconds",
                "From handing a commit over until it is durable, in a cluster on a majority.",
            ),
            send_to_pop: histogram(
                "popq_send_to_pop_seconds",
                "From when a message became ready until its first attempt.",
                &waits,
            ),
            lease_lost: lost.expect("its name is valid"),
            failed_chores: IntCounter::new(
                "popq_chore_failures_total",
                "Tries that failed to measure the disk, to sync the store or to reclaim space.",
            )
            .expect("its name is valid"),
        }
    }
}

pub fn sync_times() -> Histogram {
    disk_times("popq_sync_seconds", "One synced write to this node's disk.")
}

fn disk_times(name: &str, help: &str) -> Histogram {
    histogram(
        name,
        help,
        &[0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0],
    )
}

fn histogram(name: &str, help: &str, bounds: &[f64]) -> Histogram {
    Histogram::with_opts(HistogramOpts::new(name, help).buckets(bounds.into()))
        .expect("its name and bounds are valid")
}
