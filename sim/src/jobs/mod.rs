//! Random drops, debounces, results, barriers and runs of a schedule, through crashes and steps of the clock.
//!
//! The engine takes one command at a time, so a race is two calls in either order, or a call and a time that falls due.
//! The workload makes one call at a time, and so its model can be exact. Any call may meet a crash, and is then repeated.

mod audit;
mod model;
mod ticks;

use std::time::Duration;

use model::{GROUPS, Met, Model, State};
use popq_engine::rows::RequestId;
use popq_protocol::wire::{
    self, Code, Ending, PutMode, Refusal, Status, reply::Answer, request::Call, settlement::Action,
};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng, seq::IteratorRandom};
use ticks::Ticks;

use crate::{
    calls::*,
    node::Sim,
    time::{ms, secs},
};

const STEPS: usize = 400;
/// No lease runs out within a run.
const INVISIBLE: Duration = secs(40_000);

struct World {
    random: ChaCha8Rng,
    broker: Sim,
    model: Model,
    ticks: Ticks,
    /// Whether the topic keeps no finished message.
    trims: bool,
    /// The ticket of each wait that sleeps, with its message and group.
    waits: Vec<(u64, u64, usize)>,
    /// Whether time has passed without the broker since the last audit.
    has_jumped: bool,
    requests: u128,
    met: Met,
}

pub fn run(seed: u64) -> Met {
    let mut world = World::new(seed);
    for _ in 0..STEPS {
        world.step();
        world.audit();
    }
    world.drain();
    world.met
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut random, mut broker, trims) = (ChaCha8Rng::seed_from_u64(seed), Sim::new(), seed % 2 == 1);
        let settings = wire::TopicSettings {
            queues: Some(random.random_range(1..3)),
            retention_ms: trims.then_some(0),
            ..Default::default()
        };
        broker.call(set_topic("t", settings));
        let patient = wire::GroupSettings { max_attempts: Some(0), ..Default::default() };
        let picky = wire::GroupSettings {
            tags: names(&["a", "b"]),
            fair: Some(random.random()),
            per_key: Some(per_key(wire::KeyMode::Limited, 2)),
            ..patient.clone()
        };
        for (group, settings) in GROUPS.into_iter().zip([patient, picky]) {
            broker.call(put_group("t", group, PutMode::Create, settings));
        }
        let ticks = Ticks::start(&mut broker, random.random());
        let (model, waits, met) = Default::default();
        Self { random, broker, model, ticks, trims, waits, has_jumped: false, requests: 0, met }
    }

    fn step(&mut self) {
        let group = self.random.random_range(0..2);
        match self.random.random_range(0..100) {
            0..17 => self.send(),
            17..32 => _ = self.pop(group),
            32..56 => self.settle(),
            56..63 => self.drop(group),
            63..66 => self.redrive(group),
            66..68 => self.cancel(),
            68..73 => self.create_or_close(group),
            73..80 => self.wait(group),
            80..83 => self.ticks.finish(&mut self.broker),
            83..86 => {
                let call = if self.chance(0.2) {
                    self.ticks.set()
                } else {
                    self.ticks.toggle_pause(self.broker.now().wall_ms)
                };
                self.call(call).unwrap();
            }
            86..95 => self.broker.advance(ms(self.random.random_range(1..1500))),
            _ => self.jump(),
        }
    }

    fn chance(&mut self, chance: f64) -> bool {
        self.random.random_bool(chance)
    }

    fn crash(&mut self, down: Duration) {
        self.broker.crash(down);
        self.waits.clear();
    }

    /// The first try may be lost in a crash, before or after its commit is written, or only its answer may be.
    fn call(&mut self, call: Call) -> Result<Answer, Refusal> {
        self.requests += 1;
        let id = Some(RequestId { number: self.requests, turn: 0 });
        if self.chance(0.15) {
            let ticket = self.broker.submit(call.clone(), id);
            self.broker.step();
            match self.random.random_range(0..3) {
                0 => drop(self.broker.reply_to(ticket)),
                1 if self.broker.is_syncing() => {
                    self.broker.write();
                    self.crash(Duration::ZERO);
                }
                _ => self.crash(Duration::ZERO),
            }
        }
        let ticket = self.broker.submit(call, id);
        self.broker.reply_to(ticket).map(Option::unwrap)
    }

    /// The broker begins what has fallen due, and fails. The one that takes over may have a clock that is behind.
    fn jump(&mut self) {
        self.broker.freeze(ms(self.random.random_range(0..3000)));
        self.broker.step();
        match self.chance(0.5) {
            true if self.broker.is_syncing() => self.broker.write(),
            _ => self.broker.wall_offset_ms -= self.random.random_range(0..6000),
        }
        let down = ms(self.random.random_range(0..4000));
        self.crash(down);
        self.broker.advance(Duration::ZERO);
        self.has_jumped = true;
    }

    fn message(&mut self) -> wire::Message {
        let key = ["x", "y", "z"].into_iter().choose(&mut self.random).filter(|_| self.chance(0.6));
        let delay = ms(self.random.random_range(1..2000));
        let due = match self.random.random_range(0..10) {
            0..3 if key.is_some() => debounce(delay, self.chance(0.5).then(|| delay + ms(300))),
            3 | 4 => Some(after(delay)),
            _ => None,
        };
        wire::Message {
            key: key.map(Into::into),
            tag: ["a", "a", "b", "b", "c"].into_iter().choose(&mut self.random).map(Into::into),
            ttl_ms: self.chance(0.1).then_some(1500),
            priority: self.chance(0.2).into(),
            due,
            ..message("job")
        }
    }

    fn any_job(&mut self) -> Option<u64> {
        let among = if self.chance(0.7) { 12 } else { usize::MAX };
        self.model.jobs.keys().rev().take(among).copied().choose(&mut self.random)
    }

    fn send(&mut self) {
        let barrier = self
            .model
            .barriers
            .keys()
            .rev()
            .take(2)
            .choose(&mut self.random)
            .cloned()
            .filter(|_| self.chance(0.5));
        let count = self.random.random_range(1..5);
        let messages =
            Vec::from_iter((0..count).map(|_| wire::Message { barrier: barrier.clone(), ..self.message() }));
        let answer = self.call(send(messages.clone()));
        if barrier.as_ref().is_some_and(|name| self.model.barriers[name].closed) {
            return assert_eq!(answer.unwrap_err().code(), Code::Conflict);
        }
        let (Ok(Answer::Sent(sent)), now_ms) = (answer, self.broker.now().wall_ms) else { panic!() };
        let replaced = (0..).zip(messages).filter_map(|(index, message)| {
            let id = self.model.send(sent.first_id + u64::from(index), message, barrier.clone(), now_ms)?;
            Some(wire::Replacement { index, id })
        });
        assert_eq!(Vec::from_iter(replaced), sent.replacements);
        self.met.extend(sent.replacements.first().map(|_| "a message is replaced"));
    }

    /// Says whether it has got anything.
    fn pop(&mut self, group: usize) -> bool {
        let request =
            wire::Pop { group: Some(GROUPS[group].into()), ..pop(self.random.random_range(1..6), INVISIBLE) };
        let answer = popped(self.call(Call::Pop(request)).unwrap());
        let (again, deliveries) = (answer.again, answer.rows());
        deliveries.iter().for_each(|delivery| self.model.lease(group, delivery));
        again || !deliveries.is_empty()
    }

    fn settle(&mut self) {
        let Some(index) = (0..self.model.leases.len()).choose(&mut self.random) else { return };
        let (action, state) = match self.random.random_range(0..12) {
            0..3 => (ACK, State::Ended(Ending::Acked)),
            3 | 4 => (ack_with_result(&self.requests.to_string()), State::Ended(Ending::Acked)),
            5 | 6 => (
                ack_and_send("t", [wire::Message { barrier: Some(String::new()), ..message("next") }]),
                State::Ended(Ending::Acked),
            ),
            7 => (nack(Some(ms(self.random.random_range(0..2) * 2000)), "later"), State::Waiting),
            8 => (RELEASE, State::Waiting),
            9 => (
                Action::Extend(wire::Extend {
                    invisible_ms: INVISIBLE.as_millis() as u64,
                    start: false,
                    will_release: self.chance(0.5),
                }),
                State::Leased,
            ),
            _ => (reject("never"), State::Ended(Ending::Dead)),
        };
        self.settle_as(index, action, state);
    }

    fn settle_as(&mut self, index: usize, action: Action, state: State) {
        let (lease, now_ms) = (self.model.leases.swap_remove(index), self.broker.now().wall_ms);
        let (id, group) = (lease.id, lease.group);
        let Ok(Answer::Settled(settled)) = self.call(settle(action.clone(), [lease.receipt.clone()])) else {
            panic!()
        };
        let job = self.model.jobs.get_mut(&id).unwrap();
        if job.states[group] == State::Ended(Ending::Dropped) {
            self.met.insert(if matches!(action, Action::Ack(_)) {
                "an ack comes after a drop"
            } else {
                "a worker learns of a drop"
            });
            self.model.leases.extend(
                matches!(action, Action::Extend(wire::Extend { will_release: true, .. })).then_some(lease),
            );
            return assert_eq!(settled.statuses, [Status::LeaseLost as i32]);
        }
        assert_eq!(settled.statuses, [Status::Ok as i32]);
        job.states[group] = state;
        self.model.leases.extend((state == State::Leased).then_some(lease));
        let Action::Ack(ack) = action else { return };
        job.results[group] = ack.result;
        if !ack.sends.is_empty() {
            let counts_it = |name: &String| {
                self.model.barriers[name].group == group && self.model.barriers[name].fired.is_none()
            };
            let barrier = job.barrier.clone().filter(counts_it);
            self.met.extend(
                barrier
                    .iter()
                    .filter(|name| self.model.barriers[*name].closed)
                    .map(|_| "an ack adds to a closed barrier"),
            );
            let id = self.newest_id();
            self.model.send(id, message("next"), barrier, now_ms);
        }
    }

    /// Finds the one message that the model does not know yet. The answer to an ack does not name it.
    fn newest_id(&mut self) -> u64 {
        let unfinished = wire::DropMessages { dry_run: true, ..drop_all() };
        let new = Vec::from_iter(
            self.broker.drop_messages(unfinished).into_iter().filter(|id| !self.model.jobs.contains_key(id)),
        );
        let [id] = new[..] else { panic!("an ack has sent {new:?}") };
        id
    }

    fn drop(&mut self, group: usize) {
        let mut request =
            wire::DropMessages { group: Some(GROUPS[group].into()), dry_run: self.chance(0.2), ..drop_all() };
        match self.random.random_range(0..10) {
            0..5 => {
                request.ids =
                    vec![self.any_job().unwrap_or(1), self.model.leases.first().map_or(2, |lease| lease.id)]
            }
            5..7 => request.key = Some("x".into()),
            7..9 => request.tags = vec!["b".into()],
            _ => {}
        }
        request.ids.dedup();
        let mut found = Vec::new();
        loop {
            let Ok(Answer::Dropped(page)) = self.call(Call::Drop(request.clone().into())) else { panic!() };
            found.extend(page.ids);
            request.cursor = page.next;
            if page.next.is_none() {
                break;
            }
            self.met.insert("a drop takes several pages");
        }
        self.met.extend(
            found
                .iter()
                .filter(|id| self.model.jobs[id].due_ms.is_some())
                .map(|_| "a scheduled message is dropped"),
        );
        self.model.drop(group, &found, request.dry_run, |id, job| {
            (request.ids.is_empty() || request.ids.contains(&id))
                && (request.key.is_none() || request.key == job.message.key)
                && request.tags.iter().all(|tag| tag == job.message.tag())
        });
    }

    fn redrive(&mut self, group: usize) {
        let request =
            wire::Dead { group: Some(GROUPS[group].into()), max: 2, ..dead(wire::DeadAction::Redrive) };
        let Ok(Answer::DeadPage(page)) = self.call(Call::Dead(request)) else { panic!() };
        // A start before the repeat can expire a barrier's last message. Then it has fired with these letters dead.
        self.audit_fired();
        for letter in page.letters {
            let job = self.model.jobs.get_mut(&letter.id).unwrap();
            assert_eq!(std::mem::replace(&mut job.states[group], State::Waiting), State::Ended(Ending::Dead));
            job.is_fresh[group] = true;
            let barrier = job
                .barrier
                .as_ref()
                .map(|name| &self.model.barriers[name])
                .filter(|barrier| barrier.group == group);
            let when = |barrier: &model::Barrier| {
                if barrier.fired.is_some() {
                    "a redrive follows a barrier"
                } else {
                    "a redrive holds up a barrier"
                }
            };
            self.met.extend(barrier.map(when));
        }
    }

    fn cancel(&mut self) {
        let scheduled = self.model.jobs.iter().filter(|(_, job)| job.is_scheduled());
        let Some(id) = scheduled.map(|(&id, _)| id).choose(&mut self.random) else { return };
        let Ok(Answer::Decided(decided)) = self.call(decide(CANCEL, [id])) else { panic!() };
        assert_eq!(decided.decisions[0].status(), Status::Ok);
        self.model.jobs.get_mut(&id).unwrap().cancel();
    }

    fn create_or_close(&mut self, group: usize) {
        let open =
            self.model.barriers.iter().find(|(_, barrier)| !barrier.closed).map(|(name, _)| name.clone());
        if let Some(name) = open.filter(|_| self.chance(0.7)) {
            return self.close(&name);
        }
        let name = format!("{:03}", self.model.barriers.len());
        self.call(create_barrier(&name, GROUPS[group])).unwrap();
        self.model.barriers.insert(name, model::Barrier { group, ..Default::default() });
    }

    fn close(&mut self, name: &str) {
        self.call(on_barrier(name, CLOSE)).unwrap();
        self.model.barriers.get_mut(name).unwrap().closed = true;
        let counts = self.model.counts(name);
        self.met
            .extend((counts.pending == 0 && counts.acked > 0).then_some("a close comes after the last ack"));
    }

    fn wait(&mut self, group: usize) {
        let Some(id) = self.any_job() else { return };
        self.audit_outcome(id, group);
        let ticket = self.broker.submit(wait_for(GROUPS[group], [id], secs(60)), None);
        if self.broker.reply_to(ticket) == Ok(None) {
            self.waits.push((ticket, id, group));
        }
    }

    /// With workers that ack everything, every message must end, and every barrier must fire.
    fn drain(&mut self) {
        Vec::from_iter(self.model.barriers.keys().cloned()).iter().for_each(|name| self.close(name));
        while let Some(due_ms) =
            self.model.jobs.values().filter(|job| job.is_scheduled()).filter_map(|job| job.due_ms).max()
        {
            self.broker.advance(ms(due_ms + 1 - self.broker.now().wall_ms));
            self.audit();
        }
        self.broker.advance(secs(3));
        self.audit();
        while self.pop(0) | self.pop(1) || !self.model.leases.is_empty() {
            while !self.model.leases.is_empty() {
                self.settle_as(0, ACK, State::Ended(Ending::Acked));
            }
            self.audit();
        }
        self.audit();
        assert!(self.model.barriers.values().all(|barrier| barrier.fired.is_some()));
        for (id, group) in Vec::from_iter(self.model.jobs.keys().flat_map(|&id| [(id, 0), (id, 1)])) {
            assert!(self.broker.outcome(GROUPS[group], id).is_some(), "{id} never ends for group {group}");
            self.audit_outcome(id, group);
        }
    }
}

#[test]
fn every_seed_keeps_every_promise_about_jobs() {
    crate::seeds::run_all(|seed| drop(run(seed)));
}

#[test]
fn the_first_seeds_meet_every_race() {
    let met = Met::from_iter((0..10).flat_map(run));
    assert_eq!(met.len(), 14, "{met:#?}");
}

#[test]
fn a_barrier_may_fire_between_a_lost_redrive_and_its_repeat() {
    run(12_626);
}
