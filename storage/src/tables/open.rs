//! Opening a store without hiding what is wrong with it.

use std::{ops::Range, path::Path};

use bytes::Bytes;
use rocksdb::{DB, DBRecoveryMode};
use tempfile::TempDir;

use popq_engine::rows::{Family, RawKey, Store, StoreError, meta};

use super::{
    confirmed::Confirmed,
    db::{failure, get, handle, scan},
    options::Tuning,
};

/// Gives the number of the last commit that the database holds.
pub fn last_commit(db: &DB) -> Result<u64, StoreError> {
    meta::commit_number(get(db, Family::Meta, &meta::raw_state_key()).map_err(failure)?)
}

pub fn create(path: &Path, tuning: &Tuning) -> Result<(), StoreError> {
    let mut options = tuning.options();
    options.create_if_missing(true);
    DB::open_cf_descriptors(&options, path, tuning.families()).map_err(failure)?;
    Confirmed::create(path, 0).map(drop)
}

pub fn open(path: &Path, tuning: &Tuning) -> Result<DB, StoreError> {
    // Recovery would delete the log after the damage, so the store is first looked at read-only.
    check_whole(&read_only(path, tuning)?, path)?;
    // Recovery flushes what the log holds to synced tables. So a commit that was written but not
    // synced before a crash is durable by the time that a repeated request is answered from it.
    DB::open_cf_descriptors(&tuning.options(), path, tuning.families()).map_err(failure)?;
    // Reads verify their checksums all the same. With these checks, a compaction that met one
    // damaged block would stop every write; without them, recovery would skip damage in the log.
    let mut options = tuning.options();
    options.set_paranoid_checks(false);
    DB::open_cf_descriptors(&options, path, tuning.families()).map_err(failure)
}

fn read_only(path: &Path, tuning: &Tuning) -> Result<DB, StoreError> {
    DB::open_cf_descriptors_read_only(&tuning.options(), path, tuning.families(), false).map_err(|error| {
        match failure(error) {
            StoreError::Failed(cause) if cause.contains("No such file") => StoreError::Damaged(cause),
            other => other,
        }
    })
}

fn check_whole(db: &DB, path: &Path) -> Result<(), StoreError> {
    check_reach(db, path).and_then(|()| check_blob_files(db, path))
}

/// RocksDB would miss one only when it is read.
fn check_blob_files(db: &DB, path: &Path) -> Result<(), StoreError> {
    for family in Family::ALL {
        let listing = db
            .property_value_cf(handle(db, family), "rocksdb.sstables")
            .map_err(failure)?
            .unwrap_or_default();
        for entry in listing.split("blob_file_number: ").skip(1) {
            let name = format!("{:0>6}.blob", entry.split(' ').next().unwrap_or_default());
            if !path.join(&name).exists() {
                return Err(StoreError::Damaged(format!("its file {name} is missing")));
            }
        }
    }
    Ok(())
}

fn check_reach(db: &DB, path: &Path) -> Result<(), StoreError> {
    let (last, confirmed) = (last_commit(db)?, Confirmed::read(path)?);
    if last >= confirmed {
        return Ok(());
    }
    let names = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut logs: Vec<_> =
        names.filter_map(|name| name.into_string().ok()).filter(|name| name.ends_with(".log")).collect();
    logs.sort();
    let logs = if logs.is_empty() { "no .log file is left".to_owned() } else { logs.join(", ") };
    Err(StoreError::Damaged(format!(
        "commits {} to {confirmed} were confirmed and are missing: its write-ahead log ({logs}) is damaged, cut short or deleted",
        last + 1
    )))
}

/// A stopped store, read as far as it can be. Nothing in it is changed.
pub struct ReadOnly {
    db: DB,
    /// Why a broker would refuse it.
    pub fault: Option<StoreError>,
    /// Whether its families are all as of the same commit.
    pub is_consistent: bool,
    _scratch: Option<TempDir>,
}

impl ReadOnly {
    pub fn open(path: &Path, tuning: &Tuning) -> Result<Self, StoreError> {
        let fault = match read_only(path, tuning) {
            Ok(db) => {
                return Ok(Self {
                    fault: check_whole(&db, path).err(),
                    db,
                    is_consistent: true,
                    _scratch: None,
                });
            }
            Err(fault @ StoreError::Damaged(_)) => fault,
            Err(other) => return Err(other),
        };
        let mut options = tuning.options();
        options.set_paranoid_checks(false);
        options.set_wal_recovery_mode(DBRecoveryMode::SkipAnyCorruptedRecord);
        if let Ok(db) = DB::open_cf_descriptors_read_only(&options, path, tuning.families(), false) {
            return Ok(Self { db, fault: Some(fault), is_consistent: false, _scratch: None });
        }
        // To do without one of its logs, RocksDB must write to the manifest. Read-only, it crashes.
        let scratch = scratch_copy(path).map_err(|cause| {
            StoreError::Failed(format!("cannot make a temporary copy of the logs: {cause}"))
        })?;
        options.set_track_and_verify_wals_in_manifest(false);
        let db = DB::open_cf_descriptors(&options, &scratch, tuning.families_at_rest())
            .map_err(|_| fault.clone())?;
        Ok(Self { db, fault: Some(fault), is_consistent: false, _scratch: Some(scratch) })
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

/// Whatever cannot be read counts as damaged.
impl Store for ReadOnly {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        get(&self.db, family, key).map_err(|error| StoreError::Damaged(error.into_string()))
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        scan(&self.db, family, range, limit).map_err(|error| StoreError::Damaged(error.into_string()))
    }
}
