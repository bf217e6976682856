//! Keeping counts true with no pop: the background work on a topic's waiting messages.

use std::time::Duration;

use super::{
    Engine, Now,
    catalog::Topic,
    filter::Filter,
    heads::{FILTER_STEPS, Heads, SET_ASIDE},
    log::Log,
    outlook::{Outlook, Prospect},
    troubles::{Chore, Owner},
};
use crate::store::{
    Family, Rows, StoreError,
    keys::{GroupId, LogId, Meta, TopicId},
    rows::Head,
};

/// How soon new messages are looked at. A group that keeps up has popped most of them by then.
pub const LOOK_WITHIN: Duration = Duration::from_secs(1);
/// The wall clock can step while the broker sleeps, so a ttl is waited for in steps of this length.
const LONGEST_SLEEP: Duration = Duration::from_secs(20);
/// About the most messages that one slice looks at. Small in tests, so that the simulator meets it.
pub const SLICE_MESSAGES: usize = if cfg!(test) { 64 } else { 8192 };

/// When to look again, on the wall clock.
type Next = Result<Option<u64>, StoreError>;

impl Engine {
    pub(super) fn look_ahead(&mut self, now: Now) {
        let mut budget = SLICE_MESSAGES;
        while budget > 0
            && let Some(id) = self.looks.due(now.tick)
        {
            let groups = Vec::from_iter(
                self.catalog.topic(id).iter().flat_map(|topic| topic.groups.values().copied()),
            );
            let mut sleep = None;
            let mut note = |next: Next| {
                let next = next.map_or(Some(LONGEST_SLEEP), |at_ms| {
                    Some(
                        Duration::from_millis(at_ms?.saturating_sub(now.wall_ms))
                            .clamp(LOOK_WITHIN, LONGEST_SLEEP),
                    )
                });
                sleep = sleep.into_iter().chain(next).min();
            };
            let next =
                if groups.is_empty() { self.look_without_group(id, &mut budget, now) } else { Ok(None) };
            self.report(Owner::Topic(id), Chore::Counting, &next);
            note(next);
            for group in groups {
                let next = self.look_for_group(group, &mut budget, now);
                self.report(Owner::Group(group), Chore::Counting, &next);
                note(next);
            }
            self.looks
                .set(id, if budget == 0 { Some(now.tick) } else { sleep.map(|sleep| now.tick + sleep) });
            budget = budget.saturating_sub(8);
        }
    }

    fn look_without_group(&mut self, id: TopicId, budget: &mut usize, now: Now) -> Next {
        let Some(topic) = self.catalog.topic_mut(id) else { return Ok(None) };
        let mut next = None;
        for (log, _) in Vec::from_iter(topic.logs(None)) {
            let mut outlook = std::mem::take(&mut topic.extents.entry(log).or_default().outlook);
            let before = outlook.tally();
            let mut scan =
                Scan { rows: &mut self.rows, runs: &mut self.log, topic, log, filter: None, budget };
            let outcome = scan.update(&mut outlook, topic.head(log), now);
            let extent = topic.extents.entry(log).or_default();
            if outlook.tally() != before {
                let head = Head { tally: outlook.tally(), ..extent.head.clone() };
                self.rows.put(Family::Meta, Meta::Head(id, log).key(), &head);
            }
            extent.outlook = outlook;
            next = next.into_iter().chain(outcome?).min();
        }
        Ok(next)
    }

    fn look_for_group(&mut self, id: GroupId, budget: &mut usize, now: Now) -> Next {
        self.count_leftovers(id, budget)?;
        let Some((topic, group)) = self.catalog.get_mut(id) else { return Ok(None) };
        let (mut next, mut has_expired) = (None, false);
        for (log, _) in topic.logs(None) {
            let (mut outlook, from) = group.progress(log).take_outlook();
            let filter = group.filter.as_ref();
            let mut scan = Scan { rows: &mut self.rows, runs: &mut self.log, topic, log, filter, budget };
            let outcome = scan.update(&mut outlook, from, now);
            has_expired |= outlook.expired() > 0;
            group.progress(log).put_outlook(&mut self.rows, outlook);
            next = next.into_iter().chain(outcome?).min();
        }
        let expired_before = group.counts.expired;
        let mut heads = Heads { rows: &mut self.rows, log: &mut self.log, topic, group };
        let outcome = heads.expire_waiting(budget, now).and_then(|first_ms| {
            // Those at the front are passed over for good, so that they hold no room.
            if (has_expired || heads.group.settings.max_age_ms > 0) && *budget > 0 {
                let count = heads.pass_over_first(false, now)?;
                *budget = if count < SET_ASIDE { budget.saturating_sub(count as usize * 4) } else { 0 };
            }
            Ok(next.into_iter().chain(first_ms).chain(heads.next_too_old_ms(now)?).min())
        });
        if group.counts.expired > expired_before {
            self.rouse(id, now.tick);
        }
        outcome
    }
}

impl Heads<'_> {
    /// When to look next for messages that are past the group's `max_age`.
    fn next_too_old_ms(&mut self, now: Now) -> Next {
        let (max_age_ms, counts) = (self.group.settings.max_age_ms, &self.group.counts);
        if max_age_ms == 0 {
            return Ok(None);
        }
        // Each of these may become ready again at any time.
        let mut since_ms =
            (self.group.in_flight + counts.retrying + counts.blocked > 0).then_some(now.wall_ms);
        for (log, _) in self.topic.logs(None) {
            since_ms = since_ms.into_iter().chain(self.of(log)?.map(|head| head.ready_since_ms())).min();
        }
        Ok(since_ms.map(|since_ms| since_ms.saturating_add(max_age_ms + 1)))
    }
}

impl Topic {
    /// It has got a group, which keeps its own.
    pub fn drop_outlooks(&mut self, rows: &mut Rows) {
        for (&log, extent) in &mut self.extents {
            if std::mem::take(&mut extent.outlook).tally().is_some() {
                rows.put(Family::Meta, Meta::Head(self.id, log).key(), &extent.head);
            }
        }
    }
}

/// Reads the labels of one log's messages.
struct Scan<'a> {
    rows: &'a mut Rows,
    runs: &'a mut Log,
    topic: &'a Topic,
    log: LogId,
    filter: Option<&'a Filter>,
    budget: &'a mut usize,
}

impl Scan<'_> {
    /// Brings the outlook on the messages from `from` on up to date, as far as the budget goes.
    fn update(&mut self, outlook: &mut Outlook, from: u64, now: Now) -> Next {
        let tail = self.topic.extents[&self.log].tail;
        let end = if self.filter.is_some() { tail.offset } else { tail.ttls_end.unwrap_or(tail.offset) };
        // What a removed filter had reached holds no ttl, but is on the tally.
        let end = end.max(outlook.end());
        if end <= from {
            *outlook = Outlook::default();
            return Ok(None);
        }
        outlook.prepare(now.wall_ms);
        let reached = self.visit(outlook.scan_from().max(from), end, |offset, prospect| {
            outlook.add(offset, prospect);
            true
        })?;
        outlook.skip_to(reached);
        let next = outlook.expire(now.wall_ms);
        if outlook.expired() + outlook.unmatched() > 0 {
            let first = outlook.wanted_from().max(from);
            self.visit(first, outlook.scan_from(), |offset, prospect| outlook.rule_out(offset, prospect))?;
        }
        Ok(next)
    }

    /// Goes on while `visit` says so and the budget lasts. Gives the first offset that it has not got past.
    fn visit(
        &mut self,
        mut offset: u64,
        end: u64,
        mut visit: impl FnMut(u64, Prospect) -> bool,
    ) -> Result<u64, StoreError> {
        while offset < end && *self.budget > 0 {
            // Damaged messages count as ready until a pop finds them so.
            let Some((first, run)) =
                self.runs.first_readable(self.rows, self.topic, self.log, offset..end)?
            else {
                return Ok(end);
            };
            for offset in first..run.id.end.min(end) {
                let (ready_at_ms, ttl_ms) = (run.entry(offset).ready_at_ms, run.steering(offset)?.ttl_ms);
                let (prospect, steps) = Prospect::of(&run, offset, ready_at_ms, ttl_ms, self.filter)?;
                if *self.budget == 0 || !visit(offset, prospect) {
                    return Ok(offset);
                }
                *self.budget = self.budget.saturating_sub(1 + steps / FILTER_STEPS);
            }
            offset = run.id.end.min(end);
        }
        Ok(offset)
    }
}
