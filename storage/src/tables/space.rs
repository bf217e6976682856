//! Watching the disk, and giving space back.

use std::{fs::File, sync::atomic::Ordering::Relaxed};

use popq_engine::rows::{Family, Space, StoreError};
use rocksdb::{BottommostLevelCompaction, CompactOptions, DB};

use super::{
    db::{handle, property, total},
    disk::{BALLAST, Disk, drop_ballast},
    rocks::Rocks,
};

const MIB: u64 = 1 << 20;
/// A family is compacted when this share of it is garbage.
const GARBAGE_SHARE: u64 = 8;

impl Rocks {
    /// Also takes the ballast when there is room for it, and drops it when it is needed.
    pub(super) fn measure_space(&self) -> Result<Space, StoreError> {
        let disk = Disk::of(&self.path)?;
        let reserve = self.tuning.disk_reserve_bytes.unwrap_or((disk.total / 8).min(256 * MIB));
        // A flush writes the memtables, and a compaction its tables, before the old files go.
        let most_compacted = 2 * self.tuning.memtables_bytes as u64;
        let working = self.with(|db| {
            Ok(total(db, "rocksdb.cur-size-all-mem-tables")
                + total(db, "rocksdb.live-sst-files-size").min(most_compacted))
        })?;
        let room_bytes = disk.free.saturating_sub(reserve + working);

        let (ballast, ballast_bytes) = (self.path.join(BALLAST), (disk.total / 16).min(32 * MIB));
        if disk.free < ballast_bytes {
            drop_ballast(&self.path);
        } else if room_bytes > 2 * ballast_bytes
            && let Ok(file) = File::create_new(ballast)
        {
            // A file system that cannot do this goes without.
            let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, ballast_bytes);
        }
        let wanted = (disk.total / 10).min(4096 * MIB).min(16 * reserve);
        let lacking = (wanted + reserve + working).saturating_sub(disk.free);
        self.short.store(lacking > 0, Relaxed);
        Ok(Space { room_bytes, shed_bytes: lacking.saturating_sub(self.garbage.of(Family::Messages)) })
    }

    /// About the size of all its rows, deleted ones too.
    pub fn bytes(&self) -> u64 {
        let parts =
            ["rocksdb.cur-size-all-mem-tables", "rocksdb.live-sst-files-size", "rocksdb.live-blob-file-size"];
        self.with(|db| Ok(parts.into_iter().map(|name| total(db, name)).sum())).unwrap_or(0)
    }

    pub fn is_short_of_space(&self) -> bool {
        self.short.load(Relaxed)
    }

    /// Compacts the families that hold much garbage, or any if space is short.
    /// With `all`, it does not go by its count of garbage, which misses what was deleted before a
    /// start and what a failed compaction left. Says whether it did work that could have waited.
    pub fn reclaim(&self, all: bool) -> Result<bool, StoreError> {
        let (free, short) = (Disk::of(&self.path)?.free, self.is_short_of_space());
        self.with(|db| {
            let size = |family| {
                property(db, family, "rocksdb.live-sst-files-size")
                    + property(db, family, "rocksdb.live-blob-file-size")
            };
            let is_worth = |family: Family, least: u64| match self.garbage.of(family) {
                _ if all => true,
                0 => false,
                garbage => {
                    (short && family == Family::Messages)
                        || garbage >= least.max(size(family) / GARBAGE_SHARE)
                }
            };
            if !Family::ALL
                .into_iter()
                .any(|family| is_worth(family, if family == Family::Messages { MIB } else { 16 * MIB }))
            {
                return Ok(false);
            }
            let chosen: Vec<_> = Family::ALL
                .into_iter()
                .filter(|&family| is_worth(family, 0))
                .map(|family| (family, self.garbage.of(family)))
                .collect();
            // The write-ahead log goes only when no family needs it.
            Family::ALL.into_iter().try_for_each(|family| db.flush_cf(handle(db, family)))?;
            for (family, garbage) in chosen {
                compact(db, family);
                // A blob file goes by itself only when all of it is garbage.
                let [blobs, unused] = ["rocksdb.live-blob-file-size", "rocksdb.live-blob-file-garbage-size"]
                    .map(|name| property(db, family, name));
                if unused > blobs / if short { GARBAGE_SHARE } else { 2 }
                    && blobs.saturating_sub(unused) < free / 2
                {
                    let rewrite = |on| {
                        [
                            ("enable_blob_garbage_collection", on),
                            ("blob_garbage_collection_age_cutoff", "1.0"),
                        ]
                    };
                    db.set_options_cf(handle(db, family), &rewrite("true"))?;
                    compact(db, family);
                    db.set_options_cf(handle(db, family), &rewrite("false"))?;
                }
                self.garbage.subtract(family, garbage);
            }
            Ok(!short)
        })
    }

    /// Whether a memtable waits to be written to a table.
    pub fn awaits_flush(&self) -> bool {
        self.with(|db| Ok(total(db, "rocksdb.num-immutable-mem-table") > 0)).unwrap_or(false)
    }

    /// How many flushes and compactions have failed since it was opened.
    pub fn background_errors(&self) -> u64 {
        self.with(|db| Ok(db.property_int_value("rocksdb.background-errors")?.unwrap_or(0))).unwrap_or(0)
    }
}

fn compact(db: &DB, family: Family) {
    let mut options = CompactOptions::default();
    options.set_exclusive_manual_compaction(false);
    options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
    db.compact_range_cf_opt(handle(db, family), None::<&[u8]>, None::<&[u8]>, &options);
}
