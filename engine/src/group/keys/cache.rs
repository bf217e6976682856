//! The keys that are in memory, and how they move between there and their rows.
//!
//! Every change of a key ends with [`Cache::refresh`], which is the one place that keeps the agenda, the counts and
//! the key's row in step with it. A key that has a lease stays in memory. Any other leaves when it is idle, or when
//! memory is short.

use std::collections::{BTreeSet, HashMap};

use slab::Slab;

use super::{
    agenda::{Agenda, Slot},
    line::LineId,
    offsets::ParkedOffsets,
    state::{KeyState, MessageKey, Policy, Standing, Stored},
};
use crate::{
    group::rate::{self, SHORT_RECOVERY},
    planted::Bug,
    rows::{
        PartitionId, Rows, StoreError,
        key_lines::{self, KeyCounts, KeyRow},
        meta::GroupCounts,
        parked::ParkedCount,
    },
    time::Tick,
    transaction::Transaction,
};

/// What is known of a key without a read.
#[derive(Clone, Copy)]
pub enum Known {
    /// The key has this many leases, and nothing else. So one that never has to wait costs neither a state nor a row.
    Leased(u64),
    Cached(Slot),
}

pub struct Cache {
    pub policy: Policy,
    pub agenda: Agenda,
    pub offsets: ParkedOffsets,
    known: HashMap<MessageKey, Known>,
    /// They are boxed, so that the slots which a crowd of keys leaves behind are small.
    states: Slab<Box<KeyState>>,
    /// The lines that have a window, each under its [`listed_at`](super::line::Line::listed_at).
    windows: BTreeSet<(PartitionId, u64, Slot)>,
    /// The sum of all keys' counts: as assessed for those in memory, and as stored for the others.
    counts: KeyCounts,
    /// The sum of the counts in all rows.
    stored_counts: KeyCounts,
    /// How many leases the keys in memory could have now.
    leasable: u64,
    /// How many keys have a row.
    rows: u64,
    generation: u64,
    /// By this time every bucket is full that its key's row does not have.
    buckets_full_at_ns: u64,
    /// That time as it was at the start. Which keys had used their rates is not known, so all count as having done so.
    floor_ns: u64,
    started: Tick,
    bytes: usize,
    /// How many times a key has been refreshed, since this was last taken.
    refreshes: usize,
}

/// Loading, saving and reading.
impl Cache {
    pub fn restore(policy: Policy, counts: &GroupCounts, now: Tick) -> Self {
        let stored_counts = counts.in_key_rows.unwrap_or_default();
        Self {
            policy,
            agenda: Agenda::stored(policy.group),
            offsets: ParkedOffsets::restore(policy.group, &counts.parked_in),
            known: HashMap::new(),
            states: Slab::new(),
            windows: BTreeSet::new(),
            counts: stored_counts,
            stored_counts,
            leasable: 0,
            rows: counts.key_rows,
            generation: counts.key_generation,
            buckets_full_at_ns: counts.buckets_full_at_ns,
            floor_ns: if Bug::ForgetsKeyRates.is_planted() { 0 } else { counts.buckets_full_at_ns },
            started: now,
            bytes: 0,
            refreshes: 0,
        }
    }

    pub fn fill(&self, counts: &mut GroupCounts) {
        (counts.key_rows, counts.key_generation) = (self.rows, self.generation);
        counts.in_key_rows = Some(self.stored_counts).filter(|_| self.rows > 0);
        counts.buckets_full_at_ns = self.buckets_full_at_ns;
        for (partition, count) in self.offsets.counts() {
            let (queue, priority) = (partition.queue.0.into(), partition.priority.into());
            let window_from = self.first_window(partition).map(|(offset, _)| offset);
            counts.parked_in.push(ParkedCount { queue, priority, count, window_from });
        }
    }

    pub fn counts(&self) -> KeyCounts {
        self.counts
    }

    pub fn leasable(&self) -> u64 {
        self.leasable
    }

    pub fn has_rows(&self) -> bool {
        self.rows > 0
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn take_refreshes(&mut self) -> usize {
        std::mem::take(&mut self.refreshes)
    }

    pub fn known(&self, name: &[u8]) -> Option<Known> {
        self.known.get(name).copied()
    }

    /// The keys that have leases or are in memory, in no order.
    pub fn all_known(&self) -> impl Iterator<Item = (&MessageKey, Known)> {
        self.known.iter().map(|(name, &known)| (name, known))
    }

    pub fn get(&self, slot: Slot) -> Option<&KeyState> {
        self.states.get(slot).map(|state| &**state)
    }

    pub fn len(&self) -> usize {
        self.states.len()
    }

    /// The first slot from this one on that has a key.
    pub fn slot_from(&self, slot: Slot) -> Option<Slot> {
        (slot..self.states.capacity()).find(|&slot| self.states.contains(slot))
    }

    /// The offset under which the partition's oldest window is listed, and its key.
    pub fn first_window(&self, partition: PartitionId) -> Option<(u64, Slot)> {
        let &(found_in, offset, slot) = self.windows.range((partition, 0, 0)..).next()?;
        (found_in == partition).then_some((offset, slot))
    }

    /// Gives the state of a key that is not in memory as its row has it, which may lag.
    pub fn state_of(&self, name: MessageKey, row: Option<KeyRow>, now: Tick) -> KeyState {
        let mut state = KeyState::new(name, &self.policy, self.floor_ns);
        state.bucket = self.policy.rate.adopt(state.bucket, now);
        if let Some(row) = row {
            state.may_lag = row.written_at_us <= self.started.as_micros();
            state.restore(row, self.generation, &self.policy, now);
        }
        state
    }

    /// Gives the exact state of a key that is not in memory, if it has a row, and keeps nothing.
    pub fn read(&self, rows: &Rows, name: &[u8], now: Tick) -> Result<Option<KeyState>, StoreError> {
        let group = self.policy.group;
        let row = if self.rows == 0 { None } else { rows.get(&key_lines::of_key(group, name))? };
        let Some(mut state) = row.map(|row| self.state_of(name.into(), Some(row), now)) else {
            return Ok(None);
        };
        for line in state.lines.iter_mut().filter(|line| state.may_lag && line.row.in_runs > 0) {
            let id = LineId {
                group,
                key: name,
                partition: PartitionId { queue: state.queue, priority: line.row.priority as u8 },
            };
            match line.catch_up(rows, id, |place| self.offsets.has(rows, place)) {
                // The pop that needs those rows fails at them too, and reports it.
                Ok(()) | Err(StoreError::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Some(state))
    }

    /// Whether a key that has no row is within its rate.
    pub fn allows_new_keys(&self, now: Tick) -> bool {
        let rate = self.policy.rate;
        !rate.is_set() || rate.allowance(rate.bucket(self.floor_ns), now) > 0
    }
}

/// Changing keys. Whoever has changed one [refreshes](Self::refresh) it, and then no longer uses its slot.
impl Cache {
    pub fn edit(&mut self, slot: Slot) -> &mut KeyState {
        &mut self.states[slot]
    }

    /// Puts a key into memory that is not there.
    pub fn insert(&mut self, mut state: KeyState) -> Slot {
        let vacant = self.states.vacant_entry();
        if let Some(Known::Leased(leases)) =
            self.known.insert(state.name.clone(), Known::Cached(vacant.key()))
        {
            state.leases = leases;
        }
        let slot = vacant.key();
        vacant.insert(state.into());
        slot
    }

    /// Counts a lease of a key that is not in memory and has no row, and gives the key for the lease to hold.
    pub fn add_plain_lease(&mut self, name: &[u8]) -> MessageKey {
        let entry = self.known.entry(name.into());
        let name = entry.key().clone();
        if let Known::Leased(leases) = entry.or_insert(Known::Leased(0)) {
            *leases += 1;
        }
        name
    }

    /// Ends a lease of the key. If the key is in memory, this gives its slot.
    pub fn end_lease(&mut self, name: &[u8]) -> Option<Slot> {
        match self.known.get_mut(name)? {
            &mut Known::Cached(slot) => {
                self.states[slot].leases = self.states[slot].leases.saturating_sub(1);
                return Some(slot);
            }
            Known::Leased(leases @ 2..) => *leases -= 1,
            Known::Leased(_) => _ = self.known.remove(name),
        }
        None
    }

    /// Uses one lease of the key's rate. Only a bucket that takes long to recover is written for that.
    pub fn use_rate(&mut self, slot: Slot, now: Tick) {
        let (state, limit) = (&mut self.states[slot], self.policy.rate);
        if limit.is_set() {
            state.bucket = limit.take(state.bucket, 1, now);
            match rate::full_at(state.bucket) > now + SHORT_RECOVERY {
                true => state.must_save = true,
                false => self.buckets_full_at_ns = self.buckets_full_at_ns.max(state.bucket.full_at_ns),
            }
        }
    }

    /// Brings all that follows from the key up to date. A key that has nothing left but leases leaves memory.
    pub fn refresh(&mut self, tx: &mut Transaction, slot: Slot) {
        let (state, now) = (&mut self.states[slot], tx.now.tick);
        state.adopt_rate(&self.policy, now);
        let partition_of = |priority: u32| PartitionId { queue: state.queue, priority: priority as u8 };
        state.lines.retain_mut(|line| {
            let (partition, start) = (partition_of(line.row.priority), line.window_start());
            if line.listed_at.is_some() != start.is_some() {
                line.listed_at.map(|offset| self.windows.remove(&(partition, offset, slot)));
                self.windows.extend(start.map(|offset| (partition, offset, slot)));
                line.listed_at = start;
            }
            state.must_save |= std::mem::take(&mut line.must_save);
            start.is_some() || line.needs_row()
        });

        let (old, new) = (state.assessed, state.assess(&self.policy, state.leases, now));
        self.agenda.update(tx, slot, state, new.standing);
        self.counts.replace(old.counts, new.counts);
        self.leasable = self.leasable - old.leasable + new.leasable;
        self.bytes = self.bytes - state.bytes + state.memory_bytes();
        (state.assessed, state.bytes) = (new, state.memory_bytes());
        (state.is_used, state.is_saved, self.refreshes) = (true, false, self.refreshes + 1);

        let needs_row = state.needs_row(now);
        let is_empty = state.lines.is_empty() && !needs_row;
        if state.must_save || (state.stored.is_some() && !needs_row) {
            self.save(tx, slot);
        }
        if is_empty {
            self.remove(tx, slot);
        }
    }

    /// Writes the key's row and its reminder, or deletes them.
    fn save(&mut self, tx: &mut Transaction, slot: Slot) {
        let (state, now) = (&mut self.states[slot], tx.now.tick);
        let row = state.needs_row(now).then(|| state.row(self.generation, &self.policy, now));
        let stored =
            row.as_ref().map(|row| Stored { counts: row.counts.unwrap_or_default(), reminder: row.reminder });
        self.agenda.set_reminder(tx, state, stored.and_then(|stored| stored.reminder));
        let key = key_lines::of_key(self.policy.group, &state.name);
        match &row {
            Some(row) => tx.rows.put(key, row),
            None if state.stored.is_some() => tx.rows.delete(key),
            None => {}
        }
        let counts = |stored: Option<Stored>| stored.map(|stored| stored.counts).unwrap_or_default();
        self.stored_counts.replace(counts(state.stored), counts(stored));
        self.rows = (self.rows + u64::from(stored.is_some())).saturating_sub(state.stored.is_some().into());
        (state.stored, state.must_save, state.is_saved) = (stored, false, true);
    }

    /// Drops a key that has no window and is saved.
    fn remove(&mut self, tx: &mut Transaction, slot: Slot) {
        let state = self.states.remove(slot);
        self.agenda.update(tx, slot, &state, Standing::Idle);
        self.counts
            .replace(state.assessed.counts, state.stored.map(|stored| stored.counts).unwrap_or_default());
        (self.leasable, self.bytes) = (self.leasable - state.assessed.leasable, self.bytes - state.bytes);
        match state.leases {
            0 => self.known.remove(&state.name),
            leases => self.known.insert(state.name, Known::Leased(leases)),
        };
    }
}

/// Giving memory back.
impl Cache {
    /// Writes the partition's windows to runs, as far as they begin before `offset`.
    pub fn spill_before(&mut self, tx: &mut Transaction, partition: PartitionId, offset: u64) {
        while let Some((listed_at, slot)) = self.first_window(partition).filter(|&(at, _)| at < offset) {
            self.windows.remove(&(partition, listed_at, slot));
            let (line, id) = self.states[slot].line(self.policy.group, partition.priority.into());
            line.listed_at = None;
            if line.window_start().is_some_and(|start| start < offset) {
                line.spill(&mut tx.rows, id, tx.bounds.run_messages);
            }
            self.refresh(tx, slot);
        }
    }

    /// Moves all of a key to its rows. Unless it has a lease, it then leaves memory.
    pub fn shelve(&mut self, tx: &mut Transaction, slot: Slot) {
        let KeyState { name, queue, lines, leases, is_saved, .. } = &mut *self.states[slot];
        let has_window = lines.iter().any(|line| line.window_start().is_some());
        for line in lines {
            let partition = PartitionId { queue: *queue, priority: line.row.priority as u8 };
            line.spill(
                &mut tx.rows,
                LineId { group: self.policy.group, key: name, partition },
                tx.bounds.run_messages,
            );
            line.unload();
        }
        let is_leased = *leases > 0;
        if is_leased || has_window || !*is_saved {
            self.states[slot].must_save |= !is_leased;
            self.refresh(tx, slot);
        }
        match self.states.get_mut(slot) {
            Some(state) if is_leased => state.is_used = false,
            Some(_) => self.remove(tx, slot),
            None => {}
        }
    }

    /// Frees the tables that a crowd of keys has left behind.
    pub fn shrink(&mut self) {
        if self.known.capacity() > 16 * self.known.len().max(256) {
            self.known.shrink_to_fit();
        }
        if self.states.is_empty() && self.states.capacity() > 64 {
            self.states = Slab::new();
        }
    }
}
