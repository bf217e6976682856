//! The gaps of a partition. Where finished messages have gone from among unfinished ones, a row says so.
//! That tells them from messages that are lost to damage.

use std::ops::Range;

use super::{
    error::StoreError,
    family::Family,
    ids::{PartitionId, TopicId},
    key::{Key, KeyRange, Prefix},
    overlay::Rows,
};

/// The kinds before this one are in `chunks.rs`.
const GAPS: u8 = 3;

/// Neighbouring offsets whose messages are gone. No gap touches another.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Gap {
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
    /// The size that the messages had.
    #[prost(uint64, tag = "3")]
    pub bytes: u64,
}

/// All gaps of one partition together.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct GapTotals {
    #[prost(uint64, tag = "1")]
    pub messages: u64,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    /// No gap reaches past this offset.
    #[prost(uint64, tag = "3")]
    pub end: u64,
}

impl Gap {
    pub fn messages(&self) -> u64 {
        self.end.saturating_sub(self.start)
    }
}

impl GapTotals {
    pub fn add(&mut self, gap: Gap) {
        (self.messages, self.bytes) = (self.messages + gap.messages(), self.bytes.saturating_add(gap.bytes));
        self.end = self.end.max(gap.end);
    }

    pub fn remove(&mut self, gap: Gap) {
        self.messages = self.messages.saturating_sub(gap.messages());
        self.bytes = self.bytes.saturating_sub(gap.bytes);
    }
}

fn table(topic: TopicId, partition: PartitionId) -> Prefix {
    Prefix::of(Family::Messages).topic(topic).kind(GAPS).partition(partition)
}

/// A gap is keyed by its end, as a chunk is.
pub fn gap(topic: TopicId, partition: PartitionId, end: u64) -> Key<Gap> {
    table(topic, partition).number(end).key()
}

/// The gaps whose last offset is among `offsets`.
pub fn ending_in(topic: TopicId, partition: PartitionId, offsets: Range<u64>) -> KeyRange<Gap> {
    table(topic, partition).numbered(offsets.start.saturating_add(1)..offsets.end.saturating_add(1))
}

/// Gives the first `most` gaps that end after `offset`. If they are damaged it gives none, so that their
/// messages count as lost.
pub fn after(
    rows: &Rows,
    topic: TopicId,
    partition: PartitionId,
    offset: u64,
    most: usize,
) -> Result<Vec<Gap>, StoreError> {
    match rows.scan(ending_in(topic, partition, offset..u64::MAX), most) {
        Ok(gaps) => {
            let is_sound = |(key, gap): &(Key<Gap>, Gap)| gap.start < gap.end && gap.end == key.number();
            Ok(gaps.into_iter().filter(is_sound).map(|(_, gap)| gap).collect())
        }
        Err(StoreError::Damaged(_)) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Gives the first stretch of `offsets` that lies in no gap, which is empty if there is none. It also says
/// whether a gap may follow it. Offsets whose gap cannot be read are in the stretch, and so count as lost.
pub fn first_stretch(
    rows: &Rows,
    topic: TopicId,
    partition: PartitionId,
    Range { mut start, end }: Range<u64>,
) -> Result<(Range<u64>, bool), StoreError> {
    // No gap touches another, so the second one that is read is past `start`.
    for _ in 0..2 {
        match rows.first(ending_in(topic, partition, start..u64::MAX)) {
            Ok(None) => return Ok((start.min(end)..end, false)),
            Ok(Some(gap)) if gap.start > start => return Ok((start.min(end)..gap.start.min(end), true)),
            Ok(Some(gap)) => start = gap.end.max(start),
            Err(StoreError::Damaged(_)) => break,
            Err(error) => return Err(error),
        }
    }
    Ok((start.min(end)..end, true))
}
