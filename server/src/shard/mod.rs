//! One running engine: its two threads, the way to them, and the reads that follow its answers.

mod commit_loop;
mod waiting;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

use commit_loop::{CommitLoop, Event, ReplyTo};
use popq_engine::{
    ChunkBodies, Request, Response, Rules, Target, Tokens, WaiterId,
    rows::{Committer, Rows, Space, Store, StoreError, chunks::Chunk},
};
use popq_protocol::wire::{Code, Refusal, reply::Answer};
use popq_storage::{Activity, BodyCache, Search};
use tokio::sync::{Semaphore, oneshot, watch};
use waiting::WaitingPops;

use crate::meters::Meters;

/// The most settles, and the most other commands, that are submitted and not yet answered. More wait their turn.
const MAX_ADMITTED: usize = 8192;
/// The most searches that read the store at once.
const MAX_SEARCHES: usize = 2;

pub struct Shard {
    pub rules: Rules,
    /// The engine's steps, which wait for the disk when they read.
    pub steps: Arc<Activity>,
    settings_version: Arc<AtomicU64>,
    is_loaded: Arc<AtomicBool>,
    events: mpsc::Sender<Event>,
    admissions: Arc<Semaphore>,
    settle_admissions: Arc<Semaphore>,
    searches: Arc<Semaphore>,
    store: Arc<dyn Store>,
    bodies: Arc<BodyCache>,
    waiting: Arc<WaitingPops>,
    /// This is closed when the commit loop has ended.
    running: watch::Receiver<()>,
}

/// A pop that may wait. Dropping it gives up its place.
pub struct Waiter<'a> {
    shard: &'a Shard,
    pub id: WaiterId,
    pub woken: oneshot::Receiver<()>,
    /// Whether the engine may have the pop in a line.
    pub is_in_line: bool,
}

impl Shard {
    /// Starts the threads. Unless the store is replicated, it first loads the engine, which blocks.
    /// `tokens` is told the tokens whenever a change of them is confirmed.
    pub fn start<S: Store + Committer + 'static>(
        store: Arc<S>,
        rules: Rules,
        body_cache_bytes: usize,
        tokens: watch::Sender<Tokens>,
        meters: Meters,
    ) -> Result<Self, StoreError> {
        let ((events, inbox), (alive, running)) = (mpsc::channel(), watch::channel(()));
        let shard = Self {
            rules,
            steps: Arc::default(),
            settings_version: Arc::default(),
            is_loaded: Arc::default(),
            events: events.clone(),
            admissions: Semaphore::new(MAX_ADMITTED).into(),
            settle_admissions: Semaphore::new(MAX_ADMITTED).into(),
            searches: Semaphore::new(MAX_SEARCHES).into(),
            store: store.clone(),
            bodies: BodyCache::new(store.clone(), body_cache_bytes).into(),
            waiting: Arc::default(),
            running,
        };
        let commit_loop = CommitLoop {
            store: store.clone(),
            committer: store,
            rules: shard.rules.clone(),
            tokens,
            bodies: shard.bodies.clone(),
            waiting: shard.waiting.clone(),
            is_loaded: shard.is_loaded.clone(),
            settings_version: shard.settings_version.clone(),
            meters,
            steps: shard.steps.clone(),
        };
        let engine = (!commit_loop.committer.is_replicated()).then(|| commit_loop.load()).transpose()?;
        let run = move || {
            let _alive = alive;
            commit_loop.run(engine, &inbox, &events);
            commit_loop.waiting.wake_all();
        };
        let spawned = thread::Builder::new().name("popq-engine".into()).spawn(run);
        spawned
            .map(|_| shard)
            .map_err(|error| StoreError::Failed(format!("cannot start the engine's thread: {error}")))
    }

    /// Gives what to call whenever this node becomes the leader of its cluster, or ceases to be.
    pub fn lead_listener(&self) -> impl Fn() + Send + 'static + use<> {
        let events = self.events.clone();
        move || drop(events.send(Event::LeadChanged))
    }

    /// Whether the engine is loaded. In a cluster, only the leader's is.
    pub fn is_loaded(&self) -> bool {
        self.is_loaded.load(SeqCst)
    }

    /// Whether the commit loop has not ended.
    pub fn is_running(&self) -> bool {
        self.running.has_changed().is_ok()
    }

    /// This number changes before anybody is told that the settings of a topic or group have.
    pub fn settings_version(&self) -> u64 {
        self.settings_version.load(SeqCst)
    }

    /// Gives the engine's response, once all that it rests on is durable.
    pub async fn submit(&self, request: Request) -> Result<Response, Refusal> {
        let line = if request.command.is_settle() { &self.settle_admissions } else { &self.admissions };
        let admission = line.clone().acquire_owned().await.map_err(|_| stopping())?;
        let (reply, response) = oneshot::channel();
        let ticket =
            ReplyTo { reply, _admission: admission, changes_settings: request.command.changes_settings() };
        self.events.send(Event::Submit(request, ticket)).map_err(|_| stopping())?;
        response.await.map_err(|_| stopping().maybe_applied())?
    }

    /// A waiter is made before its pop is submitted, so that no wake is missed.
    pub fn waiter(&self) -> Waiter<'_> {
        let (id, woken) = self.waiting.register();
        Waiter { shard: self, id, woken, is_in_line: true }
    }

    /// Gives the bodies of each of the chunks, or `None` if one is deleted.
    pub async fn bodies(&self, chunks: &[Arc<Chunk>]) -> Result<Option<Vec<ChunkBodies>>, StoreError> {
        let slots = self.bodies.slots(chunks);
        for slot in slots.iter().filter(|slot| !slot.is_filled()) {
            let _reading = slot.reading.lock().await;
            if !slot.is_filled() {
                let (cache, chunks, slots) = (self.bodies.clone(), chunks.to_vec(), slots.clone());
                return tokio::task::spawn_blocking(move || cache.fill(&chunks, &slots))
                    .await
                    .map_err(|_| StoreError::Closed)?;
            }
        }
        self.bodies.fill(chunks, &slots)
    }

    /// Reads one page of a search that the engine has permitted.
    pub async fn search(&self, search: Search, target: Option<Target>) -> Result<Answer, Refusal> {
        let place = self.searches.clone().acquire_owned().await.map_err(|_| stopping())?;
        let (rows, bounds) = (Rows::new(self.store.clone()), self.rules.bounds);
        tokio::task::spawn_blocking(move || (search.run(&rows, target, &bounds), place).0)
            .await
            .map_err(|_| stopping())?
    }

    pub fn set_space(&self, space: Space) {
        let _ = self.events.send(Event::Space(space));
    }

    /// Takes no more requests. Those that the shard has are still answered.
    pub fn stop(&self) {
        self.admissions.close();
        self.settle_admissions.close();
        let _ = self.events.send(Event::Stop);
    }

    /// Completes when the commit loop has ended: after [`stop`](Self::stop), or by a bug.
    pub async fn stopped(&self) {
        let _ = self.running.clone().changed().await;
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.shard.waiting.remove(self.id) && self.is_in_line {
            let _ = self.shard.events.send(Event::StopWaiting(self.id));
        }
    }
}

fn stopping() -> Refusal {
    Refusal::new(Code::Unavailable, "the broker is stopping")
}
