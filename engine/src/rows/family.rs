//! The column families.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    Meta,
    Messages,
    Checkpoints,
    Acks,
    Retries,
    Keys,
    Dead,
    Timers,
    Index,
    /// This family has the states of deferred messages, and the next has those messages. Each grows at
    /// its end, so compaction leaves it alone, which it could not beside the random keys of `Timers`.
    Pending,
    Deferred,
    /// The bodies of the chunks whose headers are in `Messages`.
    Bodies,
}

impl Family {
    /// The log, and the nodes of a cluster, name a family by its place here.
    pub const ALL: [Self; 12] = [
        Self::Meta,
        Self::Messages,
        Self::Checkpoints,
        Self::Acks,
        Self::Retries,
        Self::Keys,
        Self::Dead,
        Self::Timers,
        Self::Index,
        Self::Pending,
        Self::Deferred,
        Self::Bodies,
    ];

    /// The families that hold scheduled and held messages.
    pub const OF_TIMERS: [Self; 3] = [Self::Timers, Self::Pending, Self::Deferred];

    pub fn name(self) -> &'static str {
        match self {
            Self::Meta => "meta",
            Self::Messages => "messages",
            Self::Checkpoints => "checkpoints",
            Self::Acks => "acks",
            Self::Retries => "retries",
            Self::Keys => "keys",
            Self::Dead => "dead",
            Self::Timers => "timers",
            Self::Index => "index",
            Self::Pending => "pending",
            Self::Deferred => "deferred",
            Self::Bodies => "bodies",
        }
    }
}
