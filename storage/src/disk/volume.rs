//! The disk under a store.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use popq_engine::rows::StoreError;

/// A file that only holds space, for when something else fills the disk.
pub const BALLAST: &str = "RESERVE";
/// Whatever fills the disk counts as having stopped when it has taken nothing for this long.
const STOPPED_AFTER: Duration = Duration::from_secs(1);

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

    pub fn ballast_bytes(&self) -> u64 {
        (self.total / 16).min(32 << 20)
    }
}

/// The least free space since the disk became all but full, and when that was first seen.
#[derive(Default)]
pub struct Shortage(Option<(u64, Instant)>);

impl Shortage {
    /// Says whether to drop the ballast now. A program that is still filling the disk would take that room too.
    pub fn needs_ballast(&mut self, disk: &Disk, now: Instant) -> bool {
        let least = self.0.filter(|&(least, _)| least <= disk.free).unwrap_or((disk.free, now));
        self.0 = (disk.free < disk.ballast_bytes()).then_some(least);
        self.0.is_some_and(|(_, since)| now.duration_since(since) >= STOPPED_AFTER)
    }
}

pub fn drop_ballast(store: &Path) {
    let _ = std::fs::remove_file(store.join(BALLAST));
}

#[test]
fn the_ballast_is_kept_until_the_disk_has_stopped_filling() {
    let (mut shortage, start) = (Shortage::default(), Instant::now());
    let mut needs_ballast = |seconds, free_mib: u64| {
        let disk = Disk { total: 1 << 40, free: free_mib << 20 };
        shortage.needs_ballast(&disk, start + Duration::from_secs(seconds))
    };
    assert!(!needs_ballast(0, 40) && !needs_ballast(5, 40));
    assert!(!needs_ballast(6, 30) && !needs_ballast(8, 20) && !needs_ballast(10, 1));
    // A flush that fails gives its room back, and takes it again.
    assert!(!needs_ballast(10, 5) && needs_ballast(11, 1));
    assert!(!needs_ballast(12, 100) && !needs_ballast(20, 10) && needs_ballast(21, 10));
}
