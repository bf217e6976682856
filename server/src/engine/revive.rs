//! The revive scanner: it takes back leases whose deadline has passed.

use std::time::Duration;

use super::{Engine, Now, Tick, ending::Ending, leases::Lease};
use crate::store::{keys::CheckpointId, rows::Stall};

/// About the most leases that one slice looks at.
const SLICE_LEASES: usize = 8192;
/// Older stalls are forgotten, which only shortens a grace.
const STALLS_KEPT: usize = 32;

/// After a start or a stall, time for live workers to renew the leases that they could not.
///
/// A later stall begins the grace anew. But no lease is spared once the broker has run for a whole
/// grace since its deadline, so one that nobody renews ends however often the broker stalls.
pub struct Grace {
    length: Duration,
    until: Tick,
    /// The first checkpoint that is not from before.
    spares_below: CheckpointId,
    /// In order, and apart from each other. The broker's clock does not count the time that it is down.
    stalls: Vec<Stall>,
    /// While the broker is stalled, nothing is revived.
    held_up: bool,
}

impl Grace {
    /// The grace after a start. `stalls` are those of the grace that the last run ended in.
    pub fn at_start(length: Duration, now: Tick, next: CheckpointId, stalls: Vec<Stall>) -> Self {
        Self { length, until: now + length, spares_below: next, stalls, held_up: false }
    }

    pub fn lasts(&self, now: Tick) -> bool {
        now < self.until
    }

    /// Those that still matter.
    pub fn stalls(&self, now: Tick) -> Vec<Stall> {
        if self.lasts(now) { self.stalls.clone() } else { Vec::new() }
    }

    /// When a lease of this checkpoint is revived, unless it is renewed or the broker stalls again.
    pub fn end_of(&self, id: CheckpointId, deadline: Tick) -> Tick {
        if id >= self.spares_below || deadline >= self.until || planted!(GivesNoGrace) {
            return deadline;
        }
        let mut limit = deadline + self.length;
        for stall in &self.stalls {
            let (from, to) = (Tick::from_micros(stall.from_us), Tick::from_micros(stall.to_us));
            if from < limit {
                limit = limit + to.since(from.max(deadline));
            }
        }
        limit.min(self.until)
    }

    fn renew(&mut self, stalled_from: Tick, now: Tick, next: CheckpointId) {
        let mut stalls = self.stalls(stalled_from);
        let from_us = stalls.last().map_or(0, |last| last.to_us).max(stalled_from.as_micros());
        stalls.push(Stall { from_us, to_us: now.as_micros() });
        stalls.drain(..stalls.len().saturating_sub(STALLS_KEPT));
        (self.stalls, self.until, self.spares_below) = (stalls, now + self.length, next);
    }
}

impl Engine {
    /// Spares all present leases for `revive_grace`, after a stall that lasted until `now`.
    pub fn grant_grace(&mut self, stalled_from: Tick, now: Tick) {
        // A scanner that waited for a commit has not run since its next checkpoint fell due.
        let from = self.leases.next_due().map_or(stalled_from, |(due, _)| due.min(stalled_from));
        self.grace.renew(from, now, CheckpointId(self.state.next_checkpoint));
    }

    /// Stops the scanner while renewals cannot be confirmed.
    pub fn hold_revives(&mut self) {
        self.grace.held_up = true;
    }

    /// Undoes [`hold_revives`](Self::hold_revives) and grants grace, unless the stall `began` during
    /// the last grace: a disk that is always slow must not keep a dead worker's messages for ever.
    pub fn resume_revives(&mut self, began: Tick, now: Tick) {
        if std::mem::take(&mut self.grace.held_up) && !self.grace.lasts(began) {
            self.grant_grace(began, now);
        }
    }

    /// A pop that is not yet confirmed has reached nobody, so the scanner waits for it.
    pub(super) fn next_revive(&self) -> Option<Tick> {
        let next =
            self.leases.next_due().filter(|(_, id)| !self.grace.held_up && id.0 < self.confirmed_checkpoints);
        next.map(|(due, _)| due)
    }

    pub(super) fn revive(&mut self, now: Now) {
        let mut seen = 0;
        while seen < SLICE_LEASES
            && self.next_revive().is_some_and(|due| due <= now.tick)
            && let Some(mut checkpoint) = self.leases.next_due().and_then(|(_, id)| self.leases.take(id))
        {
            let counts = self.catalog.owner(&checkpoint).is_some();
            let end = |lease: &Lease| self.grace.end_of(checkpoint.id, lease.deadline);
            let expired =
                checkpoint.held().filter(|(_, lease)| end(lease) <= now.tick || planted!(RevivesEarly));
            let ending = |lease: &Lease| match lease.unstarted {
                _ if !counts => Ending::Voided,
                true => Ending::NeverStarted,
                false => Ending::Revived,
            };
            let expired: Vec<_> = expired.map(|(index, lease)| (index, ending(lease))).collect();
            // A checkpoint's rows cost about as much as this many of its leases.
            seen += expired.len() + 8;
            if expired.is_empty()
                && let Some(spared_until) = checkpoint.held().map(|(_, lease)| end(lease)).min()
            {
                self.leases.schedule(checkpoint, spared_until);
                continue;
            }
            let ended = expired
                .into_iter()
                .map(|(index, ending)| (checkpoint.end(index, ending.outcome()), ending))
                .collect();
            self.finish(checkpoint, ended, now);
        }
    }
}
