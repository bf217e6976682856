//! The tables of rows, on RocksDB.

mod confirmed;
mod db;
mod disk;
mod open;
mod options;
mod readings;
mod rocks;
mod space;

pub use open::ReadOnly;
pub use options::Tuning;
pub use readings::Readings;
pub use rocks::{DISK_SECONDS, Rocks};
