//! The queues' logs: appending to them, and finding the run that holds an offset.

use std::{collections::BTreeMap, sync::Arc};

use popq_protocol::wire;

use super::{
    catalog::Topic,
    damage, index,
    run::{OpenRun, Run},
};
use crate::{
    fifo::Fifo,
    store::{
        Family, Rows, StoreError,
        keys::{self, GroupId, LogId, Meta, RunId, TopicId},
        rows::{Origin, Placed, PlacedRun, Span},
    },
};

const READ_AHEAD_RUNS: usize = 8;

/// How a message enters a log.
pub struct Arrival {
    pub turn: u64,
    pub ready_at_ms: u64,
    /// Of one that was scheduled or held.
    pub origin: Option<Origin>,
}

pub struct Log {
    open: BTreeMap<(TopicId, LogId), OpenRun>,
    open_bytes: usize,
    /// The closed runs that are not yet in the index.
    placed: BTreeMap<TopicId, Placed>,
    headers: Fifo<RunId, Arc<Run>>,
}

impl Log {
    pub fn new(cache_bytes: usize) -> Self {
        Self {
            open: BTreeMap::new(),
            open_bytes: 0,
            placed: BTreeMap::new(),
            headers: Fifo::new(cache_bytes),
        }
    }

    /// Adds a message at the log's tail.
    pub fn append(
        &mut self,
        rows: &mut Rows,
        topic: &mut Topic,
        log: LogId,
        arrival: Arrival,
        message: &wire::MessageRef,
    ) {
        if arrival.ready_at_ms < std::mem::replace(&mut topic.last_ready_ms, arrival.ready_at_ms) {
            // No run and no row of the index may reach across the step.
            self.close_runs(rows);
            rows.put(Family::Index, keys::clock_step(topic.id, arrival.turn), &());
        }
        if self.open.get(&(topic.id, log)).is_some_and(|run| !run.has_room_for(message)) {
            self.close_run(rows, topic.id, log);
        }
        let tail = &mut topic.extents.entry(log).or_default().tail;
        if let Some(wire::Message { key, properties, .. }) = message.labels {
            for key in index::rows_of(topic.id, &topic.settings, key.as_deref(), properties, arrival.turn) {
                rows.put(Family::Index, key, &Span::new(log, tail.offset, 1));
            }
        }
        let run = self
            .open
            .entry((topic.id, log))
            .or_insert_with(|| OpenRun::starting_at(*tail, topic.settings.compression()));
        self.open_bytes -= run.bytes();
        run.push(arrival, message);
        self.open_bytes += run.bytes();
        *tail = run.tail();
    }

    /// The run of the log that holds the span's first message.
    pub fn run_of(&mut self, rows: &mut Rows, topic: &Topic, span: Span) -> Result<Arc<Run>, StoreError> {
        if self.open.get(&(topic.id, span.log())).is_some_and(|run| run.first() <= span.offset) {
            self.close_run(rows, topic.id, span.log());
        }
        self.read(rows, topic, RunId::new(topic.id, span.log(), span.offset + 1))
    }

    /// As [`run_of`](Self::run_of), or the group's own copy if the log no longer has the message.
    pub fn run_for(
        &mut self,
        rows: &mut Rows,
        topic: &Topic,
        group: GroupId,
        span: Span,
    ) -> Result<Arc<Run>, StoreError> {
        if topic.has_trimmed(span) {
            return self.read(rows, topic, RunId::kept(group, span.log(), span.offset));
        }
        self.run_of(rows, topic, span)
    }

    /// The run that holds the last message of `first`.
    fn read(&mut self, rows: &Rows, topic: &Topic, first: RunId) -> Result<Arc<Run>, StoreError> {
        let offset = first.end - 1;
        let holds =
            |run: &Run| RunId { end: first.end, ..run.id } == first && run.offsets().contains(&offset);
        if let Some(run) = self.headers.first_from(first).filter(|run| holds(run)) {
            return Ok(run.clone());
        }
        // Damage further on is reported when a pop gets there.
        let ahead = if first.keeper.is_some() { 1 } else { READ_AHEAD_RUNS };
        let named = |error| damage::named(error, &topic.settings.name, first.log, offset..first.end);
        let stored = Run::scan(rows, first, ahead).or_else(|_| Run::scan(rows, first, 1)).map_err(named)?;
        let mut runs = stored.into_iter().map(|(_, run)| run.map(Arc::new));
        let wanted = runs.next().transpose().map_err(named)?.filter(|run| holds(run));
        let wanted = wanted.ok_or_else(|| named(damage::missing()))?;
        runs.flatten().chain([wanted.clone()]).for_each(|run| self.remember(run));
        Ok(wanted)
    }

    pub fn open_bytes(&self) -> usize {
        self.open_bytes
    }

    /// Turns all open runs into rows.
    pub fn close_runs(&mut self, rows: &mut Rows) {
        while let Some(&(topic, log)) = self.open.keys().next() {
            self.close_run(rows, topic, log);
        }
        for (topic, placed) in std::mem::take(&mut self.placed) {
            let last_turn = placed.runs.iter().map(|run| run.last_turn).max().unwrap_or(0);
            rows.put(Family::Index, keys::placed(topic, last_turn), &placed);
        }
    }

    fn close_run(&mut self, rows: &mut Rows, topic: TopicId, log: LogId) {
        let Some(open) = self.open.remove(&(topic, log)) else { return };
        self.open_bytes -= open.bytes();
        rows.put(Family::Meta, Meta::Tail(topic, log).key(), &open.tail());
        let run = open.close(RunId::new(topic, log, 0), rows);
        let std::ops::Range { start, end } = run.offsets();
        let placed = self.placed.entry(topic).or_default();
        placed.last_ms = placed.last_ms.max(run.entry(end - 1).ready_at_ms);
        placed.runs.push(PlacedRun {
            span: Span::new(log, start, (end - start) as u32),
            first_turn: run.entry(start).turn,
            last_turn: run.entry(end - 1).turn,
        });
        self.remember(Arc::new(run));
    }

    fn remember(&mut self, run: Arc<Run>) {
        let (id, bytes) = (run.id, run.memory_bytes());
        self.headers.insert(id, run, bytes);
    }
}
