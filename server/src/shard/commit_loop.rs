//! The two threads of a shard. One runs the [`Pipeline`]; the other writes its commits.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use popq_engine::{
    Engine, Now, Pipeline, Request, Response, Rules, Tick, Tokens, WaiterId,
    rows::{Commit, Committer, Space, Store, StoreError},
};
use popq_protocol::wire::{Code, Refusal};
use popq_storage::{Activity, BodyCache};
use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};

use super::waiting::WaitingPops;
use crate::{clock::wall_ms, meters::Meters};

const RECOVER_EVERY: Duration = Duration::from_secs(1);

pub type Batch = Vec<(Box<Request>, ReplyTo)>;

/// The channel of events has no bound of its own: each command holds an admission.
pub enum Event {
    Submit(Batch),
    StopWaiting(WaiterId),
    Space(Space),
    Committed(Result<(), StoreError>),
    /// This node has become the leader of its cluster, or has ceased to be.
    LeadChanged,
    /// The loop answers what is admitted, and then ends.
    Stop,
}

pub struct ReplyTo {
    pub reply: oneshot::Sender<Result<Response, Refusal>>,
    pub _admission: Option<OwnedSemaphorePermit>,
    pub changes_settings: bool,
}

pub struct CommitLoop {
    pub store: Arc<dyn Store>,
    pub committer: Arc<dyn Committer>,
    pub rules: Rules,
    pub tokens: watch::Sender<Tokens>,
    pub bodies: Arc<BodyCache>,
    pub waiting: Arc<WaitingPops>,
    pub is_loaded: Arc<AtomicBool>,
    pub settings_version: Arc<AtomicU64>,
    pub meters: Meters,
    /// The engine's steps, which wait for the disk when they read.
    pub steps: Arc<Activity>,
}

impl CommitLoop {
    pub fn load(&self) -> Result<Engine, StoreError> {
        let engine = Engine::load(self.store.clone(), &self.rules, rand::random(), wall_ms())?;
        self.tokens.send_replace(engine.tokens().clone());
        self.settings_version.fetch_add(1, SeqCst);
        self.is_loaded.store(true, SeqCst);
        Ok(engine)
    }

    /// Returns after [`Event::Stop`]. `feedback` leads to `events`. Without an engine it waits to lead.
    pub fn run(&self, engine: Option<Engine>, events: &Receiver<Event>, feedback: &Sender<Event>) {
        let (writer, commits) = mpsc::sync_channel::<Arc<Commit>>(1);
        thread::scope(|scope| {
            let write = move || {
                commits.iter().for_each(|commit| drop(feedback.send(Event::Committed(self.write(commit)))))
            };
            thread::Builder::new()
                .name("popq-writer".into())
                .spawn_scoped(scope, write)
                .expect("a thread starts");
            // Moved in, so that the writer ends when this does, by a panic too.
            let writer = writer;
            let mut next = engine.or_else(|| self.recover(StoreError::NotLeader, events));
            while let Some(engine) = next {
                next = self.serve(engine, events, &writer).and_then(|error| self.recover(error, events));
            }
        });
    }

    fn write(&self, commit: Arc<Commit>) -> Result<(), StoreError> {
        let began = Instant::now();
        self.committer.commit(&commit)?;
        self.meters.commit.observe(began.elapsed().as_secs_f64());
        self.bodies.remember(&commit);
        Ok(())
    }

    /// Runs until it is stopped, or until a commit fails with the error that it gives.
    fn serve(
        &self,
        engine: Engine,
        events: &Receiver<Event>,
        writer: &mpsc::SyncSender<Arc<Commit>>,
    ) -> Option<StoreError> {
        let (started, clock_at_start) = (Instant::now(), engine.saved_clock());
        let clock = || clock_at_start + started.elapsed();
        let mut pipeline = Pipeline::<ReplyTo>::new(engine, self.committer.is_replicated());
        pipeline.set_space(self.committer.space().unwrap_or(Space::PLENTY), clock());
        let mut stopping = false;
        loop {
            let step = self.steps.around(|| pipeline.step(Now { tick: clock(), wall_ms: wall_ms() }));
            if let Some(commit) = step.commit {
                writer.send(commit).expect("the writer lives as long as the loop");
            }
            step.new_tokens.into_iter().for_each(|tokens| drop(self.tokens.send_replace(tokens)));
            step.woken.into_iter().for_each(|waiter| self.waiting.wake(waiter));
            if step.answers.iter().any(|(ticket, _)| ticket.changes_settings) {
                self.settings_version.fetch_add(1, SeqCst);
            }
            step.answers.into_iter().for_each(|(ticket, answer)| drop(ticket.reply.send(answer)));
            if stopping && pipeline.is_idle() {
                return None;
            }

            let first = match step.next.map(|next: Tick| next.since(clock())) {
                Some(timeout) => events.recv_timeout(timeout).ok(),
                None => events.recv().ok(),
            };
            for event in first.into_iter().chain(events.try_iter()) {
                match event {
                    Event::Submit(batch) => {
                        batch.into_iter().for_each(|(request, ticket)| pipeline.submit(*request, ticket))
                    }
                    Event::StopWaiting(waiter) => pipeline.stop_waiting(waiter),
                    Event::Space(space) => pipeline.set_space(space, clock()),
                    Event::Committed(Ok(())) => pipeline.confirm(clock()),
                    Event::Committed(Err(error)) => {
                        self.is_loaded.store(false, SeqCst);
                        match error {
                            StoreError::NotLeader => tracing::info!("this node no longer leads"),
                            _ => tracing::error!(%error, "a commit failed; loading again from the store"),
                        }
                        let refusal = cannot_write(&error).maybe_applied();
                        pipeline
                            .fail()
                            .into_iter()
                            .for_each(|ticket| drop(ticket.reply.send(Err(refusal.clone()))));
                        self.waiting.wake_all();
                        return (!stopping).then_some(error);
                    }
                    Event::LeadChanged => pipeline.doubt(),
                    Event::Stop => stopping = true,
                }
            }
        }
    }

    /// Tries to load the engine until that works or the loop is stopped. Refuses commands meanwhile.
    fn recover(&self, mut error: StoreError, events: &Receiver<Event>) -> Option<Engine> {
        // Pausing first keeps a disk that fails every commit from being opened without end.
        let mut pause = RECOVER_EVERY / 10;
        loop {
            let until = Instant::now() + pause;
            while let Some(left) = until.checked_duration_since(Instant::now()) {
                match events.recv_timeout(left) {
                    Ok(Event::Submit(batch)) => batch
                        .into_iter()
                        .for_each(|(_, ticket)| drop(ticket.reply.send(Err(cannot_write(&error))))),
                    Ok(Event::LeadChanged) => break,
                    Ok(Event::Stop) | Err(RecvTimeoutError::Disconnected) => return None,
                    Ok(Event::StopWaiting(_) | Event::Space(_) | Event::Committed(_))
                    | Err(RecvTimeoutError::Timeout) => {}
                }
            }
            match self.committer.recover().and_then(|()| self.load()) {
                Ok(engine) => {
                    let news = if self.committer.is_replicated() {
                        "this node leads"
                    } else {
                        "the store is open again"
                    };
                    tracing::info!("{news}");
                    return Some(engine);
                }
                Err(next @ (StoreError::Failed(_) | StoreError::Damaged(_)))
                    if self.committer.is_replicated() =>
                {
                    tracing::error!(error = %next, "cannot load the store, so another node must lead");
                    return None;
                }
                Err(next) => error = next,
            }
            pause = RECOVER_EVERY / 4;
            if !matches!(error, StoreError::NotLeader) {
                tracing::error!(%error, "cannot open the store again");
                pause = RECOVER_EVERY;
            }
        }
    }
}

fn cannot_write(error: &StoreError) -> Refusal {
    match error {
        StoreError::NotLeader => error.clone().into(),
        _ => Refusal::new(Code::Unavailable, format!("the broker cannot write to its store: {error}")),
    }
}
