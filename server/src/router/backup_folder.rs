//! Writing a backup where it will last.

use std::{path::Path, sync::Arc};

use popq_protocol::wire::{Code, Refusal};
use popq_storage::DiskStore;

use super::backups::Backups;
use crate::data_dir::DataDir;

pub fn backups(data: &Arc<DataDir>, store: &Arc<DiskStore>) -> Backups {
    // Weak, so that a connection that lingers does not keep the folder locked.
    let (data, store) = (Arc::downgrade(data), store.clone());
    Backups::new(move |path: &Path| {
        if !path.is_absolute() {
            return Err(Refusal::new(Code::Invalid, "a backup's path must be absolute"));
        }
        let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
        if path
            .ancestors()
            .find_map(|folder| folder.canonicalize().ok())
            .is_some_and(|real| is_private(&real, &mounts))
        {
            let message = "no backup was made: systemd's PrivateTmp hides that folder from all but the broker, and deletes it when the broker stops; choose another";
            return Err(Refusal::new(Code::Invalid, message));
        }
        let data = data.upgrade().ok_or_else(|| Refusal::new(Code::Storage, "the broker is stopping"))?;
        data.back_up(&store, path)
            .map_err(|error| Refusal::new(Code::Storage, format!("no backup was made: {error}")))
    })
}

/// Whether the path is in a temporary folder that systemd has made for this service alone.
/// In a line of `mounts`, the fourth word is the folder that is mounted, and the fifth is where.
fn is_private(path: &Path, mounts: &str) -> bool {
    let mounts = mounts.lines().filter_map(|line| line.split(' ').nth(3).zip(line.split(' ').nth(4)));
    let nearest = mounts.filter(|(_, place)| path.starts_with(place)).max_by_key(|(_, place)| place.len());
    nearest.is_some_and(|(folder, _)| folder.contains("/systemd-private-"))
}

#[test]
fn only_the_nearest_mount_counts() {
    let mounts = "1 0 8:1 / / ro - ext4 /dev/sda1 rw
2 1 8:1 /var/tmp/systemd-private-1-popq.service-x/tmp /var/tmp rw - ext4 /dev/sda1 rw
3 2 8:2 / /var/tmp/kept rw - ext4 /dev/sda2 rw";
    let private = ["/var/tmp", "/var/tmp/a/b", "/var/tmp/kept/a", "/var/tmp2", "/var/lib"]
        .map(|path| is_private(Path::new(path), mounts));
    assert_eq!(private, [true, true, false, false, false]);
}
