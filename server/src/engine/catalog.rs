//! The topics and groups that exist.

use std::collections::BTreeMap;

use popq_protocol::{
    limits,
    wire::{self, Code, Refusal},
};

use super::{
    Run, filter::Filter, ids::Ids, leases::Checkpoint, outlook::Outlook, pending::PendingMessages,
    per_key::LeasedKeys, progress::Progress,
};
use crate::store::{
    Family, RowQueue, Rows,
    keys::{GroupId, LogId, Meta, QueueId, RunId, TopicId},
    rows,
};

#[derive(Default)]
pub struct Catalog {
    pub tokens: super::Tokens,
    names: BTreeMap<String, TopicId>,
    topics: BTreeMap<TopicId, Topic>,
    groups: BTreeMap<GroupId, Group>,
}

pub struct Topic {
    pub id: TopicId,
    pub settings: rows::Topic,
    /// Of each log that has had a message.
    pub extents: BTreeMap<LogId, Extent>,
    /// The queue that got the last message without a key.
    last_queue: u32,
    /// When its last message became ready. After a load it may be later than that.
    pub last_ready_ms: u64,
    pub ids: Ids,
    pub pending: PendingMessages,
    pub groups: BTreeMap<String, GroupId>,
}

#[derive(Default)]
pub struct Extent {
    pub head: rows::Head,
    pub tail: rows::Tail,
    /// Only while the topic has no group.
    pub outlook: Outlook,
}

pub struct Group {
    pub id: GroupId,
    pub settings: rows::Group,
    /// From the settings.
    pub filter: Option<Filter>,
    pub counts: rows::Counts,
    /// Not stored: it follows from the checkpoints.
    pub in_flight: u64,
    pub leased: LeasedKeys,
    progress: BTreeMap<LogId, Progress>,
    pub retries: RowQueue<rows::Retry>,
    pub expiries: RowQueue<rows::Expiry>,
    pub forwarding: super::forward::Forwarding,
}

/// Messages without a key go to the queues in turn, in equal stretches: that keeps runs long.
pub struct Spread {
    stretch: usize,
    placed: usize,
}

impl Catalog {
    pub fn insert_topic(&mut self, id: TopicId, settings: rows::Topic) {
        self.names.insert(settings.name.clone(), id);
        let (extents, groups, ids) = Default::default();
        let (last_queue, pending) = (settings.queues - 1, PendingMessages::new(id));
        self.topics
            .insert(id, Topic { id, settings, extents, last_queue, last_ready_ms: 0, ids, pending, groups });
    }

    /// `None` if its topic does not exist, or its filter is not valid.
    pub fn insert_group(&mut self, id: GroupId, settings: rows::Group) -> Option<()> {
        let topic = self.topics.get_mut(&id.topic)?;
        topic.groups.insert(settings.name.clone(), id);
        self.groups.insert(
            id,
            Group {
                id,
                filter: Filter::of(&settings).ok()?,
                settings,
                counts: rows::Counts::default(),
                in_flight: 0,
                leased: LeasedKeys::default(),
                progress: BTreeMap::new(),
                retries: RowQueue::default(),
                expiries: RowQueue::default(),
                forwarding: Default::default(),
            },
        );
        Some(())
    }

    pub fn remove_topic(&mut self, id: TopicId) -> Option<Topic> {
        let topic = self.topics.remove(&id)?;
        self.names.remove(&topic.settings.name);
        for group in topic.groups.values() {
            self.groups.remove(group);
        }
        Some(topic)
    }

    pub fn remove_group(&mut self, id: GroupId) {
        if let (Some(topic), Some(group)) = (self.topics.get_mut(&id.topic), self.groups.remove(&id)) {
            topic.groups.remove(&group.settings.name);
        }
    }

    pub fn topic_count(&self) -> usize {
        self.topics.len()
    }

    /// In order of name, starting after the name `after`.
    pub fn topics_after(&self, after: &str) -> impl Iterator<Item = &Topic> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.names.range::<str, _>((Excluded(after), Unbounded)).map(|(_, id)| &self.topics[id])
    }

    pub fn find_topic(&self, name: &str) -> Option<&Topic> {
        self.names.get(name).map(|id| &self.topics[id])
    }

    /// As [`find_topic`](Self::find_topic), but says what is wrong.
    pub fn topic_named(&self, name: &str) -> Result<&Topic, Refusal> {
        limits::name("topic", name)?;
        self.find_topic(name)
            .ok_or_else(|| Refusal::new(Code::NotFound, format!("there is no topic {name:?}")))
    }

    /// The group of a call that names none is `default`.
    pub fn group_named(&self, topic: &str, name: Option<&str>) -> Result<GroupId, Refusal> {
        self.topic_named(topic)?.group_named(name.unwrap_or(popq_protocol::DEFAULT_GROUP))
    }

    pub fn groups_mut(&mut self) -> impl Iterator<Item = &mut Group> {
        self.groups.values_mut()
    }

    /// `None` if the checkpoint is void: its group has been deleted or moved since.
    pub fn owner(&mut self, checkpoint: &Checkpoint) -> Option<(&Topic, &mut Group)> {
        self.get_mut(checkpoint.group).filter(|(_, group)| checkpoint.id.0 >= group.counts.seek_fence)
    }

    pub fn topic_and_group_mut(&mut self, id: GroupId) -> Option<(&mut Topic, &mut Group)> {
        self.topics.get_mut(&id.topic).zip(self.groups.get_mut(&id))
    }

    pub fn topic(&self, id: TopicId) -> Option<&Topic> {
        self.topics.get(&id)
    }

    pub fn topic_mut(&mut self, id: TopicId) -> Option<&mut Topic> {
        self.topics.get_mut(&id)
    }

    pub fn get(&self, id: GroupId) -> Option<(&Topic, &Group)> {
        self.topics.get(&id.topic).zip(self.groups.get(&id))
    }

    pub fn get_mut(&mut self, id: GroupId) -> Option<(&Topic, &mut Group)> {
        self.topics.get(&id.topic).zip(self.groups.get_mut(&id))
    }
}

impl Topic {
    /// The logs of the one queue named, or of all, with their tails.
    pub fn logs(&self, only: Option<QueueId>) -> impl Iterator<Item = (LogId, u64)> {
        let (first, last) = only.map_or((QueueId(0), QueueId(u16::MAX)), |queue| (queue, queue));
        let logs = LogId { queue: first, priority: 0 }..=LogId { queue: last, priority: u8::MAX };
        self.extents.range(logs).map(|(&log, extent)| (log, extent.tail.offset))
    }

    pub fn head(&self, log: LogId) -> u64 {
        self.extents.get(&log).map_or(0, |extent| extent.head.offset)
    }

    pub fn tail(&self, log: LogId) -> u64 {
        self.extents.get(&log).map_or(0, |extent| extent.tail.offset)
    }

    pub fn has_had_a_group(&self) -> bool {
        !self.groups.is_empty() || self.settings.has_lost_a_group
    }

    pub fn has_trimmed(&self, span: rows::Span) -> bool {
        span.offset < self.head(span.log())
    }

    /// How many its logs hold.
    pub fn messages(&self) -> u64 {
        self.extents.values().map(|extent| extent.tail.offset - extent.head.offset).sum()
    }

    /// How many have ever entered its logs.
    pub fn sent(&self) -> u64 {
        self.logs(None).map(|(_, tail)| tail).sum()
    }

    /// As `max_bytes` counts them.
    pub fn bytes(&self) -> u64 {
        let in_logs: u64 =
            self.extents.values().map(|extent| extent.tail.bytes.saturating_sub(extent.head.bytes)).sum();
        in_logs + self.pending.counts().bytes
    }

    /// How far it would be past `max_bytes` with `more`.
    pub fn excess_bytes(&self, more: u64) -> u64 {
        if self.settings.max_bytes == 0 {
            0
        } else {
            (self.bytes() + more).saturating_sub(self.settings.max_bytes)
        }
    }

    /// For about this many messages.
    pub fn spread(&self, messages: usize) -> Spread {
        Spread { stretch: messages.div_ceil(self.settings.queues as usize), placed: 0 }
    }

    pub fn log_for(&mut self, message: &wire::Message, spread: &mut Spread) -> LogId {
        let queue = match &message.key {
            // Part of the stored format: a key must keep its queue in every release.
            Some(key) => crc_fast::crc32_iscsi(key.as_bytes()) % self.settings.queues,
            None => {
                if spread.placed.is_multiple_of(spread.stretch) {
                    self.last_queue = (self.last_queue + 1) % self.settings.queues;
                }
                spread.placed += 1;
                self.last_queue
            }
        };
        LogId { queue: QueueId(queue as u16), priority: message.priority as u8 }
    }

    pub fn group_named(&self, name: &str) -> Result<GroupId, Refusal> {
        limits::name("group", name)?;
        self.groups
            .get(name)
            .copied()
            .ok_or_else(|| no_such_group(&self.settings.name, name, self.groups.keys()))
    }
}

/// Lists the groups there are, since the name is most likely mistyped.
pub fn no_such_group<'a>(
    topic: &str,
    name: &str,
    groups: impl ExactSizeIterator<Item = &'a String>,
) -> Refusal {
    const LISTED: usize = 20;
    let count = groups.len();
    let names = groups.take(LISTED).map(String::as_str).collect::<Vec<_>>().join(", ");
    let there = match count {
        0 => "it has no groups".to_owned(),
        1..=LISTED => format!("its groups are: {names}"),
        _ => format!("its groups are: {names} and {} more", count - LISTED),
    };
    Refusal::new(Code::NotFound, format!("topic {topic:?} has no group {name:?}; {there}"))
}

impl Group {
    /// The messages that a pop could examine in one queue, or in all. Some it may then pass over.
    pub fn ready(&self, topic: &Topic, only: Option<QueueId>) -> u64 {
        topic
            .logs(only)
            .map(|(log, tail)| self.progress.get(&log).map_or(tail, |progress| progress.ready(tail)))
            .sum()
    }

    pub fn all_progress(&mut self) -> impl Iterator<Item = &mut Progress> {
        self.progress.values_mut()
    }

    pub fn progress(&mut self, log: LogId) -> &mut Progress {
        self.progress.entry(log).or_insert_with(|| Progress::new(self.id, log))
    }

    /// How many more leases it may hold.
    pub fn room(&self) -> u64 {
        if self.settings.paused { 0 } else { self.settings.max_in_flight.saturating_sub(self.in_flight) }
    }

    /// Makes messages that it has popped ready again, in their old place.
    pub fn give_back(&mut self, rows: &mut Rows, mut spans: Vec<rows::Span>) {
        spans.sort_unstable_by_key(|span| (span.log(), span.offset));
        for span in rows::Span::joined(spans) {
            self.progress(span.log()).give_back(rows, span);
        }
    }

    /// Forgets its leases, retries and keys, whose rows the caller deletes.
    pub fn start_afresh(&mut self, next_checkpoint: u64) {
        (self.in_flight, self.leased, self.retries, self.expiries) = Default::default();
        let counts = &mut self.counts;
        (counts.retrying, counts.blocked, counts.key_rows, counts.loosen_from) = Default::default();
        (counts.seek_fence, counts.filter_changed) = (next_checkpoint, false);
    }

    pub fn has_passed_any(&self) -> bool {
        self.counts.skipped + self.counts.expired > 0
    }

    /// The message is finished for good, so the group needs no copy of its own.
    pub fn drop_copy(&self, rows: &mut Rows, topic: &Topic, span: rows::Span) {
        if topic.has_trimmed(span) {
            let id = RunId::kept(self.id, span.log(), span.offset);
            if let Ok(Some(copy)) = Run::get(rows, id)
                && let Ok(origin) = copy.origin(span.offset)
            {
                rows.delete(Family::Dead, crate::store::keys::copied(self.id, origin.id));
                rows.note_freed(copy.bodies_bytes() as u64);
            }
            Run::delete(rows, id);
        }
    }

    pub fn save_counts(&self, rows: &mut Rows) {
        rows.put(Family::Meta, Meta::Counts(self.id).key(), &self.counts);
    }
}
