//! Fairness: which key a fair group must serve next, and how long a key may wait.

use std::collections::BTreeSet;

use popq_protocol::wire::{self, KeyMode};

use super::{During, Model, choice::View, group::Overtakers, group_of};
use crate::{node::BOUNDS, time::ms};

/// With no pop, a message is in its key's line this long after it became ready.
const SORTED_WITHIN: std::time::Duration = ms(1500);

impl View<'_> {
    /// The least and the most leases that the key may have. Messages without a key share one.
    pub fn held_by(&self, key: &Option<String>) -> (usize, usize) {
        let of_key = self.group.unacked.values().filter(|message| message.key == *key);
        let leases =
            of_key.filter_map(|message| message.receipt.as_ref()).map(|receipt| &self.model.leases[receipt]);
        (leases.clone().filter(|lease| lease.due.from > self.when.to).count(), leases.count())
    }

    fn may_be_unsorted(&self, id: u64) -> bool {
        let (group, message) = (self.group, &self.group.unacked[&id]);
        let since = message.arrived.to.max(group.changed_at).max(self.model.calm_since);
        group.filters
            || !message.fresh
            || self.topic.timed.contains_key(&id)
            || since + SORTED_WITHIN > self.when.from
    }

    /// Gives the overtakers as they are after the pop.
    fn check_turns(&self, pop: &wire::Pop, ids: &[u64], mut overtakers: Overtakers) -> Overtakers {
        let (group, all) = (self.group, || self.group.unacked.keys().copied());
        let key_of = |id: u64| &group.unacked[&id].key;
        let sorts_all = all().filter(|&id| self.may_be_unsorted(id)).count() < BOUNDS.passed_per_pop as usize;
        let waiting =
            all().filter(|&id| self.is_certainly_ready(id) && (sorts_all || !self.may_be_unsorted(id)));
        let waiting = BTreeSet::from_iter(waiting);
        overtakers.retain(|id, _| waiting.contains(id));

        for (index, &served) in ids.iter().enumerate() {
            let (earlier, priority) = (&ids[..index], self.topic.messages[&served].priority);
            let taken = |key| earlier.iter().filter(|&&id| key_of(id) == key).count();
            let leases = self.held_by(key_of(served)).0 + taken(key_of(served));
            for &id in waiting.iter().filter(|&&id| id != served && !earlier.contains(&id)) {
                let key = key_of(id);
                let may_have_another = key.is_none() || group.per_key.mode() == KeyMode::Any;
                if self.topic.messages[&id].priority != priority
                    || !self.topic.offers(pop, id)
                    || (taken(key) > 0 && !may_have_another)
                    || self.key_allowance(id) <= taken(key) as u64
                {
                    continue;
                }
                if key == key_of(served) {
                    assert!(
                        self.rank(served).0 <= self.rank(id).1,
                        "{served} overtakes {id}, of its own key"
                    );
                    continue;
                }
                let its_leases = self.held_by(key).1 + taken(key);
                assert!(leases <= its_leases, "{served} is served before {id}, whose key has fewer leases");
                let is_first =
                    its_leases > 0 || overtakers.entry(id).or_default().insert(key_of(served).clone());
                assert!(is_first, "{id} waits for a second lease of the key of {served}");
            }
            overtakers.retain(|&id, _| key_of(id) != key_of(served));
        }
        overtakers
    }
}

impl Model {
    pub(super) fn check_turns(&mut self, pop: &wire::Pop, popped: &wire::Popped, when: During) {
        let view = self.view(&pop.topic, group_of(pop), when);
        let ids = popped.deliveries.as_ref().map_or(&[][..], |all| &all.ids);
        if view.group.is_fair && !ids.is_empty() {
            let overtakers = view.check_turns(pop, ids, view.group.overtakers.clone());
            let topic = self.topics.get_mut(&pop.topic).unwrap();
            topic.groups.get_mut(group_of(pop)).unwrap().overtakers = overtakers;
        }
    }
}
