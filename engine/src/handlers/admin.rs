//! Making, changing, listing and deleting topics and groups, and moving a group.

use std::ops::Bound;

use popq_protocol::{
    DEFAULT_GROUP, limits, quoted,
    wire::{self, Code, Refusal, reply::Answer},
};

use crate::{
    access::Caller,
    command::{GroupPatch, ListTopics, PutGroup, PutMode, PutTopic},
    group::{Group, GroupConfig},
    queues::Position,
    rows::settings::{GroupSettings, Rate, TopicSettings},
    topic::{NoSuchGroup, Topic},
    topics::{GroupName, Topics},
    transaction::Transaction,
};

/// `retry-now` makes this many retries ready before it answers. The rest follow in the background.
const RETRIES_AT_ONCE: usize = 4096;

pub fn put_topic(topics: &mut Topics, tx: &mut Transaction, put: &PutTopic) -> Result<Answer, Refusal> {
    let name = &put.topic;
    let old = match put.mode {
        PutMode::Create | PutMode::Declare => topics.find(name),
        PutMode::Set | PutMode::Adopt => Some(topics.named(name)?),
    };
    if put.mode == PutMode::Adopt && old.is_some_and(Topic::has_had_a_group) {
        return Err(conflict(format!("topic {name:?} has had a group")));
    }
    let default_group =
        put.default_group.as_ref().map(|patch| check_default_group(old, put, patch)).transpose()?;
    let settings = put.patch.applied_to(old.map_or(&TopicSettings::defaults(name), Topic::settings))?;
    match old.map(Topic::settings) {
        None if put.dry_run => {}
        // Its indexes get their numbers from the topic, once that is there.
        None => topics.create(tx, TopicSettings { indexes: Vec::new(), ..settings.clone() })?,
        Some(old) if old.queues != settings.queues => {
            let (has, wanted) = (old.queues, settings.queues);
            let fixed = "the number is fixed when a topic is made";
            return Err(conflict(format!("topic {name:?} has {has} queue(s), not {wanted}; {fixed}")));
        }
        Some(old) if put.mode == PutMode::Create && *old != settings => {
            return Err(exists_otherwise(&format!("topic {name:?}"), old.differences(&settings)));
        }
        Some(_) => {}
    }
    if put.dry_run {
        return Ok(Answer::Topics(wire::Topics { topics: vec![topic_info(tx, &settings, true)] }));
    }

    let topic = topics.edit_named(tx, name)?;
    let has_other_limit = settings.max_bytes != topic.settings().max_bytes;
    if settings != *topic.settings() {
        topic.configure(tx, settings);
    }
    let info = topic_info(tx, topic.settings(), true);
    if let Some(config) = default_group {
        match topic.edit_group_named(tx, DEFAULT_GROUP) {
            Ok((_, group)) if *group.settings() == config.settings => {}
            Ok((_, group)) => group.configure(tx, config),
            Err(_) => topic.create_group(tx, config, Position::AtMs(0))?,
        }
    }
    if has_other_limit {
        forward_anew_to(topics, tx, name);
    }
    Ok(Answer::Topics(wire::Topics { topics: vec![info] }))
}

/// Gives the settings that the topic's group `default` is to have, so that setting them cannot fail.
fn check_default_group(
    topic: Option<&Topic>,
    put: &PutTopic,
    patch: &GroupPatch,
) -> Result<GroupConfig, Refusal> {
    let old = match topic {
        Some(topic) if put.mode == PutMode::Set => Some(topic.group(DEFAULT_GROUP)?),
        _ => topic.and_then(|topic| topic.groups().find(DEFAULT_GROUP)),
    };
    let old = old.map(Group::settings);
    if old.is_none() {
        check_room_for_a_group(topic)?;
    }
    let new = patch.applied_to(old.unwrap_or(&GroupSettings::defaults(DEFAULT_GROUP)))?;
    if put.mode == PutMode::Create && topic.is_some() && old != Some(&new.settings) {
        let differences = old.map_or(vec!["its group \"default\""], |old| old.differences(&new.settings));
        return Err(exists_otherwise(&format!("topic {:?}", put.topic), differences));
    }
    Ok(new)
}

/// Dead letters that were too large for the topic may fit now.
fn forward_anew_to(topics: &mut Topics, tx: &mut Transaction, target: &str) {
    let groups = topics.iter().flat_map(|topic| topic.groups().iter());
    for id in
        Vec::from_iter(groups.filter(|group| group.settings().dead_letter_topic == target).map(Group::id))
    {
        topics
            .edit_group(tx, id)
            .into_iter()
            .for_each(|(_, group)| group.dead_letters_mut().set_forwarded(tx, true));
    }
}

pub fn put_group(topics: &mut Topics, tx: &mut Transaction, put: &PutGroup) -> Result<Answer, Refusal> {
    let GroupName { topic, group: name } = &put.group;
    match topics.edit_group_named(tx, &put.group) {
        Ok((_, group)) => {
            let config = put.patch.applied_to(group.settings())?;
            let answer = one_group(topic, &config.settings);
            if config.settings != *group.settings() {
                if put.mode == PutMode::Create {
                    let what = format!("group {name:?} of topic {topic:?}");
                    return Err(exists_otherwise(&what, group.settings().differences(&config.settings)));
                }
                if !put.dry_run {
                    group.configure(tx, config);
                }
            }
            Ok(answer)
        }
        Err(missing) if put.mode == PutMode::Set => Err(missing),
        Err(_) => {
            let config = put.patch.applied_to(&GroupSettings::defaults(name))?;
            let answer = one_group(topic, &config.settings);
            if !put.dry_run {
                create_group(topics, tx, topic, config, put.from)?;
            }
            Ok(answer)
        }
    }
}

/// Gives the group, or `None` if using it may make it. That holds only for the group `default`, and only for a topic
/// that has never had a group: neither a mistyped name nor a consumer of a deleted group must replay a topic.
pub fn find_or_allow_default<'a>(topics: &'a Topics, name: &GroupName) -> Result<Option<&'a Group>, Refusal> {
    match topics.find(&name.topic) {
        Some(topic) if name.group != DEFAULT_GROUP || topic.has_had_a_group() => {
            Ok(Some(topic.group(&name.group)?))
        }
        None if name.group != DEFAULT_GROUP => {
            Err(NoSuchGroup::new(&name.topic, &name.group, std::iter::empty()).into())
        }
        _ => Ok(None),
    }
}

pub fn make_default_group(topics: &mut Topics, tx: &mut Transaction, topic: &str) -> Result<(), Refusal> {
    create_group(topics, tx, topic, GroupConfig::defaults(DEFAULT_GROUP), Position::AtMs(0))
}

/// Makes a group, and its topic if that is missing.
fn create_group(
    topics: &mut Topics,
    tx: &mut Transaction,
    topic: &str,
    config: GroupConfig,
    from: Position,
) -> Result<(), Refusal> {
    check_room_for_a_group(topics.find(topic))?;
    topics.create_missing(tx, [topic])?;
    Ok(topics.edit_named(tx, topic)?.create_group(tx, config, from)?)
}

fn check_room_for_a_group(topic: Option<&Topic>) -> Result<(), Refusal> {
    let groups = topic.map_or(0, |topic| topic.groups().count());
    limits::at_most("the number of groups in the topic", groups + 1, limits::MAX_GROUPS)
}

pub fn delete_topic(topics: &mut Topics, tx: &mut Transaction, name: &str) -> Result<Answer, Refusal> {
    topics.delete(tx, name).map(|()| Answer::Deleted(wire::Deleted {}))
}

pub fn delete_group(topics: &mut Topics, tx: &mut Transaction, name: &GroupName) -> Result<Answer, Refusal> {
    topics.edit_named(tx, &name.topic)?.delete_group(tx, &name.group)?;
    Ok(Answer::Deleted(wire::Deleted {}))
}

pub fn seek(
    topics: &mut Topics,
    tx: &mut Transaction,
    name: &GroupName,
    to: Option<Position>,
) -> Result<Answer, Refusal> {
    let (topic, group) = topics.group_named(name)?;
    // A seek does not read the messages that it passes over or brings back, so no barrier could count them.
    if let count @ 1.. = topic.barriers().unfired_of(group.id().number) {
        let way_out = "drop its messages instead, or delete those barriers first";
        return Err(conflict(format!(
            "group {:?} cannot be moved while {count} of its barriers have not fired; {way_out}",
            name.group
        )));
    }
    let (queues, group) = topics.edit_group_named(tx, name)?;
    check_no_seek_is_counting(group)?;
    to.map(|to| group.seek(queues, tx, to)).transpose()?;
    Ok(one_group(&name.topic, group.settings()))
}

pub fn check_no_seek_is_counting(group: &Group) -> Result<(), Refusal> {
    if group.is_counting_a_seek() {
        return Err(Refusal::new(
            Code::Unavailable,
            "the group's last seek still counts what it has passed over",
        ));
    }
    Ok(())
}

pub fn retry_now(topics: &mut Topics, tx: &mut Transaction, name: &GroupName) -> Result<Answer, Refusal> {
    let (_, group) = topics.edit_group_named(tx, name)?;
    let retried = group.counts().retrying;
    group.retry_now(tx);
    // If this fails, the background tries again and reports it.
    let _ = group.ready_retries(tx, RETRIES_AT_ONCE);
    Ok(Answer::Groups(wire::Groups { groups: vec![group_info(&name.topic, group.settings())], retried }))
}

/// The list leaves out the topics that the caller has no right on.
pub fn list_topics(topics: &Topics, tx: &Transaction, list: &ListTopics, caller: &Caller) -> Answer {
    let forwards_as_asked = |topic: &Topic| {
        let target = topic.groups().find(DEFAULT_GROUP).map(|group| &group.settings().dead_letter_topic);
        list.dead_letter_topic.is_none() || list.dead_letter_topic.as_ref() == target
    };
    let candidates: Box<dyn Iterator<Item = &Topic>> = match &list.only {
        Some(name) => Box::new(topics.find(name).into_iter()),
        None => {
            let (after, prefix) = (list.after.as_str(), list.prefix.as_str());
            let start = if after < prefix { Bound::Included(prefix) } else { Bound::Excluded(after) };
            Box::new(topics.from(start).take_while(move |topic| topic.name().starts_with(prefix)))
        }
    };
    let chosen = candidates.filter(|topic| {
        topic.name().starts_with(&list.prefix) && caller.sees(topic.name()) && forwards_as_asked(topic)
    });
    Answer::Topics(wire::Topics {
        topics: chosen
            .take(list.max)
            .map(|topic| topic_info(tx, topic.settings(), list.only.is_some()))
            .collect(),
    })
}

pub fn list_groups(topics: &Topics, topic: &str) -> Result<Answer, Refusal> {
    let groups = topics.named(topic)?.groups().iter();
    Ok(Answer::Groups(wire::Groups {
        retried: 0,
        groups: groups.map(|group| group_info(topic, group.settings())).collect(),
    }))
}

/// The refusal for a client that has used the topic, or this group of it, before.
pub fn was_deleted(topic: &str, group: Option<&str>) -> Refusal {
    let group = group.map(|group| format!("group {} of ", quoted(group))).unwrap_or_default();
    Refusal::new(Code::NotFound, format!("{group}topic {} was deleted", quoted(topic)))
}

fn conflict(message: String) -> Refusal {
    Refusal::new(Code::Conflict, message)
}

fn exists_otherwise(what: &str, differences: Vec<&str>) -> Refusal {
    conflict(format!("{what} exists with other settings: it differs in {}", differences.join(", ")))
}

fn topic_info(tx: &Transaction, of: &TopicSettings, with_notes: bool) -> wire::TopicInfo {
    let settings = wire::TopicSettings {
        notes: if with_notes { of.notes.clone() } else { Default::default() },
        drop_notes: Vec::new(),
        shard: Some(tx.directory.shard.into()),
        line_delay_ms: of.line_delay_ms,
        queues: Some(of.queues),
        dedup_window_ms: Some(of.dedup_window_ms),
        retention_ms: Some(of.retention_ms),
        max_bytes: Some(of.max_bytes),
        compression: Some(of.compression),
        index: Some(wire::Names { names: of.indexes.iter().map(|index| index.property.clone()).collect() }),
    };
    wire::TopicInfo { topic: of.name.clone(), settings: Some(settings) }
}

fn one_group(topic: &str, group: &GroupSettings) -> Answer {
    Answer::Groups(wire::Groups { groups: vec![group_info(topic, group)], retried: 0 })
}

fn group_info(topic: &str, group: &GroupSettings) -> wire::GroupInfo {
    let rate = |rate: Option<Rate>| {
        let Rate { count, period_ms, .. } = rate.unwrap_or_default();
        Some(wire::Rate { count, period_ms })
    };
    let burst = |rate: Option<Rate>| Some(rate.unwrap_or_default().burst);
    let settings = wire::GroupSettings {
        invisible_ms: Some(group.invisible_ms),
        max_in_flight: Some(group.max_in_flight),
        max_attempts: Some(group.max_attempts),
        backoff_min_ms: Some(group.backoff_min_ms),
        backoff_max_ms: Some(group.backoff_max_ms),
        paused: Some(group.paused),
        per_key: Some(wire::PerKey { mode: group.per_key.mode, limit: group.per_key.limit }),
        once_for_ms: Some(group.once_for_ms),
        tags: Some(wire::Names { names: group.tags.clone() }),
        filter: Some(group.filter.clone()),
        max_age_ms: Some(group.max_age_ms),
        dead_letter_topic: Some(group.dead_letter_topic.clone()),
        fair: Some(group.fair),
        rate: rate(group.rate),
        burst: burst(group.rate),
        key_rate: rate(group.key_rate),
        key_burst: burst(group.key_rate),
    };
    wire::GroupInfo { topic: topic.to_owned(), group: group.name.clone(), settings: Some(settings) }
}
