//! Comparing the broker with the model, after every step.

use popq_protocol::wire::{BarrierCounts, Ending, Outcome};

use super::{
    World,
    model::{GROUPS, Job, State},
};
use crate::calls::SHOW;

impl World {
    pub(super) fn audit(&mut self) {
        self.model.pass_time(self.broker.now().wall_ms);
        self.ticks.audit(&mut self.broker, std::mem::take(&mut self.has_jumped), &mut self.met);
        self.audit_barriers();
        self.audit_counts();
        let (jobs, woken, met) = (&self.model.jobs, &self.broker.woken, &mut self.met);
        self.waits.retain(|&(ticket, id, group)| {
            let is_woken = woken.contains(&ticket);
            assert!(
                is_woken || matches!(jobs[&id].states[group], State::Waiting | State::Leased),
                "the wait for {id} sleeps on"
            );
            met.extend(is_woken.then_some("a wait is woken"));
            !is_woken
        });
    }

    pub(super) fn audit_fired(&mut self) {
        for message in self.broker.take_all("done") {
            let BarrierCounts { acked, dead, dropped, .. } =
                self.model.fire(&message.properties["popq.barrier"]);
            let body = str::from_utf8(&message.body).unwrap();
            for (name, count) in [("pending", 0), ("acked", acked), ("dead", dead), ("dropped", dropped)] {
                assert!(body.contains(&format!("\"{name}\":{count},")), "{body} has not {count} {name}");
            }
            self.met.insert("a barrier fires");
        }
    }

    fn audit_barriers(&mut self) {
        self.audit_fired();
        for (name, barrier) in &self.model.barriers {
            let (shown, wanted) =
                (self.broker.barrier(name, SHOW), barrier.fired.unwrap_or_else(|| self.model.counts(name)));
            assert_eq!(
                (shown.closed, shown.fired),
                (barrier.closed, barrier.fired.is_some()),
                "barrier {name}"
            );
            let counts = shown.counts.unwrap();
            assert!(shown.fired || !shown.closed || counts.pending > 0, "barrier {name} does not fire");
            let summed =
                |of: BarrierCounts| (of.acked, of.dead, of.dropped, of.pending + of.skipped + of.expired);
            assert_eq!(summed(counts), summed(wanted), "barrier {name}");
            let may_be_passed =
                self.model.members(name).filter(|job| job.may_be_passed(barrier.group)).count() as u64;
            assert!(shown.fired || counts.pending + may_be_passed >= wanted.pending, "barrier {name}");
        }
    }

    fn audit_counts(&mut self) {
        let count =
            |is_so: &dyn Fn(&Job) -> bool| self.model.jobs.values().filter(|job| is_so(job)).count() as u64;
        for (group, stats) in self.broker.all_stats("t").into_iter().enumerate() {
            let of = |state| count(&|job| job.states[group] == state);
            assert_eq!(
                [stats.acked, stats.dead, stats.dropped, stats.in_flight, stats.scheduled],
                [Ending::Acked, Ending::Dead, Ending::Dropped]
                    .map(|ending| of(State::Ended(ending)))
                    .into_iter()
                    .chain([of(State::Leased), count(&Job::is_scheduled)])
                    .collect::<Vec<_>>()[..],
                "{stats:?}"
            );
            let waiting = stats.ready + stats.unmatched + stats.blocked + stats.retrying;
            let in_queues = count(&|job| job.states[group] == State::Waiting && job.due_ms.is_none());
            assert_eq!(waiting + stats.skipped + stats.expired, in_queues + of(State::Passed), "{stats:?}");
            assert_eq!((stats.damaged, stats.stuck), (0, None));
        }
    }

    pub(super) fn audit_outcome(&mut self, id: u64, group: usize) {
        let (job, outcome) = (&self.model.jobs[&id], self.broker.outcome(GROUPS[group], id));
        let is_passed = |ending| {
            matches!(ending, Ending::Skipped | Ending::Expired) || (ending == Ending::Unknown && self.trims)
        };
        let fits = match (job.states[group], outcome.as_ref().map(Outcome::ending)) {
            (State::Waiting | State::Leased, None) => true,
            (State::Waiting, Some(ending)) => job.may_be_passed(group) && is_passed(ending),
            (State::Passed, Some(ending)) => is_passed(ending),
            (State::Ended(wanted), Some(Ending::Unknown)) => self.trims && wanted != Ending::Dead,
            // Of a scheduled message that is gone, only how it went at last is kept.
            (State::Ended(Ending::Dropped), Some(Ending::Cancelled)) => {
                job.states.contains(&State::Ended(Ending::Cancelled))
            }
            (State::Ended(wanted), Some(ending)) => {
                ending == wanted && outcome.as_ref().unwrap().result == job.results[group]
            }
            _ => false,
        };
        assert!(fits, "{id} is {:?} for group {group}, not {outcome:?}", job.states);
    }
}
