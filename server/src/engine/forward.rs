//! Moving a group's dead letters to another topic. Each is sent and removed in one commit.

use std::time::Duration;

use bytes::Bytes;
use popq_protocol::{
    MessageId,
    wire::{self, Code, Refusal},
};

use super::{
    Engine, Now, Tick,
    catalog::Group,
    run,
    troubles::{Chore, Owner},
};
use crate::store::{
    Family, StoreError,
    keys::{self, GroupId, RunId},
    rows::{self, DeadLetter, RemovedLetter},
};

const SLICE_LETTERS: usize = if cfg!(test) { 4 } else { 256 };
/// Bodies are read on the engine's thread, a run at a time.
const SLICE_BYTES: usize = 2 << 20;
/// While the other topic is missing or full.
const RETRY_EVERY: Duration = Duration::from_secs(1);
/// For letters that were left behind because they are damaged, or larger than the other topic.
const RETRY_LEFT_EVERY: Duration = Duration::from_secs(10);

/// The properties that say where a message that was moved has come from. Only the broker sets them.
pub mod origin {
    use popq_protocol::wire::{request::Call, settlement::Action};

    /// Of all of them.
    pub const PREFIX: &str = "popq.dead.";
    pub const TOPIC: &str = "popq.dead.topic";
    pub const ERROR: &str = "popq.dead.error";
    /// These two stay as they are if it moves again.
    pub const ID: &str = "popq.dead.id";
    pub const SENT_AT_MS: &str = "popq.dead.sent_at_ms";

    /// Takes them off all that a client sends. They are not refused, so that a worker can pass a letter on.
    pub fn remove_from(call: &mut Call) {
        let sends: Vec<_> = match call {
            Call::Send(send) => vec![send],
            Call::Settle(settle) => {
                let acks =
                    settle.settlements.iter_mut().filter_map(|settlement| match &mut settlement.action {
                        Some(Action::Ack(ack)) => Some(&mut ack.sends),
                        _ => None,
                    });
                acks.flatten().collect()
            }
            _ => return,
        };
        for labels in
            sends.into_iter().flat_map(|send| &mut send.messages).flat_map(|batch| &mut batch.labels)
        {
            labels.properties.retain(|name, _| !name.starts_with(PREFIX));
        }
    }
}

/// How far a group has got with its letters. It is not stored: after a load the group starts over.
#[derive(Default)]
pub struct Forwarding {
    /// Every letter with a lesser id has moved or was left behind, so a scan from here crosses few tombstones.
    from: u64,
    /// A slice that finds no room is halved, down to one letter. One that finds room doubles again.
    halvings: u32,
    /// When the letters that were left behind are tried again.
    again_at: Option<Tick>,
}

impl Forwarding {
    /// A message with this id has died.
    pub fn add(&mut self, id: u64) {
        self.from = self.from.min(id);
    }

    fn most_letters(&self) -> usize {
        SLICE_LETTERS >> self.halvings
    }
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
    letters: Vec<(u64, DeadLetter)>,
    messages: Vec<wire::Message>,
    /// The last id that it has looked at.
    last: Option<u64>,
}

impl Engine {
    pub(super) fn forward_dead_letters(&mut self, now: Now) {
        let Some(id) = self.forwards.due(now.tick) else { return };
        let group = self.catalog.get(id).filter(|(_, group)| group.has_letters_to_forward());
        let Some(target) = group.map(|(_, group)| group.settings.dead_letter_topic.clone()) else {
            self.report_done(Owner::Group(id), Chore::Forwarding);
            return self.forwards.set(id, None);
        };
        let next = self.forward_slice(id, &target, now).unwrap_or_else(|refusal| {
            let reason = match refusal.code() {
                Code::NotFound => format!("there is no topic {target:?}"),
                Code::NoRoom => format!("topic {target:?} or the disk has no room"),
                _ => "the store cannot be read; the log says more".into(),
            };
            self.report_stuck(Owner::Group(id), Chore::Forwarding, &reason, &refusal);
            now.tick + RETRY_EVERY
        });
        self.forwards.set(id, Some(next));
    }

    /// Letters that were too large for the topic may fit now.
    pub(super) fn forward_anew_to(&mut self, topic: &str, now: Tick) {
        for group in self.catalog.groups_mut().filter(|group| group.settings.dead_letter_topic == topic) {
            group.forwarding = Forwarding::default();
            self.forwards.no_later_than(group.id, now);
        }
    }

    /// Says when to go on.
    fn forward_slice(&mut self, id: GroupId, target: &str, now: Now) -> Result<Tick, Refusal> {
        let max_bytes = self.catalog.topic_named(target)?.settings.max_bytes;
        let Slice { letters, messages, last } = self.read_letters(id, max_bytes)?;
        let Some(last) = last else { return Ok(self.leave_behind(id, target, now.tick)) };
        let send = wire::Send::new(target, messages);
        let sent = self.prepare_sends(&[&send], now).map(|mut seen| self.store_send(&send, &mut seen, now));

        let (topic, group) = self.catalog.get_mut(id).expect("the caller has found it");
        let first_id = match sent {
            Ok(sent) => sent.first_id,
            Err(refusal) if refusal.code() == Code::NoRoom && letters.len() > 1 => {
                group.forwarding.halvings += 1;
                return Ok(now.tick);
            }
            // The other topic is being trimmed to make room.
            Err(refusal) if refusal.code() == Code::Unavailable => return Ok(now.tick),
            Err(refusal) => return Err(refusal),
        };
        for (new_id, (old_id, DeadLetter { span, error, .. })) in (first_id..).zip(letters) {
            let moved =
                RemovedLetter { moved_to: target.to_owned(), id: new_id, attempts: span.attempt, error };
            group.end_letter(&mut self.rows, topic, old_id, span, &moved);
        }
        (group.forwarding.from, group.forwarding.halvings) =
            (last + 1, group.forwarding.halvings.saturating_sub(1));
        group.save_counts(&mut self.rows);
        Ok(now.tick)
    }

    /// All letters that are left cannot move as things are. Says when to try them again.
    fn leave_behind(&mut self, id: GroupId, target: &str, now: Tick) -> Tick {
        let reason = format!("some are damaged, or larger than the max_bytes of topic {target:?}");
        self.report_stuck(Owner::Group(id), Chore::Forwarding, &reason, &"`popq dead list` shows them");
        let Some((_, group)) = self.catalog.get_mut(id) else { return now };
        if group.forwarding.again_at.is_some_and(|again_at| again_at <= now) {
            group.forwarding = Forwarding::default();
            return now;
        }
        *group.forwarding.again_at.get_or_insert(now + RETRY_LEFT_EVERY)
    }

    /// A letter that is damaged, or larger than `max_bytes`, stays where it is and holds up no other.
    fn read_letters(&mut self, id: GroupId, max_bytes: u64) -> Result<Slice, StoreError> {
        let (topic, group) = self.catalog.get(id).expect("the caller has found it");
        let range = keys::dead_letter(id, group.forwarding.from)..keys::dead_letter(id, u64::MAX);
        let (mut slice, mut bytes, mut read) = (Slice::default(), 0, None::<(RunId, Bytes)>);
        for (key, value) in self.rows.scan(Family::Dead, range, group.forwarding.most_letters())? {
            let letter: DeadLetter = rows::decode(Family::Dead, &key, value)?;
            let found = self.log.run_for(&mut self.rows, topic, id, letter.span).and_then(|run| {
                if read.as_ref().is_none_or(|(id, _)| *id != run.id) {
                    bytes += run.bodies_bytes();
                    read = run.read_bodies(&self.rows)?.map(|bodies| (run.id, bodies));
                }
                run.message(letter.span.offset, &read.as_ref().ok_or_else(super::damage::missing)?.1)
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
                        (origin::ERROR.into(), letter.error.clone()),
                    ]);
                    if max_bytes == 0 || run::size(&message.view()) <= max_bytes {
                        slice.letters.push((from.id, letter));
                        slice.messages.push(message);
                    }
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
