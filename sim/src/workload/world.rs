//! The state of one simulated run: the broker, its model, the disk and the clients.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use popq_protocol::wire::{self, request::Call};
use rand::{SeedableRng, rngs::ChaCha8Rng, seq::IndexedRandom};

use crate::{calls, model::Model, node::Sim};

/// How often a run met each kind of event.
pub type Met = BTreeMap<&'static str, u64>;

#[derive(Clone)]
pub struct Try {
    pub(super) request: u64,
    pub(super) call: Call,
    pub(super) token: Option<Arc<wire::TokenInfo>>,
    pub(super) first_at: Duration,
    pub(super) at: Duration,
}

pub struct World {
    pub(super) random: ChaCha8Rng,
    pub(super) broker: Sim,
    pub(super) model: Model,
    /// When the disk will finish the commit that it has.
    pub(super) sync_done: Option<Duration>,
    /// Whether the store has that commit already.
    pub(super) written: bool,
    /// When that commit began, and when the last one did that is stored.
    pub(super) sync_began: Duration,
    pub(super) last_stored: Duration,
    pub(super) unanswered: BTreeMap<u64, Try>,
    /// Tries that may be made again: their reply was lost, or the network repeats them.
    pub(super) repeatable: Vec<Try>,
    /// The live waiters, and since when the model knows of them.
    pub(super) waiting: BTreeMap<u64, (wire::Pop, Duration)>,
    pub(super) held: Vec<Bytes>,
    pub(super) settled: Vec<Bytes>,
    /// The ids of the messages sent, the scheduled and held ones last.
    pub(super) ids: Vec<u64>,
    /// The ids of the messages that pops have given.
    pub(super) delivered: Vec<u64>,
    /// The last that was made. It may have been revoked.
    pub(super) token: Option<Arc<wire::TokenInfo>>,
    pub(super) requests: u64,
    pub(super) faults: bool,
    pub(super) met: Met,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut broker, mut model) = (Sim::new(), Model::default());
        broker.call(calls::create_topic("letters", 1));
        model.wall.step(Duration::ZERO, broker.wall_offset_ms);
        Self {
            random: ChaCha8Rng::seed_from_u64(seed),
            broker,
            model,
            sync_done: None,
            written: false,
            sync_began: Duration::ZERO,
            last_stored: Duration::ZERO,
            unanswered: BTreeMap::new(),
            repeatable: Vec::new(),
            waiting: BTreeMap::new(),
            held: Vec::new(),
            settled: Vec::new(),
            ids: Vec::new(),
            delivered: Vec::new(),
            token: None,
            requests: 0,
            faults: true,
            met: Met::new(),
        }
    }

    pub fn one_of<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }
}
