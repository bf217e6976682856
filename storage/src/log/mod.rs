//! The commit log: numbered segment files that hold checksummed frames. It knows nothing of what is in a frame.
//!
//! `docs/storage.md` has the layout of the files, and the reasons for it.

mod blocks;
mod confirmed;
mod files;
mod layout;
mod memory_folder;
mod os_folder;
mod replay;
mod segments;
mod tail;
#[cfg(test)]
mod tests;

pub use confirmed::Confirmed;
pub use files::{File, Folder, Mode, Via};
pub use layout::{BLOCK, Place, Position, segment_name};
pub use memory_folder::{Fault, MemoryFolder};
pub use os_folder::OsFolder;
pub use replay::{Frame, replay};
pub use segments::{KeptSegment, Segments};
pub use tail::{LEAST_SEGMENT_BYTES, Tail};
