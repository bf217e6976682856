//! Random clients, a random disk and random faults, all from one seed.
//!
//! `POPQ_SIM_SEEDS=7..8` repeats a failure, and a longer range hunts for more.

mod choices;
mod drain;
mod met;
mod world;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use choices::{set_group, usual};
use popq_engine::rows::{Family, RequestId, Space};
use popq_protocol::wire::{self, reply::Answer, request::Call};
use rand::RngExt;
pub use world::World;
use world::{Met, Try};

use crate::{
    calls,
    model::During,
    time::{ms, secs},
};

const ACTIONS: usize = 3000;
const SLOWEST_SYNC: Duration = secs(3);
/// Each second request has one of this many ids, and its number as its turn. The others have ids of their own.
const REUSED_IDS: u64 = 24;

fn id_of(request: u64) -> RequestId {
    match request % 2 {
        0 => RequestId { number: (request / 2 % REUSED_IDS).into(), turn: request },
        _ => RequestId { number: (REUSED_IDS + request).into(), turn: 0 },
    }
}

impl World {
    pub fn run(mut self) -> Met {
        for _ in 0..ACTIONS {
            self.act();
            let pause = self.one_of(&[0, 0, 0, 1, 3, 10, 50, 200]);
            self.pass(ms(pause));
        }
        if self.broker.store.with(Family::Messages, |rows| rows.keys().any(|key| key[8] == 2)) {
            self.meet("a dead letter that outlives its chunk");
        }
        if self.broker.store.with(Family::Messages, |rows| rows.keys().any(|key| key[8] == 3)) {
            self.meet("a gap among unfinished messages");
        }
        self.drain();
        self.met
    }

    fn act(&mut self) {
        let (topic, group) =
            (self.one_of(&["a", "a", "b"]), self.one_of(&["default", "default", "default", "other"]));
        let call = match self.random.random_range(0..1166) {
            0..170 => self.send(topic),
            170..215 => self.decide(topic),
            215..220 => calls::ask(topic, ms(500)),
            220..226 => self.set_per_key(topic, group),
            226..231 => self.set_topic(topic),
            231..235 => return self.seek(topic, group),
            235..480 => Call::Pop(self.pop(topic, group)),
            480..790 => self.settle(),
            790..830 => Call::Dead(self.dead(topic, group)),
            830..840 => calls::retry_now(topic, group),
            840..890 => Call::Stats(wire::Stats {
                topic: Some(self.one_of(&[topic, topic, topic, topic, "out", "letters"]).into()),
                ..Default::default()
            }),
            890..898 => self.create_group(topic, group),
            898..904 => {
                let settings = wire::GroupSettings {
                    invisible_ms: Some(self.one_of(&[100, 2000])),
                    max_in_flight: Some(self.one_of(&[5, 1_000_000, 1_000_000])),
                    paused: Some(self.random.random_ratio(1, 6)),
                    ..usual()
                };
                set_group(topic, group, settings)
            }
            904..906 => calls::delete_group(topic, group),
            906..909 => {
                self.submit_new(calls::delete_topic(topic));
                let queues = self.one_of(&[1, 2, 5]);
                self.submit_new(calls::create_topic(topic, queues));
                self.create_group(topic, "default")
            }
            909..970 => return self.repeat(),
            970..975 => return self.crash(),
            975..980 => {
                let call = self.send(topic);
                self.submit_new(call);
                self.pass(Duration::ZERO);
                return self.crash();
            }
            980..983 => return self.freeze(),
            983..990 => {
                let step_ms = self.one_of(&[-3_600_000, -50, 50, 3_600_000]);
                return self.step_wall(step_ms);
            }
            990..999 => return self.give_up_waiting(),
            999 => return self.pass(secs(320)),
            1000..1015 => self.token(topic),
            1015..1075 => self.look_up(topic),
            1075..1095 => {
                let query = self.query(topic, group);
                return self.alone(query);
            }
            1095..1100 => return self.fill_the_disk(topic),
            1100..1102 => self.decide_behind_timers(topic),
            1102..1124 => self.set_flow(topic, group),
            1124..1132 => self.pause_key(topic, group),
            1132..1138 => self.flood(topic),
            _ => self.ack_late(topic, group),
        };
        self.submit_new(call);
    }

    fn submit_new(&mut self, call: Call) {
        self.requests += 1;
        let now = self.broker.uptime;
        let may_use_token =
            self.faults && matches!(call, Call::Send(_) | Call::Pop(_) | Call::DeleteGroup(_));
        let token = self.token.clone().filter(|_| may_use_token && self.random.random_ratio(1, 20));
        self.submit(Try { request: self.requests, call, token, first_at: now, at: now });
    }

    /// With no fault, and no other call but the pops that are woken.
    fn alone(&mut self, call: Call) {
        if self.unanswered.is_empty() {
            self.faults = false;
            self.submit_new(call);
            while !self.unanswered.is_empty() {
                self.pass(ms(5));
            }
            self.faults = true;
        }
    }

    /// More timers fall due than fire at once, and a message with a key gets in line behind them.
    fn decide_behind_timers(&mut self, topic: &str) -> Call {
        let timer = wire::Message { due: Some(calls::after(secs(2))), ..calls::message("timer") };
        self.submit_new(Call::Send(wire::Send::new(topic, vec![timer; 24])));
        self.step_wall(3000);
        self.submit_new(Call::Send(wire::Send::new(topic, [calls::keyed("k", "plain")])));
        let reschedule = wire::decide::Action::Reschedule(calls::after(secs(2)));
        calls::decide_by_key(self.one_of(&[calls::CANCEL, reschedule]), topic, "k")
    }

    fn fill_the_disk(&mut self, topic: &str) {
        let send = self.send(topic);
        self.broker.set_space(Space { room_bytes: 0, expected_room_bytes: 0, shed_bytes: 100_000 });
        self.model.disk_is_full = true;
        self.alone(send);
        self.model.disk_is_full = false;
        self.broker.set_space(Space::PLENTY);
    }

    fn submit(&mut self, tried: Try) {
        // A call that races a delete shows the model nothing of what it did.
        let reading = |topic: &str| {
            self.unanswered.values().any(|other| match &other.call {
                Call::Pop(wire::Pop { topic: read, .. }) | Call::Dead(wire::Dead { topic: read, .. }) => {
                    read == topic
                }
                _ => false,
            })
        };
        if let Call::DeleteTopic(wire::DeleteTopic { topic })
        | Call::DeleteGroup(wire::DeleteGroup { topic, .. }) = &tried.call
            && reading(topic)
        {
            return;
        }
        self.broker.caller.token = tried.token.clone();
        let ticket = self.broker.submit(tried.call.clone(), Some(id_of(tried.request)));
        self.unanswered.insert(ticket, Try { at: self.broker.uptime, ..tried });
        self.broker.step();
    }

    fn repeat(&mut self) {
        self.repeatable.retain(|tried| self.broker.uptime < tried.first_at + secs(300));
        if let Some(tried) = self.repeatable.pop() {
            self.meet("a repeat");
            self.submit(tried);
        }
    }

    /// Only when no lease is about to run out, and with no fault meanwhile: the model could not tell
    /// whether a message was skipped or had just died.
    fn seek(&mut self, topic: &str, group: &str) {
        self.faults = false;
        self.pass(SLOWEST_SYNC + ms(200));
        if self.unanswered.is_empty() && self.model.is_steady(topic, group, self.broker.uptime + ms(200)) {
            let goes_back = !self.model.has_dead_letters(topic, group) && self.random.random();
            self.meet(if goes_back { "a replay" } else { "a seek" });
            self.submit_new(calls::seek(topic, group, goes_back.then_some(0)));
            self.pass(ms(200));
        }
        self.faults = true;
    }

    fn step_wall(&mut self, step_ms: i64) {
        self.broker.wall_offset_ms += step_ms;
        self.model.wall.step(self.broker.uptime, self.broker.wall_offset_ms);
    }

    fn give_up_waiting(&mut self) {
        if let Some((ticket, _)) = self.waiting.pop_first() {
            self.broker.stop_waiting(ticket);
        }
    }

    /// A refused commit ends as a crash does: the engine is loaded again, and the commit is
    /// stored whole or not at all.
    fn crash(&mut self) {
        if self.sync_done.is_some() && self.written {
            self.meet("a commit stored but not confirmed");
            self.broker.write_and_confirm();
            for (ticket, reply) in self.take_replies() {
                let tried = self.observe(ticket, &reply);
                self.repeatable.push(tried);
            }
        } else if self.broker.is_syncing() {
            self.meet("a commit refused");
        }
        let down = self.one_of(&[ms(0), secs(1), secs(1000)]);
        let mut failed = self.broker.crash(down);
        self.step_wall(0);
        failed.sort_unstable();
        assert!(failed.iter().eq(self.unanswered.keys()), "a call is left without an answer or a failure");
        self.repeatable.extend(std::mem::take(&mut self.unanswered).into_values());
        (self.sync_done, self.waiting) = (None, BTreeMap::new());
        let now = self.broker.uptime;
        self.model.absent(During { from: now, to: now }, now - self.last_stored);
        self.last_stored = now;
    }

    fn freeze(&mut self) {
        self.meet("a freeze");
        let (from, time) = (self.broker.uptime, self.one_of(&[ms(1100), secs(8)]));
        self.broker.freeze(time);
        self.model.absent(During { from, to: from + time }, Duration::ZERO);
        // The commit that was syncing looks slow too.
        self.model.slowed(self.sync_done.unwrap_or_default().max(from + time));
        self.broker.step();
    }

    /// Plays the clock and the disk.
    fn pass(&mut self, time: Duration) {
        let until = self.broker.uptime + time;
        loop {
            self.collect();
            if self.broker.is_syncing() && self.sync_done.is_none() {
                self.start_sync();
            }
            let next = [self.sync_done, self.broker.next_wake()].into_iter().flatten().min();
            let Some(next) = next.filter(|&next| next <= until) else { break };
            self.broker.uptime = self.broker.uptime.max(next);
            if self.sync_done.take_if(|done| *done <= next).is_some() {
                self.last_stored = self.sync_began;
                self.broker.write_and_confirm();
            } else {
                self.broker.step();
            }
        }
        self.broker.uptime = until;
        if self.unanswered.is_empty() {
            self.waiting.values().for_each(|(pop, since)| self.model.check_waiter(pop, *since, until));
        }
    }

    fn start_sync(&mut self) {
        let slow = self.faults && self.random.random_ratio(1, 500);
        let done = self.broker.uptime + if slow { SLOWEST_SYNC } else { ms(self.one_of(&[0, 1, 5, 20])) };
        if slow {
            self.meet("a slow sync");
            self.model.slowed(done);
        }
        // The engine's reads may see a commit before it is confirmed.
        self.written = self.random.random_bool(0.5);
        if self.written {
            self.broker.write();
        }
        (self.sync_began, self.sync_done) = (self.broker.uptime, Some(done));
    }

    /// Plays the clients that get replies and wakes.
    fn collect(&mut self) {
        for (ticket, reply) in self.take_replies() {
            let tried = self.observe(ticket, &reply);
            if self.faults && self.random.random_ratio(1, 20) {
                self.repeatable.push(tried.clone());
                if self.random.random_bool(0.5) {
                    self.meet("a lost reply");
                    continue;
                }
            }
            match (reply, tried.call) {
                (Ok(Some(Answer::Popped(popped))), _) => {
                    self.held.extend(calls::receipts(&popped.rows()));
                    self.delivered.extend(popped.rows().iter().map(|delivery| delivery.id));
                }
                (Ok(Some(Answer::Sent(sent))), Call::Send(send)) => {
                    let timed = (sent.first_id..)
                        .zip(&send.batch().labels)
                        .filter(|(_, message)| message.hold || message.due.is_some());
                    self.ids.extend([sent.first_id].into_iter().chain(timed.map(|(id, _)| id)));
                }
                (Ok(Some(Answer::Issued(issued))), _) => self.token = issued.token.map(Arc::new),
                (Ok(None), _) if self.random.random_bool(0.5) => self.meet("a dead waiter"),
                (Ok(None), Call::Pop(pop)) => drop(self.waiting.insert(ticket, (pop, self.broker.uptime))),
                _ => {}
            }
        }
        let woken: Vec<_> =
            self.waiting.extract_if(.., |ticket, _| self.broker.woken.contains(ticket)).collect();
        self.broker.woken.retain(|ticket| self.unanswered.contains_key(ticket));
        for (_, (pop, _)) in woken {
            self.meet("a wake");
            self.submit_new(Call::Pop(pop));
        }
        if !self.broker.replies.is_empty() {
            self.collect();
        }
    }

    fn take_replies(&mut self) -> Vec<(u64, super::node::Reply)> {
        let settles = self
            .unanswered
            .values()
            .filter_map(|tried| if let Call::Settle(settle) = &tried.call { Some(settle) } else { None });
        self.model.being_settled =
            settles.flat_map(|settle| &settle.settlements).flat_map(calls::receipts_in).collect();
        std::mem::take(&mut self.broker.replies)
    }

    fn observe(&mut self, ticket: u64, reply: &super::node::Reply) -> Try {
        let tried = self.unanswered.remove(&ticket).expect("one answer for each call");
        if reply.as_ref().is_err_and(|refusal| refusal.message.contains("taken this one's id")) {
            let has_successor =
                id_of(tried.request).turn > 0 && tried.request + 2 * REUSED_IDS <= self.requests;
            assert!(has_successor, "a request is refused as overtaken, though no other has had its id");
            self.meet("an overtaken request");
        } else if !tried.token.as_ref().is_some_and(|token| self.model.is_denied(token, &tried.call, reply)) {
            self.model.observe(
                tried.request,
                &tried.call,
                reply,
                During { from: tried.at, to: self.broker.uptime },
            );
        }
        self.meet_in(&tried.call, reply);
        tried
    }
}

#[test]
fn every_seed_keeps_every_promise() {
    crate::seeds::run_all(|seed| drop(World::new(seed).run()));
}
