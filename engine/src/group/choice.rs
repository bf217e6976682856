//! Which messages a drop chooses.

use std::collections::BTreeMap;

use super::look_ahead::FILTER_STEPS;
use crate::{filter::Filter, rows::Labels};

/// Which messages a drop is for, and what it has found so far.
pub struct Choice<'a> {
    pub key: Option<&'a str>,
    pub properties: &'a BTreeMap<String, String>,
    pub filter: Option<&'a Filter>,
    /// The filter chooses the waiting messages that it refuses, and that the group's own accepts.
    pub newly_unmatched: bool,
    pub is_dry_run: bool,
    /// Only messages with lesser ids are chosen, and only those that became ready with lesser sequences are looked at.
    pub ids_end: u64,
    pub sequences_end: u64,
    /// About how many more messages the page may look at.
    pub budget: usize,
    pub chosen: Vec<u64>,
}

impl Choice<'_> {
    pub fn spend(&mut self, effort: usize) {
        self.budget = self.budget.saturating_sub(effort);
    }

    /// Whether it takes more than a message's key to tell whether it is chosen.
    pub fn needs_labels(&self) -> bool {
        !self.properties.is_empty() || self.filter.is_some() || self.newly_unmatched
    }

    /// `own` is the filter of the group.
    pub fn wants(&mut self, own: Option<&Filter>, labels: &Labels) -> bool {
        let own = own.filter(|_| self.newly_unmatched);
        self.spend(
            self.filter.into_iter().chain(own).map(|filter| filter.effort(labels) / FILTER_STEPS).sum(),
        );
        self.key.is_none_or(|key| labels.key.as_deref() == Some(key))
            && self.properties.iter().all(|(name, value)| labels.properties.get(name) == Some(value))
            && self.filter.is_none_or(|filter| filter.accepts(labels)) != self.newly_unmatched
            && own.is_none_or(|own| own.accepts(labels))
    }
}
