//! Background work that cannot be done. It is logged when it begins to fail, and shows in `stats` until
//! it succeeds.

use std::{collections::BTreeMap, fmt::Display};

use super::Engine;
use crate::store::keys::{GroupId, TopicId};

/// Whose messages a chore is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Broker,
    Topic(TopicId),
    Group(GroupId),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    Forwarding,
    Retrying,
    Unblocking,
    Counting,
    Firing,
    Trimming,
    Forgetting,
}

/// What `stats` says of each chore that fails. It holds no key and no message's error, since a token
/// that may only monitor reads it.
#[derive(Default)]
pub struct Troubles(BTreeMap<(Owner, Chore), String>);

impl Chore {
    fn failure(self) -> &'static str {
        match self {
            Self::Forwarding => "its dead letters cannot move",
            Self::Retrying => "its retries cannot be made ready",
            Self::Unblocking => "its blocked messages cannot be freed",
            Self::Counting => "its waiting messages cannot be counted or expired",
            Self::Firing => "its scheduled messages cannot be made ready",
            Self::Trimming => "its finished messages cannot be removed",
            Self::Forgetting => "old requests and marks cannot be removed",
        }
    }
}

impl Troubles {
    /// All that concerns the group, or the topic if it has none.
    pub fn of(&self, topic: TopicId, group: Option<GroupId>) -> Option<String> {
        let owners = group.map(Owner::Group).into_iter().chain([Owner::Topic(topic), Owner::Broker]);
        let texts =
            owners.flat_map(|owner| self.0.range((owner, Chore::Forwarding)..=(owner, Chore::Forgetting)));
        Some(Vec::from_iter(texts.map(|(_, text)| &**text)).join("; ")).filter(|text| !text.is_empty())
    }

    /// The owner is deleted.
    pub fn forget(&mut self, owner: Owner) {
        self.0
            .extract_if((owner, Chore::Forwarding)..=(owner, Chore::Forgetting), |_, _| true)
            .for_each(drop);
    }
}

impl Engine {
    /// Notes how a try ended that can fail only on reading the store.
    pub(super) fn report<T>(&mut self, owner: Owner, chore: Chore, outcome: &Result<T, impl Display>) {
        match outcome {
            Ok(_) => self.report_done(owner, chore),
            Err(cause) => {
                self.report_stuck(owner, chore, "the store cannot be read; the log says more", cause)
            }
        }
    }

    /// `reason` is shown in `stats`, and `cause` only in the log.
    pub(super) fn report_stuck(&mut self, owner: Owner, chore: Chore, reason: &str, cause: &impl Display) {
        let text = format!("{}: {reason}", chore.failure());
        if self.troubles.0.insert((owner, chore), text.clone()).is_none_or(|old| old != text) {
            tracing::error!(%cause, "{} is stuck: {text}", self.name_of(owner));
        }
    }

    pub(super) fn report_done(&mut self, owner: Owner, chore: Chore) {
        if let Some(text) = self.troubles.0.remove(&(owner, chore)) {
            tracing::info!(was = text, "{} is no longer stuck", self.name_of(owner));
        }
    }

    fn name_of(&self, owner: Owner) -> String {
        let name = match owner {
            Owner::Broker => None,
            Owner::Topic(id) => {
                self.catalog.topic(id).map(|topic| format!("topic {:?}", topic.settings.name))
            }
            Owner::Group(id) => self.catalog.get(id).map(|(topic, group)| {
                format!("group {:?} of topic {:?}", group.settings.name, topic.settings.name)
            }),
        };
        name.unwrap_or_else(|| "the broker".into())
    }
}
