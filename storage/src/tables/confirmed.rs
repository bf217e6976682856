//! The side file that says how far the store must reach.
//!
//! RocksDB cannot tell a torn last write, which nobody was told of, from a log that has lost
//! confirmed commits. This file can.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use popq_engine::rows::StoreError;

const NAME: &str = "CONFIRMED";

pub struct Confirmed(File);

/// A line of fixed length: the commit's number, and its CRC-32C.
fn line(number: u64) -> String {
    format!("{number:020} {:08x}\n", crc_fast::crc32_iscsi(&number.to_be_bytes()))
}

fn failed(error: io::Error) -> StoreError {
    StoreError::Failed(format!("cannot write {NAME}: {error}"))
}

impl Confirmed {
    pub fn read(store: &Path) -> Result<u64, StoreError> {
        let damaged = |fault: &str| StoreError::Damaged(format!("its file {NAME} {fault}"));
        let bytes = std::fs::read(store.join(NAME)).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damaged("is missing"),
            _ => StoreError::Failed(format!("cannot read {NAME}: {error}")),
        })?;
        let text = String::from_utf8_lossy(&bytes);
        let number = text.split(' ').next().and_then(|number| number.parse().ok());
        number.filter(|&number| line(number) == text).ok_or_else(|| damaged("does not match its checksum"))
    }

    /// Durably says `number`.
    pub fn create(store: &Path, number: u64) -> Result<Self, StoreError> {
        let file = File::options().write(true).create(true).truncate(false).open(store.join(NAME));
        let confirmed = Self(file.map_err(failed)?);
        confirmed.write(number)?;
        confirmed.sync()?;
        File::open(store).and_then(|folder| folder.sync_all()).map_err(failed)?;
        Ok(confirmed)
    }

    /// The commit must be durable. Once this returns, it outlasts the process but not yet a power cut.
    pub fn write(&self, number: u64) -> Result<(), StoreError> {
        self.0.write_all_at(line(number).as_bytes(), 0).map_err(failed)
    }

    /// This follows each sync of RocksDB's. On macOS that may be a plain `fsync`, which leaves the data in
    /// the drive's cache. Rust's is `F_FULLFSYNC`, which empties all of that cache.
    pub fn flush_drive(&self) -> Result<(), StoreError> {
        if cfg!(target_vendor = "apple") { self.sync() } else { Ok(()) }
    }

    pub fn sync(&self) -> Result<(), StoreError> {
        self.0.sync_data().map_err(failed)
    }
}
