//! How far the log is durable, and the side file that says so.
//!
//! Each frame says how far the log was synced before it. So only of the last frames can the log itself not tell
//! whether they were torn before anybody was told of them, or were confirmed and are lost. The side file can.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use popq_engine::rows::StoreError;

use super::{
    files::{File, Folder, Mode, Via, cannot, open_existing},
    layout::{Position, segment_name},
};

const NAME: &str = "CONFIRMED";

pub struct Confirmed {
    side_file: Arc<dyn File>,
    /// The last frame that is durable. The lock is held while the side file is written.
    synced: Mutex<u64>,
    /// It is held while a segment is synced. Of two syncs at once, the system would tell only one of a failure.
    syncing: Mutex<()>,
    /// The last frame that the side file durably names.
    noted: AtomicU64,
    /// The last frame that was written, with its segment, while it may not be durable.
    unsynced: Mutex<Option<(Arc<dyn File>, Position)>>,
    /// After a sync has failed, the system may have dropped the writes and would call the next sync a
    /// success. So nothing more is written or synced until the log is opened again.
    failure: Mutex<Option<StoreError>>,
}

/// A line of fixed length: the frame's number, its segment, and a CRC-32C.
fn line(frame: u64, segment: u64) -> String {
    let numbers = format!("{frame:020} {segment:020}");
    format!("{numbers} {:08x}\n", crc_fast::crc32_iscsi(numbers.as_bytes()))
}

impl Confirmed {
    /// Gives the frame that the side file names, and its segment.
    pub fn read(folder: &dyn Folder) -> Result<(u64, u64), StoreError> {
        let bytes = open_existing(folder, NAME)?.read(0, 64, Via::Cache).map_err(cannot("read", NAME))?;
        let text = String::from_utf8_lossy(&bytes);
        let mut numbers = text.split(' ').map(|number| number.parse().ok());
        let found = numbers.next().flatten().zip(numbers.next().flatten());
        found
            .filter(|&(frame, segment)| line(frame, segment) == text)
            .ok_or_else(|| StoreError::Damaged(format!("its file {NAME} does not match its checksum")))
    }

    /// Durably says that the log is synced up to `last`.
    pub fn create(folder: &dyn Folder, last: Position) -> Result<Self, StoreError> {
        let create = || {
            let side_file = folder.open(NAME, Mode::Write)?;
            side_file.write(0, line(last.frame, last.segment).as_bytes(), Via::Cache)?;
            side_file.sync_data().and_then(|()| folder.sync()).map(|()| side_file)
        };
        Ok(Self {
            side_file: create().map_err(cannot("write", NAME))?,
            synced: last.frame.into(),
            syncing: Mutex::default(),
            noted: last.frame.into(),
            unsynced: Mutex::default(),
            failure: Mutex::default(),
        })
    }

    /// Fails if a sync has.
    pub fn check(&self) -> Result<(), StoreError> {
        self.failure.lock().clone().map_or(Ok(()), Err)
    }

    pub(super) fn synced(&self) -> u64 {
        *self.synced.lock()
    }

    /// A frame was written. All that are in other segments are durable.
    pub(super) fn note_written(&self, segment: &Arc<dyn File>, frame: Position) {
        *self.unsynced.lock() = Some((segment.clone(), frame));
    }

    /// Makes all frames durable, and says so in the side file, where it outlasts the process but not yet a power cut.
    pub fn sync_frames(&self) -> Result<(), StoreError> {
        let _syncing = self.syncing.lock();
        self.check()?;
        let Some((segment, last)) = self.unsynced.lock().clone() else { return Ok(()) };
        segment.sync_data().map_err(|error| self.fail(&segment_name(last.segment), error))?;
        let mut synced = self.synced.lock();
        let line = line(last.frame, last.segment);
        self.side_file.write(0, line.as_bytes(), Via::Cache).map_err(cannot("write", NAME))?;
        *synced = last.frame;
        self.unsynced.lock().take_if(|(_, latest)| *latest == last);
        Ok(())
    }

    pub fn sync_side_file(&self) -> Result<(), StoreError> {
        self.check()?;
        let synced = self.synced();
        if self.noted.load(SeqCst) < synced {
            self.side_file.sync_data().map_err(|error| self.fail(NAME, error))?;
            self.noted.fetch_max(synced, SeqCst);
        }
        Ok(())
    }

    fn fail(&self, name: &str, error: io::Error) -> StoreError {
        let failure = StoreError::Failed(format!("a sync of the store's file {name} has failed: {error}"));
        self.failure.lock().insert(failure).clone()
    }
}
