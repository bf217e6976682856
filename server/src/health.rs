//! Noticing a disk that fails or hangs. While it does, the probes fail, and a node of a cluster does not lead.
//!
//! RocksDB reports neither: it tries a failed flush again for ever, and meanwhile lets writes wait.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use popq_storage::{DiskStore, Watch};

use crate::router::Router;

pub const CHECK_EVERY: Duration = Duration::from_millis(500);
/// A write, a sync or a read that takes this many checks is taken to hang.
const HANG_CHECKS: u32 = 10;
/// Flushes are taken to fail when this many checks have found new errors and none has found them done.
const FAILED_FLUSH_CHECKS: u32 = 3;

/// It reads only counters, so the disk cannot hold it up.
pub struct Health {
    router: Arc<Router>,
    steps: Watch,
    store: Arc<DiskStore>,
    writes: Watch,
    syncs: Watch,
    failed_flushes: Arc<AtomicU32>,
}

/// It asks RocksDB, which may wait for the disk, so it needs a thread of its own.
pub struct Flushes {
    store: Arc<DiskStore>,
    errors: u64,
    failed: Arc<AtomicU32>,
}

impl Health {
    pub fn new(router: Arc<Router>, store: Arc<DiskStore>) -> (Self, Flushes) {
        let (steps, writes, syncs, failed_flushes) = Default::default();
        let health = Self { router, steps, store: store.clone(), writes, syncs, failed_flushes };
        let flushes = Flushes { store, errors: 0, failed: health.failed_flushes.clone() };
        (health, flushes)
    }

    pub fn check(&mut self) {
        let hangs =
            |what: &str| format!("{what} has waited for the disk for over {:?}", CHECK_EVERY * HANG_CHECKS);
        let mut fault = (self.steps.look(&self.router.shard.steps) >= HANG_CHECKS).then(|| hangs("a read"));
        if self.writes.look(&self.store.writes).max(self.syncs.look(&self.store.syncs)) >= HANG_CHECKS {
            fault = Some(hangs("a write"));
        }
        if self.failed_flushes.load(Relaxed) >= FAILED_FLUSH_CHECKS {
            fault = Some("RocksDB cannot write its tables; its file LOG says why".into());
        }
        if let Err(error) = self.store.check_syncs() {
            // Only a new start makes certain what a node has stored.
            self.router.node.iter().for_each(|node| node.fail(error.to_string()));
            fault = Some(error.to_string());
        }
        self.router.node.iter().for_each(|node| node.set_disk_fault(fault.is_some()));
        if self.router.disk_fault.send_replace(fault.clone()) != fault {
            match fault {
                Some(fault) => tracing::error!("the disk is failing: {fault}"),
                None => tracing::warn!("the disk works again"),
            }
        }
    }
}

impl Flushes {
    /// Says when to check again.
    pub fn check(&mut self) -> Duration {
        let has_new_errors =
            std::mem::replace(&mut self.errors, self.store.background_errors()) < self.errors;
        if !self.store.awaits_flush() {
            self.failed.store(0, Relaxed);
        } else if has_new_errors {
            self.failed.store(self.failed.load(Relaxed).saturating_add(1), Relaxed);
        }
        Duration::from_secs(1)
    }
}
