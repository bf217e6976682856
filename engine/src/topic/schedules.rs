//! A topic's schedules. They live on disk, and only their first timers are in memory.
//!
//! A run's message and the schedule's next due time go into one commit, so each due time sends exactly one.

use popq_protocol::wire::{self, ScheduleSettings};

use crate::{
    calendar::Calendar,
    planted::Bug,
    rows::{
        Labels, Message, RowQueue, Rows, StoreError, TopicId, meta,
        schedules::{self, ScheduleRow, ScheduleTimer},
    },
    transaction::{Task, Transaction},
};

/// The properties of a schedule's message that have its name, and its due time in RFC 3339.
const NAME_PROPERTY: &str = "popq.schedule";
const DUE_PROPERTY: &str = "popq.due_at";
/// Counting this many missed times costs about as much as a run.
const MISSED_PER_RUN: u64 = 16;
/// So does this much of a schedule's row, which holds its body.
const BYTES_PER_RUN: usize = 4096;

pub struct Schedules {
    topic: TopicId,
    count: u64,
    timers: RowQueue<ScheduleTimer>,
}

/// A schedule as it is stored, and as it is to become.
pub struct Edit {
    old: Option<ScheduleTimer>,
    is_new: bool,
    pub row: ScheduleRow,
}

impl Edit {
    pub fn of(row: ScheduleRow) -> Self {
        Self { old: row.timer(), is_new: false, row }
    }

    pub fn new(name: String) -> Self {
        Self { old: None, is_new: true, row: ScheduleRow { name, ..Default::default() } }
    }

    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// The next run stays where it is, unless the schedule's times change.
    pub fn set(&mut self, settings: ScheduleSettings, calendar: &Calendar, now_ms: u64) {
        let times = |of: &ScheduleSettings| (of.cron.clone(), of.zone.clone(), of.every_ms);
        if times(&std::mem::replace(&mut self.row.settings, settings)) != times(&self.row.settings) {
            self.start_over(calendar, now_ms);
        }
    }

    /// The times that pass during a pause are not missed.
    pub fn set_paused(&mut self, paused: bool, calendar: &Calendar, now_ms: u64) {
        if std::mem::replace(&mut self.row.paused, paused) != paused {
            self.start_over(calendar, now_ms);
        }
    }

    fn start_over(&mut self, calendar: &Calendar, now_ms: u64) {
        let from_ms = if Bug::RunsAScheduleByTheClockAlone.is_planted() {
            now_ms
        } else {
            now_ms.max(self.row.passed_ms)
        };
        self.row.next_ms = if self.row.paused { None } else { calendar.after(from_ms, from_ms) };
    }

    /// The message of a run that was due at this time.
    pub fn message(&self, due_ms: u64) -> Message {
        let wire::Message { body, key, tag, mut properties, priority, ttl_ms, checksum, .. } =
            self.row.settings.message.clone().unwrap_or_default();
        let due_at = jiff::Timestamp::from_millisecond(due_ms.cast_signed()).unwrap_or_default();
        properties.insert(NAME_PROPERTY.into(), self.row.name.clone());
        properties.insert(DUE_PROPERTY.into(), format!("{due_at:.3}"));
        let labels = Labels { key, tag, properties, ttl_ms, ..Default::default() };
        Message { body, checksum: checksum.unwrap_or_default(), priority: priority as u8, labels }
    }

    pub fn note_run(&mut self, due_ms: u64, id: u64) {
        (self.row.last_ms, self.row.last_id, self.row.runs) = (Some(due_ms), Some(id), self.row.runs + 1);
    }
}

impl Schedules {
    pub fn restore(tx: &mut Transaction, topic: TopicId, count: u64) -> Self {
        let mut timers = RowQueue::default();
        if count > 0 {
            timers = RowQueue::stored(schedules::timers(topic));
            tx.deadlines.runs_at(topic, 0);
        }
        Self { topic, count, timers }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn find(&self, rows: &Rows, name: &str) -> Result<Option<ScheduleRow>, StoreError> {
        rows.get(&schedules::schedule(self.topic, name))
    }

    pub fn page(&self, rows: &Rows, after: &str, most: usize) -> Result<Vec<ScheduleRow>, StoreError> {
        let page =
            rows.scan(schedules::after_name(self.topic, after), if self.count > 0 { most } else { 0 })?;
        Ok(page.into_iter().map(|(_, row)| row).collect())
    }

    pub fn store(&mut self, tx: &mut Transaction, Edit { old, is_new, row }: &Edit) {
        self.remove_timer(tx, old);
        if let Some(timer) = row.timer() {
            tx.deadlines.runs_at(self.topic, timer.at_ms);
            self.timers.push(&mut tx.rows, timer.key(self.topic), timer);
        }
        tx.rows.put(schedules::schedule(self.topic, &row.name), row);
        if *is_new {
            self.set_count(tx, self.count + 1);
        }
    }

    pub fn delete(&mut self, tx: &mut Transaction, Edit { old, row, .. }: &Edit) {
        self.remove_timer(tx, old);
        tx.rows.delete(schedules::schedule(self.topic, &row.name));
        self.set_count(tx, self.count.saturating_sub(1));
    }

    /// Gives about `most` schedules that are due, each moved on to its next time, and with the due time of its run.
    /// Nothing changes until they are stored.
    pub fn due(&mut self, tx: &mut Transaction, most: usize) -> Result<Vec<(Edit, u64)>, StoreError> {
        let (now_ms, mut due, mut effort) = (tx.now.over_ms(), Vec::new(), 0);
        let timers = Vec::from_iter(
            self.timers.firsts(&tx.rows)?.take_while(|timer| timer.at_ms <= now_ms).take(most).cloned(),
        );
        for timer in timers {
            let row = self.find(&tx.rows, &timer.name)?.filter(|row| row.next_ms == Some(timer.at_ms));
            let Some(mut edit) = row.map(Edit::of) else {
                self.remove_timer(tx, &Some(timer));
                continue;
            };
            let row = &mut edit.row;
            match Calendar::of(&row.settings) {
                Ok(calendar) => {
                    let (due_ms, missed) = calendar.catch_up(timer.at_ms, now_ms);
                    (row.passed_ms, row.missed, row.next_ms) =
                        (due_ms, row.missed + missed, calendar.after(now_ms, due_ms));
                    effort += 1 + if row.settings.cron.is_some() { missed / MISSED_PER_RUN } else { 0 };
                    effort += (prost::Message::encoded_len(row) / BYTES_PER_RUN) as u64;
                    due.push((edit, due_ms));
                }
                // Its zone is no longer known. It must not hold up the others.
                Err(refusal) => {
                    tracing::error!(target: crate::log::TARGET, "schedule {:?} is paused: {refusal}", row.name);
                    (row.paused, row.next_ms) = (true, None);
                    self.store(tx, &edit);
                }
            }
            if effort >= most as u64 {
                break;
            }
        }
        Ok(due)
    }

    /// Sets the deadline of the next run.
    pub fn plan(&mut self, tx: &mut Transaction) -> Result<(), StoreError> {
        tx.deadlines.cancel(Task::RunSchedules, self.topic);
        self.timers
            .first(&tx.rows)?
            .into_iter()
            .for_each(|timer| tx.deadlines.runs_at(self.topic, timer.at_ms));
        Ok(())
    }

    fn remove_timer(&mut self, tx: &mut Transaction, timer: &Option<ScheduleTimer>) {
        timer.iter().for_each(|timer| self.timers.remove(&mut tx.rows, timer.key(self.topic)));
    }

    fn set_count(&mut self, tx: &mut Transaction, count: u64) {
        self.count = count;
        tx.rows.put(meta::schedule_count(self.topic), &count);
    }
}
