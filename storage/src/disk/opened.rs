//! The log and the tables, while they are open.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use popq_engine::rows::StoreError;

use super::{
    recovery::Recovery,
    usage::{self, Usage},
    volume::Disk,
};
use crate::{
    changes::{Action, Change, Table},
    log::{BLOCK, Confirmed, Folder, Segments, Tail},
    tables::{Batch, Garbage, Tables, Tuning, values},
};

pub struct Opened {
    pub since: Instant,
    pub tuning: Tuning,
    pub tables: Tables,
    pub segments: Arc<Segments>,
    pub confirmed: Arc<Confirmed>,
    /// It is held from a frame's append until the tables have it, so that they get the frames in order.
    pub tail: Mutex<Tail>,
    /// It is held while the tables are changed.
    pub unflushed: Mutex<Unflushed>,
    pub usage: Mutex<Usage>,
    pub garbage: Garbage,
    /// About the size of the bodies that were deleted since they were last counted.
    pub freed_bytes: AtomicU64,
    /// The size of all frames since it was opened.
    pub appended_bytes: AtomicU64,
    /// Whether the last flush has failed. Nothing more is written meanwhile, since it would stay in memory.
    pub cannot_flush: Arc<AtomicBool>,
    /// It is that of the tuning, until the broker stops.
    pub is_patient: AtomicBool,
    pub stall: Mutex<Stall>,
    /// How many pieces of work need every frame synced, whatever the tuning says.
    syncing: AtomicUsize,
}

/// What has come since the last flush began.
#[derive(Default)]
pub struct Unflushed {
    log_bytes: u64,
    row_bytes: u64,
}

/// How writes have waited for a flush to begin, which waits for the one before and for compactions that lag.
#[derive(Clone, Copy, Default)]
pub struct Stall {
    pub since: Option<Instant>,
    /// The time of the waits that have ended.
    pub total: Duration,
}

/// A commit that lies in the log already, as a value of [`Table::Entries`].
pub struct LoggedCommit {
    pub key: Vec<u8>,
    pub value: Bytes,
    /// Where in the value its encoded changes start.
    pub changes_at: usize,
    pub freed_bytes: u64,
}

impl Opened {
    /// It changes nothing if the store has lost a confirmed commit or a file.
    pub fn new(path: &Path, folder: Arc<dyn Folder>, tuning: Tuning) -> Result<Self, StoreError> {
        let segments = Arc::new(Segments::new(folder.clone())?);
        let Recovery { usage, frames, log_bytes, fault } =
            Recovery::of(&Tables::open_read_only(path, &tuning)?, &*folder, &segments)?;
        fault.map_or(Ok(()), Err)?;

        let last = usage.last();
        segments.remove_strays(|id| usage.has(id))?;
        if last.frame > 0 {
            segments.trim(last.segment, last.end)?;
        }
        let (tables, mut row_bytes) = (Tables::open(path, &tuning)?, 0);
        for frame in frames {
            let mut batch = tables.batch();
            Change::decode_all(&frame)?.into_iter().for_each(|change| batch.add(change));
            row_bytes += batch.write()?;
        }
        let confirmed = Arc::new(Confirmed::create(&*folder, last)?);
        let tail = Tail::new(segments.clone(), confirmed.clone(), last, Disk::of(path)?.most_segment_bytes());
        Ok(Self {
            since: Instant::now(),
            tuning,
            tables,
            segments,
            confirmed,
            tail: tail.into(),
            unflushed: Unflushed { log_bytes, row_bytes }.into(),
            usage: usage.into(),
            garbage: Garbage::default(),
            freed_bytes: 0.into(),
            appended_bytes: 0.into(),
            cannot_flush: Arc::default(),
            is_patient: tuning.is_patient.into(),
            stall: Mutex::default(),
            syncing: 0.into(),
        })
    }

    pub fn get(&self, table: Table, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.tables.get(table, key)?.map_or(Ok(None), |row| self.resolve(table, key, row))
    }

    pub fn resolve(&self, table: Table, key: &[u8], row: Bytes) -> Result<Option<Bytes>, StoreError> {
        values::resolve(&self.segments, table, row, || self.tables.get(table, key))
    }

    /// Appends the changes as one frame, and applies them. Gives the frame's size.
    pub fn write(&self, changes: &[Change], freed_bytes: u64) -> Result<u64, StoreError> {
        let (mut tail, mut batch) = (self.tail.lock(), self.tables.batch());
        let syncs = self.tuning.sync || self.syncing.load(SeqCst) > 0;
        let offset = tail.append(changes.iter().map(Change::encoded_bytes).sum(), syncs, |frame| {
            changes.iter().try_for_each(|change| change.encode(frame))
        })?;
        let frame = tail.last();
        let body_bytes = values::index(changes, frame.segment, offset, |change| batch.add(change));
        usage::list(frame, |change| batch.add(change));
        let log_bytes = (frame.end - offset).next_multiple_of(BLOCK);
        self.index(batch, log_bytes).inspect_err(|error| tail.fail(error))?;
        // Only now may the segment before go, whose row has said how far the tables have got.
        self.usage.lock().extend(frame, body_bytes);
        self.appended_bytes.fetch_add(log_bytes, SeqCst);
        self.note_deletes(changes, freed_bytes);
        Ok(log_bytes)
    }

    /// Applies commits that the log has, and then `more`, all at once and without a frame. Their frames must be durable.
    pub fn apply(&self, commits: &[LoggedCommit], more: &[Change]) -> Result<(), StoreError> {
        let (mut batch, mut applied) = (self.tables.batch(), Vec::new());
        for commit in commits {
            let changes = Change::decode_all(&commit.value[commit.changes_at..])?;
            let has_bodies = changes.iter().any(values::is_placed);
            let (segment, offset) = if has_bodies { self.locate(commit)? } else { (0, 0) };
            let body_bytes = values::index(&changes, segment, offset, |change| batch.add(change));
            self.usage.lock().change_live(segment, |live| live.add(body_bytes));
            applied.push((changes, commit.freed_bytes));
        }
        assert!(!more.iter().any(values::is_placed), "a large body needs a frame");
        values::index(more, 0, 0, |change| batch.add(change));
        self.index(batch, 0)?;
        applied.iter().for_each(|(changes, freed_bytes)| self.note_deletes(changes, *freed_bytes));
        Ok(())
    }

    /// Gives the segment and the offset of the commit's changes.
    fn locate(&self, commit: &LoggedCommit) -> Result<(u64, u64), StoreError> {
        let place = self.tables.get(Table::Entries, &commit.key)?.and_then(|row| values::place_in(&row));
        let checksum = crc_fast::crc32_iscsi(&commit.value);
        place
            .filter(|place| (place.length as usize, place.checksum) == (commit.value.len(), checksum))
            .map(|place| (place.segment, u64::from(place.offset) + commit.changes_at as u64))
            .ok_or_else(|| StoreError::Failed("an entry that is to be applied is not in the log".into()))
    }

    /// The caller holds the tail, or the log is always synced. So a flush takes no row whose frame could be lost.
    fn index(&self, batch: Batch, log_bytes: u64) -> Result<(), StoreError> {
        let mut unflushed = self.unflushed.lock();
        unflushed.row_bytes += batch.write()?;
        unflushed.log_bytes += log_bytes;
        if unflushed.row_bytes >= self.tuning.flush_at_row_bytes()
            || unflushed.log_bytes >= self.tuning.flush_at_log_bytes()
        {
            // The rows are stored all the same, and the next write meets the failure.
            if self.stalling(|| self.await_flush()).is_ok() {
                self.confirmed.sync_frames()?;
                self.stalling(|| self.tables.begin_flush())?;
                *unflushed = Unflushed::default();
            }
        }
        Ok(())
    }

    /// Waits for the flushes that have begun.
    pub fn await_flush(&self) -> Result<(), StoreError> {
        let has_flushed = self.tables.has_flushed();
        self.tables.check_running()?;
        self.cannot_flush.store(!has_flushed, SeqCst);
        self.check_flushes()
    }

    pub fn check_flushes(&self) -> Result<(), StoreError> {
        match self.cannot_flush.load(SeqCst) {
            true => Err(StoreError::Failed("RocksDB cannot write its tables; its file LOG says why".into())),
            false => Ok(()),
        }
    }

    /// Returns when the tables can be flushed, and tries that meanwhile. A store that is not patient fails instead.
    pub fn await_working_flushes(&self) -> Result<(), StoreError> {
        while let Err(error) = self.check_flushes() {
            if !self.is_patient.load(SeqCst) {
                return Err(error);
            }
            self.tables.check_running()?;
            // After some errors RocksDB does nothing more until it is opened again, and then it refuses even this.
            self.tables.batch().write()?;
            if self.flush().is_err() {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
        Ok(())
    }

    /// Does work for which writes must wait.
    fn stalling<T>(&self, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        self.stall.lock().since = Some(began);
        let outcome = work();
        let mut stall = self.stall.lock();
        *stall = Stall { since: None, total: stall.total + began.elapsed() };
        outcome
    }

    fn note_deletes(&self, changes: &[Change], freed_bytes: u64) {
        self.garbage.note(changes, freed_bytes);
        let deletes_body = |change: &Change| {
            !matches!(change.action, Action::Put(_)) && values::BODIES.contains(&change.table)
        };
        if freed_bytes > 0 || changes.iter().any(deletes_body) {
            self.freed_bytes.fetch_add(freed_bytes.max(1), SeqCst);
        }
    }

    /// Does work that may flush the tables. They then have no row whose frame could be lost.
    pub fn flushing<T>(&self, work: impl FnOnce(&Tables) -> Result<T, StoreError>) -> Result<T, StoreError> {
        if self.tuning.sync {
            return work(&self.tables);
        }
        self.syncing.fetch_add(1, SeqCst);
        // A write that has not seen that is over once the tail is free.
        drop(self.tail.lock());
        let outcome = self.confirmed.sync_frames().and_then(|()| work(&self.tables));
        self.syncing.fetch_sub(1, SeqCst);
        outcome
    }

    /// Makes the tables durable, so that a start replays no frame that is there now.
    pub fn flush(&self) -> Result<(), StoreError> {
        self.flushing(|tables| {
            let mut unflushed = self.unflushed.lock();
            self.stalling(|| tables.begin_flush()).map(|()| *unflushed = Unflushed::default())
        })?;
        self.await_flush()
    }
}
