//! Listing, redriving and purging dead letters, a page at a time.

use popq_protocol::wire::{self, Refusal, reply::Answer};

use super::admin::check_no_seek_is_counting;
use crate::{
    group::{LetterPage, LetterQuery, Selection},
    response::{PendingRead, Response, Rest},
    rows::{
        StoreError,
        dead::{DeadLetter, RemovedLetter},
    },
    topics::{GroupName, Topics},
    transaction::Transaction,
};

pub fn list(
    topics: &Topics,
    tx: &mut Transaction,
    name: &GroupName,
    query: &LetterQuery,
    with_messages: bool,
) -> Result<Response, Refusal> {
    let (topic, group) = topics.group_named(name)?;
    let mut page = group.dead_letters().page(topic.queues(), tx, query)?;
    if !with_messages {
        return Ok(Response::Answer(Answer::DeadPage(wire_page(page, listed))));
    }
    let (mut selection, mut fitting) = (Selection::default(), 0);
    for (_, DeadLetter { place, error, .. }) in &page.letters {
        selection.add_weight(error.len());
        match topic.queues().chunk_for(tx, group.id(), *place) {
            Ok(chunk) if selection.add(&chunk, *place, fitting) == 0 => break,
            Ok(_) | Err(StoreError::Damaged(_)) => fitting += 1,
            Err(error) => return Err(error.into()),
        }
    }
    page.truncate(fitting.into());
    Ok(Response::Read(PendingRead { selection, rest: Rest::DeadPage(wire_page(page, listed)) }))
}

pub fn redrive(
    topics: &mut Topics,
    tx: &mut Transaction,
    name: &GroupName,
    query: &LetterQuery,
) -> Result<Answer, Refusal> {
    let (queues, group) = topics.edit_group_named(tx, name)?;
    let mut page = group.dead_letters().page(queues, tx, query)?;
    check_no_seek_is_counting(group)?;
    group.redrive(queues, tx, &mut page)?;
    Ok(Answer::DeadPage(wire_page(page, id_only)))
}

pub fn purge(
    topics: &mut Topics,
    tx: &mut Transaction,
    name: &GroupName,
    query: &LetterQuery,
) -> Result<Answer, Refusal> {
    let (queues, group) = topics.edit_group_named(tx, name)?;
    let page = group.dead_letters().page(queues, tx, query)?;
    for (id, letter) in &page.letters {
        group.dead_letters_mut().end(queues, tx, *id, letter.place, &RemovedLetter::default());
    }
    Ok(Answer::DeadPage(wire_page(page, id_only)))
}

fn wire_page(
    LetterPage { letters, rest, as_of }: LetterPage,
    show: fn((u64, DeadLetter)) -> wire::DeadLetter,
) -> wire::DeadPage {
    let next = (!rest.is_empty()).then_some(wire::DeadCursor { start: rest.start, end: rest.end });
    wire::DeadPage { letters: letters.into_iter().map(show).collect(), next, as_of: Some(as_of) }
}

fn listed(
    (id, DeadLetter { place, error, died_at_ms, sent_at_ms, .. }): (u64, DeadLetter),
) -> wire::DeadLetter {
    wire::DeadLetter {
        id,
        attempts: place.attempt,
        error,
        queue: place.queue,
        sent_at_ms,
        died_at_ms,
        message: None,
    }
}

fn id_only((id, _): (u64, DeadLetter)) -> wire::DeadLetter {
    wire::DeadLetter { id, ..Default::default() }
}
