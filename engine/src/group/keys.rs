//! What a group allows messages that have the same key.
//!
//! A key is kept busy by its leases and its claims. A claim is a message that is next but not
//! leased: one that was freed, or one that came back under an order. A message that finds no room
//! is parked on disk, and whatever makes room frees the first in line. A claim holds back its own
//! priority and lower ones, so an urgent message never waits for another that is not running.

use std::{collections::HashMap, sync::Arc};

use crate::{
    planted::Bug,
    rows::{
        self, GroupId, OffsetRange, Rows, StoreError, chunks,
        key_lines::{self, KeyLine, KeyLines},
        meta::GroupCounts,
        settings::PerKey,
        waiting::{self, Parked},
    },
    time::Tick,
    transaction::{Task, Transaction},
};

pub type MessageKey = Arc<[u8]>;

pub struct Keys {
    group: GroupId,
    policy: PerKey,
    /// How many leases each key has. This follows from the checkpoints, so a key that never waits costs no row.
    leased: HashMap<MessageKey, u64>,
    parked: u64,
    /// How many keys have a row.
    rows: u64,
    /// The keys from this one on may have room for messages that are parked.
    rescan_from: Option<Vec<u8>>,
    /// The messages that are no longer parked, and that the backlog has yet to make ready.
    freed: Vec<Parked>,
}

/// One key's row, from when it is [read](Keys::state) until it is [stored](Keys::store).
pub struct KeyState<'a> {
    key: &'a [u8],
    row: KeyLines,
    is_stored: bool,
    is_changed: bool,
}

impl KeyState<'_> {
    /// Gives a message that is not leased, and keeps one of this priority waiting.
    pub fn claimant(&self, priority: u32) -> Option<OffsetRange> {
        self.at_least(priority).filter(|line| line.claims > 0).find_map(|line| line.claimed_by)
    }

    /// The message is leased, parked or dropped, so any claim that it had is over.
    pub fn end_claim(&mut self, place: OffsetRange) {
        if place.claims_key {
            let line = self.line(place.priority);
            line.claims = line.claims.saturating_sub(1);
        }
    }

    fn claim(&mut self, place: OffsetRange) {
        let line = self.line(place.priority);
        (line.claims, line.claimed_by) = (line.claims + 1, Some(place));
    }

    fn line(&mut self, priority: u32) -> &mut KeyLine {
        let lines = &mut self.row.lines;
        let index = lines.partition_point(|line| line.priority > priority);
        if lines.get(index).is_none_or(|line| line.priority != priority) {
            lines.insert(index, KeyLine { priority, ..Default::default() });
        }
        self.is_changed = true;
        &mut lines[index]
    }

    fn at_least(&self, priority: u32) -> impl Iterator<Item = &KeyLine> {
        self.row.lines.iter().take_while(move |line| line.priority >= priority)
    }

    fn end_damaged_claims(&mut self, rows: &Rows, group: GroupId) {
        for line in self.row.lines.iter_mut().filter(|line| line.claims > 0) {
            if line.claimed_by.is_some_and(|by| !chunks::is_readable(rows, group, by.partition(), by.offset))
            {
                (line.claims, self.is_changed) = (0, true);
            }
        }
    }
}

/// Loading, saving and settings.
impl Keys {
    pub fn restore(tx: &mut Transaction, group: GroupId, policy: PerKey, counts: &GroupCounts) -> Self {
        let (parked, rows, rescan_from) = (counts.blocked, counts.key_rows, counts.rescan_from.clone());
        if rescan_from.is_some() {
            tx.deadlines.no_later_than(Task::RescanKeys, group, Tick::ZERO);
        }
        Self { group, policy, leased: HashMap::new(), parked, rows, rescan_from, freed: Vec::new() }
    }

    pub fn fill(&self, counts: &mut GroupCounts) {
        (counts.blocked, counts.key_rows, counts.rescan_from) =
            (self.parked, self.rows, self.rescan_from.clone());
    }

    pub fn parked(&self) -> u64 {
        self.parked
    }

    pub fn set_policy(&mut self, tx: &mut Transaction, policy: PerKey) {
        if policy.max_leases() > std::mem::replace(&mut self.policy, policy).max_leases() {
            self.rescan(tx);
        }
    }

    /// Forgets all leases, claims, parked messages and done keys.
    pub fn clear(&mut self, rows: &mut Rows) {
        rows.delete_range(waiting::all_parked(self.group));
        rows.delete_range(key_lines::with_done_markers(self.group));
        (self.leased, self.parked, self.rows, self.rescan_from) = Default::default();
    }
}

/// Leases and lines.
impl Keys {
    pub fn state<'a>(&self, rows: &Rows, key: &'a [u8]) -> Result<KeyState<'a>, StoreError> {
        let row = if self.rows == 0 { None } else { rows.get(&key_lines::of_key(self.group, key))? };
        Ok(KeyState { key, is_stored: row.is_some(), row: row.unwrap_or_default(), is_changed: false })
    }

    /// Writes the key's row, after it has freed a parked message if there is room for one.
    pub fn store(&mut self, tx: &mut Transaction, mut state: KeyState) {
        if let Err(error) = self.free(&mut tx.rows, &mut state, 1) {
            self.rescan_after(tx, &error);
        }
        self.write(&mut tx.rows, state);
    }

    pub fn has_freed(&self) -> bool {
        !self.freed.is_empty()
    }

    pub fn take_freed(&mut self) -> Vec<Parked> {
        std::mem::take(&mut self.freed)
    }

    pub fn must_wait(&self, state: &KeyState, place: OffsetRange, sequence: u64) -> bool {
        if place.claims_key {
            // A looser setting can leave several claims, which must then get in line again.
            let is_doubtful =
                |line: &KeyLine| line.claims > 1 || (line.parked > 0 && line.from_sequence < sequence);
            let line = state.at_least(place.priority).last().filter(|_| self.policy.keeps_order());
            return self.leases_of(state.key) >= self.policy.max_leases() || line.is_some_and(is_doubtful);
        }
        self.room(state, place.priority) == 0 || state.at_least(place.priority).any(|line| line.parked > 0)
    }

    /// Counts a new lease, and gives the key for it to hold.
    pub fn add_lease(&mut self, key: &[u8]) -> MessageKey {
        let entry = self.leased.entry(key.into());
        let key = entry.key().clone();
        *entry.or_default() += 1;
        key
    }

    /// A lease of the key has ended. Under an order, a message that `returns` stays first in line.
    pub fn end_lease(&mut self, tx: &mut Transaction, key: &[u8], returns: Option<&mut OffsetRange>) {
        if let Some((key, count @ 2..)) = self.leased.remove_entry(key) {
            self.leased.insert(key, count - 1);
        }
        if self.leased.capacity() > 16 * self.leased.len().max(4096) {
            self.leased.shrink_to_fit();
        }
        let mut state = match self.state(&tx.rows, key) {
            Ok(state) => state,
            Err(error) => return self.rescan_after(tx, &error),
        };
        if let Some(place) =
            returns.filter(|_| self.policy.keeps_order() && !Bug::LetsARetryBeOvertaken.is_planted())
        {
            place.claims_key = true;
            state.claim(*place);
        }
        self.store(tx, state);
    }

    pub fn park(&mut self, rows: &mut Rows, state: &mut KeyState, parked: Parked) {
        let (place, sequence) = (OffsetRange { claims_key: false, ..parked.place }, parked.sequence);
        rows.put(
            waiting::parked(self.group, state.key, place.priority, sequence),
            &Parked { place, ..parked },
        );
        let line = state.line(place.priority);
        if line.parked > 0 && line.reparked == 0 && sequence < line.from_sequence {
            (line.reparked, line.resume_sequence) = (1, line.from_sequence);
        } else if line.reparked > 0 && sequence < line.resume_sequence {
            line.reparked += 1;
        }
        line.from_sequence = if line.parked == 0 { sequence } else { line.from_sequence.min(sequence) };
        line.parked += 1;
        self.parked += 1;
    }

    pub fn get_parked(
        &self,
        rows: &Rows,
        state: &KeyState,
        priority: u32,
        sequence: u64,
    ) -> Result<Option<Parked>, StoreError> {
        rows.get(&waiting::parked(self.group, state.key, priority, sequence))
    }

    /// A parked message leaves its line, wherever in it it stood.
    pub fn remove_parked(&mut self, rows: &mut Rows, state: &mut KeyState, parked: Parked) {
        rows.delete(waiting::parked(self.group, state.key, parked.place.priority, parked.sequence));
        let line = state.line(parked.place.priority);
        if line.reparked > 0 && parked.sequence < line.resume_sequence {
            line.reparked -= 1;
            line.from_sequence = if line.reparked == 0 { line.resume_sequence } else { line.from_sequence };
        }
        line.parked = line.parked.saturating_sub(1);
        self.parked -= 1;
    }

    fn leases_of(&self, key: &[u8]) -> u64 {
        self.leased.get(key).copied().unwrap_or(0)
    }

    fn room(&self, state: &KeyState, priority: u32) -> u64 {
        let claims: u64 = state.at_least(priority).map(|line| line.claims).sum();
        self.policy.max_leases().saturating_sub(self.leases_of(state.key) + claims)
    }

    /// Frees up to `most` of the key's parked messages, as far as it has room.
    fn free(&mut self, rows: &mut Rows, state: &mut KeyState, most: usize) -> Result<(), StoreError> {
        let until = self.freed.len() + most;
        while let Some(&first) = state.row.lines.iter().find(|line| line.parked > 0)
            && let count @ 1.. =
                self.room(state, first.priority).min(first.parked).min((until - self.freed.len()) as u64)
        {
            let line = waiting::parked_from(self.group, state.key, first.priority, first.from_sequence);
            let found = rows.scan(line, count as usize)?;
            if found.is_empty() {
                let key = waiting::parked(self.group, state.key, first.priority, first.from_sequence);
                return Err(key.damaged("parked messages are missing"));
            }
            for (key, parked) in found {
                rows.delete(key);
                let line = state.line(first.priority);
                line.from_sequence =
                    if line.reparked == 1 { line.resume_sequence } else { parked.sequence + 1 };
                (line.parked, line.reparked) = (line.parked - 1, line.reparked.saturating_sub(1));
                state.claim(parked.place);
                self.parked -= 1;
                self.freed.push(Parked { place: OffsetRange { claims_key: true, ..parked.place }, ..parked });
            }
        }
        Ok(())
    }

    fn write(&mut self, rows: &mut Rows, KeyState { key, mut row, is_stored, is_changed }: KeyState) {
        if !is_changed {
            return;
        }
        row.lines.retain(|line| line.claims + line.parked > 0);
        let (key, is_needed) = (key_lines::of_key(self.group, key), !row.lines.is_empty());
        if is_needed {
            rows.put(key, &row)
        } else {
            rows.delete(key)
        }
        self.rows = self.rows + u64::from(is_needed) - u64::from(is_stored);
    }
}

/// Rescanning.
impl Keys {
    /// Has every key looked at, in the background, for parked messages that it has room for.
    pub fn rescan(&mut self, tx: &mut Transaction) {
        if self.rows > 0 {
            self.rescan_from = Some(Vec::new());
            tx.deadlines.no_later_than(Task::RescanKeys, self.group, tx.now.tick);
        }
    }

    fn rescan_after(&mut self, tx: &mut Transaction, error: &StoreError) {
        tracing::error!(target: crate::log::TARGET, %error, "cannot read what waits for a key");
        self.rescan(tx);
    }

    /// Does one slice of a rescan. If the group `has_met_damage`, the claims of damaged messages are ended.
    pub fn rescan_slice(&mut self, tx: &mut Transaction, has_met_damage: bool) -> Result<(), StoreError> {
        let Some(from) = &self.rescan_from else { return Ok(()) };
        let (rows, most) = (&mut tx.rows, tx.bounds.rescan_keys);
        let keys = key_lines::keys_from(rows, self.group, from, most)?;
        let mut next = keys.get(most - 1).map(|last| rows::after(last));
        for key in &keys {
            let freeing = self.state(rows, key).and_then(|mut state| {
                if has_met_damage {
                    state.end_damaged_claims(rows, self.group);
                }
                let freeing = self.free(rows, &mut state, most - self.freed.len());
                self.write(rows, state);
                freeing
            });
            match freeing {
                Err(error @ StoreError::Damaged(_)) => {
                    tracing::error!(target: crate::log::TARGET, %error, "a key stays blocked")
                }
                other => other?,
            }
            if self.freed.len() == most {
                next = Some(key.clone());
                break;
            }
        }
        if next.is_some() {
            tx.deadlines.no_later_than(Task::RescanKeys, self.group, tx.now.tick);
        }
        self.rescan_from = next;
        Ok(())
    }
}
