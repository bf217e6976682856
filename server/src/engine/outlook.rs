//! What a group will make of the messages of one log that it has yet to examine.
//!
//! Counts must not wait for a pop, and a message in the middle of a log cannot be taken out of it. So
//! a scan ahead of the cursor tallies the messages that are past their ttl or that the filter refuses,
//! and the pop that later examines one takes it off the tally again. Only the tally is stored. When the
//! other ttls end is kept in memory, for about an hour ahead, and another scan rebuilds that.

use std::{collections::BTreeMap, ops::Range};

use super::{Run, filter::Filter};
use crate::store::{
    StoreError,
    rows::{Labels, Tally},
};

/// Ttls that end within the same slot of time are counted together.
const SLOT_MS: u64 = 4000;
/// Small in tests, so that the simulator meets ttls beyond the last slot.
const SLOTS: u64 = if cfg!(test) { 4 } else { 1024 };

#[derive(Default)]
pub struct Outlook {
    tally: Tally,
    /// Per slot: how many messages expire in it, and how many of those are among the unmatched.
    slots: BTreeMap<u64, (u64, u64)>,
    /// The slots that are kept. The first also stands for all before it.
    window: Range<u64>,
    /// `slots` counts the messages before this offset.
    slotted_to: u64,
    /// No message before this offset will be delivered.
    wanted_from: u64,
}

/// All that decides whether a group passes over a message that it has never examined.
#[derive(Clone, Copy)]
pub struct Prospect {
    pub expires_at_ms: Option<u64>,
    pub is_filtered: bool,
}

impl Prospect {
    /// By its ttl alone.
    pub fn unfiltered(ready_at_ms: u64, ttl_ms: Option<u64>) -> Self {
        Self { expires_at_ms: ttl_ms.map(|ttl| ready_at_ms.saturating_add(ttl)), is_filtered: false }
    }

    /// Also says how many steps the filter may have taken.
    pub fn of(
        run: &Run,
        offset: u64,
        ready_at_ms: u64,
        ttl_ms: Option<u64>,
        filter: Option<&Filter>,
    ) -> Result<(Self, usize), StoreError> {
        let (mut is_filtered, mut steps) = (false, 0);
        if let Some(filter) = filter {
            let labels: Labels = run.labels(offset)?;
            (is_filtered, steps) = (!filter.accepts(&labels), filter.effort(&labels));
        }
        Ok((Self { is_filtered, ..Self::unfiltered(ready_at_ms, ttl_ms) }, steps))
    }

    pub fn has_expired(self, now_ms: u64) -> bool {
        self.expires_at_ms.is_some_and(|at_ms| at_ms < now_ms)
    }
}

impl Outlook {
    pub fn restore(tally: Option<Tally>) -> Self {
        let tally = tally.unwrap_or_default();
        Self { tally, slotted_to: if tally.mortal == 0 { tally.end } else { 0 }, ..Default::default() }
    }

    /// What to store.
    pub fn tally(&self) -> Option<Tally> {
        Some(self.tally).filter(|tally| tally.end > 0)
    }

    pub fn expired(&self) -> u64 {
        self.tally.expired
    }

    pub fn unmatched(&self) -> u64 {
        self.tally.unmatched
    }

    /// Only messages before this offset can be on the tally.
    pub fn end(&self) -> u64 {
        self.tally.end
    }

    pub fn wanted_from(&self) -> u64 {
        self.wanted_from
    }

    /// The first offset that the scan has to [`add`](Self::add).
    pub fn scan_from(&self) -> u64 {
        self.slotted_to.min(self.tally.filtered_to)
    }

    /// The group has another filter.
    pub fn filter_anew(&mut self) {
        *self = Self::restore(Some(Tally { filtered_to: 0, unmatched: 0, ..self.tally }));
    }

    /// Counts the message at [`scan_from`](Self::scan_from), or one after it if those between count for nothing.
    pub fn add(&mut self, offset: u64, prospect: Prospect) {
        self.count(prospect, |end| offset >= end, |count| count + 1);
        self.skip_to(offset + 1);
    }

    /// The messages before `end` that the scan has not added count for nothing.
    pub fn skip_to(&mut self, end: u64) {
        for reach in [&mut self.tally.end, &mut self.tally.filtered_to, &mut self.slotted_to] {
            *reach = end.max(*reach);
        }
    }

    /// A pop has examined the message.
    pub fn remove(&mut self, offset: u64, prospect: Prospect) {
        self.count(prospect, |end| offset < end, |count| count.saturating_sub(1));
    }

    /// Changes each count that the message belongs in, if it `applies` for the offset that the count ends at.
    fn count(&mut self, prospect: Prospect, applies: impl Fn(u64) -> bool, change: fn(u64) -> u64) {
        let (has_expired, tally) = (prospect.has_expired(self.tally.as_of_ms), &mut self.tally);
        if prospect.expires_at_ms.is_some() && applies(tally.end) {
            let count = if has_expired { &mut tally.expired } else { &mut tally.mortal };
            *count = change(*count);
        }
        if prospect.is_filtered && !has_expired && applies(tally.filtered_to) {
            tally.unmatched = change(tally.unmatched);
        }
        let slot = prospect.expires_at_ms.map(|at_ms| (at_ms / SLOT_MS).max(self.window.start));
        if let Some(slot) =
            slot.filter(|slot| !has_expired && self.window.contains(slot) && applies(self.slotted_to))
        {
            let (all, unmatched) = self.slots.entry(slot).or_default();
            (*all, *unmatched) =
                (change(*all), if prospect.is_filtered { change(*unmatched) } else { *unmatched });
        }
    }

    /// Says whether the message at [`wanted_from`](Self::wanted_from), or the first after it that the
    /// group has not examined, will be passed over. If so, that offset moves past it.
    pub fn rule_out(&mut self, offset: u64, prospect: Prospect) -> bool {
        let is_unwanted = prospect.is_filtered || prospect.has_expired(self.tally.as_of_ms);
        self.wanted_from = offset + u64::from(is_unwanted);
        is_unwanted
    }

    /// To be called before a scan. It may ask for messages to be scanned again.
    pub fn prepare(&mut self, now_ms: u64) {
        // After a step back of the clock, a new message would count as expired before its time.
        if now_ms < self.tally.as_of_ms {
            *self = Self::default();
        }
        let slot = now_ms / SLOT_MS;
        if (self.window.start + 1..self.window.end).contains(&slot) {
            return;
        }
        self.window = slot.saturating_sub(1)..slot + SLOTS;
        self.slots.clear();
        self.slotted_to = if self.tally.mortal == 0 { self.tally.end } else { 0 };
    }

    /// Counts the messages whose slots are over as expired, once the scan has caught up with the tally.
    /// Gives the time at which there is next something to do.
    pub fn expire(&mut self, now_ms: u64) -> Option<u64> {
        let slot = now_ms / SLOT_MS;
        if self.scan_from() >= self.tally.end {
            for (_, (all, unmatched)) in self.slots.extract_if(.., |&key, (all, _)| key < slot || *all == 0) {
                let tally = &mut self.tally;
                (tally.expired, tally.mortal) = (tally.expired + all, tally.mortal.saturating_sub(all));
                tally.unmatched = tally.unmatched.saturating_sub(unmatched);
                // It moves only with the counts, so that time alone writes no row.
                tally.as_of_ms = slot * SLOT_MS;
            }
        }
        let next = self.slots.keys().next().map_or(self.window.end, |slot| slot + 1);
        (self.tally.mortal > 0).then_some(next * SLOT_MS)
    }
}
