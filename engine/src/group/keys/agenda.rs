//! Which keys are ready, in their order, and which wait for a time.
//!
//! Keys that are in memory are listed exactly. Every other has a reminder on disk, which has it read into memory no
//! later than it is needed. A reminder stays stored while its key is in memory, so that it still holds after a crash.

use std::collections::{BTreeMap, BTreeSet};

use super::state::{KeyState, Rank, Standing, is_keyless};
use crate::{
    rows::{
        GroupId, PartitionId, RowQueue, Rows, StoreError,
        key_lines::{self, KeyTimer, ReadyKey, Reminder},
    },
    time::Tick,
    transaction::{Task, Transaction},
};

/// The number of a key that is in memory.
pub type Slot = usize;

pub struct Agenda {
    group: GroupId,
    /// The flag is false for the messages without a key, which in a fair group rank another way.
    ready: BTreeSet<(PartitionId, bool, Rank, Slot)>,
    timers: BTreeSet<(Tick, Slot)>,
    /// The reminders of a partition that is missing here have yet to be read.
    stored_ready: BTreeMap<PartitionId, RowQueue<ReadyKey>>,
    stored_timers: RowQueue<KeyTimer>,
    /// The partitions in which a key has become ready, or has moved forward.
    pub news: BTreeSet<PartitionId>,
}

/// Keys in memory.
impl Agenda {
    pub fn stored(group: GroupId) -> Self {
        let (ready, timers, stored_ready, news) = Default::default();
        Self {
            group,
            ready,
            timers,
            stored_ready,
            stored_timers: RowQueue::stored(key_lines::timers(group)),
            news,
        }
    }

    /// Lists the key where it stands now.
    pub fn update(&mut self, tx: &mut Transaction, slot: Slot, state: &KeyState, new: Standing) {
        let (old, has_key) = (state.assessed.standing, !is_keyless(&state.name));
        match old {
            _ if old == new => return,
            Standing::Idle => {}
            Standing::Ready(partition, rank) => _ = self.ready.remove(&(partition, has_key, rank, slot)),
            Standing::Until(time) => _ = self.timers.remove(&(time, slot)),
        }
        match new {
            Standing::Idle => {}
            Standing::Ready(partition, rank) => {
                self.ready.insert((partition, has_key, rank, slot));
                if !matches!(old, Standing::Ready(was_in, was) if was_in == partition && was < rank) {
                    self.news.insert(partition);
                }
            }
            Standing::Until(time) => {
                self.timers.insert((time, slot));
                tx.deadlines.no_later_than(Task::OpenKeys, self.group, time);
            }
        }
    }

    /// The partition's first ready key, or without `has_key` the line of its messages that have none.
    pub fn first_ready(&self, partition: PartitionId, has_key: bool) -> Option<(Rank, Slot)> {
        let &(found_in, is_keyed, rank, slot) =
            self.ready.range((partition, has_key, Rank::default(), 0)..).next()?;
        ((found_in, is_keyed) == (partition, has_key)).then_some((rank, slot))
    }

    pub fn has_ready(&self, partition: PartitionId) -> bool {
        self.first_ready(partition, true).or_else(|| self.first_ready(partition, false)).is_some()
    }

    pub fn all_ready(&self) -> impl Iterator<Item = Slot> {
        self.ready.iter().map(|&(.., slot)| slot)
    }

    pub fn first_timer(&self) -> Option<(Tick, Slot)> {
        self.timers.first().copied()
    }
}

/// Reminders.
impl Agenda {
    /// Replaces the reminder that the key's row has named so far.
    pub fn set_reminder(&mut self, tx: &mut Transaction, state: &KeyState, new: Option<Reminder>) {
        let (group, name, rows) = (self.group, &*state.name, &mut tx.rows);
        match state.stored.and_then(|stored| stored.reminder) {
            Some(Reminder { number, priority: Some(priority) }) => {
                let partition = state.partition(priority);
                self.reminders(partition).remove(rows, key_lines::ready_key(group, partition, number, name));
            }
            Some(Reminder { number, priority: None }) => {
                self.stored_timers.remove(rows, key_lines::timer(group, number, name));
            }
            None => {}
        }
        match new {
            Some(Reminder { number: order, priority: Some(priority) }) => {
                let (partition, row) = (state.partition(priority), ReadyKey { key: name.into(), order });
                self.reminders(partition).push(
                    rows,
                    key_lines::ready_key(group, partition, order, name),
                    row,
                );
            }
            Some(Reminder { number: due_us, priority: None }) => {
                let row = KeyTimer { key: name.into(), due_us };
                self.stored_timers.push(rows, key_lines::timer(group, due_us, name), row);
                tx.deadlines.no_later_than(Task::OpenKeys, group, Tick::from_micros(due_us));
            }
            None => {}
        }
    }

    /// The reminders of the keys that may be ready in the partition.
    pub fn reminders(&mut self, partition: PartitionId) -> &mut RowQueue<ReadyKey> {
        let stored = || RowQueue::stored(key_lines::ready_keys(self.group, partition));
        self.stored_ready.entry(partition).or_insert_with(stored)
    }

    pub fn may_have_reminders(&self, partition: PartitionId) -> bool {
        self.stored_ready.get(&partition).is_none_or(RowQueue::may_have_rows)
    }

    /// Gives the partition's first reminder, and keeps nothing that it reads.
    pub fn peek_reminder(&self, rows: &Rows, partition: PartitionId) -> Result<Option<ReadyKey>, StoreError> {
        match self.stored_ready.get(&partition) {
            Some(reminders) => reminders.peek(rows),
            None => rows.first(key_lines::ready_keys(self.group, partition)),
        }
    }

    pub fn stored_timers(&mut self) -> &mut RowQueue<KeyTimer> {
        &mut self.stored_timers
    }
}
