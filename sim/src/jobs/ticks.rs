//! One schedule that is due at every even second, and what a user may expect of it.

use popq_protocol::wire::{self, Act, schedule::Action};

use super::model::Met;
use crate::{
    calls::{ACK, cron, on_schedule, pop, receipts, set_schedule, settle},
    node::Sim,
    time::secs,
};

const EVERY_MS: u64 = 2000;

#[derive(Default)]
pub struct Ticks {
    allows_overlap: bool,
    /// A schedule that is paused has no next time.
    next_ms: Option<u64>,
    /// How many due times have passed, and the last of them.
    passed: u64,
    passed_ms: u64,
    /// The due times of the messages that have come.
    seen: Vec<String>,
    unfinished: Vec<wire::Delivery>,
    missed: u64,
}

impl Ticks {
    pub fn start(broker: &mut Sim, allows_overlap: bool) -> Self {
        let mut ticks = Self { allows_overlap, ..Self::default() };
        broker.call(ticks.set());
        ticks.resume(broker.now().wall_ms);
        ticks
    }

    /// As at every deploy, this must change nothing.
    pub fn set(&self) -> wire::request::Call {
        set_schedule(
            "ticks",
            "even",
            wire::ScheduleSettings { allows_overlap: self.allows_overlap, ..cron("*/2 * * * * *") },
        )
    }

    pub fn toggle_pause(&mut self, now_ms: u64) -> wire::request::Call {
        let is_running = self.next_ms.take().is_some();
        if !is_running {
            self.resume(now_ms);
        }
        on_schedule("ticks", "even", if is_running { Action::Pause(Act {}) } else { Action::Resume(Act {}) })
    }

    fn resume(&mut self, now_ms: u64) {
        self.next_ms = Some((now_ms.max(self.passed_ms) / EVERY_MS + 1) * EVERY_MS);
    }

    pub fn finish(&mut self, broker: &mut Sim) {
        broker.call(settle(ACK, receipts(&std::mem::take(&mut self.unfinished))));
    }

    /// `has_jumped` says that time has passed in which the broker did not run.
    pub fn audit(&mut self, broker: &mut Sim, has_jumped: bool, met: &mut Met) {
        let (now_ms, mut newly_due) = (broker.now().wall_ms, 0);
        while let Some(due_ms) = self.next_ms.filter(|&due_ms| due_ms < now_ms) {
            (self.next_ms, self.passed_ms, newly_due) = (Some(due_ms + EVERY_MS), due_ms, newly_due + 1);
        }
        self.passed += newly_due;
        let new = broker.pop_with(wire::Pop { topic: "ticks".into(), ..pop(4096, secs(40_000)) });
        for delivery in &new {
            let (properties, second) = (&delivery.message.properties, 17..19);
            let due_at = &properties["popq.due_at"];
            assert!(due_at.ends_with(".000Z") && due_at[second].parse::<u64>().unwrap() % 2 == 0, "{due_at}");
            assert!(self.seen.last().is_none_or(|last| last < due_at), "{due_at} has come before");
            assert_eq!(properties["popq.schedule"], "even");
            self.seen.push(due_at.clone());
        }
        let info = broker.schedules().remove(0);
        let newly_missed = info.missed - std::mem::replace(&mut self.missed, info.missed);
        assert!(newly_missed == 0 || has_jumped);
        let may_run = match self.allows_overlap {
            true => newly_due - newly_missed,
            false => u64::from(newly_due > 0 && self.unfinished.is_empty()),
        };
        assert_eq!(new.len() as u64, may_run);
        assert_eq!(
            (info.runs, info.runs + info.skipped + info.missed),
            (self.seen.len() as u64, self.passed)
        );
        assert_eq!(info.next_ms, self.next_ms);
        met.extend(
            (info.skipped > 0)
                .then_some("a run is left out")
                .into_iter()
                .chain((info.missed > 0).then_some("a run is missed")),
        );
        met.extend((now_ms < self.passed_ms).then_some("the clock is before a run that was made"));
        self.unfinished.extend(new);
    }
}
