//! The value of every kind of row. They are Protocol Buffers, so each can gain fields.
//! Never change or reuse a tag.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};
use popq_protocol::wire;
use prost::Message;

use super::{Family, Queued, StoreError};

pub fn damaged(family: Family, key: &[u8], fault: impl std::fmt::Display) -> StoreError {
    let key: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
    StoreError::Damaged(format!("row {key} of `{}`: {fault}", family.name()))
}

pub fn decode<T: Message + Default>(family: Family, key: &[u8], value: Bytes) -> Result<T, StoreError> {
    T::decode(value).map_err(|fault| damaged(family, key, fault))
}

/// A value of `messages`: the payload, then its CRC-32C.
pub fn with_checksum(mut payload: Vec<u8>) -> Bytes {
    let checksum = crc_fast::crc32_iscsi(&payload);
    payload.reserve_exact(size_of::<u32>());
    payload.put_u32(checksum);
    payload.into()
}

/// The payload of a value of `messages`.
pub fn verified(key: &[u8], value: &Bytes) -> Result<Bytes, StoreError> {
    match value.split_last_chunk() {
        Some((payload, &checksum)) if crc_fast::crc32_iscsi(payload) == u32::from_be_bytes(checksum) => {
            Ok(value.slice(..payload.len()))
        }
        _ => Err(damaged(Family::Messages, key, "its checksum does not match")),
    }
}

/// Written with every commit.
#[derive(Clone, Message)]
pub struct State {
    /// Random. It seals receipts, so those of another store mean nothing here.
    #[prost(fixed64, tag = "1")]
    pub epoch: u64,
    /// The number of this commit.
    #[prost(uint64, tag = "2")]
    pub commit: u64,
    #[prost(uint64, tag = "3")]
    pub clock_us: u64,
    /// The first id that no topic has been given.
    #[prost(uint64, tag = "4")]
    pub next_message: u64,
    #[prost(uint64, tag = "5")]
    pub next_checkpoint: u64,
    /// Of topics, groups and tokens.
    #[prost(uint64, tag = "6")]
    pub next_number: u64,
    /// When the last mark runs out.
    #[prost(uint64, tag = "7")]
    pub marks_until_us: u64,
    /// The stalls that the present grace makes up for, oldest first.
    #[prost(message, repeated, tag = "8")]
    pub stalls: Vec<Stall>,
}

/// A time in which no lease could be renewed, on the broker's clock.
#[derive(Clone, Copy, Message)]
pub struct Stall {
    #[prost(uint64, tag = "1")]
    pub from_us: u64,
    #[prost(uint64, tag = "2")]
    pub to_us: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Topic {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint32, tag = "2")]
    pub queues: u32,
    #[prost(uint64, tag = "3")]
    pub dedup_window_ms: u64,
    #[prost(uint64, tag = "4")]
    pub retention_ms: u64,
    /// 0: unlimited.
    #[prost(uint64, tag = "5")]
    pub max_bytes: u64,
    #[prost(message, repeated, tag = "6")]
    pub indexes: Vec<Index>,
    #[prost(enumeration = "wire::Compression", tag = "7")]
    pub compression: i32,
    #[prost(btree_map = "string, string", tag = "8")]
    pub notes: BTreeMap<String, String>,
    #[prost(bool, tag = "9")]
    pub has_lost_a_group: bool,
    #[prost(uint64, optional, tag = "10")]
    pub line_delay_ms: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Index {
    #[prost(string, tag = "1")]
    pub property: String,
    /// Never used again in its topic. It has the messages from this turn on.
    #[prost(uint64, tag = "2")]
    pub number: u64,
}

#[derive(Clone, Message)]
pub struct TopicCounts {
    #[prost(uint64, tag = "1")]
    pub scheduled: u64,
    #[prost(uint64, tag = "2")]
    pub held: u64,
    /// Of both.
    #[prost(uint64, tag = "3")]
    pub bytes: u64,
}

#[derive(Clone, Copy, Message)]
pub struct Tail {
    /// The offset of the log's next message.
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    /// The size of all that came before it.
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    /// When the log's last message became ready, in Unix milliseconds.
    #[prost(uint64, tag = "3")]
    pub last_ms: u64,
    /// No message from this offset on has a ttl. Absent: any may have one.
    #[prost(uint64, optional, tag = "4")]
    pub ttls_end: Option<u64>,
}

#[derive(Clone, Message)]
pub struct Head {
    /// The offset of the log's oldest message.
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    /// The size of all that came before it.
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    /// What a salvage could not bring along.
    #[prost(message, repeated, tag = "3")]
    pub lost: Vec<Offsets>,
    /// Only while the topic has no group.
    #[prost(message, optional, tag = "4")]
    pub tally: Option<Tally>,
}

/// Of the messages of one log that a group has yet to examine, how many it will not deliver.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Tally {
    /// `expired` and `mortal` count the messages before this offset.
    #[prost(uint64, tag = "1")]
    pub end: u64,
    /// Those whose ttl ended before `as_of_ms`.
    #[prost(uint64, tag = "2")]
    pub expired: u64,
    /// The others that have a ttl.
    #[prost(uint64, tag = "3")]
    pub mortal: u64,
    #[prost(uint64, tag = "4")]
    pub as_of_ms: u64,
    /// `unmatched` counts the messages before this offset.
    #[prost(uint64, tag = "5")]
    pub filtered_to: u64,
    /// Those that the group's filter refuses, and that are not among the expired.
    #[prost(uint64, tag = "6")]
    pub unmatched: u64,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Offsets {
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Group {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub invisible_ms: u64,
    #[prost(uint64, tag = "3")]
    pub max_in_flight: u64,
    /// 0: unlimited.
    #[prost(uint32, tag = "4")]
    pub max_attempts: u32,
    #[prost(uint64, tag = "5")]
    pub backoff_min_ms: u64,
    #[prost(uint64, tag = "6")]
    pub backoff_max_ms: u64,
    #[prost(bool, tag = "7")]
    pub paused: bool,
    #[prost(message, required, tag = "8")]
    pub per_key: wire::PerKey,
    #[prost(uint64, tag = "9")]
    pub once_for_ms: u64,
    #[prost(string, repeated, tag = "10")]
    pub tags: Vec<String>,
    #[prost(string, tag = "11")]
    pub filter: String,
    /// 0: unlimited.
    #[prost(uint64, tag = "12")]
    pub max_age_ms: u64,
    /// Empty: none.
    #[prost(string, tag = "13")]
    pub dead_letter_topic: String,
}

#[derive(Clone, Message)]
pub struct Counts {
    #[prost(uint64, tag = "1")]
    pub acked: u64,
    #[prost(uint64, tag = "2")]
    pub revived: u64,
    #[prost(uint64, tag = "3")]
    pub retrying: u64,
    #[prost(uint64, tag = "4")]
    pub dead: u64,
    /// The number of retry-nows so far.
    #[prost(uint64, tag = "5")]
    pub retry_round: u64,
    #[prost(uint64, tag = "6")]
    pub blocked: u64,
    #[prost(uint64, tag = "7")]
    pub skipped: u64,
    #[prost(uint64, tag = "8")]
    pub expired: u64,
    /// The number of the group's [`KeyLines`].
    #[prost(uint64, tag = "9")]
    pub key_rows: u64,
    /// Keys from this one on may have room for messages that are parked.
    #[prost(bytes = "vec", optional, tag = "10")]
    pub loosen_from: Option<Vec<u8>>,
    #[prost(uint64, tag = "11")]
    pub damaged: u64,
    /// The first checkpoint after the last seek. Those before it are void.
    #[prost(uint64, tag = "12")]
    pub seek_fence: u64,
    #[prost(uint64, tag = "13")]
    pub popped: u64,
    /// Nacks and rejects.
    #[prost(uint64, tag = "14")]
    pub failed: u64,
    /// The number of the latest dead letter.
    #[prost(uint64, tag = "15")]
    pub deaths: u64,
    /// Whether it has ever had a [`RemovedLetter`].
    #[prost(bool, tag = "16")]
    pub has_removed_letters: bool,
    /// Whether its filter has changed since it examined a message, which may now wait and not match.
    #[prost(bool, tag = "17")]
    pub filter_changed: bool,
}

/// A group's progress through one log.
#[derive(Clone, Message)]
pub struct Cursor {
    /// The first offset that the group has never examined.
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    /// The number of messages in the log's returned spans.
    #[prost(uint64, tag = "2")]
    pub returned: u64,
    #[prost(uint64, tag = "3")]
    pub redriven: u64,
    /// The latest times that it was put forward.
    #[prost(message, repeated, tag = "4")]
    pub jumps: Vec<Jump>,
    #[prost(message, optional, tag = "5")]
    pub tally: Option<Tally>,
    #[prost(message, optional, tag = "6")]
    pub leftovers: Option<Leftovers>,
}

/// The rows of waiting messages that a seek has passed over. They stay until they are counted.
#[derive(Clone, Message)]
pub struct Leftovers {
    /// The log's head at the seek. The group has its own copy of each message before it.
    #[prost(uint64, tag = "1")]
    pub head: u64,
    /// Where the seek went.
    #[prost(uint64, tag = "2")]
    pub end: u64,
    /// The rows before this key are counted.
    #[prost(bytes = "vec", tag = "3")]
    pub counted_to: Vec<u8>,
}

#[derive(Clone, Copy, Message)]
pub struct Jump {
    /// The first message that was not finished.
    #[prost(uint64, tag = "1")]
    pub unfinished: u64,
    /// The first that was not examined.
    #[prost(uint64, tag = "2")]
    pub from: u64,
    #[prost(uint64, tag = "3")]
    pub to: u64,
}

/// All of a run but its bodies, in columns with one entry per message.
#[derive(Clone, Message)]
pub struct RunHeader {
    /// Each turn less the one before it, or less 0.
    #[prost(sint64, repeated, tag = "1")]
    pub turn_steps: Vec<i64>,
    /// Likewise, when each became ready, in Unix milliseconds.
    #[prost(sint64, repeated, tag = "2")]
    pub ready_at_steps: Vec<i64>,
    #[prost(uint32, repeated, tag = "3")]
    pub body_sizes: Vec<u32>,
    #[prost(uint32, repeated, tag = "4")]
    pub label_sizes: Vec<u32>,
    /// Each message's encoded [`Labels`], joined.
    #[prost(bytes = "bytes", tag = "5")]
    pub labels: Bytes,
    /// Of each body, from its producer.
    #[prost(fixed32, repeated, tag = "6")]
    pub checksums: Vec<u32>,
    /// The log's [`Tail::bytes`] after this run.
    #[prost(uint64, tag = "7")]
    pub log_bytes: u64,
}

#[derive(Clone, Message)]
pub struct Labels {
    #[prost(string, optional, tag = "2")]
    pub key: Option<String>,
    #[prost(string, optional, tag = "3")]
    pub tag: Option<String>,
    #[prost(btree_map = "string, string", tag = "4")]
    pub properties: BTreeMap<String, String>,
    #[prost(uint64, optional, tag = "5")]
    pub ttl_ms: Option<u64>,
    #[prost(string, optional, tag = "6")]
    pub dedup_id: Option<String>,
    /// Absent: its turn is its id, and it was sent when it became ready.
    #[prost(message, optional, tag = "7")]
    pub origin: Option<Origin>,
}

/// The part of [`Labels`] that the rules read. Decoding it allocates nothing.
#[derive(Clone, Message)]
pub struct Steering {
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub key: Option<Bytes>,
    #[prost(uint64, optional, tag = "5")]
    pub ttl_ms: Option<u64>,
    #[prost(message, optional, tag = "7")]
    pub origin: Option<Origin>,
}

#[derive(Clone, Copy, Message)]
pub struct Origin {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub sent_at_ms: u64,
}

/// Neighbours in one log that have had the same fate.
#[derive(Clone, Copy, Message)]
pub struct Span {
    #[prost(uint32, tag = "1")]
    pub queue: u32,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(uint32, tag = "3")]
    pub count: u32,
    /// Of this delivery in a checkpoint, and of the next in `retries`.
    #[prost(uint32, tag = "4")]
    pub attempt: u32,
    /// How many of its attempts ended in a revive.
    #[prost(uint32, tag = "5")]
    pub revives: u32,
    #[prost(uint32, tag = "6")]
    pub priority: u32,
    /// Not popped since it was sent or redriven, so its ttl applies.
    #[prost(bool, tag = "7")]
    pub fresh: bool,
    /// It is not leased, and is counted in its key's [`KeyLine::claims`].
    #[prost(bool, tag = "8")]
    pub claims: bool,
    /// It has had its last attempt, and the pop that reaches it makes it a dead letter.
    #[prost(bool, tag = "9")]
    pub spent: bool,
}

impl Queued for Span {
    const FAMILY: Family = Family::Retries;
    const PREFIX_BYTES: usize = 20;
}

/// A message that waits for its next attempt.
#[derive(Clone, Message)]
pub struct Retry {
    #[prost(message, required, tag = "1")]
    pub span: Span,
    /// One of an earlier round than its group's is due whatever its time.
    #[prost(uint64, tag = "2")]
    pub round: u64,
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
    pub span: Span,
    /// Its turn comes where that of a message with this id would.
    #[prost(uint64, tag = "2")]
    pub order: u64,
    #[prost(uint64, tag = "3")]
    pub at_ms: u64,
}

impl Queued for Redrive {
    const FAMILY: Family = Family::Retries;
    const PREFIX_BYTES: usize = 20;
}

/// It refers to its message in the log, and holds what a search needs.
#[derive(Clone, Message)]
pub struct DeadLetter {
    /// With its last attempt.
    #[prost(message, required, tag = "1")]
    pub span: Span,
    #[prost(string, tag = "2")]
    pub error: String,
    #[prost(uint64, tag = "3")]
    pub died_at_ms: u64,
    #[prost(uint64, tag = "4")]
    pub sent_at_ms: u64,
    #[prost(string, optional, tag = "5")]
    pub key: Option<String>,
    /// It grows with every death in its group.
    #[prost(uint64, tag = "6")]
    pub number: u64,
    #[prost(uint64, optional, tag = "7")]
    pub ttl_ms: Option<u64>,
}

/// What became of a dead letter that was moved or purged. It is kept for as long as its message.
#[derive(Clone, Message)]
pub struct RemovedLetter {
    /// Empty if it was purged. Then nothing else is kept either.
    #[prost(string, tag = "1")]
    pub moved_to: String,
    /// Its id in that topic.
    #[prost(uint64, tag = "2")]
    pub id: u64,
    #[prost(uint32, tag = "3")]
    pub attempts: u32,
    #[prost(string, tag = "4")]
    pub error: String,
}

/// When the ttl ends of a message that its group has examined and never leased.
#[derive(Clone, Copy, Message)]
pub struct Expiry {
    #[prost(message, required, tag = "1")]
    pub place: Span,
    /// The turn under which it is parked or redriven.
    #[prost(uint64, tag = "2")]
    pub turn: u64,
    /// Unix milliseconds.
    #[prost(uint64, tag = "3")]
    pub at_ms: u64,
}

impl Queued for Expiry {
    const FAMILY: Family = Family::Retries;
    const PREFIX_BYTES: usize = 17;
}

/// One pop. Its leases are numbered from 0 through its spans.
#[derive(Clone, Message)]
pub struct Checkpoint {
    #[prost(uint64, tag = "1")]
    pub topic: u64,
    #[prost(uint64, tag = "2")]
    pub group: u64,
    #[prost(message, repeated, tag = "3")]
    pub spans: Vec<Span>,
    /// One per lease, on the broker's clock. If there are fewer, the last holds for the rest.
    #[prost(uint64, repeated, tag = "4")]
    pub deadlines_us: Vec<u64>,
    /// The leases that use no attempt if they run out.
    #[prost(uint32, repeated, tag = "5")]
    pub unstarted: Vec<u32>,
    /// Whether any of its messages has a key. The keys are read from the log.
    #[prost(bool, tag = "6")]
    pub keyed: bool,
    /// Who popped it.
    #[prost(string, tag = "7")]
    pub client: String,
    /// See [`wire::Pop::defers_death`].
    #[prost(bool, tag = "8")]
    pub defers_death: bool,
}

/// What became of a checkpoint's leases. Absent until one of them ends.
#[derive(Clone, Message)]
pub struct Outcomes {
    #[prost(uint64, tag = "1")]
    pub topic: u64,
    #[prost(uint64, tag = "2")]
    pub group: u64,
    /// One [`Outcome`] per lease.
    #[prost(enumeration = "Outcome", repeated, tag = "3")]
    pub outcomes: Vec<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Outcome {
    Held = 0,
    Acked = 1,
    Released = 2,
    Revived = 3,
    /// Its group was deleted or moved.
    Voided = 4,
    Nacked = 5,
    Rejected = 6,
    AckedWithSends = 7,
}

/// Rows of one commit that are needed only for a while, and when to delete them.
#[derive(Clone, Message)]
pub struct ForgetList {
    #[prost(uint64, tag = "1")]
    pub due_us: u64,
    #[prost(uint64, repeated, tag = "2")]
    pub checkpoints: Vec<u64>,
    /// Request ids, joined.
    #[prost(bytes = "vec", tag = "3")]
    pub requests: Vec<u8>,
    /// The keys of [`Mark`]s.
    #[prost(bytes = "vec", repeated, tag = "4")]
    pub marks: Vec<Vec<u8>>,
}

impl Queued for ForgetList {
    const FAMILY: Family = Family::Acks;
    const PREFIX_BYTES: usize = 1;
}

/// A done key, a dedup id, a cancelled message or an ended pass. It counts for nothing once its time is up.
#[derive(Clone, Copy, Message)]
pub struct Mark {
    #[prost(uint64, tag = "1")]
    pub until_us: u64,
    /// Of a dedup id: the message that has it.
    #[prost(uint64, tag = "2")]
    pub id: u64,
}

/// One key in one group. A key that has nothing but leases has no row.
#[derive(Clone, Message)]
pub struct KeyLines {
    /// The highest priority first.
    #[prost(message, repeated, tag = "1")]
    pub lines: Vec<KeyLine>,
}

#[derive(Clone, Copy, Message)]
pub struct KeyLine {
    #[prost(uint32, tag = "1")]
    pub priority: u32,
    /// Its messages that are ready or retrying, and keep those behind them waiting.
    #[prost(uint64, tag = "2")]
    pub claims: u64,
    #[prost(uint64, tag = "3")]
    pub parked: u64,
    /// No parked message has an earlier turn, so a scan from here crosses no tombstones.
    #[prost(uint64, tag = "4")]
    pub from_turn: u64,
    /// The message that made the latest claim.
    #[prost(message, optional, tag = "5")]
    pub claimed_by: Option<Span>,
    /// How many were parked again in front of the line, and where the line goes on after them.
    #[prost(uint64, tag = "6")]
    pub stragglers: u64,
    #[prost(uint64, tag = "7")]
    pub resume_turn: u64,
}

/// A message that waits for its key.
#[derive(Clone, Copy, Message)]
pub struct Parked {
    #[prost(message, required, tag = "1")]
    pub span: Span,
    #[prost(uint64, tag = "2")]
    pub turn: u64,
    #[prost(uint64, optional, tag = "3")]
    pub redriven_at_ms: Option<u64>,
}

/// A place in one of the orders of `timers`.
#[derive(Clone, Copy, Message)]
pub struct Timer {
    #[prost(uint64, tag = "1")]
    pub time: u64,
    #[prost(uint64, tag = "2")]
    pub id: u64,
    /// Only in the line.
    #[prost(uint64, optional, tag = "3")]
    pub in_line_since_ms: Option<u64>,
}

impl Queued for Timer {
    const FAMILY: Family = Family::Timers;
    const PREFIX_BYTES: usize = 9;
}

/// The state of a scheduled or held message. It lies apart, so that a change rewrites no body.
#[derive(Clone, Message)]
pub struct Pending {
    /// Unix milliseconds. A held message need not have one.
    #[prost(uint64, optional, tag = "1")]
    pub due_ms: Option<u64>,
    /// While it is held, its time among the unasked or the asked, on the broker's clock.
    #[prost(uint64, optional, tag = "2")]
    pub held_us: Option<u64>,
    #[prost(uint32, tag = "3")]
    pub asks: u32,
    #[prost(bool, tag = "4")]
    pub committed: bool,
    #[prost(string, optional, tag = "5")]
    pub key: Option<String>,
    #[prost(string, optional, tag = "6")]
    pub dedup_id: Option<String>,
    #[prost(uint64, tag = "7")]
    pub bytes: u64,
    /// Its sender asked for no delay. It only waits for earlier messages, so nobody may decide on it.
    #[prost(bool, tag = "8")]
    pub unscheduled: bool,
    /// When it joined its topic's line, if it stands there.
    #[prost(uint64, optional, tag = "9")]
    pub in_line_since_ms: Option<u64>,
}

#[derive(Clone, Message)]
pub struct PendingMessage {
    /// Its `hold` says how it was sent.
    #[prost(message, required, tag = "1")]
    pub message: wire::Message,
    #[prost(uint64, tag = "2")]
    pub sent_at_ms: u64,
}

/// A message that was scheduled or held, and is now in a log.
#[derive(Clone, Copy, Message)]
pub struct Moved {
    #[prost(uint64, tag = "1")]
    pub turn: u64,
    #[prost(bool, tag = "2")]
    pub committed: bool,
}

/// The runs that one commit added to a topic.
#[derive(Clone, Message)]
pub struct Placed {
    #[prost(message, repeated, tag = "1")]
    pub runs: Vec<PlacedRun>,
    /// When the last of their messages became ready.
    #[prost(uint64, tag = "2")]
    pub last_ms: u64,
}

#[derive(Clone, Copy, Message)]
pub struct PlacedRun {
    #[prost(message, required, tag = "1")]
    pub span: Span,
    #[prost(uint64, tag = "2")]
    pub first_turn: u64,
    #[prost(uint64, tag = "3")]
    pub last_turn: u64,
}

/// Ids that belong to one topic.
#[derive(Clone, Copy, Message)]
pub struct Block {
    #[prost(uint64, tag = "1")]
    pub topic: u64,
    #[prost(uint64, tag = "2")]
    pub first_id: u64,
}

/// Why a message that its group has examined and not finished is neither leased nor returned.
#[derive(Clone, Copy, Message)]
pub struct Aside {
    #[prost(enumeration = "Waits", tag = "1")]
    pub waits: i32,
    /// Of a retry, to find its row.
    #[prost(uint64, tag = "2")]
    pub round: u64,
    #[prost(uint64, tag = "3")]
    pub due_us: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Waits {
    ForRetry = 0,
    ForKey = 1,
    AsRedriven = 2,
}

impl From<Waits> for Aside {
    fn from(waits: Waits) -> Self {
        Self { waits: waits.into(), ..Default::default() }
    }
}

/// What one group has not delivered of one run.
#[derive(Clone, Message)]
pub struct Passed {
    /// One [`Pass`] per message. If there are fewer, the rest were not passed over.
    #[prost(enumeration = "Pass", repeated, tag = "1")]
    pub passes: Vec<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Pass {
    None = 0,
    Filtered = 1,
    KeyDone = 2,
    Expired = 3,
}
