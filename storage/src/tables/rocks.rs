//! An open store.

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Instant,
};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use popq_engine::rows::{Commit, Committer, Family, RawKey, Space, Store, StoreError};
use prometheus_client::metrics::histogram::Histogram;
use rocksdb::{DB, WriteBatch, WriteOptions, checkpoint::Checkpoint};

use super::{
    confirmed::Confirmed,
    db::{failure, get, handle, scan},
    disk::{self, Disk, Garbage},
    open,
    options::Tuning,
};
use crate::activity::Activity;

/// The buckets of a histogram of the times that writes take.
pub const DISK_SECONDS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0];

pub struct Rocks {
    pub(super) path: PathBuf,
    pub(super) tuning: Tuning,
    /// There is no database between a failed write and its recovery.
    db: RwLock<Option<DB>>,
    confirmed: RwLock<Confirmed>,
    /// The last commit that was written, and the last that the side file durably has.
    written: AtomicU64,
    noted: AtomicU64,
    pub(super) garbage: Garbage,
    /// Whether space was short when it was last measured.
    pub(super) short: AtomicBool,
    /// After a sync has failed, the system may have dropped the writes and would call the next sync a
    /// success. So nothing more is written or synced until the store is opened again.
    failed_sync: Mutex<Option<StoreError>>,
    pub writes: Activity,
    pub syncs: Activity,
    pub sync_times: Histogram,
}

impl Rocks {
    /// Makes an empty store in a folder that exists.
    pub fn create(path: &Path) -> Result<(), StoreError> {
        open::create(path, &Tuning::SMALL)
    }

    /// Opens a store that exists, unless it has lost a confirmed commit or a file.
    pub fn open(path: &Path, tuning: Tuning) -> Result<Self, StoreError> {
        let tuning = tuning.for_disk(Disk::of(path)?.total);
        disk::drop_ballast(path);
        let db = open::open(path, &tuning)?;
        let last = open::last_commit(&db)?;
        Ok(Self {
            path: path.to_owned(),
            tuning,
            db: RwLock::new(Some(db)),
            confirmed: Confirmed::create(path, last)?.into(),
            written: last.into(),
            noted: last.into(),
            garbage: Garbage::default(),
            short: false.into(),
            failed_sync: Mutex::default(),
            writes: Activity::default(),
            syncs: Activity::default(),
            sync_times: Histogram::new(DISK_SECONDS),
        })
    }

    /// Whether the store in this folder holds back space, as only one that a broker has run on does.
    pub fn has_reserve(path: &Path) -> bool {
        path.join(disk::BALLAST).exists()
    }

    /// Makes the side file durable, and without `sync` the commits too.
    pub fn sync(&self) -> Result<(), StoreError> {
        let (confirmed, written) = (self.confirmed.read(), self.written.load(SeqCst));
        if self.noted.load(SeqCst) == written {
            return Ok(());
        }
        self.try_sync(|| {
            if !self.tuning.sync {
                self.with(|db| db.flush_wal(true))?;
                confirmed.flush_drive()?;
                confirmed.write(written)?;
            }
            confirmed.sync().map(|()| self.noted.store(written, SeqCst))
        })
    }

    fn try_sync(&self, sync: impl FnOnce() -> Result<(), StoreError>) -> Result<(), StoreError> {
        self.check_syncs()?;
        self.syncs.around(sync).inspect_err(|error| {
            if !matches!(error, StoreError::Closed) {
                let failure = StoreError::Failed(format!("a sync of the store has failed: {error}"));
                *self.failed_sync.lock() = Some(failure);
            }
        })
    }

    /// Fails if a sync has, since the store was last opened.
    pub fn check_syncs(&self) -> Result<(), StoreError> {
        self.failed_sync.lock().clone().map_or(Ok(()), Err)
    }

    /// Makes all commits durable. It waits out a [swap](Self::swap_with).
    pub fn sync_log(&self) -> Result<(), StoreError> {
        let confirmed = self.confirmed.read();
        self.try_sync(|| self.with(|db| db.flush_wal(true)).and_then(|()| confirmed.flush_drive()))
    }

    /// The number of the last commit.
    pub fn written(&self) -> u64 {
        self.written.load(SeqCst)
    }

    /// Swaps its folder with `other`, which holds a store too, in one durable step.
    pub fn swap_with(&self, other: &Path) -> Result<(), StoreError> {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        let mut confirmed = self.confirmed.write();
        self.shut();
        renameat_with(CWD, other, CWD, &self.path, RenameFlags::EXCHANGE)
            .map_err(std::io::Error::from)
            .and_then(|()| std::fs::File::open(self.path.join(".."))?.sync_all())
            .map_err(|cause| {
                StoreError::Failed(format!("cannot replace {}: {cause}", self.path.display()))
            })?;
        self.recover()?;
        *confirmed = Confirmed::create(&self.path, self.written())?;
        Ok(())
    }

    /// Copies every commit so far into `to`, which is missing or empty, by links where it can, and opens the copy.
    pub fn copy(&self, to: &Path) -> Result<Self, StoreError> {
        let _ = std::fs::remove_dir(to);
        let written = self.written.load(SeqCst);
        self.with(|db| Checkpoint::new(db)?.create_checkpoint(to))?;
        Confirmed::create(to, written)?;
        Self::open(to, Tuning::SMALL)
    }

    /// Makes all commits durable and closes the files, whoever still refers to the store.
    pub fn close(&self) -> Result<(), StoreError> {
        let synced = self.sync();
        self.shut();
        synced.or_else(|error| if let StoreError::Closed = error { Ok(()) } else { Err(error) })
    }

    /// The greatest key of the family.
    pub fn last_key(&self, family: Family) -> Result<Option<RawKey>, StoreError> {
        self.with(|db| {
            let mut cursor = db.raw_iterator_cf(handle(db, family));
            cursor.seek_to_last();
            cursor.status().map(|()| cursor.key().map(Vec::from))
        })
    }

    fn shut(&self) {
        // Or a compaction that is under way would hold the lock until its end.
        let _ = self.with(|db| {
            db.cancel_all_background_work(false);
            Ok(())
        });
        drop(self.db.write().take());
    }

    pub(super) fn with<T>(
        &self,
        work: impl FnOnce(&DB) -> Result<T, rocksdb::Error>,
    ) -> Result<T, StoreError> {
        let db = self.db.read();
        work(db.as_ref().ok_or(StoreError::Closed)?).map_err(failure)
    }
}

impl Store for Rocks {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.with(|db| get(db, family, key))
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        self.with(|db| scan(db, family, range, limit))
    }
}

impl Committer for Rocks {
    fn commit(&self, commit: &Commit) -> Result<(), StoreError> {
        self.check_syncs()?;
        self.with(|db| {
            let mut batch = WriteBatch::with_capacity_bytes(commit.bytes() + commit.bytes() / 8 + 64);
            for family in Family::ALL {
                let (handle, changes) = (handle(db, family), commit.changes(family));
                for range in &changes.cleared {
                    batch.delete_range_cf(handle, &range.start, &range.end);
                }
                for (key, value) in &changes.rows {
                    match value {
                        Some(value) => batch.put_cf(handle, key, value),
                        None => batch.delete_cf(handle, key),
                    }
                }
            }
            let mut options = WriteOptions::default();
            options.set_sync(self.tuning.sync);
            let began = Instant::now();
            self.writes.around(|| db.write_opt(batch, &options))?;
            if self.tuning.sync {
                self.sync_times.observe(began.elapsed().as_secs_f64());
            }
            Ok(())
        })?;
        if self.tuning.sync {
            let confirmed = self.confirmed.read();
            confirmed.flush_drive()?;
            confirmed.write(commit.number)?;
        }
        self.written.store(commit.number, SeqCst);
        self.garbage.note(commit);
        Ok(())
    }

    fn space(&self) -> Result<Space, StoreError> {
        self.measure_space()
    }

    /// RocksDB takes no write after a failed one until it is opened again.
    fn recover(&self) -> Result<(), StoreError> {
        self.shut();
        disk::drop_ballast(&self.path);
        let db = open::open(&self.path, &self.tuning)?;
        self.written.store(open::last_commit(&db)?, SeqCst);
        *self.db.write() = Some(db);
        *self.failed_sync.lock() = None;
        Ok(())
    }
}
