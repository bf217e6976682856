//! The groups of one topic.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use crate::{
    group::Group,
    queues::Queues,
    rows::{GroupId, OffsetRange, PartitionId, Rows, StoreError},
    transaction::Transaction,
};

#[derive(Default)]
pub struct Groups {
    by_number: BTreeMap<u64, Box<Group>>,
    numbers: BTreeMap<Box<str>, u64>,
    /// The groups that have waiting pops, which a send may have to wake.
    awaited: BTreeSet<GroupId>,
}

/// The text of the error for a group that is missing.
pub struct NoSuchGroup(pub String);

impl NoSuchGroup {
    /// The text lists the groups that there are, since the name is most likely mistyped.
    pub fn new<'a>(topic: &str, name: &str, groups: impl ExactSizeIterator<Item = &'a str>) -> Self {
        const LISTED: usize = 20;
        let count = groups.len();
        let names = Vec::from_iter(groups.take(LISTED)).join(", ");
        let there = match count {
            0 => "it has no groups".to_owned(),
            1..=LISTED => format!("its groups are: {names}"),
            _ => format!("its groups are: {names} and {} more", count - LISTED),
        };
        Self(format!("topic {topic:?} has no group {name:?}; {there}"))
    }
}

impl Groups {
    pub fn count(&self) -> usize {
        self.by_number.len()
    }

    pub fn get(&self, id: GroupId) -> Option<&Group> {
        self.numbered(id.number)
    }

    fn numbered(&self, number: u64) -> Option<&Group> {
        self.by_number.get(&number).map(Box::as_ref)
    }

    pub fn find(&self, name: &str) -> Option<&Group> {
        self.numbered(*self.numbers.get(name)?)
    }

    pub(super) fn named(&self, topic: &str, name: &str) -> Result<&Group, NoSuchGroup> {
        self.find(name).ok_or_else(|| NoSuchGroup::new(topic, name, self.numbers.keys().map(Box::as_ref)))
    }

    /// The groups in order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Group> {
        self.after("")
    }

    /// The groups whose names come after `name`, in order.
    pub fn after(&self, name: &str) -> impl Iterator<Item = &Group> + use<'_> {
        let numbers = self.numbers.range::<str, _>((Bound::Excluded(name), Bound::Unbounded));
        numbers.filter_map(|(_, &number)| self.numbered(number))
    }

    pub(super) fn insert(&mut self, tx: &mut Transaction, group: Group) -> &mut Group {
        tx.changes.note(group.id());
        self.numbers.insert(group.settings().name.as_str().into(), group.id().number);
        self.by_number.entry(group.id().number).or_insert(Box::new(group))
    }

    pub(super) fn remove(&mut self, id: GroupId) -> Option<Group> {
        self.awaited.remove(&id);
        self.by_number
            .remove(&id.number)
            .map(|group| *group)
            .inspect(|group| _ = self.numbers.remove(&*group.settings().name))
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Group> {
        self.by_number.into_values().map(|group| *group)
    }

    pub(super) fn edit(&mut self, tx: &mut Transaction, id: GroupId) -> Option<&mut Group> {
        self.by_number.get_mut(&id.number).map(Box::as_mut).inspect(|_| tx.changes.note(id))
    }

    pub(super) fn edit_named(
        &mut self,
        tx: &mut Transaction,
        topic: &str,
        name: &str,
    ) -> Result<&mut Group, NoSuchGroup> {
        let group = self.numbers.get(name).and_then(|number| self.by_number.get_mut(number)).map(Box::as_mut);
        group
            .inspect(|group| tx.changes.note(group.id()))
            .ok_or_else(|| NoSuchGroup::new(topic, name, self.numbers.keys().map(Box::as_ref)))
    }

    pub(super) fn wake(&mut self, queues: &Queues, tx: &mut Transaction, id: GroupId) {
        let end_round = |group: &mut Group| {
            group.note_activity(queues, tx);
            group.wake_waiters(queues, tx)
        };
        match self.by_number.get_mut(&id.number).map(Box::as_mut).is_some_and(end_round) {
            true => self.awaited.insert(id),
            false => self.awaited.remove(&id),
        };
    }

    pub(super) fn wake_awaited(&mut self, queues: &Queues, tx: &mut Transaction) {
        self.awaited.retain(|id| {
            self.by_number.get_mut(&id.number).is_some_and(|group| group.wake_waiters(queues, tx))
        });
    }

    pub(super) fn save(&mut self, rows: &mut Rows, id: GroupId) {
        self.by_number.get_mut(&id.number).into_iter().for_each(|group| group.save(rows));
    }

    /// Gives for each partition the first message that some group has not finished, and that group.
    /// It costs as much as the groups have cursors, however many leases they hold.
    pub(super) fn first_needed(
        &self,
        queues: &Queues,
        rows: &Rows,
    ) -> Result<BTreeMap<PartitionId, (u64, GroupId)>, StoreError> {
        let mut needed = BTreeMap::new();
        let mut need = |partition, by: (u64, GroupId)| {
            needed.entry(partition).and_modify(|first| *first = by.min(*first)).or_insert(by);
        };
        for group in self.by_number.values() {
            for partition in group.begun_partitions() {
                need(partition, (group.first_unfinished(rows, partition)?, group.id()));
            }
        }
        let lacks_cursors = |group: &&Group| group.begun_partitions().len() < queues.partition_count();
        let lacking = Vec::from_iter(self.by_number.values().map(Box::as_ref).filter(lacks_cursors));
        for (partition, _) in queues.partitions(None) {
            if let Some(group) = lacking.iter().find(|group| !group.has_begun(partition)) {
                need(partition, (0, group.id()));
            }
        }
        Ok(needed)
    }

    /// Gives the group that needs the topic's oldest message, if any needs one that can be read.
    pub fn oldest_holder(&self, queues: &Queues, tx: &mut Transaction) -> Option<GroupId> {
        let needed = self.first_needed(queues, &tx.rows).ok()?;
        let unfinished =
            needed.into_iter().filter(|&(partition, (offset, _))| offset < queues.offsets(partition).end);
        let sequences = unfinished.filter_map(|(partition, (offset, group))| {
            let place = OffsetRange::new(partition, offset, 1);
            let (offset, chunk) = match queues.has_trimmed(place) {
                true => (offset, queues.chunk_for(tx, group, place).ok()?),
                // The group's cursor may rest on a gap.
                false => {
                    queues.first_readable(tx, partition, offset..queues.offsets(partition).end).ok()??
                }
            };
            Some((chunk.entry(offset).sequence, group))
        });
        sequences.min().map(|(_, group)| group)
    }
}
