//! Popping.

use std::{sync::Arc, time::Duration};

use popq_protocol::wire::{self, Code, Refusal, reply::Answer};

use super::{admin, idempotency};
use crate::{
    command::{Pop, check_queue},
    group::{Group, Selection},
    response::{PendingRead, Response, Rest, pop_again},
    rows::{CheckpointId, RequestId, StoreError, checkpoints::OutcomeCode, settings::TopicSettings},
    time::Tick,
    topics::{GroupName, Topics},
    transaction::{Transaction, WaiterId},
};

/// Gives the response, and about how many messages the pop parked or passed over.
pub fn pop(
    topics: &mut Topics,
    tx: &mut Transaction,
    pop: &Pop,
    request: Option<RequestId>,
    waiter: Option<WaiterId>,
    client: Arc<str>,
) -> Result<(Response, u32), Refusal> {
    // The queue is checked before a topic or group is made, since a refusal must change nothing.
    let queues =
        |name| topics.find(name).map_or(TopicSettings::defaults("").queues, |topic| topic.settings().queues);
    let only = pop.queue.map(|queue| check_queue(queue, queues(&pop.group.topic))).transpose()?;
    find_or_make_group(topics, tx, pop)?;
    let (queues, group) = topics.edit_group_named(tx, &pop.group)?;
    let taken = group.pop(queues, tx, only, pop.terms, &client)?;

    let group_serial = Some(group.id().number);
    let response = match (taken.checkpoint, waiter) {
        (Some(CheckpointId(fence)), _) => {
            let (more, max_attempts) = (taken.has_more, group.settings().max_attempts);
            let popped = wire::Popped { fence, more, max_attempts, group_serial, ..Default::default() };
            idempotency::remember(tx, request, Answer::Popped(popped.clone()));
            deliver(tx, pop, popped, taken.selection, taken.invisible)
        }
        _ if taken.is_cut_short => Response::Answer(Answer::Popped(pop_again(group_serial))),
        (_, Some(waiter)) => {
            group.wait(tx, waiter, only, pop.terms.max, client);
            Response::Waiting(Answer::Popped(pop_again(group_serial)))
        }
        _ if taken.has_more && group.is_full() => return Err(group_is_full(group)),
        _ => Response::Answer(Answer::Popped(wire::Popped { group_serial, ..Default::default() })),
    };
    Ok((response, taken.passed))
}

/// Answers a pop whose reply was lost, with those of its leases that are still held.
/// `end_of` says when a lease of that pop with a given deadline is revived.
pub fn repeat(
    topics: &mut Topics,
    tx: &mut Transaction,
    pop: &Pop,
    first: wire::Popped,
    end_of: impl FnOnce(CheckpointId, Tick) -> Tick,
) -> Result<Response, Refusal> {
    let id = CheckpointId(first.fence);
    let owner = tx.checkpoints.group_of(id).and_then(|group| topics.edit_group(tx, group));
    // What is left of a run must not overtake a message of it that has come back.
    let is_broken = pop.terms.key_runs && has_any_come_back(tx, id, pop.terms.max)?;
    let held =
        owner.filter(|_| !is_broken).map_or(Ok(None), |(queues, group)| group.repeat_pop(queues, tx, id));
    Ok(match held.map_err(StoreError::maybe_applied)? {
        Some((selection, deadline)) => {
            let safe_for = end_of(id, deadline).since(tx.now.tick);
            deliver(tx, pop, wire::Popped { more: true, ..first }, selection, safe_for)
        }
        None => Response::Answer(Answer::Popped(pop_again(first.group_serial))),
    })
}

fn has_any_come_back(tx: &Transaction, id: CheckpointId, leases: u32) -> Result<bool, Refusal> {
    let acks = tx.checkpoints.ack_record(&tx.rows, id).map_err(StoreError::maybe_applied)?;
    let codes = [OutcomeCode::Released, OutcomeCode::Nacked, OutcomeCode::Revived];
    Ok(acks
        .is_some_and(|acks| (0..leases as u16).any(|index| codes.iter().any(|&code| acks.says(index, code)))))
}

fn find_or_make_group(topics: &mut Topics, tx: &mut Transaction, pop: &Pop) -> Result<(), Refusal> {
    let GroupName { topic: name, group } = &pop.group;
    match (pop.group_serial, topics.find(name)) {
        (Some(_), None) => Err(admin::was_deleted(name, None)),
        (Some(serial), Some(topic)) => match topic.groups().find(group) {
            Some(found) if found.id().number == serial => Ok(()),
            _ => Err(admin::was_deleted(name, Some(group))),
        },
        _ if pop.must_exist => Ok(()),
        _ if admin::find_or_allow_default(topics, &pop.group)?.is_some() => Ok(()),
        _ => admin::make_default_group(topics, tx, name),
    }
}

fn deliver(
    tx: &Transaction,
    pop: &Pop,
    mut popped: wire::Popped,
    selection: Selection,
    invisible: Duration,
) -> Response {
    popped.invisible_ms = invisible.as_millis() as u64;
    popped.invisible_until_ms = tx.now.wall_ms.saturating_add(popped.invisible_ms);
    let rest = Rest::Popped {
        topic: pop.group.topic.clone(),
        popped,
        issuer: tx.issuer(),
        isolates: pop.terms.isolates,
    };
    Response::Read(PendingRead { selection, rest })
}

fn group_is_full(group: &Group) -> Refusal {
    let (name, held, limit) = (&group.settings().name, group.in_flight(), group.settings().max_in_flight);
    Refusal::new(
        Code::GroupFull,
        format!("group {name:?} has {held} messages in flight; its limit, max_in_flight, is {limit}"),
    )
}
