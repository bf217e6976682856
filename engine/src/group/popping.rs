//! Giving a group's leases, as far as its limits allow, and having pops wait for them.

use std::{sync::Arc, time::Duration};

use super::{
    Group, PopTerms,
    checkpoint::{Checkpoint, Lease, Origin},
    rate::{self, SHORT_RECOVERY},
    selection::Selection,
};
use crate::{
    queues::Queues,
    rows::{CheckpointId, QueueId, StoreError},
    time::Tick,
    transaction::{Task, Transaction, WaiterId},
};

pub struct Popped {
    /// A pop that took nothing has no checkpoint.
    pub checkpoint: Option<CheckpointId>,
    pub selection: Selection,
    pub invisible: Duration,
    /// About how many messages the pop parked or passed over.
    pub passed: u32,
    /// Whether the pop stopped early, to let others have their turn.
    pub is_cut_short: bool,
    /// Whether more messages are ready, as far as the group's rate allows.
    pub has_more: bool,
}

impl Group {
    /// Leases the first ready messages of one queue, or of all, to `client`.
    pub fn pop(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        only: Option<QueueId>,
        terms: PopTerms,
        client: &Arc<str>,
    ) -> Result<Popped, StoreError> {
        let wanted = self.room().min(self.allowance(tx.now.tick)).min(terms.max.into()) as u32;
        let selected = self.select(queues, tx, |selector| selector.select(only, wanted, terms))?;
        self.waiters.arrived(only, terms.max);
        self.use_rate(tx, selected.selection.count());

        let settings = &self.config.settings;
        let invisible = terms.invisible.unwrap_or(Duration::from_millis(settings.invisible_ms));
        let (deadline, count) = (tx.now.tick + invisible, selected.selection.count());
        let (pieces, has_keys) = (selected.selection.pieces(), !selected.keys.is_empty());
        let mut leases = Vec::with_capacity(if has_keys { count as usize } else { pieces.len() });
        let mut keys = selected.keys.into_iter().peekable();
        for piece in pieces {
            let is_waived = terms.isolates && piece.range.is_suspect(settings.max_attempts);
            let lease = |(index, range)| {
                let key = keys.next_if(|(keyed, _)| *keyed == index).map(|(_, key)| key);
                Lease { index, range, key, deadline, is_waived }
            };
            if has_keys {
                leases.extend((piece.index..).zip(piece.range.places()).map(lease));
            } else {
                leases.extend([(piece.index, piece.range)].map(lease));
            }
        }
        self.history.count_popped(count);
        let origin =
            Origin { client: client.clone(), popped_at_ms: tx.now.wall_ms, defers_death: terms.defers_death };
        let checkpoint = Checkpoint::new(origin, count as u16, leases);
        Ok(Popped {
            checkpoint: (count > 0).then(|| self.leases.open(tx, checkpoint, deadline)),
            selection: selected.selection,
            invisible,
            passed: selected.passed,
            is_cut_short: selected.is_cut_short,
            has_more: self.allowance(tx.now.tick) > 0
                && (selected.is_cut_short || self.backlog.ready(queues, only) > 0),
        })
    }

    /// Whether the group holds as many leases as it may, though it is not paused.
    pub fn is_full(&self) -> bool {
        self.room() == 0 && !self.config.settings.paused
    }

    /// How many more leases the group may hold.
    fn room(&self) -> u64 {
        let settings = &self.config.settings;
        if settings.paused { 0 } else { settings.max_in_flight.saturating_sub(self.leases.count()) }
    }

    /// How many more leases its rate allows now.
    fn allowance(&self, now: Tick) -> u64 {
        self.config.rate().allowance(self.bucket, now)
    }

    fn use_rate(&mut self, tx: &mut Transaction, leases: u32) {
        self.bucket = self.config.rate().take(self.bucket, leases.into(), tx.now.tick);
        if rate::full_at(self.bucket) > tx.now.tick + SHORT_RECOVERY {
            tx.keep_clock_until(rate::full_at(self.bucket));
        }
    }

    /// Gives the messages of a checkpoint that are still leased, and the earliest of their deadlines.
    /// Their chunks stay as they are until they have been read.
    pub fn repeat_pop(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        checkpoint: CheckpointId,
    ) -> Result<Option<(Selection, Tick)>, StoreError> {
        self.leases.note_repeat(checkpoint);
        let mut selection = Selection::default();
        let live = || self.leases.of_checkpoint(checkpoint).filter(|lease| !lease.range.is_dropped);
        for lease in live() {
            for (index, place) in lease.indexes().zip(lease.range.places()) {
                selection.add(&queues.chunk_for(tx, self.id, place)?, place, index);
            }
        }
        let earliest = live().map(|lease| lease.deadline).min();
        Ok(earliest.map(|deadline| (selection, deadline)))
    }

    /// Puts a pop that found nothing in line. It is woken when something is ready.
    pub fn wait(
        &mut self,
        tx: &mut Transaction,
        waiter: WaiterId,
        only: Option<QueueId>,
        max: u32,
        client: Arc<str>,
    ) {
        self.waiters.join(tx, waiter, only, max, client);
    }

    pub fn stop_waiting(&mut self, waiter: WaiterId) {
        self.waiters.leave(waiter);
    }

    /// Wakes as many waiters as the ready messages need, and says whether any still wait.
    /// The end of every round calls this.
    pub fn wake_waiters(&mut self, queues: &Queues, tx: &mut Transaction) -> bool {
        let (room, allowance) = (self.room(), self.allowance(tx.now.tick));
        self.waiters.wake(tx, |only| self.backlog.ready(queues, only).min(room).min(allowance));
        if allowance == 0 && !self.waiters.is_empty() {
            tx.deadlines.no_later_than(Task::Wake, self.id, self.config.rate().opens_at(self.bucket));
        }
        !self.waiters.is_empty()
    }
}
