//! The directory of live checkpoints, and the ack records that the open commit changes.
//!
//! A receipt names only its checkpoint, so the directory says which group holds the leases. If that group has
//! been deleted or has sought since, it no longer has them, and the checkpoint is void. It is deleted at its deadline.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use crate::{
    planted::Bug,
    rows::{
        CheckpointId, GroupId, Rows, StoreError,
        checkpoints::{self, AckRecord},
    },
    time::Tick,
};

pub struct Checkpoints {
    /// Each has its group, and the time at which the revive scanner looks at it.
    live: BTreeMap<CheckpointId, (GroupId, Tick)>,
    by_due: BTreeSet<(Tick, CheckpointId)>,
    unsaved_acks: BTreeMap<CheckpointId, AckRecord>,
    next: CheckpointId,
    /// What `next` was at the last commit that was sealed, and at the last that was confirmed.
    next_when_sealed: CheckpointId,
    next_when_confirmed: CheckpointId,
}

impl Checkpoints {
    pub(super) fn new(next: CheckpointId) -> Self {
        let (live, by_due, unsaved_acks) = Default::default();
        Self { live, by_due, unsaved_acks, next, next_when_sealed: next, next_when_confirmed: next }
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// The id that the next pop gets.
    pub fn next_id(&self) -> CheckpointId {
        self.next
    }

    pub fn open(&mut self, group: GroupId, due: Tick) -> CheckpointId {
        let id = self.next;
        self.next.0 += 1;
        self.insert(id, group, due);
        id
    }

    /// Adds a checkpoint, or sets anew when the revive scanner looks at it.
    pub fn insert(&mut self, id: CheckpointId, group: GroupId, due: Tick) {
        if let Some((_, old)) = self.live.insert(id, (group, due)) {
            self.by_due.remove(&(old, id));
        }
        self.by_due.insert((due, id));
    }

    /// One of the checkpoint's leases now ends at `deadline`.
    pub fn no_later_than(&mut self, id: CheckpointId, deadline: Tick) {
        if let Some(&(group, _)) = self.live.get(&id).filter(|(_, due)| deadline < *due) {
            self.insert(id, group, deadline);
        }
    }

    pub(super) fn close(&mut self, rows: &mut Rows, id: CheckpointId) {
        if let Some((_, due)) = self.live.remove(&id) {
            self.by_due.remove(&(due, id));
            rows.delete(checkpoints::checkpoint(id));
        }
    }

    pub fn group_of(&self, id: CheckpointId) -> Option<GroupId> {
        self.live.get(&id).map(|&(group, _)| group)
    }

    /// The checkpoint that the revive scanner looks at next, and when.
    pub fn next_due(&self) -> Option<(Tick, CheckpointId)> {
        self.by_due.first().copied()
    }

    /// Whether the checkpoint's pop is durable, and so may have reached its client.
    pub fn is_confirmed(&self, id: CheckpointId) -> bool {
        id < self.next_when_confirmed
    }

    /// Gives `None` if none of the checkpoint's leases has ended, or if that was long ago.
    pub fn ack_record(
        &self,
        rows: &Rows,
        id: CheckpointId,
    ) -> Result<Option<Cow<'_, AckRecord>>, StoreError> {
        match self.unsaved_acks.get(&id) {
            Some(record) => Ok(Some(Cow::Borrowed(record))),
            None => Ok(rows.get(&checkpoints::ack_record(id))?.map(Cow::Owned)),
        }
    }

    /// Gives the record to change. `stored` is asked for it the first time in each commit.
    pub fn edit_ack_record(
        &mut self,
        id: CheckpointId,
        stored: impl FnOnce() -> AckRecord,
    ) -> &mut AckRecord {
        self.unsaved_acks.entry(id).or_insert_with(stored)
    }

    pub(super) fn save(&mut self, rows: &mut Rows) {
        for (id, record) in std::mem::take(&mut self.unsaved_acks) {
            if !Bug::WritesNoAck.is_planted() {
                rows.put(checkpoints::ack_record(id), &record);
            }
        }
    }

    /// Gives the id of the next pop, for the commit to store.
    pub(super) fn seal(&mut self) -> CheckpointId {
        self.next_when_sealed = self.next;
        self.next
    }

    pub(super) fn confirm(&mut self) {
        self.next_when_confirmed = self.next_when_sealed;
    }
}
