//! Copying a store while it runs, and putting another in its place.

use std::{fs, io, path::Path, time::Instant};

use popq_engine::rows::{StoreError, whole_family};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{
    cleaning::{Cleaner, Need},
    store::DiskStore,
    volume::Disk,
};
use crate::{
    changes::{Change, Table},
    log::{Confirmed, OsFolder, segment_name},
    tables::Tuning,
};

impl DiskStore {
    /// Copies every commit so far into `to`, which is missing or empty, by links where it can, and opens the copy.
    /// It has nothing of Raft's log.
    pub fn copy(&self, to: &Path) -> Result<Self, StoreError> {
        let _ = fs::remove_dir(to);
        self.copy_files(to)?;
        let (copy, all) = (Self::open(to, Tuning::SMALL)?, whole_family());
        copy.write(
            &[Table::Raft, Table::Entries].map(|table| Change::delete_range(table, &all.start, &all.end)),
        )?;
        // With no room to copy into, it only drops the segments in which nothing lives. Damage keeps them all.
        let no_room = Disk { free: 0, ..Disk::of(to)? };
        match copy.with(|store| Cleaner::default().round(store, &no_room, Need::Short, Instant::now())) {
            Ok(_) | Err(StoreError::Damaged(_)) => Ok(copy),
            Err(other) => Err(other),
        }
    }

    /// The segments come second, so they have all that the tables name. A sealed one is never written again.
    fn copy_files(&self, to: &Path) -> Result<(), StoreError> {
        let _segments_stay = self.cleaner.lock();
        self.with(|store| {
            // RocksDB would wait for ever if its own flush failed.
            store.check_flushes().and_then(|()| store.flush())?;
            store.flushing(|tables| tables.copy(to))?;
            let (segments, last) = {
                let mut tail = store.tail.lock();
                tail.seal()?;
                (Vec::from_iter(store.usage.lock().iter().map(|(id, _)| segment_name(id))), tail.last())
            };
            for name in segments {
                link_or_copy(&self.path.join(&name), &to.join(&name))
                    .map_err(|cause| StoreError::Failed(format!("cannot copy {name}: {cause}")))?;
            }
            Confirmed::create(&OsFolder(to.to_owned()), last).map(drop)
        })
    }

    /// Exchanges its folder with `other`, which holds a store too, in one durable step. First `carry` writes to that
    /// store what it is to have of this one, which takes no write meanwhile.
    pub fn exchange_with(
        &self,
        other: &Path,
        carry: impl FnOnce(&Self) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let next = Self::open(other, Tuning::SMALL)?;
        let _writers_wait = self.writing.write();
        carry(&next).and_then(|()| next.close())?;
        self.reopen(|| {
            renameat_with(CWD, other, CWD, &self.path, RenameFlags::EXCHANGE)
                .map_err(io::Error::from)
                .and_then(|()| fs::File::open(self.path.join(".."))?.sync_all())
                .map_err(|cause| {
                    StoreError::Failed(format!("cannot replace {}: {cause}", self.path.display()))
                })
        })
    }
}

fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from, to).or_else(|_| fs::copy(from, to).and_then(|_| fs::File::open(to)?.sync_all()))
}
