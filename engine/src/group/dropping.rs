//! Dropping a group's unfinished messages, wherever they are.
//!
//! One that waits is taken out. One that is leased, or that the group has yet to examine, is marked where it is.
//! Either way it is counted, and has ended, in the commit of the drop.

use std::{collections::BTreeMap, ops::Range};

use super::{
    Group,
    choice::Choice,
    look_ahead::{Eligibility, LOOK_WITHIN},
};
use crate::{
    queues::Queues,
    receipt::LeaseId,
    rows::{OffsetRange, PartitionId, StoreError, chunks::Chunk, dead::SkipReason, parked::Page},
    transaction::{Task, Transaction},
};

/// Reading a message that waits, a header or a page costs as much as looking at this many messages.
const ROW_EFFORT: usize = 4;
/// Taking out a message that waits may rewrite its key's rows, which costs this much more.
const TAKE_EFFORT: usize = 16;

impl Group {
    /// Drops the chosen messages among `offsets`, while the budget lasts. Gives the first offset that it has not
    /// looked at, which is their end if no later one can be chosen.
    pub fn drop_within(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        (partition, mut offsets): (PartitionId, Range<u64>),
        choice: &mut Choice,
    ) -> Result<u64, StoreError> {
        while !offsets.is_empty() && choice.budget > 0 {
            let cursor = self.backlog.cursors.offset(partition);
            let page_end = offsets.end.min(Page::around(offsets.start).end);
            choice.spend(ROW_EFFORT);
            let reached = match offsets.start < cursor {
                true => {
                    self.drop_examined(queues, tx, partition, offsets.start..page_end.min(cursor), choice)
                }
                false => self.drop_ahead(queues, tx, partition, offsets.clone(), choice),
            };
            self.backlog.keys.tidy(tx);
            offsets.start = reached?;
        }
        Ok(offsets.start)
    }

    /// Counts a deferred message as dropped.
    pub fn drop_deferred(&mut self, tx: &mut Transaction, id: u64, barrier: Option<u64>) {
        self.history.drop_in_place(tx, id, barrier);
    }

    /// Gives what [`mark_dropped`](Self::mark_dropped) needs for a message that is about to get this place.
    pub fn drop_marks(&self, tx: &Transaction, place: OffsetRange) -> Result<Page, StoreError> {
        self.backlog.cursors.drop_marks(&tx.rows, place.partition(), place.offset)
    }

    /// Marks offsets ahead of the cursor that are all on the page `marks`. Their messages are counted as dropped already.
    pub fn mark_dropped(
        &mut self,
        tx: &mut Transaction,
        partition: PartitionId,
        marks: Page,
        offsets: &[u64],
    ) {
        self.backlog.cursors.mark_dropped(&mut tx.rows, partition, marks, offsets);
        if !offsets.is_empty() {
            tx.deadlines.no_later_than(Task::LookAhead, self.id, tx.now.tick + LOOK_WITHIN);
        }
    }

    fn drop_examined(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        partition: PartitionId,
        offsets: Range<u64>,
        choice: &mut Choice,
    ) -> Result<u64, StoreError> {
        let waiting = self.backlog.cursors.waiting_in(&tx.rows, partition, offsets.clone())?;
        let mut unfinished = BTreeMap::from_iter(waiting.into_iter().map(|offset| (offset, None)));
        let parked = self.backlog.keys.offsets();
        parked
            .for_each(&tx.rows, partition, offsets.clone(), |offset| _ = unfinished.insert(offset, None))?;
        if !choice.newly_unmatched && unfinished.len() < offsets.clone().count() {
            let leased = self.leases.ids_within(partition, offsets.clone());
            unfinished.extend(leased.into_iter().map(|(offset, lease)| (offset, Some(lease))));
        }
        for (looked_at, (offset, lease)) in unfinished.into_iter().enumerate() {
            if choice.budget == 0 && looked_at > 0 {
                return Ok(offset);
            }
            choice.spend(ROW_EFFORT);
            let place = OffsetRange::new(partition, offset, 1);
            match queues.chunk_for(tx, self.id, place) {
                // The pop that reaches a damaged message counts it.
                Err(StoreError::Damaged(_)) => {}
                chunk => self.drop_one(queues, tx, &*chunk?, (place, lease), choice)?,
            }
        }
        Ok(offsets.end)
    }

    fn drop_one(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        chunk: &Chunk,
        (place, lease): (OffsetRange, Option<LeaseId>),
        choice: &mut Choice,
    ) -> Result<(), StoreError> {
        let Some(id) = self.chosen(chunk, place.offset, choice)? else { return Ok(()) };
        let (labels, entry) = (chunk.delivery_labels(place.offset)?, chunk.entry(place.offset));
        if !choice.is_dry_run {
            if let Some(lease) = lease {
                self.leases.mark_dropped(lease);
                self.history.drop_in_place(tx, id, labels.barrier);
            } else if self.backlog.take_waiting(tx, place, labels.key, entry.sequence, |_| true)? {
                choice.spend(TAKE_EFFORT);
                self.history.pass_over(queues, tx, place, SkipReason::Dropped);
                let expires_at_ms = labels.ttl_ms.map(|ttl_ms| entry.ready_at_ms.saturating_add(ttl_ms));
                expires_at_ms
                    .into_iter()
                    .for_each(|at_ms| self.backlog.cancel_ttl(&mut tx.rows, place, at_ms));
            } else {
                return Ok(());
            }
            self.history.note_skip(&mut tx.rows, chunk, place.offset, SkipReason::Dropped);
        }
        choice.chosen.push(id);
        Ok(())
    }

    /// Drops among the first of the unexamined `offsets`, as far as they have one chunk and one page of marks.
    fn drop_ahead(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        partition: PartitionId,
        offsets: Range<u64>,
        choice: &mut Choice,
    ) -> Result<u64, StoreError> {
        let Some((first, chunk)) = queues.first_readable(tx, partition, offsets.clone())? else {
            return Ok(offsets.end);
        };
        let marks = self.backlog.cursors.drop_marks(&tx.rows, partition, first)?;
        let mut reached = offsets.end.min(chunk.id.end).min(Page::around(first).end);
        let mut found = Vec::new();
        for offset in (first..reached).filter(|&offset| !marks.has(offset)) {
            if chunk.entry(offset).sequence >= choice.sequences_end {
                reached = offsets.end;
                break;
            }
            if choice.budget == 0 && offset > first {
                reached = offset;
                break;
            }
            choice.spend(1);
            let Some(id) = self.chosen(&chunk, offset, choice)? else { continue };
            let message = Eligibility::of_new(&chunk, offset, self.config.filter.as_deref())?;
            // `show` and `wait` may have said that it has expired, and that stays so.
            if !message.has_expired(tx.now.wall_ms) {
                found.push((offset, id, chunk.delivery_labels(offset)?.barrier, message));
            }
        }
        choice.chosen.extend(found.iter().map(|&(_, id, ..)| id));
        if choice.is_dry_run {
            return Ok(reached);
        }
        for &(offset, id, barrier, message) in &found {
            self.history.drop_in_place(tx, id, barrier);
            if self.backlog.cursors.look_ahead(partition).is_some_and(|ahead| offset < ahead.end()) {
                self.backlog.cursors.edit_look_ahead(partition, |ahead| ahead.remove(offset, message));
            }
        }
        self.mark_dropped(tx, partition, marks, &Vec::from_iter(found.iter().map(|&(offset, ..)| offset)));
        Ok(reached)
    }

    /// Gives the message's id if it is chosen.
    fn chosen(&self, chunk: &Chunk, offset: u64, choice: &mut Choice) -> Result<Option<u64>, StoreError> {
        let id = chunk.origin(offset)?.id;
        let is_chosen = id < choice.ids_end
            && ((choice.key.is_none() && !choice.needs_labels())
                || choice.wants(self.filter(), &chunk.labels(offset)?));
        Ok(is_chosen.then_some(id))
    }
}
