//! Ending a group's leases, and what becomes of their messages.

use bytes::Bytes;

use super::{
    Group,
    checkpoint::{Checkpoint, Lease},
    leases::Settled,
    outcome::{LeaseOutcome, Settlement},
};
use crate::{
    planted::Bug,
    queues::Queues,
    receipt::LeaseId,
    rows::{CheckpointId, OffsetRange, StoreError},
    time::Tick,
    transaction::Transaction,
};

impl Group {
    /// Applies settlements to leases of one checkpoint, and says of each whether its lease was held. A lease past its
    /// deadline counts as held until the scanner has revived it. If the request `is_repeat`, its extends change nothing.
    pub fn settle<'a>(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        checkpoint: CheckpointId,
        settlements: impl Iterator<Item = (u16, &'a Settlement)> + Clone,
        is_repeat: bool,
    ) -> Vec<bool> {
        let defers_death = self.leases.checkpoint(checkpoint).is_some_and(Checkpoint::defers_death);
        let settled = self.leases.settle(tx, checkpoint, settlements.clone(), is_repeat);
        let were_held =
            settled.iter().map(|settled| matches!(settled, Settled::StillHeld | Settled::Ended(_))).collect();
        let mut ready = Vec::new();
        for (settled, (_, settlement)) in settled.into_iter().zip(settlements) {
            match (settled, settlement) {
                (Settled::Ended(lease), Settlement::End(outcome)) => {
                    ready.extend(self.after_lease(queues, tx, lease, outcome, defers_death))
                }
                (Settled::Dropped(Lease { range, key, .. }), _) => {
                    key.into_iter().for_each(|key| self.backlog.keys.end_lease(tx, &key, None, tx.now.tick));
                    queues.drop_copy(tx, self.id, range);
                }
                _ => {}
            }
        }
        self.backlog.give_back(&mut tx.rows, ready);
        self.backlog.keys.tidy(tx);
        were_held
    }

    /// Keeps the result of the ack that has just finished the message at `place`, unless the message is gone with that.
    pub fn keep_result(&mut self, queues: &Queues, tx: &mut Transaction, place: OffsetRange, result: &Bytes) {
        if !queues.has_trimmed(place) {
            self.results.put(&mut tx.rows, place, result);
        }
    }

    /// Sees that the lease uses no attempt if it runs out.
    pub fn waive_attempt(&mut self, id: LeaseId) {
        self.leases.waive(id.checkpoint, id.index);
    }

    /// Takes back the leases of a checkpoint that are over. `end_of` says when one with a given deadline is.
    /// Gives how many those were and when the next is over, or `None` if the checkpoint is void.
    pub fn revive(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        checkpoint: CheckpointId,
        end_of: impl Fn(Tick) -> Tick,
    ) -> Option<(usize, Option<Tick>)> {
        self.leases.checkpoint(checkpoint)?;
        let (unstarted, revived) =
            (Settlement::End(LeaseOutcome::RevivedUnstarted), Settlement::End(LeaseOutcome::Revived));
        let mut over = Vec::new();
        for lease in self.leases.of_checkpoint(checkpoint) {
            if end_of(lease.deadline) <= tx.now.tick || Bug::RevivesEarly.is_planted() {
                let settlement = if lease.is_waived { &unstarted } else { &revived };
                over.extend(lease.indexes().map(|index| (index, settlement)));
            }
        }
        let count = self.settle(queues, tx, checkpoint, over.iter().copied(), false).len();
        Some((count, self.leases.of_checkpoint(checkpoint).map(|lease| end_of(lease.deadline)).min()))
    }

    /// Finishes the message of a lease that has ended, or has it wait. Gives its place if it is ready again at once.
    fn after_lease(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        Lease { range: place, key, .. }: Lease,
        outcome: &LeaseOutcome,
        defers_death: bool,
    ) -> Option<OffsetRange> {
        self.history.count_lease_end(outcome);
        let mut redelivery = outcome.redelivery(place, &self.config, defers_death, tx.epoch());
        match &redelivery {
            None => self.history.ack(queues, tx, &self.config, place, key.as_deref()),
            Some(dying) if dying.dies => {
                let chunk = queues.chunk_for(tx, self.id, place);
                match chunk.and_then(|chunk| {
                    self.dead.add(tx, &chunk, place, dying.error, self.history.has_sought())
                }) {
                    Ok(()) => redelivery = None,
                    Err(error) => error.log("cannot make a dead letter; the message is retried"),
                }
            }
            Some(_) => {}
        }
        let pause = outcome.key_pause();
        match (key, redelivery.as_mut()) {
            (Some(key), again) => self.backlog.keys.end_lease(
                tx,
                &key,
                again.map(|again| &mut again.place),
                tx.now.tick + pause,
            ),
            // There is no key to pause, so the message alone waits.
            (None, Some(again)) => again.delay = again.delay.max(pause),
            (None, None) => {}
        }
        let again = redelivery?;
        if again.delay.is_zero() {
            return Some(again.place);
        }
        self.backlog.retry_at(tx, again.place, tx.now.tick + again.delay, again.error);
        None
    }

    /// Acks a message whose lease is over, as SQS allows while nobody else has it. Says whether it could.
    pub fn ack_late(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        place: OffsetRange,
    ) -> Result<bool, StoreError> {
        let chunk = queues.chunk_for(tx, self.id, place)?;
        let (key, sequence) = (chunk.delivery_labels(place.offset)?.key, chunk.entry(place.offset).sequence);
        // A message that is fresh has never been leased.
        let is_taken = self.backlog.take_waiting(tx, place, key.clone(), sequence, |place| !place.is_fresh);
        self.backlog.keys.tidy(tx);
        let is_taken = is_taken?;
        if is_taken {
            self.history.ack(queues, tx, &self.config, place, key.as_deref());
        }
        Ok(is_taken)
    }
}
