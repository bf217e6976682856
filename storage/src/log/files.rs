//! All that the log needs of a file system, so that tests can put a faulty one in its place.

use std::{io, sync::Arc};

use bytes::Bytes;
use popq_engine::rows::StoreError;

pub trait Folder: Send + Sync {
    fn list(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str, mode: Mode) -> io::Result<Arc<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the names of its files durable.
    fn sync(&self) -> io::Result<()>;
}

pub trait File: Send + Sync {
    fn length(&self) -> io::Result<u64>;
    /// Whether the file has another name too, as in a backup.
    fn is_linked(&self) -> io::Result<bool>;
    /// Makes the file at least this long, and reserves its room where the file system can.
    fn allocate(&self, length: u64) -> io::Result<()>;
    fn truncate(&self, length: u64) -> io::Result<()>;
    /// Gives fewer bytes only at the end of the file.
    fn read(&self, offset: u64, length: usize, via: Via) -> io::Result<Bytes>;
    /// With [`Via::Device`], the offset, the length and the address of `bytes` are multiples of a block.
    fn write(&self, offset: u64, bytes: &[u8], via: Via) -> io::Result<()>;
    /// Makes what was written durable.
    fn sync_data(&self) -> io::Result<()>;
    /// Makes its length and its room durable too.
    fn sync_all(&self) -> io::Result<()>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Read,
    /// The file is made if it is missing.
    Write,
}

/// Whether bytes pass through the system's page cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Via {
    Cache,
    Device,
}

/// Gives what turns an error of the system into one that names the file.
pub fn cannot(verb: &str, name: &str) -> impl Fn(io::Error) -> StoreError {
    move |error| StoreError::Failed(format!("cannot {verb} {name}: {error}"))
}

/// Opens a file that the store cannot do without.
pub fn open_existing(folder: &dyn Folder, name: &str) -> Result<Arc<dyn File>, StoreError> {
    folder.open(name, Mode::Read).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => StoreError::Damaged(format!("its file {name} is missing")),
        _ => cannot("open", name)(error),
    })
}
