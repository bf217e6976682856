//! The settings of topics and groups, and their defaults.

use std::collections::BTreeMap;

use popq_protocol::limits;
use prost::{Enumeration, Message};

#[derive(Clone, PartialEq, Message)]
pub struct TopicSettings {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint32, tag = "2")]
    pub queues: u32,
    #[prost(uint64, tag = "3")]
    pub dedup_window_ms: u64,
    #[prost(uint64, tag = "4")]
    pub retention_ms: u64,
    /// 0 means unlimited.
    #[prost(uint64, tag = "5")]
    pub max_bytes: u64,
    #[prost(message, repeated, tag = "6")]
    pub indexes: Vec<PropertyIndex>,
    #[prost(enumeration = "Compression", tag = "7")]
    pub compression: i32,
    #[prost(btree_map = "string, string", tag = "8")]
    pub notes: BTreeMap<String, String>,
    #[prost(bool, tag = "9")]
    pub has_lost_a_group: bool,
    #[prost(uint64, optional, tag = "10")]
    pub line_delay_ms: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PropertyIndex {
    #[prost(string, tag = "1")]
    pub property: String,
    /// The index has the messages from this sequence on. No other index of its topic ever gets the number.
    #[prost(uint64, tag = "2")]
    pub number: u64,
}

/// The numbers are also those of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Compression {
    None = 0,
    Lz4 = 1,
    Zstd = 2,
}

#[derive(Clone, PartialEq, Message)]
pub struct GroupSettings {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub invisible_ms: u64,
    #[prost(uint64, tag = "3")]
    pub max_in_flight: u64,
    /// 0 means unlimited.
    #[prost(uint32, tag = "4")]
    pub max_attempts: u32,
    #[prost(uint64, tag = "5")]
    pub backoff_min_ms: u64,
    #[prost(uint64, tag = "6")]
    pub backoff_max_ms: u64,
    #[prost(bool, tag = "7")]
    pub paused: bool,
    #[prost(message, required, tag = "8")]
    pub per_key: PerKey,
    #[prost(uint64, tag = "9")]
    pub once_for_ms: u64,
    #[prost(string, repeated, tag = "10")]
    pub tags: Vec<String>,
    #[prost(string, tag = "11")]
    pub filter: String,
    /// 0 means unlimited.
    #[prost(uint64, tag = "12")]
    pub max_age_ms: u64,
    /// The name is empty if dead letters stay in the group.
    #[prost(string, tag = "13")]
    pub dead_letter_topic: String,
    #[prost(bool, tag = "14")]
    pub fair: bool,
    #[prost(message, optional, tag = "15")]
    pub rate: Option<Rate>,
    #[prost(message, optional, tag = "16")]
    pub key_rate: Option<Rate>,
}

/// A number of leases per period. Neither is 0.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Rate {
    #[prost(uint64, tag = "1")]
    pub count: u64,
    #[prost(uint64, tag = "2")]
    pub period_ms: u64,
    /// 0 means the default for the rate.
    #[prost(uint64, tag = "3")]
    pub burst: u64,
}

/// What a group allows messages that have the same key.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct PerKey {
    #[prost(enumeration = "KeyMode", tag = "1")]
    pub mode: i32,
    #[prost(uint32, tag = "2")]
    pub limit: u32,
}

/// The numbers are also those of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum KeyMode {
    Ordered = 0,
    Once = 1,
    Limited = 2,
    Any = 3,
}

impl TopicSettings {
    pub fn defaults(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            queues: 1,
            dedup_window_ms: 600_000,
            retention_ms: 72 * 3_600_000,
            ..Default::default()
        }
    }

    /// Names the settings that `other` has otherwise, as users know them.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        differing([
            ("dedup_window", self.dedup_window_ms != other.dedup_window_ms),
            ("retention", self.retention_ms != other.retention_ms),
            ("max_bytes", self.max_bytes != other.max_bytes),
            ("index", self.indexes != other.indexes),
            ("compression", self.compression != other.compression),
            ("notes", self.notes != other.notes),
            ("line_delay", self.line_delay_ms != other.line_delay_ms),
        ])
    }
}

fn differing<const N: usize>(settings: [(&str, bool); N]) -> Vec<&str> {
    settings.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
}

impl GroupSettings {
    pub fn defaults(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            invisible_ms: 30_000,
            max_in_flight: limits::MAX_IN_FLIGHT,
            max_attempts: 16,
            backoff_min_ms: 1000,
            backoff_max_ms: 600_000,
            once_for_ms: 24 * 3_600_000,
            ..Default::default()
        }
    }

    /// Names the settings that `other` has otherwise, as users know them.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let (rate, burst) = (
            |of: Option<Rate>| of.map(|of| (of.count, of.period_ms)),
            |of: Option<Rate>| of.unwrap_or_default().burst,
        );
        differing([
            ("invisible", self.invisible_ms != other.invisible_ms),
            ("max_in_flight", self.max_in_flight != other.max_in_flight),
            ("max_attempts", self.max_attempts != other.max_attempts),
            (
                "backoff",
                (self.backoff_min_ms, self.backoff_max_ms) != (other.backoff_min_ms, other.backoff_max_ms),
            ),
            ("paused", self.paused != other.paused),
            ("per_key", self.per_key != other.per_key),
            ("once_for", self.once_for_ms != other.once_for_ms),
            ("tags", self.tags != other.tags),
            ("filter", self.filter != other.filter),
            ("max_age", self.max_age_ms != other.max_age_ms),
            ("dead_letter_topic", self.dead_letter_topic != other.dead_letter_topic),
            ("fair", self.fair != other.fair),
            ("rate", rate(self.rate) != rate(other.rate)),
            ("burst", burst(self.rate) != burst(other.rate)),
            ("key_rate", rate(self.key_rate) != rate(other.key_rate)),
            ("key_burst", burst(self.key_rate) != burst(other.key_rate)),
        ])
    }

    pub fn forwards_dead_letters(&self) -> bool {
        !self.dead_letter_topic.is_empty()
    }
}

impl PerKey {
    /// How many leases one key may have at once.
    pub fn max_leases(self) -> u64 {
        match self.mode() {
            KeyMode::Ordered | KeyMode::Once => 1,
            KeyMode::Limited => self.limit.into(),
            KeyMode::Any => u64::MAX,
        }
    }

    /// Whether a message that failed stays ahead of the others of its key.
    pub fn keeps_order(self) -> bool {
        matches!(self.mode(), KeyMode::Ordered | KeyMode::Once)
    }

    /// Whether an ack makes the group skip the key's later messages.
    pub fn marks_keys_done(self) -> bool {
        self.mode() == KeyMode::Once
    }
}
