//! The `retries` family: the messages that a group has examined, and that wait to be leased again.
//! Its rows refer to messages by offset, and hold no body.

use std::ops::Range;

use prost::{Enumeration, Message};

use super::{
    error::StoreError,
    family::Family,
    ids::{GroupId, PartitionId},
    key::{Key, KeyRange, Prefix, after},
    offset_range::OffsetRange,
    overlay::Rows,
    queue::Queued,
};

/// A message that waits for its next attempt.
#[derive(Clone, Message)]
pub struct Retry {
    #[prost(message, required, tag = "1")]
    pub place: OffsetRange,
    /// A retry of an earlier generation than its group's is due whatever its time.
    #[prost(uint64, tag = "2")]
    pub generation: u64,
    #[prost(uint64, tag = "3")]
    pub due_us: u64,
    #[prost(string, tag = "4")]
    pub error: String,
}

impl Queued for Retry {
    const FAMILY: Family = Family::Retries;
    const PREFIX_BYTES: usize = 17;
}

/// A dead letter that is ready again.
#[derive(Clone, Copy, Message)]
pub struct Redrive {
    #[prost(message, required, tag = "1")]
    pub place: OffsetRange,
    /// The message is popped where a new one with this sequence would be.
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    #[prost(uint64, tag = "3")]
    pub at_ms: u64,
}

impl Queued for Redrive {
    const FAMILY: Family = Family::Retries;
    const PREFIX_BYTES: usize = 20;
}

/// A message in the line of its key. It has this row if it is a single: if it has come back, or was redriven.
#[derive(Clone, Copy, Message)]
pub struct Parked {
    #[prost(message, required, tag = "1")]
    pub place: OffsetRange,
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    #[prost(uint64, optional, tag = "3")]
    pub redriven_at_ms: Option<u64>,
}

/// Each retrying or redriven message, and each single, has this row under its offset, for trimming and `show`.
#[derive(Clone, Copy, Message)]
pub struct Wait {
    #[prost(enumeration = "WaitReason", tag = "1")]
    pub reason: i32,
    /// The generation and the due time find the row of a retry.
    #[prost(uint64, tag = "2")]
    pub generation: u64,
    #[prost(uint64, tag = "3")]
    pub due_us: u64,
    /// This finds the row of a message that was redriven. Any other has the sequence that is in its chunk.
    #[prost(uint64, optional, tag = "4")]
    pub sequence: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum WaitReason {
    Retrying = 0,
    Parked = 1,
    Redriven = 2,
}

impl From<WaitReason> for Wait {
    fn from(reason: WaitReason) -> Self {
        Self { reason: reason.into(), ..Default::default() }
    }
}

/// When the ttl ends of a message that its group has examined and never leased.
#[derive(Clone, Copy, Message)]
pub struct TtlDeadline {
    #[prost(message, required, tag = "1")]
    pub place: OffsetRange,
    /// The sequence under which the message is parked or redriven.
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    /// The time is in Unix milliseconds.
    #[prost(uint64, tag = "3")]
    pub at_ms: u64,
}

impl Queued for TtlDeadline {
    const FAMILY: Family = Family::Retries;
    const PREFIX_BYTES: usize = 17;
}

/// A seek has passed over waiting messages, whose rows stay until they are counted as skipped.
#[derive(Clone, Message)]
pub struct UncountedSeek {
    /// The partition's start at the seek. The group has its own copy of each message before it.
    #[prost(uint64, tag = "1")]
    pub partition_start: u64,
    /// Where the seek went.
    #[prost(uint64, tag = "2")]
    pub to: u64,
    /// The rows before this key are counted.
    #[prost(bytes = "vec", tag = "3")]
    counted_to: Vec<u8>,
}

const RETURNED: u8 = 0;
const RETRIES: u8 = 1;
const REDRIVES: u8 = 2;
const PARKED: u8 = 3;
const WAITS: u8 = 4;
const TTLS: u8 = 5;
pub(super) const PAGES: u8 = 6;
pub(super) const RUNS: u8 = 7;
pub(super) const READY_KEYS: u8 = 8;
pub(super) const KEY_TIMERS: u8 = 9;

pub(super) fn table(group: GroupId, kind: u8) -> Prefix {
    Prefix::of(Family::Retries).group(group).kind(kind)
}

/// A returned range is ready again. Its key has its end, which stays the same while it is popped from the front.
pub fn returned(group: GroupId, range: OffsetRange) -> Key<OffsetRange> {
    table(group, RETURNED).partition(range.partition()).number(range.end()).key()
}

/// The returned ranges whose last message is among `offsets`.
pub fn returned_in(group: GroupId, partition: PartitionId, offsets: Range<u64>) -> KeyRange<OffsetRange> {
    table(group, RETURNED).partition(partition).numbered(offsets.start + 1..offsets.end.saturating_add(1))
}

pub fn retry(group: GroupId, generation: u64, due_us: u64, place: OffsetRange) -> Key<Retry> {
    table(group, RETRIES)
        .number(generation)
        .number(due_us)
        .partition(place.partition())
        .number(place.offset)
        .key()
}

pub fn retries(group: GroupId) -> KeyRange<Retry> {
    table(group, RETRIES).all()
}

pub fn redrive(group: GroupId, partition: PartitionId, sequence: u64) -> Key<Redrive> {
    table(group, REDRIVES).partition(partition).number(sequence).key()
}

pub fn redrives_from(group: GroupId, partition: PartitionId, sequence: u64) -> KeyRange<Redrive> {
    table(group, REDRIVES).partition(partition).numbered(sequence..u64::MAX)
}

pub fn all_redrives(group: GroupId) -> KeyRange<Redrive> {
    table(group, REDRIVES).all()
}

pub fn single(group: GroupId, key: &[u8], priority: u32, sequence: u64) -> Key<Parked> {
    table(group, PARKED).text(key).kind(priority as u8).number(sequence).key()
}

pub fn singles_from(group: GroupId, key: &[u8], priority: u32, sequence: u64) -> KeyRange<Parked> {
    table(group, PARKED).text(key).kind(priority as u8).numbered(sequence..u64::MAX)
}

pub fn all_singles(group: GroupId) -> KeyRange<Parked> {
    table(group, PARKED).all()
}

pub fn wait(group: GroupId, place: OffsetRange) -> Key<Wait> {
    table(group, WAITS).partition(place.partition()).number(place.offset).key()
}

pub fn waits_in(group: GroupId, partition: PartitionId, offsets: Range<u64>) -> KeyRange<Wait> {
    table(group, WAITS).partition(partition).numbered(offsets)
}

pub fn ttl_deadline(group: GroupId, at_ms: u64, place: OffsetRange) -> Key<TtlDeadline> {
    table(group, TTLS).number(at_ms).partition(place.partition()).number(place.offset).key()
}

pub fn ttl_deadlines(group: GroupId) -> KeyRange<TtlDeadline> {
    table(group, TTLS).all()
}

impl UncountedSeek {
    pub fn new(partition_start: u64, to: u64) -> Self {
        Self { partition_start, to, counted_to: Vec::new() }
    }

    /// Gives the offsets in the next `most` rows that the seek passed over, and moves on past those.
    /// Fewer than `most` means that no more are left.
    pub fn next_page(
        &mut self,
        rows: &Rows,
        group: GroupId,
        partition: PartitionId,
        most: usize,
    ) -> Result<Vec<Range<u64>>, StoreError> {
        fn rest<T>(mut range: KeyRange<T>, counted_to: &[u8]) -> KeyRange<T> {
            range.bytes.start = range.bytes.start.max(counted_to.to_vec());
            range
        }
        let returned = rows.scan(rest(returned_in(group, partition, 0..self.to), &self.counted_to), most)?;
        let waits = rest(waits_in(group, partition, 0..self.to), &self.counted_to);
        let waits = rows.scan(waits, most - returned.len())?;
        if let Some(last) =
            waits.last().map(|(key, _)| &key.bytes).or(returned.last().map(|(key, _)| &key.bytes))
        {
            self.counted_to = after(last);
        }
        let singles = waits.iter().map(|(key, _)| key.number()..key.number() + 1);
        Ok(returned.iter().map(|(_, range)| range.offsets()).chain(singles).collect())
    }
}
