//! What a group has done in the last half minute, so that a first look at it can tell moving from stuck.
//!
//! It is kept in memory alone, and only a change adds to it, so an idle group costs no work.

use std::{collections::VecDeque, time::Duration};

use popq_protocol::wire;

use crate::time::Tick;

const LATELY: Duration = Duration::from_secs(30);
/// Changes within this time share a mark.
const MARK_EVERY: Duration = Duration::from_secs(2);

/// The counts of a group that only grow.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Totals {
    pub popped: u64,
    pub acked: u64,
    pub failed: u64,
    pub revived: u64,
    pub expired: u64,
    pub skipped: u64,
    pub dropped: u64,
}

/// The counts just before a change.
#[derive(Clone, Copy)]
struct Mark {
    at: Tick,
    totals: Totals,
    sent: u64,
}

pub struct Activity {
    began: Tick,
    totals: Totals,
    /// The oldest comes first.
    marks: VecDeque<Mark>,
    popped_at: Option<Tick>,
    acked_at: Option<Tick>,
    settled_at: Option<Tick>,
}

impl Activity {
    pub fn new(now: Tick, totals: Totals) -> Self {
        Self { began: now, totals, marks: VecDeque::new(), popped_at: None, acked_at: None, settled_at: None }
    }

    /// `sent` is how many messages the topic has had.
    pub fn note(&mut self, now: Tick, totals: Totals, sent: u64) {
        let before = std::mem::replace(&mut self.totals, totals);
        if before == totals {
            return;
        }
        if self.marks.back().is_none_or(|last| now.since(last.at) >= MARK_EVERY) {
            self.marks.retain(|mark| now.since(mark.at) <= LATELY);
            self.marks.reserve_exact(1);
            self.marks.push_back(Mark { at: now, totals: before, sent });
        }
        let settled = |of: Totals| of.acked + of.failed + of.revived;
        for (time, has_grown) in [
            (&mut self.popped_at, totals.popped > before.popped),
            (&mut self.acked_at, totals.acked > before.acked),
            (&mut self.settled_at, settled(totals) > settled(before)),
        ] {
            *time = has_grown.then_some(now).or(*time);
        }
    }

    pub fn report(&self, now: Tick, sent: u64) -> wire::Activity {
        let ago_ms = |time: Tick| now.since(time).as_millis() as u64;
        let first = self.marks.iter().find(|mark| now.since(mark.at) <= LATELY).copied();
        let first = first.unwrap_or(Mark { at: now, totals: self.totals, sent });
        let rise = |count: fn(&Totals) -> u64| count(&self.totals).saturating_sub(count(&first.totals));
        wire::Activity {
            observed_ms: ago_ms(self.began),
            span_ms: ago_ms(first.at),
            sent: sent.saturating_sub(first.sent),
            popped: rise(|of| of.popped),
            acked: rise(|of| of.acked),
            failed: rise(|of| of.failed),
            revived: rise(|of| of.revived),
            expired: rise(|of| of.expired),
            skipped: rise(|of| of.skipped),
            dropped: rise(|of| of.dropped),
            since_pop_ms: self.popped_at.map(ago_ms),
            since_ack_ms: self.acked_at.map(ago_ms),
            since_settle_ms: self.settled_at.map(ago_ms),
            ..Default::default()
        }
    }
}
