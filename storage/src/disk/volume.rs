//! The disk under a store.

use std::path::Path;

use popq_engine::rows::StoreError;

/// A file that only holds space, for when something else fills the disk.
pub const BALLAST: &str = "RESERVE";

pub struct Disk {
    pub total: u64,
    pub free: u64,
}

impl Disk {
    pub fn of(path: &Path) -> Result<Self, StoreError> {
        let stat = rustix::fs::statvfs(path)
            .map_err(|error| StoreError::Failed(format!("cannot measure the disk: {error}")))?;
        let bytes = |blocks: u64| {
            if stat.f_blocks == 0 { u64::MAX / 4 } else { blocks.saturating_mul(stat.f_frsize) }
        };
        Ok(Self { total: bytes(stat.f_blocks), free: bytes(stat.f_bavail) })
    }

    /// Room comes back a segment at a time, so on a small disk they are small.
    pub fn most_segment_bytes(&self) -> u64 {
        (self.total / 128).clamp(64 << 10, 64 << 20)
    }
}

pub fn drop_ballast(store: &Path) {
    let _ = std::fs::remove_file(store.join(BALLAST));
}
