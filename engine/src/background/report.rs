//! Saying how a task has fared. One that fails is logged when it begins to, and shows in `stats` until it succeeds.

use std::{fmt::Display, time::Duration};

use popq_protocol::wire::{Code, Refusal};

use crate::{
    rows::StoreError,
    topics::Topics,
    transaction::{Owner, Task, Transaction},
};

const UNREADABLE: &str = "the store cannot be read; the log says more";

/// Gives what a slice of a task gave, unless it failed. Then the task is tried again after `pause`.
pub fn report<T>(
    topics: &Topics,
    tx: &mut Transaction,
    owner: impl Into<Owner>,
    task: Task,
    outcome: Result<T, StoreError>,
    pause: Duration,
) -> Option<T> {
    let owner = owner.into();
    match &outcome {
        Ok(_) => report_done(topics, tx, owner, task),
        Err(cause) => {
            report_stuck(topics, tx, owner, task, UNREADABLE, cause);
            tx.deadlines.postpone(task, owner, tx.now, pause);
        }
    }
    outcome.ok()
}

/// `reason` is shown in `stats`, and `cause` only in the log. An engine that has lost its store is not stuck, since
/// the next takes over its work.
pub fn report_stuck(
    topics: &Topics,
    tx: &mut Transaction,
    owner: Owner,
    task: Task,
    reason: &str,
    cause: &dyn Display,
) {
    if !tx.rows.is_withdrawn()
        && let Some(text) = tx.stuck.set(owner, task, reason)
    {
        tracing::error!(target: crate::log::TARGET, %cause, "{} is stuck: {text}", name_of(topics, owner));
    }
}

/// The task could not send to the topic `target`.
pub fn report_refused(
    topics: &Topics,
    tx: &mut Transaction,
    owner: Owner,
    task: Task,
    target: &str,
    refusal: &Refusal,
) {
    let reason = match refusal.code() {
        Code::NotFound | Code::Limit => format!("there is no topic {target:?}"),
        Code::NoRoom | Code::Unavailable => format!("topic {target:?} or the disk has no room"),
        Code::NotLeader | Code::Elsewhere => format!("the shard of topic {target:?} has no leader"),
        _ => UNREADABLE.into(),
    };
    report_stuck(topics, tx, owner, task, &reason, refusal);
}

pub fn report_done(topics: &Topics, tx: &mut Transaction, owner: Owner, task: Task) {
    if let Some(text) = tx.stuck.clear(owner, task) {
        tracing::info!(target: crate::log::TARGET, was = text, "{} is no longer stuck", name_of(topics, owner));
    }
}

fn name_of(topics: &Topics, owner: Owner) -> String {
    let name = match owner {
        Owner::Broker => None,
        Owner::Topic(id) => topics.get(id).map(|topic| format!("topic {:?}", topic.name())),
        Owner::Group(id) => topics
            .group(id)
            .map(|(topic, group)| format!("group {:?} of topic {:?}", group.settings().name, topic.name())),
    };
    name.unwrap_or_else(|| "the broker".into())
}
