//! A group's filter: a list of tags, and an SQL-92 expression on properties.

mod condition;
mod like;
mod parse;
#[cfg(test)]
mod tests;
mod tokens;

use condition::{Condition, Fault};
use popq_protocol::{
    limits,
    wire::{Code, Refusal},
};

use crate::rows::{Labels, settings::GroupSettings};

pub struct Filter {
    tags: Vec<String>,
    condition: Option<Condition>,
    text_bytes: usize,
}

impl std::fmt::Debug for Filter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Filter").field("tags", &self.tags).finish_non_exhaustive()
    }
}

impl Filter {
    /// Gives `None` if the filter lets everything through.
    pub fn of(group: &GroupSettings) -> Result<Option<Box<Self>>, Refusal> {
        Ok(Self::new(group.tags.clone(), &group.filter)?.map(Box::new))
    }

    /// As [`of`](Self::of), for tags and an expression that are no group's.
    pub fn new(tags: Vec<String>, text: &str) -> Result<Option<Self>, Refusal> {
        limits::at_most("the filter's size in bytes", text.len(), limits::MAX_FILTER_BYTES)?;
        let tag_bytes = tags.iter().map(|tag| tag.len() + 1).sum();
        limits::at_most("the tags' size in bytes", tag_bytes, limits::MAX_FILTER_BYTES)?;
        let condition = parse::parse(text).map_err(|Fault(at, fault)| {
            let position = text[..at].chars().count() + 1;
            Refusal::new(Code::Invalid, format!("the filter is not valid at position {position}: {fault}"))
        })?;
        Ok((condition.is_some() || !tags.is_empty()).then_some(Self {
            tags,
            condition,
            text_bytes: text.len(),
        }))
    }

    pub fn accepts(&self, labels: &Labels) -> bool {
        (self.tags.is_empty() || labels.tag.as_ref().is_some_and(|tag| self.tags.contains(tag)))
            && self
                .condition
                .as_ref()
                .is_none_or(|condition| condition.holds(&labels.properties) == Some(true))
    }

    /// The most steps that it may take for a message.
    pub fn effort(&self, labels: &Labels) -> usize {
        self.text_bytes * labels.properties.values().map(String::len).max().unwrap_or(0)
    }
}
