//! Cutting a chunk down to the messages that are still needed.

use std::ops::Range;

use bytes::Bytes;

use crate::rows::{
    PartitionId, Rows, StoreError, TopicId,
    chunks::{self, Chunk},
    gaps::{self, Gap},
    meta::PartitionEnd,
    open_chunk::{Arrival, OpenChunk},
    settings::Compression,
};

/// What a chunk becomes: a smaller chunk for each stretch of it that stays, and a gap for each that goes.
pub struct Thinned {
    pub pieces: Vec<OpenChunk>,
    pub gaps: Vec<Gap>,
}

impl Thinned {
    /// Gives the gaps that the chunk would get if only the messages that are `kept` stayed.
    pub fn gaps_in(chunk: &Chunk, kept: impl Fn(u64) -> bool) -> Result<Vec<Gap>, StoreError> {
        let mut gaps = Vec::<Gap>::new();
        for offset in chunk.offsets().filter(|&offset| !kept(offset)) {
            let bytes = chunk.size(offset)?;
            match gaps.last_mut() {
                Some(last) if last.end == offset => (last.end, last.bytes) = (offset + 1, last.bytes + bytes),
                _ => gaps.push(Gap { start: offset, end: offset + 1, bytes }),
            }
        }
        Ok(gaps)
    }

    /// Reads the bodies that stay, if any do. It changes nothing.
    pub fn of(
        rows: &Rows,
        chunk: &Chunk,
        gaps: Vec<Gap>,
        compression: Compression,
    ) -> Result<Self, StoreError> {
        let (mut stretches, mut end) = (Vec::new(), chunk.id.end);
        for gap in gaps.iter().rev() {
            stretches.push((gap.end..end, gap.bytes));
            end = gap.start;
        }
        stretches.push((chunk.offsets().start..end, 0));

        // The header has the partition's size at the chunk's end, so the pieces are worked out backwards.
        let (mut pieces, mut bodies, mut partition_bytes) = (Vec::new(), None, chunk.partition_bytes);
        for (offsets, gap_bytes) in stretches {
            if !offsets.is_empty() {
                let bodies = match &mut bodies {
                    Some(bodies) => bodies,
                    None => bodies.insert(chunk.read_bodies(rows)?.ok_or_else(chunks::missing)?),
                };
                let bytes = offsets.clone().map(|offset| chunk.size(offset)).sum::<Result<u64, _>>()?;
                partition_bytes = partition_bytes.saturating_sub(bytes);
                pieces.push(piece(chunk, bodies, offsets, partition_bytes, compression)?);
            }
            partition_bytes = partition_bytes.saturating_sub(gap_bytes);
        }
        pieces.reverse();
        Ok(Self { pieces, gaps })
    }

    pub fn kept(&self) -> Vec<Range<u64>> {
        self.pieces.iter().map(|piece| piece.first_offset()..piece.partition_end().offset).collect()
    }

    /// Gives the gaps as they are to be stored, the first and the last joined to any stored gap that they touch.
    /// It also gives the end of the stored gap that the first has swallowed.
    pub fn joined_gaps(
        &self,
        rows: &Rows,
        topic: TopicId,
        partition: PartitionId,
    ) -> Result<(Vec<Gap>, Option<u64>), StoreError> {
        let (mut joined, mut swallowed) = (self.gaps.clone(), None);
        let Some(from) = joined.first().map(|first| first.start.saturating_sub(1)) else {
            return Ok((joined, None));
        };
        for stored in gaps::after(rows, topic, partition, from, 2)? {
            if let Some(first) = joined.first_mut().filter(|first| first.start == stored.end) {
                (first.start, first.bytes, swallowed) =
                    (stored.start, first.bytes + stored.bytes, Some(stored.end));
            } else if let Some(last) = joined.last_mut().filter(|last| last.end == stored.start) {
                (last.end, last.bytes) = (stored.end, last.bytes + stored.bytes);
            }
        }
        Ok((joined, swallowed))
    }
}

fn piece(
    chunk: &Chunk,
    bodies: &Bytes,
    offsets: Range<u64>,
    bytes_before: u64,
    compression: Compression,
) -> Result<OpenChunk, StoreError> {
    let start = PartitionEnd { offset: offsets.start, bytes: bytes_before, ..Default::default() };
    let mut piece = OpenChunk::starting_at(start, compression);
    for offset in offsets {
        let (entry, origin) = (chunk.entry(offset), chunk.delivery_labels(offset)?.origin);
        let arrival = Arrival { sequence: entry.sequence, ready_at_ms: entry.ready_at_ms, origin };
        piece.push(arrival, &chunk.message(offset, bodies)?.view());
    }
    Ok(piece)
}
