//! Copying what a survey has found intact into an empty store.

use std::{ops::Range, sync::Arc};

use popq_engine::rows::{
    Committer, Family, PartitionId, RawKey, Rows, Store, StoreError, TopicId,
    catalog::StoredTopic,
    chunks::{self, Chunk, ChunkId},
    deferred, gaps, index,
    meta::{self, CursorRow, DeferredCounts, GroupCounts, LostOffsets},
    schedules, shards, whole_family,
};

use super::{
    intact::for_each_intact,
    survey::{PROGRESS, Survey, for_each_deferred},
};
use crate::copies;

const COMMIT_BYTES: usize = 4 << 20;

struct Copy<'a> {
    from: &'a Rows,
    to: Rows,
    committer: &'a dyn Committer,
}

impl Survey {
    /// Copies what is intact into an empty store, which gets the epoch `random`.
    pub fn salvage<S: Store + Committer + 'static>(
        &self,
        shard: u8,
        store: Arc<S>,
        random: u64,
    ) -> Result<(), StoreError> {
        let mut copy = Copy { from: &self.rows, to: Rows::new(store.clone()), committer: &*store };
        let progress = PROGRESS.into_iter().filter(|_| self.has_progress);
        for family in [Family::Meta, Family::Index].into_iter().chain(progress) {
            copy.readable((family, whole_family()))?;
        }
        for (&id, topic) in &self.catalog.topics {
            copy.partitions(id, topic)?;
            copy.id_blocks(id)?;
            copy.deferred(id)?;
            copy.schedules(id)?;
            match self.has_progress {
                true => {
                    let mut copies = topic.groups.keys().flat_map(|&group| chunks::copies(group));
                    copies.try_for_each(|rows| copy.readable(rows.into_raw()))?;
                }
                false => {
                    copy.restart_groups(topic);
                    copy.to.delete(meta::unfired_barriers(id));
                }
            }
        }
        self.catalog.routes.iter().try_for_each(|route| copy.readable(shards::parcels(route).into_raw()))?;
        // A revocation may be among what is lost.
        copies::detach(shard, &mut copy.to, random)?;
        copy.commit(self.catalog.state.as_ref().map_or(0, |state| state.commit))
    }
}

impl Copy<'_> {
    /// The survey has reported the rows that cannot be read.
    fn readable(&mut self, (family, range): (Family, Range<RawKey>)) -> Result<(), StoreError> {
        let copied = for_each_intact(self.from, (family, range), |key, value| {
            self.to.put_raw(family, key.to_vec(), value);
            self.commit_if_large()
        });
        copied.map(drop)
    }

    fn partitions(&mut self, id: TopicId, topic: &StoredTopic) -> Result<(), StoreError> {
        for (&partition, of) in &topic.partitions {
            let (start, end) = (&of.start, &of.end);
            self.to.put(meta::partition_start(id, partition), start);
            self.to.put(meta::partition_end(id, partition), end);
            self.readable(gaps::ending_in(id, partition, start.offset..end.offset).into_raw())?;
            let mut from = start.offset;
            for lost in start.lost.iter().chain([&LostOffsets { start: end.offset, end: end.offset }]) {
                self.chunks(id, partition, from..lost.start, start.gaps.end)?;
                from = lost.end;
            }
        }
        Ok(())
    }

    /// These chunks are intact. Each is read on its own, as the survey did.
    fn chunks(
        &mut self,
        topic: TopicId,
        partition: PartitionId,
        mut offsets: Range<u64>,
        gaps_end: u64,
    ) -> Result<(), StoreError> {
        loop {
            if offsets.start < gaps_end {
                offsets.start = gaps::first_stretch(self.from, topic, partition, offsets.clone())?.0.start;
            }
            if offsets.is_empty() {
                return Ok(());
            }
            let first = Chunk::first_from(self.from, ChunkId::new(topic, partition, offsets.start + 1))?;
            let id = first.ok_or_else(chunks::missing)?.id;
            chunks::copy(self.from, &mut self.to, id)?;
            self.commit_if_large()?;
            offsets.start = id.end;
        }
    }

    /// Each block has two rows, so one of them is enough.
    fn id_blocks(&mut self, topic: TopicId) -> Result<(), StoreError> {
        let blocks = index::blocks_of_topic(topic);
        let copied = for_each_intact(self.from, blocks.clone().into_raw(), |key, value| {
            blocks
                .decode(key, value)
                .into_iter()
                .for_each(|(key, block)| self.to.put(index::block(key.number()), &block));
            self.commit_if_large()
        });
        copied.map(drop)
    }

    /// The timers and counts are made anew from the messages that are intact.
    fn deferred(&mut self, topic: TopicId) -> Result<(), StoreError> {
        let mut counts = DeferredCounts::default();
        for_each_deferred(self.from, topic, |id, state, message| {
            *if state.is_held() { &mut counts.held } else { &mut counts.scheduled } += 1;
            counts.bytes += state.bytes;
            let (_, key, timer) = state.timer(topic, id);
            self.to.put(key, &timer);
            deferred::put_state(&mut self.to, topic, id, false, &state);
            deferred::put_message(&mut self.to, topic, id, message);
            self.commit_if_large()
        })?;
        self.to.put(meta::deferred_counts(topic), &counts);
        Ok(())
    }

    /// The timers and the count are made anew from the schedules that are intact.
    fn schedules(&mut self, topic: TopicId) -> Result<(), StoreError> {
        let (all, mut count) = (schedules::after_name(topic, ""), 0);
        for_each_intact(self.from, all.clone().into_raw(), |key, value| {
            if let Ok((key, row)) = all.decode(key, value) {
                row.timer().into_iter().for_each(|timer| self.to.put(timer.key(topic), &timer));
                self.to.put(key, &row);
                count += 1;
            }
            self.commit_if_large()
        })?;
        self.to.put(meta::schedule_count(topic), &count);
        Ok(())
    }

    /// Puts each group at the oldest message, with nothing but its totals.
    fn restart_groups(&mut self, topic: &StoredTopic) {
        for (&id, group) in &topic.groups {
            let GroupCounts { acked, revived, skipped, expired, dropped, damaged, .. } = group.counts;
            self.to.put(
                meta::group_counts(id),
                &GroupCounts { acked, revived, skipped, expired, dropped, damaged, ..Default::default() },
            );
            for (&partition, of) in &topic.partitions {
                let start = &of.start;
                self.to.put(
                    meta::cursor(id, partition),
                    &CursorRow { offset: start.offset, in_gaps: start.gaps.messages, ..Default::default() },
                );
            }
        }
    }

    fn commit_if_large(&mut self) -> Result<(), StoreError> {
        if self.to.open().bytes() < COMMIT_BYTES { Ok(()) } else { self.commit(0) }
    }

    fn commit(&mut self, number: u64) -> Result<(), StoreError> {
        let committed = self.committer.commit(&self.to.seal(number));
        self.to.confirm();
        committed.map_err(|error| StoreError::Failed(error.to_string()))
    }
}
