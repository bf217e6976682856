//! Where popq's rows are kept, and all that reads them off the engine's thread. This crate is a part of
//! `popq-server`, and has no stable API.
#![expect(missing_docs, reason = "only popq's own crates use this one")]

mod activity;
mod body_cache;
pub mod copies;
mod memory;
mod salvage;
mod search;
#[cfg(feature = "rocksdb")]
mod tables;
#[cfg(test)]
mod tests;

pub use activity::{Activity, Watch};
pub use body_cache::{BodyCache, Slot};
pub use memory::{MemoryStore, UNREADABLE};
pub use salvage::{Finding, Survey};
pub use search::Search;
#[cfg(feature = "rocksdb")]
pub use tables::{DISK_SECONDS, ReadOnly, Readings, Rocks, Tuning};
