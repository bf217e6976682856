//! Putting a group somewhere else in its topic.

use std::{collections::BTreeMap, ops::Range};

use popq_protocol::wire::{self, Code, Refusal, reply::Answer};

use super::{
    Engine, Now,
    catalog::{Group, Topic},
    clock_steps,
    look_ahead::SLICE_MESSAGES,
    settings::group_info,
};
use crate::store::{
    Family, Rows, StoreError,
    keys::{self, GroupId, LogId, TopicId},
    rows::Span,
};

impl Engine {
    /// Per log, the offset at `position`.
    pub(super) fn offsets_at(
        &mut self,
        topic: TopicId,
        position: wire::Position,
    ) -> Result<BTreeMap<LogId, u64>, StoreError> {
        let (time_ms, mut stretch) = (position.at_ms(), 0..u64::MAX);
        if time_ms > 0 {
            self.log.close_runs(&mut self.rows);
            stretch = clock_steps::stretch_reaching(&self.rows, topic, time_ms)?;
        }
        let is_before =
            |turn, ready_at_ms| turn < stretch.start || (turn < stretch.end && ready_at_ms < time_ms);
        let topic = self.catalog.topic_mut(topic).expect("the caller has found it");
        let mut offsets = BTreeMap::new();
        for (log, tail) in topic.logs(None) {
            let (mut least, mut most) = (position.at_ms.map_or(tail, |_| topic.head(log)), tail);
            while least < most && time_ms > 0 {
                let middle = least.midpoint(most);
                match self.log.first_readable(&mut self.rows, topic, log, middle..most)? {
                    Some((offset, run))
                        if is_before(run.entry(offset).turn, run.entry(offset).ready_at_ms) =>
                    {
                        least = offset + 1
                    }
                    _ => most = middle,
                }
            }
            offsets.insert(log, least);
        }
        Ok(offsets)
    }

    /// Its old checkpoints stay until their deadlines, but are void. Its dead letters stay.
    ///
    /// It takes effect at once. Of the waiting messages that it passes over it counts one slice, and
    /// leaves the rest to the background.
    pub(super) fn seek(&mut self, seek: &wire::Seek, now: Now) -> Result<Answer, Refusal> {
        let position = seek.to.ok_or_else(|| Refusal::new(Code::Invalid, "a seek must say where to"))?;
        let id = self.catalog.group_named(&seek.topic, Some(&seek.group))?;
        let (targets, unfinished) = (self.offsets_at(id.topic, position)?, self.first_unfinished(id)?);
        let (topic, group) = self.catalog.get_mut(id).expect("it was just found");
        group.check_no_seek_is_counting()?;
        let mut plans = Vec::new();
        for (&log, &to) in &targets {
            plans.push((
                log,
                group.progress(log).plan_seek(&self.rows, unfinished[&log], topic.head(log), to)?,
            ));
        }

        let leased = self.leases.of_group(group).flat_map(|checkpoint| checkpoint.held());
        for span in leased.map(|(_, lease)| lease.span).filter(|span| span.offset < targets[&span.log()]) {
            group.skip(&mut self.rows, topic, span.log(), span.offset..span.end(), topic.head(span.log()));
        }
        for (log, plan) in plans {
            plan.passed
                .iter()
                .for_each(|passed| group.skip(&mut self.rows, topic, log, passed.clone(), plan.head));
            // What `stats` has shown as expired stays so, unless some of it is to be counted again.
            let outlook = group.progress(log).outlook();
            let expired = if outlook.end() <= plan.to { outlook.expired() } else { 0 };
            group.counts.skipped = group.counts.skipped.saturating_sub(expired);
            group.counts.expired += expired;
            if group.counts.has_removed_letters && plan.to < topic.tail(log) {
                let [start, end] = [plan.to, u64::MAX].map(|offset| keys::removed_letter(id, log, offset));
                self.rows.delete_range(Family::Dead, start..end);
            }
            group.progress(log).seek(&mut self.rows, plan);
        }
        self.rows.note_freed(64 * (group.counts.blocked + group.counts.retrying));
        for prefix in [keys::retries, keys::all_redrives, keys::all_parked, keys::expiries] {
            self.rows.delete_prefix(Family::Retries, prefix(id));
        }
        self.rows.delete_prefix(Family::Keys, keys::group_keys(id));
        group.start_afresh(self.state.next_checkpoint);
        group.save_counts(&mut self.rows);
        let info = group_info(&seek.topic, &group.settings);
        // If this fails, the next look ahead tries again and reports it.
        let _ = self.count_leftovers(id, &mut { SLICE_MESSAGES });
        self.looks.no_later_than(id.topic, now.tick);
        self.retries.set(id, None);
        self.rouse(id, now.tick);
        Ok(Answer::Groups(wire::Groups { groups: vec![info] }))
    }

    /// Counts the waiting messages that the group's last seek has passed over, while `budget` lasts.
    pub(super) fn count_leftovers(&mut self, id: GroupId, budget: &mut usize) -> Result<(), StoreError> {
        let Some((topic, group)) = self.catalog.get_mut(id) else { return Ok(()) };
        for (log, _) in topic.logs(None) {
            if *budget > 0 && group.progress(log).has_leftovers() {
                let (passed, head) = group.progress(log).count_leftovers(&mut self.rows, *budget)?;
                *budget -= passed.len();
                passed.into_iter().for_each(|offsets| group.skip(&mut self.rows, topic, log, offsets, head));
                group.save_counts(&mut self.rows);
            }
        }
        Ok(())
    }
}

impl Group {
    /// Another seek or a redrive could put messages among the rows that are still to be counted.
    pub fn check_no_seek_is_counting(&mut self) -> Result<(), Refusal> {
        match self.all_progress().any(|progress| progress.has_leftovers()) {
            true => Err(Refusal::new(
                Code::Unavailable,
                "the group's last seek still counts what it has passed over",
            )),
            false => Ok(()),
        }
    }

    /// A seek passes over these unfinished messages. Those before `head` were redriven from copies.
    fn skip(&mut self, rows: &mut Rows, topic: &Topic, log: LogId, offsets: Range<u64>, head: u64) {
        self.counts.skipped += offsets.end - offsets.start;
        (offsets.start..offsets.end.min(head))
            .for_each(|offset| self.drop_copy(rows, topic, Span::new(log, offset, 1)));
    }
}
