//! Counts per group. All are kept as they change, so reading them scans nothing.

use popq_protocol::{
    limits,
    wire::{self, Refusal, reply::Answer},
};

use super::{
    Engine, Now,
    heads::{FILTER_STEPS, Heads},
    rights::{Caller, Right},
};
use crate::store::{
    StoreError,
    keys::{GroupId, LogId, TopicId},
    rows::Span,
};

/// A page ends with the topic that brings it to this many queues, whose heads may have to be read.
const PAGE_QUEUES: usize = 256;
/// After a change of filter, this many of a group's messages that are ready again are held against it.
const MOST_FILTERED_AGAIN: usize = 4096;

impl Engine {
    pub(super) fn stats(
        &mut self,
        stats: &wire::Stats,
        caller: &Caller,
        now: Now,
    ) -> Result<Answer, Refusal> {
        stats.group.as_deref().map(|group| limits::name("group", group)).transpose()?;
        let mut page = wire::StatsPage::default();
        let mut lines: Vec<(TopicId, Option<GroupId>)> = Vec::new();
        let topics: Box<dyn Iterator<Item = _>> = match &stats.topic {
            Some(name) => {
                let topic = self.catalog.topic_named(name)?;
                stats.group.as_deref().map(|group| topic.group_named(group)).transpose()?;
                Box::new([topic].into_iter())
            }
            None => Box::new(self.catalog.topics_after(stats.after.as_deref().unwrap_or_default())),
        };
        let mut queues = 0;
        for topic in topics {
            let before = lines.len();
            match &stats.group {
                _ if !caller.may(Right::Monitor, &topic.settings.name) => continue,
                Some(name) => lines.extend(topic.groups.get(name).map(|&group| (topic.id, Some(group)))),
                None if topic.groups.is_empty() => lines.push((topic.id, None)),
                None => lines.extend(topic.groups.values().map(|&group| (topic.id, Some(group)))),
            }
            queues += 1 + (lines.len() - before) * topic.extents.len().max(1);
            if queues >= PAGE_QUEUES && stats.topic.is_none() {
                page.next = Some(topic.settings.name.clone());
                break;
            }
        }
        let mut holders = std::collections::BTreeMap::new();
        for (topic, group) in lines {
            let holder = *holders.entry(topic).or_insert_with(|| self.oldest_holder(topic));
            page.groups.extend(match group {
                Some(group) => self.group_stats(group, holder == Some(group), now),
                None => self.topic_stats(topic, now),
            });
        }
        Ok(Answer::StatsPage(page))
    }

    fn group_stats(&mut self, id: GroupId, holds_oldest: bool, now: Now) -> Option<wire::GroupStats> {
        let (topic, group) = self.catalog.get_mut(id)?;
        let mut heads = Heads { rows: &mut self.rows, log: &mut self.log, topic, group };
        let (mut ready_at_ms, mut budget) = (Vec::new(), MOST_FILTERED_AGAIN);
        let (mut ready, mut unmatched, mut expired) = (0, 0, 0);
        for (log, tail) in topic.logs(None) {
            // The counts are wanted most when something is damaged. A pop reports it.
            let unmatched_again = heads.unmatched_again(log, &mut budget).unwrap_or(0);
            let progress = heads.group.progress(log);
            let (unmatched_here, expired_here) =
                (progress.outlook().unmatched() + unmatched_again, progress.outlook().expired());
            let ready_here = progress.ready(tail).saturating_sub(unmatched_here + expired_here);
            if ready_here > 0 {
                ready_at_ms.extend(heads.ready_since_ms(log).ok().flatten());
            }
            (ready, unmatched, expired) =
                (ready + ready_here, unmatched + unmatched_here, expired + expired_here);
        }
        Some(wire::GroupStats {
            topic: topic.settings.name.clone(),
            group: Some(group.settings.name.clone()),
            ready,
            unmatched,
            stuck: self.troubles.of(topic.id, Some(id)),
            blocked: group.counts.blocked,
            scheduled: topic.pending.counts().scheduled,
            held: topic.pending.counts().held,
            skipped: group.counts.skipped,
            expired: group.counts.expired + expired,
            damaged: group.counts.damaged,
            topic_bytes: topic.bytes(),
            holds_oldest,
            in_flight: group.in_flight,
            retrying: group.counts.retrying,
            dead: group.counts.dead,
            paused: group.settings.paused,
            acked: group.counts.acked,
            revived: group.counts.revived,
            sent: topic.sent(),
            popped: group.counts.popped,
            failed: group.counts.failed,
            max_in_flight: group.settings.max_in_flight,
            waiting: self.waiters.count(id),
            oldest_ready_age_ms: oldest_age_ms(&ready_at_ms, now),
        })
    }

    /// Without a group, every message within its ttl is ready for the first one.
    fn topic_stats(&mut self, id: TopicId, now: Now) -> Option<wire::GroupStats> {
        let topic = self.catalog.topic_mut(id)?;
        let mut ready_at_ms = Vec::new();
        let expired: u64 = topic.extents.values().map(|extent| extent.outlook.expired()).sum();
        for (log, head) in topic
            .extents
            .iter()
            .map(|(&log, extent)| (log, extent.head.offset.max(extent.outlook.wanted_from())))
            .filter(|&(log, head)| head < topic.tail(log))
        {
            let run = self.log.run_of(&mut self.rows, topic, Span::new(log, head, 1));
            ready_at_ms.extend(run.ok().map(|run| run.entry(head).ready_at_ms));
        }
        Some(wire::GroupStats {
            topic: topic.settings.name.clone(),
            ready: topic.messages().saturating_sub(expired),
            expired,
            stuck: self.troubles.of(id, None),
            sent: topic.sent(),
            topic_bytes: topic.bytes(),
            scheduled: topic.pending.counts().scheduled,
            held: topic.pending.counts().held,
            oldest_ready_age_ms: oldest_age_ms(&ready_at_ms, now).filter(|_| topic.messages() > expired),
            ..Default::default()
        })
    }
}

impl Heads<'_> {
    /// When the log's first message that will be delivered became ready.
    fn ready_since_ms(&mut self, log: LogId) -> Result<Option<u64>, StoreError> {
        let Some(head) = self.of(log)? else { return Ok(None) };
        let progress = self.group.progress(log);
        let wanted_from = progress.outlook().wanted_from();
        if !head.is_unexamined() || wanted_from <= progress.cursor() {
            return Ok(Some(head.ready_since_ms()));
        }
        let redriven = progress.first_redriven(self.rows)?.map(|redrive| redrive.at_ms);
        let first = self.log.first_readable(self.rows, self.topic, log, wanted_from..self.topic.tail(log))?;
        Ok(first.map(|(offset, run)| run.entry(offset).ready_at_ms).into_iter().chain(redriven).min())
    }

    /// How many of the log's messages that passed an earlier filter and are ready again fail the present one.
    fn unmatched_again(&mut self, log: LogId, budget: &mut usize) -> Result<u64, StoreError> {
        if !self.group.counts.filter_changed || self.group.filter.is_none() {
            return Ok(0);
        }
        let (spans, mut count) = (self.group.progress(log).ready_again(self.rows, *budget)?, 0);
        for span in spans.into_iter().flat_map(Span::singles) {
            if *budget == 0 {
                break;
            }
            let labels = self.log.run_for(self.rows, self.topic, self.group.id, span)?.labels(span.offset)?;
            let Some(filter) = &self.group.filter else { break };
            count += u64::from(!filter.accepts(&labels));
            *budget = budget.saturating_sub(1 + filter.effort(&labels) / FILTER_STEPS);
        }
        Ok(count)
    }
}

fn oldest_age_ms(ready_at_ms: &[u64], now: Now) -> Option<u64> {
    ready_at_ms.iter().min().map(|&oldest| now.wall_ms.saturating_sub(oldest))
}
