//! The revive scanner takes back the leases whose deadlines have passed.
//!
//! After a start or a stall it grants a grace, in which live workers renew the leases that they could not.
//! A later stall begins the grace anew. But no lease is spared once the broker has run for a whole
//! grace since its deadline, so one that nobody renews ends however often the broker stalls.

use std::time::Duration;

use crate::{
    planted::Bug,
    rows::{CheckpointId, meta::Stall},
    time::Tick,
    topics::Topics,
    transaction::{Checkpoints, Transaction},
};

/// About the most leases that one slice looks at.
const SLICE_LEASES: usize = 8192;
/// A checkpoint's rows cost about as much as this many of its leases.
const CHECKPOINT_LEASES: usize = 8;
/// Older stalls are forgotten, which only shortens a grace.
const STALLS_KEPT: usize = 32;

pub struct ReviveScanner {
    grace: Duration,
    grace_until: Tick,
    /// The first checkpoint that is not from before the grace.
    spares_below: CheckpointId,
    /// The stalls are in order, and apart from each other. The broker's clock does not count the time that it is down.
    stalls: Vec<Stall>,
    /// While renewals cannot be confirmed, nothing is revived.
    is_paused: bool,
}

impl ReviveScanner {
    /// Begins with a grace. `stalls` are those of the grace that the last run ended in.
    pub fn at_start(grace: Duration, tx: &Transaction, stalls: Vec<Stall>) -> Self {
        Self {
            grace,
            grace_until: tx.now.tick + grace,
            spares_below: tx.checkpoints.next_id(),
            stalls,
            is_paused: false,
        }
    }

    pub fn is_in_grace(&self, now: Tick) -> bool {
        now < self.grace_until
    }

    /// The stalls that still matter.
    pub fn stalls(&self, now: Tick) -> Vec<Stall> {
        if self.is_in_grace(now) { self.stalls.clone() } else { Vec::new() }
    }

    /// When a lease of this checkpoint is revived, unless it is renewed or the broker stalls again.
    pub fn end_of(&self, id: CheckpointId, deadline: Tick) -> Tick {
        if id >= self.spares_below || deadline >= self.grace_until || Bug::GivesNoGrace.is_planted() {
            return deadline;
        }
        let mut limit = deadline + self.grace;
        for stall in &self.stalls {
            let (from, to) = (Tick::from_micros(stall.from_us), Tick::from_micros(stall.to_us));
            if from < limit {
                limit = limit + to.since(from.max(deadline));
            }
        }
        limit.min(self.grace_until)
    }

    /// Spares all present leases for a grace, after a stall that lasted until `now`.
    pub fn grant_grace(&mut self, checkpoints: &Checkpoints, stalled_from: Tick, now: Tick) {
        // A scanner that waited for a commit has not run since its next checkpoint fell due.
        let from = checkpoints.next_due().map_or(stalled_from, |(due, _)| due.min(stalled_from));
        let mut stalls = self.stalls(from);
        let from_us = stalls.last().map_or(0, |last| last.to_us).max(from.as_micros());
        stalls.push(Stall { from_us, to_us: now.as_micros() });
        stalls.drain(..stalls.len().saturating_sub(STALLS_KEPT));
        (self.stalls, self.grace_until, self.spares_below) =
            (stalls, now + self.grace, checkpoints.next_id());
    }

    /// Stops the scanner, since a commit is slow.
    pub fn pause(&mut self) {
        self.is_paused = true;
    }

    /// Undoes a [pause](Self::pause) and grants grace, unless the stall `began` during the last grace:
    /// a disk that is always slow must not keep a dead worker's messages for ever.
    pub fn resume(&mut self, checkpoints: &Checkpoints, began: Tick, now: Tick) {
        if std::mem::take(&mut self.is_paused) && !self.is_in_grace(began) {
            self.grant_grace(checkpoints, began, now);
        }
    }

    /// A pop that is not yet confirmed has reached nobody, so the scanner waits for it.
    pub fn next_due(&self, checkpoints: &Checkpoints) -> Option<(Tick, CheckpointId)> {
        checkpoints.next_due().filter(|&(_, id)| !self.is_paused && checkpoints.is_confirmed(id))
    }

    pub(super) fn revive(&self, topics: &mut Topics, tx: &mut Transaction) {
        let mut seen = 0;
        while seen < SLICE_LEASES
            && let Some((_, id)) = self.next_due(&tx.checkpoints).filter(|&(due, _)| due <= tx.now.tick)
            && let Some(owner) = tx.checkpoints.group_of(id)
        {
            let group = topics.edit_group(tx, owner);
            let revived = group.and_then(|(queues, group)| {
                group.revive(queues, tx, id, |deadline| self.end_of(id, deadline))
            });
            let (count, next) = revived.unwrap_or_default();
            match next {
                Some(next) => tx.checkpoints.insert(id, owner, next),
                None if revived.is_none() => tx.close_checkpoint(id),
                None => {}
            }
            seen += count + CHECKPOINT_LEASES;
        }
    }
}
