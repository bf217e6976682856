//! Storing a send in a topic. All that it needs is read first, so that storing it cannot fail.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use popq_protocol::wire::{Code, Refusal};

use super::{
    Topic,
    barriers::Barrier,
    batch::{Batch, Envelope},
    deferred::Kept,
};
use crate::{
    rows::{Labels, MessageRef, TopicId, expiring, open_chunk::Arrival},
    time::Due,
    transaction::Transaction,
};

/// What the sends of one request have read. It is kept up to date while they are stored.
#[derive(Default)]
pub struct Prepared {
    /// Each dedup id that is taken has the id of its message.
    dedup_ids: BTreeMap<(TopicId, String), u64>,
    /// The debounced message of each key that has one.
    debounced: BTreeMap<(TopicId, String), Kept>,
    /// The barriers that messages join, by serial number, and the numbers of those that they name.
    barriers: BTreeMap<u64, Barrier>,
    serials: BTreeMap<(TopicId, String), u64>,
}

/// The barrier of the message whose ack a send belongs to. It has not fired, and counts that ack.
#[derive(Clone, Copy)]
pub struct AckedIn {
    pub topic: TopicId,
    pub serial: u64,
}

/// Each list has the index of a message, with the id of another.
#[derive(Default)]
pub struct Sent {
    pub first_id: u64,
    /// The messages that were not stored, each with the one that it repeats.
    pub duplicates: Vec<(u32, u64)>,
    /// The debounced messages that have replaced another, each with that one.
    pub replacements: Vec<(u32, u64)>,
}

impl Topic {
    pub fn prepare(
        &self,
        tx: &Transaction,
        batch: &Batch,
        acked_in: Option<AckedIn>,
        prepared: &mut Prepared,
    ) -> Result<(), Refusal> {
        for Envelope { labels, timing, .. } in batch.envelopes() {
            if let Some(dedup_id) = &labels.dedup_id {
                let marker = tx.marker(&expiring::dedup_id(self.id(), dedup_id))?;
                prepared.dedup_ids.extend(marker.map(|marker| ((self.id(), dedup_id.clone()), marker.id)));
            }
            if let (Some(Due::Debounced { .. }), Some(key)) = (timing.due, &labels.key) {
                let kept = self.deferred.debounced(&tx.rows, key)?;
                prepared.debounced.extend(kept.map(|kept| ((self.id(), key.clone()), kept)));
            }
        }
        let acked_in = acked_in.filter(|of| of.topic == self.id()).map(|of| of.serial);
        for name in batch.barriers() {
            let barrier = match (name, acked_in) {
                ("", None) => continue,
                ("", Some(serial)) => self.barriers.get(&tx.rows, serial)?,
                _ => self.barriers.find(&tx.rows, name)?,
            };
            let barrier = barrier.ok_or_else(|| no_such_barrier(self.name(), name))?;
            if barrier.row.closed && acked_in != Some(barrier.serial) {
                let message = format!(
                    "barrier {name:?} of topic {:?} is closed, so no message can join it",
                    self.name()
                );
                return Err(Refusal::new(Code::Conflict, message));
            }
            prepared.serials.insert((self.id(), barrier.row.name.clone()), barrier.serial);
            prepared.barriers.insert(barrier.serial, barrier);
        }
        Ok(())
    }

    /// Stores a batch that has room, and is [prepared](Self::prepare). This writes nothing per group.
    pub fn send(
        &mut self,
        tx: &mut Transaction,
        batch: &Batch,
        acked_in: Option<AckedIn>,
        prepared: &mut Prepared,
    ) -> Sent {
        let (topic, mut spread) = (self.id(), self.queues.spread(batch.count()));
        let mut sent = Sent { first_id: self.queues.take_ids(tx, batch.count()), ..Default::default() };
        let mut joined = BTreeSet::new();
        for (index, (message, envelope)) in (0..).zip(batch.iter()) {
            let id = sent.first_id + u64::from(index);
            let arrival = Arrival { sequence: id, ready_at_ms: tx.now.wall_ms, origin: None };
            let Some(Envelope { labels, timing, barrier, .. }) = envelope else {
                let partition = self.queues.partition_for(&message, &mut spread);
                self.queues.append(tx, partition, arrival, &message);
                continue;
            };
            if let Some(dedup_id) = &labels.dedup_id {
                let first = *prepared.dedup_ids.entry((topic, dedup_id.clone())).or_insert(id);
                if first != id {
                    sent.duplicates.push((index, first));
                    continue;
                }
                tx.put_marker(
                    expiring::dedup_id(topic, dedup_id),
                    id,
                    Duration::from_millis(self.settings().dedup_window_ms),
                );
            }
            let barrier = barrier.as_ref().and_then(|name| prepared.join(topic, name, acked_in));
            joined.extend(barrier);
            let in_barrier = barrier.map(|_| Labels { barrier, ..labels.clone() });
            let message = MessageRef { labels: in_barrier.as_ref().or(message.labels), ..message };

            let debounces = labels.key.as_ref().filter(|_| matches!(timing.due, Some(Due::Debounced { .. })));
            let replaced = debounces.and_then(|key| prepared.debounced.remove(&(topic, key.clone())));
            sent.replacements.extend(replaced.as_ref().map(|old| (index, old.id)));
            match self.deferred.defer(&self.queues, tx, id, &message, *timing, replaced) {
                Some(state) => {
                    let key = debounces.filter(|_| state.debounced_since_ms.is_some());
                    prepared.debounced.extend(key.map(|key| ((topic, key.clone()), Kept { id, state })))
                }
                None => {
                    let partition = self.queues.partition_for(&message, &mut spread);
                    self.queues.append(tx, partition, arrival, &message);
                }
            }
        }
        for serial in joined {
            prepared
                .barriers
                .get_mut(&serial)
                .into_iter()
                .for_each(|barrier| self.barriers.store(tx, barrier));
        }
        sent
    }
}

impl Prepared {
    /// Counts one more message in the barrier of this name, and gives its serial number.
    fn join(&mut self, topic: TopicId, name: &str, acked_in: Option<AckedIn>) -> Option<u64> {
        let serial =
            if name.is_empty() { acked_in?.serial } else { *self.serials.get(&(topic, name.into()))? };
        self.barriers.get_mut(&serial)?.row.counts.pending += 1;
        Some(serial)
    }
}

pub fn no_such_barrier(topic: &str, name: &str) -> Refusal {
    Refusal::new(Code::NotFound, format!("topic {topic:?} has no barrier {name:?}"))
}
