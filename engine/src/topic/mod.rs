//! A topic. It owns its queues, deferred messages, groups, barriers and schedules.
//!
//! Its methods are here, and in `sending`, `dropping` and `outcomes`.

mod barriers;
mod batch;
mod deferred;
mod dropping;
mod groups;
mod key_indexer;
mod outcomes;
mod retention;
mod schedules;
pub mod sending;
mod thinning;

use std::{collections::BTreeMap, time::Duration};

pub use barriers::{Barrier, Barriers};
pub use batch::Batch;
use deferred::Deferred;
pub use deferred::{Decided, Decision, LEAST_DUE_BYTES, Overdue};
use groups::Groups;
pub use groups::NoSuchGroup;
use key_indexer::KeyIndexer;
pub use retention::CHUNK_ROWS;
pub use schedules::{Edit as ScheduleEdit, Schedules};
use thinning::{Slice, Sweep};

use crate::{
    filter::Filter,
    group::{Group, GroupConfig, LOOK_WITHIN, LookAhead, Scan},
    planted::Bug,
    queues::{Position, Queues, clock_steps},
    rows::{
        GroupId, PartitionId, Rows, StoreError, TopicId,
        catalog::{StoredGroup, StoredTopic},
        deletion,
        meta::{self, DeferredCounts},
        settings::TopicSettings,
    },
    time::Tick,
    transaction::{Task, Transaction},
};

pub struct Topic {
    queues: Queues,
    deferred: Deferred,
    groups: Groups,
    barriers: Barriers,
    schedules: Schedules,
    /// While the topic has no group, it counts its expired messages itself.
    look_aheads: BTreeMap<PartitionId, LookAhead>,
    key_indexer: KeyIndexer,
    sweep: Sweep,
    /// The room that a send has asked for, and that is still being made.
    wanted_bytes: u64,
}

/// Whether a topic can take a send within its `max_bytes`.
pub enum Room {
    Enough,
    /// Trimming has more to do than fits one slice.
    BeingMade,
    Lacking,
}

/// Making, loading, saving and deleting a topic.
impl Topic {
    pub fn create(tx: &mut Transaction, settings: TopicSettings) -> Self {
        let id = TopicId(tx.take_number());
        tx.rows.put(meta::topic(id), &settings);
        Self::with(tx, id, StoredTopic { settings, ..Default::default() })
    }

    pub fn restore(tx: &mut Transaction, id: TopicId, mut stored: StoredTopic) -> Result<Self, StoreError> {
        let groups = std::mem::take(&mut stored.groups);
        let mut topic = Self::with(tx, id, stored);
        for (id, group) in groups {
            let StoredGroup { settings, counts, cursors } = *group;
            let filter = Filter::of(&settings).map_err(|fault| meta::group(id).damaged(fault))?;
            let group =
                Group::restore(&topic.queues, tx, id, GroupConfig { settings, filter }, counts, cursors)?;
            topic.groups.insert(tx, group);
        }
        if topic.queues.messages() > 0 {
            tx.deadlines.no_later_than(Task::LookAhead, id, Tick::ZERO);
            tx.deadlines.no_later_than(Task::Trim, id, Tick::ZERO);
        }
        Ok(topic)
    }

    /// Gives the topic with no group.
    fn with(tx: &mut Transaction, id: TopicId, stored: StoredTopic) -> Self {
        let tallies = stored.partitions.iter().filter(|(_, of)| of.start.tally.is_some());
        let look_aheads =
            tallies.map(|(&partition, of)| (partition, LookAhead::restore(of.start.tally))).collect();
        let queues = Queues::new(id, stored.settings, stored.partitions);
        Self {
            deferred: Deferred::restore(tx, id, stored.deferred),
            groups: Groups::default(),
            barriers: Barriers::restore(tx, id, stored.barriers),
            schedules: Schedules::restore(tx, id, stored.schedule_count),
            look_aheads,
            key_indexer: KeyIndexer::restore(&queues, tx, stored.keys_indexed),
            queues,
            sweep: Sweep::default(),
            wanted_bytes: 0,
        }
    }

    pub fn configure(&mut self, tx: &mut Transaction, settings: TopicSettings) {
        if settings.line_delay_ms != self.settings().line_delay_ms {
            tx.deadlines.falls_due(self.id(), 0);
        }
        tx.deadlines.no_later_than(Task::Trim, self.id(), tx.now.tick);
        self.queues.configure(tx, settings);
    }

    /// Deletes the topic's rows. After that it must be [closed](Self::close).
    pub fn delete_rows(&self, tx: &mut Transaction) -> Result<(), StoreError> {
        // An open chunk would otherwise be written after the delete.
        tx.close_chunks();
        deletion::delete_topic(&mut tx.rows, self.id()).map(|()| tx.rows.note_freed(self.bytes()))
    }

    pub fn close(self, tx: &mut Transaction) {
        tx.forget(self.id().into());
        tx.set_holding(self.id(), false);
        tx.endings.set_counting(self.id(), false);
        tx.endings.wake_all(self.id());
        self.groups.into_all().for_each(|group| group.close(tx));
    }

    /// Follows up on what the round has changed: new messages wake waiters, and will need trimming and counting.
    pub fn end_round(&mut self, tx: &mut Transaction) {
        tx.set_holding(self.id(), self.deferred.counts().held > 0);
        if let messages @ 1.. = self.queues.take_news() {
            self.key_indexer.note(&self.queues, tx, messages);
            self.trim_later(tx);
            tx.deadlines.no_later_than(Task::LookAhead, self.id(), tx.now.tick + LOOK_WITHIN);
            if !Bug::WakesNobodyOnASend.is_planted() {
                self.groups.wake_awaited(&self.queues, tx);
            }
        }
    }

    /// Wakes the waiters of a group that the round has changed.
    pub fn end_round_of(&mut self, tx: &mut Transaction, group: GroupId) {
        self.groups.wake(&self.queues, tx, group);
    }

    pub fn save(&mut self, rows: &mut Rows) {
        self.deferred.save(rows);
    }

    pub fn save_group(&mut self, rows: &mut Rows, group: GroupId) {
        self.groups.save(rows, group);
    }
}

/// What it is.
impl Topic {
    pub fn id(&self) -> TopicId {
        self.queues.topic()
    }

    pub fn name(&self) -> &str {
        &self.settings().name
    }

    pub fn settings(&self) -> &TopicSettings {
        self.queues.settings()
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    pub fn deferred_counts(&self) -> DeferredCounts {
        self.deferred.counts()
    }

    /// The size of its messages, as `max_bytes` counts it.
    pub fn bytes(&self) -> u64 {
        self.queues.bytes() + self.deferred.counts().bytes
    }

    /// For a topic without groups: gives how many of its messages have expired, and when the oldest other became ready.
    pub fn without_groups(&self, tx: &mut Transaction) -> (u64, Option<u64>) {
        let oldest = self.queues.partitions(None).filter_map(|(partition, end)| {
            let from = self.look_aheads.get(&partition).map_or(0, LookAhead::deliverable_from);
            let from = self.queues.offsets(partition).start.max(from);
            let (first, chunk) = self.queues.first_readable(tx, partition, from..end).ok()??;
            Some(chunk.entry(first).ready_at_ms)
        });
        (self.look_aheads.values().map(LookAhead::expired).sum(), oldest.min())
    }

    pub fn barriers(&self) -> &Barriers {
        &self.barriers
    }

    pub fn barriers_mut(&mut self) -> &mut Barriers {
        &mut self.barriers
    }

    pub fn schedules(&self) -> &Schedules {
        &self.schedules
    }

    pub fn schedules_mut(&mut self) -> &mut Schedules {
        &mut self.schedules
    }
}

/// A topic's groups. One that is handed out for changing comes with the queues that it reads.
impl Topic {
    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    pub fn group(&self, name: &str) -> Result<&Group, NoSuchGroup> {
        self.groups.named(self.name(), name)
    }

    pub fn has_had_a_group(&self) -> bool {
        self.groups.count() > 0 || self.settings().has_lost_a_group
    }

    pub fn edit_group(&mut self, tx: &mut Transaction, id: GroupId) -> Option<(&mut Queues, &mut Group)> {
        self.groups.edit(tx, id).map(|group| (&mut self.queues, group))
    }

    pub fn edit_group_named(
        &mut self,
        tx: &mut Transaction,
        name: &str,
    ) -> Result<(&mut Queues, &mut Group), NoSuchGroup> {
        let group = self.groups.edit_named(tx, &self.queues.settings().name, name)?;
        Ok((&mut self.queues, group))
    }

    pub fn create_group(
        &mut self,
        tx: &mut Transaction,
        config: GroupConfig,
        from: Position,
    ) -> Result<(), StoreError> {
        let targets = self.queues.targets_at(tx, from)?;
        let id = GroupId { topic: self.id(), number: tx.take_number() };
        let group = Group::create(&self.queues, tx, id, config, targets);
        self.groups.insert(tx, group);
        // Some of the messages that are waited for may lie before its start.
        tx.endings.wake_all(id.topic);
        for partition in std::mem::take(&mut self.look_aheads).into_keys() {
            self.queues.set_tally(tx, partition, None);
        }
        Ok(())
    }

    pub fn delete_group(&mut self, tx: &mut Transaction, name: &str) -> Result<(), NoSuchGroup> {
        let id = self.group(name)?.id();
        self.groups.remove(id).into_iter().for_each(|group| group.delete(tx));
        self.sweep = Sweep::default();
        self.barriers.forget_group(tx, id.number);
        let settings = TopicSettings { has_lost_a_group: true, ..self.settings().clone() };
        self.queues.configure(tx, settings);
        tx.deadlines.no_later_than(Task::LookAhead, self.id(), tx.now.tick);
        Ok(())
    }
}

/// Making room.
impl Topic {
    /// Trims finished messages, if the topic needs that to take `bytes` more.
    pub fn make_room(&mut self, tx: &mut Transaction, bytes: u64) -> Result<Room, StoreError> {
        let (excess, max_bytes, mut effort) = (self.excess_bytes(bytes), self.settings().max_bytes, 0);
        let mut is_making_room = false;
        if excess > 0 && bytes <= max_bytes {
            // This frees more than is needed, so that the next sends find room at once.
            self.wanted_bytes = excess + max_bytes / 16;
            is_making_room = self.free(tx, self.wanted_bytes, &mut effort)?;
        }
        Ok(match self.excess_bytes(bytes) {
            0 => Room::Enough,
            _ if is_making_room => Room::BeingMade,
            _ => Room::Lacking,
        })
    }

    /// Does a slice of freeing finished messages: those past the retention, and others until it has the `wanted` bytes.
    /// Says whether it ran out of effort while it was gaining room.
    fn free(&mut self, tx: &mut Transaction, wanted: u64, effort: &mut usize) -> Result<bool, StoreError> {
        let (queues, most, effort_before) = (&mut self.queues, tx.bounds.trim_rows, *effort);
        let trimmed = retention::trim(queues, &mut self.groups, tx, wanted, effort)?;
        self.wanted_bytes = self.wanted_bytes.saturating_sub(trimmed);
        if *effort >= most && *effort > effort_before {
            return Ok(true);
        }
        let wanted = wanted.saturating_sub(trimmed);
        let thinned = self.sweep.run(Slice { queues, groups: &self.groups, tx, wanted, effort })?;
        // A sweep may pass many unfinished messages before it finds one to free, so no send waits for that.
        let goes_on = self.sweep.is_cut_short();
        self.wanted_bytes = if goes_on { self.wanted_bytes.saturating_sub(thinned) } else { 0 };
        if goes_on {
            tx.deadlines.no_later_than(Task::Trim, self.id(), tx.now.tick);
        }
        Ok(goes_on && thinned > 0)
    }

    /// How far the topic would be past `max_bytes` with `more`.
    fn excess_bytes(&self, more: u64) -> u64 {
        match self.settings().max_bytes {
            0 => 0,
            max_bytes => (self.bytes() + more).saturating_sub(max_bytes),
        }
    }
}

/// A topic's deferred messages.
impl Topic {
    pub fn decide(
        &mut self,
        tx: &mut Transaction,
        id: u64,
        decision: Decision,
    ) -> Result<Decided, StoreError> {
        self.deferred.decide(&self.queues, tx, id, decision)
    }

    /// Gives a page of the deferred messages with this key that `decision` applies to, and where the next starts.
    pub fn deferred_with_key(
        &self,
        rows: &Rows,
        key: &str,
        start: u64,
        decision: Decision,
    ) -> Result<(Vec<u64>, Option<u64>), StoreError> {
        self.deferred.ids_with_key(rows, key, start, decision)
    }

    pub fn take_overdue(
        &mut self,
        tx: &mut Transaction,
        after: Duration,
        max: usize,
    ) -> Result<Overdue, StoreError> {
        self.deferred.take_overdue(tx, after, max)
    }

    /// Makes the scheduled messages ready that are due, until `budget` is used up. Says how many bytes those were.
    pub fn enqueue_due(&mut self, tx: &mut Transaction, budget: usize) -> Result<usize, StoreError> {
        self.deferred.enqueue_due(&mut self.queues, &mut self.groups, tx, budget)
    }
}

/// Background work, a slice at a time.
impl Topic {
    /// Trims what is past the retention, and what `max_bytes` or the disk has no room for.
    pub fn trim(&mut self, tx: &mut Transaction, effort: &mut usize) -> Result<(), StoreError> {
        let wanted = self.excess_bytes(0).max(tx.space.shed_bytes).max(self.wanted_bytes);
        let has_more = self.free(tx, wanted, effort);
        if self.queues.messages() > 0 {
            self.trim_later(tx);
        }
        if has_more? {
            tx.deadlines.no_later_than(Task::Trim, self.id(), tx.now.tick);
        }
        clock_steps::remove_trimmed(&mut tx.rows, self.id())
    }

    /// See [`Barriers::next_to_fire`].
    pub fn next_barrier_to_fire(
        &mut self,
        tx: &mut Transaction,
        budget: &mut usize,
    ) -> Result<Option<Barrier>, StoreError> {
        let (topic, DeferredCounts { scheduled, held, .. }) = (self.id(), self.deferred.counts());
        self.barriers.next_to_fire(tx, budget, |number| {
            scheduled + held > 0
                || self
                    .groups
                    .get(GroupId { topic, number })
                    .is_some_and(|group| group.has_unfinished(&self.queues))
        })
    }

    pub fn index_keys(&mut self, tx: &mut Transaction) -> Result<(), StoreError> {
        self.key_indexer.index(&self.queues, tx)
    }

    fn trim_later(&self, tx: &mut Transaction) {
        let pause = Duration::from_millis((self.settings().retention_ms / 8).clamp(1000, 60_000));
        tx.deadlines.no_later_than(Task::Trim, self.id(), tx.now.tick + pause);
    }

    /// Has the groups look ahead that sort new messages, or may pass over some. A topic without groups looks ahead itself,
    /// while `budget` lasts, and says when on the wall clock to look again.
    pub fn look_ahead(
        &mut self,
        tx: &mut Transaction,
        budget: &mut usize,
    ) -> Result<Option<u64>, StoreError> {
        let (has_ttls, mut next_ms) = (self.queues.has_ttls(), None);
        for group in self.groups.iter().filter(|group| group.looks_ahead(has_ttls)) {
            tx.deadlines.no_later_than(Task::LookAhead, group.id(), tx.now.tick);
        }
        if self.groups.count() == 0 && has_ttls {
            for (partition, _) in Vec::from_iter(self.queues.partitions(None)) {
                let look_ahead = self.look_aheads.entry(partition).or_default();
                let mut scan = Scan { queues: &self.queues, drops_of: None, filter: None, budget };
                let outcome =
                    look_ahead.update(tx, &mut scan, partition, self.queues.offsets(partition).start);
                self.queues.set_tally(tx, partition, look_ahead.tally());
                next_ms = next_ms.into_iter().chain(outcome?).min();
            }
        }
        Ok(next_ms)
    }
}
