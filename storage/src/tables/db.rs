//! Reading and writing RocksDB.

use std::{
    ops::{ControlFlow, Range},
    path::Path,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use popq_engine::rows::{RawKey, StoreError};
use rocksdb::{
    BottommostLevelCompaction, ColumnFamily, CompactOptions, DB, FlushOptions, ReadOptions, WriteBatch,
    WriteOptions, checkpoint::Checkpoint,
};

use super::options::{MOST_UNCOMPACTED_FILES, Tuning};
use crate::changes::{Action, Change, Table};

/// About what a row takes in a memtable beside its key and value.
const ROW_OVERHEAD_BYTES: usize = 32;

/// A flush that has not begun after this long will not.
const FLUSH_BEGINS_WITHIN: Duration = Duration::from_secs(1);

pub struct Tables {
    pub db: DB,
    is_stopped: AtomicBool,
}

impl From<DB> for Tables {
    fn from(db: DB) -> Self {
        Self { db, is_stopped: false.into() }
    }
}

/// Changes that are applied at once.
pub struct Batch<'a> {
    tables: &'a Tables,
    rows: WriteBatch,
    /// The table of the last change, which most share with the next.
    last: Option<(Table, &'a ColumnFamily)>,
}

pub fn failure(error: rocksdb::Error) -> StoreError {
    match error.kind() {
        rocksdb::ErrorKind::Corruption => StoreError::Damaged(error.into_string()),
        rocksdb::ErrorKind::ShutdownInProgress => StoreError::Closed,
        _ => StoreError::Failed(error.into_string()),
    }
}

pub fn failure_to_open(error: rocksdb::Error) -> StoreError {
    if error.as_ref().contains("No such file") { failure(error).into_damage() } else { failure(error) }
}

impl Tables {
    pub fn create(path: &Path) -> Result<(), StoreError> {
        let mut options = Tuning::SMALL.options()?;
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        DB::open_cf_descriptors(&options, path, Tuning::SMALL.families()).map(drop).map_err(failure)
    }

    /// It fails if a file is missing, and changes nothing.
    pub fn open_read_only(path: &Path, tuning: &Tuning) -> Result<Self, StoreError> {
        DB::open_cf_descriptors_read_only(&tuning.options()?, path, tuning.families(), false)
            .map(Self::from)
            .map_err(failure_to_open)
    }

    /// It is read-only, and does without the files that are missing.
    pub fn open_damaged(path: &Path, tuning: &Tuning) -> Result<Self, StoreError> {
        let mut options = tuning.options()?;
        options.set_paranoid_checks(false);
        DB::open_cf_descriptors_read_only(&options, path, tuning.families(), false)
            .map(Self::from)
            .map_err(failure)
    }

    /// Reads verify their checksums all the same. With RocksDB's paranoid checks, a compaction that met one damaged
    /// block would stop every write.
    pub fn open(path: &Path, tuning: &Tuning) -> Result<Self, StoreError> {
        let mut options = tuning.options()?;
        options.set_paranoid_checks(false);
        DB::open_cf_descriptors(&options, path, tuning.families()).map(Self::from).map_err(failure)
    }

    fn handle(&self, table: Table) -> &ColumnFamily {
        self.db.cf_handle(table.name()).expect("every table is opened with the store")
    }

    pub fn get(&self, table: Table, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        Ok(self.db.get_cf(self.handle(table), key).map_err(failure)?.map(Bytes::from))
    }

    pub fn scan(
        &self,
        table: Table,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        let mut rows = Vec::new();
        let visited = self.visit(table, range, ReadOptions::default(), |key, value| {
            rows.push((key.to_vec(), Bytes::copy_from_slice(value)));
            Ok(if rows.len() == limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        });
        visited.map(|()| rows)
    }

    /// Visits the rows as they are when it begins, and keeps them out of the cache.
    pub fn sweep(
        &self,
        table: Table,
        range: &Range<RawKey>,
        visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>, StoreError>,
    ) -> Result<(), StoreError> {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        self.visit(table, range, options, visit)
    }

    fn visit(
        &self,
        table: Table,
        range: &Range<RawKey>,
        mut options: ReadOptions,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>, StoreError>,
    ) -> Result<(), StoreError> {
        options.set_iterate_upper_bound(range.end.clone());
        let mut cursor = self.db.raw_iterator_cf_opt(self.handle(table), options);
        cursor.seek(&range.start);
        while let Some((key, value)) = cursor.item()
            && visit(key, value)?.is_continue()
        {
            cursor.next();
        }
        cursor.status().map_err(failure)
    }

    /// The greatest key of `range`.
    pub fn last_key(&self, table: Table, range: &Range<RawKey>) -> Result<Option<RawKey>, StoreError> {
        let mut options = ReadOptions::default();
        options.set_iterate_range(range.clone());
        let mut cursor = self.db.raw_iterator_cf_opt(self.handle(table), options);
        cursor.seek_to_last();
        cursor.status().map(|()| cursor.key().map(Vec::from)).map_err(failure)
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch { tables: self, rows: WriteBatch::with_capacity_bytes(4096), last: None }
    }

    /// Begins to write what is in memory to files, with whatever an earlier flush has failed to write.
    pub fn begin_flush(&self) -> Result<(), StoreError> {
        let mut options = FlushOptions::default();
        options.set_wait(false);
        self.db
            .flush_cfs_opt(&Vec::from_iter(Table::all().map(|table| self.handle(table))), &options)
            .map_err(failure)
    }

    /// Waits for the flushes that have begun, and says whether they have worked. RocksDB neither reports a failed
    /// one nor tries it again, so its own wait would never end.
    pub fn has_flushed(&self) -> bool {
        let mut ran_at = Instant::now();
        while self.awaits_flush() {
            if self.number("rocksdb.num-running-flushes") > 0 || self.background_errors() == 0 {
                ran_at = Instant::now();
            } else if ran_at.elapsed() > FLUSH_BEGINS_WITHIN {
                return false;
            }
            if self.is_stopped.load(SeqCst) {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }

    /// Whether a flush could have to wait for a compaction, which never ends if a table is damaged.
    pub fn are_compactions_behind(&self) -> bool {
        Table::all().any(|table| self.first_level_files(table) + 2 >= MOST_UNCOMPACTED_FILES)
    }

    fn first_level_files(&self, table: Table) -> u64 {
        let files = self.db.property_value_cf(self.handle(table), "rocksdb.num-files-at-level0");
        files.ok().flatten().and_then(|files| files.parse().ok()).unwrap_or(0)
    }

    /// Ends flushes and compactions. Rows can still be read.
    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.db.cancel_all_background_work(false);
    }

    /// Fails once they are stopped, so that long work ends early.
    pub fn check_running(&self) -> Result<(), StoreError> {
        if self.is_stopped.load(SeqCst) { Err(StoreError::Closed) } else { Ok(()) }
    }

    /// Whether a memtable waits to be written to a file.
    fn awaits_flush(&self) -> bool {
        self.total("rocksdb.num-immutable-mem-table") > 0
    }

    /// How many flushes and compactions have failed.
    pub fn background_errors(&self) -> u64 {
        self.number("rocksdb.background-errors")
    }

    /// A property of the whole database.
    pub fn number(&self, name: &str) -> u64 {
        self.db.property_int_value(name).ok().flatten().unwrap_or(0)
    }

    /// It may flush first.
    pub fn compact(&self, table: Table) {
        let mut options = CompactOptions::default();
        options.set_exclusive_manual_compaction(false);
        options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
        self.db.compact_range_cf_opt(self.handle(table), None::<&[u8]>, None::<&[u8]>, &options);
    }

    /// Flushes, and copies the files into the new folder `to`, by links where it can.
    pub fn copy(&self, to: &Path) -> Result<(), StoreError> {
        let copied = Checkpoint::new(&self.db).and_then(|checkpoint| checkpoint.create_checkpoint(to));
        copied.map_err(|error| StoreError::Failed(error.into_string()))
    }

    pub fn property(&self, table: Table, name: &str) -> u64 {
        self.db.property_int_value_cf(self.handle(table), name).ok().flatten().unwrap_or(0)
    }

    pub fn total(&self, name: &str) -> u64 {
        Table::all().map(|table| self.property(table, name)).sum()
    }
}

impl Batch<'_> {
    pub fn add(&mut self, Change { table, key, action }: Change) {
        let last = self.last.filter(|&(last, _)| last == table);
        let (_, handle) = *self.last.insert(last.unwrap_or_else(|| (table, self.tables.handle(table))));
        match action {
            Action::Put(value) => self.rows.put_cf(handle, key, value),
            Action::Delete => self.rows.delete_cf(handle, key),
            Action::DeleteUpTo(end) => self.rows.delete_range_cf(handle, key, end),
        }
    }

    /// Gives about the memory that the rows take until they are flushed.
    pub fn write(self) -> Result<u64, StoreError> {
        let (bytes, mut options) =
            (self.rows.size_in_bytes() + ROW_OVERHEAD_BYTES * self.rows.len(), WriteOptions::default());
        options.disable_wal(true);
        self.tables.db.write_opt(self.rows, &options).map(|()| bytes as u64).map_err(failure)
    }
}
