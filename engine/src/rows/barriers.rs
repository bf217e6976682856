//! The rows of barriers. A barrier's messages carry its serial number, and have no rows of their own.

use popq_protocol::wire::BarrierCounts;
use prost::Message;

use super::{
    family::Family,
    ids::TopicId,
    key::{Key, KeyRange, after},
    key_lines::of_topic,
    queue::Queued,
};

#[derive(Clone, Message)]
pub struct BarrierRow {
    #[prost(string, tag = "1")]
    pub name: String,
    /// The number of the group whose work it counts.
    #[prost(uint64, tag = "2")]
    pub group: u64,
    #[prost(string, tag = "3")]
    pub then: String,
    #[prost(bool, tag = "4")]
    pub closed: bool,
    #[prost(bool, tag = "5")]
    pub fired: bool,
    #[prost(message, required, tag = "6")]
    pub counts: BarrierCounts,
    /// When it last changed, on the broker's clock.
    #[prost(uint64, tag = "7")]
    pub changed_us: u64,
    /// The time of its timer.
    #[prost(uint64, tag = "8")]
    pub timer_us: u64,
}

/// Every barrier has one timer, which says when to see whether it must fire or go.
#[derive(Clone, Copy, Message)]
pub struct BarrierTimer {
    #[prost(uint64, tag = "1")]
    pub at_us: u64,
    #[prost(uint64, tag = "2")]
    pub serial: u64,
}

impl Queued for BarrierTimer {
    const FAMILY: Family = Family::Keys;
    const PREFIX_BYTES: usize = 10;
}

pub fn barrier(topic: TopicId, serial: u64) -> Key<BarrierRow> {
    of_topic(topic).kind(4).number(serial).key()
}

/// This row has the serial number of the barrier with that name.
pub fn named(topic: TopicId, name: &str) -> Key<u64> {
    of_topic(topic).kind(5).bytes(name.as_bytes()).key()
}

pub fn named_after(topic: TopicId, name: &str) -> KeyRange<u64> {
    let mut range = of_topic(topic).kind(5).all();
    range.bytes.start = after(&named(topic, name).bytes);
    range
}

pub fn timer(topic: TopicId, BarrierTimer { at_us, serial }: BarrierTimer) -> Key<BarrierTimer> {
    of_topic(topic).kind(6).number(at_us).number(serial).key()
}

pub fn timers(topic: TopicId) -> KeyRange<BarrierTimer> {
    of_topic(topic).kind(6).all()
}
