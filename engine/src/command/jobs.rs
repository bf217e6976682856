//! Turning the calls about drops, waits, barriers and schedules into commands.

use std::sync::Arc;

use popq_protocol::{
    DEFAULT_GROUP, limits, quoted,
    wire::{self, Code, Refusal, barrier, schedule},
};

use super::{
    names::{group_or_default, topic_name},
    send::origin,
    types::{Action, BarrierAction, DropMessages, Named, ScheduleAction, Wait},
};
use crate::{calendar::Calendar, filter::Filter};

fn unsupported(what: &str) -> Refusal {
    Refusal::new(Code::Unsupported, format!("this broker cannot do that with a {what}"))
}

fn named(kind: &str, topic: String, name: String) -> Result<Named, Refusal> {
    let topic = topic_name(topic)?;
    limits::name(kind, &name).map(|()| Named { topic, name })
}

pub fn drop(call: wire::DropMessages) -> Result<Action, Refusal> {
    let wire::DropMessages {
        topic,
        group,
        ids,
        key,
        properties,
        tags,
        filter,
        dry_run,
        newly_unmatched,
        cursor,
    } = call;
    limits::at_most("the number of ids in one request", ids.len(), limits::MAX_DROP_IDS)?;
    let labels = wire::Message { key, properties, ..Default::default() };
    limits::message(&labels.view(), 0, 0)?;
    Ok(Action::Drop(Box::new(DropMessages {
        group: group_or_default(topic, group)?,
        ids,
        key: labels.key,
        properties: labels.properties,
        filter: Filter::new(tags, &filter)?.map(Arc::new),
        newly_unmatched,
        dry_run,
        cursor,
    })))
}

pub fn wait(wire::Wait { ids, group, wait_ms }: wire::Wait) -> Result<Action, Refusal> {
    limits::one_to("the number of ids in one wait", ids.len() as u64, limits::MAX_WAIT_IDS as u64)?;
    limits::wait(wait_ms)?;
    let group = group.unwrap_or_else(|| DEFAULT_GROUP.into());
    limits::name("group", &group).map(|()| Action::Wait(Wait { ids, group }))
}

pub fn barrier(wire::Barrier { topic, name, action }: wire::Barrier) -> Result<Action, Refusal> {
    let action = match action.ok_or_else(|| unsupported("barrier"))? {
        barrier::Action::Create(wire::CreateBarrier { then, group }) => BarrierAction::Create {
            group: group_or_default(topic.clone(), group)?.group,
            then: topic_name(then)?,
        },
        barrier::Action::Close(_) => BarrierAction::Close,
        barrier::Action::Show(_) => BarrierAction::Show,
        barrier::Action::Delete(_) => BarrierAction::Delete,
    };
    Ok(Action::Barrier(named("barrier", topic, name)?, action))
}

pub fn schedule(call: wire::Schedule, max_body_bytes: usize, wall_ms: u64) -> Result<Action, Refusal> {
    let name = named("schedule", call.topic, call.name)?;
    let action = match call.action.ok_or_else(|| unsupported("schedule"))? {
        schedule::Action::Set(set) => {
            let wire::SetSchedule { settings, dry_run } = *set;
            let settings = schedule_settings(settings.unwrap_or_default(), max_body_bytes, wall_ms)?;
            ScheduleAction::Set { settings: settings.into(), dry_run }
        }
        schedule::Action::Pause(_) => ScheduleAction::SetPaused(true),
        schedule::Action::Resume(_) => ScheduleAction::SetPaused(false),
        schedule::Action::Run(_) => ScheduleAction::Run,
        schedule::Action::Delete(_) => ScheduleAction::Delete,
        schedule::Action::NextRuns(wire::NextRuns { after_ms, count }) => {
            limits::one_to("the number of runs to list", count.into(), limits::MAX_NEXT_RUNS)?;
            ScheduleAction::NextRuns { after_ms, count: count as usize }
        }
    };
    Ok(Action::Schedule(name, action))
}

/// Gives the settings in one spelling, so that the same schedule is equal.
fn schedule_settings(
    mut settings: wire::ScheduleSettings,
    max_body_bytes: usize,
    wall_ms: u64,
) -> Result<wire::ScheduleSettings, Refusal> {
    let invalid = |message: &str| Err(Refusal::new(Code::Invalid, message));
    let calendar = Calendar::of(&settings)?;
    if calendar.after(wall_ms, wall_ms).is_none() {
        return invalid(&format!("the cron expression {} is never due", quoted(settings.cron())));
    }
    settings.zone = calendar.zone().map(str::to_owned);
    settings.cron = settings.cron.map(|cron| Vec::from_iter(cron.split_whitespace()).join(" "));

    let message = settings.message.get_or_insert_default();
    if message.due.is_some() || message.hold || message.dedup_id.is_some() || message.barrier.is_some() {
        return invalid(
            "a schedule's message cannot have a delay, a debounce, a hold, a dedup id or a barrier",
        );
    }
    message.properties.retain(|name, _| !name.starts_with(origin::PREFIX));
    limits::message(&message.view(), max_body_bytes.min(limits::MAX_SCHEDULE_BODY_BYTES), wall_ms)?;
    if !message.view().is_intact() {
        return invalid("the body does not match its checksum");
    }
    message.checksum = Some(message.view().body_checksum());
    Ok(settings)
}
