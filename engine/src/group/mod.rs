//! A consumer group. Each of its unfinished messages is either in its backlog or among its leases.
//!
//! The group's methods move messages between its parts. No part knows the group.

mod backlog;
mod checkpoint;
mod config;
mod cursors;
mod dead_letters;
mod history;
mod inspection;
mod keys;
mod leases;
mod look_ahead;
mod outcome;
mod retries;
mod selection;
mod selector;
mod waiters;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use backlog::Backlog;
use checkpoint::{Checkpoint, Lease};
pub use config::GroupConfig;
pub use dead_letters::{DeadLetters, LetterPage, LetterQuery};
use history::History;
pub use inspection::{Inspection, Obstacle, Untouched, Whereabouts};
use leases::{Leases, Settled};
pub use look_ahead::{LOOK_WITHIN, LookAhead, Scan};
pub use outcome::{LeaseOutcome, Settlement};
pub use selection::Selection;
use selector::Selector;
use waiters::Waiters;

use crate::{
    planted::Bug,
    queues::{CursorTarget, Position, Queues},
    receipt::LeaseId,
    rows::{
        CheckpointId, GroupId, OffsetRange, PartitionId, QueueId, Rows, StoreError,
        checkpoints::{CheckpointRow, HeldLeases},
        chunks::Chunk,
        deletion,
        meta::{self, CursorRow, GroupCounts},
        settings::GroupSettings,
        waiting::Redrive,
    },
    time::Tick,
    transaction::{Task, Transaction, WaiterId},
};

pub struct Group {
    id: GroupId,
    config: GroupConfig,
    backlog: Backlog,
    leases: Leases,
    dead: DeadLetters,
    history: History,
    waiters: Waiters,
    /// The counts as the store has them.
    saved_counts: GroupCounts,
}

/// The offsets, among some of one partition, whose messages must stay.
#[derive(Default)]
pub struct Needs {
    /// The messages that are unfinished, or dead letters.
    pub all: BTreeSet<u64>,
    /// Those of them whose pops may have yet to read their bodies, so that their chunks must not change.
    pub being_read: BTreeSet<u64>,
}

/// What a pop asks of a group.
#[derive(Clone, Copy, Debug)]
pub struct PopTerms {
    pub max: u32,
    /// Without this, the group's setting applies.
    pub invisible: Option<Duration>,
    /// Whether a suspect message uses no attempt until its worker starts it.
    pub isolates: bool,
    /// Whether a message that is out of attempts becomes a dead letter only when a later pop reaches it.
    pub defers_death: bool,
}

pub struct Popped {
    /// A pop that took nothing has no checkpoint.
    pub checkpoint: Option<CheckpointId>,
    pub selection: Selection,
    pub invisible: Duration,
    /// About how many messages the pop parked or passed over.
    pub passed: u32,
    /// Whether the pop stopped early, to let others have their turn.
    pub is_cut_short: bool,
    /// Whether more messages are ready.
    pub has_more: bool,
}

/// Making, loading, saving and deleting a group.
impl Group {
    /// Makes a new group, which starts at these targets.
    pub fn create(
        tx: &mut Transaction,
        id: GroupId,
        config: GroupConfig,
        targets: BTreeMap<PartitionId, CursorTarget>,
    ) -> Self {
        tx.rows.put(meta::group(id), &config.settings);
        let mut group = Self::restore(tx, id, config, GroupCounts::default(), Vec::new());
        for (partition, target) in targets.into_iter().filter(|(_, to)| to.offset > 0 || to.in_gaps > 0) {
            group.backlog.cursors.move_to(partition, 0, target);
        }
        group
    }

    pub fn restore(
        tx: &mut Transaction,
        id: GroupId,
        config: GroupConfig,
        counts: GroupCounts,
        cursors: Vec<(PartitionId, CursorRow)>,
    ) -> Self {
        let mut dead = DeadLetters::restore(id, &counts);
        dead.set_forwarded(tx, config.settings.forwards_dead_letters());
        tx.deadlines.no_later_than(Task::LookAhead, id, tx.now.tick);
        Self {
            id,
            backlog: Backlog::restore(tx, id, config.settings.per_key, &counts, cursors),
            leases: Leases::new(id),
            dead,
            history: History::restore(id, &counts),
            waiters: Waiters::new(id),
            config,
            saved_counts: counts,
        }
    }

    /// Takes over the leases of a stored checkpoint, unless a seek has made it void.
    pub fn restore_checkpoint(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        id: CheckpointId,
        row: &CheckpointRow,
        (size, held): (u16, Vec<HeldLeases>),
    ) -> Result<(), StoreError> {
        if self.history.is_before_last_seek(id) {
            return Ok(());
        }
        let mut leases = Vec::new();
        for HeldLeases { first_index, range, deadline_us, is_waived } in held {
            let deadline = Tick::from_micros(deadline_us);
            let lease = Lease { index: first_index, range, key: None, deadline, is_waived };
            if !row.has_keys {
                leases.push(lease);
                continue;
            }
            for (index, place) in (first_index..).zip(range.places()) {
                let key = match queues
                    .chunk_for(tx, self.id, place)
                    .and_then(|chunk| chunk.delivery_labels(place.offset))
                {
                    Ok(labels) => labels.key.map(|key| self.backlog.keys.add_lease(&key)),
                    // A damaged chunk must not keep the broker from starting. Its leases count for no key.
                    Err(error @ StoreError::Damaged(_)) => {
                        tracing::error!(target: crate::log::TARGET, %error, "cannot read the key of a leased message");
                        self.backlog.keys.rescan(tx);
                        None
                    }
                    Err(error) => return Err(error),
                };
                leases.push(Lease { index, range: place, key, ..lease.clone() });
            }
        }
        self.leases.restore(id, Checkpoint::new(row.client.as_str().into(), row.defers_death, size, leases));
        Ok(())
    }

    pub fn configure(&mut self, tx: &mut Transaction, config: GroupConfig) {
        let (old, new) = (&self.config.settings, &config.settings);
        tx.rows.put(meta::group(self.id), new);
        if (&new.tags, &new.filter) != (&old.tags, &old.filter) {
            for partition in self.backlog.cursors.tallied().clone() {
                self.backlog.cursors.edit_look_ahead(partition, LookAhead::refilter);
            }
            self.history.note_new_filter();
        }
        tx.deadlines.no_later_than(Task::LookAhead, self.id, tx.now.tick);
        self.backlog.keys.set_policy(tx, new.per_key);
        self.dead.set_forwarded(tx, new.forwards_dead_letters());
        self.config = config;
    }

    /// Writes the counts, cursors and checkpoints that have changed. Sealing a commit calls this.
    pub fn save(&mut self, rows: &mut Rows) {
        self.backlog.cursors.save(rows);
        self.leases.save(rows);
        let counts = self.counts();
        if counts != self.saved_counts {
            rows.put(meta::group_counts(self.id), &counts);
            self.saved_counts = counts;
        }
    }

    /// Ends the group, and wakes its waiters. Its checkpoints are void, and stay until their deadlines.
    /// The caller deletes its rows, alone or with its topic's.
    pub fn close(self, tx: &mut Transaction) {
        tx.forget(self.id.into());
        self.waiters.wake_all(tx);
    }

    pub fn delete(self, tx: &mut Transaction) {
        // This is a guess at the size of its dead letters' copies.
        tx.rows.note_freed(4096 * self.dead.count());
        deletion::delete_group(&mut tx.rows, self.id);
        self.close(tx);
    }
}

/// Reading.
impl Group {
    pub fn id(&self) -> GroupId {
        self.id
    }

    pub fn settings(&self) -> &GroupSettings {
        &self.config.settings
    }

    pub fn counts(&self) -> GroupCounts {
        let mut counts = GroupCounts::default();
        self.history.fill(&mut counts);
        self.backlog.retries.fill(&mut counts);
        self.backlog.keys.fill(&mut counts);
        self.dead.fill(&mut counts);
        counts
    }

    pub fn in_flight(&self) -> u64 {
        self.leases.count()
    }

    pub fn waiting(&self) -> u64 {
        self.waiters.count()
    }

    pub fn holds(&self, lease: LeaseId) -> bool {
        self.leases.checkpoint(lease.checkpoint).is_some_and(|checkpoint| checkpoint.holds(lease.index))
    }

    pub fn inspect<'a>(&'a self, queues: &'a Queues) -> Inspection<'a> {
        let Self { config, backlog, leases, history, waiters, .. } = self;
        Inspection { queues, config, backlog, leases, history, waiters }
    }

    /// The partitions in which the group has a cursor. Of any other, it needs every message.
    pub fn begun_partitions(&self) -> impl ExactSizeIterator<Item = PartitionId> {
        self.backlog.cursors.partitions()
    }

    pub fn has_begun(&self, partition: PartitionId) -> bool {
        self.backlog.cursors.has(partition)
    }

    /// Gives the offset of the partition's first message that is not finished. Dead letters count as finished.
    pub fn first_unfinished(&self, rows: &Rows, partition: PartitionId) -> Result<u64, StoreError> {
        let unleased = self.backlog.cursors.first_unfinished(rows, partition)?;
        Ok(self.leases.first_offset(partition).map_or(unleased, |leased| leased.min(unleased)))
    }

    /// How many more leases the group may hold.
    fn room(&self) -> u64 {
        let settings = &self.config.settings;
        if settings.paused { 0 } else { settings.max_in_flight.saturating_sub(self.leases.count()) }
    }

    fn selector<'a>(&'a mut self, queues: &'a Queues, tx: &'a mut Transaction) -> Selector<'a> {
        let Self { config, backlog, history, dead, .. } = self;
        Selector { queues, tx, config, backlog, history, dead }
    }
}

/// Popping.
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
        let wanted = self.room().min(terms.max.into()) as u32;
        let mut selector = self.selector(queues, tx);
        let selected = selector.select(only, wanted)?;
        let is_cut_short = selector.is_cut_short(&selected);
        self.waiters.arrived(only, terms.max);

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
        let checkpoint = Checkpoint::new(client.clone(), terms.defers_death, count as u16, leases);
        Ok(Popped {
            checkpoint: (count > 0).then(|| self.leases.open(tx, checkpoint, deadline)),
            selection: selected.selection,
            invisible,
            passed: selected.passed,
            is_cut_short,
            has_more: self.backlog.ready(queues, only) > 0,
        })
    }

    /// Gives the messages of a checkpoint that are still leased, and the earliest of their deadlines.
    pub fn still_leased(
        &self,
        queues: &Queues,
        tx: &mut Transaction,
        checkpoint: CheckpointId,
    ) -> Result<Option<(Selection, Tick)>, StoreError> {
        let mut selection = Selection::default();
        for lease in self.leases.of_checkpoint(checkpoint) {
            for (index, place) in lease.indexes().zip(lease.range.places()) {
                selection.add(&queues.chunk_for(tx, self.id, place)?, place, index);
            }
        }
        let earliest = self.leases.of_checkpoint(checkpoint).map(|lease| lease.deadline).min();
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
        let room = self.room();
        self.waiters.wake(tx, |only| self.backlog.ready(queues, only).min(room));
        !self.waiters.is_empty()
    }
}

/// Ending leases.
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
        let were_held = settled.iter().map(|settled| !matches!(settled, Settled::NotHeld)).collect();
        let mut ready = Vec::new();
        for (settled, (_, settlement)) in settled.into_iter().zip(settlements) {
            if let (Settled::Ended(lease), Settlement::End(outcome)) = (settled, settlement) {
                ready.extend(self.after_lease(queues, tx, lease, outcome, defers_death));
            }
        }
        self.backlog.give_back(&mut tx.rows, ready);
        self.backlog.ready_freed(&mut tx.rows);
        were_held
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
                    Err(error) => {
                        tracing::error!(target: crate::log::TARGET, %error, "cannot make a dead letter; the message is retried")
                    }
                }
            }
            Some(_) => {}
        }
        if let Some(key) = key {
            self.backlog.keys.end_lease(tx, &key, redelivery.as_mut().map(|again| &mut again.place));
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
        let is_taken =
            self.backlog.take_waiting(tx, place, key.as_deref(), sequence, |place| !place.is_fresh)?;
        if is_taken {
            self.history.ack(queues, tx, &self.config, place, key.as_deref());
        }
        Ok(is_taken)
    }
}

/// What an operator does.
impl Group {
    pub fn dead_letters(&self) -> &DeadLetters {
        &self.dead
    }

    pub fn dead_letters_mut(&mut self) -> &mut DeadLetters {
        &mut self.dead
    }

    /// Makes dead letters ready again, behind all that is ready. Those whose messages a seek has put under way
    /// again are dropped from `page`: a redrive must not double them, nor leave them to a replay that may
    /// find them expired. The group must not [be counting a seek](Self::is_counting_a_seek).
    pub fn redrive(
        &mut self,
        queues: &mut Queues,
        tx: &mut Transaction,
        page: &mut LetterPage,
    ) -> Result<(), StoreError> {
        let (mut letters, places) = (Vec::new(), page.letters.iter().map(|(_, letter)| letter.place));
        let unleased = self.history.has_sought().then(|| self.leases.unleased(places));
        for (id, letter) in page.letters.drain(..) {
            let place = letter.place;
            let is_under_way = match &unleased {
                Some(unleased) => {
                    !unleased.contains(&(place.partition(), place.offset))
                        || self.backlog.has(&tx.rows, place)?
                }
                None => false,
            };
            letters.extend((!is_under_way).then_some((id, letter)));
        }
        for (id, letter) in &letters {
            self.dead.take(tx, *id, letter.place);
            let (sequence, at_ms) = (queues.take_ids(tx, 1), tx.now.wall_ms);
            let place = OffsetRange { attempt: 1, revives: 0, is_fresh: true, ..letter.place };
            self.backlog.cursors.redrive(&mut tx.rows, Redrive { place, sequence, at_ms });
            if let Some(ttl_ms) = letter.ttl_ms {
                self.backlog.expire_at(tx, place, sequence, at_ms.saturating_add(ttl_ms));
            }
        }
        tx.deadlines.no_later_than(Task::LookAhead, self.id, tx.now.tick + LOOK_WITHIN);
        page.letters = letters;
        Ok(())
    }

    /// Makes all retries due.
    pub fn retry_now(&mut self, tx: &mut Transaction) {
        self.backlog.retries.start_generation();
        tx.deadlines.no_later_than(Task::Retry, self.id, Tick::ZERO);
    }

    /// While this holds, another seek or a redrive could put messages among the rows that are still to be counted.
    pub fn is_counting_a_seek(&self) -> bool {
        self.backlog.cursors.first_uncounted().is_some()
    }

    /// Puts the group somewhere else in its topic. Its checkpoints become void, and its dead letters stay.
    ///
    /// The seek takes effect at once. Of the waiting messages that it passes over it counts one slice, and
    /// leaves the rest to the background. The group must not [be counting another](Self::is_counting_a_seek).
    pub fn seek(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        position: Position,
    ) -> Result<(), StoreError> {
        let (targets, mut plans) = (queues.targets_at(tx, position)?, Vec::new());
        for (&partition, &to) in &targets {
            let (unfinished, start) =
                (self.first_unfinished(&tx.rows, partition)?, queues.offsets(partition).start);
            plans.push(self.backlog.cursors.plan_seek(&tx.rows, partition, unfinished, start, to)?);
        }
        for Lease { range, .. } in std::mem::replace(&mut self.leases, Leases::new(self.id)).all() {
            let (partition, to) =
                (range.partition(), targets.get(&range.partition()).map_or(0, |to| to.offset));
            let passed = range.offset.min(to)..range.end().min(to);
            self.history.seek_over(queues, tx, partition, passed, queues.offsets(partition).start);
        }
        for plan in plans {
            for passed in plan.passed.clone() {
                self.history.seek_over(queues, tx, plan.partition, passed, plan.partition_start);
            }
            self.history.uncount_gaps(plan.passed_in_gaps);
            // What `stats` has shown as expired stays so, unless some of it is to be counted again.
            let passed =
                self.backlog.cursors.look_ahead(plan.partition).filter(|ahead| ahead.end() <= plan.to);
            self.history.recount_as_expired(passed.map_or(0, LookAhead::expired));
            self.dead.forget_removed(
                &mut tx.rows,
                plan.partition,
                plan.to..queues.offsets(plan.partition).end,
            );
            self.backlog.cursors.seek(&mut tx.rows, plan);
        }
        self.backlog.clear(tx);
        self.history.note_seek(tx);
        // If this fails, the look ahead tries again and reports it.
        let _ = self.count_seek(queues, tx, &mut { tx.bounds.look_ahead_messages });
        tx.deadlines.no_later_than(Task::LookAhead, self.id, tx.now.tick);
        Ok(())
    }

    /// Counts the waiting messages that the last seek has passed over, while `budget` lasts.
    fn count_seek(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        budget: &mut usize,
    ) -> Result<(), StoreError> {
        while *budget > 0
            && let Some(partition) = self.backlog.cursors.first_uncounted()
        {
            let (passed, start) = self.backlog.cursors.count_passed(&mut tx.rows, partition, *budget)?;
            *budget -= passed.len();
            passed
                .into_iter()
                .for_each(|offsets| self.history.seek_over(queues, tx, partition, offsets, start));
        }
        Ok(())
    }
}

/// Background work, a slice at a time.
impl Group {
    /// Makes up to `most` retries ready that are due, and says how many.
    pub fn ready_retries(&mut self, tx: &mut Transaction, most: usize) -> Result<usize, StoreError> {
        self.backlog.ready_retries(tx, most)
    }

    pub fn rescan_keys(&mut self, tx: &mut Transaction) -> Result<(), StoreError> {
        let outcome = self.backlog.keys.rescan_slice(tx, self.history.has_met_damage());
        self.backlog.ready_freed(&mut tx.rows);
        outcome
    }

    /// Whether a new message could be one that the group passes over.
    pub fn may_pass_over_new_messages(&self, queues_have_ttls: bool) -> bool {
        queues_have_ttls || self.config.filter.is_some() || self.config.settings.max_age_ms > 0
    }

    /// Keeps the counts true with no pop, while `budget` lasts. Says when on the wall clock to look again.
    pub fn look_ahead(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        budget: &mut usize,
    ) -> Result<Option<u64>, StoreError> {
        self.count_seek(queues, tx, budget)?;
        let (mut next_ms, mut has_expired, cursors) = (None, false, &mut self.backlog.cursors);
        let mut scan = Scan { queues, filter: self.config.filter.as_ref(), budget };
        for (partition, _) in queues.partitions(None) {
            let from = cursors.offset(partition);
            if from < scan.end(partition) || cursors.tallied().contains(&partition) {
                let at_ms = cursors
                    .edit_look_ahead(partition, |ahead| ahead.update(tx, &mut scan, partition, from))?;
                has_expired |= cursors.look_ahead(partition).is_some_and(|ahead| ahead.expired() > 0);
                next_ms = next_ms.into_iter().chain(at_ms).min();
            }
        }

        let (has_max_age, most) = (self.config.settings.max_age_ms > 0, tx.bounds.passed_per_pop);
        let mut selector = self.selector(queues, tx);
        let first_ttl_ms = selector.expire_waiting(budget)?;
        // The expired messages at the fronts are passed over for good, so that they hold no room.
        if (has_expired || has_max_age) && *budget > 0 {
            let count = selector.pass_over_fronts(false)?;
            *budget = if count < most { budget.saturating_sub(count as usize * 4) } else { 0 };
        }
        let too_old_ms = if has_max_age { self.next_too_old_ms(queues, tx)? } else { None };
        Ok([next_ms, first_ttl_ms, too_old_ms].into_iter().flatten().min())
    }

    /// Says when to look next for messages that are past the group's `max_age`.
    fn next_too_old_ms(&self, queues: &Queues, tx: &mut Transaction) -> Result<Option<u64>, StoreError> {
        // Each of these may become ready again at any time.
        let may_return = self.leases.count() + self.backlog.retries.count() + self.backlog.keys.parked();
        let mut since_ms = (may_return > 0).then_some(tx.now.wall_ms);
        for (partition, _) in queues.partitions(None) {
            let front = self.backlog.front(queues, tx, partition)?;
            since_ms =
                since_ms.into_iter().chain(front.map(|front| front.ready_at_ms(front.range.offset))).min();
        }
        Ok(since_ms.map(|since_ms| since_ms.saturating_add(self.config.settings.max_age_ms + 1)))
    }

    pub fn has_filter(&self) -> bool {
        self.config.filter.is_some()
    }

    /// Passes over the first messages that the filter refuses, with no pop, and says how many it looked at.
    pub fn skip_unmatched(&mut self, queues: &Queues, tx: &mut Transaction) -> Result<u32, StoreError> {
        self.selector(queues, tx).pass_over_fronts(true)
    }

    /// Keeps what the group needs of a chunk that is being trimmed, with any damage from the offset `from` on.
    /// Says how many copies of dead letters it made, and how many rows it deleted.
    pub fn release_chunk(
        &self,
        rows: &mut Rows,
        chunk: &Chunk,
        from: u64,
    ) -> Result<(usize, usize), StoreError> {
        let done = self.dead.outlive(rows, chunk, from)?;
        self.history.forget_chunk(rows, chunk.id);
        Ok(done)
    }
}

/// Thinning.
impl Group {
    /// A number that changes whenever the group stops needing a message.
    pub fn finished(&self) -> u64 {
        let GroupCounts { acked, skipped, expired, damaged, deaths, dead, .. } = self.counts();
        acked + skipped + expired + damaged + deaths.saturating_sub(dead)
    }

    /// Gives the offset before which the group can [say what it needs](Self::add_needs).
    pub fn examined_to(&self, partition: PartitionId) -> u64 {
        if self.is_counting_a_seek() { 0 } else { self.backlog.cursors.offset(partition) }
    }

    /// Adds those of the examined `offsets` that the group still needs, and says how many they are.
    pub fn add_needs(
        &self,
        rows: &Rows,
        partition: PartitionId,
        offsets: Range<u64>,
        needs: &mut Needs,
    ) -> Result<usize, StoreError> {
        let mut needed = self.backlog.cursors.waiting_in(rows, partition, offsets.clone())?;
        needed.extend(self.dead.within(rows, partition, offsets.clone())?);
        for (leased, checkpoint) in self.leases.within(partition, offsets) {
            needs.being_read.extend(leased.clone().filter(|_| !checkpoint.is_delivered()));
            needed.extend(leased);
        }
        needs.all.extend(&needed);
        Ok(needed.len())
    }

    /// Of the chunk, only the stretches that are `kept` are left. Says how many of the group's rows went with the rest.
    pub fn follow_thinning(
        &self,
        rows: &mut Rows,
        chunk: &Chunk,
        kept: &[Range<u64>],
    ) -> Result<usize, StoreError> {
        self.history.split_skips(rows, chunk, kept)?;
        self.dead.forget_thinned(rows, chunk, kept)
    }
}
