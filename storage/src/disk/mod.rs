//! The store on disk: the log, and the tables that are its index.
//!
//! A commit is appended to the log and synced, and then applied to the tables, where a large body becomes a place in
//! the log. The tables are flushed now and then, with the position that they have reached. A start replays the rest.

mod cleaning;
mod copy;
mod opened;
mod read_only;
mod readings;
mod recovery;
mod space;
mod store;
#[cfg(test)]
mod tests;
mod usage;
mod volume;

pub use opened::LoggedCommit;
pub use read_only::ReadOnly;
pub use readings::Readings;
pub use store::{DISK_SECONDS, DiskStore};
pub use volume::Disk;
