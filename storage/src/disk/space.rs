//! Watching the disk, and giving space back.

use std::{
    fs::File,
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use popq_engine::rows::{Family, Space, StoreError};

use super::{
    cleaning::Need,
    store::DiskStore,
    volume::{BALLAST, Disk, drop_ballast},
};
use crate::changes::Table;

const MIB: u64 = 1 << 20;
/// A family is compacted when this share of it is garbage.
const GARBAGE_SHARE: u64 = 8;

impl DiskStore {
    /// Also takes the ballast when there is room for it, and drops it when it is needed.
    pub(super) fn measure_space(&self) -> Result<Space, StoreError> {
        let disk = Disk::of(&self.path)?;
        let reserve = self.tuning.disk_reserve_bytes.unwrap_or((disk.total / 8).min(256 * MIB));
        // A flush writes the memtables, a compaction its tables, and cleaning its copies, before the old files go.
        // The log takes a whole segment at a time.
        let most_compacted = 2 * self.tuning.memtables_bytes as u64;
        let (working, freed) = self.with(|store| {
            let tables = store.tables.total("rocksdb.cur-size-all-mem-tables")
                + store.tables.total("rocksdb.live-sst-files-size").min(most_compacted);
            let freed = store
                .garbage
                .of(Family::Messages)
                .max(store.freed_bytes.load(SeqCst))
                .max(self.counting_bytes.load(SeqCst));
            Ok((tables + 3 * disk.most_segment_bytes(), freed))
        })?;
        let room_bytes = disk.free.saturating_sub(reserve + working);

        let (ballast, ballast_bytes) = (self.path.join(BALLAST), disk.ballast_bytes());
        if self.shortage.lock().needs_ballast(&disk, Instant::now()) {
            drop_ballast(&self.path);
        } else if room_bytes > 2 * ballast_bytes
            && let Ok(file) = File::create_new(ballast)
        {
            // A file system that cannot do this goes without.
            let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, ballast_bytes);
        }
        let wanted = (disk.total / 10).min(4096 * MIB).min(16 * reserve);
        let lacking = (wanted + reserve + working).saturating_sub(disk.free);
        *self.need.lock() = match lacking {
            0 => Need::None,
            _ if lacking <= wanted / 2 => Need::Short,
            _ => Need::Pressing,
        };
        let coming = if lacking > 0 { freed + self.gainable_bytes.load(SeqCst) } else { 0 };
        let expected_room_bytes = (disk.free + coming).saturating_sub(reserve + working);
        Ok(Space { room_bytes, expected_room_bytes, shed_bytes: lacking.saturating_sub(freed) })
    }

    pub fn is_short_of_space(&self) -> bool {
        *self.need.lock() > Need::None
    }

    /// Gives back room of the log. Says when to do so again.
    pub fn clean(&self) -> Result<Duration, StoreError> {
        self.clean_at(Instant::now(), &Disk::of(&self.path)?)
    }

    pub(super) fn clean_at(&self, now: Instant, disk: &Disk) -> Result<Duration, StoreError> {
        let (mut cleaner, need, began) = (self.cleaner.lock(), *self.need.lock(), Instant::now());
        let cleaned = self.with(|store| {
            self.counting_bytes.store(store.freed_bytes.load(SeqCst), SeqCst);
            cleaner.round(store, disk, need, now)
        });
        self.gainable_bytes.store(cleaned.as_ref().map_or(0, |cleaned| cleaned.gainable_bytes), SeqCst);
        self.counting_bytes.store(0, SeqCst);
        Ok(match (cleaned?.has_moved, need) {
            (true, Need::None) => began.elapsed(),
            (true, _) => Duration::ZERO,
            (false, Need::None) => Duration::from_secs(1),
            (false, _) => Duration::from_millis(100),
        })
    }

    /// Compacts the families that hold much garbage, or any if space is short.
    /// With `all`, it does not go by its count of garbage, which misses what was deleted before a
    /// start and what a failed compaction left. Says whether it did work that could have waited.
    pub fn compact(&self, all: bool) -> Result<bool, StoreError> {
        let short = self.is_short_of_space();
        self.with(|store| {
            let size = |family| store.tables.property(Table::Rows(family), "rocksdb.live-sst-files-size");
            let is_worth = |family: Family, least: u64| match store.garbage.of(family) {
                _ if all => true,
                0 => false,
                garbage => {
                    (short && matches!(family, Family::Messages | Family::Bodies))
                        || garbage >= least.max(size(family) / GARBAGE_SHARE)
                }
            };
            let least = |family| if family == Family::Messages { MIB } else { 16 * MIB };
            if !Family::ALL.into_iter().any(|family| is_worth(family, least(family))) {
                return Ok(false);
            }
            let chosen = Family::ALL.into_iter().filter(|&family| is_worth(family, 0));
            let chosen = Vec::from_iter(chosen.map(|family| (family, store.garbage.of(family))));
            store.check_flushes().and_then(|()| store.flush())?;
            for (family, garbage) in chosen {
                store.flushing(|tables| {
                    tables.compact(Table::Rows(family));
                    Ok(())
                })?;
                store.garbage.subtract(family, garbage);
            }
            Ok(!short)
        })
    }
}
