//! What a user may expect of the messages of one topic, and of its barriers. It shares no code with the engine.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use popq_protocol::wire::{self, BarrierCounts, Ending, due::When};

/// The kinds of event that a run has met.
pub type Met = BTreeSet<&'static str>;

/// The second group takes only the tags `a` and `b`.
pub const GROUPS: [&str; 2] = ["default", "picky"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Waiting,
    Leased,
    Ended(Ending),
    /// It was skipped or has expired.
    Passed,
}

pub struct Job {
    pub message: wire::Message,
    /// It has this until it has become ready.
    pub due_ms: Option<u64>,
    debounced_since_ms: Option<u64>,
    pub barrier: Option<String>,
    pub states: [State; 2],
    /// Whether its ttl still applies.
    pub is_fresh: [bool; 2],
    pub results: [Option<Bytes>; 2],
}

#[derive(Default)]
pub struct Barrier {
    pub group: usize,
    pub closed: bool,
    /// Its counts when it fired.
    pub fired: Option<BarrierCounts>,
}

pub struct Lease {
    pub id: u64,
    pub group: usize,
    pub receipt: Bytes,
}

#[derive(Default)]
pub struct Model {
    pub jobs: BTreeMap<u64, Job>,
    pub barriers: BTreeMap<String, Barrier>,
    /// The leases that the broker holds, those of dropped messages too.
    pub leases: Vec<Lease>,
}

impl Job {
    /// Whether the group may have passed over it without a word.
    pub fn may_be_passed(&self, group: usize) -> bool {
        let is_refused = group == 1 && !["a", "b"].contains(&self.message.tag());
        let may_expire = self.message.ttl_ms.is_some() && self.is_fresh[group];
        self.states[group] == State::Waiting && self.due_ms.is_none() && (is_refused || may_expire)
    }

    /// Whether it is scheduled, and some group still wants it.
    pub fn is_scheduled(&self) -> bool {
        self.due_ms.is_some() && self.states.contains(&State::Waiting)
    }

    pub fn cancel(&mut self) {
        let waiting = self.states.iter_mut().filter(|state| **state == State::Waiting);
        waiting.for_each(|state| *state = State::Ended(Ending::Cancelled));
    }
}

impl Model {
    /// Adds a message, and gives the one that it must replace.
    pub fn send(
        &mut self,
        id: u64,
        message: wire::Message,
        barrier: Option<String>,
        now_ms: u64,
    ) -> Option<u64> {
        let (mut replaced, mut since_ms) = (None, None);
        let due_ms = message.due.and_then(|due| due.when).map(|when| match when {
            When::Debounce(wire::Debounce { delay_ms, max_ms }) => {
                let is_rival = |job: &Job| {
                    job.is_scheduled() && job.debounced_since_ms.is_some() && job.message.key == message.key
                };
                since_ms = Some(now_ms);
                if let Some((&id, old)) = self.jobs.iter_mut().find(|(_, job)| is_rival(job)) {
                    old.cancel();
                    (replaced, since_ms) = (Some(id), old.debounced_since_ms);
                }
                (now_ms + delay_ms)
                    .min(max_ms.zip(since_ms).map_or(u64::MAX, |(max_ms, since_ms)| since_ms + max_ms))
            }
            When::DelayMs(delay_ms) => now_ms + delay_ms,
            other => panic!("the workload sends no {other:?}"),
        });
        let job = Job {
            message,
            due_ms: due_ms.filter(|&due_ms| due_ms > now_ms),
            debounced_since_ms: since_ms,
            barrier,
            states: [State::Waiting; 2],
            is_fresh: [true; 2],
            results: [None, None],
        };
        assert!(self.jobs.insert(id, job).is_none());
        replaced
    }

    /// The broker has had time for all that was due before now.
    pub fn pass_time(&mut self, now_ms: u64) {
        let scheduled = self.jobs.values_mut().filter(|job| job.is_scheduled());
        scheduled.for_each(|job| _ = job.due_ms.take_if(|due_ms| *due_ms < now_ms));
    }

    pub fn lease(&mut self, group: usize, delivery: &wire::Delivery) {
        let (id, key) = (delivery.id, &delivery.message.key);
        // The first group keeps its keys in order, so a key is busy until even a dropped lease has ended.
        let has_key = |lease: &Lease| lease.group == 0 && self.jobs[&lease.id].message.key == *key;
        assert!(group == 1 || key.is_none() || !self.leases.iter().any(has_key), "the key of {id} is busy");
        let job = self.jobs.get_mut(&id).unwrap();
        assert_eq!((job.states[group], job.due_ms), (State::Waiting, None), "{id} is delivered");
        (job.states[group], job.is_fresh[group]) = (State::Leased, false);
        self.leases.push(Lease { id, group, receipt: delivery.receipt.clone() });
    }

    /// Checks what a drop has found against the messages that it `chooses`.
    pub fn drop(
        &mut self,
        group: usize,
        found: &[u64],
        is_dry_run: bool,
        chooses: impl Fn(u64, &Job) -> bool,
    ) {
        assert_eq!(BTreeSet::from_iter(found).len(), found.len(), "a message is dropped twice");
        assert!(found.iter().all(|id| self.jobs.contains_key(id)));
        for (&id, job) in &mut self.jobs {
            let is_wanted = matches!(job.states[group], State::Waiting | State::Leased) && chooses(id, job);
            let is_found = found.contains(&id);
            assert!(
                is_found == is_wanted || (is_wanted && job.may_be_passed(group)),
                "{id} is {:?}",
                job.states
            );
            if is_found && !is_dry_run {
                job.states[group] = State::Ended(Ending::Dropped);
            }
        }
    }

    /// The counts of a barrier. The messages that may have been passed over are pending, and those that were are skipped.
    pub fn counts(&self, name: &str) -> BarrierCounts {
        let mut counts = BarrierCounts::default();
        for job in self.members(name) {
            *match job.states[self.barriers[name].group] {
                State::Waiting | State::Leased => &mut counts.pending,
                State::Ended(Ending::Acked) => &mut counts.acked,
                State::Ended(Ending::Dead) => &mut counts.dead,
                State::Ended(_) => &mut counts.dropped,
                State::Passed => &mut counts.skipped,
            } += 1;
        }
        counts
    }

    pub fn members(&self, name: &str) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(move |job| job.barrier.as_deref() == Some(name))
    }

    /// The barrier has sent its message, so every one of its own must have ended.
    pub fn fire(&mut self, name: &str) -> BarrierCounts {
        let Barrier { group, closed, fired } = self.barriers[name];
        assert!(closed && fired.is_none(), "barrier {name} fires");
        let members = self.jobs.values_mut().filter(|job| job.barrier.as_deref() == Some(name));
        members.filter(|job| job.may_be_passed(group)).for_each(|job| job.states[group] = State::Passed);
        let counts = self.counts(name);
        assert_eq!(counts.pending, 0, "barrier {name} fires too soon");
        *self.barriers.get_mut(name).unwrap().fired.insert(counts)
    }
}
