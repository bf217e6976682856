//! The disk under a store, and how much of the store is garbage.

use std::{
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use popq_engine::rows::{Commit, Family, StoreError};

/// A file that only holds space, for when something else fills the disk.
pub const BALLAST: &str = "RESERVE";

/// About how much has been deleted from each family since that was last compacted.
#[derive(Default)]
pub struct Garbage([AtomicU64; Family::ALL.len()]);

impl Garbage {
    pub fn note(&self, commit: &Commit) {
        for family in Family::ALL {
            let changes = commit.changes(family);
            let deleted = changes.rows.iter().filter(|(_, value)| value.is_none());
            let rows: u64 = deleted.map(|(key, _)| 2 * key.len() as u64 + 32).sum();
            let holds_them = family == Family::Messages
                || (family == Family::Deferred && rows > 0)
                || !changes.cleared.is_empty();
            self.0[family as usize]
                .fetch_add(rows + if holds_them { commit.freed_bytes } else { 0 }, Relaxed);
        }
    }

    /// A compaction has removed this much.
    pub fn subtract(&self, family: Family, bytes: u64) {
        self.0[family as usize].fetch_sub(bytes, Relaxed);
    }

    pub fn of(&self, family: Family) -> u64 {
        self.0[family as usize].load(Relaxed)
    }
}

pub struct Disk {
    pub total: u64,
    pub free: u64,
}

impl Disk {
    pub fn of(path: &Path) -> Result<Self, StoreError> {
        let stat = rustix::fs::statvfs(path)
            .map_err(|error| StoreError::Failed(format!("cannot measure the disk: {error}")))?;
        let bytes = |blocks: u64| {
            if stat.f_blocks == 0 { u64::MAX / 4 } else { blocks.saturating_mul(stat.f_frsize) }
        };
        Ok(Self { total: bytes(stat.f_blocks), free: bytes(stat.f_bavail) })
    }
}

pub fn drop_ballast(store: &Path) {
    let _ = std::fs::remove_file(store.join(BALLAST));
}
