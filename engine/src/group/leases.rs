//! The leases that a group holds.
//!
//! Memory has only the leases that are still held, and neighbours on the same terms share an entry. So a pop
//! of thousands takes one entry, and so does its last straggler. How the others ended is in the ack record.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::keys::MessageKey;
use crate::{
    planted::Bug,
    receipt::LeaseId,
    rows::{
        CheckpointId, GroupId, OffsetRange, PartitionId, Rows,
        checkpoints::{self, AckRecord, CheckpointRow, HeldLeases, OutcomeCode},
    },
    time::Tick,
    transaction::Transaction,
};

pub struct Leases {
    group: GroupId,
    checkpoints: BTreeMap<CheckpointId, Checkpoint>,
    /// An entry is filed under its last lease, which stays the same while it is settled from the front.
    held: BTreeMap<LeaseId, Lease>,
    /// The same entries, by the offset after their last message.
    by_offset: BTreeSet<(PartitionId, u64, LeaseId)>,
    count: u64,
    /// The checkpoints whose rows are out of date.
    unsaved: BTreeSet<CheckpointId>,
}

/// One pop, while any of its leases is held.
pub struct Checkpoint {
    pub client: Arc<str>,
    /// Whether a message that is out of attempts becomes a dead letter only when a later pop reaches it.
    pub defers_death: bool,
    /// How many leases the pop gave.
    size: u16,
    /// How many of those are held.
    held: u16,
}

/// One lease, or several neighbours that have no key.
#[derive(Clone)]
pub struct Lease {
    pub range: OffsetRange,
    pub key: Option<MessageKey>,
    pub deadline: Tick,
    /// If the lease runs out, it uses no attempt: its message is a suspect that its worker has yet to start,
    /// or there was no room for the sends of its ack.
    pub is_waived: bool,
}

impl Checkpoint {
    pub fn new(client: Arc<str>, defers_death: bool, size: u16) -> Self {
        Self { client, defers_death, size, held: 0 }
    }

    pub fn held(&self) -> u16 {
        self.held
    }
}

/// Reading.
impl Leases {
    pub fn new(group: GroupId) -> Self {
        let (checkpoints, held, by_offset, unsaved) = Default::default();
        Self { group, checkpoints, held, by_offset, count: 0, unsaved }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn checkpoint(&self, id: CheckpointId) -> Option<&Checkpoint> {
        self.checkpoints.get(&id)
    }

    /// The checkpoints, oldest first.
    pub fn checkpoints(&self) -> impl Iterator<Item = (CheckpointId, &Checkpoint)> {
        self.checkpoints.iter().map(|(&id, checkpoint)| (id, checkpoint))
    }

    pub fn all(&self) -> impl Iterator<Item = &Lease> {
        self.held.values()
    }

    /// The entries of a checkpoint, each with the index of its first lease.
    pub fn of_checkpoint(&self, checkpoint: CheckpointId) -> impl Iterator<Item = (u16, &Lease)> {
        let entries =
            self.held.range(LeaseId { checkpoint, index: 0 }..=LeaseId { checkpoint, index: u16::MAX });
        entries.map(|(last, lease)| (last.index + 1 - lease.range.count as u16, lease))
    }

    pub fn holds(&self, id: LeaseId) -> bool {
        self.held.range(id..).next().is_some_and(|(&last, lease)| leases_before(id, last, lease).is_some())
    }

    /// The least offset that is leased in the partition.
    pub fn first_offset(&self, partition: PartitionId) -> Option<u64> {
        self.first_from(partition, 0).map(|(_, lease)| lease.range.offset)
    }

    /// The entry that has the message at this place, and its checkpoint.
    pub fn at(&self, place: OffsetRange) -> Option<(&Checkpoint, &Lease)> {
        let (id, lease) = self.first_from(place.partition(), place.offset)?;
        self.checkpoints.get(&id).zip((lease.range.offset <= place.offset).then_some(lease))
    }

    fn first_from(&self, partition: PartitionId, offset: u64) -> Option<(CheckpointId, &Lease)> {
        let (found_in, _, last) =
            self.by_offset.range((partition, offset + 1, LeaseId::default())..).next()?;
        self.held.get(last).filter(|_| *found_in == partition).map(|lease| (last.checkpoint, lease))
    }
}

/// Changing.
impl Leases {
    /// Adds the leases of a new pop, which all have the same deadline. Each comes with its first index.
    pub fn open(
        &mut self,
        tx: &mut Transaction,
        checkpoint: Checkpoint,
        deadline: Tick,
        leases: impl Iterator<Item = (u16, Lease)>,
    ) -> CheckpointId {
        let id = tx.checkpoints.open(self.group, deadline);
        self.restore(id, checkpoint, leases);
        self.unsaved.insert(id);
        id
    }

    /// Adds the leases of a checkpoint whose row is stored.
    pub fn restore(
        &mut self,
        id: CheckpointId,
        mut checkpoint: Checkpoint,
        leases: impl Iterator<Item = (u16, Lease)>,
    ) {
        for (first, lease) in leases {
            let count = lease.range.count as u16;
            checkpoint.held += count;
            self.insert(LeaseId { checkpoint: id, index: first + count - 1 }, lease);
        }
        self.count += u64::from(checkpoint.held);
        self.checkpoints.insert(id, checkpoint);
    }

    /// Changes the terms of one lease, and says whether it is held.
    pub fn amend(&mut self, tx: &mut Transaction, id: LeaseId, change: impl FnOnce(&mut Lease)) -> bool {
        let Some(mut lease) = self.take(id) else { return false };
        change(&mut lease);
        tx.checkpoints.no_later_than(id.checkpoint, lease.deadline);
        self.insert(id, lease);
        self.unsaved.insert(id.checkpoint);
        true
    }

    /// Ends a lease, if it is held, and gives it with its checkpoint's `defers_death`.
    /// With the last of its leases, the checkpoint is closed.
    pub fn end(&mut self, tx: &mut Transaction, id: LeaseId, code: OutcomeCode) -> Option<(Lease, bool)> {
        let lease = self.take(id)?;
        tx.checkpoints
            .edit_ack_record(id.checkpoint, || self.stored_acks(&tx.rows, id.checkpoint))
            .set(id.index, code);
        self.count -= 1;
        let checkpoint = self.checkpoints.get_mut(&id.checkpoint)?;
        checkpoint.held -= 1;
        let defers_death = checkpoint.defers_death;
        if checkpoint.held == 0 {
            self.checkpoints.remove(&id.checkpoint);
            tx.close_checkpoint(id.checkpoint);
        }
        Some((lease, defers_death))
    }

    /// Writes the checkpoints that are new or have other terms. Ending a lease changes only the ack record.
    pub fn save(&mut self, rows: &mut Rows) {
        for id in std::mem::take(&mut self.unsaved) {
            let Some(checkpoint) =
                self.checkpoints.get(&id).filter(|_| !Bug::WritesNoCheckpoint.is_planted())
            else {
                continue;
            };
            let held = self.of_checkpoint(id).map(|(first_index, lease)| HeldLeases {
                first_index,
                range: lease.range,
                deadline_us: lease.deadline.as_micros(),
                is_waived: lease.is_waived,
            });
            let mut row = CheckpointRow::new(self.group, checkpoint.size, &Vec::from_iter(held));
            row.has_keys = self.of_checkpoint(id).any(|(_, lease)| lease.key.is_some());
            (row.client, row.defers_death) = (checkpoint.client.to_string(), checkpoint.defers_death);
            rows.put(checkpoints::checkpoint(id), &row);
        }
    }

    /// Gives the ack record of an earlier commit. If that cannot be read, all that is lost is how its
    /// leases ended, so that a repeat of their settles is answered `lease_lost`.
    fn stored_acks(&self, rows: &Rows, id: CheckpointId) -> AckRecord {
        let mut record = AckRecord::new(self.group);
        let Some(checkpoint) = self.checkpoints.get(&id).filter(|of| of.held < of.size) else {
            return record;
        };
        match rows.get(&checkpoints::ack_record(id)) {
            Ok(Some(stored)) => return stored,
            Ok(None) => {}
            Err(error) => {
                tracing::error!(target: crate::log::TARGET, %error, "cannot read how the earlier leases of a pop ended")
            }
        }
        let ended = (0..checkpoint.size).filter(|&index| !self.holds(LeaseId { checkpoint: id, index }));
        ended.for_each(|index| record.set(index, OutcomeCode::Unknown));
        record
    }

    fn insert(&mut self, last: LeaseId, lease: Lease) {
        self.by_offset.insert((lease.range.partition(), lease.range.end(), last));
        self.held.insert(last, lease);
    }

    /// Cuts one lease out of its entry.
    fn take(&mut self, id: LeaseId) -> Option<Lease> {
        let (&last, entry) = self.held.range_mut(id..).next()?;
        let (before, whole) = (leases_before(id, last, entry)?, entry.range);
        let mut taken = if id == last {
            self.by_offset.remove(&(whole.partition(), whole.end(), last));
            self.held.remove(&last)?
        } else {
            entry.range = whole.after(before + 1);
            entry.clone()
        };
        if before > 0 {
            self.insert(
                LeaseId { index: id.index - 1, ..id },
                Lease { range: whole.first(before), ..taken.clone() },
            );
        }
        taken.range = whole.after(before).first(1);
        Some(taken)
    }
}

/// If the entry that is filed under `last` has the lease `id`, gives how many of its leases come before that.
fn leases_before(id: LeaseId, last: LeaseId, entry: &Lease) -> Option<u32> {
    let after = (last.checkpoint == id.checkpoint).then(|| u32::from(last.index - id.index))?;
    entry.range.count.checked_sub(after + 1)
}
