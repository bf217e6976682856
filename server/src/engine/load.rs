//! Building the engine's memory from rows: at a start, and after a failed commit.

use std::sync::Arc;

use bytes::Bytes;
use popq_protocol::limits::MAX_QUEUES;

use super::{
    Engine, Rules, Tick,
    alarms::Alarms,
    catalog::{Catalog, Group, Topic},
    forget::Forget,
    leases::{Checkpoint, Leases},
    log::Log,
    outlook::Outlook,
    revive::Grace,
    waiters::Waiters,
};
use crate::store::{
    Family, RowQueue, Rows, Space, Store, StoreError,
    keys::{self, CheckpointId, Meta},
    rows,
};

/// The year 2200. A wall clock that says more is wrong, and must not use up the ids.
const LATEST_WALL_MS: u64 = 7_258_118_400_000;

impl Engine {
    /// `random` becomes the epoch if the store is empty.
    pub fn load(store: Arc<dyn Store>, rules: Rules, random: u64, wall_ms: u64) -> Result<Self, StoreError> {
        let mut rows = Rows::new(store);
        let (mut state, mut catalog) = load_catalog(&rows, random)?;

        let (mut leases, mut keyed) = (Leases::default(), Vec::new());
        rows.for_each(Family::Checkpoints, keys::all(), |key, value| {
            let row: rows::Checkpoint = rows::decode(Family::Checkpoints, key, value)?;
            let checkpoint = Checkpoint::load(&rows, key, &row)?;
            if let Some((_, group)) = catalog.owner(&checkpoint) {
                group.in_flight += checkpoint.held().count() as u64;
            }
            keyed.extend(row.keyed.then_some(checkpoint.id));
            leases.schedule_at_deadline(checkpoint);
            Ok(())
        })?;
        let mut log = Log::new(rules.header_cache_bytes);
        for id in keyed {
            let Some(mut checkpoint) = leases.take(id) else { continue };
            if let Some((topic, group)) = catalog.owner(&checkpoint) {
                load_keys(&mut rows, &mut log, topic, group, &mut checkpoint)?;
            }
            leases.schedule_at_deadline(checkpoint);
        }

        // Ids jump ahead to the wall clock. So they are not used again even if the store has gone
        // back in time, as a copy or an unsynced store can. Message ids stay below 2^56, which
        // leaves a byte to name an engine. Fencing numbers stay below 2^53, so JSON can hold them.
        let wall_ms = wall_ms.min(LATEST_WALL_MS);
        state.next_message = state.next_message.max(wall_ms << 12);
        state.next_checkpoint = state.next_checkpoint.max(wall_ms * 1000);

        // An alarm that is too early only finds the true time.
        let (mut retries, mut timers, mut loosening) = (Alarms::new(), Alarms::new(), Alarms::new());
        let mut forwards = Alarms::new();
        for group in catalog.groups_mut() {
            forwards.set(group.id, group.has_letters_to_forward().then_some(Tick::ZERO));
            if group.counts.retrying > 0 {
                group.retries = RowQueue::stored(keys::retries(group.id));
                retries.set(group.id, Some(Tick::ZERO));
            }
            group.expiries = RowQueue::stored(keys::expiries(group.id));
            loosening.set(group.id, group.counts.loosen_from.as_ref().map(|_| Tick::ZERO));
        }
        let (mut trims, mut holding) = (Alarms::new(), std::collections::BTreeSet::new());
        let mut looks = Alarms::new();
        for topic in catalog.topics_after("") {
            looks.set(topic.id, (topic.sent() > 0).then_some(Tick::ZERO));
            timers.set(topic.id, (topic.pending.counts().scheduled > 0).then_some(0));
            holding.extend((topic.pending.counts().held > 0).then_some(topic.id));
            trims.set(topic.id, (topic.messages() > 0).then_some(Tick::ZERO));
        }
        let (now, next) = (Tick::from_micros(state.clock_us), CheckpointId(state.next_checkpoint));
        let grace = Grace::at_start(rules.revive_grace, now, next, state.stalls.clone());
        let (forget, waiters) = (Forget::load(), Waiters::default());
        Ok(Self {
            sealed_checkpoints: state.next_checkpoint,
            confirmed_checkpoints: state.next_checkpoint,
            rules,
            rows,
            state,
            catalog,
            log,
            leases,
            grace,
            retries,
            timers,
            loosening,
            forwards,
            trims,
            looks,
            troubles: Default::default(),
            holding,
            effort: 0,
            space: Space::PLENTY,
            forget,
            waiters,
        })
    }
}

pub fn load_catalog(rows: &Rows, random: u64) -> Result<(rows::State, Catalog), StoreError> {
    let (mut state, mut catalog) = (rows::State { epoch: random, ..Default::default() }, Catalog::default());
    rows.for_each(Family::Meta, keys::all(), |key, value| load_meta(&mut state, &mut catalog, key, value))?;
    if let Some(topic) = catalog.topics_after("").find(|topic| !is_possible(topic)) {
        return Err(rows::damaged(
            Family::Meta,
            &Meta::Topic(topic.id).key(),
            "the topic's counts are impossible",
        ));
    }
    catalog.tokens.epoch = state.epoch;
    Ok((state, catalog))
}

/// Whether its numbers can be added and subtracted as the engine does.
fn is_possible(topic: &Topic) -> bool {
    const MOST: u64 = 1 << 60;
    let rows::TopicCounts { scheduled, held, bytes } = *topic.pending.counts();
    let extents = || topic.extents.values();
    let sizes =
        extents().flat_map(|extent| [extent.tail.offset, extent.tail.bytes]).chain([scheduled, held, bytes]);
    sizes.fold(0, u64::saturating_add) < MOST
        && extents()
            .all(|extent| extent.head.offset <= extent.tail.offset && extent.head.bytes <= extent.tail.bytes)
}

/// A damaged run must not keep the broker from starting. Its leases then count for no key.
fn load_keys(
    rows: &mut Rows,
    log: &mut Log,
    topic: &Topic,
    group: &mut Group,
    checkpoint: &mut Checkpoint,
) -> Result<(), StoreError> {
    for (index, span) in checkpoint.held().map(|(index, lease)| (index, lease.span)).collect::<Vec<_>>() {
        match log.run_for(rows, topic, group.id, span).and_then(|run| run.steering(span.offset)) {
            Ok(steering) => {
                steering.key.into_iter().for_each(|key| checkpoint.set_key(index, group.leased.add(&key)))
            }
            Err(error @ StoreError::Damaged(_)) => {
                tracing::error!(%error, "cannot read the key of a leased message");
                group.loosen();
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn load_meta(
    state: &mut rows::State,
    catalog: &mut Catalog,
    key: &[u8],
    value: Bytes,
) -> Result<(), StoreError> {
    fn row<T: prost::Message + Default>(key: &[u8], value: Bytes) -> Result<T, StoreError> {
        rows::decode(Family::Meta, key, value)
    }
    let orphan = || rows::damaged(Family::Meta, key, "what it belongs to is missing");
    match Meta::parse(key).ok_or_else(|| rows::damaged(Family::Meta, key, "its key is of no known kind"))? {
        Meta::State => *state = row(key, value)?,
        Meta::Applied => {}
        Meta::Token(_) => catalog.tokens.insert(row(key, value)?),
        Meta::Topic(id) => match row::<rows::Topic>(key, value)? {
            topic if (1..=MAX_QUEUES).contains(&topic.queues) => catalog.insert_topic(id, topic),
            _ => return Err(rows::damaged(Family::Meta, key, "its number of queues is impossible")),
        },
        Meta::TopicCounts(id) => catalog.topic_mut(id).ok_or_else(orphan)?.pending.restore(row(key, value)?),
        Meta::Tail(id, log) => {
            let (topic, tail) = (catalog.topic_mut(id).ok_or_else(orphan)?, row::<rows::Tail>(key, value)?);
            topic.last_ready_ms = topic.last_ready_ms.max(tail.last_ms);
            topic.extents.entry(log).or_default().tail = tail;
        }
        Meta::Head(id, log) => {
            let extent = catalog.topic_mut(id).ok_or_else(orphan)?.extents.entry(log).or_default();
            extent.head = row(key, value)?;
            extent.outlook = Outlook::restore(extent.head.tally.take());
        }
        Meta::Group(id) => catalog.insert_group(id, row(key, value)?).ok_or_else(orphan)?,
        Meta::Counts(id) => catalog.get_mut(id).ok_or_else(orphan)?.1.counts = row(key, value)?,
        Meta::Cursor(id, log) => {
            catalog.get_mut(id).ok_or_else(orphan)?.1.progress(log).restore(row(key, value)?)
        }
    }
    Ok(())
}
