//! A group's background work, a slice at a time.

use super::{
    Group,
    cursors::Cursors,
    look_ahead::{LookAhead, Scan},
};
use crate::{
    queues::Queues,
    rows::StoreError,
    transaction::{Task, Transaction},
};

impl Group {
    /// Makes up to `most` retries ready that are due, and says how many.
    pub fn ready_retries(&mut self, tx: &mut Transaction, most: usize) -> Result<usize, StoreError> {
        self.backlog.ready_retries(tx, most)
    }

    /// Does one slice of a task that concerns the group's keys.
    pub fn keep_up_keys(&mut self, tx: &mut Transaction, task: Task) -> Result<(), StoreError> {
        self.backlog.keys.keep_up(tx, task, self.history.has_met_damage())
    }

    /// Whether the group looks at new messages with no pop, to sort them or to count those that it will pass over.
    pub fn looks_ahead(&self, queues_have_ttls: bool) -> bool {
        let settings = &self.config.settings;
        queues_have_ttls
            || self.config.filter.is_some()
            || settings.max_age_ms > 0
            || settings.fair
            || self.backlog.cursors.has_dropped()
    }

    /// Keeps the counts true with no pop, and sorts the messages of a fair group, while `budget` lasts.
    /// Says when on the wall clock to look again.
    pub fn look_ahead(
        &mut self,
        queues: &Queues,
        tx: &mut Transaction,
        budget: &mut usize,
    ) -> Result<Option<u64>, StoreError> {
        self.count_seek(queues, tx, budget)?;
        if *budget > 0 {
            let (count, is_cut_short) = self.select(queues, tx, |selector| selector.sort_ahead())?;
            *budget = if is_cut_short { 0 } else { budget.saturating_sub(count as usize) };
        }
        let has_dropped = self.backlog.cursors.has_dropped();
        let (mut next_ms, mut has_expired, cursors) = (None, false, &mut self.backlog.cursors);
        let drops_of = has_dropped.then_some(self.id);
        let mut scan = Scan { queues, drops_of, filter: self.config.filter.as_deref(), budget };
        for (partition, _) in queues.partitions(None) {
            let from = cursors.offset(partition);
            if from < scan.end(partition) || cursors.tallied().contains(&partition) {
                let expired = |cursors: &Cursors| cursors.look_ahead(partition).map_or(0, LookAhead::expired);
                let before = expired(cursors);
                let at_ms = cursors
                    .edit_look_ahead(partition, |ahead| ahead.update(tx, &mut scan, partition, from))?;
                has_expired |= expired(cursors) > 0;
                // The tally does not know which messages those are.
                if expired(cursors) > before {
                    tx.endings.wake_all(self.id.topic);
                }
                next_ms = next_ms.into_iter().chain(at_ms).min();
            }
        }

        let (has_max_age, most) = (self.config.settings.max_age_ms > 0, tx.bounds.passed_per_pop);
        let (first_ttl_ms, parked_since_ms) = self.select(queues, tx, |selector| {
            let first_ttl_ms = selector.expire_waiting(budget)?;
            // The expired and dropped messages at the fronts are passed over for good, so that they hold no room.
            if (has_expired || has_max_age || has_dropped) && *budget > 0 {
                let count = selector.pass_over_fronts(false)?;
                *budget = if count < most { budget.saturating_sub(count as usize * 4) } else { 0 };
            }
            Ok::<_, StoreError>((
                first_ttl_ms,
                if has_max_age { selector.expire_parked(budget)? } else { None },
            ))
        })?;
        let too_old_ms = if has_max_age { self.next_too_old_ms(queues, tx, parked_since_ms)? } else { None };
        Ok([next_ms, first_ttl_ms, too_old_ms].into_iter().flatten().min())
    }

    /// Says when to look next for messages that are past the group's `max_age`.
    fn next_too_old_ms(
        &self,
        queues: &Queues,
        tx: &mut Transaction,
        parked_since_ms: Option<u64>,
    ) -> Result<Option<u64>, StoreError> {
        // Each of these may become ready again at any time.
        let may_return = self.leases.count() + self.backlog.retries.count() + self.backlog.keys.parked();
        let mut since_ms = parked_since_ms.or((may_return > 0).then_some(tx.now.wall_ms));
        for (partition, _) in queues.partitions(None) {
            let front = self.backlog.front(queues, tx, partition)?;
            since_ms =
                since_ms.into_iter().chain(front.map(|front| front.ready_at_ms(front.range.offset))).min();
        }
        Ok(since_ms.map(|since_ms| since_ms.saturating_add(self.config.settings.max_age_ms + 1)))
    }

    /// Passes over the first messages that the filter refuses, with no pop, and says how many it looked at.
    pub fn skip_unmatched(&mut self, queues: &Queues, tx: &mut Transaction) -> Result<u32, StoreError> {
        self.select(queues, tx, |selector| selector.pass_over_fronts(true))
    }
}
