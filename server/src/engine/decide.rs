//! Cancelling, committing and rescheduling.

use popq_protocol::{
    limits,
    wire::{self, Code, Refusal, Status, decide::Action, reply::Answer},
};

use super::{Engine, Now, forget, ids, pending, send::CLOCK_SLACK_MS};
use crate::store::{
    Family, StoreError,
    keys::{self, Timers, TopicId},
    rows::{Moved, Pending},
};

impl Engine {
    pub(super) fn decide(&mut self, decide: &wire::Decide, now: Now) -> Result<Answer, Refusal> {
        let action = decide
            .action
            .ok_or_else(|| Refusal::new(Code::Unsupported, "this broker does not know that decision"))?;
        if let Action::Reschedule(due) = action {
            limits::due(&due, now.wall_ms + CLOCK_SLACK_MS)?;
        }
        limits::at_most("the number of ids in one request", decide.ids.len(), limits::MAX_DECISIONS)?;
        let (ids, next) = match &decide.of_key {
            None => (decide.ids.clone(), None),
            Some(of_key) if decide.ids.is_empty() => self.pending_of_key(of_key, action)?,
            Some(_) => return Err(Refusal::new(Code::Invalid, "give either ids or a key, not both")),
        };
        let mut decisions = Vec::with_capacity(ids.len());
        for id in ids {
            let status =
                self.decide_one(id, action, now).map_err(|error| Refusal::from(error).maybe_applied())?;
            decisions.push(wire::Decision { id, status: status.into() });
        }
        // So that a pop after this answer finds what is now due.
        self.fire_timers(now);
        Ok(Answer::Decided(wire::Decided { decisions, next }))
    }

    /// A page of ids, and where the next starts.
    fn pending_of_key(
        &self,
        of_key: &wire::OfKey,
        action: Action,
    ) -> Result<(Vec<u64>, Option<u64>), Refusal> {
        limits::at_most("the key's size in bytes", of_key.key.len(), limits::MAX_LABEL_BYTES)?;
        let topic = self.catalog.topic_named(&of_key.topic)?.id;
        let [start, end] = [of_key.start, u64::MAX].map(|id| Timers::by_key(topic, &of_key.key, id));
        let page = self.rows.scan(Family::Timers, start..end, limits::MAX_DECISIONS)?;
        let all: Vec<_> = page.iter().filter_map(|(key, _)| keys::last_number(key)).collect();
        let mut ids = Vec::new();
        for &id in &all {
            let is_chosen = |state: Pending| {
                if let Action::Commit(_) = action { state.is_held() } else { !state.unscheduled }
            };
            if pending::state(&self.rows, topic, id)?.is_some_and(is_chosen) {
                ids.push(id);
            }
        }
        Ok((ids, all.get(limits::MAX_DECISIONS - 1).map(|last| last + 1)))
    }

    fn decide_one(&mut self, id: u64, action: Action, now: Now) -> Result<Status, StoreError> {
        let Some(topic) = ids::topic_of(&self.rows, id)?.and_then(|topic| self.catalog.topic_mut(topic))
        else {
            return Ok(Status::NotFound);
        };
        let topic_id = topic.id;
        let Some(old) = pending::state(&self.rows, topic_id, id)? else {
            return self.no_longer_pending(topic_id, id, action, now);
        };
        // One that is overdue goes behind those that fell due before this call.
        let due_ms =
            |wanted: Option<u64>| wanted.filter(|&due_ms| due_ms > now.wall_ms).or(Some(now.over_ms()));
        match action {
            _ if old.unscheduled => return Ok(Status::TooLate),
            Action::Cancel(cancel) if cancel.unless_committed && old.committed => return Ok(Status::TooLate),
            Action::Cancel(_) => {
                if let Some(key) = old.dedup_id.as_ref().map(|dedup_id| keys::dedup_mark(topic_id, dedup_id))
                    && forget::mark(&self.rows, &key, now.tick)?.is_some_and(|mark| mark.id == id)
                {
                    self.rows.delete(Family::Keys, key);
                }
                topic.pending.remove(&mut self.rows, id, &old);
                let key = keys::cancelled_mark(topic_id, id);
                self.forget.put_mark(&mut self.rows, key, id, now.tick + limits::REPEAT_WINDOW);
            }
            Action::Commit(_) if old.is_held() => {
                let new =
                    Pending { due_ms: due_ms(old.due_ms), held_us: None, committed: true, ..old.clone() };
                topic.pending.change(&mut self.rows, id, &old, &new);
            }
            Action::Commit(_) => return Ok(if old.committed { Status::Ok } else { Status::NotFound }),
            Action::Reschedule(due) => {
                let new =
                    Pending { due_ms: due_ms(Some(now.due_ms(due))), in_line_since_ms: None, ..old.clone() };
                topic.pending.change(&mut self.rows, id, &old, &new);
            }
        }
        self.after_change_of(topic_id, now);
        Ok(Status::Ok)
    }

    /// `ok` only if what is asked for has happened.
    fn no_longer_pending(
        &mut self,
        topic: TopicId,
        id: u64,
        action: Action,
        now: Now,
    ) -> Result<Status, StoreError> {
        if let Some(moved) = self.rows.get::<Moved>(Family::Index, &keys::moved(topic, id))? {
            return Ok(if moved.committed && matches!(action, Action::Commit(_)) {
                Status::Ok
            } else {
                Status::TooLate
            });
        }
        if forget::mark(&self.rows, &keys::cancelled_mark(topic, id), now.tick)?.is_some() {
            return Ok(if matches!(action, Action::Cancel(_)) { Status::Ok } else { Status::NotFound });
        }
        Ok(if self.place_of(topic, id)?.is_some() { Status::TooLate } else { Status::NotFound })
    }
}
