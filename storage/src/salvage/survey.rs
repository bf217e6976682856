//! Finding out what a store holds, and what of that is intact.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use popq_engine::rows::{
    Family, PartitionId, Rows, Store, StoreError, TopicId,
    catalog::{Catalog, StoredTopic},
    checksum,
    chunks::{self, Chunk, ChunkId},
    deferred::{self, DeferredMessage, DeferredState},
    gaps::{self, Gap},
    meta::{LostOffsets, PartitionEnd, PartitionStart},
    shards, whole_family,
};

use super::intact::for_each_intact;

/// These families say together where each group is, so they are copied all or not at all.
pub const PROGRESS: [Family; 5] =
    [Family::Checkpoints, Family::Acks, Family::Retries, Family::Keys, Family::Dead];

/// Something that is wrong with a store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What is wrong, and what is lost by it, for people.
    pub problem: String,
    /// The topic that has lost messages, if that is what is wrong.
    pub topic: Option<String>,
    /// Their queue, their priority and their offsets, if they were in a queue.
    pub place: Option<(u32, u8, Range<u64>)>,
}

impl From<String> for Finding {
    fn from(problem: String) -> Self {
        Self { problem, ..Default::default() }
    }
}

pub struct Survey {
    pub(super) rows: Rows,
    /// The partitions in here are as far as they can be kept.
    pub(super) catalog: Catalog,
    pub(super) has_progress: bool,
    pub findings: Vec<Finding>,
    /// How many messages are intact.
    pub messages: u64,
}

impl Survey {
    /// Reads every row. It fails if the topics and groups themselves cannot be read.
    pub fn of(store: Arc<dyn Store>, is_consistent: bool) -> Result<Self, StoreError> {
        let rows = Rows::new(store);
        let mut catalog = Catalog::read(&rows)?;
        let topics = std::mem::take(&mut catalog.topics);
        let mut survey =
            Self { rows, catalog, has_progress: is_consistent, findings: Vec::new(), messages: 0 };
        survey.check_families()?;
        let by_name = BTreeMap::from_iter(
            topics.into_iter().map(|(id, topic)| (topic.settings.name.clone(), (id, topic))),
        );
        for (id, mut topic) in by_name.into_values() {
            for (&partition, of) in &mut topic.partitions {
                survey.check_partition(id, &topic.settings.name, partition, &mut of.start, &mut of.end)?;
            }
            survey.check_deferred_and_copies(id, &topic)?;
            survey.catalog.topics.insert(id, topic);
        }
        survey.check_outbox()?;
        Ok(survey)
    }

    fn check_outbox(&mut self) -> Result<(), StoreError> {
        for route in &self.catalog.routes {
            if let Some(error) =
                for_each_intact(&self.rows, shards::parcels(route).into_raw(), |_, _| Ok(()))?
            {
                let topic = &route.topic;
                self.findings
                    .push(format!("messages on their way to topic {topic:?} cannot be read: {error}").into());
            }
        }
        Ok(())
    }

    fn check_families(&mut self) -> Result<(), StoreError> {
        for family in PROGRESS.into_iter().chain([Family::Index]) {
            if let Err(error) = self.rows.for_each_raw(family, whole_family(), |_, _| Ok(())) {
                self.has_progress &= family == Family::Index;
                let effect = if family == Family::Index { "; look-ups may miss messages" } else { "" };
                self.findings.push(format!("`{}` cannot be read: {error}{effect}", family.name()).into());
            }
        }
        if !self.has_progress {
            let problem = "where the groups were is not certain: after a salvage each starts again at the oldest message, \
                           without its dead letters, drops, barriers, done marks and dedup ids";
            self.findings.push(problem.to_owned().into());
        }
        if let Some(error) = for_each_intact(&self.rows, (Family::Timers, whole_family()), |_, _| Ok(()))? {
            self.findings.push(
                format!("`timers` cannot be read: {error}; scheduled messages may not fall due, and schedules may be lost").into(),
            );
        }
        Ok(())
    }

    /// Notes in `start` what is lost of the partition, and in `end` how far its chunks reach.
    fn check_partition(
        &mut self,
        topic: TopicId,
        name: &str,
        partition: PartitionId,
        start: &mut PartitionStart,
        end: &mut PartitionEnd,
    ) -> Result<(), StoreError> {
        let (mut offset, mut lost) = (start.offset, Vec::<(LostOffsets, StoreError)>::new());
        let (gaps_end, mut next_gap) = (std::mem::take(&mut start.gaps).end, None::<Gap>);
        loop {
            if offset < gaps_end && next_gap.is_none_or(|gap| gap.end <= offset) {
                next_gap = gaps::after(&self.rows, topic, partition, offset, 1)?.pop();
            }
            if let Some(gap) = next_gap.take_if(|gap| gap.start == offset) {
                start.gaps.add(gap);
                offset = gap.end;
                continue;
            }
            let (next, fault) =
                match Chunk::first_from(&self.rows, ChunkId::new(topic, partition, offset + 1)) {
                    Ok(Some(chunk)) if chunk.offsets().start == offset => {
                        // If the families are not as of one commit, chunks may lie past the end.
                        if chunk.id.end > end.offset {
                            (end.offset, end.bytes, end.ttls_end) =
                                (chunk.id.end, chunk.partition_bytes, None);
                        }
                        (chunk.id.end, check_bodies(&self.rows, &chunk).err())
                    }
                    _ if offset >= end.offset => break,
                    other => {
                        let gap_start = next_gap.map(|gap| gap.start).filter(|&start| start > offset);
                        let suspect = offset..gap_start.unwrap_or(end.offset);
                        let next = chunks::unreadable_until(&self.rows, topic, partition, suspect)?;
                        (next.max(offset + 1), Some(other.err().unwrap_or_else(chunks::missing)))
                    }
                };
            match (fault, lost.last_mut()) {
                (None, _) => self.messages += next - offset,
                (Some(_), Some((last, _))) if last.end == offset => last.end = next,
                (Some(fault), _) => lost.push((LostOffsets { start: offset, end: next }, fault)),
            }
            offset = next;
        }
        for (offsets, fault) in lost.iter().filter(|(offsets, _)| !start.lost.contains(offsets)) {
            let offsets = offsets.start..offsets.end;
            self.findings.push(Finding {
                problem: chunks::locate_damage(fault.clone(), name, partition, offsets.clone()).to_string(),
                topic: Some(name.into()),
                place: Some((partition.queue.0.into(), partition.priority, offsets)),
            });
        }
        (start.lost, start.tally) = (lost.into_iter().map(|(offsets, _)| offsets).collect(), None);
        Ok(())
    }

    fn check_deferred_and_copies(&mut self, id: TopicId, topic: &StoredTopic) -> Result<(), StoreError> {
        let (name, counts, mut readable) = (&topic.settings.name, topic.deferred.unwrap_or_default(), 0);
        let lost = |problem| Finding { problem, topic: Some(name.clone()), place: None };
        for_each_deferred(&self.rows, id, |_, _, _| {
            readable += 1;
            Ok(())
        })?;
        if let missing @ 1.. = (counts.scheduled + counts.held).saturating_sub(readable) {
            self.findings
                .push(lost(format!("topic {name:?}: {missing} scheduled or held message(s) cannot be read")));
        }
        self.messages += readable;
        for (&id, group) in &topic.groups {
            let mut mismatch = None;
            let mut unread = None;
            for rows in chunks::copies(id) {
                let (family, range) = rows.into_raw();
                let damage = for_each_intact(&self.rows, (family, range), |key, value| {
                    if family == Family::Messages {
                        mismatch = mismatch.take().or(checksum::verified(key, &value).err());
                    }
                    Ok(())
                })?;
                unread = unread.or(damage);
            }
            let group = &group.settings.name;
            self.findings.extend(unread.or(mismatch).map(|error| {
                lost(format!(
                    "topic {name:?}: some old dead letters of group {group:?} cannot be read, and `dead list` marks them: {error}"
                ))
            }));
        }
        Ok(())
    }
}

fn check_bodies(rows: &Rows, chunk: &Chunk) -> Result<(), StoreError> {
    let bodies = chunk.read_bodies(rows)?.ok_or_else(chunks::missing)?;
    chunk.offsets().try_for_each(|offset| {
        match chunk.origin(offset).and(chunk.message(offset, &bodies))?.is_intact() {
            true => Ok(()),
            false => Err(StoreError::Damaged("a body does not match its producer's checksum".into())),
        }
    })
}

/// Visits the topic's deferred messages that are intact.
pub fn for_each_deferred(
    rows: &Rows,
    topic: TopicId,
    mut visit: impl FnMut(u64, DeferredState, DeferredMessage) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    let states = deferred::states_from(topic, 0);
    let visited = for_each_intact(rows, states.clone().into_raw(), |key, value| {
        let Ok((key, state)) = states.decode(key, value) else { return Ok(()) };
        match deferred::read_message(rows, topic, key.number()) {
            Ok(Some(found)) if found.message.is_intact() => {
                visit(key.number(), DeferredState { bytes: found.message.view().size(), ..state }, found)
            }
            _ => Ok(()),
        }
    });
    visited.map(drop)
}
