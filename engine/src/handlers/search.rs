//! The engine's part in a search: it says what to look at, and afterwards where the messages found are for a group.

use popq_protocol::wire::{self, Refusal, State, reply::Answer};

use super::admin;
use crate::{
    command::{Permit, Sift},
    group::Group,
    response::Target,
    rows::{OffsetRange, PartitionId, QueueId, StoreError, deferred},
    topic::Topic,
    topics::Topics,
    transaction::Transaction,
};

/// Finds what a search is about, for a caller that is admitted.
pub fn target(topics: &Topics, tx: &mut Transaction, permit: &Permit) -> Result<Option<Target>, Refusal> {
    let (topic, sift) = match permit {
        Permit::Read(topic) => (topics.named(topic)?, None),
        Permit::ReadStates(sift) => (topics.named(&sift.group.topic)?, Some(sift)),
        _ => return Ok(None),
    };
    let (queues, mut first) = (topic.queues(), 0);
    let is_unfinished =
        |state: &State| matches!(state, State::Ready | State::Blocked | State::InFlight | State::Retrying);
    if let Some(Sift { group, states }) = sift.map(|sift| &**sift)
        && let Some(group) = admin::find_or_allow_default(topics, group)?
        && !states.is_empty()
        && states.iter().all(is_unfinished)
    {
        first = queues.id_bound(tx);
        for (partition, _) in queues.partitions(None) {
            let unfinished = group.first_unfinished(&tx.rows, partition)?;
            first = first.min(queues.sequence_from(tx, partition, unfinished)?.unwrap_or(first));
        }
    }
    Ok(Some(Target {
        topic: topic.id(),
        queues: topic.settings().queues,
        indexes: topic.settings().indexes.clone(),
        has_had_keys: queues.has_had_keys(),
        sequences: first..queues.id_bound(tx),
    }))
}

pub fn sift(
    topics: &Topics,
    tx: &mut Transaction,
    sift: &Sift,
    mut found: wire::Found,
) -> Result<Answer, Refusal> {
    let (topic, group) =
        (topics.named(&sift.group.topic)?, admin::find_or_allow_default(topics, &sift.group)?);
    for stored in &mut found.messages {
        stored.state = state_of(topic, tx, group, stored)?.map(Into::into);
    }
    found.messages.retain(|stored| {
        stored.state.is_some() && (sift.states.is_empty() || sift.states.contains(&stored.state()))
    });
    Ok(Answer::Found(found))
}

/// Gives `None` if the message has moved or gone since it was found.
fn state_of(
    topic: &Topic,
    tx: &mut Transaction,
    group: Option<&Group>,
    stored: &wire::Stored,
) -> Result<Option<State>, StoreError> {
    let Some((queue, offset)) = stored.queue.zip(stored.offset) else {
        let state = tx.rows.get(&deferred::state(topic.id(), stored.id))?;
        return Ok(state.map(|state| super::show::deferred_state(group, &state)));
    };
    let Some(group) = group else { return Ok(Some(State::Ready)) };
    let priority = stored.message.as_ref().map_or(0, |message| message.priority as u8);
    let (queues, place) =
        (topic.queues(), OffsetRange::new(PartitionId { queue: QueueId(queue as u16), priority }, offset, 1));
    match queues.chunk_for(tx, group.id(), place) {
        Err(StoreError::Damaged(_)) => Ok(None),
        chunk => Ok(Some(group.inspect(queues).whereabouts(tx, stored.id, &*chunk?, place)?.state())),
    }
}
