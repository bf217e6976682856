//! Making, changing, listing and deleting topics and groups.

use popq_protocol::{
    DEFAULT_GROUP, limits, quoted,
    wire::{self, Code, PutMode, Refusal, reply::Answer},
};

use super::{
    Engine, Now,
    catalog::{Topic, no_such_group},
    filter::Filter,
    ids,
    rights::Caller,
    settings::{changed_group, changed_topic, default_group, default_topic, group_info, topic_info},
    troubles::Owner,
};
use crate::store::{
    Family,
    keys::{self, GroupId, Meta, TopicId},
    rows,
};

impl Engine {
    /// Makes topics on first use: all of those that are missing, or none.
    pub(super) fn make_missing_topics<'a>(
        &mut self,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<(), Refusal> {
        let mut missing = std::collections::BTreeSet::new();
        for name in names {
            match self.catalog.topic_named(name) {
                Ok(_) => {}
                Err(refusal) if refusal.code() != Code::NotFound => return Err(refusal),
                Err(_) if self.rules.auto_create => _ = missing.insert(name),
                Err(refusal) => {
                    return Err(Refusal::new(Code::NotFound, format!("{refusal}, and auto_create is off")));
                }
            }
        }
        limits::at_most(
            "the number of topics",
            self.catalog.topic_count() + missing.len(),
            limits::MAX_TOPICS,
        )?;
        missing.into_iter().try_for_each(|name| self.create_topic(default_topic(name)))
    }

    /// Only `default` is made by a pop, and only for a topic that has never had a group: neither a
    /// mistyped name nor a consumer of a deleted group must replay a topic.
    pub(super) fn group_for_pop(&mut self, pop: &wire::Pop, now: Now) -> Result<GroupId, Refusal> {
        let (topic, name) = (&*pop.topic, pop.group.as_deref().unwrap_or(DEFAULT_GROUP));
        if let Some(serial) = pop.group_serial {
            let found = self.catalog.find_topic(topic).ok_or_else(|| was_deleted(topic, None))?;
            let group = found.groups.get(name).copied().filter(|group| group.number == serial);
            return group.ok_or_else(|| was_deleted(topic, Some(name)));
        }
        match self.catalog.find_topic(topic) {
            _ if pop.must_exist => self.catalog.group_named(topic, Some(name)),
            Some(found) if name != DEFAULT_GROUP || found.has_had_a_group() => found.group_named(name),
            None if name != DEFAULT_GROUP => {
                limits::name("topic", topic).and(limits::name("group", name))?;
                Err(no_such_group(topic, name, [].iter()))
            }
            _ => self.create_group(topic, default_group(name), None, now),
        }
    }

    pub(super) fn put_topic(&mut self, put: &wire::PutTopic, now: Now) -> Result<Answer, Refusal> {
        let wanted = put.settings.clone().unwrap_or_default();
        let is_new = matches!(put.mode(), PutMode::Create | PutMode::Declare)
            && self.catalog.find_topic(&put.topic).is_none();
        if put.mode() == PutMode::Adopt && self.catalog.topic_named(&put.topic)?.has_had_a_group() {
            return Err(Refusal::new(Code::Conflict, format!("topic {:?} has had a group", put.topic)));
        }
        let default_group = self.checked_default_group(put)?;
        if is_new {
            self.create_topic(rows::Topic {
                indexes: Vec::new(),
                ..changed_topic(default_topic(&put.topic), &wanted)?
            })?;
        }
        let id = self.catalog.topic_named(&put.topic)?.id;
        let topic = self.catalog.topic_mut(id).expect("it was just found");
        let (name, mut settings) = (&put.topic, changed_topic(topic.settings.clone(), &wanted)?);
        if settings.queues != topic.settings.queues {
            let (has, wanted) = (topic.settings.queues, settings.queues);
            let message = format!(
                "topic {name:?} has {has} queue(s), not {wanted}; the number is fixed when a topic is made"
            );
            return Err(Refusal::new(Code::Conflict, message));
        }
        if settings != topic.settings {
            if put.mode() == PutMode::Create && !is_new {
                return Err(exists_otherwise(name));
            }
            for index in settings.indexes.iter_mut().filter(|index| index.number == 0) {
                index.number = topic.ids.take(1, id, &mut self.state, &mut self.rows);
            }
            for gone in topic.settings.indexes.iter().filter(|index| !settings.indexes.contains(index)) {
                self.rows.delete_prefix(Family::Index, keys::index(id, gone.number));
            }
            self.rows.put(Family::Meta, Meta::Topic(id).key(), &settings);
            if settings.line_delay_ms != topic.settings.line_delay_ms {
                self.timers.no_later_than(id, 0);
            }
            let has_other_limit = settings.max_bytes != topic.settings.max_bytes;
            topic.settings = settings;
            self.trims.no_later_than(id, now.tick);
            if has_other_limit {
                self.forward_anew_to(name, now.tick);
            }
        }
        let info = topic_info(self.catalog.topic_named(name)?, true);
        default_group.map(|group| self.put_group(&group, now)).transpose()?;
        Ok(Answer::Topics(wire::Topics { topics: vec![info] }))
    }

    /// The call for the topic's group `default`, which cannot fail once the topic is there.
    fn checked_default_group(&self, put: &wire::PutTopic) -> Result<Option<wire::PutGroup>, Refusal> {
        let Some(wanted) = &put.default_group else { return Ok(None) };
        let groups = self.catalog.find_topic(&put.topic).map(|topic| &topic.groups);
        let old = groups.and_then(|groups| self.catalog.get(*groups.get(DEFAULT_GROUP)?));
        if put.mode() == PutMode::Set {
            self.catalog.group_named(&put.topic, None)?;
        }
        let count = groups.map_or(0, |groups| groups.len()) + usize::from(old.is_none());
        limits::at_most("the number of groups in the topic", count, limits::MAX_GROUPS)?;
        let old = old.map(|(_, group)| &group.settings);
        let new = changed_group(&put.topic, old.cloned().unwrap_or(default_group(DEFAULT_GROUP)), wanted)?;
        if put.mode() == PutMode::Create && groups.is_some() && old != Some(&new) {
            return Err(exists_otherwise(&put.topic));
        }
        Ok(Some(wire::PutGroup {
            topic: put.topic.clone(),
            group: DEFAULT_GROUP.into(),
            mode: PutMode::Declare.into(),
            settings: Some(wanted.clone()),
            from: None,
        }))
    }

    fn create_topic(&mut self, settings: rows::Topic) -> Result<(), Refusal> {
        limits::name("topic", &settings.name)?;
        limits::at_most("the number of topics", self.catalog.topic_count() + 1, limits::MAX_TOPICS)?;
        let id = TopicId(self.next_number());
        self.rows.put(Family::Meta, Meta::Topic(id).key(), &settings);
        self.catalog.insert_topic(id, settings);
        Ok(())
    }

    pub(super) fn put_group(&mut self, put: &wire::PutGroup, now: Now) -> Result<Answer, Refusal> {
        let wanted = put.settings.clone().unwrap_or_default();
        if put.from.is_some() && put.mode() == PutMode::Set {
            return Err(Refusal::new(
                Code::Invalid,
                "`from` is for a new group; seek to move one that exists",
            ));
        }
        if put.mode() == PutMode::Adopt {
            return Err(Refusal::new(Code::Invalid, "only a topic can be adopted"));
        }
        let id = match self.catalog.group_named(&put.topic, Some(&put.group)) {
            Err(refusal) if refusal.code() == Code::NotFound && put.mode() != PutMode::Set => self
                .create_group(
                    &put.topic,
                    changed_group(&put.topic, default_group(&put.group), &wanted)?,
                    put.from,
                    now,
                )?,
            found => found?,
        };
        let (_, group) = self.catalog.get_mut(id).expect("it was just found or made");
        let settings = changed_group(&put.topic, group.settings.clone(), &wanted)?;
        let info = group_info(&put.topic, &settings);
        if settings != group.settings {
            if put.mode() == PutMode::Create {
                let message =
                    format!("group {:?} of topic {:?} exists with other settings", put.group, put.topic);
                return Err(Refusal::new(Code::Conflict, message));
            }
            self.rows.put(Family::Meta, Meta::Group(id).key(), &settings);
            group.filter = Filter::of(&settings)?;
            if (&settings.tags, &settings.filter) != (&group.settings.tags, &group.settings.filter) {
                group.all_progress().for_each(|progress| progress.filter_anew(&mut self.rows));
                group.counts.filter_changed = true;
            }
            self.looks.no_later_than(id.topic, now.tick);
            if settings.key_limit() > group.settings.key_limit() {
                group.loosen();
            }
            group.save_counts(&mut self.rows);
            group.forwarding = Default::default();
            group.settings = settings;
            self.forwards.no_later_than(id, now.tick);
            self.rouse(id, now.tick);
        }
        Ok(Answer::Groups(wire::Groups { groups: vec![info] }))
    }

    /// Without `from`, the group starts at the oldest message.
    fn create_group(
        &mut self,
        topic: &str,
        settings: rows::Group,
        from: Option<wire::Position>,
        now: Now,
    ) -> Result<GroupId, Refusal> {
        limits::name("group", &settings.name)?;
        let groups = self.catalog.find_topic(topic).map_or(0, |topic| topic.groups.len());
        limits::at_most("the number of groups in the topic", groups + 1, limits::MAX_GROUPS)?;
        self.make_missing_topics([topic].into_iter())?;
        let topic = self.catalog.topic_named(topic)?.id;
        let offsets = self.offsets_at(topic, from.unwrap_or(wire::Position { at_ms: Some(0) }))?;
        let id = GroupId { topic, number: self.next_number() };
        self.rows.put(Family::Meta, Meta::Group(id).key(), &settings);
        self.catalog.insert_group(id, settings);
        let (topic, group) = self.catalog.topic_and_group_mut(id).expect("it was just made");
        topic.drop_outlooks(&mut self.rows);
        self.looks.no_later_than(topic.id, now.tick);
        for (log, offset) in offsets.into_iter().filter(|&(_, offset)| offset > 0) {
            group.progress(log).jump(&mut self.rows, 0, offset);
        }
        Ok(id)
    }

    pub(super) fn next_number(&mut self) -> u64 {
        self.state.next_number += 1;
        self.state.next_number - 1
    }

    pub(super) fn list_topics(&self, list: &wire::ListTopics, caller: &Caller) -> Answer {
        let forwards_as_asked = |topic: &Topic| {
            let group = || self.catalog.get(*topic.groups.get(DEFAULT_GROUP)?);
            let forwards_to =
                |to: &String| group().is_some_and(|(_, group)| group.settings.dead_letter_topic == *to);
            list.dead_letter_topic.as_ref().is_none_or(forwards_to)
        };
        let topics: Box<dyn Iterator<Item = &Topic>> = match &list.topic {
            Some(name) => Box::new(self.catalog.find_topic(name).into_iter()),
            None => Box::new(self.catalog.topics_after(&list.after)),
        };
        let chosen = topics.filter(|topic| {
            let name = &topic.settings.name;
            name.starts_with(&list.prefix) && caller.sees(name) && forwards_as_asked(topic)
        });
        let chosen = chosen.take(if list.max == 0 { usize::MAX } else { list.max as usize });
        Answer::Topics(wire::Topics {
            topics: chosen.map(|topic| topic_info(topic, list.topic.is_some())).collect(),
        })
    }

    pub(super) fn list_groups(&self, topic: &str) -> Result<Answer, Refusal> {
        let groups = self.catalog.topic_named(topic)?.groups.values().filter_map(|&id| self.catalog.get(id));
        Ok(Answer::Groups(wire::Groups {
            groups: groups.map(|(_, group)| group_info(topic, &group.settings)).collect(),
        }))
    }

    /// Its checkpoints, like those of a deleted group, stay until their deadlines. They name a
    /// group that is gone, so they touch nothing.
    pub(super) fn delete_topic(&mut self, name: &str) -> Result<Answer, Refusal> {
        let id = self.catalog.topic_named(name)?.id;
        ids::delete_blocks(&mut self.rows, id)?;
        self.timers.set(id, None);
        self.trims.set(id, None);
        self.looks.set(id, None);
        self.troubles.forget(Owner::Topic(id));
        self.holding.remove(&id);
        self.rows.note_freed(self.catalog.topic_named(name)?.bytes());
        for group in self.catalog.remove_topic(id).into_iter().flat_map(|topic| topic.groups.into_values()) {
            self.waiters.wake_all(group);
            self.troubles.forget(Owner::Group(group));
            self.retries.set(group, None);
        }
        // Or an open run would be written after the delete.
        self.log.close_runs(&mut self.rows);
        self.rows.delete_prefix(Family::Meta, Meta::Topic(id).key());
        self.rows.delete_prefix(Family::Keys, keys::topic_keys(id));
        for family in [Family::Messages, Family::Retries, Family::Dead, Family::Index]
            .into_iter()
            .chain(Family::OF_TIMERS)
        {
            self.rows.delete_prefix(family, keys::topic(id));
        }
        Ok(Answer::Deleted(wire::Deleted {}))
    }

    pub(super) fn delete_group(&mut self, delete: &wire::DeleteGroup, now: Now) -> Result<Answer, Refusal> {
        let id = self.catalog.group_named(&delete.topic, Some(&delete.group))?;
        // A guess at the size of its dead letters' copies.
        self.rows.note_freed(self.catalog.get(id).map_or(0, |(_, group)| 4096 * group.counts.dead));
        self.catalog.remove_group(id);
        if let Some(topic) = self.catalog.topic_mut(id.topic) {
            topic.settings.has_lost_a_group = true;
            self.rows.put(Family::Meta, Meta::Topic(topic.id).key(), &topic.settings);
        }
        self.looks.no_later_than(id.topic, now.tick);
        self.troubles.forget(Owner::Group(id));
        self.waiters.wake_all(id);
        self.retries.set(id, None);
        self.rows.delete_prefix(Family::Meta, Meta::Group(id).key());
        self.rows.delete_prefix(Family::Retries, keys::group(id));
        self.rows.delete_prefix(Family::Dead, keys::group(id));
        self.rows.delete_prefix(Family::Messages, keys::kept_runs(id));
        self.rows.delete_prefix(Family::Keys, keys::group_keys(id));
        Ok(Answer::Deleted(wire::Deleted {}))
    }
}

/// For a consumer that has used the topic, or this group of it.
pub fn was_deleted(topic: &str, group: Option<&str>) -> Refusal {
    let group = group.map(|group| format!("group {} of ", quoted(group))).unwrap_or_default();
    Refusal::new(Code::NotFound, format!("{group}topic {} was deleted", quoted(topic)))
}

fn exists_otherwise(topic: &str) -> Refusal {
    Refusal::new(Code::Conflict, format!("topic {topic:?} exists with other settings"))
}
