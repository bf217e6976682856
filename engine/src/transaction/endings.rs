//! Telling barriers and waits that messages have ended. In a topic that has neither, nothing is noted.

use std::collections::{BTreeMap, BTreeSet};

use popq_protocol::wire::Ending;

use super::waiter::WaiterId;
use crate::{
    planted::Bug,
    rows::{GroupId, TopicId, deferred::DeferredState},
};

/// What has become of one message of a barrier.
pub struct Change {
    pub topic: TopicId,
    pub barrier: u64,
    scope: Scope,
    pub event: Event,
}

/// The numbers of the groups for which a change holds.
enum Scope {
    One(u64),
    AllBut(Vec<u64>),
}

impl Change {
    pub fn holds_for(&self, group: u64) -> bool {
        match &self.scope {
            Scope::One(number) => *number == group,
            Scope::AllBut(numbers) => !numbers.contains(&group),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Event {
    Ended(Ending),
    /// A dead letter is unfinished again.
    Redriven,
}

#[derive(Default)]
pub struct Endings {
    /// The topics that have barriers which have not fired.
    counting: BTreeSet<TopicId>,
    /// The engine hands these to their barriers before its next command.
    changes: Vec<Change>,
    /// The ids of the messages that are waited for.
    awaited: BTreeSet<(TopicId, u64, WaiterId)>,
    waits: BTreeMap<WaiterId, Vec<(TopicId, u64)>>,
    woken: Vec<WaiterId>,
}

impl Endings {
    /// Whether anything must be told of the topic's messages.
    pub fn are_wanted(&self, topic: TopicId) -> bool {
        self.counting.contains(&topic) || self.waiters(topic, 0, u64::MAX).next().is_some()
    }

    pub fn set_counting(&mut self, topic: TopicId, has_unfired_barriers: bool) {
        match has_unfired_barriers {
            true => self.counting.insert(topic),
            false => self.counting.remove(&topic),
        };
    }

    /// Notes an event of the message with this id, for one group.
    pub fn note(&mut self, group: GroupId, id: u64, barrier: Option<u64>, event: Event) {
        self.add(group.topic, Scope::One(group.number), id, barrier, event);
    }

    /// Notes that a deferred message is gone, for every group that had not dropped it.
    pub fn note_cancelled(&mut self, topic: TopicId, id: u64, state: &DeferredState) {
        self.add(
            topic,
            Scope::AllBut(state.dropped_by.clone()),
            id,
            state.barrier,
            Event::Ended(Ending::Cancelled),
        );
    }

    fn add(&mut self, topic: TopicId, scope: Scope, id: u64, barrier: Option<u64>, event: Event) {
        self.changes.extend(barrier.map(|barrier| Change { topic, barrier, scope, event }));
        if !Bug::WakesNoWait.is_planted() {
            self.wake(topic, id, id);
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}

/// Waits. One that is woken only asks again, so waking too many does no harm.
impl Endings {
    pub fn wait(&mut self, waiter: WaiterId, messages: Vec<(TopicId, u64)>) {
        self.awaited.extend(messages.iter().map(|&(topic, id)| (topic, id, waiter)));
        self.waits.insert(waiter, messages);
    }

    /// Says whether it was waiting.
    pub fn stop_waiting(&mut self, waiter: WaiterId) -> bool {
        let Some(messages) = self.waits.remove(&waiter) else { return false };
        messages.into_iter().for_each(|(topic, id)| _ = self.awaited.remove(&(topic, id, waiter)));
        true
    }

    /// Any of the topic's messages may have ended, as after a seek or a delete.
    pub fn wake_all(&mut self, topic: TopicId) {
        self.wake(topic, 0, u64::MAX);
    }

    pub(super) fn take_woken(&mut self) -> Vec<WaiterId> {
        std::mem::take(&mut self.woken)
    }

    fn wake(&mut self, topic: TopicId, first_id: u64, last_id: u64) {
        for waiter in Vec::from_iter(self.waiters(topic, first_id, last_id)) {
            if self.stop_waiting(waiter) {
                self.woken.push(waiter);
            }
        }
    }

    fn waiters(&self, topic: TopicId, first_id: u64, last_id: u64) -> impl Iterator<Item = WaiterId> {
        let range = (topic, first_id, WaiterId(0))..=(topic, last_id, WaiterId(u64::MAX));
        self.awaited.range(range).map(|&(.., waiter)| waiter)
    }
}
