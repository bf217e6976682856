//! Finding a topic's messages: by place, by id and by time.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::{CursorTarget, Position, Queues, clock_steps};
use crate::{
    rows::{
        GroupId, OffsetRange, PartitionId, Rows, StoreError,
        chunks::{self, Chunk, ChunkId},
        dead, gaps, index,
    },
    transaction::Transaction,
};

impl Queues {
    /// Gives the chunk of the partition that holds the range's first message.
    pub fn chunk(&self, tx: &mut Transaction, range: OffsetRange) -> Result<Arc<Chunk>, StoreError> {
        self.read(tx, ChunkId::new(self.topic, range.partition(), range.offset + 1))
    }

    /// Gives that chunk, or the group's own copy if the partition no longer has the message.
    pub fn chunk_for(
        &self,
        tx: &mut Transaction,
        group: GroupId,
        range: OffsetRange,
    ) -> Result<Arc<Chunk>, StoreError> {
        match self.has_trimmed(range) {
            true => self.read(tx, ChunkId::copy(group, range.partition(), range.offset)),
            false => self.chunk(tx, range),
        }
    }

    fn read(&self, tx: &mut Transaction, id: ChunkId) -> Result<Arc<Chunk>, StoreError> {
        let locate =
            |error| chunks::locate_damage(error, &self.settings.name, id.partition, id.end - 1..id.end);
        tx.chunks.read(&mut tx.rows, id).map_err(locate)
    }

    /// Gives the first of `offsets` whose header can be read, with its chunk, unless there is none or it is too far.
    pub fn first_readable(
        &self,
        tx: &mut Transaction,
        partition: PartitionId,
        mut offsets: Range<u64>,
    ) -> Result<Option<(u64, Arc<Chunk>)>, StoreError> {
        for _ in 0..2 {
            if offsets.is_empty() {
                break;
            }
            match self.chunk(tx, OffsetRange::new(partition, offsets.start, 1)) {
                Err(StoreError::Damaged(_)) => {
                    offsets.start =
                        chunks::unreadable_until(&tx.rows, self.topic, partition, offsets.clone())?
                }
                read => return Ok(Some((offsets.start, read?))),
            }
        }
        Ok(None)
    }

    /// Counts the offsets of the partition from `offset` on that lie in gaps. Unless that is all of them or none, it
    /// reads each of those gaps.
    fn in_gaps_from(&self, rows: &Rows, partition: PartitionId, offset: u64) -> Result<u64, StoreError> {
        let Some(start) =
            self.partitions.get(&partition).map(|of| &of.start).filter(|start| offset < start.gaps.end)
        else {
            return Ok(0);
        };
        if offset <= start.offset {
            return Ok(start.gaps.messages);
        }
        let mut count = 0;
        rows.for_each(gaps::ending_in(self.topic, partition, offset..u64::MAX), |_, gap| {
            count += gap.end.saturating_sub(gap.start.max(offset));
            Ok(())
        })?;
        Ok(count)
    }

    /// Gives the sequence of the partition's first message from `offset` on, unless there is none that can be read.
    pub fn sequence_from(
        &self,
        tx: &mut Transaction,
        partition: PartitionId,
        offset: u64,
    ) -> Result<Option<u64>, StoreError> {
        let offsets = self.offsets(partition);
        let first = self.first_readable(tx, partition, offset.max(offsets.start)..offsets.end)?;
        Ok(first.map(|(offset, chunk)| chunk.entry(offset).sequence))
    }

    /// Gives the place of the message with this id, if a partition has it.
    pub fn place_of(&self, tx: &mut Transaction, id: u64) -> Result<Option<OffsetRange>, StoreError> {
        tx.close_chunks();
        let sequence =
            tx.rows.get(&index::enqueued(self.topic, id))?.map_or(id, |enqueued| enqueued.sequence);
        let (_, commit) = index::commit_reaching(&tx.rows, self.topic, sequence)?.unwrap_or_default();
        for indexed in commit.chunks {
            if (indexed.first_sequence..=indexed.last_sequence).contains(&sequence)
                && let chunk = self.chunk(tx, indexed.range)?
                && let Some(offset) = chunk.offset_of(sequence)
            {
                let place = OffsetRange::new(indexed.range.partition(), offset, 1);
                return Ok((chunk.origin(offset)?.id == id).then_some(place));
            }
        }
        Ok(None)
    }

    /// Gives the place of a message. If only a copy is left, and one of `groups` has it, it also gives that group.
    pub fn locate(
        &self,
        tx: &mut Transaction,
        id: u64,
        groups: impl Iterator<Item = GroupId>,
    ) -> Result<Option<(OffsetRange, Option<GroupId>)>, StoreError> {
        if let Some(place) = self.place_of(tx, id)? {
            return Ok(Some((place, None)));
        }
        for group in groups {
            if let Some(place) = tx.rows.get(&dead::copy_of(group, id))? {
                return Ok(Some((place, Some(group))));
            }
        }
        Ok(None)
    }

    /// Says where a cursor that is put at `position` goes in each partition.
    pub fn targets_at(
        &self,
        tx: &mut Transaction,
        position: Position,
    ) -> Result<BTreeMap<PartitionId, CursorTarget>, StoreError> {
        let offsets = self.offsets_at(tx, position)?.into_iter();
        let target = |(partition, offset)| {
            Ok((partition, CursorTarget { offset, in_gaps: self.in_gaps_from(&tx.rows, partition, offset)? }))
        };
        offsets.map(target).collect()
    }

    /// Gives each partition's offset at `position`.
    fn offsets_at(
        &self,
        tx: &mut Transaction,
        position: Position,
    ) -> Result<BTreeMap<PartitionId, u64>, StoreError> {
        let time_ms = match position {
            Position::End => return Ok(self.partitions(None).collect()),
            Position::AtMs(0) => {
                return Ok(self.partitions.iter().map(|(&id, of)| (id, of.start.offset)).collect());
            }
            Position::AtMs(time_ms) => time_ms,
        };
        tx.close_chunks();
        let stretch = clock_steps::stretch_reaching(&tx.rows, self.topic, time_ms)?;
        let is_before = |entry: &chunks::Entry| {
            entry.sequence < stretch.start || (entry.sequence < stretch.end && entry.ready_at_ms < time_ms)
        };
        let mut offsets = BTreeMap::new();
        for &partition in self.partitions.keys() {
            let Range { start: mut least, end: mut most } = self.offsets(partition);
            while least < most {
                let middle = least.midpoint(most);
                match self.first_readable(tx, partition, middle..most)? {
                    Some((offset, chunk)) if is_before(chunk.entry(offset)) => least = offset + 1,
                    _ => most = middle,
                }
            }
            offsets.insert(partition, least);
        }
        Ok(offsets)
    }
}
