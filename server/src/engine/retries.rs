//! Messages that wait for their next attempt. They wait on disk, and use no in-flight slot.

use std::time::Duration;

use popq_protocol::wire::{self, Refusal, reply::Answer};

use super::{
    Engine, Now, Tick,
    catalog::Group,
    receipt::mix,
    settings::group_info,
    troubles::{Chore, Owner},
};
use crate::store::{
    Rows, StoreError,
    keys::{self, GroupId},
    rows::{self, Aside, Retry, Span, Waits},
};

/// The most retries that one slice makes ready.
const SLICE_RETRIES: usize = 4096;

/// How long a message waits after its attempt has failed: the least backoff, doubled for each
/// earlier attempt, give or take a quarter, and always within the group's bounds.
pub fn backoff(group: &rows::Group, failed: Span, epoch: u64) -> Duration {
    let (least, most) = (group.backoff_min_ms, group.backoff_max_ms);
    let middle = least.max(1).saturating_mul(2u64.saturating_pow(failed.attempt.saturating_sub(1))).min(most);
    let (from, to) = ((middle - middle / 4).max(least), (middle + middle / 4).min(most));
    let jitter =
        mix(mix(epoch ^ failed.offset) ^ (u64::from(failed.queue) << 32 | u64::from(failed.attempt)));
    Duration::from_millis(from + jitter % (to - from + 1))
}

impl Group {
    /// The caller saves the counts, and sets the alarm.
    pub fn retry_at(&mut self, rows: &mut Rows, span: Span, due: Tick, error: &str) {
        let retry =
            Retry { span, round: self.counts.retry_round, due_us: due.as_micros(), error: error.to_owned() };
        let aside = Aside { round: retry.round, due_us: retry.due_us, ..Waits::ForRetry.into() };
        self.progress(span.log()).set_aside(rows, span.offset, aside);
        self.retries.push(
            rows,
            keys::retry(self.id, retry.round, retry.due_us, span.log(), span.offset),
            retry,
        );
        self.counts.retrying += 1;
    }
}

impl Engine {
    /// One write, however many wait: they now belong to an earlier round.
    pub(super) fn retry_now(&mut self, of: &wire::RetryNow, now: Now) -> Result<Answer, Refusal> {
        let id = self.catalog.group_named(&of.topic, Some(&of.group))?;
        let (_, group) = self.catalog.get_mut(id).expect("it was just found");
        let info = group_info(&of.topic, &group.settings);
        group.counts.retry_round += 1;
        group.save_counts(&mut self.rows);
        self.ready_retries_of(id, now.tick, SLICE_RETRIES);
        Ok(Answer::Groups(wire::Groups { groups: vec![info] }))
    }

    pub(super) fn ready_retries(&mut self, now: Tick) {
        let mut budget = SLICE_RETRIES;
        while budget > 0
            && let Some(id) = self.retries.due(now)
        {
            budget -= self.ready_retries_of(id, now, budget).max(1);
        }
    }

    /// Says how many it made ready.
    fn ready_retries_of(&mut self, id: GroupId, now: Tick, most: usize) -> usize {
        let mut ready = Vec::new();
        let next = self.catalog.get_mut(id).map_or(Ok(None), |(_, group)| {
            let next = take_due(group, &mut self.rows, now, most, &mut ready);
            if !ready.is_empty() {
                group.counts.retrying -= ready.len() as u64;
                group.give_back(&mut self.rows, ready.clone());
                group.save_counts(&mut self.rows);
            }
            next
        });
        self.report(Owner::Group(id), Chore::Retrying, &next);
        self.retries.set(id, next.unwrap_or(Some(now + Duration::from_secs(10))));
        self.rouse(id, now);
        ready.len()
    }
}

/// Gives the time of the next that is left. If that is due, it is `now`, so that groups take turns.
fn take_due(
    group: &mut Group,
    rows: &mut Rows,
    now: Tick,
    most: usize,
    due: &mut Vec<Span>,
) -> Result<Option<Tick>, StoreError> {
    while let Some(retry) = group.retries.first(rows)? {
        let at = if retry.round < group.counts.retry_round {
            now
        } else {
            Tick::from_micros(retry.due_us).max(now)
        };
        if at > now || due.len() == most {
            return Ok(Some(at));
        }
        if let Some(Retry { span, .. }) = group.retries.pop_first(rows) {
            group.progress(span.log()).take_from_aside(rows, span.offset);
            due.push(span);
        }
    }
    Ok(None)
}
