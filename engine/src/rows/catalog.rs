//! Reading the whole `meta` family, as a start and a salvage do. This parses the keys that `meta.rs` builds.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use popq_protocol::{limits::MAX_QUEUES, wire::TokenInfo};
use prost::Message;

use super::{
    error::StoreError,
    family::Family,
    ids::{GroupId, PartitionId, TopicId},
    key::{parse_partition, whole_family},
    meta::{
        self, CursorRow, DeferredCounts, GroupCounts, KeysIndexed, PartitionEnd, PartitionStart, State,
        UnfiredBarriers,
    },
    overlay::Rows,
    settings::{GroupSettings, TopicSettings},
    shards::{Placement, Route},
};

/// The whole family, decoded.
#[derive(Default)]
pub struct Catalog {
    /// An empty store has none.
    pub state: Option<State>,
    pub tokens: Vec<TokenInfo>,
    pub topics: BTreeMap<TopicId, StoredTopic>,
    pub placements: Vec<Placement>,
    pub routes: Vec<Route>,
}

#[derive(Default)]
pub struct StoredTopic {
    pub settings: TopicSettings,
    /// A topic has none until it has had a deferred message.
    pub deferred: Option<DeferredCounts>,
    pub keys_indexed: Option<KeysIndexed>,
    pub schedule_count: u64,
    pub barriers: Option<UnfiredBarriers>,
    pub partitions: Partitions,
    pub groups: BTreeMap<GroupId, Box<StoredGroup>>,
}

/// A map takes room for eleven values at a time, and most topics have one partition. So they are boxed, as groups and cursors are.
pub type Partitions = BTreeMap<PartitionId, Box<Partition>>;

#[derive(Default)]
pub struct Partition {
    pub start: PartitionStart,
    pub end: PartitionEnd,
}

#[derive(Default)]
pub struct StoredGroup {
    pub settings: GroupSettings,
    pub counts: GroupCounts,
    pub cursors: Vec<(PartitionId, CursorRow)>,
}

impl Catalog {
    pub fn read(rows: &Rows) -> Result<Self, StoreError> {
        let mut catalog = Self::default();
        rows.for_each_raw(Family::Meta, whole_family(), |key, value| {
            catalog.add(key, value).map_err(|fault| StoreError::in_row(Family::Meta, key, fault))
        })?;
        match catalog.topics.iter().find(|(_, topic)| !topic.is_possible()) {
            Some((&id, _)) => Err(meta::topic(id).damaged("the topic's counts are impossible")),
            None => Ok(catalog),
        }
    }

    /// In key order, a topic comes before its groups, and both come before their other rows.
    fn add(&mut self, key: &[u8], value: Bytes) -> Result<(), Box<dyn std::error::Error>> {
        const UNKNOWN: &str = "its key is of no known kind";
        const ORPHAN: &str = "what it belongs to is missing";
        let mut rest = match key {
            [1, rest @ ..] => rest,
            _ => {
                match key {
                    [0] => self.state = Some(State::decode(value)?),
                    [2, serial @ ..] if serial.len() == 8 => self.tokens.push(TokenInfo::decode(value)?),
                    [3, ..] => {}
                    [4, ..] => self.placements.push(Message::decode(value)?),
                    [5, ..] => self.routes.push(Message::decode(value)?),
                    _ => Err(UNKNOWN)?,
                }
                return Ok(());
            }
        };
        let id = TopicId(rest.try_get_u64().map_err(|_| UNKNOWN)?);
        if rest.is_empty() {
            let settings = TopicSettings::decode(value)?;
            if !(1..=MAX_QUEUES).contains(&settings.queues) {
                Err("its number of queues is impossible")?;
            }
            self.topics.insert(id, StoredTopic { settings, ..Default::default() });
            return Ok(());
        }
        let topic = self.topics.get_mut(&id).ok_or(ORPHAN)?;
        match *rest {
            [0] => topic.deferred = Some(Message::decode(value)?),
            [1, a, b, c] => {
                topic.partitions.entry(parse_partition([a, b, c])).or_default().end = Message::decode(value)?
            }
            [1, a, b, c, 0] => {
                topic.partitions.entry(parse_partition([a, b, c])).or_default().start =
                    Message::decode(value)?
            }
            [3] => topic.keys_indexed = Some(Message::decode(value)?),
            [4] => topic.schedule_count = Message::decode(value)?,
            [5] => topic.barriers = Some(Message::decode(value)?),
            [6, ..] => {}
            [2, ..] => {
                rest.advance(1);
                let id = GroupId { topic: id, number: rest.try_get_u64().map_err(|_| UNKNOWN)? };
                match (rest, topic.groups.get_mut(&id)) {
                    ([], _) => {
                        let settings = Message::decode(value)?;
                        topic.groups.insert(id, Box::new(StoredGroup { settings, ..Default::default() }));
                    }
                    (_, None) => Err(ORPHAN)?,
                    ([1], Some(group)) => group.counts = Message::decode(value)?,
                    (&[2, a, b, c], Some(group)) => {
                        group.cursors.push((parse_partition([a, b, c]), Message::decode(value)?))
                    }
                    _ => Err(UNKNOWN)?,
                }
            }
            _ => Err(UNKNOWN)?,
        }
        Ok(())
    }
}

impl StoredTopic {
    /// Whether the topic's numbers can be added and subtracted as the engine does.
    fn is_possible(&self) -> bool {
        const MOST: u64 = 1 << 60;
        let DeferredCounts { scheduled, held, bytes } = self.deferred.unwrap_or_default();
        let ends = self.partitions.values().flat_map(|of| [of.end.offset, of.end.bytes]);
        let rising = self.groups.values().flat_map(|group| group.counts.rising());
        ends.chain([scheduled, held, bytes]).chain(rising).fold(0, u64::saturating_add) < MOST
            && self
                .partitions
                .values()
                .all(|of| of.start.offset <= of.end.offset && of.start.bytes <= of.end.bytes)
    }
}

#[test]
fn a_count_that_would_overflow_is_impossible() {
    let with = |counts| {
        let group = Box::new(StoredGroup { counts, ..Default::default() });
        let group = (GroupId { topic: TopicId(1), number: 2 }, group);
        StoredTopic { groups: [group].into(), ..Default::default() }.is_possible()
    };
    assert!(with(GroupCounts { last_turn: 1 << 50, acked: 1 << 50, ..Default::default() }));
    assert!(!with(GroupCounts { last_turn: u64::MAX, ..Default::default() }));
    assert!(!with(GroupCounts { damaged: u64::MAX, ..Default::default() }));
}

#[test]
fn meta_keys_round_trip_and_sort_parents_first() {
    use meta::{
        cursor, deferred_counts, group, group_counts, of_topic, partition_end, partition_start, state, topic,
    };

    let (id, partition) = (TopicId(255), PartitionId { queue: super::ids::QueueId(255), priority: 9 });
    let group_id = GroupId { topic: id, number: 511 };
    // The first field of every row but a name is a number, and the number here is the row's place.
    let settings = TopicSettings::defaults("t").encode_to_vec();
    let ordered = [
        (state().bytes, vec![0x10, 1]),
        (topic(id).bytes, settings.clone()),
        (deferred_counts(id).bytes, vec![8, 2]),
        (partition_end(id, partition).bytes, vec![8, 4]),
        (partition_start(id, partition).bytes, vec![8, 3]),
        (group(group_id).bytes, vec![0x10, 5]),
        (group_counts(group_id).bytes, vec![8, 6]),
        (cursor(group_id, partition).bytes, vec![8, 7]),
        (topic(TopicId(256)).bytes, settings),
    ];
    assert!(ordered.is_sorted());
    let of_topic = of_topic(id).all::<()>().bytes;
    assert_eq!(
        ordered.each_ref().map(|(key, _)| of_topic.contains(key)),
        [false, true, true, true, true, true, true, true, false]
    );

    let mut catalog = Catalog::default();
    ordered.into_iter().for_each(|(key, value)| catalog.add(&key, value.into()).unwrap());
    let (topic, commit) = (&catalog.topics[&id], catalog.state.as_ref().unwrap().commit);
    let (Partition { start, end }, group) = (&*topic.partitions[&partition], &topic.groups[&group_id]);
    assert_eq!([commit, topic.deferred.unwrap().scheduled, start.offset, end.offset], [1, 2, 3, 4]);
    assert_eq!([group.settings.invisible_ms, group.counts.acked, group.cursors[0].1.offset], [5, 6, 7]);
    assert_eq!((group.cursors[0].0, catalog.topics.len()), (partition, 2));
}
