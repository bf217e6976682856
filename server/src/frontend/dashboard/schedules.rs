//! Listing schedules a page at a time, and acting on one.

use popq_engine::{Caller, Right};
use popq_protocol::wire::{self, request::Call, schedule};
use serde::{Deserialize, Serialize};

use super::{
    extract::{Answer, Parameters, Payload, SignedIn, json},
    views::{Done, id_text},
};
use crate::clock::wall_ms;

const MOST_SCHEDULES: usize = 100;

#[derive(Deserialize)]
pub struct Listing {
    topic: Option<String>,
    /// The `next` of the page before.
    #[serde(default)]
    after: String,
}

#[derive(Serialize)]
struct Schedules {
    now_ms: u64,
    schedules: Vec<Schedule>,
    next: Option<String>,
}

#[derive(Serialize)]
struct Schedule {
    topic: String,
    name: String,
    cron: Option<String>,
    zone: Option<String>,
    every_ms: Option<u64>,
    allows_overlap: bool,
    paused: bool,
    next_ms: Option<u64>,
    last_ms: Option<u64>,
    last_id: Option<String>,
    runs: u64,
    skipped: u64,
    missed: u64,
    may_read: bool,
    may_manage: bool,
}

impl Schedule {
    fn new(of: wire::ScheduleInfo, caller: &Caller) -> Self {
        let wire::ScheduleSettings { cron, zone, every_ms, allows_overlap, .. } =
            of.settings.unwrap_or_default();
        Self {
            may_read: caller.may(Right::Pop, &of.topic),
            may_manage: caller.may(Right::Manage, &of.topic),
            topic: of.topic,
            name: of.name,
            cron,
            zone,
            every_ms,
            allows_overlap,
            paused: of.paused,
            next_ms: of.next_ms,
            last_ms: of.last_ms,
            last_id: of.last_id.map(id_text),
            runs: of.runs,
            skipped: of.skipped,
            missed: of.missed,
        }
    }
}

pub async fn list(
    SignedIn(mut calls): SignedIn,
    Parameters(Listing { topic, after }): Parameters<Listing>,
) -> Answer {
    let list = Call::ListSchedules(wire::ListSchedules { topic, after });
    let mut page: wire::Schedules = calls.call(list).await?;
    // The engine's page is too long to draw every second. A shorter one ends as the engine's would.
    if page.schedules.len() > MOST_SCHEDULES {
        page.schedules.truncate(MOST_SCHEDULES);
        page.next = page.schedules.last().map(|last| format!("{} {}", last.topic, last.name));
    }
    let schedules = page.schedules.into_iter().map(|info| Schedule::new(info, calls.caller())).collect();
    json(calls, &Schedules { now_ms: wall_ms(), schedules, next: page.next })
}

#[derive(Deserialize)]
pub struct Order {
    topic: String,
    name: String,
    action: Action,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Pause,
    Resume,
    Run,
    Delete,
}

pub async fn act(
    SignedIn(mut calls): SignedIn,
    Payload(Order { topic, name, action }): Payload<Order>,
) -> Answer {
    let action = Some(match action {
        Action::Pause => schedule::Action::Pause(wire::Act {}),
        Action::Resume => schedule::Action::Resume(wire::Act {}),
        Action::Run => schedule::Action::Run(wire::Act {}),
        Action::Delete => schedule::Action::Delete(wire::Act {}),
    });
    let call = Call::Schedule(Box::new(wire::Schedule { topic, name, action }));
    calls.once::<wire::Schedules>(0, call).await?;
    json(calls, &Done {})
}
