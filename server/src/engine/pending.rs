//! A topic's scheduled and held messages. They live on disk, outside its logs.

use popq_protocol::wire;

use super::{Now, run};
use crate::store::{
    Family, Key, RowQueue, Rows, StoreError,
    keys::{Meta, Timers, TopicId},
    rows::{self, Pending, PendingMessage, Timer, TopicCounts},
};

const ORDERS: [Timers; 4] = [Timers::Due, Timers::Unasked, Timers::Asked, Timers::Line];

/// Until when a new message waits outside the logs.
#[derive(Clone, Copy, Default)]
pub struct Wait {
    pub due_ms: Option<u64>,
    /// See [`Pending::unscheduled`].
    pub unscheduled: bool,
    pub in_line: bool,
}

pub struct PendingMessages {
    topic: TopicId,
    counts: TopicCounts,
    /// One for each of [`ORDERS`].
    orders: [RowQueue<Timer>; ORDERS.len()],
    /// Since the last save: whether anything changed, and the earliest due time that was set.
    changed: bool,
    earliest_ms: Option<u64>,
}

impl Pending {
    pub fn is_held(&self) -> bool {
        self.held_us.is_some()
    }

    /// The order that it stands in, and its time there.
    fn place(&self) -> (Timers, u64) {
        match self.held_us {
            Some(since) if self.asks == 0 => (Timers::Unasked, since),
            Some(next) => (Timers::Asked, next),
            None if self.in_line_since_ms.is_some() => (Timers::Line, 0),
            None => (Timers::Due, self.due_ms.unwrap_or(0)),
        }
    }
}

pub fn state(rows: &Rows, topic: TopicId, id: u64) -> Result<Option<Pending>, StoreError> {
    rows.get(Family::Pending, &Timers::States.of(topic, id))
}

pub fn message(rows: &Rows, topic: TopicId, id: u64) -> Result<Option<PendingMessage>, StoreError> {
    rows.get(Family::Deferred, &Timers::Messages.of(topic, id))
}

pub fn missing(key: &Key) -> StoreError {
    rows::damaged(Family::Deferred, key, "it is missing")
}

/// As a look-up gives it.
pub fn stored(
    id: u64,
    state: &Pending,
    PendingMessage { message, sent_at_ms }: PendingMessage,
) -> wire::Stored {
    let message = Some(wire::Message { hold: false, ..message });
    wire::Stored {
        id,
        message,
        sent_at_ms,
        due_at_ms: state.due_ms,
        held: state.is_held(),
        asks: state.asks,
        queue: None,
        offset: None,
    }
}

/// After changes, the caller [saves](Self::save).
impl PendingMessages {
    pub fn new(topic: TopicId) -> Self {
        let (counts, orders) = Default::default();
        Self { topic, counts, orders, changed: false, earliest_ms: None }
    }

    pub fn restore(&mut self, counts: TopicCounts) {
        self.orders = ORDERS.map(|order| RowQueue::stored(order.prefix(self.topic)));
        self.counts = counts;
    }

    pub fn counts(&self) -> &TopicCounts {
        &self.counts
    }

    pub fn first(&mut self, rows: &Rows, order: Timers) -> Result<Option<Timer>, StoreError> {
        Ok(self.order(order).first(rows)?.copied())
    }

    /// The scheduled message that becomes ready next, with the time at which it does.
    pub fn next_due(
        &mut self,
        rows: &Rows,
        line_delay_ms: Option<u64>,
    ) -> Result<Option<(Timers, Timer)>, StoreError> {
        let in_line = self.first(rows, Timers::Line)?.map(|timer| {
            let latest =
                timer.in_line_since_ms.zip(line_delay_ms).map(|(since, delay)| since.saturating_add(delay));
            (Timers::Line, Timer { time: timer.time.min(latest.unwrap_or(u64::MAX)), ..timer })
        });
        let firsts =
            self.first(rows, Timers::Due)?.map(|timer| (Timers::Due, timer)).into_iter().chain(in_line);
        Ok(firsts.min_by_key(|(_, timer)| (timer.time, timer.id)))
    }

    /// If that cannot be read, it counts as true, which only delays a message.
    pub fn has_line(&mut self, rows: &Rows) -> bool {
        self.counts.scheduled > 0 && !matches!(self.first(rows, Timers::Line), Ok(None))
    }

    /// Takes the first out of its order, and leaves its other rows: they are damaged.
    pub fn pass_over_first(&mut self, rows: &mut Rows, order: Timers) {
        self.order(order).pop_first(rows);
    }

    pub fn add(&mut self, rows: &mut Rows, id: u64, message: wire::Message, wait: Wait, now: Now) {
        let state = Pending {
            due_ms: wait.due_ms,
            unscheduled: wait.unscheduled,
            in_line_since_ms: wait.in_line.then_some(now.wall_ms),
            held_us: message.hold.then_some(now.tick.as_micros()),
            key: message.key.clone(),
            dedup_id: message.dedup_id.clone(),
            bytes: run::size(&message.view()),
            ..Default::default()
        };
        let message = wire::Message {
            due: None,
            checksum: message.checksum.or_else(|| Some(message.view().body_checksum())),
            ..message
        };
        self.insert(rows, id, &state, &PendingMessage { message, sent_at_ms: now.wall_ms });
    }

    pub fn insert(&mut self, rows: &mut Rows, id: u64, state: &Pending, message: &PendingMessage) {
        if let Some(key) = &state.key {
            rows.put(Family::Timers, Timers::by_key(self.topic, key, id), &());
        }
        rows.put(Family::Deferred, Timers::Messages.of(self.topic, id), message);
        self.counts.bytes += state.bytes;
        self.enter(rows, id, state);
    }

    pub fn change(&mut self, rows: &mut Rows, id: u64, old: &Pending, new: &Pending) {
        self.leave(rows, id, old);
        self.enter(rows, id, new);
    }

    pub fn remove(&mut self, rows: &mut Rows, id: u64, state: &Pending) {
        self.leave(rows, id, state);
        self.counts.bytes -= state.bytes;
        rows.note_freed(state.bytes);
        rows.delete(Family::Pending, Timers::States.of(self.topic, id));
        rows.delete(Family::Deferred, Timers::Messages.of(self.topic, id));
        if let Some(key) = &state.key {
            rows.delete(Family::Timers, Timers::by_key(self.topic, key, id));
        }
    }

    /// Gives the earliest due time that has been set since the last call.
    pub fn save(&mut self, rows: &mut Rows) -> Option<u64> {
        if std::mem::take(&mut self.changed) {
            rows.put(Family::Meta, Meta::TopicCounts(self.topic).key(), &self.counts);
        }
        self.earliest_ms.take()
    }

    fn order(&mut self, order: Timers) -> &mut RowQueue<Timer> {
        &mut self.orders[ORDERS.iter().position(|&each| each == order).unwrap_or_default()]
    }

    fn enter(&mut self, rows: &mut Rows, id: u64, state: &Pending) {
        let (order, time) = state.place();
        let (key, in_line_since_ms) = (order.at(self.topic, time, id), state.in_line_since_ms);
        // The line is in order of id, so its keys hold no time.
        let time = state.due_ms.filter(|_| order == Timers::Line).unwrap_or(time);
        self.order(order).push(rows, key, Timer { time, id, in_line_since_ms });
        rows.put(Family::Pending, Timers::States.of(self.topic, id), state);
        if state.is_held() {
            rows.put(Family::Timers, Timers::Held.of(self.topic, id), &());
            self.counts.held += 1;
        } else {
            self.earliest_ms = Some(self.earliest_ms.map_or(time, |earliest| earliest.min(time)));
            self.counts.scheduled += 1;
        }
        self.changed = true;
    }

    fn leave(&mut self, rows: &mut Rows, id: u64, state: &Pending) {
        let (order, time) = state.place();
        let key = order.at(self.topic, time, id);
        self.order(order).remove(rows, key);
        if order == Timers::Line {
            // The next in line may be overdue.
            self.earliest_ms = Some(0);
        }
        if state.is_held() {
            rows.delete(Family::Timers, Timers::Held.of(self.topic, id));
            self.counts.held -= 1;
        } else {
            self.counts.scheduled -= 1;
        }
        self.changed = true;
    }
}
