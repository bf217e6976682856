//! The settings of topics and groups: their defaults, their checks and their wire form.

use popq_protocol::{
    limits,
    wire::{self, Code, KeyMode, Refusal},
};

use super::{catalog::Topic, filter::Filter};
use crate::store::rows;

pub fn default_topic(name: &str) -> rows::Topic {
    rows::Topic {
        name: name.to_owned(),
        queues: 1,
        dedup_window_ms: 600_000,
        retention_ms: 72 * 3_600_000,
        ..Default::default()
    }
}

/// `old` with the settings that are `wanted` in their place. A new index has no number yet.
pub fn changed_topic(old: rows::Topic, wanted: &wire::TopicSettings) -> Result<rows::Topic, Refusal> {
    let mut notes = old.notes;
    wanted.drop_notes.iter().for_each(|name| drop(notes.remove(name)));
    notes.extend(wanted.notes.clone());
    // An empty one takes memory too.
    let notes_bytes = notes.iter().map(|(name, text)| name.len() + text.len() + 64).sum();
    limits::at_most("the size of the topic's notes in bytes", notes_bytes, limits::MAX_NOTES_BYTES)?;
    let new = rows::Topic {
        notes,
        name: old.name,
        has_lost_a_group: old.has_lost_a_group,
        line_delay_ms: wanted.line_delay_ms.or(old.line_delay_ms),
        queues: wanted.queues.unwrap_or(old.queues),
        dedup_window_ms: wanted.dedup_window_ms.unwrap_or(old.dedup_window_ms),
        retention_ms: wanted.retention_ms.unwrap_or(old.retention_ms),
        max_bytes: wanted.max_bytes.unwrap_or(old.max_bytes),
        compression: wanted.compression.unwrap_or(old.compression),
        indexes: match &wanted.index {
            Some(wanted) => distinct(wanted)
                .map(|property| {
                    let had = old.indexes.iter().find(|index| index.property == property).cloned();
                    had.unwrap_or(rows::Index { property, number: 0 })
                })
                .collect(),
            None => old.indexes,
        },
    };
    limits::at_most("the number of indexed properties", new.indexes.len(), limits::MAX_INDEXES)?;
    for index in &new.indexes {
        limits::at_most(
            "an indexed property's size in bytes",
            index.property.len(),
            limits::MAX_LABEL_BYTES,
        )?;
    }
    if new.retention_ms > 0 {
        limits::period("the retention", new.retention_ms)?;
    }
    wire::Compression::try_from(new.compression)
        .map_err(|_| Refusal::new(Code::Unsupported, "this broker does not know that compression"))?;
    limits::one_to("the number of queues", new.queues.into(), limits::MAX_QUEUES.into())?;
    limits::period("the dedup window", new.dedup_window_ms)?;
    Ok(new)
}

pub fn default_group(name: &str) -> rows::Group {
    rows::Group {
        name: name.to_owned(),
        invisible_ms: 30_000,
        max_in_flight: limits::MAX_IN_FLIGHT,
        max_attempts: 16,
        backoff_min_ms: 1000,
        backoff_max_ms: 600_000,
        paused: false,
        per_key: wire::PerKey::default(),
        once_for_ms: 24 * 3_600_000,
        tags: Vec::new(),
        filter: String::new(),
        max_age_ms: 0,
        dead_letter_topic: String::new(),
    }
}

/// `old` with the settings that are `wanted` in their place.
pub fn changed_group(
    topic: &str,
    old: rows::Group,
    wanted: &wire::GroupSettings,
) -> Result<rows::Group, Refusal> {
    let new = rows::Group {
        name: old.name,
        invisible_ms: wanted.invisible_ms.unwrap_or(old.invisible_ms),
        max_in_flight: wanted.max_in_flight.unwrap_or(old.max_in_flight),
        max_attempts: wanted.max_attempts.unwrap_or(old.max_attempts),
        backoff_min_ms: wanted.backoff_min_ms.unwrap_or(old.backoff_min_ms),
        backoff_max_ms: wanted.backoff_max_ms.unwrap_or(old.backoff_max_ms),
        paused: wanted.paused.unwrap_or(old.paused),
        per_key: wanted.per_key.map_or(Ok(old.per_key), per_key)?,
        once_for_ms: wanted.once_for_ms.unwrap_or(old.once_for_ms),
        tags: wanted.tags.as_ref().map_or(old.tags, |tags| distinct(tags).collect()),
        filter: wanted.filter.clone().unwrap_or(old.filter),
        max_age_ms: wanted.max_age_ms.unwrap_or(old.max_age_ms),
        dead_letter_topic: wanted.dead_letter_topic.clone().unwrap_or(old.dead_letter_topic),
    };
    Filter::of(&new)?;
    if new.max_age_ms > 0 {
        limits::period("max_age", new.max_age_ms)?;
    }
    if new.forwards_dead_letters() {
        limits::name("dead letter topic", &new.dead_letter_topic)?;
        if new.dead_letter_topic == topic {
            return Err(Refusal::new(Code::Invalid, "a group's dead letters cannot move to its own topic"));
        }
    }
    limits::period("once_for", new.once_for_ms)?;
    limits::invisible(new.invisible_ms)?;
    limits::one_to("max_in_flight", new.max_in_flight, limits::MAX_IN_FLIGHT)?;
    let (least, most) = (
        limits::delay("the least backoff", new.backoff_min_ms)?,
        limits::delay("the greatest backoff", new.backoff_max_ms)?,
    );
    if least > most {
        return Err(Refusal::new(
            Code::Invalid,
            format!("the least backoff, {least:?}, is more than the greatest, {most:?}"),
        ));
    }
    Ok(new)
}

/// In order, so that the same names are the same setting.
fn distinct(names: &wire::Names) -> impl Iterator<Item = String> {
    names.names.iter().cloned().collect::<std::collections::BTreeSet<_>>().into_iter()
}

fn per_key(wanted: wire::PerKey) -> Result<wire::PerKey, Refusal> {
    match KeyMode::try_from(wanted.mode) {
        Ok(KeyMode::Limited) => {
            limits::one_to("the limit per key", wanted.limit.into(), limits::MAX_IN_FLIGHT).map(|()| wanted)
        }
        Ok(_) => Ok(wire::PerKey { limit: 0, ..wanted }),
        Err(_) => Err(Refusal::new(Code::Unsupported, "this broker does not know that per_key setting")),
    }
}

pub fn topic_info(topic: &Topic, with_notes: bool) -> wire::TopicInfo {
    let settings = wire::TopicSettings {
        notes: if with_notes { topic.settings.notes.clone() } else { Default::default() },
        drop_notes: Vec::new(),
        line_delay_ms: topic.settings.line_delay_ms,
        queues: Some(topic.settings.queues),
        dedup_window_ms: Some(topic.settings.dedup_window_ms),
        retention_ms: Some(topic.settings.retention_ms),
        max_bytes: Some(topic.settings.max_bytes),
        compression: Some(topic.settings.compression),
        index: Some(wire::Names {
            names: topic.settings.indexes.iter().map(|index| index.property.clone()).collect(),
        }),
    };
    wire::TopicInfo { topic: topic.settings.name.clone(), settings: Some(settings) }
}

pub fn group_info(topic: &str, group: &rows::Group) -> wire::GroupInfo {
    let settings = wire::GroupSettings {
        invisible_ms: Some(group.invisible_ms),
        max_in_flight: Some(group.max_in_flight),
        max_attempts: Some(group.max_attempts),
        backoff_min_ms: Some(group.backoff_min_ms),
        backoff_max_ms: Some(group.backoff_max_ms),
        paused: Some(group.paused),
        per_key: Some(group.per_key),
        once_for_ms: Some(group.once_for_ms),
        tags: Some(wire::Names { names: group.tags.clone() }),
        filter: Some(group.filter.clone()),
        max_age_ms: Some(group.max_age_ms),
        dead_letter_topic: Some(group.dead_letter_topic.clone()),
    };
    wire::GroupInfo { topic: topic.to_owned(), group: group.name.clone(), settings: Some(settings) }
}
