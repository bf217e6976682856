//! Which messages a pop must take, and which it must not.

use popq_protocol::wire::{self, KeyMode};

use super::{During, Model, Topic, flow::RESCANS_WITHIN, group::Group, group_of};
use crate::node::BOUNDS;

/// Pops go by this.
type Rank = (u32, (u64, u64));

/// One group of one topic, at one time.
pub struct View<'a> {
    pub model: &'a Model,
    pub topic: &'a Topic,
    pub group: &'a Group,
    pub when: During,
}

impl View<'_> {
    /// The least and the greatest that it may be: a timer's sequence is not known.
    pub fn rank(&self, id: u64) -> (Rank, Rank) {
        let sequence =
            self.group.unacked.get(&id).expect("an unknown, acked or dead message is leased").sequence;
        let class = 9 - self.topic.messages[&id].priority;
        match self.topic.timed.contains_key(&id) && sequence.1 == 0 {
            true => ((class, (0, 0)), (class, (u64::MAX, 0))),
            false => ((class, sequence), (class, sequence)),
        }
    }

    /// Whether it may have been skipped or have expired.
    pub fn may_be_gone(&self, id: u64) -> bool {
        let message = &self.group.unacked[&id];
        let may_expire = |ttl_ms| {
            let (least, most) = self.model.wall.span(During { from: message.arrived.from, to: self.when.to });
            message.fresh && most - least > ttl_ms
        };
        let may_be_too_old = |max_age_ms| {
            let (least, most) = self.model.wall.span(During { to: self.when.to, ..self.topic.sent[&id] });
            most - least > max_age_ms
        };
        message.may_be_skipped
            || self.topic.messages[&id].ttl_ms.is_some_and(may_expire)
            || self.group.fixed.max_age_ms.is_some_and(may_be_too_old)
    }

    fn same_key(&self, id: u64) -> impl Iterator<Item = u64> {
        let key = &self.group.unacked[&id].key;
        let others = self
            .group
            .unacked
            .iter()
            .filter(move |(other, message)| **other != id && key.is_some() && message.key == *key);
        others.map(|(&other, _)| other)
    }

    /// How many leases the rate and the pause of its key certainly allow.
    pub fn key_allowance(&self, id: u64) -> u64 {
        let key = self.group.unacked[&id].key.as_ref();
        key.map_or(u64::MAX, |key| self.group.flow.key_allowance(key, self.when, self.model.calm_since))
    }

    /// Whether a new setting may have yet to reach the message's key.
    fn may_await_rescan(&self, id: u64) -> bool {
        let is_recent =
            |at: std::time::Duration| at.max(self.model.calm_since) + RESCANS_WITHIN > self.when.from;
        let may_be_in_line = self.group.has_been_fair || self.group.unacked[&id].key.is_some();
        may_be_in_line && self.group.keys_changed_at.is_some_and(is_recent)
    }

    /// Whether no timer, ttl or key keeps it back for certain.
    pub fn is_free(&self, id: u64) -> bool {
        let (group, message) = (self.group, &self.group.unacked[&id]);
        if self.topic.timed.get(&id).is_some_and(|timed| timed.ready_by.is_none_or(|by| by > self.when.from))
            || self.may_be_gone(id)
            || self.may_await_rescan(id)
            || self.key_allowance(id) == 0
        {
            return false;
        }
        let leads = |other| {
            !message.unordered
                && (message.fresh || group.is_ordered())
                && group.unacked[&other].fresh
                && self.rank(id).1 < self.rank(other).0
        };
        group.per_key.mode() == KeyMode::Any || self.same_key(id).all(leads)
    }

    pub fn is_certainly_ready(&self, id: u64) -> bool {
        self.group.unacked[&id].is_certainly_ready(self.when, self.model.calm_since) && self.is_free(id)
    }

    /// A pop takes as many as it may, in turn.
    pub fn check_choice(&self, pop: &wire::Pop, popped: &wire::Popped, said_full: bool) {
        let (group, count) = (self.group, popped.rows().len() as u64);
        assert!(count <= u64::from(pop.max), "too many");
        let mut reached = Rank::default();
        for delivery in &popped.rows() {
            // A fair group keeps to priorities alone. `turns` checks the rest.
            let (least, most) = match self.rank(delivery.id) {
                ((class, _), _) if group.is_fair => ((class, (0, 0)), (class, (u64::MAX, 0))),
                rank => rank,
            };
            // It may have been freed in the middle of the pop: when a message of its key was dropped,
            // or got in line again after a change of `per_key`.
            // One gets in line again if either of the two is from before that change.
            let freed = || {
                let is_unordered = |id| group.unacked[&id].unordered;
                self.same_key(delivery.id)
                    .any(|other| self.may_be_gone(other) || is_unordered(other) || is_unordered(delivery.id))
            };
            // Its key's time may have come before the background has got to it.
            let key = group.unacked[&delivery.id].key.as_ref();
            let is_noticed_late =
                self.may_await_rescan(delivery.id) || key.is_some_and(|key| group.flow.may_time(key));
            assert!(reached < most || freed() || is_noticed_late, "message {} is out of order", delivery.id);
            reached = reached.max(least);
        }
        if group.paused {
            return assert!(count == 0 && !said_full, "a paused group is served");
        }
        let (least_held, most_held) = self.model.held(group, self.when);
        let may_be_full = most_held + count >= group.max_in_flight;
        assert!(count == 0 || least_held + count <= group.max_in_flight, "past max_in_flight");
        assert!(!said_full || may_be_full, "the group is not full");

        // A pop's effort goes into parking a message or passing over it, and into reading the key of one in vain.
        let effort =
            group.unacked.iter().map(|(&id, message)| match message.key.is_some() || group.has_been_fair {
                true => 2,
                false => u32::from(self.may_be_gone(id)),
            });
        let is_at_rate = count >= group.flow.allowance(self.when);
        let cut_short = (popped.again || popped.more) && effort.sum::<u32>() >= BOUNDS.passed_per_pop;
        assert!(cut_short || !popped.again, "a pop stops for nothing");
        if count < u64::from(pop.max) && !may_be_full && !is_at_rate && !cut_short {
            reached = (u32::MAX, (0, 0));
        }
        for &id in group.unacked.keys().filter(|&&id| self.topic.offers(pop, id) && self.rank(id).1 < reached)
        {
            let taken = popped.deliveries.as_ref().map_or(&[][..], |all| &all.ids);
            let is_key_at_rate = || {
                self.same_key(id).filter(|other| taken.contains(other)).count() as u64
                    >= self.key_allowance(id)
            };
            assert!(
                taken.contains(&id) || !self.is_certainly_ready(id) || is_key_at_rate(),
                "message {id} is ready and was passed over"
            );
        }
    }

    fn check_lease(&self, id: u64) {
        let (group, message, wall) = (self.group, &self.group.unacked[&id], &self.model.wall);
        let ttl_ms = self.topic.messages[&id].ttl_ms.filter(|_| message.fresh);
        if let Some(ttl_ms) = ttl_ms.into_iter().chain(group.fixed.max_age_ms).min() {
            let by = self.topic.timed.get(&id).and_then(|timed| timed.ready_by).unwrap_or_default();
            // Once a redriven message has been leased, its age counts from its first arrival again.
            let from = if message.fresh { message.arrived.from } else { self.topic.sent[&id].from };
            let ready_ms = wall.span(During { from, to: message.arrived.to.max(by) }).1;
            assert!(wall.span(self.when).0 <= ready_ms + ttl_ms, "message {id} has expired");
        }
        assert!(!group.filters_out(&self.topic.messages[&id]), "message {id} does not match the filter");
        let done = message
            .key
            .as_ref()
            .and_then(|key| group.done.get(key))
            .filter(|_| group.per_key.mode() == KeyMode::Once);
        assert!(done.is_none_or(|until| until.from <= self.when.to), "the key of message {id} is done");

        let is_held = |other: &u64| {
            group.unacked[other]
                .receipt
                .as_ref()
                .is_some_and(|receipt| self.model.leases[receipt].due.from > self.when.to)
        };
        let held = self.same_key(id).filter(is_held).count() as u32;
        assert!(
            group.per_key.mode() != KeyMode::Limited || held < group.per_key.limit,
            "past the key's limit"
        );
        for other in self.same_key(id).filter(|_| group.is_ordered() && !message.unordered) {
            let is_before = self.rank(other).0.0 == self.rank(id).0.0 && self.rank(other).1 < self.rank(id).0;
            assert!(
                !is_before || group.unacked[&other].unordered || self.may_be_gone(other),
                "{id} overtakes {other}"
            );
        }
    }
}

impl Model {
    pub(super) fn view<'a>(&'a self, topic: &str, group: &str, when: During) -> View<'a> {
        let topic = &self.topics[topic];
        View { model: self, topic, group: &topic.groups[group], when }
    }

    /// The message is leased, so its timer has fired, and whatever held it or its key has ended.
    pub(super) fn admit(&mut self, pop: &wire::Pop, id: u64, when: During) {
        let view = self.view(&pop.topic, group_of(pop), when);
        let rivals: Vec<_> = view.same_key(id).filter(|_| view.group.is_ordered()).chain([id]).collect();
        let topic = self.topics.get_mut(&pop.topic).unwrap();
        topic.timed.get_mut(&id).into_iter().for_each(|timed| timed.is_seen_ready(&self.wall, when.to));
        let group = topic.groups.get_mut(group_of(pop)).unwrap();
        for rival in rivals {
            if let Some(receipt) = group.unacked[&rival].receipt.clone() {
                group.revive(self.leases.get_mut(&receipt).unwrap(), when.to);
            }
        }
        assert!(!group.dead.contains_key(&id), "a message is leased after its last attempt");
        self.view(&pop.topic, group_of(pop), when).check_lease(id);
    }
}
