//! Choosing the messages of a pop. Those to which no rule can apply are leased as a range. Every other passes
//! one step, which leases it, parks it, passes over it or makes it a dead letter.
//!
//! A pop merges the fronts of the partitions with the lines of the keys that are ready. A fair group first sorts
//! its fronts into lines, and then takes from those alone.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    backlog::{Backlog, Front},
    config::GroupConfig,
    dead_letters::DeadLetters,
    history::History,
    keys::{Key, MessageKey, Next, Rank, keyless_name},
    look_ahead::Eligibility,
    selection::Selection,
};
use crate::{
    queues::Queues,
    rows::{
        OffsetRange, PartitionId, QueueId, StoreError, chunks::Chunk, dead::SkipReason, expiring,
        parked::Page, settings::KeyMode,
    },
    transaction::{Task, Transaction},
};

const NEVER_ACKED: &str = "it was received as often as its queue allows, and never deleted";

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
    /// Whether it may lease several messages of a key that is ordered.
    pub key_runs: bool,
}

/// The parts of a group that one selection works on.
pub struct Selector<'a> {
    pub queues: &'a Queues,
    pub tx: &'a mut Transaction,
    pub config: &'a GroupConfig,
    pub backlog: &'a mut Backlog,
    pub history: &'a mut History,
    pub dead: &'a mut DeadLetters,
    /// How many leases the group held before.
    pub held: u64,
}

/// What a selection has taken so far.
#[derive(Default)]
pub struct Selected {
    pub selection: Selection,
    /// The keys of the selected messages that have one, in order of index.
    pub keys: Vec<(u16, MessageKey)>,
    /// About how many messages were parked or passed over. That takes time, but adds little to a commit.
    pub passed: u32,
    /// Whether the selection has stopped early, to let others have their turn.
    pub is_cut_short: bool,
    wanted: u32,
    /// It is given to the messages that have no time of a first pop, and may be 0.
    popped_at_ms: u64,
    /// Whether its leases keep their keys busy only from its end, so that it can take a run of each key.
    takes_runs: bool,
    pass: Pass,
    reply_is_full: bool,
    /// The last error. A partition that cannot be read holds up no other.
    fault: Option<StoreError>,
}

/// What a selection takes from.
#[derive(Clone, Copy, Default, PartialEq)]
enum Pass {
    #[default]
    FrontsAndLines,
    /// It parks the messages of the fronts, and leases nothing.
    Sort,
    /// It takes from lines alone. If a sort has stopped at some message, it takes none that comes after that one.
    Lines { unsorted: Option<Order> },
}

/// Messages are taken in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Order {
    priority: Reverse<u8>,
    rank: Rank,
    sequence: u64,
}

/// What is next in one partition.
struct Candidate {
    partition: PartitionId,
    /// Without a front, it is the first message of a line.
    front: Option<Front>,
    /// The order of whichever of the two comes later.
    runner_up: Option<Order>,
}

impl Order {
    fn of_front(front: &Front) -> Self {
        let sequence = front.sequence(front.range.offset);
        Self {
            priority: Reverse(front.range.partition().priority),
            rank: Rank { leases: 0, order: sequence },
            sequence,
        }
    }

    fn of_line(Next { parked, rank, .. }: &Next) -> Self {
        Self { priority: Reverse(parked.place.partition().priority), rank: *rank, sequence: parked.sequence }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Lease,
    Park,
    PassOver(SkipReason),
    DeadLetter,
}

impl Selected {
    pub fn up_to(wanted: u32) -> Self {
        Self { wanted, ..Default::default() }
    }

    fn has_room(&self) -> bool {
        self.selection.count() < self.wanted && !self.reply_is_full
    }

    /// Says how many of the messages fit the reply.
    fn add(&mut self, chunk: &Arc<Chunk>, range: OffsetRange) -> u32 {
        let mut leased = OffsetRange { is_fresh: false, claims_key: false, is_exhausted: false, ..range };
        if leased.first_popped_at_ms == 0 {
            leased.first_popped_at_ms = self.popped_at_ms;
        }
        let count = self.selection.add(chunk, leased, self.selection.count() as u16);
        self.reply_is_full = count < range.count;
        count
    }
}

impl Selector<'_> {
    /// Takes up to `wanted` messages, by priority and then oldest first or in turns, as long as they fit a reply.
    /// A partition that cannot be read is an error only if no other has anything.
    pub fn select(
        &mut self,
        only: Option<QueueId>,
        wanted: u32,
        terms: PopTerms,
    ) -> Result<Selected, StoreError> {
        let (mut selected, mut sorted) = (Selected::up_to(wanted), 0);
        selected.popped_at_ms = if terms.defers_death { self.tx.now.wall_ms } else { 0 };
        selected.takes_runs = terms.key_runs && self.config.settings.per_key.mode() == KeyMode::Ordered;
        if self.sorts() && wanted > 0 {
            self.backlog.popped_to = self.queues.id_bound(self.tx);
            let (sort, unsorted) = self.sort(only);
            (selected.pass, selected.fault, sorted) = (Pass::Lines { unsorted }, sort.fault, sort.passed);
            selected.is_cut_short = sort.is_cut_short;
            if sort.is_cut_short {
                self.tx.deadlines.no_later_than(Task::LookAhead, self.backlog.group(), self.tx.now.tick);
            }
        }
        self.take(only, &mut selected);
        for (_, key) in selected.keys.iter_mut().filter(|_| selected.takes_runs) {
            *key = self.backlog.keys.count_lease(self.tx, key);
        }
        selected.is_cut_short |= self.has_spent(&selected);
        selected.passed += sorted;
        match selected.fault.take() {
            Some(error) if selected.selection.count() == 0 && !selected.is_cut_short => Err(error),
            Some(error) => {
                error.log("cannot read the store");
                Ok(selected)
            }
            None => Ok(selected),
        }
    }

    /// Sorts one slice of a fair group's messages with no pop. Says how many those were, and whether more are left.
    pub fn sort_ahead(&mut self) -> Result<(u32, bool), StoreError> {
        let sort = if self.sorts() { self.sort(None).0 } else { Selected::default() };
        sort.fault.map_or(Ok((sort.passed, sort.is_cut_short)), Err)
    }

    /// While no message has a key, all share one, and taking turns is taking the oldest.
    fn sorts(&self) -> bool {
        self.config.settings.fair && self.queues.has_had_keys()
    }

    /// Parks the ready messages. If there are too many, it also gives the first that is left.
    fn sort(&mut self, only: Option<QueueId>) -> (Selected, Option<Order>) {
        let mut sort = Selected { pass: Pass::Sort, ..Selected::up_to(1) };
        let unsorted = self.take(only, &mut sort);
        sort.is_cut_short = self.has_spent(&sort);
        (sort, unsorted)
    }

    /// Goes through the partitions' messages in their order. If its effort is spent, it gives the first that is left.
    fn take(&mut self, only: Option<QueueId>, selected: &mut Selected) -> Option<Order> {
        let mut unread = Vec::from_iter(self.queues.partitions(only).map(|(partition, _)| partition));
        let mut candidates = BTreeMap::<Order, Candidate>::new();
        self.backlog.keys.take_news();
        while selected.has_room() {
            while let Some(partition) = unread.pop() {
                match self.candidate(partition, selected) {
                    Ok(candidate) => candidates.extend(candidate),
                    Err(StoreError::Damaged(_)) if self.pass_damage(partition).unwrap_or(false) => {
                        selected.passed += self.tx.bounds.passed_per_pop
                    }
                    Err(error) => selected.fault = Some(error),
                }
            }
            // A key that has become ready may come before what has been read of its partition.
            let news = self.backlog.keys.take_news();
            if !news.is_empty() && selected.pass != Pass::Sort && !self.has_spent(selected) {
                candidates.retain(|_, candidate| !news.contains(&candidate.partition));
                unread.extend(
                    news.into_iter().filter(|partition| only.is_none_or(|queue| queue == partition.queue)),
                );
                continue;
            }
            let (order, Candidate { partition, front, runner_up }) = candidates.pop_first()?;
            if self.has_spent(selected) {
                return Some(order);
            }
            let until = candidates.keys().next().copied().into_iter().chain(runner_up).min();
            let goes_on = match front {
                Some(front) => {
                    let rival = until.filter(|until| until.priority == order.priority);
                    self.take_from(&front, rival.map_or(u64::MAX, |rival| rival.sequence), selected)
                }
                None => self.take_from_lines(partition, until, selected),
            };
            match goes_on {
                Ok(true) => unread.push(partition),
                Ok(false) => {}
                Err(error) => selected.fault = Some(error),
            }
        }
        None
    }

    fn candidate(
        &mut self,
        partition: PartitionId,
        selected: &mut Selected,
    ) -> Result<Option<(Order, Candidate)>, StoreError> {
        let front = if matches!(selected.pass, Pass::Lines { .. }) { None } else { self.front(partition)? };
        let line = if selected.pass == Pass::Sort { None } else { self.next_parked(partition, selected)? };
        let (of_front, of_line) = (front.as_ref().map(Order::of_front), line.as_ref().map(Order::of_line));
        let Some(first) = of_front.into_iter().chain(of_line).min() else { return Ok(None) };
        let runner_up = of_front.zip(of_line).map(|(of_front, of_line)| of_front.max(of_line));
        Ok(Some((
            first,
            Candidate { partition, front: front.filter(|_| of_front == Some(first)), runner_up },
        )))
    }

    fn next_parked(
        &mut self,
        partition: PartitionId,
        selected: &mut Selected,
    ) -> Result<Option<Next>, StoreError> {
        let keys = &mut self.backlog.keys;
        let keyless_leases =
            (self.held + u64::from(selected.selection.count())).saturating_sub(keys.leases());
        keys.next(self.tx, partition, keyless_leases, &mut selected.passed)
    }

    /// Whether a selection has passed so many messages that others should have their turn.
    pub(super) fn has_spent(&self, selected: &Selected) -> bool {
        selected.passed >= self.tx.bounds.passed_per_pop
    }

    /// Whether a selection can take another message from where it took the last.
    fn can_go_on(&self, selected: &Selected) -> bool {
        selected.has_room()
            && !self.has_spent(selected)
            && (selected.pass == Pass::Sort || !self.backlog.keys.has_news())
    }

    pub(super) fn front(&mut self, partition: PartitionId) -> Result<Option<Front>, StoreError> {
        self.backlog.cursors.prefetch(&self.tx.rows, partition, self.queues.offsets(partition).end)?;
        self.backlog.front(self.queues, self.tx, partition)
    }

    /// Takes the front's messages whose sequences come before `until_sequence`.
    /// Says whether the selection can go on in this partition.
    pub(super) fn take_from(
        &mut self,
        front: &Front,
        until_sequence: u64,
        selected: &mut Selected,
    ) -> Result<bool, StoreError> {
        if let Some(marks) = &front.drop_marks {
            self.pass_dropped(front, marks.clone(), selected);
            return Ok(true);
        }
        let (range, before) = (front.range, until_sequence.min(front.interrupted_at));
        let places = range.places().take_while(|place| front.sequence(place.offset) < before);
        let (mut taken, mut outcome, mut last, mut skips) = (0, Ok(true), Verdict::Lease, Vec::new());
        if front.chunk.has_labels()
            || selected.pass == Pass::Sort
            || self.config.filter.is_some()
            || range.is_exhausted
            || self.config.is_too_old(front.ready_at_ms(range.offset), self.tx.now.wall_ms)
        {
            for place in places {
                match self.step(front, place, None, selected) {
                    Ok(Some(verdict)) => (taken, last) = (taken + 1, verdict),
                    stopped => {
                        outcome = stopped.map(|_| false);
                        break;
                    }
                }
                if let Verdict::PassOver(reason) = last {
                    skips.push((place.offset, reason));
                }
                if !self.can_go_on(selected) {
                    break;
                }
            }
        } else {
            // No rule can apply to these messages, so they are leased together.
            let count = places.take((selected.wanted - selected.selection.count()) as usize).count() as u32;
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

    /// The front's messages were counted when they were dropped, so all that is left is to move past them.
    pub(super) fn pass_dropped(&mut self, front: &Front, marks: Page, selected: &mut Selected) {
        let skips = Vec::from_iter(front.range.offsets().map(|offset| (offset, SkipReason::Dropped)));
        self.history.note_skips(&mut self.tx.rows, &front.chunk, front.range.offsets(), &skips);
        self.backlog.cursors.pass_dropped(&mut self.tx.rows, front.range, marks);
        selected.passed += 4 + front.range.count / 8;
    }

    /// Takes the partition's parked messages that come before `until`.
    /// Says whether the selection can go on in this partition.
    fn take_from_lines(
        &mut self,
        partition: PartitionId,
        until: Option<Order>,
        selected: &mut Selected,
    ) -> Result<bool, StoreError> {
        while let Some(next) = self.next_parked(partition, selected)?
            && let order = Order::of_line(&next)
            && until.is_none_or(|until| order < until)
        {
            if let Pass::Lines { unsorted: Some(unsorted) } = selected.pass
                && (order.priority, order.sequence) > (unsorted.priority, unsorted.sequence)
            {
                selected.wanted = selected.selection.count();
                return Ok(false);
            }
            let place = next.parked.place;
            match self.queues.chunk_for(self.tx, self.backlog.group(), place) {
                Err(error @ StoreError::Damaged(_)) => self.pass_damaged_parked(&next, &error, selected)?,
                chunk => {
                    let front = Front::of_parked(next.parked, chunk?);
                    match self.step(&front, place, Some(&next), selected)? {
                        None => return Ok(false),
                        Some(Verdict::PassOver(reason)) => {
                            self.history.note_skip(&mut self.tx.rows, &front.chunk, place.offset, reason)
                        }
                        Some(_) => {}
                    }
                }
            }
            if next.is_single {
                self.backlog.cursors.clear_wait(&mut self.tx.rows, place);
            }
            if !self.can_go_on(selected) {
                break;
            }
        }
        Ok(true)
    }

    /// Decides on one message, and carries that out. `parked` is set if it is the first of a line.
    /// If it does not fit the reply, or must stay where it is, nothing changes.
    fn step(
        &mut self,
        front: &Front,
        place: OffsetRange,
        parked: Option<&Next>,
        selected: &mut Selected,
    ) -> Result<Option<Verdict>, StoreError> {
        let (labels, sequence) = (front.chunk.delivery_labels(place.offset)?, front.sequence(place.offset));
        let keyless = (selected.pass == Pass::Sort).then(|| keyless_name(place.partition().queue));
        let key = match (parked, labels.key.as_deref().or(keyless.as_ref().map(|name| &name[..]))) {
            (Some(next), _) => Some(next.key()),
            (None, name) => name.map(|name| self.backlog.keys.find(self.tx, name)).transpose()?,
        };
        let (ready_at_ms, ttl_ms) =
            (front.ready_at_ms(place.offset), labels.ttl_ms.filter(|_| place.is_fresh));
        let message =
            Eligibility::of(&front.chunk, place.offset, ready_at_ms, ttl_ms, self.config.filter.as_deref())?;

        let to_ask = key.as_ref().filter(|_| parked.is_none());
        let verdict = self.judge(front, place, message, labels.key.as_deref(), to_ask, selected.pass)?;
        match verdict {
            Verdict::Lease if selected.add(&front.chunk, place) == 0 => return Ok(None),
            Verdict::PassOver(SkipReason::Filtered)
                if selected.pass == Pass::Sort && sequence >= self.backlog.popped_to =>
            {
                return Ok(None);
            }
            Verdict::Lease | Verdict::Park => {}
            Verdict::PassOver(reason) => self.history.pass_over(self.queues, self.tx, place, reason),
            Verdict::DeadLetter => self.dead.add(
                self.tx,
                &front.chunk,
                last_attempt(place),
                NEVER_ACKED,
                self.history.has_sought(),
            )?,
        }
        if let Some((next, key)) = parked.zip(key.as_ref()) {
            self.backlog.keys.unpark(self.tx, key, next.parked, next.is_single)?;
        }
        match (key, verdict) {
            (None, _) => {}
            (Some(key), Verdict::Lease) => {
                let index = selected.selection.count() as u16 - 1;
                let key = self.backlog.keys.lease(self.tx, key, place, !selected.takes_runs);
                selected.keys.extend(key.map(|key| (index, key)));
            }
            (Some(key), Verdict::Park) => self.backlog.park(self.tx, key, front, place)?,
            (Some(key), _) => self.backlog.keys.drop(self.tx, key, place),
        }
        selected.passed += message.effort as u32 + u32::from(verdict != Verdict::Lease);

        let (cursors, partition) = (&mut self.backlog.cursors, place.partition());
        if front.is_new && cursors.look_ahead(partition).is_some_and(|ahead| place.offset < ahead.end()) {
            cursors.edit_look_ahead(partition, |ahead| ahead.remove(place.offset, message));
        }
        match (message.expires_at_ms, verdict) {
            (Some(at_ms), Verdict::Park) => self.backlog.expire_at(self.tx, place, sequence, at_ms),
            (Some(at_ms), _) if !front.is_new => self.backlog.cancel_ttl(&mut self.tx.rows, place, at_ms),
            _ => {}
        }
        Ok(Some(verdict))
    }

    /// These are the rules of a pop, in the order in which they apply. `key` is set unless the message has none, or
    /// comes from its line.
    fn judge(
        &mut self,
        front: &Front,
        place: OffsetRange,
        message: Eligibility,
        name: Option<&[u8]>,
        key: Option<&Key>,
        pass: Pass,
    ) -> Result<Verdict, StoreError> {
        let (settings, now_ms, now) = (&self.config.settings, self.tx.now.wall_ms, self.tx.now.tick);
        Ok(
            if self.config.is_too_old(front.ready_at_ms(place.offset), now_ms) || message.has_expired(now_ms)
            {
                Verdict::PassOver(SkipReason::Expired)
            } else if message.is_filtered {
                Verdict::PassOver(SkipReason::Filtered)
            } else if pass == Pass::Sort {
                Verdict::Park
            } else if place.is_exhausted && last_attempt(place).is_last_attempt(settings.max_attempts) {
                Verdict::DeadLetter
            } else if let Some(name) = name.filter(|_| settings.per_key.marks_keys_done())
                && self.tx.marker(&expiring::done_key(self.backlog.group(), name))?.is_some()
            {
                Verdict::PassOver(SkipReason::KeyDone)
            } else if key
                .is_some_and(|key| self.backlog.keys.must_wait(key, place, front.sequence(place.offset), now))
            {
                Verdict::Park
            } else {
                Verdict::Lease
            },
        )
    }
}

/// The place of an exhausted message, as of the attempt that it last had.
fn last_attempt(place: OffsetRange) -> OffsetRange {
    OffsetRange { attempt: place.attempt.saturating_sub(1), claims_key: false, is_exhausted: false, ..place }
}
