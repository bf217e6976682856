//! The leases that a group holds: its live checkpoints, and their rows.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    ops::Range,
};

use super::{
    checkpoint::{Checkpoint, Lease},
    outcome::Settlement,
};
use crate::{
    planted::Bug,
    receipt::LeaseId,
    rows::{
        CheckpointId, GroupId, OffsetRange, PartitionId, Rows,
        checkpoints::{self, AckRecord, OutcomeCode},
    },
    time::Tick,
    transaction::Transaction,
};

pub struct Leases {
    group: GroupId,
    checkpoints: BTreeMap<CheckpointId, Box<Checkpoint>>,
    /// The least offset that each checkpoint has leased in each partition.
    first_offsets: BTreeSet<(PartitionId, u64, CheckpointId)>,
    /// How many checkpoints have each [width](Checkpoint::width).
    widths: BTreeMap<u64, u32>,
    count: u64,
    /// How many of the leases are of messages that are dropped.
    dropped: u64,
    /// The checkpoints whose rows are out of date.
    unsaved: BTreeSet<CheckpointId>,
}

/// What a settlement did to its lease.
pub enum Settled {
    NotHeld,
    StillHeld,
    Ended(Lease),
    /// Its message had been dropped, so the lease has ended, and the settlement has no other effect.
    Dropped(Lease),
}

/// Reading.
impl Leases {
    pub fn new(group: GroupId) -> Self {
        let (checkpoints, first_offsets, widths, unsaved) = Default::default();
        Self { group, checkpoints, first_offsets, widths, count: 0, dropped: 0, unsaved }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    pub fn checkpoint(&self, id: CheckpointId) -> Option<&Checkpoint> {
        self.checkpoints.get(&id).map(Box::as_ref)
    }

    /// The checkpoints, oldest first.
    pub fn checkpoints(&self) -> impl Iterator<Item = &Checkpoint> {
        self.checkpoints.values().map(Box::as_ref)
    }

    pub fn all(&self) -> impl Iterator<Item = &Lease> {
        self.checkpoints().flat_map(Checkpoint::leases)
    }

    pub fn of_checkpoint(&self, id: CheckpointId) -> impl Iterator<Item = &Lease> {
        self.checkpoint(id).into_iter().flat_map(Checkpoint::leases)
    }

    /// The least offset that is leased in the partition.
    pub fn first_offset(&self, partition: PartitionId) -> Option<u64> {
        let &(found_in, offset, _) = self.first_offsets.range((partition, 0, CheckpointId(0))..).next()?;
        (found_in == partition).then_some(offset)
    }

    /// The checkpoints that may have some of the offsets, those that begin latest first.
    fn reaching(
        &self,
        partition: PartitionId,
        offsets: Range<u64>,
    ) -> impl Iterator<Item = (CheckpointId, &Checkpoint)> {
        let widest = self.widths.last_key_value().map_or(0, |(&width, _)| width);
        let [first, end] = [offsets.start.saturating_sub(widest), offsets.end]
            .map(|offset| (partition, offset, CheckpointId(0)));
        self.first_offsets
            .range(first.min(end)..end)
            .rev()
            .filter_map(|&(_, _, id)| Some((id, self.checkpoint(id)?)))
    }

    /// The entry that has the message at this place, and its checkpoint.
    pub fn at(&self, place: OffsetRange) -> Option<(&Checkpoint, &Lease)> {
        let partition = place.partition();
        let has =
            |range: OffsetRange| range.partition() == partition && range.offsets().contains(&place.offset);
        self.reaching(partition, place.offsets())
            .find_map(|(_, of)| Some((of, of.leases().find(|lease| has(lease.range))?)))
    }

    /// Gives the leased ones among the offsets, each stretch with its checkpoint.
    pub fn within(
        &self,
        partition: PartitionId,
        offsets: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, &Checkpoint)> {
        let leases = self
            .reaching(partition, offsets.clone())
            .flat_map(|(_, of)| of.leases().map(move |lease| (lease.range, of)));
        leases
            .filter(move |(range, _)| range.partition() == partition)
            .map(move |(range, of)| (range.offset.max(offsets.start)..range.end().min(offsets.end), of))
            .filter(|(leased, _)| !leased.is_empty())
    }

    /// Gives the lease of each of the offsets that has one, unless its message is dropped.
    pub fn ids_within(&self, partition: PartitionId, offsets: Range<u64>) -> BTreeMap<u64, LeaseId> {
        let mut found = BTreeMap::new();
        for (checkpoint, of) in self.reaching(partition, offsets.clone()) {
            for lease in of.leases().filter(|of| of.range.partition() == partition && !of.range.is_dropped) {
                let id = |offset| LeaseId {
                    checkpoint,
                    index: lease.index + (offset - lease.range.offset) as u16,
                };
                let within = lease.range.offset.max(offsets.start)..lease.range.end().min(offsets.end);
                found.extend(within.map(|offset| (offset, id(offset))));
            }
        }
        found
    }

    /// Gives those of the places that are not leased, in one pass over the leases.
    pub fn unleased(&self, places: impl Iterator<Item = OffsetRange>) -> BTreeSet<(PartitionId, u64)> {
        let mut places = BTreeSet::from_iter(places.map(|place| (place.partition(), place.offset)));
        for range in self.all().map(|lease| lease.range) {
            let leased = (range.partition(), range.offset)..(range.partition(), range.end());
            places.extract_if(leased, |_| true).for_each(drop);
        }
        places
    }
}

/// Changing.
impl Leases {
    /// Adds the checkpoint of a new pop, whose leases all have this deadline.
    pub fn open(&mut self, tx: &mut Transaction, checkpoint: Checkpoint, deadline: Tick) -> CheckpointId {
        let id = tx.checkpoints.open(self.group, deadline);
        self.restore(id, checkpoint);
        self.unsaved.insert(id);
        id
    }

    /// Adds a checkpoint whose row is stored.
    pub fn restore(&mut self, id: CheckpointId, checkpoint: Checkpoint) {
        self.first_offsets
            .extend(checkpoint.first_offsets().map(|(partition, offset)| (partition, offset, id)));
        *self.widths.entry(checkpoint.width()).or_default() += 1;
        self.count += u64::from(checkpoint.held());
        let dropped = checkpoint.leases().filter(|lease| lease.range.is_dropped);
        self.dropped += dropped.map(|lease| u64::from(lease.range.count)).sum::<u64>();
        self.checkpoints.insert(id, Box::new(checkpoint));
    }

    /// Sees that the lease uses no attempt if it runs out.
    pub fn waive(&mut self, id: CheckpointId, index: u16) {
        if self.checkpoints.get_mut(&id).is_some_and(|of| of.amend(index, |lease| lease.is_waived = true)) {
            self.unsaved.insert(id);
        }
    }

    /// Notes that the pop is repeated, so that its bodies will be read again.
    pub fn note_repeat(&mut self, id: CheckpointId) {
        if let Some(checkpoint) = self.checkpoints.get_mut(&id) {
            checkpoint.note_repeat();
        }
    }

    /// Notes that the message of a lease is dropped, which it was not before.
    pub fn mark_dropped(&mut self, LeaseId { checkpoint: id, index }: LeaseId) {
        if self
            .checkpoints
            .get_mut(&id)
            .is_some_and(|of| of.amend(index, |lease| lease.range.is_dropped = true))
        {
            self.dropped += 1;
            self.unsaved.insert(id);
        }
    }

    /// Applies settlements to leases of one checkpoint, in their order. If the request `is_repeat`, its extends
    /// change nothing. With the last of its leases, the checkpoint is closed.
    pub fn settle<'a>(
        &mut self,
        tx: &mut Transaction,
        id: CheckpointId,
        settlements: impl Iterator<Item = (u16, &'a Settlement)> + Clone,
        is_repeat: bool,
    ) -> Vec<Settled> {
        let Some(checkpoint) = self.checkpoints.get_mut(&id) else {
            return settlements.map(|_| Settled::NotHeld).collect();
        };
        let has_dropped = self.dropped > 0 && !Bug::AcksADroppedMessage.is_planted();
        let is_dropped =
            |of: &Checkpoint, index| has_dropped && of.place(index).is_some_and(|place| place.is_dropped);
        let ends_any = settlements.clone().any(|(index, how)| match how {
            Settlement::End(_) => checkpoint.holds(index),
            Settlement::Extend { will_release, .. } => !will_release && is_dropped(checkpoint, index),
        });
        let stored = || stored_acks(&tx.rows, self.group, id, checkpoint);
        let mut acks = ends_any.then(|| tx.checkpoints.edit_ack_record(id, stored));
        let (now, held_before, mut earliest_extend) = (tx.now.tick, checkpoint.held(), None);
        let if_held = |is_held| if is_held { Settled::StillHeld } else { Settled::NotHeld };
        let settle = |(index, settlement): (u16, &Settlement)| match *settlement {
            Settlement::End(_) | Settlement::Extend { will_release: false, .. }
                if is_dropped(checkpoint, index) =>
            {
                checkpoint.end(index).map_or(Settled::NotHeld, |lease| {
                    acks.iter_mut().for_each(|acks| acks.set(index, OutcomeCode::Unknown));
                    Settled::Dropped(lease)
                })
            }
            Settlement::End(ref outcome) => checkpoint.end(index).map_or(Settled::NotHeld, |lease| {
                acks.iter_mut().for_each(|acks| acks.set(index, outcome.code()));
                Settled::Ended(lease)
            }),
            Settlement::Extend { .. } if is_repeat => {
                if_held(checkpoint.holds(index) && !is_dropped(checkpoint, index))
            }
            Settlement::Extend { invisible, starts, .. } => {
                let is_held = checkpoint.amend(index, |lease| {
                    (lease.deadline, lease.is_waived) = (now + invisible, lease.is_waived && !starts);
                    earliest_extend = Some(lease.deadline.min(earliest_extend.unwrap_or(lease.deadline)));
                });
                if_held(is_held && !is_dropped(checkpoint, index))
            }
        };
        let settled = Vec::from_iter(settlements.map(settle));

        if let Some(deadline) = earliest_extend {
            tx.checkpoints.no_later_than(id, deadline);
            self.unsaved.insert(id);
        }
        for ended in &settled {
            let (Settled::Ended(Lease { range, .. }) | Settled::Dropped(Lease { range, .. })) = *ended else {
                continue;
            };
            self.dropped -= u64::from(range.is_dropped);
            if let Some(next) = checkpoint.pass_offset(range) {
                self.first_offsets.remove(&(range.partition(), range.offset, id));
                self.first_offsets.extend(next.map(|offset| (range.partition(), offset, id)));
            }
        }
        self.count -= u64::from(held_before - checkpoint.held());
        if checkpoint.held() == 0 {
            if let Entry::Occupied(mut count) = self.widths.entry(checkpoint.width()) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
            self.checkpoints.remove(&id);
            tx.close_checkpoint(id);
            if self.checkpoints.is_empty() {
                // A map that has been emptied keeps a node, and most of a broker's many groups are idle.
                *self = Self::new(self.group);
            }
        } else {
            checkpoint.shrink();
        }
        settled
    }

    /// Writes the checkpoints that are new or have other terms. Ending a lease changes only the ack record.
    pub fn save(&mut self, rows: &mut Rows) {
        for id in std::mem::take(&mut self.unsaved) {
            if let Some(checkpoint) = self.checkpoint(id).filter(|_| !Bug::WritesNoCheckpoint.is_planted()) {
                rows.put(checkpoints::checkpoint(id), &checkpoint.row(self.group));
            }
        }
    }
}

/// Gives the ack record of an earlier commit. If that cannot be read, all that is lost is how its
/// leases ended, so that a repeat of their settles is answered `lease_lost`.
fn stored_acks(rows: &Rows, group: GroupId, id: CheckpointId, checkpoint: &Checkpoint) -> AckRecord {
    let mut record = AckRecord::new(group);
    if checkpoint.held() == checkpoint.size() {
        return record;
    }
    match rows.get(&checkpoints::ack_record(id)) {
        Ok(Some(stored)) => return stored,
        Ok(None) => {}
        Err(error) => error.log("cannot read how the earlier leases of a pop ended"),
    }
    let ended = (0..checkpoint.size()).filter(|&index| !checkpoint.holds(index));
    ended.for_each(|index| record.set(index, OutcomeCode::Unknown));
    record
}
