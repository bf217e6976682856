//! The parked messages of one key that have one priority, in the order of their sequences.
//!
//! A line has three parts. Messages that the group has just examined join its window, which is in memory alone.
//! From there many at a time may be written to a run. One that has come back or was redriven is a single, with a row
//! of its own.

use std::collections::VecDeque;

use crate::rows::{
    GroupId, OffsetRange, PartitionId, Rows, StoreError,
    key_lines::KeyLine,
    parked::{self, Run, RunEntry},
    waiting::{self, Parked},
};

#[derive(Clone)]
pub struct Line {
    pub row: KeyLine,
    /// The first single, once it has been read.
    first_single: Option<Box<Parked>>,
    /// What is left of the first run, once it has been read.
    first_run: VecDeque<RunEntry>,
    window: VecDeque<RunEntry>,
    /// The offset under which the line is among its group's windows. It is no later than the window's first.
    pub listed_at: Option<u64>,
    /// Whether a row of the line has come or gone since its key's row was written.
    pub must_save: bool,
}

/// Names a line.
#[derive(Clone, Copy)]
pub struct LineId<'a> {
    pub group: GroupId,
    pub key: &'a [u8],
    pub partition: PartitionId,
}

impl LineId<'_> {
    fn parked(self, RunEntry { sequence, offset }: RunEntry) -> Parked {
        let place = OffsetRange { attempt: 1, is_fresh: true, ..OffsetRange::new(self.partition, offset, 1) };
        Parked { place, sequence, redriven_at_ms: None }
    }

    fn put_run(self, rows: &mut Rows, entries: &[RunEntry]) {
        if let Some(last) = entries.last() {
            rows.put(
                parked::run(self.group, self.key, self.partition.priority, last.sequence),
                &Run::of(entries),
            );
        }
    }

    fn delete_run(self, rows: &mut Rows, last_sequence: u64) {
        rows.delete(parked::run(self.group, self.key, self.partition.priority, last_sequence));
    }

    fn lacks(self, sequence: u64) -> StoreError {
        parked::run(self.group, self.key, self.partition.priority, sequence)
            .damaged("parked messages are missing")
    }
}

/// Reading.
impl Line {
    pub fn new(row: KeyLine) -> Self {
        let (first_run, window) = Default::default();
        Self { row, first_single: None, first_run, window, listed_at: None, must_save: false }
    }

    pub fn len(&self) -> u64 {
        self.row.singles.saturating_add(self.row.in_runs).saturating_add(self.window.len() as u64)
    }

    /// Whether the line has anything that only its key's row would lead to.
    pub fn needs_row(&self) -> bool {
        self.row.claims > 0 || self.row.singles > 0 || self.row.in_runs > 0
    }

    /// No message of the line has an earlier sequence. After [`load`](Self::load), the first has this one.
    pub fn least_sequence(&self) -> u64 {
        let first_new = match self.row.in_runs {
            0 => self.window.front().map_or(u64::MAX, |first| first.sequence),
            _ => self.row.runs_from,
        };
        if self.row.singles > 0 { first_new.min(self.row.singles_from) } else { first_new }
    }

    pub fn window_start(&self) -> Option<u64> {
        self.window.front().map(|first| first.offset)
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + (self.first_run.capacity() + self.window.capacity()) * size_of::<RunEntry>()
    }

    /// Gives the line's first message, and says whether that is a single. It keeps nothing that it reads.
    pub fn first(&self, rows: &Rows, id: LineId) -> Result<Option<(Parked, bool)>, StoreError> {
        let single = match &self.first_single {
            Some(single) => Some(**single),
            None => self.read_single(rows, id)?,
        };
        let new = match (self.row.in_runs, self.first_run.front()) {
            (0, _) => self.window.front().copied(),
            (_, None) => self.read_run(rows, id, self.row.runs_from)?.front().copied(),
            (_, first) => first.copied(),
        };
        let firsts = [single.map(|single| (single, true)), new.map(|new| (id.parked(new), false))];
        Ok(firsts.into_iter().flatten().min_by_key(|(parked, _)| parked.sequence))
    }

    /// Reads the first single and the first run into memory.
    pub fn load(&mut self, rows: &Rows, id: LineId) -> Result<(), StoreError> {
        if self.first_single.is_none()
            && let Some(single) = self.read_single(rows, id)?
        {
            (self.row.singles_from, self.first_single) = (single.sequence, Some(single.into()));
        }
        if self.row.in_runs > 0 && self.first_run.is_empty() {
            self.first_run = self.read_run(rows, id, self.row.runs_from)?;
            self.row.runs_from = self.first_run[0].sequence;
        }
        Ok(())
    }

    /// Drops the messages from the front of the first run that are parked no longer. The last of a run never leaves
    /// without its row.
    pub fn catch_up(
        &mut self,
        rows: &Rows,
        id: LineId,
        is_parked: impl Fn(OffsetRange) -> Result<bool, StoreError>,
    ) -> Result<(), StoreError> {
        self.load(rows, id)?;
        while self.first_run.len() > 1 && !is_parked(id.parked(self.first_run[0]).place)? {
            self.first_run.pop_front();
            (self.row.runs_from, self.row.in_runs) =
                (self.first_run[0].sequence, self.row.in_runs.saturating_sub(1));
        }
        Ok(())
    }

    fn read_single(&self, rows: &Rows, id: LineId) -> Result<Option<Parked>, StoreError> {
        let KeyLine { priority, singles: 1.., singles_from, .. } = self.row else { return Ok(None) };
        let first = rows.first(waiting::singles_from(id.group, id.key, priority, singles_from))?;
        first.ok_or_else(|| id.lacks(singles_from)).map(Some)
    }

    /// Gives what is left of the first run that reaches `sequence`, which is at least one message.
    fn read_run(&self, rows: &Rows, id: LineId, sequence: u64) -> Result<VecDeque<RunEntry>, StoreError> {
        let run = rows.first(parked::runs_from(id.group, id.key, id.partition.priority, sequence))?;
        let mut left = VecDeque::from_iter(run.unwrap_or_default().entries());
        left.retain(|entry| entry.sequence >= self.row.runs_from);
        if left.is_empty() { Err(id.lacks(sequence)) } else { Ok(left) }
    }
}

/// Changing.
impl Line {
    /// Adds a message that the group has just examined, and that is therefore behind all others of its kind.
    pub fn push_new(&mut self, entry: RunEntry) {
        self.window.push_back(entry);
    }

    pub fn add_single(&mut self, rows: &mut Rows, id: LineId, single: Parked) {
        let (row, sequence) = (&mut self.row, single.sequence);
        rows.put(waiting::single(id.group, id.key, row.priority, sequence), &single);
        if row.singles > 0 && row.reparked == 0 && sequence < row.singles_from {
            (row.reparked, row.resume_sequence) = (1, row.singles_from);
        } else if row.reparked > 0 && sequence < row.resume_sequence {
            row.reparked += 1;
        }
        if row.singles == 0 || sequence <= row.singles_from {
            (row.singles_from, self.first_single) = (sequence, Some(single.into()));
        } else {
            self.first_single.take_if(|first| sequence < first.sequence);
        }
        (row.singles, self.must_save) = (row.singles + 1, true);
    }

    pub fn remove_single(&mut self, rows: &mut Rows, id: LineId, sequence: u64) {
        let row = &mut self.row;
        rows.delete(waiting::single(id.group, id.key, row.priority, sequence));
        self.first_single.take_if(|first| first.sequence == sequence);
        if row.singles_from == sequence {
            row.singles_from = sequence.saturating_add(1);
        }
        if row.reparked > 0 && sequence < row.resume_sequence {
            row.reparked -= 1;
            row.singles_from = if row.reparked == 0 { row.resume_sequence } else { row.singles_from };
        }
        (row.singles, self.must_save) = (row.singles.saturating_sub(1), true);
    }

    /// Removes a message from the window or from a run. For the first, after a [`load`](Self::load), that reads
    /// nothing and cannot fail. It writes nothing either, unless it is the last of its run.
    pub fn remove_new(&mut self, rows: &mut Rows, id: LineId, sequence: u64) -> Result<(), StoreError> {
        if self.window.front().is_some_and(|first| first.sequence <= sequence) {
            let at = self.window.partition_point(|entry| entry.sequence < sequence);
            self.window
                .get(at)
                .filter(|entry| entry.sequence == sequence)
                .ok_or_else(|| id.lacks(sequence))?;
            self.window.remove(at);
            return Ok(());
        }
        if self.first_run.pop_front_if(|first| first.sequence == sequence).is_some() {
            self.row.runs_from =
                self.first_run.front().map_or(sequence.saturating_add(1), |next| next.sequence);
            if self.first_run.is_empty() {
                id.delete_run(rows, sequence);
                (self.first_run, self.must_save) = (VecDeque::new(), true);
            }
        } else {
            let mut run = self.read_run(rows, id, sequence)?;
            let at =
                run.iter().position(|entry| entry.sequence == sequence).ok_or_else(|| id.lacks(sequence))?;
            id.delete_run(rows, run[run.len() - 1].sequence);
            run.remove(at);
            id.put_run(rows, run.make_contiguous());
            (self.first_run, self.must_save) = (VecDeque::new(), true);
        }
        self.row.in_runs = self.row.in_runs.saturating_sub(1);
        Ok(())
    }

    /// Writes the window as runs of up to `most` messages.
    pub fn spill(&mut self, rows: &mut Rows, id: LineId, most: usize) {
        let mut window = std::mem::take(&mut self.window);
        let entries = window.make_contiguous();
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return };
        entries.chunks(most).for_each(|run| id.put_run(rows, run));
        if self.row.in_runs == 0 {
            self.row.runs_from = first.sequence;
        }
        self.row.in_runs += entries.len() as u64;
        (self.row.window_from, self.must_save) = (last.offset + 1, true);
    }

    /// Drops what has been read into memory.
    pub fn unload(&mut self) {
        (self.first_single, self.first_run) = Default::default();
    }
}
