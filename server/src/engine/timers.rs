//! Falling due: a scheduled message moves into a log, in one commit.

use std::time::Duration;

use super::{
    Engine, Now, Tick,
    log::Arrival,
    pending, run,
    troubles::{Chore, Owner},
};
use crate::store::{
    Family, StoreError,
    keys::{self, Timers, TopicId},
    rows::{Moved, Origin, Pending, PendingMessage, Timer},
};

/// One slice moves about this much, where each message counts for at least `LEAST_BYTES`.
const SLICE_BYTES: usize = if cfg!(test) { 4 << 10 } else { 1 << 20 };
const LEAST_BYTES: usize = 1024;
/// The wall clock can step while the broker sleeps, so it is looked at this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn next_timer(&self, now: Now) -> Option<Tick> {
        let ahead = Duration::from_millis(self.timers.next()?.saturating_sub(now.over_ms()));
        Some(now.tick + ahead.min(LONGEST_SLEEP))
    }

    pub(super) fn fire_timers(&mut self, now: Now) {
        // They share the slice, so that one topic's backlog makes no other late.
        let due: Vec<_> = self.timers.all_due(now.over_ms()).take(SLICE_BYTES / LEAST_BYTES).collect();
        let mut spent = 0;
        for &topic in &due {
            let mut bytes = SLICE_BYTES - SLICE_BYTES / due.len();
            let before = bytes;
            let next = self.fire_timers_of(topic, &mut bytes, now);
            self.report(Owner::Topic(topic), Chore::Firing, &next);
            self.timers.set(topic, next.unwrap_or(Some(now.wall_ms + 1000)));
            self.after_change_of(topic, now);
            spent += bytes - before;
            if spent > 8 * SLICE_BYTES {
                break;
            }
        }
    }

    /// Gives the due time of the first that is left.
    fn fire_timers_of(
        &mut self,
        topic_id: TopicId,
        bytes: &mut usize,
        now: Now,
    ) -> Result<Option<u64>, StoreError> {
        let Some(topic) = self.catalog.topic_mut(topic_id) else { return Ok(None) };
        let mut queues = topic.spread(SLICE_BYTES / LEAST_BYTES);
        while let Some((order, Timer { time, id, in_line_since_ms })) =
            topic.pending.next_due(&self.rows, topic.settings.line_delay_ms)?
        {
            if time > now.over_ms() || *bytes >= SLICE_BYTES {
                return Ok(Some(time));
            }
            let found = pending::message(&self.rows, topic_id, id)
                .and_then(|found| found.ok_or_else(|| pending::missing(&Timers::Messages.of(topic_id, id))));
            *bytes += found.as_ref().map_or(0, |found| found.message.view().weight()).max(LEAST_BYTES);
            let PendingMessage { message, sent_at_ms } = match found {
                Err(error @ StoreError::Damaged(_)) => {
                    tracing::error!(%error, "message {id:016x} cannot be delivered, and stays scheduled");
                    topic.pending.pass_over_first(&mut self.rows, order);
                    continue;
                }
                found => found?,
            };
            let state = Pending {
                due_ms: Some(time),
                in_line_since_ms,
                key: message.key.clone(),
                bytes: run::size(&message.view()),
                ..Default::default()
            };
            topic.pending.remove(&mut self.rows, id, &state);

            let turn = topic.ids.take(1, topic_id, &mut self.state, &mut self.rows);
            self.rows.put(Family::Index, keys::moved(topic_id, id), &Moved { turn, committed: message.hold });
            let log = topic.log_for(&message, &mut queues);
            let arrival = Arrival { turn, ready_at_ms: now.wall_ms, origin: Some(Origin { id, sent_at_ms }) };
            self.log.append(&mut self.rows, topic, log, arrival, &message.view());
        }
        Ok(None)
    }
}
