//! The rows of schedules.

use popq_protocol::wire::ScheduleSettings;
use prost::Message;

use super::{
    family::Family,
    ids::TopicId,
    key::{Key, KeyRange, Prefix, after},
    queue::Queued,
};

/// Times are in Unix milliseconds.
#[derive(Clone, Message)]
pub struct ScheduleRow {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub settings: ScheduleSettings,
    #[prost(bool, tag = "3")]
    pub paused: bool,
    /// A schedule has a timer if, and only if, it has this.
    #[prost(uint64, optional, tag = "4")]
    pub next_ms: Option<u64>,
    /// The latest due time that has been dealt with. No earlier one is ever due again, whatever the clock says.
    #[prost(uint64, tag = "5")]
    pub passed_ms: u64,
    #[prost(uint64, optional, tag = "6")]
    pub last_ms: Option<u64>,
    #[prost(uint64, optional, tag = "7")]
    pub last_id: Option<u64>,
    #[prost(uint64, tag = "8")]
    pub runs: u64,
    #[prost(uint64, tag = "9")]
    pub skipped: u64,
    #[prost(uint64, tag = "10")]
    pub missed: u64,
}

#[derive(Clone, Message)]
pub struct ScheduleTimer {
    #[prost(uint64, tag = "1")]
    pub at_ms: u64,
    #[prost(string, tag = "2")]
    pub name: String,
}

impl Queued for ScheduleTimer {
    const FAMILY: Family = Family::Timers;
    const PREFIX_BYTES: usize = 9;
}

impl ScheduleRow {
    pub fn timer(&self) -> Option<ScheduleTimer> {
        self.next_ms.map(|at_ms| ScheduleTimer { at_ms, name: self.name.clone() })
    }
}

impl ScheduleTimer {
    pub fn key(&self, topic: TopicId) -> Key<Self> {
        table(topic, TIMERS).number(self.at_ms).bytes(self.name.as_bytes()).key()
    }
}

/// The kinds before these are those of deferred messages.
const SCHEDULES: u8 = 9;
const TIMERS: u8 = 10;

fn table(topic: TopicId, kind: u8) -> Prefix {
    Prefix::of(Family::Timers).topic(topic).kind(kind)
}

pub fn schedule(topic: TopicId, name: &str) -> Key<ScheduleRow> {
    table(topic, SCHEDULES).bytes(name.as_bytes()).key()
}

/// The schedules whose names come after `name`.
pub fn after_name(topic: TopicId, name: &str) -> KeyRange<ScheduleRow> {
    let mut range = table(topic, SCHEDULES).all();
    range.bytes.start = after(&schedule(topic, name).bytes);
    range
}

pub fn timers(topic: TopicId) -> KeyRange<ScheduleTimer> {
    table(topic, TIMERS).all()
}
