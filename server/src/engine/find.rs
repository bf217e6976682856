//! Finding messages. A page is read off the engine's thread, and ends when it is full or has read enough.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use bytes::Bytes;
use popq_protocol::{
    limits,
    wire::{self, Code, Refusal},
};

use super::{Engine, Query, Response, Run, clock_steps, damage, index, pending, query::PAGE_ROWS};
use crate::store::{
    Family, Rows, StoreError,
    keys::{self, LogId, QueueId, RunId, Timers, TopicId},
    rows::{self, Labels, Origin, Span},
};

/// A page ends with the message that brings it to this size, or that brings what it has read to that.
const PAGE_BYTES: usize = 512 << 10;
const READ_BYTES: usize = if cfg!(test) { 1 << 10 } else { 8 << 20 };

#[derive(Debug)]
pub struct Search {
    topic: TopicId,
    indexes: Vec<rows::Index>,
    find: wire::Find,
    /// The first turn to look at, or among pending messages the first id.
    start: u64,
}

pub fn stored(span: Span, (Origin { id, sent_at_ms }, message): (Origin, wire::Message)) -> wire::Stored {
    wire::Stored {
        id,
        message: Some(message),
        sent_at_ms,
        queue: Some(span.queue),
        offset: Some(span.offset),
        ..Default::default()
    }
}

impl Engine {
    pub(super) fn find(&mut self, mut find: wire::Find) -> Result<Response, Refusal> {
        limits::one_to("the number of messages on one page", find.max.into(), limits::MAX_BATCH as u64)?;
        let like = wire::Message {
            key: find.key.clone(),
            properties: find.properties.clone(),
            priority: find.priority(),
            ..Default::default()
        };
        limits::message(&like.view(), 0, 0)?;
        let topic = self.catalog.topic_named(&find.topic)?;
        let mut start = keys::last_number(&find.cursor).unwrap_or(0);
        match (find.queue, find.offset) {
            (None, None) => {}
            (None, Some(_)) => return Err(Refusal::new(Code::Invalid, "an offset needs a queue")),
            _ if find.scheduled || find.held => {
                return Err(Refusal::new(Code::Invalid, "scheduled and held messages are in no queue yet"));
            }
            (Some(queue), offset) => {
                let log = LogId { queue: topic.settings.queue(queue)?, priority: find.priority() as u8 };
                find.priority = find.priority.or(offset.map(|_| 0));
                start = start.max(match offset.map(|offset| offset.max(topic.head(log))) {
                    None => 0,
                    Some(offset) => {
                        let first =
                            self.log.first_readable(&mut self.rows, topic, log, offset..topic.tail(log))?;
                        first.map_or(u64::MAX, |(offset, run)| run.entry(offset).turn)
                    }
                });
            }
        }
        let search = Search { topic: topic.id, indexes: topic.settings.indexes.clone(), find, start };
        Ok(Response::Query(Query::Find(search.into())))
    }
}

impl rows::Topic {
    pub fn queue(&self, queue: u32) -> Result<QueueId, Refusal> {
        if queue >= self.queues {
            let message =
                format!("there is no queue {queue}: the topic's queues are 0 to {}", self.queues - 1);
            return Err(Refusal::new(Code::NotFound, message));
        }
        Ok(QueueId(queue as u16))
    }
}

struct Page<'a> {
    search: &'a Search,
    rows: &'a Rows,
    messages: Vec<wire::Stored>,
    bytes: usize,
    read_bytes: usize,
    bodies: BTreeMap<RunId, Option<Bytes>>,
}

impl Search {
    pub fn page(&self, rows: &Rows) -> Result<wire::Found, StoreError> {
        let mut page = Page {
            search: self,
            rows,
            messages: Vec::new(),
            bytes: 0,
            read_bytes: 0,
            bodies: BTreeMap::new(),
        };
        let next = if self.find.scheduled || self.find.held {
            page.fill_from_pending()?
        } else {
            let (turns, next_stretch) = self.turns(rows)?;
            let next = match self.index() {
                Some((number, value)) if number <= turns.start => {
                    page.fill_from_index(number, value, turns)?
                }
                // The index is younger than these messages.
                Some((number, _)) if number < turns.end => {
                    page.fill_from_logs(turns.start..number)?.or(Some(number))
                }
                _ => page.fill_from_logs(turns)?,
            };
            next.or(next_stretch)
        };
        Ok(wire::Found { messages: page.messages, next: next.map(|next| next.to_be_bytes().to_vec().into()) })
    }

    /// An index that can be used, and what to look up in it.
    fn index(&self) -> Option<(u64, &str)> {
        let of_properties = self
            .indexes
            .iter()
            .filter_map(|index| Some((index.number, self.find.properties.get(&index.property)?.as_str())));
        self.find.key.as_deref().map(|key| (index::KEYS, key)).or_else(|| of_properties.min())
    }

    /// Those that the times asked for may lie in, up to the next step of the clock, and the turn of that.
    fn turns(&self, rows: &Rows) -> Result<(Range<u64>, Option<u64>), StoreError> {
        if self.find.since_ms.is_none() && self.find.until_ms.is_none() {
            return Ok((self.start..u64::MAX, None));
        }
        let stretch = clock_steps::stretch_from(rows, self.topic, self.start)?;
        let first_commit_at =
            |time_ms| clock_steps::first_commit_at(rows, self.topic, stretch.clone(), time_ms);
        let mut turns = stretch.clone();
        if let Some(since_ms) = self.find.since_ms {
            turns.start = first_commit_at(since_ms)?;
        }
        if let Some(until_ms) = self.find.until_ms {
            let last = index::placed_from(rows, self.topic, first_commit_at(until_ms)?)?;
            turns.end = last.map_or(u64::MAX, |(last_turn, _)| last_turn + 1).min(stretch.end);
        }
        Ok((turns, Some(stretch.end).filter(|&end| end < u64::MAX)))
    }

    fn wants_log(&self, log: LogId) -> bool {
        self.find.queue.is_none_or(|queue| queue == u32::from(log.queue.0))
            && self.find.priority.is_none_or(|priority| priority == u32::from(log.priority))
    }

    fn wants(&self, time_ms: u64, key: &Option<String>, properties: &BTreeMap<String, String>) -> bool {
        (self.find.since_ms()..self.find.until_ms.unwrap_or(u64::MAX)).contains(&time_ms)
            && (self.find.key.is_none() || self.find.key == *key)
            && self.find.properties.iter().all(|(name, value)| properties.get(name) == Some(value))
    }
}

/// Each `fill` gives where the next page starts, if there is one.
impl Page<'_> {
    fn is_full(&self) -> bool {
        self.messages.len() == self.search.find.max as usize
            || self.bytes >= PAGE_BYTES
            || self.read_bytes >= READ_BYTES
    }

    fn push(&mut self, stored: wire::Stored) {
        self.bytes += stored.message.as_ref().map_or(0, |message| message.view().weight());
        self.messages.push(stored);
    }

    fn fill_from_pending(&mut self) -> Result<Option<u64>, StoreError> {
        let Search { topic, find, start, .. } = self.search;
        let key = |id| match &find.key {
            Some(key) => Timers::by_key(*topic, key, id),
            None if find.scheduled => Timers::States.of(*topic, id),
            None => Timers::Held.of(*topic, id),
        };
        let most = PAGE_ROWS.min(find.max as usize + 1024);
        let family = if find.key.is_none() && find.scheduled { Family::Pending } else { Family::Timers };
        let page = self.rows.scan(family, key(*start)..key(u64::MAX), most)?;
        for (seen, id) in page.iter().filter_map(|(key, _)| keys::last_number(key)).enumerate() {
            if self.is_full() || seen + 1 == most {
                return Ok(Some(id));
            }
            let state = pending::state(self.rows, *topic, id)?;
            let state = state.filter(|state| if state.is_held() { find.held } else { find.scheduled });
            let Some((state, row)) = state.zip(pending::message(self.rows, *topic, id)?) else { continue };
            self.read_bytes += row.message.view().weight();
            if self.search.wants(row.sent_at_ms, &row.message.key, &row.message.properties)
                && find.priority.is_none_or(|priority| priority == row.message.priority)
            {
                self.push(pending::stored(id, &state, row));
            }
        }
        Ok(None)
    }

    fn fill_from_index(
        &mut self,
        number: u64,
        value: &str,
        turns: Range<u64>,
    ) -> Result<Option<u64>, StoreError> {
        let (topic, mut run) = (self.search.topic, None::<Run>);
        let [start, end] = [turns.start, turns.end].map(|turn| keys::indexed(topic, number, value, turn));
        let most = PAGE_ROWS.min(self.search.find.max as usize + 1024);
        for (seen, (key, value)) in self.rows.scan(Family::Index, start..end, most)?.into_iter().enumerate() {
            if self.is_full() || seen + 1 == most {
                return Ok(keys::last_number(&key));
            }
            let span: Span = rows::decode(Family::Index, &key, value)?;
            let holds = |run: &Run| run.id.log == span.log() && run.offsets().contains(&span.offset);
            if !run.as_ref().is_some_and(holds) {
                let first = Run::scan(self.rows, RunId::new(topic, span.log(), span.end()), 1);
                run = first
                    .and_then(|mut runs| runs.pop().map(|(_, run)| run).transpose())
                    .map_err(self.named(span))?;
                self.read_bytes += run.as_ref().map_or(0, Run::memory_bytes);
            }
            // If not, it has just been trimmed.
            if let Some(run) = run.as_ref().filter(|run| holds(run) && self.search.wants_log(span.log())) {
                self.consider(run, span.offset)?;
            }
        }
        Ok(None)
    }

    fn fill_from_logs(&mut self, turns: Range<u64>) -> Result<Option<u64>, StoreError> {
        let (topic, mut next) = (self.search.topic, turns.start);
        while next < turns.end
            && let Some((last_turn, placed)) = index::placed_from(self.rows, topic, next)?
        {
            if self.is_full() {
                return Ok(Some(next));
            }
            let (mut by_turn, mut header_bytes) = (BTreeMap::new(), 256);
            for span in placed
                .runs
                .iter()
                .filter(|run| run.last_turn >= next && self.search.wants_log(run.span.log()))
                .map(|run| run.span)
            {
                let run = Run::get(self.rows, RunId::new(topic, span.log(), span.end()))
                    .map_err(self.named(span))?;
                let Some(run) = run.map(Arc::new) else { continue };
                header_bytes += run.memory_bytes();
                by_turn.extend(run.offsets().map(|offset| (run.entry(offset).turn, (run.clone(), offset))));
            }
            for (&turn, (run, offset)) in by_turn.range(next..turns.end) {
                if self.is_full() {
                    return Ok(Some(turn));
                }
                self.consider(run, *offset)?;
            }
            (next, self.read_bytes) = (last_turn + 1, self.read_bytes + header_bytes);
        }
        Ok(None)
    }

    fn consider(&mut self, run: &Run, offset: u64) -> Result<(), StoreError> {
        let Labels { key, properties, .. } = run.labels(offset)?;
        if !self.search.wants(run.entry(offset).ready_at_ms, &key, &properties) {
            return Ok(());
        }
        let span = Span::new(run.id.log, offset, 1);
        if !self.bodies.contains_key(&run.id) {
            let bodies = run.read_bodies(self.rows).map_err(self.named(span))?;
            self.bodies.insert(run.id, bodies);
            self.read_bytes += run.bodies_bytes();
        }
        if let Some(bodies) = &self.bodies[&run.id] {
            let (origin, message) = run.message(offset, bodies)?;
            // A copy, so that the answer does not hold on to whole runs.
            self.push(stored(
                span,
                (origin, wire::Message { body: message.body.to_vec().into(), ..message }),
            ));
        }
        Ok(())
    }

    fn named(&self, span: Span) -> impl Fn(StoreError) -> StoreError {
        move |error| damage::named(error, &self.search.find.topic, span.log(), span.offset..span.end())
    }
}
