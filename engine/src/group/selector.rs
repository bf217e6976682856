//! Choosing the messages of a pop. Those to which no rule can apply are leased as a range. Every other passes
//! one step, which leases it, parks it, passes over it or makes it a dead letter.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use super::{
    backlog::{Backlog, Front},
    config::GroupConfig,
    dead_letters::DeadLetters,
    history::History,
    keys::{KeyState, MessageKey},
    look_ahead::{Eligibility, LookAhead},
    selection::Selection,
};
use crate::{
    queues::Queues,
    rows::{
        OffsetRange, PartitionId, QueueId, StoreError,
        chunks::{self, Chunk},
        dead::SkipReason,
        expiring,
        waiting::{Parked, TtlDeadline},
    },
    transaction::{Task, Transaction},
};

const NEVER_ACKED: &str = "it was received as often as its queue allows, and never deleted";

/// The parts of a group that one selection works on.
pub struct Selector<'a> {
    pub queues: &'a Queues,
    pub tx: &'a mut Transaction,
    pub config: &'a GroupConfig,
    pub backlog: &'a mut Backlog,
    pub history: &'a mut History,
    pub dead: &'a mut DeadLetters,
}

/// What a selection has taken so far.
#[derive(Default)]
pub struct Selected {
    pub selection: Selection,
    /// The keys of the selected messages that have one, in order of index.
    pub keys: Vec<(u16, MessageKey)>,
    /// About how many messages were parked or passed over. That takes time, but adds little to a commit.
    pub passed: u32,
    reply_is_full: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Lease,
    Park,
    PassOver(SkipReason),
    DeadLetter,
}

impl Selected {
    /// Says how many of the messages fit the reply.
    fn add(&mut self, chunk: &Arc<Chunk>, range: OffsetRange) -> u32 {
        let leased = OffsetRange { is_fresh: false, claims_key: false, is_exhausted: false, ..range };
        let count = self.selection.add(chunk, leased, self.selection.count() as u16);
        self.reply_is_full = count < range.count;
        count
    }
}

impl Selector<'_> {
    /// Takes up to `wanted` messages, by priority and then oldest first, as long as they fit a reply.
    /// A partition that cannot be read is an error only if no other has anything.
    pub fn select(&mut self, only: Option<QueueId>, wanted: u32) -> Result<Selected, StoreError> {
        let (mut selected, mut fault) = (Selected::default(), None);
        let mut unread = Vec::from_iter(self.queues.partitions(only).map(|(partition, _)| partition));
        let mut fronts = BTreeMap::new();
        while self.has_room(&selected, wanted) {
            for partition in unread.drain(..) {
                match self.front(partition) {
                    Ok(Some(front)) => {
                        fronts
                            .insert((Reverse(partition.priority), front.sequence(front.range.offset)), front);
                    }
                    Ok(None) => {}
                    Err(StoreError::Damaged(_)) if self.pass_damage(partition).unwrap_or(false) => {
                        selected.passed += self.tx.bounds.passed_per_pop
                    }
                    Err(error) => fault = Some(error),
                }
            }
            let Some(((priority, _), front)) = fronts.pop_first().filter(|_| !self.is_cut_short(&selected))
            else {
                break;
            };
            let until_sequence =
                fronts.keys().next().filter(|next| next.0 == priority).map_or(u64::MAX, |next| next.1);
            match self.take_from(&front, until_sequence, wanted, &mut selected) {
                Ok(()) => unread.push(front.range.partition()),
                Err(error) => fault = Some(error),
            }
            if self.backlog.keys.has_freed() {
                unread.extend(self.backlog.ready_freed(&mut self.tx.rows));
                fronts.retain(|_, front| !unread.contains(&front.range.partition()));
            }
        }
        match fault {
            Some(error) if selected.selection.count() == 0 && !self.is_cut_short(&selected) => Err(error),
            Some(error) => {
                tracing::error!(target: crate::log::TARGET, %error, "cannot read the store");
                Ok(selected)
            }
            None => Ok(selected),
        }
    }

    /// Whether a selection has stopped, to let others have their turn.
    pub fn is_cut_short(&self, selected: &Selected) -> bool {
        selected.passed >= self.tx.bounds.passed_per_pop
    }

    /// Passes over the first ready messages of each partition with no pop, as far as they are past their ttl or
    /// the group's `max_age`, or with `unmatched_too` fail its filter. Says how many it looked at.
    pub fn pass_over_fronts(&mut self, unmatched_too: bool) -> Result<u32, StoreError> {
        let (mut selected, now_ms) = (Selected::default(), self.tx.now.wall_ms);
        let filter = self.config.filter.as_ref().filter(|_| unmatched_too);
        for (partition, _) in self.queues.partitions(None) {
            while !self.is_cut_short(&selected)
                && let Some(mut front) = self.front(partition)?
            {
                let is_unwanted = |&offset: &u64| {
                    let ready_at_ms = front.ready_at_ms(offset);
                    let message = front.chunk.delivery_labels(offset).and_then(|labels| {
                        let ttl_ms = labels.ttl_ms.filter(|_| front.range.is_fresh);
                        Eligibility::of(&front.chunk, offset, ready_at_ms, ttl_ms, filter)
                    });
                    self.config.is_too_old(ready_at_ms, now_ms)
                        || message.is_ok_and(|message| message.has_expired(now_ms) || message.is_filtered)
                };
                let count @ 1.. = front.range.offsets().take_while(is_unwanted).count() as u32 else { break };
                front.range.count = count;
                let outcome = self.take_from(&front, u64::MAX, u32::MAX, &mut selected);
                self.backlog.ready_freed(&mut self.tx.rows);
                outcome?;
            }
        }
        Ok(selected.passed)
    }

    /// Expires the parked, freed and redriven messages whose ttls have ended, while `budget` lasts.
    /// Gives the end of the first ttl that is left.
    pub fn expire_waiting(&mut self, budget: &mut usize) -> Result<Option<u64>, StoreError> {
        while let Some(deadline) = self.backlog.first_ttl(&self.tx.rows)? {
            if deadline.at_ms >= self.tx.now.wall_ms || *budget == 0 {
                return Ok(Some(deadline.at_ms));
            }
            *budget = budget.saturating_sub(4);
            match self.expire(deadline) {
                // The pop that reaches a damaged message counts it. It must not hold up the others.
                Ok(()) | Err(StoreError::Damaged(_)) => {
                    self.backlog.cancel_ttl(&mut self.tx.rows, deadline.place, deadline.at_ms)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    fn expire(&mut self, TtlDeadline { place, sequence, .. }: TtlDeadline) -> Result<(), StoreError> {
        let chunk = self.queues.chunk_for(self.tx, self.backlog.group(), place)?;
        let key = chunk.delivery_labels(place.offset)?.key;
        if self.backlog.take_waiting(self.tx, place, key.as_deref(), sequence, |place| place.is_fresh)? {
            self.history.pass_over(self.queues, self.tx, place, SkipReason::Expired);
            self.history.note_skips(
                &mut self.tx.rows,
                &chunk,
                place.offsets(),
                &[(place.offset, SkipReason::Expired)],
            );
        }
        Ok(())
    }

    fn has_room(&self, selected: &Selected, wanted: u32) -> bool {
        selected.selection.count() < wanted && !selected.reply_is_full && !self.is_cut_short(selected)
    }

    fn front(&mut self, partition: PartitionId) -> Result<Option<Front>, StoreError> {
        self.backlog.cursors.prefetch(&self.tx.rows, partition, self.queues.offsets(partition).end)?;
        self.backlog.front(self.queues, self.tx, partition)
    }

    /// Takes the front's messages whose sequences come before `until_sequence`, until one frees another.
    fn take_from(
        &mut self,
        front: &Front,
        until_sequence: u64,
        wanted: u32,
        selected: &mut Selected,
    ) -> Result<(), StoreError> {
        let (range, before) = (front.range, until_sequence.min(front.interrupted_at));
        let places = range.places().take_while(|place| front.sequence(place.offset) < before);
        let (mut taken, mut outcome, mut last, mut skips) = (0, Ok(()), Verdict::Lease, Vec::new());
        if front.chunk.has_labels()
            || self.config.filter.is_some()
            || range.is_exhausted
            || self.config.is_too_old(front.ready_at_ms(range.offset), self.tx.now.wall_ms)
        {
            for place in places {
                match self.step(front, place, selected) {
                    Ok(Some(verdict)) => (taken, last) = (taken + 1, verdict),
                    stopped => {
                        outcome = stopped.map(drop);
                        break;
                    }
                }
                if let Verdict::PassOver(reason) = last {
                    skips.push((place.offset, reason));
                }
                if !self.has_room(selected, wanted) || self.backlog.keys.has_freed() {
                    break;
                }
            }
        } else {
            // No rule can apply to these messages, so they are leased together.
            let count = places.take((wanted - selected.selection.count()) as usize).count() as u32;
            taken = selected.add(&front.chunk, range.first(count));
        }
        let (rows, cursors) = (&mut self.tx.rows, &mut self.backlog.cursors);
        self.history.note_skips(rows, &front.chunk, range.first(taken).offsets(), &skips);
        match front.redrive {
            _ if taken == 0 => {}
            None => cursors.take_first(rows, range.partition(), taken),
            Some(redrive) => {
                cursors.take_redriven(rows, redrive);
                if last != Verdict::Park {
                    cursors.clear_wait(rows, range);
                }
            }
        }
        outcome
    }

    /// Decides on one message, and carries that out. If it does not fit the reply, nothing changes.
    fn step(
        &mut self,
        front: &Front,
        place: OffsetRange,
        selected: &mut Selected,
    ) -> Result<Option<Verdict>, StoreError> {
        let (labels, sequence) = (front.chunk.delivery_labels(place.offset)?, front.sequence(place.offset));
        let key = labels.key.as_deref();
        let mut state = key.map(|key| self.backlog.keys.state(&self.tx.rows, key)).transpose()?;
        let (ready_at_ms, ttl_ms) =
            (front.ready_at_ms(place.offset), labels.ttl_ms.filter(|_| place.is_fresh));
        let message =
            Eligibility::of(&front.chunk, place.offset, ready_at_ms, ttl_ms, self.config.filter.as_ref())?;
        selected.passed += message.effort as u32;

        let verdict = self.judge(front, place, message, key.zip(state.as_ref()))?;
        match verdict {
            Verdict::Lease if selected.add(&front.chunk, place) == 0 => return Ok(None),
            Verdict::Lease => {
                let index = selected.selection.count() as u16 - 1;
                selected.keys.extend(key.map(|key| (index, self.backlog.keys.add_lease(key))));
            }
            Verdict::Park => {
                let parked =
                    Parked { place, sequence, redriven_at_ms: front.redrive.map(|redrive| redrive.at_ms) };
                state.iter_mut().for_each(|state| self.backlog.park(&mut self.tx.rows, state, parked));
            }
            Verdict::PassOver(reason) => self.history.pass_over(self.queues, self.tx, place, reason),
            Verdict::DeadLetter => self.dead.add(
                self.tx,
                &front.chunk,
                last_attempt(place),
                NEVER_ACKED,
                self.history.has_sought(),
            )?,
        }
        selected.passed += u32::from(verdict != Verdict::Lease);

        let (cursors, partition) = (&mut self.backlog.cursors, place.partition());
        if front.is_new && cursors.look_ahead(partition).is_some_and(|ahead| place.offset < ahead.end()) {
            cursors.edit_look_ahead(partition, |ahead| ahead.remove(place.offset, message));
        }
        match (message.expires_at_ms, verdict) {
            (Some(at_ms), Verdict::Park) => self.backlog.expire_at(self.tx, place, sequence, at_ms),
            (Some(at_ms), _) if !front.is_new => self.backlog.cancel_ttl(&mut self.tx.rows, place, at_ms),
            _ => {}
        }
        if let Some(mut state) = state {
            state.end_claim(place);
            self.backlog.keys.store(self.tx, state);
        }
        Ok(Some(verdict))
    }

    /// These are the rules of a pop, in the order in which they apply.
    fn judge(
        &self,
        front: &Front,
        place: OffsetRange,
        message: Eligibility,
        key: Option<(&[u8], &KeyState)>,
    ) -> Result<Verdict, StoreError> {
        let (settings, now_ms) = (&self.config.settings, self.tx.now.wall_ms);
        Ok(
            if self.config.is_too_old(front.ready_at_ms(place.offset), now_ms) || message.has_expired(now_ms)
            {
                Verdict::PassOver(SkipReason::Expired)
            } else if message.is_filtered {
                Verdict::PassOver(SkipReason::Filtered)
            } else if place.is_exhausted && last_attempt(place).is_last_attempt(settings.max_attempts) {
                Verdict::DeadLetter
            } else if let Some((key, _)) = key.filter(|_| settings.per_key.marks_keys_done())
                && self.tx.marker(&expiring::done_key(self.backlog.group(), key))?.is_some()
            {
                Verdict::PassOver(SkipReason::KeyDone)
            } else if key.is_some_and(|(_, state)| {
                self.backlog.keys.must_wait(state, place, front.sequence(place.offset))
            }) {
                Verdict::Park
            } else {
                Verdict::Lease
            },
        )
    }

    /// Counts the partition's first messages as damaged if their header is, so that those behind them flow.
    /// Says whether there were any.
    fn pass_damage(&mut self, partition: PartitionId) -> Result<bool, StoreError> {
        let (queues, group, cursors) = (self.queues, self.backlog.group(), &mut self.backlog.cursors);
        cursors.prefetch(&self.tx.rows, partition, self.queues.offsets(partition).end)?;
        let redriven =
            cursors.first_redriven(&self.tx.rows, partition)?.map(|redrive| (redrive.place, Some(redrive)));
        let first = cursors
            .first(&self.tx.rows, partition, queues.offsets(partition).end)?
            .map(|range| (range, None));
        for (range, redrive) in first.into_iter().chain(redriven) {
            let Err(error @ StoreError::Damaged(_)) = queues.chunk_for(self.tx, group, range) else {
                continue;
            };
            let rows = &mut self.tx.rows;
            let end = match queues.has_trimmed(range) {
                true => range.offset + 1,
                false => chunks::unreadable_until(rows, queues.topic(), partition, range.offsets())?,
            };
            let count @ 1.. = (end - range.offset) as u32 else { continue };
            if let Some(redrive) = redrive {
                cursors.take_redriven(rows, redrive);
                cursors.clear_wait(rows, range);
            } else {
                cursors.take_first(rows, partition, count);
                // Whether these messages are on the tally cannot be told any more, so it is made anew.
                cursors.edit_look_ahead(partition, |ahead| *ahead = LookAhead::default());
                self.tx.deadlines.no_later_than(Task::LookAhead, group, self.tx.now.tick);
            }
            self.history.count_damaged(count);
            if range.claims_key {
                // The message's key is not known, so all keys are looked at.
                self.backlog.keys.rescan(self.tx);
            }
            let name = &self.config.settings.name;
            let place = chunks::describe(&queues.settings().name, partition, range.offset..end);
            tracing::error!(target: crate::log::TARGET, %error, "group {name:?} passes over {place}; `popq verify` says what else is damaged");
            return Ok(true);
        }
        Ok(false)
    }
}

/// The place of an exhausted message, as of the attempt that it last had.
fn last_attempt(place: OffsetRange) -> OffsetRange {
    OffsetRange { attempt: place.attempt.saturating_sub(1), claims_key: false, is_exhausted: false, ..place }
}
