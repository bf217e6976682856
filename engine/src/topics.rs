//! All topics. Whatever is handed out here for changing is noted in the transaction, which follows up on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use popq_protocol::{
    limits,
    wire::{Code, Refusal},
};

use crate::{
    group::Group,
    queues::Queues,
    rows::{GroupId, TopicId, settings::TopicSettings},
    topic::{NoSuchGroup, Topic},
    transaction::{Owner, Transaction, elsewhere},
};

pub struct Topics {
    by_id: BTreeMap<TopicId, Box<Topic>>,
    ids: BTreeMap<String, TopicId>,
    /// Whether using a missing topic makes it.
    auto_create: bool,
}

/// A group as a client names it.
#[derive(Clone, Debug)]
pub struct GroupName {
    pub topic: String,
    pub group: String,
}

impl From<NoSuchGroup> for Refusal {
    fn from(NoSuchGroup(message): NoSuchGroup) -> Self {
        Self::new(Code::NotFound, message)
    }
}

fn no_such_topic(name: &str) -> Refusal {
    Refusal::new(Code::NotFound, format!("there is no topic {name:?}"))
}

/// Reading.
impl Topics {
    pub fn new(auto_create: bool) -> Self {
        Self { by_id: BTreeMap::new(), ids: BTreeMap::new(), auto_create }
    }

    pub fn are_made_on_use(&self) -> bool {
        self.auto_create
    }

    pub fn get(&self, id: TopicId) -> Option<&Topic> {
        self.by_id.get(&id).map(Box::as_ref)
    }

    pub fn find(&self, name: &str) -> Option<&Topic> {
        self.get(*self.ids.get(name)?)
    }

    /// Whether messages for this topic must go through the outbox.
    pub fn is_elsewhere(&self, tx: &Transaction, name: &str) -> bool {
        !self.ids.contains_key(name) && !tx.directory.may_make(name)
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn named(&self, name: &str) -> Result<&Topic, Refusal> {
        self.find(name).ok_or_else(|| no_such_topic(name))
    }

    /// The topics in order of name, from `start` on.
    pub fn from(&self, start: Bound<&str>) -> impl Iterator<Item = &Topic> + use<'_> {
        self.ids.range::<str, _>((start, Bound::Unbounded)).filter_map(|(_, &id)| self.get(id))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Topic> {
        self.by_id.values().map(Box::as_ref)
    }

    pub fn group(&self, id: GroupId) -> Option<(&Topic, &Group)> {
        self.get(id.topic).and_then(|topic| Some((topic, topic.groups().get(id)?)))
    }

    pub fn group_named(&self, name: &GroupName) -> Result<(&Topic, &Group), Refusal> {
        let topic = self.named(&name.topic)?;
        Ok((topic, topic.group(&name.group)?))
    }
}

/// Changing.
impl Topics {
    pub fn edit(&mut self, tx: &mut Transaction, id: TopicId) -> Option<&mut Topic> {
        self.by_id.get_mut(&id).map(Box::as_mut).inspect(|_| tx.changes.note(id))
    }

    pub fn edit_named(&mut self, tx: &mut Transaction, name: &str) -> Result<&mut Topic, Refusal> {
        self.ids.get(name).copied().and_then(|id| self.edit(tx, id)).ok_or_else(|| no_such_topic(name))
    }

    pub fn edit_group(&mut self, tx: &mut Transaction, id: GroupId) -> Option<(&mut Queues, &mut Group)> {
        self.by_id.get_mut(&id.topic)?.edit_group(tx, id)
    }

    pub fn edit_group_named(
        &mut self,
        tx: &mut Transaction,
        name: &GroupName,
    ) -> Result<(&mut Queues, &mut Group), Refusal> {
        Ok(self.edit_named(tx, &name.topic)?.edit_group_named(tx, &name.group)?)
    }

    /// Adds a topic that was loaded.
    pub fn insert(&mut self, tx: &mut Transaction, topic: Topic) {
        tx.changes.note(topic.id());
        self.ids.insert(topic.name().to_owned(), topic.id());
        self.by_id.insert(topic.id(), Box::new(topic));
    }

    pub fn create(&mut self, tx: &mut Transaction, settings: TopicSettings) -> Result<(), Refusal> {
        self.check_room_for(tx, [&*settings.name].into())?;
        let topic = Topic::create(tx, settings);
        self.insert(tx, topic);
        Ok(())
    }

    /// Makes topics on first use: all of those that are missing, or none.
    pub fn create_missing<'a>(
        &mut self,
        tx: &mut Transaction,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Result<(), Refusal> {
        let missing = BTreeSet::from_iter(names.into_iter().filter(|&name| !self.ids.contains_key(name)));
        if let Some(name) = missing.first().filter(|_| !self.auto_create) {
            return Err(Refusal::new(
                Code::NotFound,
                format!("{}, and auto_create is off", no_such_topic(name)),
            ));
        }
        self.check_room_for(tx, missing.clone())?;
        missing.into_iter().try_for_each(|name| self.create(tx, TopicSettings::defaults(name)))
    }

    fn check_room_for(&self, tx: &Transaction, more: BTreeSet<&str>) -> Result<(), Refusal> {
        if let Some(name) = more.iter().find(|name| !tx.directory.may_make(name)) {
            return Err(elsewhere(name));
        }
        limits::at_most("the number of topics", self.by_id.len() + more.len(), limits::MAX_TOPICS)
    }

    pub fn delete(&mut self, tx: &mut Transaction, name: &str) -> Result<(), Refusal> {
        self.named(name)?.delete_rows(tx)?;
        self.ids
            .remove(name)
            .and_then(|id| self.by_id.remove(&id))
            .into_iter()
            .for_each(|topic| topic.close(tx));
        Ok(())
    }
}

/// Following up on what was handed out.
impl Topics {
    /// Has barriers count the messages that have ended, or were redriven. One that cannot be read misses them.
    pub fn count_endings(&mut self, tx: &mut Transaction) {
        let mut changes = tx.endings.take_changes();
        changes.sort_by_key(|change| change.barrier);
        for of_one in changes.chunk_by(|a, b| a.barrier == b.barrier) {
            if let Some(topic) = self.by_id.get_mut(&of_one[0].topic)
                && let Err(error) = topic.barriers_mut().count(tx, of_one[0].barrier, of_one)
            {
                let consequence = format!("a barrier of topic {:?} cannot count its messages", topic.name());
                error.log(consequence);
            }
        }
    }

    /// Wakes the waiters of all that the round has changed.
    pub fn end_round(&mut self, tx: &mut Transaction) {
        for owner in tx.changes.end_round() {
            match (owner, self.topic_of(owner)) {
                (Owner::Group(group), Some(topic)) => topic.end_round_of(tx, group),
                (_, Some(topic)) => topic.end_round(tx),
                (_, None) => {}
            }
        }
    }

    /// Writes the counts, cursors and checkpoints of all that the commit has changed.
    pub fn save(&mut self, tx: &mut Transaction) {
        self.end_round(tx);
        for owner in tx.changes.take_unsaved() {
            match (owner, self.topic_of(owner)) {
                (Owner::Group(group), Some(topic)) => topic.save_group(&mut tx.rows, group),
                (_, Some(topic)) => topic.save(&mut tx.rows),
                (_, None) => {}
            }
        }
    }

    fn topic_of(&mut self, owner: Owner) -> Option<&mut Topic> {
        match owner {
            Owner::Broker => None,
            Owner::Topic(topic) | Owner::Group(GroupId { topic, .. }) => {
                self.by_id.get_mut(&topic).map(Box::as_mut)
            }
        }
    }
}
