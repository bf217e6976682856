//! A topic's queues: appending messages to their partitions, and removing them. `finding` has the look-ups.

pub mod clock_steps;
mod finding;
mod ids;
mod thinned;

use std::{ops::Range, sync::Arc};

use ids::Ids;
pub use thinned::Thinned;

use crate::{
    rows::{
        GroupId, MessageRef, OffsetRange, PartitionId, QueueId, StoreError, TopicId,
        catalog::{Partition, Partitions},
        chunks::{self, Chunk, ChunkId},
        dead, gaps, index, key_index,
        meta::{self, Tally},
        open_chunk::Arrival,
        settings::TopicSettings,
    },
    transaction::{Event, Transaction},
};

/// Trimming past damage accounts for this many of the gaps within it. Any others are forgotten with the last gap.
const MOST_GAPS_IN_DAMAGE: usize = 1024;

pub struct Queues {
    topic: TopicId,
    settings: TopicSettings,
    /// The partitions that have had a message.
    partitions: Partitions,
    /// The queue that got the last message without a key.
    last_queue: u32,
    /// When the last message became ready. After a load it may be later than that.
    last_ready_ms: u64,
    ids: Ids,
    /// How many messages have been appended since that was last asked.
    new_messages: usize,
    has_had_keys: bool,
}

/// Messages without a key go to the queues in turn, in equal stretches, which keeps chunks long.
pub struct Spread {
    stretch: usize,
    placed: usize,
}

/// A place in a topic's order.
#[derive(Clone, Copy, Debug)]
pub enum Position {
    /// The first message that became ready at or after this time. 0 is the oldest message.
    AtMs(u64),
    End,
}

/// Where a cursor is put in one partition.
#[derive(Clone, Copy)]
pub struct CursorTarget {
    pub offset: u64,
    /// How many offsets from there on lie in gaps.
    pub in_gaps: u64,
}

/// This is part of the stored format: a key must keep its queue in every release.
pub fn queue_of_key(key: &[u8], queues: u32) -> QueueId {
    QueueId(if queues == 1 { 0 } else { (crc_fast::crc32_iscsi(key) % queues) as u16 })
}

/// What the queues hold.
impl Queues {
    pub fn new(topic: TopicId, settings: TopicSettings, partitions: Partitions) -> Self {
        Self {
            topic,
            last_queue: settings.queues - 1,
            last_ready_ms: partitions.values().map(|of| of.end.last_ms).max().unwrap_or(0),
            has_had_keys: partitions.values().any(|of| !of.end.is_keyless),
            settings,
            partitions,
            ids: Ids::default(),
            new_messages: 0,
        }
    }

    pub fn topic(&self) -> TopicId {
        self.topic
    }

    pub fn settings(&self) -> &TopicSettings {
        &self.settings
    }

    /// The partitions of the one queue named, or of all, with their end offsets.
    pub fn partitions(&self, only: Option<QueueId>) -> impl Iterator<Item = (PartitionId, u64)> {
        let (first, last) = only.map_or((QueueId(0), QueueId(u16::MAX)), |queue| (queue, queue));
        let range =
            PartitionId { queue: first, priority: 0 }..=PartitionId { queue: last, priority: u8::MAX };
        self.partitions.range(range).map(|(&partition, of)| (partition, of.end.offset))
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.len()
    }

    /// The offsets of the messages that the partition has.
    pub fn offsets(&self, partition: PartitionId) -> Range<u64> {
        self.partitions.get(&partition).map_or(0..0, |of| of.start.offset..of.end.offset)
    }

    /// No message of the partition from this offset on has a ttl.
    pub fn ttls_end(&self, partition: PartitionId) -> u64 {
        self.partitions.get(&partition).map_or(0, |of| of.end.ttls_end.unwrap_or(of.end.offset))
    }

    /// Whether a message that the queues still hold may have a ttl.
    pub fn has_ttls(&self) -> bool {
        self.partitions.values().any(|of| of.start.offset < of.end.ttls_end.unwrap_or(of.end.offset))
    }

    /// Whether any of the topic's messages may ever have had a key.
    pub fn has_had_keys(&self) -> bool {
        self.has_had_keys
    }

    pub fn has_trimmed(&self, place: OffsetRange) -> bool {
        place.offset < self.offsets(place.partition()).start
    }

    /// Whether the topic's retention is over for all of the chunk's messages.
    pub fn is_past_retention(&self, chunk: &Chunk, now_ms: u64) -> bool {
        chunk.last_entry().ready_at_ms <= now_ms.saturating_sub(self.settings.retention_ms)
    }

    /// How many messages the queues hold.
    pub fn messages(&self) -> u64 {
        let held = |Partition { start, end }: &Partition| {
            (end.offset - start.offset).saturating_sub(start.gaps.messages)
        };
        self.partitions.values().map(Box::as_ref).map(held).sum()
    }

    /// How many messages have ever entered the queues.
    pub fn sent(&self) -> u64 {
        self.partitions.values().map(|of| of.end.offset).sum()
    }

    /// The size of the messages, as `max_bytes` counts it.
    pub fn bytes(&self) -> u64 {
        self.partitions
            .values()
            .map(Box::as_ref)
            .map(|Partition { start, end }| {
                end.bytes.saturating_sub(start.bytes).saturating_sub(start.gaps.bytes)
            })
            .sum()
    }

    /// A number greater than every id that the topic has given, and no greater than any that it will.
    pub fn id_bound(&self, tx: &Transaction) -> u64 {
        self.ids.bound(tx)
    }
}

/// Changes.
impl Queues {
    /// Stores new settings. An index that has no number yet gets one, and begins with the next message.
    pub fn configure(&mut self, tx: &mut Transaction, mut settings: TopicSettings) {
        for index in settings.indexes.iter_mut().filter(|index| index.number == 0) {
            index.number = self.take_ids(tx, 1);
        }
        for gone in self.settings.indexes.iter().filter(|index| !settings.indexes.contains(index)) {
            tx.rows.delete_range(index::whole_index(self.topic, gone.number));
        }
        tx.rows.put(meta::topic(self.topic), &settings);
        self.settings = settings;
    }

    /// Gives the first of `count` numbers in a row, at most a batch. They serve as ids and as sequences.
    pub fn take_ids(&mut self, tx: &mut Transaction, count: usize) -> u64 {
        self.ids.take(tx, self.topic, count)
    }

    /// Begins to place about this many messages.
    pub fn spread(&self, messages: usize) -> Spread {
        Spread { stretch: messages.div_ceil(self.settings.queues as usize), placed: 0 }
    }

    /// Chooses the partition of the next message.
    pub fn partition_for(&mut self, message: &MessageRef, spread: &mut Spread) -> PartitionId {
        PartitionId { queue: self.queue_for(message.key(), spread), priority: message.priority }
    }

    /// Adds a message at the end of the partition that was [chosen](Self::partition_for) for it.
    pub fn append(
        &mut self,
        tx: &mut Transaction,
        partition: PartitionId,
        arrival: Arrival,
        message: &MessageRef,
    ) {
        if arrival.ready_at_ms < std::mem::replace(&mut self.last_ready_ms, arrival.ready_at_ms) {
            // No chunk and no row of the index may reach across the step.
            tx.close_chunks();
            tx.rows.put(index::clock_step(self.topic, arrival.sequence), &());
        }
        let end = &mut self.partitions.entry(partition).or_default().end;
        if let Some(labels) = message.labels {
            for key in index::entries(self.topic, &self.settings, labels, arrival.sequence) {
                tx.rows.put(key, &OffsetRange::new(partition, end.offset, 1));
            }
        }
        let compression = self.settings.compression();
        tx.chunks.append(&mut tx.rows, (self.topic, partition), end, compression, arrival, message);
        self.new_messages += 1;
        self.has_had_keys |= !end.is_keyless;
    }

    fn queue_for(&mut self, key: Option<&str>, spread: &mut Spread) -> QueueId {
        if let Some(key) = key {
            return queue_of_key(key.as_bytes(), self.settings.queues);
        }
        if spread.placed.is_multiple_of(spread.stretch) {
            self.last_queue = (self.last_queue + 1) % self.settings.queues;
        }
        spread.placed += 1;
        QueueId(self.last_queue as u16)
    }

    /// Says how many messages were appended since the last call.
    pub fn take_news(&mut self) -> usize {
        std::mem::take(&mut self.new_messages)
    }

    /// Removes a partition's first readable chunk, and any gap or damage before it. Gives the bytes freed, and the
    /// number of rows of the index that went with it.
    pub fn trim(&mut self, tx: &mut Transaction, chunk: &Chunk) -> Result<(u64, usize), StoreError> {
        let (topic, partition) = (self.topic, chunk.id.partition);
        let start = &mut self.partitions.entry(partition).or_default().start;
        let before = start.offset..chunk.offsets().start;
        let most = if before.is_empty() || before.start >= start.gaps.end { 0 } else { MOST_GAPS_IN_DAMAGE };
        let mut passed = gaps::after(&tx.rows, topic, partition, before.start, most.min(1))?;
        let is_one_gap = passed.first().is_some_and(|gap| (gap.start..gap.end) == before);
        if !is_one_gap {
            passed = gaps::after(&tx.rows, topic, partition, before.start, most)?;
            passed.retain(|gap| gap.end <= before.end);
        }
        let index_rows =
            key_index::remove_chunk(&mut tx.rows, &self.settings, self.has_had_keys, chunk, &[])?;
        chunks::delete(&mut tx.rows, chunk.id);
        if is_one_gap {
            tx.rows.delete(gaps::gap(topic, partition, before.end));
        } else if !before.is_empty() {
            chunks::delete_up_to(&mut tx.rows, before.start, chunk.id);
            tx.rows.delete_range(gaps::ending_in(topic, partition, before));
        }
        let gap_bytes_before = start.gaps.bytes;
        passed.into_iter().for_each(|gap| start.gaps.remove(gap));
        if start.gaps.end <= chunk.id.end {
            start.gaps = Default::default();
        }
        let freed = chunk
            .partition_bytes
            .saturating_sub(start.bytes)
            .saturating_sub(gap_bytes_before - start.gaps.bytes);
        (start.offset, start.bytes) = (chunk.id.end, chunk.partition_bytes);
        start.lost.retain(|lost| lost.end > chunk.id.end);
        tx.rows.put(meta::partition_start(self.topic, chunk.id.partition), start);
        tx.rows.note_freed(freed);
        Ok((freed, index_rows))
    }

    /// Replaces a chunk with what is left of it. Gives the bytes freed, and the number of rows of the index that went.
    pub fn thin(
        &mut self,
        tx: &mut Transaction,
        chunk: &Chunk,
        thinned: Thinned,
    ) -> Result<(u64, usize), StoreError> {
        let (topic, partition) = (self.topic, chunk.id.partition);
        let (joined, swallowed) = thinned.joined_gaps(&tx.rows, topic, partition)?;
        let index_rows =
            key_index::remove_chunk(&mut tx.rows, &self.settings, self.has_had_keys, chunk, &thinned.kept())?;
        chunks::delete(&mut tx.rows, chunk.id);
        tx.chunks.forget(chunk.id);
        tx.rows.note_freed(chunk.bodies_bytes() as u64);
        thinned.pieces.into_iter().for_each(|piece| drop(piece.close(chunk.id, &mut tx.rows)));
        swallowed.into_iter().for_each(|end| tx.rows.delete(gaps::gap(topic, partition, end)));
        joined.iter().for_each(|gap| tx.rows.put(gaps::gap(topic, partition, gap.end), gap));

        let start = &mut self.partitions.entry(partition).or_default().start;
        thinned.gaps.iter().for_each(|&gap| start.gaps.add(gap));
        tx.rows.put(meta::partition_start(topic, partition), start);
        Ok((thinned.gaps.iter().map(|gap| gap.bytes).sum(), index_rows))
    }

    /// Stores the tally that a topic without groups keeps for a partition.
    pub fn set_tally(&mut self, tx: &mut Transaction, partition: PartitionId, tally: Option<Tally>) {
        if let Some(start) =
            self.partitions.get_mut(&partition).map(|of| &mut of.start).filter(|start| start.tally != tally)
        {
            start.tally = tally;
            tx.rows.put(meta::partition_start(self.topic, partition), start);
        }
    }

    /// Tells barriers and waits what has become of a message for a group. If its header cannot be read, its barrier
    /// goes on waiting for it.
    pub fn announce(&self, tx: &mut Transaction, group: GroupId, place: OffsetRange, event: Event) {
        if !tx.endings.are_wanted(self.topic) {
            return;
        }
        let read = |chunk: Arc<Chunk>| {
            Ok((chunk.origin(place.offset)?.id, chunk.delivery_labels(place.offset)?.barrier))
        };
        match self.chunk_for(tx, group, place).and_then(read) {
            Ok((id, barrier)) => tx.endings.note(group, id, barrier, event),
            Err(error) => {
                error.log("cannot read whether a message that has ended is in a barrier");
                tx.endings.wake_all(self.topic);
            }
        }
    }

    /// A group has finished the message for good, so it needs no copy of its own.
    pub fn drop_copy(&self, tx: &mut Transaction, group: GroupId, place: OffsetRange) {
        if self.has_trimmed(place) {
            let id = ChunkId::copy(group, place.partition(), place.offset);
            if let Ok(Some(copy)) = Chunk::get(&tx.rows, id)
                && let Ok(origin) = copy.origin(place.offset)
            {
                tx.rows.delete(dead::copy_of(group, origin.id));
                tx.rows.note_freed(copy.bodies_bytes() as u64);
            }
            chunks::delete(&mut tx.rows, id);
        }
    }
}
