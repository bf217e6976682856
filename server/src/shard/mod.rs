//! One running engine: its two threads, the way to them, and the reads that follow its answers.

mod commit_loop;
mod inbox;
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
use inbox::Inbox;
use popq_engine::{
    ChunkBodies, Request, Response, Rules, Target, Tokens, WaiterId,
    rows::{Committer, Rows, Space, Store, StoreError, chunks::Chunk},
};
use popq_protocol::wire::{Code, Found, Refusal};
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
    inbox: Arc<Inbox>,
    admissions: Arc<Semaphore>,
    settle_admissions: Arc<Semaphore>,
    searches: Arc<Semaphore>,
    store: Arc<dyn Store>,
    bodies: Arc<BodyCache>,
    waiting: Arc<WaitingPops>,
    /// This is closed when the commit loop has ended.
    running: watch::Receiver<()>,
}

/// A request that the engine has.
pub struct Submitted(oneshot::Receiver<Result<Response, Refusal>>);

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
            inbox: Inbox::new(events.clone()).into(),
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
        let inbox = self.inbox.clone();
        move || inbox.send(Event::LeadChanged)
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

    /// Hands requests to the engine together. They are admitted as the first of them is.
    pub async fn submit_all<const N: usize>(
        &self,
        requests: [Box<Request>; N],
    ) -> Result<[Submitted; N], Refusal> {
        let line = if requests[0].command.is_settle() { &self.settle_admissions } else { &self.admissions };
        let mut admission = match line.clone().try_acquire_many_owned(N as u32) {
            Ok(admission) => admission,
            Err(_) => Box::pin(line.clone().acquire_many_owned(N as u32)).await.map_err(|_| stopping())?,
        };
        let submitted = self.inbox.gather(|batch| {
            requests.map(|request| {
                let ((reply, response), changes_settings) =
                    (oneshot::channel(), request.command.changes_settings());
                batch.push((request, ReplyTo { reply, _admission: admission.split(1), changes_settings }));
                Submitted(response)
            })
        });
        self.inbox.hand_over_soon().await;
        Ok(submitted)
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
    pub async fn search(&self, search: Search, target: Option<Target>) -> Result<Found, Refusal> {
        let place = self.searches.clone().acquire_owned().await.map_err(|_| stopping())?;
        let (rows, bounds) = (Rows::new(self.store.clone()), self.rules.bounds);
        tokio::task::spawn_blocking(move || (search.run(&rows, target, &bounds), place).0)
            .await
            .map_err(|_| stopping())?
    }

    pub fn set_space(&self, space: Space) {
        self.inbox.send(Event::Space(space));
    }

    /// Takes no more requests. Those that the shard has are still answered.
    pub fn stop(&self) {
        self.admissions.close();
        self.settle_admissions.close();
        self.inbox.send(Event::Stop);
    }

    /// Completes when the commit loop has ended: after [`stop`](Self::stop), or by a bug.
    pub async fn stopped(&self) {
        let _ = self.running.clone().changed().await;
    }
}

impl Submitted {
    /// Gives the engine's response, once all that it rests on is durable.
    pub async fn response(self) -> Result<Response, Refusal> {
        self.0.await.map_err(|_| stopping().maybe_applied())?
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.shard.waiting.remove(self.id) && self.is_in_line {
            self.shard.inbox.send(Event::StopWaiting(self.id));
        }
    }
}

fn stopping() -> Refusal {
    Refusal::new(Code::Unavailable, "the broker is stopping")
}
