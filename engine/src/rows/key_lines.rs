//! The row of a message key that has messages waiting for it in one group.

use prost::Message;

use super::{
    family::Family,
    ids::{GroupId, TopicId},
    key::{Key, KeyRange, Prefix},
    offset_range::OffsetRange,
};

/// A key that has nothing but leases has no row.
#[derive(Clone, Message)]
pub struct KeyLines {
    /// The key has one line for each priority that waits, the highest first.
    #[prost(message, repeated, tag = "1")]
    pub lines: Vec<KeyLine>,
}

#[derive(Clone, Copy, Message)]
pub struct KeyLine {
    #[prost(uint32, tag = "1")]
    pub priority: u32,
    /// How many messages are ready or retrying, and keep those behind them waiting.
    #[prost(uint64, tag = "2")]
    pub claims: u64,
    #[prost(uint64, tag = "3")]
    pub parked: u64,
    /// No parked message has an earlier sequence, so a scan from here crosses no tombstones.
    #[prost(uint64, tag = "4")]
    pub from_sequence: u64,
    /// The message that made the latest claim.
    #[prost(message, optional, tag = "5")]
    pub claimed_by: Option<OffsetRange>,
    /// How many messages were parked again in front of the line.
    #[prost(uint64, tag = "6")]
    pub reparked: u64,
    /// Where the line goes on after those.
    #[prost(uint64, tag = "7")]
    pub resume_sequence: u64,
}

/// A topic's rows in the `keys` family start with this.
pub(super) fn of_topic(topic: TopicId) -> Prefix {
    Prefix::of(Family::Keys).kind(1).topic(topic)
}

pub(super) fn of_group(group: GroupId) -> Prefix {
    of_topic(group.topic).kind(2).number(group.number)
}

pub fn of_key(group: GroupId, key: &[u8]) -> Key<KeyLines> {
    of_group(group).kind(0).bytes(key).key()
}

/// The rows of the group's keys, from `key` on.
pub fn from_key(group: GroupId, key: &[u8]) -> KeyRange<KeyLines> {
    let mut range = of_group(group).kind(0).all();
    range.bytes.start.extend(key);
    range
}

/// The group's key lines and the markers of its done keys.
pub fn with_done_markers(group: GroupId) -> KeyRange<()> {
    of_group(group).all()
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
pub fn message_key(group: GroupId, row: &Key<KeyLines>) -> &[u8] {
    &row.bytes[of_group(group).kind(0).len()..]
}
