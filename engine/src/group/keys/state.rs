//! All that a group knows of one key, and what follows from that: whether the key can have a lease, and when.

use std::sync::Arc;

use bytes::Bytes;

use super::line::{Line, LineId};
use crate::{
    group::rate::{self, RateLimit},
    planted::Bug,
    queues::queue_of_key,
    rows::{
        GroupId, OffsetRange, PartitionId, QueueId,
        key_lines::{Bucket, KeyCounts, KeyLine, KeyRow, Reminder},
        settings::{GroupSettings, PerKey},
    },
    time::Tick,
};

pub type MessageKey = Arc<[u8]>;

/// No key is text that starts with this byte.
const NO_KEY: u8 = 0xff;
/// About what a key takes in the maps that lead to it, and what its allocations waste.
const OVERHEAD_BYTES: usize = 160;

/// In a fair group, a queue's messages that have no key wait under this name.
pub fn keyless_name(queue: QueueId) -> [u8; 3] {
    let [high, low] = queue.0.to_be_bytes();
    [NO_KEY, high, low]
}

/// The name under which the message at `place` waits, if it has this key or none.
pub fn name_of(key: Option<Bytes>, place: OffsetRange) -> Bytes {
    key.unwrap_or_else(|| Bytes::copy_from_slice(&keyless_name(place.partition().queue)))
}

pub fn is_keyless(name: &[u8]) -> bool {
    name.first() == Some(&NO_KEY)
}

/// The settings that bear on keys.
#[derive(Clone, Copy, PartialEq)]
pub struct Policy {
    pub group: GroupId,
    pub queues: u32,
    pub per_key: PerKey,
    pub is_fair: bool,
    pub rate: RateLimit,
}

/// Among the ready keys of one priority, the one with the least rank goes first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// This is 0 unless the group is fair.
    pub leases: u64,
    /// In a fair group this is the line's turn, and otherwise its first sequence.
    pub order: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Standing {
    /// The key has nothing parked, or waits for a lease or a claim to end, or to be resumed.
    #[default]
    Idle,
    /// A pop can take the first message of the key's line in this partition.
    Ready(PartitionId, Rank),
    /// The key waits for its pause to end, or for its rate.
    Until(Tick),
}

#[derive(Clone, Copy, Default)]
pub struct Assessment {
    pub standing: Standing,
    pub counts: KeyCounts,
    /// How many of the ready messages the key's rate allows now.
    pub leasable: u64,
}

/// What the key's row says of it while it is not in memory.
#[derive(Clone, Copy)]
pub struct Stored {
    pub counts: KeyCounts,
    pub reminder: Option<Reminder>,
}

#[derive(Clone)]
pub struct KeyState {
    pub name: MessageKey,
    pub queue: QueueId,
    pub leases: u64,
    /// The highest priority comes first.
    pub lines: Vec<Line>,
    pub paused_until: Tick,
    pub bucket: Bucket,
    /// What the key has last added to its group's agenda and counts.
    pub assessed: Assessment,
    /// What it has last added to its group's memory.
    pub bytes: usize,
    /// A key that has no row has none.
    pub stored: Option<Stored>,
    /// Whether the row must be written in this commit.
    pub must_save: bool,
    /// Whether the row is as it would be written now, so that the key can leave memory without a write.
    pub is_saved: bool,
    /// Whether anything has happened to the key since the last search for idle ones.
    pub is_used: bool,
    /// Whether its runs may begin with messages that left them before the start, after its row was written.
    pub may_lag: bool,
    /// Whether its first parked message cannot be read.
    pub is_damaged: bool,
}

impl Policy {
    pub fn new(group: GroupId, queues: u32, settings: &GroupSettings) -> Self {
        let rate = RateLimit::of(settings.key_rate);
        Self { group, queues, per_key: settings.per_key, is_fair: settings.fair, rate }
    }
}

/// Rows.
impl KeyState {
    /// The state of a key that has no row, and whose bucket is full at this time.
    pub fn new(name: MessageKey, policy: &Policy, full_at_ns: u64) -> Self {
        let (queue, full_at_ns) = match *name {
            [NO_KEY, high, low] => (QueueId(u16::from_be_bytes([high, low])), 0),
            _ => (queue_of_key(&name, policy.queues), full_at_ns),
        };
        Self {
            name,
            queue,
            leases: 0,
            lines: Vec::new(),
            paused_until: Tick::ZERO,
            bucket: policy.rate.bucket(full_at_ns),
            assessed: Assessment::default(),
            bytes: 0,
            stored: None,
            must_save: false,
            is_saved: false,
            is_used: false,
            may_lag: false,
            is_damaged: false,
        }
    }

    /// Takes over the key's row. Of one from before the last seek, only the pause and the bucket hold.
    pub fn restore(&mut self, row: KeyRow, generation: u64, policy: &Policy, now: Tick) {
        // A row of format 1 has no counts, and no reminder either. It must get one before the key's leases end.
        self.must_save = row.counts.is_none();
        let mut counts = row.counts.unwrap_or_default();
        if row.generation == generation {
            self.lines = row.lines.into_iter().map(Line::new).collect();
        } else {
            (counts, self.must_save) = (counts.without_messages(), true);
        }
        let stored = policy.rate.adopt(row.bucket.unwrap_or_default(), now);
        self.bucket = policy.rate.bucket(stored.full_at_ns.max(self.bucket.full_at_ns));
        self.paused_until = Tick::from_micros(row.paused_until_us);
        (self.assessed.counts, self.stored) = (counts, Some(Stored { counts, reminder: row.reminder }));
    }

    /// Brings the bucket under the present rate. One that a lower rate has made slow to fill is worth a write.
    pub fn adopt_rate(&mut self, policy: &Policy, now: Tick) {
        let old = self.bucket;
        if old != Bucket::default() || policy.rate.is_set() {
            self.bucket = policy.rate.adopt(old, now);
            self.must_save |= self.bucket.full_at_ns > old.full_at_ns;
        }
    }

    pub fn needs_row(&self, now: Tick) -> bool {
        self.lines.iter().any(Line::needs_row) || self.paused_until.max(rate::full_at(self.bucket)) > now
    }

    /// The row describes the key as if it had neither a lease nor a window, since changes of those do not write it.
    /// A key that has either is in memory, also after a start, and there its row counts for nothing.
    pub fn row(&self, generation: u64, policy: &Policy, now: Tick) -> KeyRow {
        let lines = self.lines.iter().filter(|line| line.needs_row()).map(|line| line.row);
        let stored = Self { name: self.name.clone(), lines: lines.clone().map(Line::new).collect(), ..*self };
        let Assessment { standing, counts, .. } = stored.assess(policy, 0, now);
        let timer = |time: Tick| Reminder { number: time.as_micros(), priority: None };
        let reminder = match standing {
            Standing::Ready(partition, rank) => {
                // How the messages without a key rank is known only once they are in memory.
                let number = if is_keyless(&self.name) { 0 } else { rank.order };
                Some(Reminder { number, priority: Some(partition.priority.into()) })
            }
            Standing::Until(time) => Some(timer(time)),
            Standing::Idle => Some(rate::full_at(self.bucket)).filter(|&full| full > now).map(timer),
        };
        KeyRow {
            lines: lines.collect(),
            generation,
            paused_until_us: if Bug::SavesNoPause.is_planted() { 0 } else { self.paused_until.as_micros() },
            written_at_us: now.as_micros(),
            bucket: Some(self.bucket).filter(|&bucket| rate::full_at(bucket) > now),
            counts: Some(counts),
            reminder,
        }
    }

    pub fn memory_bytes(&self) -> usize {
        let lines = self.lines.iter().map(Line::memory_bytes).sum::<usize>();
        size_of::<Self>() + OVERHEAD_BYTES + self.name.len() + lines
    }
}

/// Lines and claims.
impl KeyState {
    pub fn backlog(&self) -> u64 {
        self.lines.iter().map(Line::len).fold(0, u64::saturating_add)
    }

    /// The line of the highest priority that has a message. Those below wait for it.
    pub fn first_line(&self) -> Option<&Line> {
        self.lines.iter().find(|line| line.len() > 0)
    }

    pub fn id_of(&self, group: GroupId, line: &Line) -> LineId<'_> {
        LineId { group, key: &self.name, partition: self.partition(line.row.priority) }
    }

    pub fn partition(&self, priority: u32) -> PartitionId {
        PartitionId { queue: self.queue, priority: priority as u8 }
    }

    /// Gives the line of this priority, which may be a new one.
    pub fn line(&mut self, group: GroupId, priority: u32) -> (&mut Line, LineId<'_>) {
        let at = self.lines.partition_point(|line| line.row.priority > priority);
        if self.lines.get(at).is_none_or(|line| line.row.priority != priority) {
            self.lines.reserve_exact(1);
            self.lines.insert(at, Line::new(KeyLine { priority, ..Default::default() }));
        }
        let partition = self.partition(priority);
        (&mut self.lines[at], LineId { group, key: &self.name, partition })
    }

    /// Gives a message that is neither leased nor parked, and keeps one of this priority waiting.
    pub fn claimant(&self, priority: u32) -> Option<OffsetRange> {
        self.at_least(priority).filter(|line| line.row.claims > 0).find_map(|line| line.row.claimed_by)
    }

    pub fn claim(&mut self, group: GroupId, place: OffsetRange) {
        let (line, _) = self.line(group, place.priority);
        (line.row.claims, line.row.claimed_by, line.must_save) = (line.row.claims + 1, Some(place), true);
    }

    /// The message is leased, parked or dropped, so any claim that it had is over.
    pub fn end_claim(&mut self, group: GroupId, place: OffsetRange) {
        if place.claims_key {
            let (line, _) = self.line(group, place.priority);
            (line.row.claims, line.must_save) = (line.row.claims.saturating_sub(1), true);
        }
    }

    fn at_least(&self, priority: u32) -> impl Iterator<Item = &Line> {
        self.lines.iter().take_while(move |line| line.row.priority >= priority)
    }
}

/// The rules.
impl KeyState {
    /// How many more leases of this priority `per_key` allows, if the key has `leases`.
    pub fn room(&self, policy: &Policy, leases: u64, priority: u32) -> u64 {
        let claims = self.at_least(priority).map(|line| line.row.claims).fold(leases, u64::saturating_add);
        if is_keyless(&self.name) { u64::MAX } else { policy.per_key.max_leases().saturating_sub(claims) }
    }

    /// How many more leases the key's rate allows now.
    pub fn allowance(&self, policy: &Policy, now: Tick) -> u64 {
        if is_keyless(&self.name) { u64::MAX } else { policy.rate.allowance(self.bucket, now) }
    }

    /// Whether a message that is in none of the key's lines must join one.
    pub fn must_wait(&self, policy: &Policy, place: OffsetRange, sequence: u64, now: Tick) -> bool {
        let is_own = |line: &Line| line.row.priority == place.priority;
        let own_line = self.lines.iter().find(|line| is_own(line));
        let is_busy = if place.claims_key {
            // A looser setting can leave several claims, which must then get in line again.
            let has_rival = policy.per_key.keeps_order() && own_line.is_some_and(|line| line.row.claims > 1);
            has_rival || self.leases >= policy.per_key.max_leases()
        } else {
            self.room(policy, self.leases, place.priority) == 0
                || self.at_least(place.priority).any(|line| !is_own(line) && line.len() > 0)
        };
        is_busy
            || own_line.is_some_and(|line| line.least_sequence() < sequence)
            || self.paused_until > now
            || self.allowance(policy, now) == 0
    }

    /// Says where the key stands, if it has `leases`.
    pub fn assess(&self, policy: &Policy, leases: u64, now: Tick) -> Assessment {
        let (backlog, mut found) = (self.backlog(), Assessment::default());
        if self.paused_until > now {
            (found.counts.paused, found.counts.paused_keys) = (backlog, 1);
            if self.paused_until < Tick::NEVER {
                found.standing = Standing::Until(self.paused_until);
            }
            return found;
        }
        let Some(line) = self.first_line().filter(|_| !self.is_damaged) else { return found };
        let allowance = self.allowance(policy, now);
        if allowance == 0 {
            (found.counts.limited, found.standing) =
                (backlog, Standing::Until(policy.rate.opens_at(self.bucket)));
            return found;
        }
        found.counts.ready = backlog.min(self.room(policy, leases, line.row.priority));
        found.leasable = found.counts.ready.min(allowance);
        if found.counts.ready > 0 {
            let rank = match policy.is_fair && !is_keyless(&self.name) {
                true if Bug::IgnoresLeasesInTurns.is_planted() => Rank { leases: 0, order: line.row.turn },
                true => Rank { leases, order: line.row.turn },
                false => Rank { leases: 0, order: line.least_sequence() },
            };
            found.standing = Standing::Ready(self.partition(line.row.priority), rank);
        }
        found
    }
}
