//! The store on RocksDB.

mod confirmed;
mod open;
mod options;
mod readings;
mod space;

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Mutex, PoisonError, RwLock, RwLockReadGuard,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use bytes::Bytes;
use confirmed::Confirmed;
pub use open::Inspection;
pub use options::Tuning;
pub use readings::Readings;
use rocksdb::{ColumnFamily, DB, ReadOptions, WriteBatch, WriteOptions, checkpoint::Checkpoint};
use space::{Disk, Garbage};

use super::{Commit, Committer, Family, Key, Space, Store, StoreError};
use crate::activity::Activity;

pub struct Rocks {
    path: PathBuf,
    tuning: Tuning,
    /// `None` between a failed write and its recovery.
    db: RwLock<Option<DB>>,
    confirmed: RwLock<Confirmed>,
    /// The last commit that was written, and the last that the side file durably has.
    written: AtomicU64,
    noted: AtomicU64,
    garbage: Garbage,
    /// Whether space was short when it was last measured.
    short: AtomicBool,
    /// After a sync has failed, the system may have dropped the writes and would call the next sync a
    /// success. So nothing more is written or synced until the store is opened again.
    failed_sync: Mutex<Option<StoreError>>,
    pub writes: Activity,
    pub syncs: Activity,
    pub sync_times: prometheus::Histogram,
}

impl Rocks {
    /// Makes an empty store in a folder that exists.
    pub fn create(path: &Path) -> Result<(), StoreError> {
        open::create(path, &small_tuning())
    }

    /// Opens a store that exists, unless it has lost a confirmed commit or a file.
    pub fn open(path: &Path, tuning: Tuning) -> Result<Self, StoreError> {
        let tuning = tuning.for_disk(Disk::of(path)?.total);
        space::drop_ballast(path);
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
            sync_times: crate::meters::sync_times(),
        })
    }

    /// Whether the store in this folder holds back space, as only one that a broker has run on does.
    pub fn has_reserve(path: &Path) -> bool {
        path.join(space::BALLAST).exists()
    }

    /// Makes the side file durable, and without `sync` the commits too.
    pub fn sync(&self) -> Result<(), StoreError> {
        let (confirmed, written) = (self.confirmed(), self.written.load(SeqCst));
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
                *self.failed_sync.lock().unwrap_or_else(PoisonError::into_inner) = Some(failure);
            }
        })
    }

    /// Fails if a sync has, since the store was last opened.
    pub fn check_syncs(&self) -> Result<(), StoreError> {
        self.failed_sync.lock().unwrap_or_else(PoisonError::into_inner).clone().map_or(Ok(()), Err)
    }

    /// Makes all commits durable. It waits out a [swap](Self::swap_with).
    pub fn sync_log(&self) -> Result<(), StoreError> {
        let confirmed = self.confirmed();
        self.try_sync(|| self.with(|db| db.flush_wal(true)).and_then(|()| confirmed.flush_drive()))
    }

    /// The number of the last commit.
    pub fn written(&self) -> u64 {
        self.written.load(SeqCst)
    }

    /// Swaps its folder with `other`, which holds a store too, in one durable step.
    pub fn swap_with(&self, other: &Path) -> Result<(), StoreError> {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        let mut confirmed = self.confirmed.write().unwrap_or_else(PoisonError::into_inner);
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

    fn confirmed(&self) -> RwLockReadGuard<'_, Confirmed> {
        self.confirmed.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Copies every commit so far into `to`, which is missing or empty, by links where it can, and opens the copy.
    pub fn copy(&self, to: &Path) -> Result<Self, StoreError> {
        let _ = std::fs::remove_dir(to);
        let written = self.written.load(SeqCst);
        self.with(|db| Checkpoint::new(db)?.create_checkpoint(to))?;
        Confirmed::create(to, written)?;
        Self::open(to, small_tuning())
    }

    /// Makes all commits durable and closes the files, whoever still refers to the store.
    pub fn close(&self) -> Result<(), StoreError> {
        let synced = self.sync();
        self.shut();
        synced.or_else(|error| if let StoreError::Closed = error { Ok(()) } else { Err(error) })
    }

    /// The greatest key of the family.
    pub fn last_key(&self, family: Family) -> Result<Option<Key>, StoreError> {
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
        drop(self.db.write().unwrap_or_else(PoisonError::into_inner).take());
    }

    fn with<T>(&self, work: impl FnOnce(&DB) -> Result<T, rocksdb::Error>) -> Result<T, StoreError> {
        let db = self.db.read().unwrap_or_else(PoisonError::into_inner);
        Ok(work(db.as_ref().ok_or(StoreError::Closed)?)?)
    }
}

/// For a store that is only made or copied.
fn small_tuning() -> Tuning {
    Tuning {
        sync: true,
        block_cache_bytes: 1 << 20,
        memtables_bytes: 16 << 20,
        compaction_threads: 1,
        disk_reserve_bytes: None,
    }
}

impl Store for Rocks {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.with(|db| get(db, family, key))
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, Bytes)>, StoreError> {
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
            let _timer = self.tuning.sync.then(|| self.sync_times.start_timer());
            self.writes.around(|| db.write_opt(batch, &options))
        })?;
        if self.tuning.sync {
            let confirmed = self.confirmed();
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
        space::drop_ballast(&self.path);
        let db = open::open(&self.path, &self.tuning)?;
        self.written.store(open::last_commit(&db)?, SeqCst);
        *self.db.write().unwrap_or_else(PoisonError::into_inner) = Some(db);
        *self.failed_sync.lock().unwrap_or_else(PoisonError::into_inner) = None;
        Ok(())
    }
}

impl From<rocksdb::Error> for StoreError {
    fn from(error: rocksdb::Error) -> Self {
        match error.kind() {
            rocksdb::ErrorKind::Corruption => Self::Damaged(error.into_string()),
            _ => Self::Failed(error.into_string()),
        }
    }
}

fn handle(db: &DB, family: Family) -> &ColumnFamily {
    db.cf_handle(family.name()).expect("every family is opened with the store")
}

fn get(db: &DB, family: Family, key: &[u8]) -> Result<Option<Bytes>, rocksdb::Error> {
    Ok(db.get_cf(handle(db, family), key)?.map(Bytes::from))
}

fn scan(
    db: &DB,
    family: Family,
    range: &Range<Key>,
    limit: usize,
) -> Result<Vec<(Key, Bytes)>, rocksdb::Error> {
    let mut options = ReadOptions::default();
    options.set_iterate_upper_bound(range.end.clone());
    let mut cursor = db.raw_iterator_cf_opt(handle(db, family), options);
    let mut rows = Vec::new();
    cursor.seek(&range.start);
    while let Some((key, value)) = cursor.item() {
        rows.push((key.to_vec(), Bytes::copy_from_slice(value)));
        if rows.len() == limit {
            break;
        }
        cursor.next();
    }
    cursor.status().map(|()| rows)
}
