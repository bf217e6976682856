//! Asking resolvers about messages that are held for long.
//!
//! Handing a message out already sets the next time to ask. So a resolver that dies, or does not
//! know, has nothing to say, and one that knows commits or cancels as anybody would.

use std::time::Duration;

use popq_protocol::{
    limits,
    wire::{self, Refusal, reply::Answer},
};

use super::{Engine, Now, Tick, admin::was_deleted, pending};
use crate::store::{
    StoreError,
    keys::{Timers, TopicId},
    rows::{Pending, Timer},
};

const LONGEST_BACKOFF: Duration = Duration::from_secs(10 * 60);
/// An answer ends with the message that brings it to this size.
const ANSWER_BYTES: usize = 512 << 10;

impl Engine {
    pub(super) fn ask(&mut self, ask: &wire::Ask, now: Now) -> Result<Answer, Refusal> {
        limits::one_to(
            "the number of messages to resolve at once",
            ask.max.into(),
            limits::MAX_DECISIONS as u64,
        )?;
        let after = limits::resolve_after(ask.after_ms)?;
        let serial = self.catalog.find_topic(&ask.topic).map(|topic| topic.id.0);
        if ask.topic_serial.is_some() && ask.topic_serial != serial {
            return Err(was_deleted(&ask.topic, None));
        }
        self.make_missing_topics([ask.topic.as_str()].into_iter())?;
        let topic = self.catalog.topic_named(&ask.topic)?.id;
        let asked = self.take_overdue(topic, after, ask.max as usize, now.tick);
        self.after_change_of(topic, now);
        Ok(Answer::Asked(asked?))
    }

    fn take_overdue(
        &mut self,
        topic: TopicId,
        after: Duration,
        max: usize,
        now: Tick,
    ) -> Result<wire::Asked, StoreError> {
        let held = &mut self.catalog.topic_mut(topic).expect("it was just found").pending;
        let (mut messages, mut bytes) = (Vec::new(), 0);
        loop {
            let mut firsts = Vec::new();
            for (order, wait) in [(Timers::Unasked, after), (Timers::Asked, Duration::ZERO)] {
                let first = held.first(&self.rows, order)?;
                firsts
                    .extend(first.map(|Timer { time, id, .. }| (Tick::from_micros(time) + wait, order, id)));
            }
            let first = firsts.into_iter().min_by_key(|&(due, ..)| due);
            let Some((_, order, id)) =
                first.filter(|&(due, ..)| due <= now && messages.len() < max && bytes < ANSWER_BYTES)
            else {
                // A message that is held from now on is overdue no sooner than `after`.
                let next_in = first.map_or(after, |(due, ..)| due.since(now).min(after));
                let next_in_ms = next_in.as_micros().div_ceil(1000) as u64;
                return Ok(wire::Asked { messages, next_in_ms, topic_serial: Some(topic.0) });
            };
            let found = pending::state(&self.rows, topic, id).and_then(|state| {
                let both = state.zip(pending::message(&self.rows, topic, id)?);
                both.ok_or_else(|| pending::missing(&Timers::Messages.of(topic, id)))
            });
            let (old, message) = found.inspect_err(|error| {
                if let StoreError::Damaged(_) = error {
                    held.pass_over_first(&mut self.rows, order);
                }
            })?;
            let backoff = after.saturating_mul(2u32.saturating_pow(old.asks)).min(LONGEST_BACKOFF);
            let new = Pending {
                held_us: Some((now + backoff).as_micros()),
                asks: old.asks.saturating_add(1),
                ..old.clone()
            };
            held.change(&mut self.rows, id, &old, &new);
            bytes += message.message.view().weight();
            messages.push(pending::stored(id, &new, message));
        }
    }
}
