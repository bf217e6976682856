//! The rows of deferred messages, which are those that are scheduled or held. They lie outside the partitions.
//!
//! A message's state lies apart from its body, so that a change rewrites no body.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{
    error::StoreError,
    family::Family,
    ids::TopicId,
    key::{Key, KeyRange, Prefix},
    message::{Labels, Message},
    overlay::Rows,
    queue::Queued,
};

/// Every deferred message has a [`Timer`] in one of these orders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Scheduled messages, by due time.
    Due = 0,
    /// Held messages that no resolver has been asked about, by when they were sent.
    Unasked = 1,
    /// The other held messages, by when to ask again.
    Asked = 2,
    /// Scheduled messages that must become ready in the order of their ids.
    Line = 7,
}

#[derive(Clone, Copy, prost::Message)]
pub struct Timer {
    #[prost(uint64, tag = "1")]
    pub time: u64,
    #[prost(uint64, tag = "2")]
    pub id: u64,
    #[prost(uint64, optional, tag = "3")]
    pub in_line_since_ms: Option<u64>,
    /// Whether the message's state must be read when it falls due: it is debounced, or some group has dropped it.
    #[prost(bool, tag = "4")]
    pub needs_state: bool,
}

impl Queued for Timer {
    const FAMILY: Family = Family::Timers;
    const PREFIX_BYTES: usize = 9;
}

#[derive(Clone, prost::Message)]
pub struct DeferredState {
    /// The due time is in Unix milliseconds. A held message need not have one.
    #[prost(uint64, optional, tag = "1")]
    pub due_ms: Option<u64>,
    /// While the message is held, this is its time among the unasked or the asked, on the broker's clock.
    #[prost(uint64, optional, tag = "2")]
    pub held_us: Option<u64>,
    /// How often a resolver has been asked about the message.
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
    /// The sender asked for no delay. The message only waits for earlier ones, so nobody may cancel or move it.
    #[prost(bool, tag = "8")]
    pub unscheduled: bool,
    /// When the message joined its topic's line, if it stands there.
    #[prost(uint64, optional, tag = "9")]
    pub in_line_since_ms: Option<u64>,
    /// If the message is debounced, this is when the first of those that it has replaced was sent.
    #[prost(uint64, optional, tag = "10")]
    pub debounced_since_ms: Option<u64>,
    /// The serial number of the barrier that the message is in.
    #[prost(uint64, optional, tag = "11")]
    pub barrier: Option<u64>,
    /// The numbers of the groups that have dropped the message.
    #[prost(uint64, repeated, tag = "12")]
    pub dropped_by: Vec<u64>,
}

impl DeferredState {
    pub fn is_held(&self) -> bool {
        self.held_us.is_some()
    }

    /// Gives the order that the message stands in, with the key and the row of its timer there.
    pub fn timer(&self, topic: TopicId, id: u64) -> (Order, Key<Timer>, Timer) {
        let due_ms = self.due_ms.unwrap_or(0);
        // The line is in order of id, so its keys hold no time.
        let (order, time, key_time) = match self.held_us {
            Some(since) if self.asks == 0 => (Order::Unasked, since, since),
            Some(next) => (Order::Asked, next, next),
            None if self.in_line_since_ms.is_some() => (Order::Line, due_ms, 0),
            None => (Order::Due, due_ms, due_ms),
        };
        let key = table(Family::Timers, topic, order as u8).number(key_time).number(id).key();
        let needs_state = self.debounced_since_ms.is_some() || !self.dropped_by.is_empty();
        (order, key, Timer { time, id, in_line_since_ms: self.in_line_since_ms, needs_state })
    }

    fn debounced(&self, topic: TopicId) -> Option<Key<u64>> {
        self.debounced_since_ms.and(self.key.as_ref()).map(|key| debounced(topic, key))
    }
}

pub struct DeferredMessage {
    pub message: Message,
    pub sent_at_ms: u64,
    pub was_held: bool,
}

#[derive(Clone, prost::Message)]
struct MessageRow {
    #[prost(message, required, tag = "1")]
    fields: MessageFields,
    #[prost(uint64, tag = "2")]
    sent_at_ms: u64,
}

#[derive(Clone, prost::Message)]
struct MessageFields {
    #[prost(bytes = "bytes", tag = "1")]
    body: Bytes,
    #[prost(string, optional, tag = "2")]
    key: Option<String>,
    #[prost(string, optional, tag = "3")]
    tag: Option<String>,
    #[prost(btree_map = "string, string", tag = "4")]
    properties: BTreeMap<String, String>,
    #[prost(uint32, tag = "5")]
    priority: u32,
    #[prost(uint64, optional, tag = "6")]
    ttl_ms: Option<u64>,
    #[prost(string, optional, tag = "7")]
    dedup_id: Option<String>,
    #[prost(bool, tag = "9")]
    hold: bool,
    #[prost(fixed32, optional, tag = "10")]
    checksum: Option<u32>,
    #[prost(uint64, optional, tag = "12")]
    barrier: Option<u64>,
}

fn table(family: Family, topic: TopicId, kind: u8) -> Prefix {
    Prefix::of(family).topic(topic).kind(kind)
}

pub fn timers(topic: TopicId, order: Order) -> KeyRange<Timer> {
    table(Family::Timers, topic, order as u8).all()
}

pub fn state(topic: TopicId, id: u64) -> Key<DeferredState> {
    table(Family::Pending, topic, 3).number(id).key()
}

pub fn states_from(topic: TopicId, id: u64) -> KeyRange<DeferredState> {
    table(Family::Pending, topic, 3).numbered(id..u64::MAX)
}

fn message(topic: TopicId, id: u64) -> Key<MessageRow> {
    table(Family::Deferred, topic, 4).number(id).key()
}

fn held(topic: TopicId) -> Prefix {
    table(Family::Timers, topic, 5)
}

/// The ids of the held messages, from `id` on.
pub fn held_from(topic: TopicId, id: u64) -> KeyRange<()> {
    held(topic).numbered(id..u64::MAX)
}

fn with_key(topic: TopicId, key: &str) -> Prefix {
    table(Family::Timers, topic, 6).text(key.as_bytes())
}

/// The ids of the deferred messages that have this key, from `id` on.
pub fn with_key_from(topic: TopicId, key: &str, id: u64) -> KeyRange<()> {
    with_key(topic, key).numbered(id..u64::MAX)
}

/// This row has the id of the key's debounced message.
pub fn debounced(topic: TopicId, key: &str) -> Key<u64> {
    table(Family::Timers, topic, 8).bytes(key.as_bytes()).key()
}

pub fn read_message(rows: &Rows, topic: TopicId, id: u64) -> Result<Option<DeferredMessage>, StoreError> {
    Ok(
        rows.get(&message(topic, id))?.map(|MessageRow { fields, sent_at_ms }| {
            let MessageFields {
                body,
                key,
                tag,
                properties,
                priority,
                ttl_ms,
                dedup_id,
                hold,
                checksum,
                barrier,
            } = fields;
            let checksum = checksum.unwrap_or_else(|| crc_fast::crc32_iscsi(&body));
            let labels = Labels { key, tag, properties, ttl_ms, dedup_id, barrier };
            let message = Message { body, checksum, priority: priority as u8, labels };
            DeferredMessage { message, sent_at_ms, was_held: hold }
        }),
    )
}

/// The error for a message that has a timer, and lacks one of its other rows.
pub fn missing(topic: TopicId, id: u64) -> StoreError {
    message(topic, id).damaged("it is missing")
}

/// Writes the rows of a message that never change.
pub fn put_message(rows: &mut Rows, topic: TopicId, id: u64, deferred: DeferredMessage) {
    let DeferredMessage { message: Message { body, checksum, priority, labels }, sent_at_ms, was_held } =
        deferred;
    let Labels { key, tag, properties, ttl_ms, dedup_id, barrier } = labels;
    if let Some(key) = &key {
        rows.put(with_key(topic, key).number(id).key(), &());
    }
    let (priority, hold, checksum) = (priority.into(), was_held, Some(checksum));
    let fields =
        MessageFields { body, key, tag, properties, priority, ttl_ms, dedup_id, hold, checksum, barrier };
    rows.put(message(topic, id), &MessageRow { fields, sent_at_ms });
}

/// Writes a message's state, apart from its timer. `was_held` is what its last state said.
pub fn put_state(rows: &mut Rows, topic: TopicId, id: u64, was_held: bool, new: &DeferredState) {
    rows.put(state(topic, id), new);
    new.debounced(topic).into_iter().for_each(|key| rows.put(key, &id));
    match (was_held, new.is_held()) {
        (false, true) => rows.put(held(topic).number(id).key(), &()),
        (true, false) => rows.delete(held(topic).number(id).key::<()>()),
        _ => {}
    }
}

/// Deletes all rows of a message but its timer.
pub fn delete(rows: &mut Rows, topic: TopicId, id: u64, last: &DeferredState) {
    rows.note_freed(last.bytes);
    rows.delete(state(topic, id));
    rows.delete(message(topic, id));
    last.debounced(topic).into_iter().for_each(|key| rows.delete(key));
    if last.is_held() {
        rows.delete(held(topic).number(id).key::<()>());
    }
    if let Some(key) = &last.key {
        rows.delete(with_key(topic, key).number(id).key::<()>());
    }
}
