//! Sending.

use std::{collections::HashMap, time::Duration};

use popq_protocol::{
    limits,
    wire::{self, Code, Refusal, due::When, reply::Answer},
};

use super::{Engine, Now, catalog::Topic, forget, log::Arrival, look_ahead::LOOK_WITHIN, pending::Wait};
use crate::store::{
    Key, Rows,
    keys::{self, TopicId},
};

/// A client checks a due time against its own clock, and what it lets through must not fail the
/// calls that share its request.
pub const CLOCK_SLACK_MS: u64 = 24 * 3600 * 1000;

/// The marks of a request's dedup ids, with the id of the message that has each.
pub struct Seen(HashMap<Key, u64>);

impl Engine {
    /// Stores all of the messages or none.
    pub(super) fn send(&mut self, send: wire::Send, now: Now) -> Result<Answer, Refusal> {
        self.check_sends(&[&send], now)?;
        let mut seen = self.prepare_sends(&[&send], now)?;
        Ok(Answer::Sent(self.store_send(&send, &mut seen, now)))
    }

    /// Those of one request.
    pub(super) fn check_sends(&self, sends: &[&wire::Send], now: Now) -> Result<(), Refusal> {
        let count = sends.iter().map(|send| send.batch().count()).sum();
        limits::at_most("the number of messages in one request", count, limits::MAX_BATCH)?;
        for send in sends {
            send.batch().check()?;
            limits::messages(send.batch().iter(), self.rules.max_body_bytes, now.wall_ms + CLOCK_SLACK_MS)?;
            if let Some(index) = send.batch().iter().position(|message| !message.is_intact()) {
                let message = format!("the body of message {} does not match its checksum", index + 1);
                return Err(Refusal::new(Code::Invalid, message));
            }
        }
        Ok(())
    }

    /// Finds room for sends that are checked, and makes their topics. After that none can fail.
    pub(super) fn prepare_sends(&mut self, sends: &[&wire::Send], now: Now) -> Result<Seen, Refusal> {
        self.make_room(sends, now)?;
        let mut seen = HashMap::new();
        for send in sends {
            let Some(topic) = self.catalog.find_topic(&send.topic) else { continue };
            for dedup_id in send.batch().labels.iter().filter_map(|labels| labels.dedup_id.as_deref()) {
                let key = keys::dedup_mark(topic.id, dedup_id);
                seen.extend(forget::mark(&self.rows, &key, now.tick)?.map(|mark| (key, mark.id)));
            }
        }
        self.make_missing_topics(sends.iter().map(|send| send.topic.as_str()))?;
        Ok(Seen(seen))
    }

    /// It writes nothing per group.
    pub(super) fn store_send(&mut self, send: &wire::Send, seen: &mut Seen, now: Now) -> wire::Sent {
        let topic_id = self.catalog.find_topic(&send.topic).expect("the send is prepared").id;
        let topic = self.catalog.topic_mut(topic_id).expect("it was just found");
        let first_id = topic.ids.take(send.batch().count(), topic_id, &mut self.state, &mut self.rows);
        let mut queues = topic.spread(send.batch().count());
        let mut duplicates = Vec::new();
        for (id, message) in (first_id..).zip(send.batch().iter()) {
            let labels = message.labels();
            if let Some(dedup_id) = &labels.dedup_id {
                let key = keys::dedup_mark(topic_id, dedup_id);
                let first = *seen.0.entry(key.clone()).or_insert(id);
                if first != id {
                    duplicates.push(wire::Duplicate { index: (id - first_id) as u32, id: first });
                    continue;
                }
                let window = Duration::from_millis(topic.settings.dedup_window_ms);
                self.forget.put_mark(&mut self.rows, key, id, now.tick + window);
            }
            let has_due_timers = || self.timers.is_due(topic_id, now.over_ms());
            if let Some(wait) = topic.wait_of(&self.rows, labels, has_due_timers, now) {
                topic.pending.add(&mut self.rows, id, message.to_message(), wait, now);
            } else {
                let log = topic.log_for(labels, &mut queues);
                let arrival = Arrival { turn: id, ready_at_ms: now.wall_ms, origin: None };
                self.log.append(&mut self.rows, topic, log, arrival, &message);
            }
        }
        self.after_change_of(topic_id, now);
        wire::Sent { first_id, duplicates }
    }

    /// To be called whenever a topic has new messages, or its pending ones have changed.
    pub(super) fn after_change_of(&mut self, id: TopicId, now: Now) {
        let Some(topic) = self.catalog.topic_mut(id) else { return };
        if let Some(due_ms) = topic.pending.save(&mut self.rows) {
            self.timers.no_later_than(id, due_ms);
        }
        if topic.pending.counts().held > 0 {
            self.holding.insert(id)
        } else {
            self.holding.remove(&id)
        };
        self.trim_later(id, now.tick);
        self.looks.no_later_than(id, now.tick + LOOK_WITHIN);
        if planted!(WakesNobodyOnASend) {
            return;
        }
        for group in self.waiters.groups_of(id) {
            self.rouse(group, now.tick);
        }
    }
}

impl Topic {
    /// `None` if a message with these labels is ready at once.
    fn wait_of(
        &mut self,
        rows: &Rows,
        labels: &wire::Message,
        has_due_timers: impl FnOnce() -> bool,
        now: Now,
    ) -> Option<Wait> {
        let in_line = !labels.hold && matches!(labels.due.and_then(|due| due.when), Some(When::InLineMs(_)));
        let longest_ms = self.settings.line_delay_ms.filter(|_| in_line).unwrap_or(u64::MAX);
        let due_ms = labels
            .due
            .map(|due| now.due_ms(due).min(now.wall_ms.saturating_add(longest_ms)))
            .filter(|&due_ms| due_ms > now.wall_ms && !planted!(IgnoresDueTimes));
        if labels.hold || due_ms.is_some() {
            return Some(Wait { due_ms, unscheduled: false, in_line });
        }
        // It must overtake neither its line, nor a message of its key that is due and has yet to fire.
        let waits = (in_line && self.pending.has_line(rows))
            || (labels.key.is_some()
                && has_due_timers()
                && matches!(self.pending.next_due(rows, self.settings.line_delay_ms), Ok(Some((_, first))) if first.time <= now.over_ms()));
        waits.then_some(Wait {
            due_ms: Some(now.over_ms()),
            unscheduled: !planted!(CancelsAPlainMessage),
            in_line,
        })
    }
}
