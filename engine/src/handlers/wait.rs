//! Saying how messages have ended, or waiting until one has.

use popq_protocol::wire::{self, Refusal, reply::Answer};
use prost::Message as _;

use super::admin;
use crate::{
    command::Wait,
    response::Response,
    rows::index,
    topics::{GroupName, Topics},
    transaction::{Transaction, WaiterId},
};

/// An answer ends with the outcome that brings it to this size.
const ANSWER_BYTES: usize = 256 << 10;

pub fn wait(
    topics: &Topics,
    tx: &mut Transaction,
    wait: &Wait,
    waiter: Option<WaiterId>,
) -> Result<Response, Refusal> {
    let (mut answer, mut pending) = (wire::Outcomes::default(), Vec::new());
    for &id in &wait.ids {
        let Some(topic) = index::topic_of(&tx.rows, id)?.and_then(|topic| topics.get(topic)) else {
            answer.outcomes.push(wire::Outcome { id, ..Default::default() });
            continue;
        };
        let group = admin::find_or_allow_default(
            topics,
            &GroupName { topic: topic.name().into(), group: wait.group.clone() },
        )?;
        match topic.outcome(tx, id, group)? {
            Some(outcome) => answer.outcomes.push(outcome),
            None => pending.push((topic.id(), id)),
        }
        if answer.encoded_len() >= ANSWER_BYTES {
            break;
        }
    }
    Ok(match waiter.filter(|_| answer.outcomes.is_empty()) {
        Some(waiter) => {
            tx.endings.wait(waiter, pending);
            Response::Waiting(Answer::Outcomes(answer))
        }
        None => Response::Answer(Answer::Outcomes(answer)),
    })
}
