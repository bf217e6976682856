//! Moving a group's dead letters to another topic. Each is sent and removed in one commit.

use std::time::Duration;

use bytes::Bytes;
use popq_protocol::{
    MessageId,
    wire::{self, Refusal},
};

use super::{Engine, Now, Tick, catalog::Group};
use crate::store::{
    Family, StoreError,
    keys::{self, GroupId, RunId},
    rows::{self, DeadLetter, Span},
};

const SLICE_LETTERS: usize = if cfg!(test) { 4 } else { 256 };
/// Bodies are read on the engine's thread, a run at a time.
const SLICE_BYTES: usize = 2 << 20;
/// While the other topic is missing or full.
const RETRY_EVERY: Duration = Duration::from_secs(1);

/// The properties that say where a message that was moved has come from.
pub mod origin {
    /// Of all of them.
    pub const PREFIX: &str = "popq.dead.";
    pub const TOPIC: &str = "popq.dead.topic";
    pub const ERROR: &str = "popq.dead.error";
    /// These two stay as they are if it moves again.
    pub const ID: &str = "popq.dead.id";
    pub const SENT_AT_MS: &str = "popq.dead.sent_at_ms";
}

impl rows::Group {
    pub fn forwards_dead_letters(&self) -> bool {
        !self.dead_letter_topic.is_empty()
    }
}

impl Group {
    pub fn has_letters_to_forward(&self) -> bool {
        self.settings.forwards_dead_letters() && self.counts.dead > 0
    }
}

#[derive(Default)]
struct Slice {
    letters: Vec<(u64, Span)>,
    messages: Vec<wire::Message>,
    /// The last id that it has looked at.
    last: Option<u64>,
}

impl Engine {
    pub(super) fn forward_dead_letters(&mut self, now: Now) {
        let Some(id) = self.forwards.due(now.tick) else { return };
        let next = self.forward_slice(id, now).unwrap_or(Some(now.tick + RETRY_EVERY));
        self.forwards.set(id, next);
    }

    /// Says when to go on.
    fn forward_slice(&mut self, id: GroupId, now: Now) -> Result<Option<Tick>, Refusal> {
        let Some((_, group)) = self.catalog.get(id).filter(|(_, group)| group.has_letters_to_forward())
        else {
            return Ok(None);
        };
        let topic = self.catalog.topic_named(&group.settings.dead_letter_topic)?.settings.name.clone();
        let Slice { letters, messages, last } = self.read_letters(id)?;
        let Some(last) = last else { return Ok(None) };
        let send = wire::Send::new(topic, messages);
        let mut seen = self.prepare_sends(&[&send], now)?;
        self.store_send(&send, &mut seen, now);

        let (topic, group) = self.catalog.get_mut(id).expect("it was just found");
        for (message, span) in letters {
            group.remove_letter(&mut self.rows, message, span);
            group.drop_copy(&mut self.rows, topic, span);
        }
        group.forward_from = last + 1;
        group.save_counts(&mut self.rows);
        Ok(group.has_letters_to_forward().then_some(now.tick))
    }

    /// A letter whose message is damaged stays where it is.
    fn read_letters(&mut self, id: GroupId) -> Result<Slice, StoreError> {
        let (topic, group) = self.catalog.get(id).expect("the caller has found it");
        let range = keys::dead_letter(id, group.forward_from)..keys::dead_letter(id, u64::MAX);
        let (mut slice, mut bytes, mut read) = (Slice::default(), 0, None::<(RunId, Bytes)>);
        for (key, value) in self.rows.scan(Family::Dead, range, SLICE_LETTERS)? {
            let DeadLetter { span, error, .. } = rows::decode(Family::Dead, &key, value)?;
            let found = self.log.run_for(&mut self.rows, topic, id, span).and_then(|run| {
                if read.as_ref().is_none_or(|(id, _)| *id != run.id) {
                    bytes += run.bodies_bytes();
                    read = run.read_bodies(&self.rows)?.map(|bodies| (run.id, bodies));
                }
                run.message(span.offset, &read.as_ref().ok_or_else(super::damage::missing)?.1)
            });
            slice.last = keys::last_number(&key);
            match found {
                Ok((from, mut message)) => {
                    (message.dedup_id, message.ttl_ms) = (None, None);
                    let properties = &mut message.properties;
                    properties.entry(origin::ID.into()).or_insert(MessageId::from_wire(from.id).to_string());
                    properties.entry(origin::SENT_AT_MS.into()).or_insert(from.sent_at_ms.to_string());
                    properties.extend([
                        (origin::TOPIC.into(), topic.settings.name.clone()),
                        (origin::ERROR.into(), error),
                    ]);
                    slice.letters.push((from.id, span));
                    slice.messages.push(message);
                }
                Err(StoreError::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
            if bytes >= SLICE_BYTES {
                break;
            }
        }
        Ok(slice)
    }
}
