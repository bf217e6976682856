//! Rows that last for a while: answers to repeat, and marks.

use std::{collections::BTreeMap, time::Duration};

use popq_protocol::limits::REPEAT_WINDOW;

use super::Tick;
use crate::store::{
    Family, Key, RowQueue, Rows, StoreError,
    keys::{self, CheckpointId, RequestId},
    rows::{ForgetList, Mark, State},
};

/// About the most rows that one slice deletes.
const SLICE_ROWS: usize = 4096;
/// Sweeps are at least this far apart, so that they cost an idle broker few commits.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// Keeps small the lists that are in memory.
const MARKS_PER_LIST: usize = 128;

pub struct Forget {
    /// What the open commit wrote.
    open: ForgetList,
    /// By the second in which they run out.
    open_marks: BTreeMap<u64, Vec<Key>>,
    lists: RowQueue<ForgetList>,
    next_sweep: Option<Tick>,
}

/// The mark, unless its time is up.
pub fn mark(rows: &Rows, key: &[u8], now: Tick) -> Result<Option<Mark>, StoreError> {
    Ok(rows.get::<Mark>(Family::Keys, key)?.filter(|mark| now.as_micros() < mark.until_us))
}

impl Forget {
    pub fn load() -> Self {
        Self {
            open: ForgetList::default(),
            open_marks: BTreeMap::new(),
            lists: RowQueue::stored(keys::forget_lists()),
            next_sweep: Some(Tick::ZERO),
        }
    }

    pub fn request_later(&mut self, request: RequestId) {
        self.open.requests.extend(request);
    }

    pub fn outcomes_later(&mut self, id: CheckpointId) {
        self.open.checkpoints.push(id.0);
    }

    pub fn put_mark(&mut self, rows: &mut Rows, key: Key, id: u64, until: Tick) {
        let until_us = until.as_micros();
        rows.put(Family::Keys, key.clone(), &Mark { until_us, id });
        self.open_marks.entry(until_us.next_multiple_of(1_000_000)).or_default().push(key);
    }

    /// Writes the lists of the commit that is being sealed.
    pub fn close_lists(&mut self, rows: &mut Rows, state: &mut State, now: Tick) {
        let mut lists = Vec::new();
        if !self.open.requests.is_empty() || !self.open.checkpoints.is_empty() {
            // The margin is for the time that this commit takes to be confirmed.
            let due = now + REPEAT_WINDOW + Duration::from_secs(10);
            lists.push(ForgetList { due_us: due.as_micros(), ..std::mem::take(&mut self.open) });
        }
        for (due_us, marks) in std::mem::take(&mut self.open_marks) {
            state.marks_until_us = state.marks_until_us.max(due_us);
            let list = |marks: &[Key]| ForgetList { due_us, marks: marks.to_vec(), ..Default::default() };
            lists.extend(marks.chunks(MARKS_PER_LIST).map(list));
        }
        for (number, list) in (0..).zip(lists) {
            let due = Tick::from_micros(list.due_us);
            self.next_sweep = Some(self.next_sweep.map_or(due, |next| next.min(due)));
            self.lists.push(rows, keys::forget_list(list.due_us, state.commit, number), list);
        }
    }

    pub fn next_sweep(&self) -> Option<Tick> {
        self.next_sweep
    }

    /// `None` if no sweep is due.
    pub fn sweep(&mut self, rows: &mut Rows, now: Tick) -> Option<Result<(), StoreError>> {
        self.next_sweep.filter(|&due| due <= now)?;
        self.next_sweep = Some(now + Duration::from_secs(60));
        Some(self.sweep_slice(rows, now).map(|next| self.next_sweep = next))
    }

    /// Gives the time of the next sweep.
    fn sweep_slice(&mut self, rows: &mut Rows, now: Tick) -> Result<Option<Tick>, StoreError> {
        let mut deleted = 0;
        while deleted < SLICE_ROWS {
            let due = self.lists.first(rows)?.map(|list| Tick::from_micros(list.due_us));
            let Some(list) = due.filter(|&due| due <= now).and_then(|_| self.lists.pop_first(rows)) else {
                return Ok(due.map(|due| due.max(now + SWEEP_EVERY)));
            };
            let requests = list.requests.as_chunks().0;
            deleted += 1 + requests.len() + list.checkpoints.len() + list.marks.len();
            requests.iter().for_each(|request| rows.delete(Family::Keys, keys::request(request)));
            list.checkpoints
                .iter()
                .for_each(|&id| rows.delete(Family::Acks, keys::outcomes(CheckpointId(id))));
            for key in list.marks {
                // It may have been set again since.
                if let Ok(None) = mark(rows, &key, now) {
                    rows.delete(Family::Keys, key);
                }
            }
        }
        Ok(Some(now))
    }
}
