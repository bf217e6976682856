//! The numbers by which rows name things.

/// A topic's number is never used again, so a topic made under an old name shares nothing with the old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicId(pub u64);

/// A group's number is never used again either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId {
    pub topic: TopicId,
    pub number: u64,
}

/// A checkpoint's id grows with every pop, so it is also the fencing number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckpointId(pub u64);

/// A queue's number within its topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId(pub u16);

/// A partition holds the messages of one priority of one queue, each at an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PartitionId {
    pub queue: QueueId,
    pub priority: u8,
}

/// What a request keeps across its retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId {
    pub number: u128,
    /// If this is not 0, a later request may have the same number and a greater turn.
    pub turn: u64,
}
