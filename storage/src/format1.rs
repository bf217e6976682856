//! Reading a store of format 1, and copying it into one of today's.
//!
//! That was RocksDB alone, with its write-ahead log, and with large values in blob files. Its `messages` also held
//! what is now in `bodies`, under the same keys and with a checksum. A node's Raft log was a second such store.

use std::{
    ops::{ControlFlow, Range},
    path::Path,
};

use bytes::Bytes;
use popq_engine::rows::{Commit, Family, RawKey, Store, StoreError, checksum, chunks, meta, whole_family};
use rocksdb::{DB, DBRecoveryMode, Options};
use tempfile::TempDir;

use crate::{
    changes::{Change, Table},
    disk::DiskStore,
    tables::{Tables, failure, failure_to_open, values},
};

const SIDE_FILE: &str = "CONFIRMED";
const COMMIT_BYTES: usize = 4 << 20;

/// A stopped store of format 1, read as far as it can be. Nothing in it is changed.
pub struct OldStore {
    tables: Tables,
    /// Why its release would refuse it.
    pub fault: Option<StoreError>,
    /// Whether its families are all as of the same commit.
    pub is_consistent: bool,
    _scratch: Option<TempDir>,
}

fn families() -> impl Iterator<Item = Family> {
    Family::ALL.into_iter().filter(|&family| family != Family::Bodies)
}

/// The family that has a row today.
fn family_now(old: Family, key: &[u8]) -> Family {
    if old == Family::Messages && chunks::is_bodies_key(key) { Family::Bodies } else { old }
}

/// The value that a row of today's `family` has.
fn value_now(family: Family, key: &[u8], old: Bytes) -> Result<Bytes, StoreError> {
    if family == Family::Bodies { checksum::verified(key, &old) } else { Ok(old) }
}

/// Adds a put or a delete of format 1 to a commit of today's.
pub fn set(commit: &mut Commit, old: Family, key: RawKey, value: Option<Bytes>) -> Result<(), StoreError> {
    let family = family_now(old, &key);
    let value = value.map(|value| value_now(family, &key, value)).transpose()?;
    commit.set(family, key, value);
    Ok(())
}

/// Adds a range delete of format 1 to a commit of today's.
pub fn clear(commit: &mut Commit, old: Family, range: Range<RawKey>) {
    if old == Family::Messages {
        commit.clear(Family::Bodies, range.clone());
    }
    commit.clear(old, range);
}

impl OldStore {
    pub fn open(path: &Path) -> Result<Self, StoreError> {
        let (mut options, names) = (Options::default(), || families().map(Family::name));
        options.set_max_open_files(512);
        options.set_track_and_verify_wals_in_manifest(true);
        let fault = match DB::open_cf_for_read_only(&options, path, names(), false)
            .map(Tables::from)
            .map_err(failure_to_open)
        {
            Ok(tables) => {
                let fault = check_reach(&tables, path).and_then(|()| check_blob_files(&tables, path)).err();
                return Ok(Self { tables, fault, is_consistent: true, _scratch: None });
            }
            Err(fault @ StoreError::Damaged(_)) => fault,
            Err(other) => return Err(other),
        };
        options.set_paranoid_checks(false);
        options.set_wal_recovery_mode(DBRecoveryMode::SkipAnyCorruptedRecord);
        if let Ok(db) = DB::open_cf_for_read_only(&options, path, names(), false) {
            return Ok(Self { tables: db.into(), fault: Some(fault), is_consistent: false, _scratch: None });
        }
        // To do without one of its logs, RocksDB must write to the manifest. Read-only, it crashes.
        let scratch = scratch_copy(path).map_err(|cause| {
            StoreError::Failed(format!("cannot make a temporary copy of the logs: {cause}"))
        })?;
        options.set_track_and_verify_wals_in_manifest(false);
        options.set_disable_auto_compactions(true);
        let at_rest = names().map(|name| (name, options.clone()));
        let db = DB::open_cf_with_opts(&options, &scratch, at_rest).map_err(|_| fault.clone())?;
        Ok(Self { tables: db.into(), fault: Some(fault), is_consistent: false, _scratch: Some(scratch) })
    }

    /// It fails if the store has lost a confirmed commit or a file.
    pub fn open_whole(path: &Path) -> Result<Self, StoreError> {
        let mut store = Self::open(path)?;
        store.fault.take().map_or(Ok(store), Err)
    }

    /// Visits every row of one of its own families.
    pub fn for_each(
        &self,
        old: Family,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        self.tables.sweep(Table::Rows(old), &whole_family(), |key, value| {
            visit(key, value).map(ControlFlow::Continue)
        })
    }

    /// Copies every row, and tells `progress` the size of each part.
    pub fn copy_into(&self, to: &DiskStore, mut progress: impl FnMut(u64)) -> Result<(), StoreError> {
        let mut commit = Commit::default();
        let mut write = |commit: Commit| {
            progress(commit.bytes() as u64);
            // The copy counts only once it is flushed, so only the bodies that are to stay in the log go through it.
            let (bodies, rows): (Vec<_>, _) =
                Change::all_of(&commit).into_iter().partition(values::is_placed);
            to.write(&bodies).and_then(|_| to.apply(&[], &rows))
        };
        for old in families() {
            self.for_each(old, |key, value| {
                set(&mut commit, old, key.to_vec(), Some(Bytes::copy_from_slice(value)))?;
                if commit.bytes() < COMMIT_BYTES { Ok(()) } else { write(std::mem::take(&mut commit)) }
            })?;
        }
        write(commit).and_then(|()| to.flush())
    }
}

/// RocksDB would miss one only when it is read.
fn check_blob_files(tables: &Tables, path: &Path) -> Result<(), StoreError> {
    for family in families().filter_map(|family| tables.db.cf_handle(family.name())) {
        let listing =
            tables.db.property_value_cf(family, "rocksdb.sstables").map_err(failure)?.unwrap_or_default();
        for entry in listing.split("blob_file_number: ").skip(1) {
            let name = format!("{:0>6}.blob", entry.split(' ').next().unwrap_or_default());
            if !path.join(&name).exists() {
                return Err(StoreError::Damaged(format!("its file {name} is missing")));
            }
        }
    }
    Ok(())
}

/// The side file has a line with the number of the last confirmed commit, and its CRC-32C.
fn confirmed(path: &Path) -> Result<u64, StoreError> {
    let damaged = |fault: &str| StoreError::Damaged(format!("its file {SIDE_FILE} {fault}"));
    let bytes = std::fs::read(path.join(SIDE_FILE)).map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => damaged("is missing"),
        _ => StoreError::Failed(format!("cannot read {SIDE_FILE}: {error}")),
    })?;
    let line = |number: u64| format!("{number:020} {:08x}\n", crc_fast::crc32_iscsi(&number.to_be_bytes()));
    let text = String::from_utf8_lossy(&bytes);
    let number = text.split(' ').next().and_then(|number| number.parse().ok());
    number.filter(|&number| line(number) == text).ok_or_else(|| damaged("does not match its checksum"))
}

fn check_reach(tables: &Tables, path: &Path) -> Result<(), StoreError> {
    let last = meta::commit_number(tables.get(Table::Rows(Family::Meta), &meta::raw_state_key())?)?;
    match confirmed(path)? {
        confirmed if confirmed > last => Err(StoreError::Damaged(format!(
            "commits {} to {confirmed} were confirmed and are missing: a .log file is damaged, cut short or deleted",
            last + 1
        ))),
        _ => Ok(()),
    }
}

/// Tables and blob files are never changed, so links stand for them.
fn scratch_copy(store: &Path) -> std::io::Result<TempDir> {
    let scratch = tempfile::Builder::new().prefix("popq-verify-").tempdir()?;
    for entry in store.read_dir()? {
        let name = entry?.file_name();
        let (from, to, name) = (store.join(&name), scratch.path().join(&name), name.to_string_lossy());
        if name.ends_with(".sst") || name.ends_with(".blob") {
            std::os::unix::fs::symlink(from, to)?;
        } else if name.ends_with(".log") || name.starts_with("MANIFEST") || name == "CURRENT" {
            std::fs::copy(from, to)?;
        }
    }
    Ok(scratch)
}

fn table_then(family: Family) -> Table {
    Table::Rows(if family == Family::Bodies { Family::Messages } else { family })
}

/// It shows the rows in today's families. Whatever cannot be read counts as damaged.
impl Store for OldStore {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let value = self.tables.get(table_then(family), key).map_err(StoreError::into_damage)?;
        value.map(|value| value_now(family, key, value)).transpose()
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        let (shares_rows, mut rows) = (table_then(family) == Table::Rows(Family::Messages), Vec::new());
        let scanned = self.tables.sweep(table_then(family), range, |key, value| {
            if !shares_rows || family_now(Family::Messages, key) == family {
                rows.push((key.to_vec(), value_now(family, key, Bytes::copy_from_slice(value))?));
            }
            Ok(if rows.len() == limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        });
        scanned.map(|()| rows).map_err(StoreError::into_damage)
    }
}
