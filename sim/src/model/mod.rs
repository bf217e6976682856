//! The auditor: what a broker may answer, in the plainest terms.
//!
//! It is told of every call that took effect, in order, and panics at a broken promise. It cannot
//! see a revive or the end of a backoff, so it keeps the times between which each must happen, and
//! learns of it from the first answer that shows it.

mod admin;
mod audits;
mod choice;
mod dead;
mod flow;
mod group;
mod look_ups;
mod sends;
mod times;
mod tokens;
mod turns;
mod wall;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytes::Bytes;
use group::{Group, Lease};
use popq_protocol::wire::{self, reply::Answer, request::Call};

use crate::{node::Reply, time::ms};
pub use times::During;

const MOST_WAITER_DELAY: Duration = ms(500);

#[derive(Default)]
pub struct Model {
    topics: BTreeMap<String, Topic>,
    /// Every lease that there ever was.
    leases: BTreeMap<Bytes, Lease>,
    /// When the last restart or stall was over.
    calm_since: Duration,
    /// The first answer to each request that changed something.
    answered: BTreeMap<u64, Answer>,
    pub wall: wall::Wall,
    ids: BTreeSet<u64>,
    cancelled: BTreeSet<u64>,
    last_fence: u64,
    /// The messages that acks have sent, all to the topic `out`.
    forwarded: u64,
    /// The least and the most dead letters that groups have moved before they were deleted.
    moved_by_deleted: (u64, u64),
    tokens: BTreeMap<String, wire::TokenInfo>,
    /// The wall clock will not step back any more, so what has expired stays so.
    pub wall_is_steady: bool,
    pub disk_is_full: bool,
    /// The receipts in all settles that are under way, or were answered together with a call.
    pub being_settled: BTreeSet<Bytes>,
}

#[derive(Default)]
struct Topic {
    messages: BTreeMap<u64, wire::Message>,
    sent: BTreeMap<u64, During>,
    last_id: u64,
    /// At some time no group needed them, so they may have been trimmed.
    unneeded: BTreeSet<u64>,
    timed: BTreeMap<u64, sends::Timed>,
    /// With the message that has each, and when its window ends.
    dedup: BTreeMap<String, (u64, During)>,
    /// As far as deliveries have shown.
    queue_of: BTreeMap<u64, u32>,
    queue_of_key: BTreeMap<String, u32>,
    groups: BTreeMap<String, Group>,
    has_lost_a_group: bool,
}

impl Topic {
    fn new_group(&self, name: &str, now: Duration) -> Group {
        let mut group =
            Group { filters: name == "other", unsure: self.unneeded.len() as u64, ..Group::new(now) };
        self.give_all_to(&mut group);
        group
    }

    fn give_all_to(&self, group: &mut Group) {
        self.messages.iter().for_each(|(&id, message)| group.add(id, message, (id, 0), self.sent[&id]));
        group
            .unacked
            .iter_mut()
            .for_each(|(id, message)| message.may_be_skipped |= self.unneeded.contains(id));
    }

    /// Whether the pop could take the message, as far as is known.
    fn offers(&self, pop: &wire::Pop, id: u64) -> bool {
        pop.queue.is_none() || pop.queue == self.queue_of.get(&id).copied()
    }
}

fn group_of(pop: &wire::Pop) -> &str {
    pop.group.as_deref().unwrap_or("default")
}

impl Model {
    /// The broker was away. Leases that it had not revived before have their grace after.
    /// A restart can set its clock back by `rewind`.
    pub fn absent(&mut self, when: During, rewind: Duration) {
        self.leases
            .values_mut()
            .filter(|lease| lease.ended.is_none())
            .for_each(|lease| lease.spare(when, rewind, self.calm_since));
        self.slowed(when.to);
        let put_off = |time: &mut During| *time = time.later(Duration::ZERO, rewind);
        for topic in self.topics.values_mut() {
            topic.dedup.values_mut().for_each(|(_, until)| put_off(until));
            for group in topic.groups.values_mut() {
                group.done.values_mut().for_each(put_off);
                group.flow.absent(rewind);
                group.overtakers.clear();
                group.unacked.values_mut().filter_map(|message| message.waits.as_mut()).for_each(put_off);
            }
        }
    }

    /// Until then the broker may be late.
    pub fn slowed(&mut self, until: Duration) {
        self.calm_since = self.calm_since.max(until);
    }

    pub fn observe(&mut self, request: u64, call: &Call, reply: &Reply, when: During) {
        self.catch_up(when.from);
        if let Call::Dead(wire::Dead { topic, .. })
        | Call::PutGroup(wire::PutGroup { topic, .. })
        | Call::Seek(wire::Seek { topic, .. })
        | Call::DeleteGroup(wire::DeleteGroup { topic, .. }) = call
        {
            self.note_unneeded(topic, when);
        }
        let first = self.answered.get(&request).cloned();
        let changed = match (call, &first) {
            (Call::Pop(_), Some(Answer::Popped(first))) => self.pop_again(first, reply, when),
            (Call::Pop(pop), _) => self.pop(pop, reply, when),
            (Call::Settle(settle), _) => self.settle(settle, reply, first.is_some(), when),
            (Call::Stats(stats), _) => self.stats(stats, reply, when),
            (_, Some(first)) => {
                return assert_eq!(reply, &Ok(Some(first.clone())), "a repeat has another answer");
            }
            (Call::Send(send), None) => self.send(send, reply, when),
            (Call::Decide(decide), None) => self.decide(decide, reply, when),
            (Call::AckLate(ack), None) => self.ack_late(ack, reply, when),
            (Call::Ask(ask), None) => self.ask(ask, reply, when),
            (Call::Dead(dead), None) => self.dead(dead, reply, when),
            (Call::CreateToken(_) | Call::ListTokens(_) | Call::RevokeToken(_), None) => {
                self.token(call, reply)
            }
            (
                Call::Show(_)
                | Call::Find(_)
                | Call::DeepKeys(_)
                | Call::ListTopics(_)
                | Call::ListGroups(_)
                | Call::Backup(_),
                None,
            ) => self.look_up(call, reply, when),
            (_, None) => self.administer(call, reply, when),
        };
        if let (true, Ok(Some(answer))) = (changed, reply) {
            self.answered.entry(request).or_insert(answer.clone());
        }
    }

    /// Before any call that can make a message needed again.
    fn note_unneeded(&mut self, name: &str, when: During) {
        let Some(topic) = self.topics.get(name).filter(|topic| !topic.groups.is_empty()) else { return };
        let views: Vec<_> = topic.groups.keys().map(|group| self.view(name, group, when)).collect();
        let may_be_finished = |id: u64, view: &choice::View| {
            view.group
                .unacked
                .get(&id)
                .is_none_or(|message| message.receipt.is_some() || view.may_be_gone(id))
        };
        let ids = topic.messages.keys().filter(|id| !topic.unneeded.contains(id));
        let ids: Vec<_> =
            ids.copied().filter(|&id| views.iter().all(|view| may_be_finished(id, view))).collect();
        self.topics.get_mut(name).unwrap().unneeded.extend(ids);
    }

    /// Whether the group exists, and none of its leases can run out before `until`.
    pub fn is_steady(&self, topic: &str, group: &str, until: Duration) -> bool {
        let group = self.topics.get(topic).and_then(|topic| topic.groups.get(group));
        group
            .is_some_and(|group| group.receipts().iter().all(|receipt| self.leases[receipt].due.from > until))
    }

    pub fn has_dead_letters(&self, topic: &str, group: &str) -> bool {
        !self.topics[topic].groups[group].dead.is_empty()
    }

    /// Revives the leases, fires the timers and moves the dead letters that must have been before `now`.
    fn catch_up(&mut self, now: Duration) {
        for timed in self.topics.values_mut().flat_map(|topic| topic.timed.values_mut()) {
            timed.catch_up(&self.wall, self.calm_since, now);
        }
        for group in self.topics.values_mut().flat_map(|topic| topic.groups.values_mut()) {
            for receipt in group.receipts() {
                let lease = self.leases.get_mut(&receipt).unwrap();
                let latest = lease.latest(self.calm_since);
                if latest < now {
                    group.revive(lease, latest);
                }
            }
            group.move_overdue_letters(self.calm_since, now);
            group.flow.catch_up(self.calm_since, now);
        }
    }

    /// A live waiter that is still asleep at `now` must have had nothing to take for long.
    pub fn check_waiter(&mut self, pop: &wire::Pop, since: Duration, now: Duration) {
        self.catch_up(now);
        let view = self.view(
            &pop.topic,
            group_of(pop),
            During { from: now.saturating_sub(MOST_WAITER_DELAY), to: now },
        );
        let (topic, group) = (view.topic, view.group);
        if group.paused
            || group.max_in_flight < topic.messages.len() as u64
            || group.flow.allowance(view.when) == 0
        {
            return;
        }
        let asleep_since = since.max(self.calm_since).max(group.changed_at);
        for (&id, message) in
            group.unacked.iter().filter(|(id, message)| topic.offers(pop, **id) && message.receipt.is_none())
        {
            let key_freed_at = message.key.as_ref().and_then(|key| group.key_used_at.get(key)).copied();
            let could_take_since = message.ready_by().max(asleep_since).max(key_freed_at.unwrap_or_default());
            assert!(
                now <= could_take_since + MOST_WAITER_DELAY || !view.is_free(id),
                "a waiter sleeps while {id} is ready"
            );
        }
    }

    /// The calls that resume every key.
    pub fn resumes(&self, now: Duration) -> Vec<Call> {
        let mut calls = Vec::new();
        for (topic, of) in &self.topics {
            for (name, group) in &of.groups {
                let resume =
                    |key: &String| crate::calls::pause_key_of(topic, name, key, Some(Duration::ZERO));
                calls.extend(group.flow.paused_keys(now).map(resume));
            }
        }
        calls
    }

    /// The topics and groups that have unacked messages or dead letters.
    pub fn unfinished(&self) -> Vec<(String, String)> {
        let groups = self
            .topics
            .iter()
            .flat_map(|(topic, of)| of.groups.iter().map(move |(name, group)| (topic, name, group)));
        let unfinished = groups.filter(|(.., group)| !group.unacked.is_empty() || !group.dead.is_empty());
        unfinished.map(|(topic, name, _)| (topic.clone(), name.clone())).collect()
    }
}
