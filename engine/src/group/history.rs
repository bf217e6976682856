//! What a group has done so far: its totals, its last seek, and which messages it has passed over.

use std::{ops::Range, time::Duration};

use popq_protocol::wire::Ending;

use super::{activity::Totals, config::GroupConfig, outcome::LeaseOutcome};
use crate::{
    queues::Queues,
    rows::{
        CheckpointId, GroupId, OffsetRange, PartitionId, Rows, StoreError,
        chunks::{Chunk, ChunkId},
        dead::{self, SkipReason, Skips},
        expiring,
        meta::GroupCounts,
    },
    transaction::{Event, Transaction},
};

pub struct History {
    group: GroupId,
    totals: Totals,
    damaged: u64,
    /// The first checkpoint after the last seek, or 0 if the group has never sought.
    seek_fence: CheckpointId,
    filter_changed: bool,
}

impl History {
    pub fn restore(group: GroupId, counts: &GroupCounts) -> Self {
        let GroupCounts { popped, acked, failed, revived, skipped, expired, dropped, .. } = *counts;
        Self {
            group,
            totals: Totals { popped, acked, failed, revived, skipped, expired, dropped },
            damaged: counts.damaged,
            seek_fence: CheckpointId(counts.seek_fence),
            filter_changed: counts.filter_changed,
        }
    }

    pub fn fill(&self, counts: &mut GroupCounts) {
        let Totals { popped, acked, failed, revived, skipped, expired, dropped } = self.totals;
        (counts.popped, counts.acked, counts.failed, counts.revived) = (popped, acked, failed, revived);
        (counts.skipped, counts.expired, counts.dropped) = (skipped, expired, dropped);
        (counts.damaged, counts.seek_fence, counts.filter_changed) =
            (self.damaged, self.seek_fence.0, self.filter_changed);
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// After a seek, a message can be under way although the group has finished it before.
    pub fn has_sought(&self) -> bool {
        self.seek_fence.0 > 0
    }

    pub fn is_before_last_seek(&self, checkpoint: CheckpointId) -> bool {
        checkpoint < self.seek_fence
    }

    pub fn note_seek(&mut self, tx: &Transaction) {
        (self.seek_fence, self.filter_changed) = (tx.checkpoints.next_id(), false);
    }

    /// Whether a message that passed an earlier filter may be ready again, and fail the present one.
    pub fn filter_changed(&self) -> bool {
        self.filter_changed
    }

    pub fn note_new_filter(&mut self) {
        self.filter_changed = true;
    }

    pub fn has_met_damage(&self) -> bool {
        self.damaged > 0
    }

    pub fn count_damaged(&mut self, count: u32) {
        self.damaged += u64::from(count);
    }

    pub fn count_popped(&mut self, count: u32) {
        self.totals.popped += u64::from(count);
    }

    pub fn count_lease_end(&mut self, outcome: &LeaseOutcome) {
        match outcome {
            LeaseOutcome::Nacked { .. } | LeaseOutcome::Rejected { .. } => self.totals.failed += 1,
            LeaseOutcome::Revived | LeaseOutcome::RevivedUnstarted => self.totals.revived += 1,
            LeaseOutcome::Acked | LeaseOutcome::AckedWithSends | LeaseOutcome::Released { .. } => {}
        }
    }

    /// Finishes a message by an ack.
    pub fn ack(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        config: &GroupConfig,
        place: OffsetRange,
        key: Option<&[u8]>,
    ) {
        self.totals.acked += 1;
        queues.announce(tx, self.group, place, Event::Ended(Ending::Acked));
        queues.drop_copy(tx, self.group, place);
        if let Some(key) = key.filter(|_| config.settings.per_key.marks_keys_done()) {
            tx.put_marker(
                expiring::done_key(self.group, key),
                0,
                Duration::from_millis(config.settings.once_for_ms),
            );
        }
    }

    /// Finishes a message without delivering it.
    pub fn pass_over(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        place: OffsetRange,
        reason: SkipReason,
    ) {
        let (count, ending) = match reason {
            SkipReason::Expired => (&mut self.totals.expired, Ending::Expired),
            SkipReason::Dropped => (&mut self.totals.dropped, Ending::Dropped),
            _ => (&mut self.totals.skipped, Ending::Skipped),
        };
        *count += 1;
        queues.announce(tx, self.group, place, Event::Ended(ending));
        queues.drop_copy(tx, self.group, place);
    }

    /// Finishes a message that is dropped where it is: leased, deferred, or ahead of its cursor.
    pub fn drop_in_place(&mut self, tx: &mut Transaction, id: u64, barrier: Option<u64>) {
        self.totals.dropped += 1;
        tx.endings.note(self.group, id, barrier, Event::Ended(Ending::Dropped));
    }

    /// Finishes the messages that a seek passes over. Those before `partition_start` were redriven from copies.
    pub fn seek_over(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        partition: PartitionId,
        offsets: Range<u64>,
        partition_start: u64,
    ) {
        self.totals.skipped += offsets.end - offsets.start;
        for offset in offsets.start..offsets.end.min(partition_start) {
            queues.drop_copy(tx, self.group, OffsetRange::new(partition, offset, 1));
        }
    }

    /// A seek has passed over this many messages, of which the group has no copies.
    pub fn count_skipped(&mut self, count: u64) {
        self.totals.skipped += count;
    }

    /// Of the offsets that a seek has just passed over, this many lie in gaps or were dropped before.
    pub fn uncount_skipped(&mut self, count: u64) {
        self.totals.skipped = self.totals.skipped.saturating_sub(count);
    }

    /// Of the messages that a seek has just passed over, this many were shown as expired before, and stay so.
    pub fn recount_as_expired(&mut self, count: u64) {
        (self.totals.skipped, self.totals.expired) =
            (self.totals.skipped.saturating_sub(count), self.totals.expired + count);
    }

    /// Notes for `show` which of the `examined` messages were passed over, and why. A replay also undoes
    /// what was noted the time before.
    pub fn note_skips(
        &self,
        rows: &mut Rows,
        chunk: &Chunk,
        examined: Range<u64>,
        skips: &[(u64, SkipReason)],
    ) {
        let may_replay = self.has_sought() && self.has_skips();
        if chunk.id.copy_of_group.is_some() || (skips.is_empty() && !may_replay) {
            return;
        }
        let (key, offsets) = (dead::skips(self.group, chunk.id), chunk.offsets());
        let row = match rows.get(&key) {
            Ok(row) => row,
            Err(error) => {
                return error.log("cannot note what a group has passed over");
            }
        };
        let Some(mut row) = row.or_else(|| skips.first().map(|_| Skips::default())) else { return };
        row.reasons.resize(offsets.clone().count(), SkipReason::None.into());
        for (offset, reason) in examined.map(|offset| (offset, SkipReason::None)).chain(skips.iter().copied())
        {
            row.reasons[(offset - offsets.start) as usize] = reason.into();
        }
        rows.put(key, &row);
    }

    /// As [`note_skips`](Self::note_skips), for one message that was passed over.
    pub fn note_skip(&self, rows: &mut Rows, chunk: &Chunk, offset: u64, reason: SkipReason) {
        self.note_skips(rows, chunk, offset..offset + 1, &[(offset, reason)]);
    }

    pub fn skip_reason(&self, rows: &Rows, chunk: &Chunk, offset: u64) -> Result<SkipReason, StoreError> {
        let skips = rows.get(&dead::skips(self.group, chunk.id))?.unwrap_or_default();
        Ok(skips.reasons().nth((offset - chunk.offsets().start) as usize).unwrap_or(SkipReason::None))
    }

    /// The chunk is being trimmed, so what is noted of it goes too.
    pub fn forget_chunk(&self, rows: &mut Rows, chunk: ChunkId) {
        if self.has_skips() {
            rows.delete(dead::skips(self.group, chunk));
        }
    }

    /// The stretches of the chunk that are `kept` have become chunks of their own, and what is noted goes with them.
    pub fn split_skips(&self, rows: &mut Rows, chunk: &Chunk, kept: &[Range<u64>]) -> Result<(), StoreError> {
        let key = dead::skips(self.group, chunk.id);
        let Some(row) = self.has_skips().then(|| rows.get(&key)).transpose()?.flatten() else {
            return Ok(());
        };
        rows.delete(key);
        for offsets in kept {
            let reasons = row.reasons.iter().skip((offsets.start - chunk.offsets().start) as usize);
            let reasons = Vec::from_iter(reasons.take(offsets.clone().count()).copied());
            rows.put(dead::skips(self.group, ChunkId { end: offsets.end, ..chunk.id }), &Skips { reasons });
        }
        Ok(())
    }

    fn has_skips(&self) -> bool {
        self.totals.skipped + self.totals.expired + self.totals.dropped > 0
    }
}
