//! Deleting the rows that last only for a while: answers to repeat, ack records and markers.

use std::{collections::BTreeMap, time::Duration};

use popq_protocol::limits::REPEAT_WINDOW;

use super::answers::Answers;
use crate::{
    rows::{
        CheckpointId, Key, RequestId, RowQueue, Rows, StoreError, answers, checkpoints,
        expiring::{self, ExpiryList, Marker},
        meta::State,
    },
    time::Tick,
};

/// How long answers and ack records are kept. The margin is for the time that their commit takes to be confirmed.
pub const ANSWERS_LAST: Duration = REPEAT_WINDOW.saturating_add(Duration::from_secs(10));
/// About the most rows that one slice deletes.
const SLICE_ROWS: usize = 4096;
/// Sweeps are at least this far apart, so that they cost an idle broker few commits.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// This keeps small the lists that are in memory.
const MARKERS_PER_LIST: usize = 128;

pub struct RowExpiry {
    /// The answers and ack records of the open commit.
    open: ExpiryList,
    /// The ids that a sweep has found to be still in use.
    in_use: ExpiryList,
    /// The markers of the open commit, by the second in which they run out.
    open_markers: BTreeMap<u64, Vec<Key<Marker>>>,
    lists: RowQueue<ExpiryList>,
}

/// Gives the marker, unless its time is up.
pub fn marker(rows: &Rows, key: &Key<Marker>, now: Tick) -> Result<Option<Marker>, StoreError> {
    Ok(rows.get(key)?.filter(|marker| now.as_micros() < marker.until_us))
}

impl RowExpiry {
    pub(super) fn stored() -> Self {
        let lists = RowQueue::stored(expiring::lists());
        Self {
            open: ExpiryList::default(),
            in_use: ExpiryList::default(),
            open_markers: BTreeMap::new(),
            lists,
        }
    }

    pub(super) fn add_request(&mut self, request: RequestId) {
        match request.turn {
            0 => self.open.add_request(request.number),
            _ => self.open.add_reused_id(request.number),
        }
    }

    pub(super) fn add_checkpoint(&mut self, id: CheckpointId) {
        self.open.add_checkpoint(id);
    }

    pub(super) fn put_marker(&mut self, rows: &mut Rows, key: Key<Marker>, id: u64, until: Tick) {
        let until_us = until.as_micros();
        rows.put(key.clone(), &Marker { until_us, id });
        self.open_markers.entry(until_us.next_multiple_of(1_000_000)).or_default().push(key);
    }

    /// Writes the lists of the commit that is being sealed, and says when the first of them is due.
    pub(super) fn save(&mut self, rows: &mut Rows, state: &mut State, now: Tick) -> Option<Tick> {
        self.open.due_us = (now + ANSWERS_LAST).as_micros();
        let lists = [&mut self.open, &mut self.in_use].map(std::mem::take);
        let mut lists = Vec::from_iter(lists.into_iter().filter(|list| list.row_count() > 0));
        for (due_us, markers) in std::mem::take(&mut self.open_markers) {
            state.markers_until_us = state.markers_until_us.max(due_us);
            for markers in markers.chunks(MARKERS_PER_LIST) {
                let mut list = ExpiryList::default();
                list.due_us = due_us;
                markers.iter().for_each(|key| list.add_marker(key));
                lists.push(list);
            }
        }
        let first_due = lists.iter().map(|list| Tick::from_micros(list.due_us)).min();
        for (number, list) in (0..).zip(lists) {
            self.lists.push(rows, expiring::list(list.due_us, state.commit, number), list);
        }
        first_due
    }

    pub(super) fn sweep(
        &mut self,
        rows: &mut Rows,
        known: &mut Answers,
        now: Tick,
    ) -> Result<Option<Tick>, StoreError> {
        let mut deleted = 0;
        while deleted < SLICE_ROWS {
            let due = self.lists.first(rows)?.map(|list| Tick::from_micros(list.due_us));
            let Some(list) = due.filter(|&due| due <= now).and_then(|_| self.lists.pop_first(rows)) else {
                return Ok(due.map(|due| due.max(now + SWEEP_EVERY)));
            };
            deleted += 1 + list.row_count();
            list.requests().for_each(|id| rows.delete(answers::answer(id)));
            for id in list.reused_ids() {
                if let Some(until) = known.expire(rows, id, now) {
                    self.in_use.due_us = self.in_use.due_us.max(until.as_micros());
                    self.in_use.add_reused_id(id);
                }
            }
            list.checkpoints().for_each(|id| rows.delete(checkpoints::ack_record(id)));
            for key in list.markers() {
                // The marker may have been set again since.
                if let Ok(None) = marker(rows, &key, now) {
                    rows.delete(key);
                }
            }
        }
        Ok(Some(now))
    }
}
