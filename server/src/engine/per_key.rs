//! What a group allows messages that have the same key.
//!
//! A key is kept busy by its leases and its claims. A claim is a message that is next but not
//! leased: one that was freed, or one that came back under an order. A message that finds no room
//! is parked on disk, and whatever makes room frees the first in line. A claim holds back its own
//! priority and lower ones, so an urgent message never waits for another that is not running.

use std::{collections::HashMap, sync::Arc, time::Duration};

use popq_protocol::wire::KeyMode;

use super::{
    Engine, Tick,
    catalog::Group,
    damage,
    troubles::{Chore, Owner},
};
use crate::store::{
    Family, Rows, StoreError,
    keys::{self, GroupId},
    rows::{self, KeyLine, KeyLines, Parked, Redrive, Span, Waits},
};

/// About the most keys and messages that one slice looks at after a limit was raised.
const SLICE: usize = if cfg!(test) { 4 } else { 1024 };

pub type MessageKey = Arc<[u8]>;

/// How many leases each key has. It follows from the checkpoints, so a key that never has to wait
/// costs no row.
#[derive(Default)]
pub struct LeasedKeys(HashMap<MessageKey, u64>);

impl LeasedKeys {
    pub fn add(&mut self, key: &[u8]) -> MessageKey {
        let entry = self.0.entry(key.into());
        let key = entry.key().clone();
        *entry.or_default() += 1;
        key
    }

    fn remove(&mut self, key: &[u8]) {
        if let Some((key, count @ 2..)) = self.0.remove_entry(key) {
            self.0.insert(key, count - 1);
        }
        if self.0.capacity() > 16 * self.0.len().max(4096) {
            self.0.shrink_to_fit();
        }
    }

    fn count(&self, key: &[u8]) -> u64 {
        self.0.get(key).copied().unwrap_or(0)
    }
}

/// One key's row, from when it is read until it is [stored](Group::store_key).
pub struct KeyState<'a> {
    key: &'a [u8],
    row: KeyLines,
    stored: bool,
    changed: bool,
}

impl KeyState<'_> {
    fn line(&mut self, priority: u32) -> &mut KeyLine {
        let lines = &mut self.row.lines;
        let index = lines.partition_point(|line| line.priority > priority);
        if lines.get(index).is_none_or(|line| line.priority != priority) {
            lines.insert(index, KeyLine { priority, ..Default::default() });
        }
        self.changed = true;
        &mut lines[index]
    }

    fn at_least(&self, priority: u32) -> impl Iterator<Item = &KeyLine> {
        self.row.lines.iter().take_while(move |line| line.priority >= priority)
    }

    /// A message that is not leased and keeps one of this priority waiting.
    pub fn claimant(&self, priority: u32) -> Option<Span> {
        self.at_least(priority).filter(|line| line.claims > 0).find_map(|line| line.claimed_by)
    }

    fn end_damaged_claims(&mut self, rows: &Rows, group: GroupId) {
        for line in self.row.lines.iter_mut().filter(|line| line.claims > 0) {
            if line.claimed_by.is_some_and(|span| !damage::is_readable(rows, group, span)) {
                (line.claims, self.changed) = (0, true);
            }
        }
    }

    /// A parked message leaves the line, wherever in it it stood.
    pub fn leave_line(&mut self, priority: u32, turn: u64) {
        let line = self.line(priority);
        if line.stragglers > 0 && turn < line.resume_turn {
            line.stragglers -= 1;
            line.from_turn = if line.stragglers == 0 { line.resume_turn } else { line.from_turn };
        }
        line.parked = line.parked.saturating_sub(1);
    }

    /// The message is leased, parked or dropped.
    pub fn end_claim(&mut self, span: Span) {
        if span.claims {
            let line = self.line(span.priority);
            line.claims = line.claims.saturating_sub(1);
        }
    }
}

impl KeyLine {
    fn park(&mut self, turn: u64) {
        if self.parked > 0 && self.stragglers == 0 && turn < self.from_turn {
            (self.stragglers, self.resume_turn) = (1, self.from_turn);
        } else if self.stragglers > 0 && turn < self.resume_turn {
            self.stragglers += 1;
        }
        self.from_turn = if self.parked == 0 { turn } else { self.from_turn.min(turn) };
        self.parked += 1;
    }

    /// It was the first.
    fn unpark(&mut self, turn: u64) {
        self.from_turn = if self.stragglers == 1 { self.resume_turn } else { turn + 1 };
        (self.parked, self.stragglers) = (self.parked - 1, self.stragglers.saturating_sub(1));
    }

    fn claim(&mut self, span: Span) {
        (self.claims, self.claimed_by) = (self.claims + 1, Some(span));
    }
}

impl rows::Group {
    pub fn key_limit(&self) -> u64 {
        match self.per_key.mode() {
            KeyMode::Ordered | KeyMode::Once => 1,
            KeyMode::Limited => self.per_key.limit.into(),
            KeyMode::Any => u64::MAX,
        }
    }

    fn orders_keys(&self) -> bool {
        matches!(self.per_key.mode(), KeyMode::Ordered | KeyMode::Once)
    }

    pub fn marks_keys_done(&self) -> bool {
        self.per_key.mode() == KeyMode::Once
    }
}

/// The callers save the counts.
impl Group {
    pub fn key_state<'a>(&self, rows: &Rows, key: &'a [u8]) -> Result<KeyState<'a>, StoreError> {
        let row = match self.counts.key_rows {
            0 => None,
            _ => rows.get(Family::Keys, &keys::key_lines(self.id, key))?,
        };
        Ok(KeyState { key, stored: row.is_some(), row: row.unwrap_or_default(), changed: false })
    }

    pub fn must_wait(&self, state: &KeyState, span: Span, turn: u64) -> bool {
        if span.claims {
            // A looser setting can leave several claims, which must then get in line again.
            let is_doubtful = |line: &KeyLine| line.claims > 1 || (line.parked > 0 && line.from_turn < turn);
            let line = state.at_least(span.priority).last().filter(|_| self.settings.orders_keys());
            return self.leased.count(state.key) >= self.settings.key_limit()
                || line.is_some_and(is_doubtful);
        }
        self.key_room(state, span.priority) == 0 || state.at_least(span.priority).any(|line| line.parked > 0)
    }

    fn key_room(&self, state: &KeyState, priority: u32) -> u64 {
        let claims: u64 = state.at_least(priority).map(|line| line.claims).sum();
        self.settings.key_limit().saturating_sub(self.leased.count(state.key) + claims)
    }

    pub fn park(&mut self, rows: &mut Rows, state: &mut KeyState, parked: Parked) {
        let (span, turn) = (Span { claims: false, ..parked.span }, parked.turn);
        let key = keys::parked(self.id, state.key, span.log().priority, turn);
        rows.put(Family::Retries, key, &Parked { span, ..parked });
        self.progress(span.log()).set_aside(rows, span.offset, Waits::ForKey.into());
        state.line(span.priority).park(turn);
        self.counts.blocked += 1;
    }

    /// A lease of the key has ended. Under an order, a message that `returns` stays first in line.
    pub fn end_lease_of(
        &mut self,
        rows: &mut Rows,
        key: &[u8],
        returns: Option<&mut Span>,
        freed: &mut Vec<Parked>,
    ) {
        self.leased.remove(key);
        let mut state = match self.key_state(rows, key) {
            Ok(state) => state,
            Err(error) => return self.loosen_later(&error),
        };
        if let Some(span) =
            returns.filter(|_| self.settings.orders_keys() && !planted!(LetsARetryBeOvertaken))
        {
            span.claims = true;
            state.line(span.priority).claim(*span);
        }
        self.store_key(rows, state, freed);
    }

    /// Frees a parked message if there is room for one. The caller [readies](Self::ready_freed) it.
    pub fn store_key(&mut self, rows: &mut Rows, mut state: KeyState, freed: &mut Vec<Parked>) {
        if let Err(error) = self.free(rows, &mut state, 1, freed) {
            self.loosen_later(&error);
        }
        self.write_key(rows, state);
    }

    fn free(
        &mut self,
        rows: &mut Rows,
        state: &mut KeyState,
        most: usize,
        freed: &mut Vec<Parked>,
    ) -> Result<(), StoreError> {
        let until = freed.len() + most;
        while let Some(&first) = state.row.lines.iter().find(|line| line.parked > 0)
            && let count @ 1.. =
                self.key_room(state, first.priority).min(first.parked).min((until - freed.len()) as u64)
        {
            let key = |turn| keys::parked(self.id, state.key, first.priority as u8, turn);
            let found = rows.scan(Family::Retries, key(first.from_turn)..key(u64::MAX), count as usize)?;
            if found.is_empty() {
                return Err(rows::damaged(
                    Family::Retries,
                    &key(first.from_turn),
                    "parked messages are missing",
                ));
            }
            for (key, value) in found {
                let parked: Parked = rows::decode(Family::Retries, &key, value)?;
                rows.delete(Family::Retries, key);
                let line = state.line(first.priority);
                line.unpark(parked.turn);
                line.claim(parked.span);
                self.progress(parked.span.log()).take_from_aside(rows, parked.span.offset);
                self.counts.blocked -= 1;
                freed.push(Parked { span: Span { claims: true, ..parked.span }, ..parked });
            }
        }
        Ok(())
    }

    fn write_key(&mut self, rows: &mut Rows, KeyState { key, mut row, stored, changed }: KeyState) {
        if !changed {
            return;
        }
        row.lines.retain(|line| line.claims + line.parked > 0);
        let (key, needed) = (keys::key_lines(self.id, key), !row.lines.is_empty());
        if needed {
            rows.put(Family::Keys, key, &row)
        } else {
            rows.delete(Family::Keys, key)
        }
        self.counts.key_rows = self.counts.key_rows + u64::from(needed) - u64::from(stored);
    }

    /// Puts freed messages back where they were taken from.
    pub fn ready_freed(&mut self, rows: &mut Rows, freed: Vec<Parked>) {
        let mut spans = Vec::new();
        for Parked { span, turn, redriven_at_ms } in freed {
            match redriven_at_ms {
                Some(at_ms) => self.progress(span.log()).redrive(rows, Redrive { span, order: turn, at_ms }),
                None => spans.push(span),
            }
        }
        self.give_back(rows, spans);
    }

    /// Has every key looked at for parked messages that it has room for.
    pub fn loosen(&mut self) {
        self.counts.loosen_from = (self.counts.key_rows > 0).then(Vec::new);
    }

    fn loosen_later(&mut self, error: &StoreError) {
        tracing::error!(%error, group = self.settings.name, "cannot read what waits for a key");
        self.loosen();
    }

    fn loosen_slice(
        &mut self,
        rows: &mut Rows,
        from: &[u8],
        freed: &mut Vec<Parked>,
    ) -> Result<(), StoreError> {
        let prefix = keys::key_lines(self.id, b"");
        let range = keys::key_lines(self.id, from)..keys::prefixed(prefix.clone()).end;
        let page = rows.scan(Family::Keys, range, SLICE)?;
        for (row_key, _) in &page {
            let key = &row_key[prefix.len()..];
            let freeing = self.key_state(rows, key).and_then(|mut state| {
                if self.counts.damaged > 0 {
                    state.end_damaged_claims(rows, self.id);
                }
                let freeing = self.free(rows, &mut state, SLICE - freed.len(), freed);
                self.write_key(rows, state);
                freeing
            });
            match freeing {
                Err(error @ StoreError::Damaged(_)) => tracing::error!(%error, "a key stays blocked"),
                other => other?,
            }
            if freed.len() == SLICE {
                self.counts.loosen_from = Some(key.to_vec());
                return Ok(());
            }
        }
        self.counts.loosen_from = page.get(SLICE - 1).map(|(last, _)| keys::after(&last[prefix.len()..]));
        Ok(())
    }
}

impl Engine {
    /// One slice of the work that [`Group::loosen`] asks for.
    pub(super) fn loosen_keys(&mut self, id: GroupId, now: Tick) {
        self.loosening.set(id, None);
        let Some((_, group)) = self.catalog.get_mut(id) else { return };
        let Some(from) = group.counts.loosen_from.clone() else { return };
        let mut freed = Vec::new();
        let outcome = group.loosen_slice(&mut self.rows, &from, &mut freed);
        group.ready_freed(&mut self.rows, freed);
        group.save_counts(&mut self.rows);
        self.rouse(id, now);
        self.report(Owner::Group(id), Chore::Unblocking, &outcome);
        if outcome.is_err() {
            self.loosening.set(id, Some(now + Duration::from_secs(10)));
        }
    }
}
