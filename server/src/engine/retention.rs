//! Trimming logs, and keeping topics and the disk within their bounds.
//!
//! A log is trimmed from its head, a run at a time, up to the first message that any group has not
//! finished. A dead letter holds nothing up: its group gets a copy of that one message.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytesize::ByteSize;
use popq_protocol::wire::{self, Code, Refusal};

use super::{
    Engine, Now, Run, Tick, clock_steps,
    heads::Heads,
    index,
    log::Arrival,
    run::{self, OpenRun},
    troubles::{Chore, Owner},
};
use crate::store::{
    Family, Rows, Space, StoreError,
    keys::{self, GroupId, LogId, Meta, RunId, TopicId},
    rows::{Span, Tail},
};

/// About the most rows that one slice reads and writes, and the most bytes that it copies.
const SLICE_ROWS: usize = if cfg!(test) { 32 } else { 8192 };
const SLICE_BYTES: usize = 4 << 20;
/// What reading one header or trimming one run counts for.
const RUN_ROWS: usize = 8;

/// The first run of a log that can be read.
struct First {
    run: Arc<Run>,
    /// Before it if there is damage, which goes with it.
    from: u64,
}

impl Engine {
    pub fn set_space(&mut self, space: Space, now: Tick) {
        self.space = space;
        if space.shed_bytes > 0 {
            let holding = self.catalog.topics_after("").filter(|topic| topic.messages() > 0);
            holding.for_each(|topic| self.trims.no_later_than(topic.id, now));
        }
    }

    /// Refuses sends that the disk or a topic has no room for, once finished messages have made what room they can.
    pub(super) fn make_room(&mut self, sends: &[&wire::Send], now: Now) -> Result<(), Refusal> {
        let mut by_topic = BTreeMap::<&str, u64>::new();
        for send in sends {
            *by_topic.entry(&send.topic).or_default() +=
                send.batch().iter().map(|message| run::size(&message)).sum::<u64>();
        }
        // They are written to the write-ahead log, and again to a table.
        let on_disk = 2 * by_topic.values().sum::<u64>();
        if on_disk > self.space.room_bytes {
            let message = "the broker's disk is nearly full; sends resume when there is room, and pops and settles go on";
            return Err(Refusal::new(Code::NoRoom, message));
        }
        for (name, bytes) in by_topic {
            let Some(topic) = self.catalog.find_topic(name).filter(|topic| topic.excess_bytes(bytes) > 0)
            else {
                continue;
            };
            let (id, max_bytes) = (topic.id, topic.settings.max_bytes);
            // More than is needed, so that the next sends find room at once.
            let (wanted, mut effort) = (topic.excess_bytes(bytes) + max_bytes / 16, 0);
            if bytes <= max_bytes {
                self.trim(id, wanted, &mut effort, now)?;
            }
            match self.catalog.topic_named(name)?.excess_bytes(bytes) {
                0 => {}
                _ if effort >= SLICE_ROWS => {
                    return Err(Refusal::new(Code::Unavailable, "the topic is being trimmed"));
                }
                _ => return Err(self.topic_is_full(name, bytes)?),
            }
        }
        self.space.room_bytes -= on_disk;
        Ok(())
    }

    fn topic_is_full(&mut self, name: &str, bytes: u64) -> Result<Refusal, Refusal> {
        let holder = self.oldest_holder(self.catalog.topic_named(name)?.id);
        let topic = self.catalog.topic_named(name)?;
        let reason = match holder.and_then(|group| self.catalog.get(group)) {
            _ if bytes > topic.settings.max_bytes => "the send alone is larger than that".to_owned(),
            Some((_, group)) => {
                format!("group {:?} has not finished its oldest messages", group.settings.name)
            }
            None if topic.groups.is_empty() => "it has no group, so it keeps everything".to_owned(),
            None => "its messages are scheduled or held".to_owned(),
        };
        let [holds, limit, bytes] = [topic.bytes(), topic.settings.max_bytes, bytes].map(ByteSize);
        let message = format!(
            "topic {name:?} is full: it holds {holds}, the send has {bytes}, and max_bytes is {limit}; {reason}"
        );
        Ok(Refusal::new(Code::NoRoom, message))
    }

    /// The group that needs the topic's oldest message, if any needs one that can be read.
    pub(super) fn oldest_holder(&mut self, topic: TopicId) -> Option<GroupId> {
        let mut oldest: Option<(u64, GroupId)> = None;
        for (log, (offset, group)) in self.first_needed(topic).ok()? {
            let topic = self.catalog.topic_mut(topic)?;
            if offset < topic.tail(log)
                && let Ok(run) = self.log.run_for(&mut self.rows, topic, group, Span::new(log, offset, 1))
            {
                oldest = oldest.into_iter().chain([(run.entry(offset).turn, group)]).min();
            }
        }
        oldest.map(|(_, group)| group)
    }

    /// Per log, the first message that some group has not finished, and that group. Empty without groups.
    fn first_needed(&mut self, topic: TopicId) -> Result<BTreeMap<LogId, (u64, GroupId)>, StoreError> {
        let groups: Vec<_> = self
            .catalog
            .topic_mut(topic)
            .into_iter()
            .flat_map(|topic| topic.groups.values().copied())
            .collect();
        let mut first = BTreeMap::new();
        for group in groups {
            for (log, offset) in self.first_unfinished(group)? {
                let least = first.entry(log).or_insert((offset, group));
                *least = (offset, group).min(*least);
            }
        }
        Ok(first)
    }

    /// Per log. Dead letters count as finished.
    pub(super) fn first_unfinished(&mut self, id: GroupId) -> Result<BTreeMap<LogId, u64>, StoreError> {
        let mut first = BTreeMap::new();
        let Some((topic, group)) = self.catalog.get_mut(id) else { return Ok(first) };
        for (log, _) in topic.logs(None) {
            first.insert(log, group.progress(log).first_unfinished(&self.rows)?);
        }
        for (_, lease) in self.leases.of_group(group).flat_map(|checkpoint| checkpoint.held()) {
            first.entry(lease.span.log()).and_modify(|first| *first = lease.span.offset.min(*first));
        }
        Ok(first)
    }

    /// Sees that the topic is looked at again, if it has messages.
    pub(super) fn trim_later(&mut self, id: TopicId, now: Tick) {
        if let Some(topic) = self.catalog.topic_mut(id).filter(|topic| topic.logs(None).next().is_some()) {
            let pause = Duration::from_millis((topic.settings.retention_ms / 8).clamp(1000, 60_000));
            self.trims.no_later_than(id, now + pause);
        }
    }

    pub(super) fn trim_topics(&mut self, now: Now) {
        let mut effort = 0;
        while effort < SLICE_ROWS
            && let Some(id) = self.trims.due(now.tick)
        {
            self.trims.set(id, None);
            let excess = self.catalog.topic_mut(id).map_or(0, |topic| topic.excess_bytes(0));
            let freed = self.trim(id, excess.max(self.space.shed_bytes), &mut effort, now);
            let freed =
                freed.and_then(|freed| clock_steps::forget_trimmed(&mut self.rows, id).map(|()| freed));
            self.report(Owner::Topic(id), Chore::Trimming, &freed);
            if freed.is_ok_and(|freed| freed > 0) && effort >= SLICE_ROWS {
                self.trims.set(id, Some(now.tick));
            }
            if self.catalog.topic_mut(id).is_some_and(|topic| topic.messages() > 0) {
                self.trim_later(id, now.tick);
            }
            effort += RUN_ROWS;
        }
    }

    /// Nobody may be popping a group that has nothing ready, so what its filter refuses would fill the topic.
    fn skip_unmatched(&mut self, id: TopicId, effort: &mut usize, now: Now) -> Result<(), StoreError> {
        let groups = self.catalog.topic(id).map(|topic| Vec::from_iter(topic.groups.values().copied()));
        for id in groups.unwrap_or_default() {
            if *effort < SLICE_ROWS
                && let Some((topic, group)) =
                    self.catalog.get_mut(id).filter(|(_, group)| group.filter.is_some())
            {
                let mut heads = Heads { rows: &mut self.rows, log: &mut self.log, topic, group };
                *effort += 2 * heads.pass_over_first(true, now)? as usize;
                self.rouse(id, now.tick);
            }
        }
        Ok(())
    }

    /// Trims finished runs, oldest first: those past the retention, and others until `wanted` bytes are freed.
    /// It does at least one before it minds the `effort` so far, and says how much it freed.
    fn trim(&mut self, id: TopicId, wanted: u64, effort: &mut usize, now: Now) -> Result<u64, StoreError> {
        self.log.close_runs(&mut self.rows);
        if wanted > 0 {
            self.skip_unmatched(id, effort, now)?;
        }
        let Some(topic) = self.catalog.topic_mut(id) else { return Ok(0) };
        let old_ms = now.wall_ms.saturating_sub(topic.settings.retention_ms);
        let is_old = |run: &Run| run.entry(run.id.end - 1).ready_at_ms <= old_ms;
        let (mut unread, mut firsts): (Vec<_>, _) =
            (topic.logs(None).map(|(log, _)| log).collect(), BTreeMap::new());
        let (mut needed, mut freed, open_bytes) = (None, 0, self.rows.open().bytes());
        while freed == 0 || *effort < SLICE_ROWS {
            for log in unread.drain(..) {
                firsts.extend(
                    self.first_run(id, log)?.map(|first| (first.run.entry(first.run.id.end - 1).turn, first)),
                );
            }
            let Some((_, first)) =
                firsts.pop_first().filter(|(_, first)| freed < wanted || is_old(&first.run))
            else {
                break;
            };
            let needed = match &mut needed {
                Some(needed) => needed,
                None => needed.insert(self.first_needed(id)?),
            };
            if needed
                .get(&first.run.id.log)
                .is_some_and(|&(offset, _)| first.run.id.end <= offset || planted!(TrimsWhatIsNeeded))
            {
                freed += self.trim_run(&first, effort)?;
                unread.push(first.run.id.log);
            }
            if self.rows.open().bytes() > open_bytes + SLICE_BYTES {
                *effort += SLICE_ROWS;
            }
        }
        self.space.shed_bytes = self.space.shed_bytes.saturating_sub(freed);
        Ok(freed)
    }

    fn first_run(&mut self, topic: TopicId, log: LogId) -> Result<Option<First>, StoreError> {
        let Some(topic) = self.catalog.topic_mut(topic) else { return Ok(None) };
        let (from, tail) = (topic.head(log), topic.tail(log));
        Ok(self
            .log
            .first_readable(&mut self.rows, topic, log, from..tail)?
            .map(|(_, run)| First { run, from }))
    }

    /// Gives the bytes freed.
    fn trim_run(&mut self, First { run, from }: &First, effort: &mut usize) -> Result<u64, StoreError> {
        let RunId { topic: id, log, end, .. } = run.id;
        let groups: Vec<_> =
            self.catalog.topic_mut(id).into_iter().flat_map(|topic| topic.groups.values().copied()).collect();
        for (_, group) in groups.iter().filter_map(|&group| self.catalog.get(group)) {
            if group.counts.dead > 0 {
                *effort += keep_dead_letters(&mut self.rows, group.id, run)? * RUN_ROWS;
            }
            if group.counts.has_removed_letters {
                let [start, end] = [*from, end].map(|offset| keys::removed_letter(group.id, log, offset));
                for (key, _) in self.rows.scan(Family::Dead, start..end, run.offsets().count())? {
                    self.rows.delete(Family::Dead, key);
                    *effort += 1;
                }
            }
            if group.has_passed_any() {
                self.rows.delete(Family::Dead, keys::passed(group.id, log, end));
            }
        }
        let topic = self.catalog.topic_mut(id).expect("its run was just read");
        *effort += RUN_ROWS + groups.len() + index::forget(&mut self.rows, &topic.settings, run)?;
        Run::delete(&mut self.rows, run.id);
        if *from < run.offsets().start {
            let first = RunId { end: *from, ..run.id };
            self.rows.delete_range(Family::Messages, first.header()..run.id.header());
            self.rows.delete_range(Family::Messages, first.bodies()..run.id.bodies());
        }
        let head = &mut topic.extents.entry(log).or_default().head;
        let freed = run.log_bytes.saturating_sub(head.bytes);
        (head.offset, head.bytes) = (end, run.log_bytes);
        head.lost.retain(|lost| lost.end > end);
        self.rows.put(Family::Meta, Meta::Head(id, log).key(), head);
        self.rows.note_freed(freed);
        Ok(freed)
    }
}

/// Gives the group a copy of each of its dead letters in the run, and says how many.
fn keep_dead_letters(rows: &mut Rows, group: GroupId, run: &Run) -> Result<usize, StoreError> {
    let (log, offsets) = (run.id.log, run.offsets());
    let places = keys::dead_place(group, log, offsets.start)..keys::dead_place(group, log, offsets.end);
    let places = rows.scan(Family::Dead, places, offsets.count())?;
    let bodies = match places.first().map(|_| run.read_bodies(rows)) {
        Some(Ok(Some(bodies))) => bodies,
        // Their letters stay, and say that the body is damaged.
        None | Some(Ok(None) | Err(StoreError::Damaged(_))) => return Ok(0),
        Some(Err(error)) => return Err(error),
    };
    for offset in places.iter().filter_map(|(key, _)| keys::last_number(key)) {
        let ((origin, message), entry) = (run.message(offset, &bodies)?, run.entry(offset));
        let mut copy = OpenRun::starting_at(Tail { offset, ..Default::default() }, wire::Compression::None);
        copy.push(
            Arrival { turn: entry.turn, ready_at_ms: entry.ready_at_ms, origin: Some(origin) },
            &message.view(),
        );
        copy.close(RunId::kept(group, log, offset), rows);
        rows.put(Family::Dead, keys::copied(group, origin.id), &Span::new(log, offset, 1));
    }
    Ok(places.len())
}
