//! The audit of sends, and of what becomes of scheduled and held messages.

use std::{collections::BTreeSet, time::Duration};

use popq_protocol::wire::{self, Status, decide::Action, due::When, reply::Answer};

use super::{During, Model, wall::Wall};
use crate::{
    calls::summed,
    node::Reply,
    time::{ms, secs},
};

const DEDUP_WINDOW: Duration = secs(600);
/// The time for a timer to fire and be stored, behind others.
const FIRES_WITHIN: Duration = ms(200);

/// A message that was sent with a due time or held, or that may wait behind timers that are due.
#[derive(Debug)]
pub struct Timed {
    /// It cannot be ready before the wall clock says the first, and must be after it says the second.
    due: (u64, u64),
    /// When that was set.
    set: During,
    pub held: bool,
    committed: bool,
    /// It was sent with no due time and not held, so nothing may be decided about it.
    is_plain: bool,
    pub ready_by: Option<Duration>,
}

impl Timed {
    fn set_due(&mut self, due: Option<When>, wall: &Wall, when: During) {
        let (least, most) = wall.span(when);
        self.set = when;
        self.due = match due.unwrap_or(When::AtMs(0)) {
            When::AtMs(at_ms) => (at_ms, at_ms.max(most)),
            When::Debounce(_) => panic!("only the workload of `jobs` debounces"),
            When::DelayMs(delay_ms) | When::InLineMs(delay_ms) => (least + delay_ms, most + delay_ms),
        };
    }

    pub fn is_seen_ready(&mut self, wall: &Wall, by: Duration) {
        if self.ready_by.is_none() {
            assert!(
                !self.held && wall.span(During { to: by, ..self.set }).1 >= self.due.0,
                "{self:?} is early"
            );
            self.ready_by = Some(by);
        }
    }

    pub fn catch_up(&mut self, wall: &Wall, calm_since: Duration, now: Duration) {
        let then = now.saturating_sub(FIRES_WITHIN);
        if self.ready_by.is_none()
            && !self.held
            && then > calm_since.max(wall.last_step() + secs(1)).max(self.set.to)
        {
            self.ready_by = (wall.span(During { from: then, to: then }).0 > self.due.1).then_some(now);
        }
    }
}

impl Model {
    pub(super) fn send(&mut self, send: &wire::Send, reply: &Reply, when: During) -> bool {
        if self.disk_is_full {
            assert_eq!(super::audits::code(reply), Some(wire::Code::NoRoom));
            return false;
        }
        let Ok(Some(Answer::Sent(sent))) = reply else { panic!("a send got {reply:?}") };
        let topic = self.topics.entry(send.topic.clone()).or_default();
        assert!(sent.first_id > topic.last_id, "ids do not grow");
        let messages = Vec::from_iter(send.batch().iter().map(|message| message.to_message()));
        for ((index, id), message) in (0..).zip(sent.first_id..).zip(&messages) {
            assert!(self.ids.insert(id), "an id is used again");
            topic.last_id = id;
            let first = message.dedup_id.as_ref().and_then(|dedup_id| topic.dedup.get(dedup_id));
            if let Some(duplicate) = sent.duplicates.iter().find(|duplicate| duplicate.index == index) {
                assert!(
                    first.is_some_and(|(id, until)| *id == duplicate.id && when.from <= until.to),
                    "a false duplicate"
                );
                continue;
            }
            assert!(first.is_none_or(|(_, until)| until.from <= when.to), "a duplicate is stored");
            topic.dedup.extend(
                message.dedup_id.clone().map(|key| (key, (id, when.later(DEDUP_WINDOW, DEDUP_WINDOW)))),
            );
            // One with a key gets in line behind timers that are due.
            let most_ms = self.wall.span(when).1;
            let is_due = |timed: &Timed| !timed.held && timed.ready_by.is_none() && timed.due.0 <= most_ms;
            let is_plain = !message.hold && message.due.is_none();
            if !is_plain || (message.key.is_some() && topic.timed.values().any(is_due)) {
                let (held, committed) = (message.hold, false);
                let mut timed = Timed { due: (0, 0), set: when, held, committed, is_plain, ready_by: None };
                timed.set_due(message.due.and_then(|due| due.when), &self.wall, when);
                topic.timed.insert(id, timed);
            }
            topic.messages.insert(id, summed(wire::Message { due: None, hold: false, ..message.clone() }));
            topic.sent.insert(id, when);
            topic.groups.values_mut().for_each(|group| group.add(id, message, (id, 0), when));
        }
        true
    }

    pub(super) fn decide(&mut self, decide: &wire::Decide, reply: &Reply, when: During) -> bool {
        if decide.of_key.as_ref().is_some_and(|of| !self.topics.contains_key(&of.topic)) {
            return super::audits::not_found(reply);
        }
        let Ok(Some(Answer::Decided(decided))) = reply else { panic!("{decide:?} got {reply:?}") };
        match &decide.of_key {
            Some(of) => self.check_chosen(of, decide.action.unwrap(), decided, when),
            None => assert!(decided.decisions.iter().map(|decision| &decision.id).eq(&decide.ids)),
        }
        for decision in &decided.decisions {
            self.decision(decision.id, decide.action.unwrap(), decision.status(), when);
        }
        true
    }

    /// A key stands for its messages that their senders scheduled or held, and for no other.
    fn check_chosen(&mut self, of: &wire::OfKey, action: Action, decided: &wire::Decided, when: During) {
        let topic = self.topics.get_mut(&of.topic).unwrap();
        let mut chosen = BTreeSet::from_iter(decided.decisions.iter().map(|decision| decision.id));
        for (id, timed) in topic.timed.range_mut(..decided.next.unwrap_or(u64::MAX)) {
            let is_wanted = topic.messages[id].key.as_ref() == Some(&of.key)
                && if let Action::Commit(_) = action { timed.held } else { !timed.is_plain };
            if is_wanted && !chosen.remove(id) {
                timed.is_seen_ready(&self.wall, when.to);
            }
        }
        assert!(chosen.is_empty(), "{action:?} of {of:?} also took {chosen:?}");
    }

    fn decision(&mut self, id: u64, action: Action, status: Status, when: During) {
        if status == Status::NotFound {
            self.topics
                .keys()
                .cloned()
                .collect::<Vec<_>>()
                .iter()
                .for_each(|name| self.note_unneeded(name, when));
            if self.topics.values().any(|topic| topic.unneeded.contains(&id)) {
                return;
            }
        }
        let Some(topic) = self.topics.values_mut().find(|topic| topic.messages.contains_key(&id)) else {
            let again = matches!(action, Action::Cancel(_)) && self.cancelled.contains(&id);
            return assert!(
                status == Status::NotFound || (again && status == Status::Ok),
                "{id} is {status:?}"
            );
        };
        let Some(timed) = topic.timed.get_mut(&id).filter(|timed| !timed.is_plain) else {
            return assert_eq!(status, Status::TooLate);
        };
        match (action, status) {
            (Action::Commit(_), _) if timed.committed => assert_eq!(status, Status::Ok),
            (_, Status::TooLate) => timed.is_seen_ready(&self.wall, when.to),
            _ if timed.ready_by.is_some() => panic!("{action:?} of {timed:?} is {status:?}"),
            (Action::Commit(_), Status::NotFound) if !timed.held => {}
            (Action::Commit(_), Status::Ok) if timed.held => {
                (timed.held, timed.committed) = (false, true);
                let latest = timed.due.1;
                // A time that was past when it was set has become that moment.
                let at_ms = if self.wall.span(timed.set).1 < timed.due.0 { timed.due.0 } else { 0 };
                timed.set_due(Some(When::AtMs(at_ms)), &self.wall, when);
                timed.due.1 = timed.due.1.max(latest);
            }
            (Action::Reschedule(due), Status::Ok) => timed.set_due(due.when, &self.wall, when),
            (Action::Cancel(_), Status::Ok) => {
                topic.messages.remove(&id);
                topic.timed.remove(&id);
                topic.dedup.retain(|_, (first, _)| *first != id);
                topic.groups.values_mut().for_each(|group| drop(group.unacked.remove(&id)));
                self.cancelled.insert(id);
            }
            _ => panic!("{action:?} of {timed:?} is {status:?}"),
        }
    }

    pub(super) fn ask(&mut self, ask: &wire::Ask, reply: &Reply, when: During) -> bool {
        let Ok(Some(Answer::Asked(asked))) = reply else { panic!("{ask:?} got {reply:?}") };
        let topic = self.topics.entry(ask.topic.clone()).or_default();
        for stored in &asked.messages {
            assert!(
                topic.timed[&stored.id].held && topic.sent[&stored.id].from + ms(ask.after_ms) <= when.to
            );
            assert_eq!(stored.message.as_ref(), topic.messages.get(&stored.id));
        }
        false
    }

    /// The ids of all messages that are held.
    pub fn held_ids(&self) -> Vec<u64> {
        self.topics
            .values()
            .flat_map(|topic| &topic.timed)
            .filter(|(_, timed)| timed.held)
            .map(|(&id, _)| id)
            .collect()
    }
}
