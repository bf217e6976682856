//! Passing over messages with no pop: those that are past their ttl or their group's `max_age`, wherever they wait.

use super::{
    keys::name_of,
    look_ahead::Eligibility,
    selector::{Selected, Selector},
};
use crate::rows::{OffsetRange, PartitionId, StoreError, dead::SkipReason, waiting::WaitReason};

/// One look for singles that are too old reads this many rows of a partition's waiting messages.
const WAITS_PER_LOOK: usize = 256;

impl Selector<'_> {
    /// Passes over the first ready messages of each partition with no pop, as far as they are dropped, past their ttl or
    /// the group's `max_age`, or with `unmatched_too` fail its filter. Says how many it looked at.
    pub fn pass_over_fronts(&mut self, unmatched_too: bool) -> Result<u32, StoreError> {
        let (mut selected, now_ms) = (Selected::up_to(u32::MAX), self.tx.now.wall_ms);
        let filter = self.config.filter.as_deref().filter(|_| unmatched_too);
        for (partition, _) in self.queues.partitions(None) {
            while !self.has_spent(&selected)
                && let Some(mut front) = self.front(partition)?
            {
                if let Some(marks) = front.drop_marks.take() {
                    self.pass_dropped(&front, marks, &mut selected);
                    continue;
                }
                let is_unwanted = |&offset: &u64| {
                    let ready_at_ms = front.ready_at_ms(offset);
                    let message = front.chunk.delivery_labels(offset).and_then(|labels| {
                        let ttl_ms = labels.ttl_ms.filter(|_| front.range.is_fresh);
                        Eligibility::of(&front.chunk, offset, ready_at_ms, ttl_ms, filter)
                    });
                    self.config.is_too_old(ready_at_ms, now_ms)
                        || message.is_ok_and(|message| message.has_expired(now_ms) || message.is_filtered)
                };
                let count @ 1.. = front.range.offsets().take_while(is_unwanted).count() as u32 else { break };
                front.range.count = count;
                self.backlog.keys.take_news();
                self.take_from(&front, u64::MAX, &mut selected)?;
            }
        }
        Ok(selected.passed)
    }

    /// Expires the parked and redriven messages whose ttls have ended, while `budget` lasts.
    /// Gives the end of the first ttl that is left.
    pub fn expire_waiting(&mut self, budget: &mut usize) -> Result<Option<u64>, StoreError> {
        while let Some(deadline) = self.backlog.first_ttl(&self.tx.rows)? {
            if deadline.at_ms >= self.tx.now.wall_ms || *budget == 0 {
                return Ok(Some(deadline.at_ms));
            }
            *budget = budget.saturating_sub(4);
            match self.expire(deadline.place, deadline.sequence, |place| place.is_fresh) {
                // The pop that reaches a damaged message counts it. It must not hold up the others.
                Ok(()) | Err(StoreError::Damaged(_)) => {
                    self.backlog.cancel_ttl(&mut self.tx.rows, deadline.place, deadline.at_ms)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Expires the parked messages that are past the group's `max_age`, while `budget` lasts.
    /// Gives the time at which the oldest that is left became ready, if it has met that one.
    pub fn expire_parked(&mut self, budget: &mut usize) -> Result<Option<u64>, StoreError> {
        let keys = &self.backlog.keys;
        let has_singles = keys.parked() > keys.offsets().counts().map(|(_, count)| count).sum();
        let mut oldest_ms = None;
        for partition in Vec::from_iter(self.backlog.cursors.partitions()) {
            let singles = if has_singles { self.expire_singles(partition, budget) } else { Ok(None) };
            for left_ms in [singles, self.expire_new(partition, budget)] {
                match left_ms {
                    Ok(left_ms) => oldest_ms = oldest_ms.into_iter().chain(left_ms).min(),
                    // The pop that reaches a damaged message counts it.
                    Err(StoreError::Damaged(_)) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(oldest_ms)
    }

    fn expire_new(&mut self, partition: PartitionId, budget: &mut usize) -> Result<Option<u64>, StoreError> {
        let mut from = 0;
        while let page @ [.., last] =
            &self.backlog.keys.offsets().next_page(&self.tx.rows, partition, from)?[..]
        {
            for place in page.iter().map(|&offset| OffsetRange::new(partition, offset, 1)) {
                let entry = *self.queues.chunk(self.tx, place)?.entry(place.offset);
                if *budget == 0 || !self.config.is_too_old(entry.ready_at_ms, self.tx.now.wall_ms) {
                    return Ok(Some(entry.ready_at_ms));
                }
                self.expire(place, entry.sequence, |_| true)?;
                *budget = budget.saturating_sub(4);
            }
            from = last + 1;
        }
        Ok(None)
    }

    fn expire_singles(
        &mut self,
        partition: PartitionId,
        budget: &mut usize,
    ) -> Result<Option<u64>, StoreError> {
        let waits = self.backlog.cursors.first_waits(&self.tx.rows, partition, WAITS_PER_LOOK)?;
        let (may_have_more, mut oldest_ms) = (waits.len() == WAITS_PER_LOOK, None);
        for (place, wait) in waits.into_iter().filter(|(_, wait)| wait.reason() == WaitReason::Parked) {
            let chunk = self.queues.chunk_for(self.tx, self.backlog.group(), place)?;
            let (key, entry) = (chunk.delivery_labels(place.offset)?.key, chunk.entry(place.offset));
            let (name, sequence) = (&name_of(key, place), wait.sequence.unwrap_or(entry.sequence));
            let single = self.backlog.keys.report().single(&self.tx.rows, name, place.priority, sequence)?;
            let Some(redriven_at_ms) = single.map(|single| single.redriven_at_ms) else { continue };
            let ready_at_ms = redriven_at_ms.unwrap_or(entry.ready_at_ms);
            if self.config.is_too_old(ready_at_ms, self.tx.now.wall_ms) {
                self.expire(place, sequence, |_| true)?;
                *budget = if may_have_more { 0 } else { budget.saturating_sub(4) };
                continue;
            }
            oldest_ms = oldest_ms.into_iter().chain([ready_at_ms]).min();
            // Only a redriven message is younger than those behind it.
            if redriven_at_ms.is_none() {
                break;
            }
        }
        Ok(oldest_ms)
    }

    fn expire(
        &mut self,
        place: OffsetRange,
        sequence: u64,
        is_wanted: fn(&OffsetRange) -> bool,
    ) -> Result<(), StoreError> {
        let chunk = self.queues.chunk_for(self.tx, self.backlog.group(), place)?;
        let key = chunk.delivery_labels(place.offset)?.key;
        if self.backlog.take_waiting(self.tx, place, key, sequence, is_wanted)? {
            self.history.pass_over(self.queues, self.tx, place, SkipReason::Expired);
            self.history.note_skip(&mut self.tx.rows, &chunk, place.offset, SkipReason::Expired);
        }
        Ok(())
    }
}
