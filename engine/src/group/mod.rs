//! A consumer group. Each of its unfinished messages is either in its backlog or among its leases.
//!
//! The group's methods move messages between its parts. No part knows the group. Those methods are here, and in
//! `popping`, `settling`, `operating`, `dropping`, `slices` and `needs`. Those of the selector are also in `expiry` and `damage`.

mod activity;
mod backlog;
mod checkpoint;
mod choice;
mod config;
mod cursors;
mod damage;
mod dead_letters;
mod dropping;
mod expiry;
mod history;
mod holders;
mod inspection;
mod keys;
mod leases;
mod look_ahead;
mod needs;
mod operating;
mod outcome;
mod popping;
mod rate;
mod results;
mod retries;
mod selection;
mod selector;
mod settling;
mod slices;
mod waiters;

use std::collections::{BTreeMap, BTreeSet};

use activity::{Activity, Totals};
use backlog::Backlog;
use checkpoint::{Checkpoint, Lease, Origin};
pub use choice::Choice;
pub use config::GroupConfig;
pub use dead_letters::{DeadLetters, LetterPage, LetterQuery};
use history::History;
pub use inspection::{Inspection, Obstacle, Untouched, Whereabouts};
use leases::Leases;
pub use look_ahead::{LOOK_WITHIN, LookAhead, Scan};
pub use outcome::{LeaseOutcome, Settlement};
pub use rate::RateLimit;
use results::Results;
pub use selection::Selection;
pub use selector::PopTerms;
use selector::Selector;
use waiters::Waiters;

use crate::{
    filter::Filter,
    planted::Bug,
    queues::{CursorTarget, Queues},
    receipt::LeaseId,
    rows::{
        CheckpointId, GroupId, OffsetRange, PartitionId, Rows, StoreError,
        checkpoints::{CheckpointRow, HeldLeases},
        deletion,
        key_lines::Bucket,
        meta::{self, CursorRow, GroupCounts},
        settings::GroupSettings,
    },
    time::Tick,
    transaction::{Task, Transaction},
};

pub struct Group {
    id: GroupId,
    config: GroupConfig,
    backlog: Backlog,
    leases: Leases,
    dead: DeadLetters,
    history: History,
    results: Results,
    waiters: Waiters,
    activity: Activity,
    /// What the group has used of its rate.
    bucket: Bucket,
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

/// Messages that have expired ahead of a cursor count as `stats` counts them, before a pop passes over them.
fn totals(history: &History, Backlog { cursors, .. }: &Backlog) -> Totals {
    let tallies = cursors.tallied().iter().filter_map(|&partition| cursors.look_ahead(partition));
    let totals = history.totals();
    Totals { expired: totals.expired + tallies.map(LookAhead::expired).sum::<u64>(), ..totals }
}

/// Making, loading, saving and deleting a group.
impl Group {
    /// Makes a new group, which starts at these targets.
    pub fn create(
        queues: &Queues,
        tx: &mut Transaction,
        id: GroupId,
        config: GroupConfig,
        targets: BTreeMap<PartitionId, CursorTarget>,
    ) -> Self {
        tx.rows.put(meta::group(id), &config.settings);
        let mut group = Self::with(queues, tx, id, config, GroupCounts::default(), Vec::new());
        for (partition, target) in targets.into_iter().filter(|(_, to)| to.offset > 0 || to.in_gaps > 0) {
            group.backlog.cursors.move_to(partition, 0, target);
        }
        group
    }

    pub fn restore(
        queues: &Queues,
        tx: &mut Transaction,
        id: GroupId,
        config: GroupConfig,
        counts: GroupCounts,
        cursors: Vec<(PartitionId, CursorRow)>,
    ) -> Result<Self, StoreError> {
        let mut group = Self::with(queues, tx, id, config, counts, cursors);
        if let damaged @ 1.. = group.backlog.keys.restore_windows(queues, tx, &group.saved_counts)? {
            let (name, topic) = (&group.config.settings.name, &queues.settings().name);
            tracing::error!(target: crate::log::TARGET, "group {name:?} of topic {topic:?} passes over {damaged} parked messages whose headers are damaged; `popq verify` says what else is");
            group.history.count_damaged(damaged);
        }
        Ok(group)
    }

    fn with(
        queues: &Queues,
        tx: &mut Transaction,
        id: GroupId,
        config: GroupConfig,
        counts: GroupCounts,
        cursors: Vec<(PartitionId, CursorRow)>,
    ) -> Self {
        let mut dead = DeadLetters::restore(id, &counts);
        dead.set_forwarded(tx, config.settings.forwards_dead_letters());
        tx.deadlines.no_later_than(Task::LookAhead, id, tx.now.tick);
        let backlog = Backlog::restore(queues, tx, id, &config.settings, &counts, cursors);
        let history = History::restore(id, &counts);
        Self {
            id,
            activity: Activity::new(tx.now.tick, totals(&history, &backlog)),
            backlog,
            leases: Leases::new(id),
            dead,
            history,
            results: Results::restore(id, &counts),
            waiters: Waiters::new(id),
            bucket: counts.bucket.filter(|_| !Bug::ForgetsTheRate.is_planted()).unwrap_or_default(),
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
                    Ok(labels) => {
                        labels.key.map(|key| self.backlog.keys.restore_lease(tx, &key)).transpose()?
                    }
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
        self.backlog.keys.tidy(tx);
        let popped_at_ms = if row.popped_at_ms > 0 { row.popped_at_ms } else { tx.now.wall_ms };
        let origin =
            Origin { client: row.client.as_str().into(), popped_at_ms, defers_death: row.defers_death };
        self.leases.restore(id, Checkpoint::new(origin, size, leases));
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
            self.backlog.popped_to = 0;
        }
        tx.deadlines.no_later_than(Task::LookAhead, self.id, tx.now.tick);
        self.backlog.keys.configure(tx, new);
        self.bucket = config.rate().adopt(self.bucket, tx.now.tick);
        self.dead.set_forwarded(tx, new.forwards_dead_letters());
        self.config = config;
    }

    /// The end of every round that has changed the group calls this.
    pub fn note_activity(&mut self, queues: &Queues, tx: &Transaction) {
        self.activity.note(tx.now.tick, totals(&self.history, &self.backlog), queues.sent());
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
        tx.endings.wake_all(self.id.topic);
        self.backlog.keys.close(tx);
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

    pub fn filter(&self) -> Option<&Filter> {
        self.config.filter.as_deref()
    }

    pub fn counts(&self) -> GroupCounts {
        let bucket = Some(self.bucket).filter(|bucket| bucket.full_at_ns > 0);
        let mut counts = GroupCounts { bucket, ..Default::default() };
        self.history.fill(&mut counts);
        self.backlog.retries.fill(&mut counts);
        self.backlog.keys.fill(&mut counts);
        self.dead.fill(&mut counts);
        self.results.fill(&mut counts);
        counts
    }

    /// How many leases it holds of messages that are not dropped.
    pub fn in_flight(&self) -> u64 {
        self.leases.count() - self.leases.dropped()
    }

    pub fn has_unfinished(&self, queues: &Queues) -> bool {
        let Backlog { retries, keys, .. } = &self.backlog;
        self.in_flight() + retries.count() + keys.parked() + self.backlog.ready(queues, None) > 0
    }

    pub fn waiting(&self) -> u64 {
        self.waiters.count()
    }

    /// Gives the place of the lease's message, if the lease is held and the message is not dropped.
    pub fn leased(&self, lease: LeaseId) -> Option<OffsetRange> {
        self.leases.checkpoint(lease.checkpoint)?.place(lease.index).filter(|place| !place.is_dropped)
    }

    pub fn inspect<'a>(&'a self, queues: &'a Queues) -> Inspection<'a> {
        let Self { config, backlog, leases, history, results, waiters, activity, bucket, .. } = self;
        Inspection { queues, config, backlog, leases, history, results, waiters, activity, bucket: *bucket }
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
        let unleased = self.backlog.first_unfinished(rows, partition)?;
        Ok(self.leases.first_offset(partition).map_or(unleased, |leased| leased.min(unleased)))
    }

    /// Lends the group's parts to `work`, and tidies its keys after that.
    fn select<T>(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        work: impl FnOnce(&mut Selector) -> T,
    ) -> T {
        let Self { config, backlog, history, dead, leases, .. } = self;
        let outcome =
            work(&mut Selector { queues, tx, config, backlog, history, dead, held: leases.count() });
        backlog.keys.tidy(tx);
        outcome
    }
}
