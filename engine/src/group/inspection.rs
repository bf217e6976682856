//! Questions about a group. They take it by shared reference, so that a read changes and keeps nothing.

use std::sync::Arc;

use bytes::Bytes;
use popq_protocol::wire::{self, Ending, State};

use super::{
    activity::Activity,
    backlog::{Backlog, Front},
    config::GroupConfig,
    history::History,
    keys::{KeyReport, KeyWait, MessageKey, name_of},
    leases::Leases,
    look_ahead::Eligibility,
    results::Results,
    waiters::Waiters,
};
use crate::{
    queues::Queues,
    rows::{
        OffsetRange, PartitionId, StoreError,
        chunks::Chunk,
        dead::{self, DeadLetter, RemovedLetter, SkipReason},
        key_lines::Bucket,
        waiting::WaitReason,
    },
    time::Tick,
    transaction::Transaction,
};

/// After a change of filter, this many of the messages that are ready again are held against it.
const MOST_FILTERED_AGAIN: usize = 4096;
/// This many of the messages that no pop has examined are looked at for a key that is busy.
const MOST_LOOKED_AHEAD: usize = 128;

/// A view of a group's parts.
pub struct Inspection<'a> {
    pub(super) queues: &'a Queues,
    pub(super) config: &'a GroupConfig,
    pub(super) backlog: &'a Backlog,
    pub(super) leases: &'a Leases,
    pub(super) history: &'a History,
    pub(super) results: &'a Results,
    pub(super) waiters: &'a Waiters,
    pub(super) activity: &'a Activity,
    pub(super) bucket: Bucket,
}

/// What a group will make of the messages that a pop could examine.
#[derive(Default)]
pub struct Readiness {
    pub ready: u64,
    pub unmatched: u64,
    pub expired: u64,
    /// When the oldest message that will be delivered became ready.
    pub oldest_ms: Option<u64>,
    /// Whether more is ready than the group's rate allows, and most of its burst is used.
    pub is_at_rate: bool,
}

/// What the groups of one topic have in common for the partitions that they have no cursor for.
/// It is worked out once for all of them, so that a group costs only as much as its own cursors.
pub struct Untouched {
    sent: u64,
    /// When the first message of each partition became ready, the oldest first.
    firsts: Option<Vec<(u64, PartitionId)>>,
}

impl Untouched {
    pub fn of(queues: &Queues) -> Self {
        Self { sent: queues.sent(), firsts: None }
    }

    fn firsts(&mut self, queues: &Queues, tx: &mut Transaction) -> &[(u64, PartitionId)] {
        self.firsts.get_or_insert_with(|| {
            let first = |(partition, _)| {
                let has_first = queues.offsets(partition).contains(&0);
                let chunk = has_first.then(|| queues.chunk(tx, OffsetRange::new(partition, 0, 1)))?.ok()?;
                Some((chunk.entry(0).ready_at_ms, partition))
            };
            let mut firsts = Vec::from_iter(queues.partitions(None).filter_map(first));
            firsts.sort_unstable();
            firsts
        })
    }
}

/// Where one message is for a group.
pub enum Whereabouts {
    InFlight {
        attempt: u32,
        until: Tick,
        client: Arc<str>,
    },
    Retrying {
        attempt: Option<u32>,
        due: Tick,
        error: String,
    },
    /// The message waits behind others of its key. `ahead` is one that is not leased, and comes first.
    Blocked {
        key: MessageKey,
        ahead: Option<OffsetRange>,
    },
    /// The message is parked until its key is resumed, or within its rate.
    Limited(Obstacle),
    Ready {
        attempt: u32,
        obstacle: Option<Obstacle>,
    },
    Dead(DeadLetter),
    Removed(RemovedLetter),
    Dropped,
    Expired,
    Filtered,
    KeyDone,
    /// The group started after the message, or a seek passed over it before it was examined.
    NeverExamined,
    /// A seek passed over the message, unless it was acked before that.
    SoughtOver,
    /// Only another group's copy is left, so how this one finished the message is not known.
    Trimmed,
    Acked,
}

impl Whereabouts {
    pub fn state(&self) -> State {
        match self {
            Self::InFlight { .. } => State::InFlight,
            Self::Retrying { .. } => State::Retrying,
            Self::Blocked { .. } | Self::Limited(_) => State::Blocked,
            Self::Ready { .. } => State::Ready,
            Self::Dead(_) | Self::Removed(_) => State::Dead,
            Self::Dropped => State::Dropped,
            Self::Expired => State::Expired,
            Self::Filtered | Self::KeyDone | Self::NeverExamined | Self::SoughtOver => State::Skipped,
            Self::Trimmed | Self::Acked => State::Done,
        }
    }

    /// How the message has ended, if it has.
    pub fn ending(&self) -> Option<Ending> {
        match self.state() {
            _ if matches!(self, Self::Trimmed) => Some(Ending::Unknown),
            State::Dead => Some(Ending::Dead),
            State::Dropped => Some(Ending::Dropped),
            State::Expired => Some(Ending::Expired),
            State::Skipped => Some(Ending::Skipped),
            State::Done => Some(Ending::Acked),
            _ => None,
        }
    }
}

/// Why a pop would not take a message that is ready.
pub enum Obstacle {
    Filter,
    Paused,
    MaxInFlight,
    /// The group's rate next allows a lease at this time.
    Rate(Tick),
    KeyRate(Tick),
    /// A key that is paused until it is resumed has no time.
    KeyPause(Option<Tick>),
}

/// Counts.
impl Inspection<'_> {
    pub fn keys(&self) -> KeyReport<'_> {
        self.backlog.keys.report()
    }

    /// Damage is left out, since the counts are wanted most when there is some. A pop reports it.
    pub fn readiness(&self, tx: &mut Transaction, untouched: &mut Untouched) -> Readiness {
        let (cursors, mut budget) = (&self.backlog.cursors, MOST_FILTERED_AGAIN);
        let mut all = Readiness { ready: untouched.sent, ..Default::default() };
        let mut oldest_ms = None;
        for partition in cursors.partitions() {
            let end = self.queues.offsets(partition).end;
            let (unmatched, expired) =
                cursors.look_ahead(partition).map_or((0, 0), |ahead| (ahead.unmatched(), ahead.expired()));
            let unmatched = unmatched + self.unmatched_again(tx, partition, &mut budget).unwrap_or(0);
            let ready = cursors.ready(partition, end).saturating_sub(unmatched + expired);
            if ready > 0 {
                oldest_ms =
                    oldest_ms.into_iter().chain(self.ready_since_ms(tx, partition).ok().flatten()).min();
            }
            all.ready = all.ready - end + ready;
            (all.unmatched, all.expired) = (all.unmatched + unmatched, all.expired + expired);
        }
        if cursors.partitions().len() < self.queues.partition_count() {
            let first =
                untouched.firsts(self.queues, tx).iter().find(|(_, partition)| !cursors.has(*partition));
            oldest_ms = oldest_ms.into_iter().chain(first.map(|&(ready_at_ms, _)| ready_at_ms)).min();
        }
        if let parked @ 1.. = self.keys().counts().ready {
            all.ready += parked;
            let since_ms = self.parked_since_ms(tx).ok().flatten().unwrap_or(tx.now.wall_ms);
            oldest_ms = oldest_ms.into_iter().chain([since_ms]).min();
        }
        let (rate, now) = (self.config.rate(), tx.now.tick);
        let is_at_rate = rate.is_low(self.bucket, now) && all.ready > rate.allowance(self.bucket, now);
        Readiness { oldest_ms, is_at_rate, ..all }
    }

    /// Says what the group has done lately, and how many messages were looked at for that.
    pub fn activity(&self, tx: &mut Transaction) -> (wire::Activity, usize) {
        let cursors = &self.backlog.cursors;
        let ahead = cursors.partitions().flat_map(|partition| {
            let offsets = cursors.offset(partition)..self.queues.offsets(partition).end;
            offsets.map(move |offset| OffsetRange::new(partition, offset, 1))
        });
        let may_be_busy =
            self.queues.has_had_keys() && self.backlog.keys.leases() + self.backlog.retries.count() > 0;
        let (mut looked_at, mut behind_keys) = (0, 0);
        for place in ahead.take(if may_be_busy { MOST_LOOKED_AHEAD } else { 0 }) {
            let found = self.queues.chunk(tx, place).and_then(|chunk| self.whereabouts(tx, 0, &chunk, place));
            (looked_at, behind_keys) =
                (looked_at + 1, behind_keys + u64::from(matches!(found, Ok(Whereabouts::Blocked { .. }))));
        }
        let longest_held_ms = self.leases.checkpoints().next().map(|oldest| oldest.held_ms(tx.now));
        let lately = self.activity.report(tx.now.tick, self.queues.sent());
        (wire::Activity { longest_held_ms, behind_keys, ..lately }, looked_at)
    }

    /// Gives about the time at which the oldest of the parked messages that wait only for a pop became ready.
    fn parked_since_ms(&self, tx: &mut Transaction) -> Result<Option<u64>, StoreError> {
        let mut oldest_ms = None;
        for parked in self.keys().oldest_ready(&tx.rows, self.backlog.cursors.partitions(), tx.now.tick)? {
            let front =
                Front::of_parked(parked, self.queues.chunk_for(tx, self.backlog.group(), parked.place)?);
            oldest_ms = oldest_ms.into_iter().chain([front.ready_at_ms(parked.place.offset)]).min();
        }
        Ok(oldest_ms)
    }

    /// Gives the time at which the partition's first message that will be delivered became ready.
    fn ready_since_ms(
        &self,
        tx: &mut Transaction,
        partition: PartitionId,
    ) -> Result<Option<u64>, StoreError> {
        let Some(front) = self.backlog.front(self.queues, tx, partition)? else { return Ok(None) };
        let cursors = &self.backlog.cursors;
        let from = cursors.look_ahead(partition).map_or(0, |ahead| ahead.deliverable_from());
        if !front.is_new || from <= cursors.offset(partition) {
            return Ok(Some(front.ready_at_ms(front.range.offset)));
        }
        let redriven = cursors.first_redriven(&tx.rows, partition)?.map(|redrive| redrive.at_ms);
        let first = self.queues.first_readable(tx, partition, from..self.queues.offsets(partition).end)?;
        Ok(first.map(|(offset, chunk)| chunk.entry(offset).ready_at_ms).into_iter().chain(redriven).min())
    }

    /// Counts the partition's messages that passed an earlier filter, are ready again, and fail the present one.
    fn unmatched_again(
        &self,
        tx: &mut Transaction,
        partition: PartitionId,
        budget: &mut usize,
    ) -> Result<u64, StoreError> {
        let Some(filter) = self.config.filter.as_deref().filter(|_| self.history.filter_changed()) else {
            return Ok(0);
        };
        let (ranges, mut count) = (self.backlog.cursors.ready_again(&tx.rows, partition, *budget)?, 0);
        for place in ranges.into_iter().flat_map(OffsetRange::places) {
            if *budget == 0 {
                break;
            }
            let chunk = self.queues.chunk_for(tx, self.backlog.group(), place)?;
            let message = Eligibility::of(&chunk, place.offset, 0, None, Some(filter))?;
            count += u64::from(message.is_filtered);
            *budget = budget.saturating_sub(1 + message.effort);
        }
        Ok(count)
    }
}

/// Single messages.
impl Inspection<'_> {
    /// `chunk` has the message with this id at `place`.
    pub fn whereabouts(
        &self,
        tx: &mut Transaction,
        id: u64,
        chunk: &Chunk,
        place: OffsetRange,
    ) -> Result<Whereabouts, StoreError> {
        let (cursors, keys) = (&self.backlog.cursors, self.keys());
        if place.offset >= cursors.offset(place.partition()) {
            if cursors.drop_marks(&tx.rows, place.partition(), place.offset)?.has(place.offset) {
                return Ok(Whereabouts::Dropped);
            }
        } else if let Some((checkpoint, lease)) = self.leases.at(place) {
            if lease.range.is_dropped {
                return Ok(Whereabouts::Dropped);
            }
            let client = checkpoint.client().clone();
            return Ok(Whereabouts::InFlight { attempt: lease.range.attempt, until: lease.deadline, client });
        }
        let name = &name_of(chunk.delivery_labels(place.offset)?.key, place);
        let (attempt, is_parked) =
            match (cursors.wait(&tx.rows, place)?, cursors.next_attempt(&tx.rows, place)?) {
                (Some(wait), _) if wait.reason() == WaitReason::Retrying => {
                    let retry = self.backlog.retries.get(&tx.rows, place, wait)?;
                    let (attempt, error) = retry.map(|retry| (retry.place.attempt, retry.error)).unzip();
                    let (due, error) = (Tick::from_micros(wait.due_us), error.unwrap_or_default());
                    return Ok(Whereabouts::Retrying { attempt, due, error });
                }
                (Some(wait), _) if wait.reason() == WaitReason::Parked => {
                    let sequence = wait.sequence.unwrap_or(chunk.entry(place.offset).sequence);
                    (
                        keys.single(&tx.rows, name, place.priority, sequence)?
                            .map_or(1, |single| single.place.attempt),
                        true,
                    )
                }
                (None, None) if self.backlog.keys.offsets().has(&tx.rows, place)? => (1, true),
                (None, None) => return self.finished(tx, id, chunk, place),
                (_, attempt) => (attempt.unwrap_or(1), false),
            };
        let (message, rate) =
            (Eligibility::of_new(chunk, place.offset, self.config.filter.as_deref())?, self.config.rate());
        let is_new = place.offset >= cursors.offset(place.partition());
        let has_expired = is_new && message.has_expired(tx.now.wall_ms);
        let of_key = match keys.wait_of(&tx.rows, name, (place, is_parked, is_new), tx.now.tick)? {
            // A pop passes over these before it looks at their keys.
            Some(KeyWait::Others(_)) if !is_parked && (has_expired || message.is_filtered) => None,
            Some(KeyWait::Others(ahead)) => return Ok(Whereabouts::Blocked { key: name[..].into(), ahead }),
            Some(KeyWait::Pause(until)) => Some(Obstacle::KeyPause(until)),
            Some(KeyWait::Rate(until)) => Some(Obstacle::KeyRate(until)),
            None => None,
        };
        let obstacle = match of_key {
            Some(of_key) if is_parked => return Ok(Whereabouts::Limited(of_key)),
            _ if has_expired => return Ok(Whereabouts::Expired),
            _ if message.is_filtered => Some(Obstacle::Filter),
            _ if self.config.settings.paused => Some(Obstacle::Paused),
            Some(of_key) => Some(of_key),
            _ if self.leases.count() >= self.config.settings.max_in_flight => Some(Obstacle::MaxInFlight),
            _ => (rate.allowance(self.bucket, tx.now.tick) == 0)
                .then(|| Obstacle::Rate(rate.opens_at(self.bucket))),
        };
        Ok(Whereabouts::Ready { attempt, obstacle })
    }

    /// Gives the id of the message that a [blocked](Whereabouts::Blocked) one waits for, if that is known.
    pub fn blocker(
        &self,
        tx: &mut Transaction,
        key: &[u8],
        ahead: Option<OffsetRange>,
    ) -> Result<Option<u64>, StoreError> {
        let leased =
            self.leases.all().find(|lease| lease.key.as_deref() == Some(key)).map(|lease| lease.range);
        leased.or(ahead).map(|ahead| self.id_at(tx, ahead)).transpose()
    }

    /// Gives the result of the ack of the message at `place`, if that had one.
    pub fn result(&self, tx: &Transaction, place: OffsetRange) -> Result<Option<Bytes>, StoreError> {
        self.results.get(&tx.rows, place)
    }

    fn finished(
        &self,
        tx: &Transaction,
        id: u64,
        chunk: &Chunk,
        place: OffsetRange,
    ) -> Result<Whereabouts, StoreError> {
        let group = self.backlog.group();
        if let Some(letter) = tx.rows.get(&dead::letter(group, id))? {
            return Ok(Whereabouts::Dead(letter));
        }
        if let Some(removed) = tx.rows.get(&dead::removed(group, place.partition(), place.offset))? {
            return Ok(Whereabouts::Removed(removed));
        }
        if chunk.id.copy_of_group.is_some() {
            return Ok(Whereabouts::Trimmed);
        }
        Ok(
            match (
                self.history.skip_reason(&tx.rows, chunk, place.offset)?,
                self.backlog.cursors.seek_over(place),
            ) {
                (_, Some(seek)) if place.offset >= seek.from => Whereabouts::NeverExamined,
                (SkipReason::Filtered, _) => Whereabouts::Filtered,
                (SkipReason::KeyDone, _) => Whereabouts::KeyDone,
                (SkipReason::Expired, _) => Whereabouts::Expired,
                (SkipReason::Dropped, _) => Whereabouts::Dropped,
                (SkipReason::None, Some(_)) => Whereabouts::SoughtOver,
                (SkipReason::None, None) => Whereabouts::Acked,
            },
        )
    }

    pub(super) fn id_at(&self, tx: &mut Transaction, place: OffsetRange) -> Result<u64, StoreError> {
        Ok(self.queues.chunk_for(tx, self.backlog.group(), place)?.origin(place.offset)?.id)
    }
}
