//! The rules.
//!
//! The engine has no sockets, threads, clock or random source. It takes a command and the time,
//! reads rows, and gathers changes in a commit. Nothing that it answers may leave the broker
//! before that commit is confirmed; `broker::Pipeline` sees to that.
//!
//! A read can fail, so every step reads before it changes anything.

mod ack_late;
mod admin;
mod alarms;
mod ask;
mod catalog;
mod clock_steps;
mod damage;
mod dead;
mod decide;
mod ending;
mod expiry;
mod filter;
mod find;
mod forget;
mod forward;
mod heads;
mod ids;
mod index;
mod leases;
mod load;
mod log;
mod look_ahead;
mod outlook;
mod pending;
mod per_key;
mod pop;
mod progress;
mod query;
mod receipt;
mod repeats;
mod retention;
mod retries;
mod revive;
mod rights;
mod run;
mod salvage;
mod seek;
mod send;
mod settings;
mod settle;
mod show;
mod span;
mod stats;
mod time;
mod timers;
mod tokens;
mod troubles;
mod unread;
mod waiters;
mod waiting;
mod workers;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use alarms::Alarms;
pub use forward::origin;
#[cfg(test)]
pub use heads::SET_ASIDE;
use popq_protocol::wire::{self, Code, Refusal, reply::Answer, request::Call};
pub use query::Query;
pub use rights::{Caller, Right};
pub use run::Run;
pub use salvage::{Finding, Survey};
pub use time::{Now, Tick};
pub use tokens::{FIRST_TOKEN, PassId, Tokens};
pub use unread::{Read, RunBodies, Unread};
pub use waiters::WaiterId;

use crate::store::{
    Commit, Family, Rows, Space,
    keys::{GroupId, Meta, RequestId, TopicId},
    rows,
};

/// While leases, backoffs, marks or holds run, the clock is saved this often. A crash lengthens them by no more than this.
const SAVE_CLOCK_EVERY: Duration = Duration::from_secs(3);
/// It is saved sooner after a start, so that time passes even for a broker that keeps crashing.
const SAVE_CLOCK_IN_GRACE: Duration = Duration::from_millis(500);

/// The settings of the broker that the rules depend on.
#[derive(Clone, Debug)]
pub struct Rules {
    pub auto_create: bool,
    pub max_body_bytes: usize,
    pub revive_grace: Duration,
    pub header_cache_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Command {
    pub call: Call,
    /// Without one, a repeat takes effect again.
    pub request: Option<RequestId>,
    /// Whom to wake, if the call is a pop that may wait.
    pub waiter: Option<WaiterId>,
    pub caller: Caller,
}

#[derive(Debug)]
pub enum Response {
    Answer(Answer),
    Unread(Unread),
    Query(Query),
    /// It is allowed, and is the broker's to make.
    Backup(wire::Backup),
    Cluster(wire::Cluster),
    SignIn,
    /// Nothing is ready. The command's waiter is woken when something is, and then gets this answer.
    Waiting(wire::Popped),
}

pub struct Engine {
    rules: Rules,
    rows: Rows,
    state: rows::State,
    catalog: catalog::Catalog,
    log: log::Log,
    leases: leases::Leases,
    grace: revive::Grace,
    /// `next_checkpoint` as of the last commit that was sealed, and the last that was confirmed.
    sealed_checkpoints: u64,
    confirmed_checkpoints: u64,
    /// When each group's first retry is due.
    retries: Alarms<GroupId, Tick>,
    /// When each topic's first scheduled message is due, on the wall clock.
    timers: Alarms<TopicId, u64>,
    /// The groups whose keys are being looked at for room.
    loosening: Alarms<GroupId, Tick>,
    /// The groups that may have dead letters to move to another topic.
    forwards: Alarms<GroupId, Tick>,
    /// When each topic is next looked at for messages to trim.
    trims: Alarms<TopicId, Tick>,
    /// When each topic's waiting messages are next looked at, for those that will not be delivered.
    looks: Alarms<TopicId, Tick>,
    troubles: troubles::Troubles,
    /// The topics that have held messages.
    holding: BTreeSet<TopicId>,
    space: Space,
    /// About how many messages pops have set aside since the last tick. That takes time but adds little to a commit.
    effort: u32,
    forget: forget::Forget,
    waiters: waiters::Waiters,
}

impl Engine {
    pub fn apply(&mut self, command: Command, now: Now) -> Result<Response, Refusal> {
        let Command { mut call, request, waiter, caller } = command;
        self.authenticate(&caller, now.tick)?;
        self.authorize(&caller, &call)?;
        forward::origin::remove_from(&mut call);
        if !caller.makes_topics {
            self.require_topics(&call)?;
        }
        let answer = match call {
            Call::Pop(pop) => return self.pop(&pop, request, waiter, caller.client, now),
            Call::Settle(settle) => self.settle(settle, request, now)?,
            Call::Dead(dead) => return self.dead(&dead, request, now),
            Call::Find(find) => return self.find(find),
            Call::DeepKeys(deep) => return self.deep_keys(deep),
            Call::Decide(decide) => self.once(request, |engine| engine.decide(&decide, now))?,
            Call::Show(show) => return self.show(show.id, now),
            Call::Seek(seek) => self.once(request, |engine| engine.seek(&seek, now))?,
            Call::Ask(ask) => self.ask(&ask, now)?,
            Call::RetryNow(of) => self.once(request, |engine| engine.retry_now(&of, now))?,
            Call::Send(send) => self.once(request, |engine| engine.send(send, now))?,
            Call::PutTopic(put) => self.once(request, |engine| engine.put_topic(&put, now))?,
            Call::PutGroup(put) => self.once(request, |engine| engine.put_group(&put, now))?,
            Call::DeleteTopic(delete) => self.once(request, |engine| engine.delete_topic(&delete.topic))?,
            Call::DeleteGroup(delete) => self.once(request, |engine| engine.delete_group(&delete, now))?,
            Call::ListTopics(list) => self.list_topics(&list, &caller),
            Call::Workers(of) => self.workers(&of, now)?,
            Call::AckLate(ack) => self.once(request, |engine| engine.ack_late(&ack, now))?,
            Call::SignIn(_) => return Ok(Response::SignIn),
            Call::SignOut(_) => self.sign_out(&caller, now.tick)?,
            Call::ListGroups(list) => self.list_groups(&list.topic)?,
            Call::Stats(stats) => self.stats(&stats, &caller, now)?,
            Call::Backup(backup) => return Ok(Response::Backup(backup)),
            Call::Cluster(cluster) => return Ok(Response::Cluster(cluster)),
            Call::CreateToken(create) => {
                self.once(request, |engine| engine.create_token(create, &caller, now))?
            }
            Call::ConfirmTokens(_) => self.once(request, |engine| Ok(engine.confirm_tokens()))?,
            Call::ListTokens(_) => self.list_tokens(),
            Call::RevokeToken(revoke) => self.once(request, |engine| engine.revoke_token(&revoke.name))?,
            Call::Hello(_) | Call::Ping(_) => {
                return Err(Refusal::new(Code::Invalid, "that call has no place here"));
            }
        };
        Ok(Response::Answer(answer))
    }

    /// Those that the call would make if they were missing.
    fn require_topics(&self, call: &Call) -> Result<(), Refusal> {
        let require = |topic: &str| self.catalog.topic_named(topic).map(drop);
        match call {
            Call::Send(wire::Send { topic, .. }) | Call::Pop(wire::Pop { topic, .. }) => require(topic),
            Call::Settle(settle) => {
                settle.settlements.iter().flat_map(settle::sends).try_for_each(|send| require(&send.topic))
            }
            _ => Ok(()),
        }
    }

    /// Does a bounded slice of each kind of work that is due.
    pub fn tick(&mut self, now: Now) {
        self.effort = 0;
        self.revive(now);
        self.ready_retries(now.tick);
        self.forward_dead_letters(now);
        self.fire_timers(now);
        if let Some(group) = self.loosening.due(now.tick) {
            self.loosen_keys(group, now.tick);
        }
        self.trim_topics(now);
        self.look_ahead(now);
        if let Some(outcome) = self.forget.sweep(&mut self.rows, now.tick) {
            self.report(troubles::Owner::Broker, troubles::Chore::Forgetting, &outcome);
        }
        while let Some(group) = self.waiters.overdue(now.tick) {
            self.rouse(group, now.tick);
        }
    }

    /// When there is next something to do without a command. It may be in the past.
    pub fn next_wake(&self, now: Now) -> Option<Tick> {
        let timers = [
            self.next_revive(),
            self.retries.next(),
            self.next_timer(now),
            self.loosening.next(),
            self.forwards.next(),
            self.trims.next(),
            self.looks.next(),
            self.forget.next_sweep(),
            self.waiters.next_alarm(),
        ];
        timers.into_iter().flatten().min()
    }

    /// Whether anything depends on the broker's clock running truly.
    pub fn needs_clock(&self) -> bool {
        !self.leases.is_empty()
            || !self.holding.is_empty()
            || self.retries.next().is_some()
            || self.state.clock_us < self.state.marks_until_us
    }

    /// The broker's clock at the last commit. After a load it goes on from there.
    pub fn saved_clock(&self) -> Tick {
        Tick::from_micros(self.state.clock_us)
    }

    /// Whether timed work and settles should have their turn before more commands.
    pub fn needs_tick(&self) -> bool {
        self.effort >= heads::SET_ASIDE
    }

    /// About the size of the commit that is being gathered.
    pub fn open_bytes(&self) -> usize {
        self.rows.open().bytes() + self.log.open_bytes()
    }

    /// Ends the commit that is being gathered, if there is anything to write.
    /// It must be [confirmed](Self::confirm) before the next.
    pub fn seal(&mut self, now: Tick) -> Option<Arc<Commit>> {
        self.log.close_runs(&mut self.rows);
        self.forget.close_lists(&mut self.rows, &mut self.state, now);
        let every = if self.grace.lasts(now) { SAVE_CLOCK_IN_GRACE } else { SAVE_CLOCK_EVERY };
        let save_clock = self.needs_clock() && now >= self.saved_clock() + every;
        if self.rows.open().is_empty() && !save_clock {
            return None;
        }
        self.state.commit += 1;
        self.sealed_checkpoints = self.state.next_checkpoint;
        self.state.clock_us = now.as_micros();
        self.state.stalls = self.grace.stalls(now);
        self.rows.put(Family::Meta, Meta::State.key(), &self.state);
        Some(self.rows.seal(self.state.commit))
    }

    pub fn confirm(&mut self) {
        self.rows.confirm();
        self.confirmed_checkpoints = self.sealed_checkpoints;
    }

    /// The waiters that should pop again.
    pub fn take_woken(&mut self) -> Vec<WaiterId> {
        self.waiters.take_woken()
    }

    pub fn stop_waiting(&mut self, waiter: WaiterId) {
        self.waiters.leave(waiter);
    }

    /// To be called whenever a group may have more to lease than before.
    fn rouse(&mut self, id: GroupId, now: Tick) {
        if let Some((topic, group)) = self.catalog.get(id) {
            self.waiters.rouse(id, now, |queue| group.ready(topic, queue).min(group.room()));
            if group.counts.loosen_from.is_some() {
                self.loosening.no_later_than(id, now);
            }
        }
    }
}
