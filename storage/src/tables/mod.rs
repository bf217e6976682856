//! The tables of rows, on RocksDB. They are written without RocksDB's own log, and flushed all at once.

mod db;
mod garbage;
mod options;
pub mod values;

pub use db::{Batch, Tables, failure, failure_to_open};
pub use garbage::Garbage;
pub use options::Tuning;
