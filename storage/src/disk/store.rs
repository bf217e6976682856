//! The store that a broker runs on. It outlasts being closed and opened again after a failure.

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Instant,
};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use popq_engine::rows::{Commit, Committer, Family, RawKey, Space, Store, StoreError, after};
use prometheus_client::metrics::histogram::Histogram;

use super::{
    cleaning::{self, Cleaner, Need},
    opened::{LoggedCommit, Opened},
    volume::{self, Disk, Shortage},
};
use crate::{
    activity::Activity,
    changes::{AllTables, Change, Table},
    log::{Confirmed, Folder, OsFolder, Position},
    tables::{Tables, Tuning},
};

/// The buckets of a histogram of the times that writes take.
pub const DISK_SECONDS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0];

/// Its locks are taken in the order of these fields.
pub struct DiskStore {
    pub(super) path: PathBuf,
    pub(super) tuning: Tuning,
    folder: Arc<dyn Folder>,
    /// It is also held while segments must stay.
    pub(super) cleaner: Mutex<Cleaner>,

    /// There is none between a failed write and its recovery.
    pub(super) opened: RwLock<Option<Opened>>,
    /// These are parts of what was opened last. A hanging disk holds up nobody who only asks them.
    faults: Mutex<(Arc<Confirmed>, Arc<AtomicBool>)>,
    /// How much the disk needed room when it was last measured.
    pub(super) need: Mutex<Need>,
    pub(super) shortage: Mutex<Shortage>,
    /// The room that cleaning expects to give back soon.
    pub(super) gainable_bytes: AtomicU64,
    /// The size of the deleted bodies that the present round of cleaning is looking for.
    pub(super) counting_bytes: AtomicU64,
    pub writes: Activity,
    pub syncs: Activity,
    pub sync_times: Histogram,
}

impl DiskStore {
    /// Makes an empty store in a folder that exists.
    pub fn create(path: &Path) -> Result<(), StoreError> {
        Self::create_with(path, &OsFolder(path.to_owned()))
    }

    pub(super) fn create_with(path: &Path, folder: &dyn Folder) -> Result<(), StoreError> {
        Tables::create(path)?;
        Confirmed::create(folder, Position::default()).map(drop)
    }

    /// Opens a store that exists, unless it has lost a confirmed commit or a file.
    pub fn open(path: &Path, tuning: Tuning) -> Result<Self, StoreError> {
        Self::open_with(path, Arc::new(OsFolder(path.to_owned())), tuning)
    }

    /// The tables are in `path`, and the log is in `folder`.
    pub(super) fn open_with(
        path: &Path,
        folder: Arc<dyn Folder>,
        tuning: Tuning,
    ) -> Result<Self, StoreError> {
        let tuning = tuning.for_disk(Disk::of(path)?.total);
        volume::drop_ballast(path);
        let opened = Opened::new(path, folder.clone(), tuning)?;
        Ok(Self {
            path: path.to_owned(),
            tuning,
            folder,
            cleaner: Mutex::default(),

            faults: (opened.confirmed.clone(), opened.cannot_flush.clone()).into(),
            opened: Some(opened).into(),
            need: Mutex::default(),
            shortage: Mutex::default(),
            gainable_bytes: 0.into(),
            counting_bytes: 0.into(),
            writes: Activity::default(),
            syncs: Activity::default(),
            sync_times: Histogram::new(DISK_SECONDS),
        })
    }

    /// Whether the store in this folder holds back space, as only one that a broker has run on does.
    pub fn has_reserve(path: &Path) -> bool {
        path.join(volume::BALLAST).exists()
    }

    /// The greatest key of `range`.
    pub fn last_key(&self, table: Table, range: &Range<RawKey>) -> Result<Option<RawKey>, StoreError> {
        self.with(|store| store.tables.last_key(table, range))
    }

    /// Stores the changes with one write and one sync, and gives the room that they take in the log.
    /// After an error they are stored whole or not at all.
    pub fn write(&self, changes: &[Change]) -> Result<u64, StoreError> {
        self.write_freeing(changes, 0)
    }

    fn write_freeing(&self, changes: &[Change], freed_bytes: u64) -> Result<u64, StoreError> {
        let began = Instant::now();
        let bytes = self.changing(|store| store.write(changes, freed_bytes))?;
        if self.tuning.sync {
            self.sync_times.observe(began.elapsed().as_secs_f64());
        }
        Ok(bytes)
    }

    /// Applies commits that were [written](Self::write) as entries, and then `more`, all at once. That is
    /// durable only after a [flush](Self::flush), and the entries must stay until then. `more` has no large body.
    pub fn apply(&self, commits: &[LoggedCommit], more: &[Change]) -> Result<(), StoreError> {
        self.changing(|store| store.apply(commits, more))
    }

    fn changing<T>(&self, change: impl FnOnce(&Opened) -> Result<T, StoreError>) -> Result<T, StoreError> {
        self.with(|store| self.writes.around(|| store.await_working_flushes().and_then(|()| change(store))))
    }

    /// Makes the tables durable.
    pub fn flush(&self) -> Result<(), StoreError> {
        self.with(|store| match store.flush() {
            Err(_) if store.cannot_flush.load(SeqCst) => store.await_working_flushes(),
            outcome => outcome,
        })
    }

    /// Makes the side file durable, and without `sync` the commits too.
    pub fn sync(&self) -> Result<(), StoreError> {
        self.with(|store| {
            self.syncs.around(|| {
                if !self.tuning.sync {
                    store.confirmed.sync_frames()?;
                }
                store.confirmed.sync_side_file()
            })
        })
    }

    /// Fails if a sync has, since the store was last opened.
    pub fn check_syncs(&self) -> Result<(), StoreError> {
        self.faults.lock().0.check()
    }

    /// Whether the last flush has failed. Writes wait meanwhile.
    pub fn cannot_flush(&self) -> bool {
        self.faults.lock().1.load(SeqCst)
    }

    /// From now on a write fails if the tables cannot be flushed, and so does one that waits for that.
    pub fn lose_patience(&self) {
        self.opened
            .try_read()
            .iter()
            .flat_map(|opened| &**opened)
            .for_each(|store| store.is_patient.store(false, SeqCst));
    }

    /// Waits for the flush that is under way, and tries it again if it fails.
    pub fn mend_flushes(&self) -> Result<(), StoreError> {
        self.with(|store| store.await_flush().or_else(|_| store.flush()))
    }

    /// The size of the segments that hold entries of Raft's.
    pub fn pinned_bytes(&self) -> Result<u64, StoreError> {
        self.with(|store| {
            let pinned = cleaning::pinned(store)?;
            Ok(store
                .usage
                .lock()
                .iter()
                .filter(|(id, _)| pinned.contains(id))
                .map(|(_, used)| used.end)
                .sum())
        })
    }

    /// Makes all commits durable and closes the files, whoever still refers to the store.
    pub fn close(&self) -> Result<(), StoreError> {
        let ended = self.with(|store| {
            store.tail.lock().seal()?;
            store.confirmed.sync_side_file()?;
            // This only spares the next start a replay.
            if store.check_flushes().is_ok() && !store.tables.are_compactions_behind() {
                let _ = store.flush();
            }
            Ok(())
        });
        self.interrupt();
        drop(self.opened.write().take());
        ended.or_else(|error| if let StoreError::Closed = error { Ok(()) } else { Err(error) })
    }

    /// Ends cleaning and compacting, which would otherwise hold their locks until they are done.
    pub(super) fn interrupt(&self) {
        if let Some(store) = &*self.opened.read() {
            store.tables.stop();
        }
    }

    /// Closes the store and opens it again. Readers wait meanwhile.
    fn reopen(&self) -> Result<(), StoreError> {
        self.interrupt();
        let mut opened = self.opened.write();
        drop(opened.take());

        volume::drop_ballast(&self.path);
        let store = opened.insert(Opened::new(&self.path, self.folder.clone(), self.tuning)?);
        *self.faults.lock() = (store.confirmed.clone(), store.cannot_flush.clone());
        Ok(())
    }

    pub(super) fn with<T>(
        &self,
        work: impl FnOnce(&Opened) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        work(self.opened.read().as_ref().ok_or(StoreError::Closed)?)
    }
}

impl AllTables for DiskStore {
    fn get_in(&self, table: Table, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.with(|store| store.get(table, key))
    }

    fn scan_in(
        &self,
        table: Table,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        self.with(|store| {
            let (mut range, mut found) = (range.clone(), Vec::new());
            // A row may be deleted before its value is read.
            loop {
                let wanted = limit - found.len();
                let rows = store.tables.scan(table, &range, wanted)?;
                let rest = rows.last().filter(|_| rows.len() == wanted).map(|(last, _)| after(last));
                for (key, row) in rows {
                    found.extend(store.resolve(table, &key, row)?.map(|value| (key, value)));
                }
                let Some(rest) = rest.filter(|_| found.len() < limit) else { return Ok(found) };
                range.start = rest;
            }
        })
    }
}

impl Store for DiskStore {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.get_in(Table::Rows(family), key)
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        self.scan_in(Table::Rows(family), range, limit)
    }
}

impl Committer for DiskStore {
    fn commit(&self, commit: &Commit) -> Result<(), StoreError> {
        self.write_freeing(&Change::all_of(commit), commit.freed_bytes).map(drop)
    }

    fn space(&self) -> Result<Space, StoreError> {
        self.measure_space()
    }

    /// The log takes no frame after a failed one until it is opened again.
    fn recover(&self) -> Result<(), StoreError> {
        self.reopen()
    }
}
