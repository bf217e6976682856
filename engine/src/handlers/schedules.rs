//! Setting, pausing, running, listing and deleting schedules.

use std::ops::Bound;

use popq_protocol::{
    limits,
    wire::{self, Code, Refusal, reply::Answer},
};
use prost::Message as _;

use super::send;
use crate::{
    access::{Caller, Right},
    calendar::Calendar,
    command::{Named, ScheduleAction, Send},
    rows::schedules::ScheduleRow,
    topic::{Batch, ScheduleEdit, Topic},
    topics::Topics,
    transaction::Transaction,
};

/// A page ends at either bound. Its rows are read a few at a time, since each may hold a body.
const PAGE_SCHEDULES: usize = 1024;
const PAGE_BYTES: usize = 512 << 10;
const READ_AT_ONCE: usize = 32;

pub fn act(
    topics: &mut Topics,
    tx: &mut Transaction,
    Named { topic, name }: &Named,
    action: ScheduleAction,
    caller: &Caller,
) -> Result<Answer, Refusal> {
    let (known, now_ms) = (
        topics.find(topic).map(|of| of.schedules().find(&tx.rows, name)).transpose()?.flatten(),
        tx.now.wall_ms,
    );
    let mut edit = match (known, &action) {
        (Some(row), _) => ScheduleEdit::of(row),
        (None, ScheduleAction::Set { .. }) => ScheduleEdit::new(name.clone()),
        (None, _) => {
            let topic = topics.named(topic)?.name();
            return Err(Refusal::new(Code::NotFound, format!("topic {topic:?} has no schedule {name:?}")));
        }
    };
    let mut runs_ms = Vec::new();
    match action {
        ScheduleAction::Set { settings, .. } if *settings == edit.row.settings => {}
        ScheduleAction::Set { settings, dry_run } => {
            let count = topics.find(topic).map_or(0, |of| of.schedules().count()) + u64::from(edit.is_new());
            limits::at_most("the number of schedules in the topic", count, limits::MAX_SCHEDULES)?;
            let calendar = Calendar::of(&settings)?;
            edit.set(*settings, &calendar, now_ms);
            if !dry_run {
                topics.create_missing(tx, [&**topic])?;
                topics.edit_named(tx, topic)?.schedules_mut().store(tx, &edit);
            }
        }
        ScheduleAction::SetPaused(paused) => {
            edit.set_paused(paused, &Calendar::of(&edit.row.settings)?, now_ms);
            topics.edit_named(tx, topic)?.schedules_mut().store(tx, &edit);
        }
        ScheduleAction::Run => {
            let sent = send::store(
                topics,
                tx,
                &Send { topic: topic.clone(), batch: Batch::of(vec![edit.message(now_ms)]) },
            )?;
            edit.note_run(now_ms, sent.first_id);
            topics.edit_named(tx, topic)?.schedules_mut().store(tx, &edit);
        }
        ScheduleAction::Delete => {
            topics.edit_named(tx, topic)?.schedules_mut().delete(tx, &edit);
            edit.row.next_ms = None;
        }
        ScheduleAction::NextRuns { after_ms, count } => {
            let (calendar, anchor_ms) =
                (Calendar::of(&edit.row.settings)?, edit.row.next_ms.unwrap_or(now_ms));
            let first = calendar.after(after_ms.unwrap_or(now_ms), anchor_ms);
            runs_ms.extend(std::iter::successors(first, |&ms| calendar.after(ms, anchor_ms)).take(count));
        }
    }
    Ok(Answer::Schedules(wire::Schedules {
        schedules: vec![info(topic, edit.row, caller)],
        next: None,
        runs_ms,
    }))
}

/// A page ends after `TOPIC NAME`.
pub fn list(
    topics: &Topics,
    tx: &Transaction,
    only: Option<&str>,
    after: &str,
    caller: &Caller,
) -> Result<Answer, Refusal> {
    let (first_topic, first_after) = after.split_once(' ').unwrap_or_default();
    let chosen: Box<dyn Iterator<Item = &Topic>> = match only {
        Some(name) => Box::new([topics.named(name)?].into_iter()),
        None => Box::new(topics.from(Bound::Included(first_topic))),
    };
    let (mut page, mut bytes) = (wire::Schedules::default(), 0);
    for topic in
        chosen.filter(|topic| topic.schedules().count() > 0 && caller.may(Right::Monitor, topic.name()))
    {
        let mut after = if topic.name() == first_topic { first_after.to_owned() } else { String::new() };
        while let rows @ [_, ..] = &topic.schedules().page(&tx.rows, &after, READ_AT_ONCE)?[..] {
            for row in rows {
                (after, bytes) = (row.name.clone(), bytes + row.encoded_len());
                page.schedules.push(info(topic.name(), row.clone(), caller));
                if bytes >= PAGE_BYTES || page.schedules.len() == PAGE_SCHEDULES {
                    return Ok(Answer::Schedules(wire::Schedules {
                        next: Some(format!("{} {after}", topic.name())),
                        ..page
                    }));
                }
            }
        }
    }
    Ok(Answer::Schedules(page))
}

fn info(topic: &str, row: ScheduleRow, caller: &Caller) -> wire::ScheduleInfo {
    let ScheduleRow { name, mut settings, paused, next_ms, last_ms, last_id, runs, skipped, missed, .. } =
        row;
    settings.message.take_if(|_| !caller.may(Right::Pop, topic));
    wire::ScheduleInfo {
        topic: topic.into(),
        name,
        settings: Some(settings),
        paused,
        next_ms,
        last_ms,
        last_id,
        runs,
        skipped,
        missed,
    }
}
