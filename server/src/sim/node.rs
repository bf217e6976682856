//! One simulated broker. Its caller plays the clock, the disk and the clients.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use popq_protocol::wire::{Refusal, reply::Answer, request::Call};

use super::{GRACE, MemoryStore};
use crate::{
    broker::{Bodies, Pipeline},
    engine::{Caller, Command, Engine, Now, Response, Rules, Tick, WaiterId},
    store::{Commit, Committer, Rows, Space, keys::RequestId},
};

/// Small, so that headers and bodies are read back from rows too.
const CACHE_BYTES: usize = 4 << 10;

/// `None`: the pop waits.
pub type Reply = Result<Option<Answer>, Refusal>;

pub struct Sim {
    pub store: Arc<MemoryStore>,
    pub rules: Rules,
    /// How long the broker has been up, over all its starts.
    pub uptime: Duration,
    /// The wall clock less the uptime.
    pub wall_offset_ms: i64,
    /// By ticket, in the order in which they were given.
    pub replies: Vec<(u64, Reply)>,
    /// A waiter has the number of its pop's ticket.
    pub woken: BTreeSet<u64>,
    pub commits: u64,
    /// Who makes the next calls.
    pub caller: Caller,
    pipeline: Pipeline<u64>,
    bodies: Bodies,
    /// The uptime and the broker's clock at the last start.
    started: (Duration, Tick),
    syncing: Option<Arc<Commit>>,
    next_wake: Option<Tick>,
    tickets: u64,
}

impl Sim {
    pub fn new() -> Self {
        let rules = Rules {
            auto_create: true,
            max_body_bytes: 4 << 20,
            revive_grace: GRACE,
            header_cache_bytes: CACHE_BYTES,
        };
        Self::start(Arc::default(), rules, Duration::ZERO, 1_800_000_000_000)
    }

    fn start(store: Arc<MemoryStore>, rules: Rules, uptime: Duration, wall_offset_ms: i64) -> Self {
        let wall_ms = (uptime.as_millis() as u64).saturating_add_signed(wall_offset_ms);
        let engine = Engine::load(store.clone(), rules.clone(), wall_ms, wall_ms).unwrap();
        let mut sim = Self {
            started: (uptime, engine.saved_clock()),
            pipeline: Pipeline::new(engine, false),
            bodies: Bodies::new(store.clone(), CACHE_BYTES),
            store,
            rules,
            uptime,
            wall_offset_ms,
            replies: Vec::new(),
            woken: BTreeSet::new(),
            commits: 0,
            caller: Caller { client: "a client".into(), token: None, pass: None, makes_topics: true },
            syncing: None,
            next_wake: None,
            tickets: 0,
        };
        sim.step();
        sim
    }

    /// Loses all that is not written, and starts again after being down for `down`.
    /// Gives the tickets that were not answered.
    pub fn crash(&mut self, down: Duration) -> Vec<u64> {
        let wall_offset_ms = self.wall_offset_ms + down.as_millis() as i64;
        let restarted = Self::start(self.store.clone(), self.rules.clone(), self.uptime, wall_offset_ms);
        let old = std::mem::replace(self, restarted);
        (self.tickets, self.commits, self.replies) = (old.tickets, old.commits, old.replies);
        old.pipeline.fail()
    }

    pub fn now(&self) -> Now {
        let wall_ms = (self.uptime.as_millis() as u64).saturating_add_signed(self.wall_offset_ms);
        Now { tick: self.started.1 + (self.uptime - self.started.0), wall_ms }
    }

    /// It is applied at the next step.
    pub fn submit(&mut self, call: Call, request: Option<RequestId>) -> u64 {
        self.tickets += 1;
        let waiter = matches!(&call, Call::Pop(pop) if pop.wait_ms > 0).then_some(WaiterId(self.tickets));
        self.pipeline.submit(Command { call, request, waiter, caller: self.caller.clone() }, self.tickets);
        self.tickets
    }

    pub fn set_space(&mut self, space: Space) {
        self.pipeline.set_space(space, self.now().tick);
    }

    pub fn stop_waiting(&mut self, ticket: u64) {
        self.pipeline.stop_waiting(WaiterId(ticket));
    }

    pub fn step(&mut self) {
        let step = self.pipeline.step(self.now());
        if let Some(commit) = step.commit {
            assert!(self.syncing.replace(commit).is_none(), "two commits sync at once");
        }
        self.next_wake = step.next;
        self.woken.extend(step.woken.iter().map(|waiter| waiter.0));
        for (ticket, response) in step.answers {
            let reply = response.and_then(|response| match response {
                Response::Answer(answer) => Ok(Some(answer)),
                Response::Unread(unread) => {
                    let bodies = self.bodies.fill(unread.runs(), &self.bodies.slots(unread.runs()))?;
                    let read = unread.answer(bodies.as_deref())?;
                    read.rejects.map(|rejects| self.submit(Call::Settle(rejects), None));
                    Ok(Some(read.answer))
                }
                Response::Query(query) => Ok(Some(query.run(&Rows::new(self.store.clone()))?)),
                Response::Backup(_) => Ok(Some(Answer::BackedUp(Default::default()))),
                Response::Cluster(_) => Ok(Some(Answer::Nodes(Default::default()))),
                Response::SignIn => Ok(Some(Answer::Link(Default::default()))),
                Response::Waiting(_) => Ok(None),
            });
            self.replies.push((ticket, reply));
        }
    }

    pub fn is_syncing(&self) -> bool {
        self.syncing.is_some()
    }

    /// The disk stores the commit, but has not yet said so.
    pub fn write(&mut self) {
        let commit = self.syncing.as_ref().expect("a commit is syncing");
        self.store.commit(commit).unwrap();
        self.bodies.remember(commit);
    }

    pub fn write_and_confirm(&mut self) {
        self.write();
        self.syncing = None;
        self.commits += 1;
        self.pipeline.confirm(self.now().tick);
        self.step();
    }

    /// The uptime at which the broker wants its next step.
    pub fn next_wake(&self) -> Option<Duration> {
        self.next_wake.map(|wake| self.uptime + wake.since(self.now().tick))
    }

    /// Lets time pass, on a disk that syncs in no time.
    pub fn advance(&mut self, time: Duration) {
        let until = self.uptime + time;
        self.step();
        for _ in 0..10_000_000 {
            if self.is_syncing() {
                self.write_and_confirm();
            } else if let Some(wake) = self.next_wake().filter(|&wake| wake <= until) {
                self.uptime = wake;
                self.step();
            } else {
                self.uptime = until;
                return;
            }
        }
        panic!("the broker never rests");
    }

    /// Time passes, and the broker does not run.
    pub fn freeze(&mut self, time: Duration) {
        self.uptime += time;
    }
}
