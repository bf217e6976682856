//! Deleting all rows of a topic or group, which takes a few range deletes.

use super::{
    chunks,
    error::StoreError,
    family::Family,
    ids::{GroupId, TopicId},
    index,
    key::Prefix,
    key_lines, meta,
    overlay::Rows,
};

/// After an error, nothing is deleted.
pub fn delete_topic(rows: &mut Rows, topic: TopicId) -> Result<(), StoreError> {
    // These rows name the topic, but do not lie under it.
    let mut blocks = Vec::new();
    let (family, range) = index::blocks_of_topic(topic).into_raw();
    rows.for_each_raw(family, range, |key, _| {
        blocks.extend(super::key::last_number(key).map(index::block));
        Ok(())
    })?;
    blocks.into_iter().for_each(|block| rows.delete(block));

    let families = [Family::Messages, Family::Bodies, Family::Retries, Family::Dead, Family::Index];
    let prefixes =
        families.into_iter().chain(Family::OF_TIMERS).map(|family| Prefix::of(family).topic(topic));
    for prefix in prefixes.chain([meta::of_topic(topic), key_lines::of_topic(topic)]) {
        rows.delete_range(prefix.all::<()>());
    }
    Ok(())
}

pub fn delete_group(rows: &mut Rows, group: GroupId) {
    let prefixes = [Family::Retries, Family::Dead].map(|family| Prefix::of(family).group(group));
    for prefix in prefixes.into_iter().chain([meta::of_group(group), key_lines::of_group(group)]) {
        rows.delete_range(prefix.all::<()>());
    }
    chunks::copies(group).into_iter().for_each(|copies| rows.delete_range(copies));
}
