//! The key of every kind of row. Numbers are big-endian, so keys sort as their parts do.
//!
//! All rows of a topic or group share a prefix in each family, so one range delete removes them.

use std::ops::Range;

use bytes::{Buf, BufMut};

use super::Key;

/// Never used again, so that a topic made under an old name shares nothing with the old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicId(pub u64);

/// Never used again, like [`TopicId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId {
    pub topic: TopicId,
    pub number: u64,
}

/// Grows with every pop, so it is also the fencing number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckpointId(pub u64);

/// A queue's number within its topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId(pub u16);

/// Each priority of a queue is a log of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogId {
    pub queue: QueueId,
    pub priority: u8,
}

impl LogId {
    fn parse([high, low, priority]: [u8; 3]) -> Self {
        Self { queue: QueueId(u16::from_be_bytes([high, low])), priority }
    }
}

/// Names a request across its retries.
pub type RequestId = [u8; popq_protocol::REQUEST_ID_BYTES];

/// Every key that starts with `prefix`.
pub fn prefixed(prefix: Key) -> Range<Key> {
    let last = prefix.iter().rposition(|&byte| byte < u8::MAX).expect("no prefix is all ones");
    let mut end = prefix[..=last].to_vec();
    end[last] += 1;
    prefix..end
}

/// Every key of a family.
pub fn all() -> Range<Key> {
    Vec::new()..vec![u8::MAX]
}

/// The least key that is greater than `key`.
pub fn after(key: &[u8]) -> Key {
    [key, &[0]].concat()
}

struct Builder(Key);

fn key() -> Builder {
    Builder(Vec::with_capacity(32))
}

impl Builder {
    fn kind(mut self, kind: u8) -> Self {
        self.0.put_u8(kind);
        self
    }

    fn number(mut self, number: u64) -> Self {
        self.0.put_u64(number);
        self
    }

    fn log(mut self, log: LogId) -> Self {
        self.0.put_u16(log.queue.0);
        self.kind(log.priority)
    }

    /// With its length, so that no text's rows lie among another's.
    fn text(mut self, text: &[u8]) -> Self {
        self.0.put_u16(text.len() as u16);
        self.last(text)
    }

    fn last(mut self, text: &[u8]) -> Self {
        self.0.put_slice(text);
        self
    }
}

/// A row of `meta`. In key order, a topic comes before its groups, and both before their parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meta {
    State,
    Topic(TopicId),
    TopicCounts(TopicId),
    Tail(TopicId, LogId),
    Head(TopicId, LogId),
    Group(GroupId),
    Counts(GroupId),
    Cursor(GroupId, LogId),
    /// By its serial.
    Token(u64),
    /// In a cluster: how far its log is applied.
    Applied,
}

impl Meta {
    /// The key of a topic or group is also the prefix of all its rows.
    pub fn key(self) -> Key {
        let built = match self {
            Self::State => key().kind(0),
            Self::Topic(topic) => key().kind(1).number(topic.0),
            Self::TopicCounts(topic) => Builder(Self::Topic(topic).key()).kind(0),
            Self::Tail(topic, log) => Builder(Self::Topic(topic).key()).kind(1).log(log),
            Self::Head(topic, log) => Builder(Self::Tail(topic, log).key()).kind(0),
            Self::Group(group) => Builder(Self::Topic(group.topic).key()).kind(2).number(group.number),
            Self::Counts(group) => Builder(Self::Group(group).key()).kind(1),
            Self::Cursor(group, log) => Builder(Self::Group(group).key()).kind(2).log(log),
            Self::Token(serial) => key().kind(2).number(serial),
            Self::Applied => key().kind(3),
        };
        built.0
    }

    pub fn parse(key: &[u8]) -> Option<Self> {
        let mut rest = match key {
            [0] => return Some(Self::State),
            [1, rest @ ..] => rest,
            [3] => return Some(Self::Applied),
            [2, serial @ ..] => return Some(Self::Token(u64::from_be_bytes(serial.try_into().ok()?))),
            _ => return None,
        };
        let topic = TopicId(rest.try_get_u64().ok()?);
        rest = match rest {
            [] => return Some(Self::Topic(topic)),
            [0] => return Some(Self::TopicCounts(topic)),
            &[1, high, low, priority] => return Some(Self::Tail(topic, LogId::parse([high, low, priority]))),
            &[1, high, low, priority, 0] => {
                return Some(Self::Head(topic, LogId::parse([high, low, priority])));
            }
            [2, rest @ ..] => rest,
            _ => return None,
        };
        let group = GroupId { topic, number: rest.try_get_u64().ok()? };
        match *rest {
            [] => Some(Self::Group(group)),
            [1] => Some(Self::Counts(group)),
            [2, high, low, priority] => Some(Self::Cursor(group, LogId::parse([high, low, priority]))),
            _ => None,
        }
    }
}

/// The prefix of a topic's rows in `messages`, `retries`, `dead`, `timers` and `index`.
pub fn topic(topic: TopicId) -> Key {
    key().number(topic.0).0
}

/// The prefix of a group's rows in `retries` and `dead`.
pub fn group(group: GroupId) -> Key {
    key().number(group.topic.0).number(group.number).0
}

/// A run of messages in `messages`. It is named by the offset after its last message, so that a
/// forward seek finds the run that holds an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunId {
    pub topic: TopicId,
    /// The group that has this copy of one message, which the log no longer has.
    pub keeper: Option<u64>,
    pub log: LogId,
    pub end: u64,
}

impl RunId {
    // Headers and bodies lie apart, so that a scan of headers reads no body.
    const HEADER: u8 = 0;
    const BODIES: u8 = 1;

    pub fn new(topic: TopicId, log: LogId, end: u64) -> Self {
        Self { topic, keeper: None, log, end }
    }

    pub fn kept(group: GroupId, log: LogId, offset: u64) -> Self {
        Self { topic: group.topic, keeper: Some(group.number), log, end: offset + 1 }
    }

    pub fn header(self) -> Key {
        self.key(Self::HEADER)
    }

    pub fn bodies(self) -> Key {
        self.key(Self::BODIES)
    }

    pub fn parse_bodies(mut key: &[u8]) -> Option<Self> {
        let topic = TopicId(key.try_get_u64().ok()?);
        let &[Self::BODIES, high, low, priority, ref end @ ..] = key else { return None };
        Some(Self::new(topic, LogId::parse([high, low, priority]), u64::from_be_bytes(end.try_into().ok()?)))
    }

    fn key(self, kind: u8) -> Key {
        let owner = self
            .keeper
            .map_or_else(|| topic(self.topic), |number| kept_runs(GroupId { topic: self.topic, number }));
        Builder(owner).kind(kind).log(self.log).number(self.end).0
    }
}

/// In `messages`: the prefix of a group's copies.
pub fn kept_runs(id: GroupId) -> Key {
    Builder(topic(id.topic)).kind(2).number(id.number).0
}

/// The number at the end of a key.
pub fn last_number(key: &[u8]) -> Option<u64> {
    key.last_chunk().copied().map(u64::from_be_bytes)
}

/// In `checkpoints`.
pub fn checkpoint(id: CheckpointId) -> Key {
    key().number(id.0).0
}

/// In `acks`.
pub fn outcomes(id: CheckpointId) -> Key {
    key().kind(0).number(id.0).0
}

/// In `acks`: the prefix of the lists of rows to forget.
pub fn forget_lists() -> Key {
    key().kind(1).0
}

pub fn forget_list(due_us: u64, commit: u64, number: u64) -> Key {
    Builder(forget_lists()).number(due_us).number(commit).number(number).0
}

/// In `retries`: the prefix of the spans of one log that came back to a group.
pub fn returned_spans(id: GroupId, log: LogId) -> Key {
    Builder(group(id)).kind(0).log(log).0
}

/// Named by its end, which stays the same while the span is popped from the front.
pub fn returned_span(id: GroupId, log: LogId, end: u64) -> Key {
    Builder(returned_spans(id, log)).number(end).0
}

/// In `retries`: the prefix of a group's messages that wait for their time.
pub fn retries(id: GroupId) -> Key {
    Builder(group(id)).kind(1).0
}

pub fn retry(id: GroupId, round: u64, due_us: u64, log: LogId, offset: u64) -> Key {
    Builder(retries(id)).number(round).number(due_us).log(log).number(offset).0
}

/// In `retries`: the prefix of the redriven messages of one log.
pub fn redrives(id: GroupId, log: LogId) -> Key {
    Builder(all_redrives(id)).log(log).0
}

pub fn all_redrives(id: GroupId) -> Key {
    Builder(group(id)).kind(2).0
}

pub fn redrive(id: GroupId, log: LogId, order: u64) -> Key {
    Builder(redrives(id, log)).number(order).0
}

/// In `retries`: a message behind its key.
pub fn parked(id: GroupId, message_key: &[u8], priority: u8, turn: u64) -> Key {
    Builder(all_parked(id)).text(message_key).kind(priority).number(turn).0
}

pub fn all_parked(id: GroupId) -> Key {
    Builder(group(id)).kind(3).0
}

/// In `retries`: a message that is retrying, parked or redriven, by its place.
pub fn aside(id: GroupId, log: LogId, offset: u64) -> Key {
    Builder(group(id)).kind(4).log(log).number(offset).0
}

/// In `retries`: the prefix of the times at which a group's parked and redriven messages expire.
pub fn expiries(id: GroupId) -> Key {
    Builder(group(id)).kind(5).0
}

pub fn expiry(id: GroupId, at_ms: u64, log: LogId, offset: u64) -> Key {
    Builder(expiries(id)).number(at_ms).log(log).number(offset).0
}

/// In `dead`.
pub fn dead_letter(id: GroupId, message: u64) -> Key {
    Builder(group(id)).kind(0).number(message).0
}

/// In `dead`: that the message at this place is a dead letter.
pub fn dead_place(id: GroupId, log: LogId, offset: u64) -> Key {
    Builder(group(id)).kind(1).log(log).number(offset).0
}

/// In `dead`: which messages of a run the group has skipped or found expired.
pub fn passed(id: GroupId, log: LogId, end: u64) -> Key {
    Builder(group(id)).kind(2).log(log).number(end).0
}

/// In `dead`: the place of a message of which the group has its own copy.
pub fn copied(id: GroupId, message: u64) -> Key {
    Builder(group(id)).kind(3).number(message).0
}

/// In `dead`: what became of the dead letter that was at this place.
pub fn removed_letter(id: GroupId, log: LogId, offset: u64) -> Key {
    Builder(group(id)).kind(4).log(log).number(offset).0
}

/// In `keys`: the mark of a dashboard link that is used, or of a session that is signed out.
pub fn ended_pass(id: u128) -> Key {
    key().kind(2).last(&id.to_be_bytes()).0
}

/// In `keys`.
pub fn request(id: &RequestId) -> Key {
    [&[0], &id[..]].concat()
}

/// In `keys`: the prefix of a topic's rows.
pub fn topic_keys(topic: TopicId) -> Key {
    key().kind(1).number(topic.0).0
}

pub fn dedup_mark(topic: TopicId, dedup_id: &str) -> Key {
    Builder(topic_keys(topic)).kind(0).last(dedup_id.as_bytes()).0
}

pub fn cancelled_mark(topic: TopicId, id: u64) -> Key {
    Builder(topic_keys(topic)).kind(1).number(id).0
}

/// In `keys`: the prefix of a group's rows.
pub fn group_keys(id: GroupId) -> Key {
    Builder(topic_keys(id.topic)).kind(2).number(id.number).0
}

/// That of the empty key is the prefix of all the group's.
pub fn key_lines(id: GroupId, message_key: &[u8]) -> Key {
    Builder(group_keys(id)).kind(0).last(message_key).0
}

pub fn done_mark(id: GroupId, message_key: &[u8]) -> Key {
    Builder(group_keys(id)).kind(1).last(message_key).0
}

/// The parts of `timers`, and those that are `pending` and `deferred`. Each key ends with a message's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timers {
    /// Scheduled messages, by due time.
    Due = 0,
    /// Held messages that no resolver has been asked about, by when they were sent.
    Unasked = 1,
    /// The other held messages, by when to ask again.
    Asked = 2,
    /// The state of each scheduled or held message.
    States = 3,
    Messages = 4,
    Held = 5,
    ByKey = 6,
    /// Scheduled messages that must become ready in the order of their ids.
    Line = 7,
}

impl Timers {
    pub fn prefix(self, id: TopicId) -> Key {
        Builder(topic(id)).kind(self as u8).0
    }

    pub fn at(self, id: TopicId, time: u64, message: u64) -> Key {
        Builder(self.prefix(id)).number(time).number(message).0
    }

    pub fn of(self, id: TopicId, message: u64) -> Key {
        Builder(self.prefix(id)).number(message).0
    }

    pub fn by_key(id: TopicId, message_key: &str, message: u64) -> Key {
        Builder(Self::ByKey.prefix(id)).text(message_key.as_bytes()).number(message).0
    }
}

/// In `index`: the runs that one commit added to a topic.
pub fn placed(id: TopicId, last_turn: u64) -> Key {
    Builder(topic(id)).kind(0).number(last_turn).0
}

/// In `index`: a message that was scheduled or held, and is now in a log.
pub fn moved(id: TopicId, message: u64) -> Key {
    Builder(topic(id)).kind(1).number(message).0
}

/// In `index`: a block of ids that a topic has, to find it when the topic is deleted.
pub fn block_of_topic(id: TopicId, last_id: u64) -> Key {
    Builder(topic(id)).kind(2).number(last_id).0
}

/// In `index`: the prefix of one index. Number 0 is that of the keys.
pub fn index(id: TopicId, number: u64) -> Key {
    Builder(topic(id)).kind(3).number(number).0
}

/// A message that has this key or value, or another with the same hash.
pub fn indexed(id: TopicId, number: u64, value: &str, turn: u64) -> Key {
    Builder(index(id, number)).last(&crc_fast::crc32_iscsi(value.as_bytes()).to_be_bytes()).number(turn).0
}

/// In `index`: the message with this turn became ready earlier on the wall clock than the one before it.
pub fn clock_step(id: TopicId, turn: u64) -> Key {
    Builder(topic(id)).kind(4).number(turn).0
}

/// In `index`: the same block, to find the topic of an id. No topic's number starts as it does.
pub fn block(last_id: u64) -> Key {
    key().kind(0xfe).number(last_id).0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn meta_keys_round_trip_and_sort_parents_first() {
        let (topic, log) = (TopicId(255), LogId { queue: QueueId(255), priority: 9 });
        let group = GroupId { topic, number: 511 };
        let ordered = [
            Meta::State,
            Meta::Topic(topic),
            Meta::TopicCounts(topic),
            Meta::Tail(topic, log),
            Meta::Head(topic, log),
            Meta::Group(group),
            Meta::Counts(group),
            Meta::Cursor(group, log),
            Meta::Topic(TopicId(256)),
        ];
        assert!(ordered.map(Meta::key).is_sorted());
        assert_eq!(ordered.map(|meta| Meta::parse(&meta.key())), ordered.map(Some));
        let of_topic = prefixed(Meta::Topic(topic).key());
        assert_eq!(
            ordered.map(|meta| of_topic.contains(&meta.key())),
            [false, true, true, true, true, true, true, true, false]
        );
    }

    #[test]
    fn only_body_keys_parse_as_such() {
        let run = RunId::new(TopicId(3), LogId { queue: QueueId(2), priority: 1 }, 1 << 40);
        assert_eq!(RunId::parse_bodies(&run.bodies()), Some(run));
        assert_eq!(RunId::parse_bodies(&run.header()), None);
    }
}
