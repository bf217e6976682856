//! The audit of calls that change topics and groups.

use popq_protocol::wire::{self, Code, PutMode, request::Call};

use super::{
    During, Model,
    audits::code,
    flow::FOR_EVER,
    group::{End, Fixed, Group},
};
use crate::{node::Reply, time::ms};

impl Model {
    pub(super) fn administer(&mut self, call: &Call, reply: &Reply, when: During) -> bool {
        let mut deleted = Vec::new();
        let expected = match call {
            Call::PutTopic(put) => {
                // The model does not count queues, so for a topic that exists it takes either answer.
                let existed = self.topics.contains_key(&put.topic);
                self.topics.entry(put.topic.clone()).or_default();
                code(reply).filter(|&code| existed && code == Code::Conflict)
            }
            Call::PutGroup(put) => self.put_group(put, when),
            Call::Seek(seek) => self.seek(seek, when),
            Call::PauseKey(pause) => self.pause_key(pause, when),
            Call::RetryNow(of) => self.retry_now(of, when),
            Call::DeleteTopic(delete) => {
                let topic = self.topics.remove(&delete.topic);
                topic
                    .map(|topic| deleted.extend(topic.groups.into_values()))
                    .is_none()
                    .then_some(Code::NotFound)
            }
            Call::DeleteGroup(delete) => {
                if let Some(topic) = self.topics.get_mut(&delete.topic) {
                    deleted.extend(topic.groups.remove(&delete.group));
                    topic.has_lost_a_group |= !deleted.is_empty();
                }
                deleted.is_empty().then_some(Code::NotFound)
            }
            _ => panic!("the model does not know {call:?}"),
        };
        for group in &deleted {
            let (least, most) = self.moved_by(group, when);
            self.moved_by_deleted = (self.moved_by_deleted.0 + least, self.moved_by_deleted.1 + most);
        }
        for receipt in deleted.iter().flat_map(Group::receipts) {
            self.leases.get_mut(&receipt).unwrap().ended = Some((End::Deleted, when.from));
        }
        assert_eq!(code(reply), expected, "{call:?}");
        expected.is_none()
    }

    fn put_group(&mut self, put: &wire::PutGroup, when: During) -> Option<Code> {
        let settings = put.settings.clone().unwrap();
        if put.mode() == PutMode::Create {
            let topic = self.topics.entry(put.topic.clone()).or_default();
            let fixed = Fixed {
                max_attempts: settings.max_attempts(),
                backoff: (ms(settings.backoff_min_ms()), ms(settings.backoff_max_ms())),
                max_age_ms: settings.max_age_ms.filter(|&max_age_ms| max_age_ms > 0),
                forwards: !settings.dead_letter_topic().is_empty(),
            };
            let new = Group { fixed, ..topic.new_group(&put.group, when.to) };
            let group = topic.groups.entry(put.group.clone()).or_insert(new);
            return (group.fixed != fixed).then_some(Code::Conflict);
        }
        let Some(group) = self.topics.get_mut(&put.topic).and_then(|topic| topic.groups.get_mut(&put.group))
        else {
            return Some(Code::NotFound);
        };
        (group.invisible, group.max_in_flight) = (ms(settings.invisible_ms()), settings.max_in_flight());
        (group.paused, group.changed_at) = (settings.paused(), when.to);
        group.once_for = ms(settings.once_for_ms());
        group.set_per_key(settings.per_key.unwrap_or(group.per_key), when.to);
        group.set_flow(&settings, when.to);
        None
    }

    fn pause_key(&mut self, pause: &wire::PauseKey, when: During) -> Option<Code> {
        let group = self.topics.get_mut(&pause.topic).and_then(|topic| topic.groups.get_mut(&pause.group));
        let Some(group) = group else { return Some(Code::NotFound) };
        let time = pause.for_ms.map_or(FOR_EVER, ms);
        group.flow.pause(&pause.key, when.later(time, time), false);
        None
    }

    /// The workload seeks to now, or to the oldest message.
    fn seek(&mut self, seek: &wire::Seek, when: During) -> Option<Code> {
        let view = self.view(&seek.topic, &seek.group, when);
        let maybe_gone = view.group.unacked.keys().filter(|&&id| view.may_be_gone(id)).count() as u64;
        let topic = self.topics.get_mut(&seek.topic).unwrap();
        let group = topic.groups.get_mut(&seek.group).unwrap();
        for receipt in group.receipts() {
            self.leases.get_mut(&receipt).unwrap().ended = Some((End::Deleted, when.from));
        }
        let before = group.unacked.len();
        group.done.clear();
        group.flow.mix_up_keys();
        group.overtakers.clear();
        group.removed.values_mut().for_each(|is_sure| *is_sure = false);
        if seek.to.unwrap().at_ms.is_some() {
            group.replayed += (topic.messages.len() - before) as u64 + maybe_gone;
            (group.gone, group.changed_at) = (group.gone + maybe_gone, when.to);
            let mut group = topic.groups.remove(&seek.group).unwrap();
            topic.give_all_to(&mut group);
            topic.groups.insert(seek.group.clone(), group);
            return None;
        }
        group.unacked.retain(|id, _| topic.timed.get(id).is_some_and(|timed| timed.ready_by.is_none()));
        group.unacked.values_mut().for_each(|message| message.may_be_skipped = true);
        group.gone += (before - group.unacked.len()) as u64;
        None
    }

    fn retry_now(&mut self, of: &wire::RetryNow, when: During) -> Option<Code> {
        let Some(group) = self.topics.get_mut(&of.topic).and_then(|topic| topic.groups.get_mut(&of.group))
        else {
            return Some(Code::NotFound);
        };
        for waits in group.unacked.values_mut().filter_map(|message| message.waits.as_mut()) {
            *waits = During { from: waits.from.min(when.from), to: waits.to.min(when.to) };
        }
        for receipt in group.receipts() {
            let lease = self.leases.get_mut(&receipt).unwrap();
            lease.hurried |= lease.due.from <= when.to;
        }
        None
    }
}
