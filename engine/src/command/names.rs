//! Checking the names in a call.

use popq_protocol::{DEFAULT_GROUP, limits, wire::Refusal};

use crate::topics::GroupName;

pub fn topic_name(name: String) -> Result<String, Refusal> {
    limits::name("topic", &name).map(|()| name)
}

pub fn group_name(topic: String, group: String) -> Result<GroupName, Refusal> {
    let topic = topic_name(topic)?;
    limits::name("group", &group).map(|()| GroupName { topic, group })
}

pub fn group_or_default(topic: String, group: Option<String>) -> Result<GroupName, Refusal> {
    group_name(topic, group.unwrap_or_else(|| DEFAULT_GROUP.into()))
}
