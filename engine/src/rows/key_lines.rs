//! The row that a message key has in one group, and the reminders that lead to it.

use prost::Message;

use super::{
    family::Family,
    ids::{GroupId, PartitionId, TopicId},
    key::{Key, KeyRange, Prefix},
    offset_range::OffsetRange,
    queue::Queued,
    waiting::{KEY_TIMERS, READY_KEYS, table},
};

/// A key that has nothing but leases has no row. Leasing from a run does not write the row, so it may lag.
#[derive(Clone, Message)]
pub struct KeyRow {
    /// The key has one line for each priority that waits, the highest first.
    #[prost(message, repeated, tag = "1")]
    pub lines: Vec<KeyLine>,
    /// The group's `key_generation` when the row was written.
    #[prost(uint64, tag = "2")]
    pub generation: u64,
    /// On the broker's clock, as is the next.
    #[prost(uint64, tag = "3")]
    pub paused_until_us: u64,
    #[prost(uint64, tag = "4")]
    pub written_at_us: u64,
    #[prost(message, optional, tag = "5")]
    pub bucket: Option<Bucket>,
    /// What the key adds to its group's counts while it is not in memory.
    #[prost(message, optional, tag = "6")]
    pub counts: Option<KeyCounts>,
    #[prost(message, optional, tag = "7")]
    pub reminder: Option<Reminder>,
}

/// What has been used of a rate.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Bucket {
    /// When the whole burst is available again, on the broker's clock.
    #[prost(uint64, tag = "1")]
    pub full_at_ns: u64,
    /// What one lease took, at the rate that was in force.
    #[prost(uint64, tag = "2")]
    pub interval_ns: u64,
}

/// What the parked messages of a key, or of several, wait for. The rest of them wait for a lease or a claim to end.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct KeyCounts {
    /// These wait for a pop.
    #[prost(uint64, tag = "1")]
    pub ready: u64,
    /// These wait for the key's rate.
    #[prost(uint64, tag = "2")]
    pub limited: u64,
    #[prost(uint64, tag = "3")]
    pub paused: u64,
    #[prost(uint64, tag = "4")]
    pub paused_keys: u64,
}

/// Names the one row that has the key looked at again: a [`ReadyKey`] or a [`KeyTimer`].
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Reminder {
    /// The order of a ready key, or the time of a timer.
    #[prost(uint64, tag = "1")]
    pub number: u64,
    /// Only a ready key has the priority of its line.
    #[prost(uint32, optional, tag = "2")]
    pub priority: Option<u32>,
}

/// A key that may have a message for a pop, no sooner than at this place in its partition's order.
#[derive(Clone, Message)]
pub struct ReadyKey {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub order: u64,
}

impl Queued for ReadyKey {
    const FAMILY: Family = Family::Retries;
    const PREFIX_BYTES: usize = 20;
}

/// A key whose pause or rate may have ended at this time on the broker's clock.
#[derive(Clone, Message)]
pub struct KeyTimer {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub due_us: u64,
}

impl Queued for KeyTimer {
    const FAMILY: Family = Family::Retries;
    const PREFIX_BYTES: usize = 17;
}

impl KeyCounts {
    /// Changes a sum in which one key's counts have gone from `old` to `new`.
    pub fn replace(&mut self, old: Self, new: Self) {
        let change = |sum: u64, old, new| sum.saturating_sub(old).saturating_add(new);
        *self = Self {
            ready: change(self.ready, old.ready, new.ready),
            limited: change(self.limited, old.limited, new.limited),
            paused: change(self.paused, old.paused, new.paused),
            paused_keys: change(self.paused_keys, old.paused_keys, new.paused_keys),
        }
    }

    /// What is left of the counts after a seek.
    pub fn without_messages(self) -> Self {
        Self { paused_keys: self.paused_keys, ..Default::default() }
    }
}

#[derive(Clone, Copy, Message)]
pub struct KeyLine {
    #[prost(uint32, tag = "1")]
    pub priority: u32,
    /// How many messages have come back or are retrying, and keep those behind them waiting.
    #[prost(uint64, tag = "2")]
    pub claims: u64,
    #[prost(uint64, tag = "3")]
    pub singles: u64,
    /// No single has an earlier sequence, so a scan from here crosses no tombstones.
    #[prost(uint64, tag = "4")]
    pub singles_from: u64,
    /// The message that made the latest claim.
    #[prost(message, optional, tag = "5")]
    pub claimed_by: Option<OffsetRange>,
    /// How many singles were parked in front of the others.
    #[prost(uint64, tag = "6")]
    pub reparked: u64,
    /// Where the singles go on after those.
    #[prost(uint64, tag = "7")]
    pub resume_sequence: u64,
    /// How many messages the line's runs have, from the sequence `runs_from` on.
    #[prost(uint64, tag = "8")]
    pub in_runs: u64,
    #[prost(uint64, tag = "9")]
    pub runs_from: u64,
    /// The line's messages from this offset on are in the window, and in no run.
    #[prost(uint64, tag = "10")]
    pub window_from: u64,
    /// In a fair group, of two keys with as many leases the one with the lesser turn goes first.
    #[prost(uint64, tag = "11")]
    pub turn: u64,
}

/// A topic's rows in the `keys` family start with this.
pub(super) fn of_topic(topic: TopicId) -> Prefix {
    Prefix::of(Family::Keys).kind(1).topic(topic)
}

pub(super) fn of_group(group: GroupId) -> Prefix {
    of_topic(group.topic).kind(2).number(group.number)
}

pub fn of_key(group: GroupId, key: &[u8]) -> Key<KeyRow> {
    of_group(group).kind(0).bytes(key).key()
}

/// The rows of the group's keys, from `key` on.
pub fn from_key(group: GroupId, key: &[u8]) -> KeyRange<KeyRow> {
    let mut range = of_group(group).kind(0).all();
    range.bytes.start.extend(key);
    range
}

pub fn ready_key(group: GroupId, partition: PartitionId, order: u64, key: &[u8]) -> Key<ReadyKey> {
    table(group, READY_KEYS).partition(partition).number(order).bytes(key).key()
}

pub fn ready_keys(group: GroupId, partition: PartitionId) -> KeyRange<ReadyKey> {
    table(group, READY_KEYS).partition(partition).all()
}

pub fn all_ready_keys(group: GroupId) -> KeyRange<ReadyKey> {
    table(group, READY_KEYS).all()
}

pub fn timer(group: GroupId, due_us: u64, key: &[u8]) -> Key<KeyTimer> {
    table(group, KEY_TIMERS).number(due_us).bytes(key).key()
}

pub fn timers(group: GroupId) -> KeyRange<KeyTimer> {
    table(group, KEY_TIMERS).all()
}

/// Gives the first `limit` message keys from `key` on that have a row, and decodes no row.
pub fn keys_from(
    rows: &super::overlay::Rows,
    group: GroupId,
    key: &[u8],
    limit: usize,
) -> Result<Vec<Vec<u8>>, super::error::StoreError> {
    let (family, range) = from_key(group, key).into_raw();
    let prefix_bytes = of_group(group).kind(0).len();
    Ok(rows
        .scan_raw(family, range, limit)?
        .into_iter()
        .map(|(key, _)| key[prefix_bytes..].to_vec())
        .collect())
}

/// The message key that a row of the group is for.
pub fn message_key(group: GroupId, row: &Key<KeyRow>) -> &[u8] {
    &row.bytes[of_group(group).kind(0).len()..]
}
