//! What becomes of one group's messages.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytes::Bytes;
use popq_protocol::wire::{self, KeyMode};

use super::{
    flow::Flow,
    times::{During, MOST_LATE},
};
use crate::time::{GRACE, ms, secs};

/// The broker finds that it has stalled when it misses a wake, and it plans one this often.
const NOTICES_WITHIN: Duration = ms(500);

pub type Overtakers = BTreeMap<u64, BTreeSet<Option<String>>>;

pub struct Group {
    pub invisible: Duration,
    pub max_in_flight: u64,
    pub paused: bool,
    pub changed_at: Duration,
    pub fixed: Fixed,
    pub per_key: wire::PerKey,
    pub once_for: Duration,
    pub keys_changed_at: Option<Duration>,
    pub is_fair: bool,
    /// Whether messages without a key may be in lines.
    pub has_been_fair: bool,
    /// For each message that has been ready while its key had no lease, the keys that were served meanwhile.
    pub overtakers: Overtakers,
    pub flow: Flow,
    /// When each key's done marker runs out.
    pub done: BTreeMap<String, During>,
    /// When a lease of each key last ended.
    pub key_used_at: BTreeMap<String, Duration>,
    /// Some may have been skipped or have expired.
    pub unacked: BTreeMap<u64, Unacked>,
    /// If the group forwards them, some may have moved.
    pub dead: BTreeMap<u64, Letter>,
    /// The letters that were purged or moved, and whether no seek has come since.
    pub removed: BTreeMap<u64, bool>,
    pub acked: u64,
    pub revived: u64,
    pub purged: u64,
    pub moved: u64,
    /// Known to have been skipped or to have expired.
    pub gone: u64,
    /// How many may have been trimmed before it was made.
    pub unsure: u64,
    /// How many may have been finished before a seek gave them again.
    pub replayed: u64,
    pub filters: bool,
}

/// These settings never change, or the model could not tell which applied to a revive.
#[derive(Clone, Copy, PartialEq)]
pub struct Fixed {
    pub max_attempts: u32,
    pub backoff: (Duration, Duration),
    pub max_age_ms: Option<u64>,
    /// The group's dead letters move to the topic `letters`.
    pub forwards: bool,
}

#[derive(Clone, Debug)]
pub struct Letter {
    pub attempts: u32,
    /// A part of it.
    pub error: String,
    pub died_by: Duration,
}

pub struct Unacked {
    /// Pops go by this.
    pub sequence: (u64, u64),
    pub attempt: u32,
    pub revives: u32,
    pub receipt: Option<Bytes>,
    /// When its delay or backoff ends, if it has one.
    pub waits: Option<During>,
    since: Duration,
    pub key: Option<String>,
    /// When it was sent or redriven, and whether it has not been popped since.
    pub arrived: During,
    pub fresh: bool,
    pub may_be_skipped: bool,
    /// It was here when `per_key` changed.
    pub unordered: bool,
}

#[derive(Debug)]
pub struct Lease {
    pub topic: String,
    pub group: String,
    pub id: u64,
    pub fence: u64,
    pub popped_at: Duration,
    /// When it must be revived, but for grace.
    pub due: During,
    /// Its earliest deadline, and the earliest time by which the broker has run for a grace since.
    pub deadline: Duration,
    pub grace_is_spent: Duration,
    pub unstarted: bool,
    /// A retry-now came when it may have been revived already.
    pub hurried: bool,
    pub ended: Option<(End, Duration)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Acked,
    AckedWithSends,
    Released,
    Nacked,
    Rejected,
    Revived,
    Deleted,
}

impl Lease {
    /// By when it is certainly revived.
    pub fn latest(&self, calm_since: Duration) -> Duration {
        let spared_until = if self.popped_at <= calm_since { calm_since + GRACE } else { Duration::ZERO };
        self.due.to.max(spared_until) + MOST_LATE
    }

    pub fn set_deadline(&mut self, due: During) {
        (self.due, self.deadline, self.grace_is_spent) = (due, due.from, due.from + GRACE);
    }

    pub fn spare(&mut self, absence: During, rewind: Duration, calm_since: Duration) {
        if self.due.from > absence.from {
            // Within a grace, the broker need not have planned to wake at the deadline.
            let is_awaited = self.deadline > absence.from && calm_since + GRACE <= absence.from;
            let noticed = if is_awaited { absence.from } else { absence.from + NOTICES_WITHIN };
            self.grace_is_spent += absence.to.saturating_sub(self.deadline.max(noticed));
            self.due.from = self.due.from.max(self.grace_is_spent.min(absence.to + GRACE));
        }
        self.due.to += rewind;
    }
}

impl Unacked {
    /// If it is not leased.
    pub fn ready_by(&self) -> Duration {
        self.waits.map_or(self.since, |waits| waits.to + MOST_LATE)
    }

    pub fn is_certainly_ready(&self, when: During, calm_since: Duration) -> bool {
        self.receipt.is_none()
            && (self.waits.is_none() || self.ready_by().max(calm_since + MOST_LATE) < when.from)
    }

    pub fn is_certainly_waiting(&self, when: During) -> bool {
        self.waits.is_some_and(|waits| when.to < waits.from)
    }
}

impl Group {
    pub fn new(now: Duration) -> Self {
        Self {
            invisible: secs(30),
            max_in_flight: 1_000_000,
            paused: false,
            changed_at: now,
            fixed: Fixed {
                max_attempts: 16,
                backoff: (secs(1), secs(600)),
                max_age_ms: None,
                forwards: false,
            },
            per_key: wire::PerKey::default(),
            once_for: secs(24 * 3600),
            keys_changed_at: None,
            is_fair: false,
            has_been_fair: false,
            overtakers: Overtakers::new(),
            flow: Flow::default(),
            done: BTreeMap::new(),
            key_used_at: BTreeMap::new(),
            unacked: BTreeMap::new(),
            gone: 0,
            unsure: 0,
            replayed: 0,
            filters: false,
            dead: BTreeMap::new(),
            acked: 0,
            revived: 0,
            removed: BTreeMap::new(),
            purged: 0,
            moved: 0,
        }
    }

    pub fn add(&mut self, id: u64, message: &wire::Message, sequence: (u64, u64), when: During) {
        let key = message.key.clone();
        let may_be_skipped =
            key.as_ref().and_then(|key| self.done.get(key)).is_some_and(|until| when.from <= until.to);
        let may_be_skipped = may_be_skipped || self.filters_out(message);
        let unacked = Unacked {
            sequence,
            attempt: 1,
            revives: 0,
            receipt: None,
            waits: None,
            since: when.to,
            key,
            arrived: when,
            fresh: true,
            may_be_skipped,
            unordered: false,
        };
        self.unacked.insert(id, unacked);
    }

    pub fn filters_out(&self, message: &wire::Message) -> bool {
        self.filters && message.properties.get("x").is_some_and(|size| size.len() > 1)
    }

    pub fn is_ordered(&self) -> bool {
        matches!(self.per_key.mode(), KeyMode::Ordered | KeyMode::Once)
    }

    pub fn set_per_key(&mut self, per_key: wire::PerKey, now: Duration) {
        if std::mem::replace(&mut self.per_key, per_key) != per_key {
            self.keys_changed_at = Some(now);
            self.unacked.values_mut().for_each(|message| message.unordered = true);
        }
    }

    pub fn set_flow(&mut self, settings: &wire::GroupSettings, now: Duration) {
        let is_fair = settings.fair.unwrap_or(self.is_fair);
        if self.flow.set(settings, now) | (std::mem::replace(&mut self.is_fair, is_fair) != is_fair) {
            self.keys_changed_at = Some(now);
        }
        self.has_been_fair |= is_fair;
        self.overtakers.clear();
    }

    /// Of the leases that are not known to have ended.
    pub fn receipts(&self) -> Vec<Bytes> {
        self.unacked.values().filter_map(|message| message.receipt.clone()).collect()
    }

    pub fn is_last_attempt(&self, id: u64) -> bool {
        self.fixed.max_attempts != 0 && self.unacked[&id].attempt >= self.fixed.max_attempts
    }

    pub fn end(&mut self, lease: &mut Lease, end: End, when: During) -> &mut Unacked {
        lease.ended = Some((end, when.from));
        let message = self.unacked.get_mut(&lease.id).unwrap();
        (message.receipt, message.since) = (None, when.to);
        self.key_used_at.extend(message.key.clone().map(|key| (key, when.to)));
        message
    }

    pub fn ack(&mut self, lease: &mut Lease, end: End, when: During) {
        self.end(lease, end, when);
        self.finish(lease.id, when);
    }

    /// It is acked, and no lease holds it.
    pub fn finish(&mut self, id: u64, when: During) {
        let key = self.unacked.remove(&id).unwrap().key;
        self.key_used_at.extend(key.clone().map(|key| (key, when.to)));
        self.acked += 1;
        if let Some(done) = key.clone().filter(|_| self.per_key.mode() == KeyMode::Once) {
            self.done.insert(done, when.later(self.once_for, self.once_for));
            self.unacked.values_mut().for_each(|message| message.may_be_skipped |= message.key == key);
        }
    }

    pub fn release(&mut self, lease: &mut Lease, mut delay: Duration, pause: Duration, when: During) {
        match &self.unacked[&lease.id].key {
            _ if pause.is_zero() => {}
            Some(key) => self.flow.pause(key, when.later(pause, pause), true),
            None => delay = delay.max(pause),
        }
        self.end(lease, End::Released, when).waits = (!delay.is_zero()).then(|| when.later(delay, delay));
    }

    /// Without a delay, the backoff applies.
    pub fn fail(&mut self, lease: &mut Lease, end: End, delay: Option<Duration>, error: &str, when: During) {
        let (dies, (least, most)) =
            (end == End::Rejected || self.is_last_attempt(lease.id), self.fixed.backoff);
        let message = self.end(lease, end, when);
        let attempt = message.attempt;
        let middle = (least * (1 << (attempt - 1).min(20))).min(most);
        let backoff = when.later((middle * 3 / 4).max(least), (middle * 5 / 4).min(most));
        message.attempt += 1;
        message.waits =
            delay.map_or(Some(backoff), |delay| (!delay.is_zero()).then(|| when.later(delay, delay)));
        if dies {
            self.unacked.remove(&lease.id);
            self.dead
                .insert(lease.id, Letter { attempts: attempt, error: error.to_owned(), died_by: when.to });
        }
    }

    /// The letter is found to have moved.
    pub fn move_letter(&mut self, id: u64) {
        assert!(self.fixed.forwards, "the dead letter {id} is gone");
        self.dead.remove(&id);
        self.removed.insert(id, true);
        self.moved += 1;
    }

    /// The lease is found to have been revived, no later than `by`.
    pub fn revive(&mut self, lease: &mut Lease, by: Duration) {
        assert!(lease.due.from <= by, "revived by {by:?}, which is early: {lease:?}");
        let when = During { from: lease.due.from, to: by };
        self.revived += 1;
        if lease.unstarted {
            self.end(lease, End::Revived, when);
            return;
        }
        let revives = &mut self.unacked.get_mut(&lease.id).unwrap().revives;
        *revives += 1;
        let delay = (*revives <= 2).then_some(Duration::ZERO);
        self.fail(lease, End::Revived, delay, "the lease ran out", when);
        if let Some(waits) = self.unacked.get_mut(&lease.id).and_then(|message| message.waits.as_mut()) {
            waits.from = if lease.hurried { Duration::ZERO } else { waits.from };
            // It may have been revived before a restart, which sets the clock back.
            waits.to = waits.to.max(lease.due.to + (waits.to - by));
        }
    }
}
