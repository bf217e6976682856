//! The running engine. Every front end calls [`Broker`], and holds no rules of its own.

mod access;
mod backups;
mod bodies;
mod budget;
mod commit_loop;
mod passes;
mod pipeline;
mod session;
#[cfg(test)]
mod tests;
mod waiting;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::Duration,
};

pub use access::{Access, Token, hex};
pub use backups::Backups;
pub use bodies::Bodies;
pub use budget::{Budget, Claim, FREE_BYTES};
pub use commit_loop::wall_ms;
use commit_loop::{CommitLoop, Event, Ticket};
use dashmap::DashMap;
pub use passes::Pass;
pub use pipeline::Pipeline;
use popq_protocol::{
    REQUEST_ID_BYTES, limits,
    wire::{self, Code, Refusal, Status, reply::Answer, request::Call},
};
pub use session::Session;
use tokio::sync::{Semaphore, oneshot, watch};
use waiting::WaitingPops;

use crate::{
    activity::Activity,
    cluster::Node,
    config::Memory,
    engine::{Command, Query, Read, Response, Rules, Unread, WaiterId},
    meters::Meters,
    store::{Committer, Rows, Space, Store, StoreError},
};

/// The most settles, and the most other commands, that are submitted and not yet answered. More wait their turn.
const MAX_ADMITTED: usize = 8192;

/// The most look-ups that read the store at once.
const MAX_QUERIES: usize = 2;

/// An answer, and its claim on memory, to be held until it is written.
#[derive(Debug)]
pub struct Served {
    pub answer: Answer,
    pub memory: Option<Claim>,
}

impl From<Answer> for Served {
    fn from(answer: Answer) -> Self {
        Self { answer, memory: None }
    }
}

pub struct Broker {
    pub access: Arc<Access>,
    pub meters: Meters,
    /// Where others reach its HTTP address, if it has one.
    pub http_url: OnceLock<String>,
    /// The engine's steps.
    pub steps: Arc<Activity>,
    /// What is wrong with its disk, while something is.
    pub disk_fault: watch::Sender<Option<String>>,
    connected: Arc<session::Connected>,
    /// Those of HTTP requests, by their token's serial.
    token_budgets: DashMap<Option<u64>, Budget>,
    settings_version: Arc<AtomicU64>,
    pub rules: Rules,
    /// If it is one of a cluster.
    pub node: Option<Arc<Node>>,
    serving: Arc<AtomicBool>,
    backups: Backups,
    events: mpsc::Sender<Event>,
    admissions: Arc<Semaphore>,
    settle_admissions: Arc<Semaphore>,
    budget: Budget,
    queries: Arc<Semaphore>,
    store: Arc<dyn Store>,
    bodies: Arc<Bodies>,
    waiting: Arc<WaitingPops>,
    /// Closed when the commit loop has ended.
    running: watch::Receiver<()>,
}

impl Broker {
    /// Loads the engine, which blocks, and starts its threads.
    pub fn start<S: Store + Committer + 'static>(
        store: Arc<S>,
        rules: Rules,
        memory: Memory,
        access: Access,
        backups: Backups,
        node: Option<Arc<Node>>,
    ) -> Result<Self, StoreError> {
        let (bodies, waiting) =
            (Arc::new(Bodies::new(store.clone(), memory.body_cache())), Arc::new(WaitingPops::default()));
        let (access, serving) = (Arc::new(access), Arc::<AtomicBool>::default());
        let (settings_version, meters) = (Arc::<AtomicU64>::default(), Meters::new());
        let steps = Arc::<Activity>::default();
        let commit_loop = CommitLoop {
            steps: steps.clone(),
            settings_version: settings_version.clone(),
            meters: meters.clone(),
            access: access.clone(),
            serving: serving.clone(),
            store: store.clone(),
            committer: store.clone(),
            rules: rules.clone(),
            bodies: bodies.clone(),
            waiting: waiting.clone(),
        };
        let engine = node.is_none().then(|| commit_loop.load()).transpose()?;
        let ((events, inbox), (alive, running)) = (mpsc::channel(), watch::channel(()));
        let feedback = events.clone();
        if let Some(node) = &node {
            let events = events.clone();
            node.on_change_of_lead(move || drop(events.send(Event::LeadChanged)));
        }
        let run = move || {
            let _alive = alive;
            commit_loop.run(engine, &inbox, &feedback);
            commit_loop.waiting.wake_all();
        };
        let spawned = thread::Builder::new().name("popq-engine".into()).spawn(run);
        spawned.map_err(|error| StoreError::Failed(format!("cannot start the engine's thread: {error}")))?;
        Ok(Self {
            access,
            meters,
            http_url: OnceLock::new(),
            steps,
            disk_fault: watch::Sender::default(),
            connected: Arc::default(),
            token_budgets: DashMap::new(),
            settings_version,
            rules,
            node,
            serving,
            backups,
            events,
            admissions: Arc::new(Semaphore::new(MAX_ADMITTED)),
            settle_admissions: Arc::new(Semaphore::new(MAX_ADMITTED)),
            budget: Budget::new(memory),
            queries: Arc::new(Semaphore::new(MAX_QUERIES)),
            store,
            bodies,
            waiting,
            running,
        })
    }

    /// Whether its engine is loaded: in a cluster, whether it leads.
    pub fn is_serving(&self) -> bool {
        self.serving.load(SeqCst) && self.node.as_ref().is_none_or(|node| node.is_fit())
    }

    /// Whether its commit loop has not ended.
    pub fn is_running(&self) -> bool {
        self.running.has_changed().is_ok()
    }

    /// It changes before anybody is told that the settings of a topic or group have.
    pub fn settings_version(&self) -> u64 {
        self.settings_version.load(SeqCst)
    }

    /// Serves one request. A pop that waits stops doing so when `impatient` completes.
    pub async fn call(
        &self,
        session: &Session,
        request: wire::Request,
        impatient: impl Future,
    ) -> Result<Served, Refusal> {
        let wire::Request { id, call } = request;
        let call =
            call.ok_or_else(|| Refusal::new(Code::Unsupported, "this broker does not know that call"))?;
        let request = (!id.is_empty()).then(|| id[..].try_into()).transpose();
        let request = request
            .map_err(|_| Refusal::new(Code::Invalid, format!("a request id has {REQUEST_ID_BYTES} bytes")))?;
        // It would keep the whole frame in memory.
        drop(id);
        let wait = match &call {
            // It is wanted most when nobody leads. This token has every right.
            Call::Cluster(cluster @ wire::Cluster { action: Some(wire::cluster::Action::Status(_)) })
                if session.caller.token.is_none() && session.caller.pass.is_none() =>
            {
                return self.administer(cluster.clone()).await;
            }
            Call::Pop(pop) => Duration::from_millis(pop.wait_ms),
            _ => Duration::ZERO,
        };
        let mut waiter = (!wait.is_zero()).then(|| Waiter::new(self, session)).transpose()?;
        let look_up = if is_look_up(&call) { Some(session.budget.claim_for_look_up().await) } else { None };
        let request = request.map(|id| (u128::from_be_bytes(id) ^ session.id_mask).to_be_bytes());

        let response = self
            .submit(Command {
                call,
                request,
                waiter: waiter.as_ref().map(|waiter| waiter.id),
                caller: session.caller.clone(),
            })
            .await;
        if let Some(waiter) = &mut waiter {
            waiter.in_line = matches!(response, Ok(Response::Waiting(_)));
            if waiter.in_line {
                tokio::select! {
                    _ = tokio::time::timeout(wait, &mut waiter.woken) => {}
                    _ = impatient => {}
                }
            }
        }
        match response? {
            Response::Answer(Answer::Issued(wire::Issued { token: Some(token), .. })) => {
                let (secret, http_url) = (self.access.secret(Some(&token)), self.http_url.get().cloned());
                Ok(Answer::Issued(wire::Issued { token: Some(token), secret, http_url }).into())
            }
            Response::Answer(Answer::Settled(settled)) => {
                self.meters
                    .lease_lost
                    .inc_by(settled.statuses().filter(|&status| status == Status::LeaseLost).count() as u64);
                Ok(Answer::Settled(settled).into())
            }
            Response::SignIn => self.link_for(session).map(Served::from),
            Response::Answer(answer) => Ok(session.hold(answer, look_up).await),
            Response::Query(query) => Ok(session.hold(self.look_up(query).await?, look_up).await),
            Response::Backup(backup) => self.backups.serve(backup).await.map(Served::from),
            Response::Cluster(cluster) => self.administer(cluster).await,
            Response::Waiting(again) => Ok(Answer::Popped(again).into()),
            Response::Unread(unread) => {
                drop(look_up);
                self.measure_waits(&unread);
                let memory = session.budget.claim_reply(unread.length(), unread.bytes()).await;
                let bodies = self.bodies.fetch(unread.runs()).await;
                let Read { answer, rejects } = unread
                    .answer(bodies.map_err(|error| Refusal::from(error).maybe_applied())?.as_deref())?;
                if let Some(rejects) = rejects {
                    // If this fails the leases run out, and the next pop finds the damage again.
                    let (call, caller) = (Call::Settle(rejects), session.caller.clone());
                    let _ = self.submit(Command { call, request: None, waiter: None, caller }).await;
                }
                Ok(Served { answer, memory })
            }
        }
    }

    fn measure_waits(&self, unread: &Unread) {
        let (waits, now_ms) = (self.meters.send_to_pop.local(), wall_ms());
        unread
            .first_popped_since_ms()
            .for_each(|since_ms| waits.observe(now_ms.saturating_sub(since_ms) as f64 / 1000.0));
    }

    fn link_for(&self, session: &Session) -> Result<Answer, Refusal> {
        let url = self.http_url.get();
        let url = url.ok_or_else(|| {
            Refusal::new(Code::Invalid, "this broker serves no dashboard: its `http` is off")
        })?;
        let (ticket, expires_at_ms) = self.access.issue(Pass::Ticket, &session.caller.token, wall_ms());
        Ok(Answer::Link(wire::Link { url: format!("{url}/#ticket={ticket}"), expires_at_ms }))
    }

    async fn administer(&self, cluster: wire::Cluster) -> Result<Served, Refusal> {
        let single = || {
            Refusal::new(
                Code::Invalid,
                "this broker is a single node; `popq cluster init --from` makes a cluster of its data",
            )
        };
        self.node.as_ref().ok_or_else(single)?.administer(cluster).await.map(Served::from)
    }

    async fn look_up(&self, query: Query) -> Result<Answer, Refusal> {
        let turn = self.queries.clone().acquire_owned().await.map_err(|_| stopping())?;
        let rows = Rows::new(self.store.clone());
        let reading = tokio::task::spawn_blocking(move || (query.run(&rows), turn));
        let (answer, _turn) = reading.await.map_err(|_| stopping())?;
        Ok(answer?)
    }

    async fn submit(&self, command: Command) -> Result<Response, Refusal> {
        // Its engine may hang on the disk, and would never say so.
        if self.node.as_ref().is_some_and(|node| !node.is_fit()) {
            return Err(StoreError::NotLeader.into());
        }
        let line =
            if matches!(command.call, Call::Settle(_)) { &self.settle_admissions } else { &self.admissions };
        let admission = line.clone().acquire_owned().await.map_err(|_| stopping())?;
        let (reply, response) = oneshot::channel();
        let changes_settings = matches!(
            command.call,
            Call::PutTopic(_) | Call::PutGroup(_) | Call::DeleteTopic(_) | Call::DeleteGroup(_)
        );
        self.events
            .send(Event::Submit(command, Ticket { reply, _admission: admission, changes_settings }))
            .map_err(|_| stopping())?;
        response.await.map_err(|_| stopping().maybe_applied())?
    }

    pub fn set_space(&self, space: Space) {
        let _ = self.events.send(Event::Space(space));
    }

    /// Takes no more requests. Those that it has are still answered.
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

/// Whether its answer may be large, and is built whole before the broker sees it.
fn is_look_up(call: &Call) -> bool {
    use Call::{Ask, Dead, DeepKeys, Find, ListGroups, ListTokens, ListTopics, Show, Stats, Workers};
    matches!(
        call,
        Ask(_)
            | Dead(_)
            | DeepKeys(_)
            | Find(_)
            | ListGroups(_)
            | ListTokens(_)
            | ListTopics(_)
            | Show(_)
            | Stats(_)
            | Workers(_)
    )
}

fn stopping() -> Refusal {
    Refusal::new(Code::Unavailable, "the broker is stopping")
}

/// A pop that may wait. Dropping it gives up its place.
struct Waiter<'a> {
    broker: &'a Broker,
    id: WaiterId,
    woken: oneshot::Receiver<()>,
    /// Whether the engine may have it on a list.
    in_line: bool,
    _place: Claim,
}

impl<'a> Waiter<'a> {
    fn new(broker: &'a Broker, session: &Session) -> Result<Self, Refusal> {
        let waits = &session.budget.waits;
        let place = waits.try_claim(1).ok_or_else(|| match waits.is_used_up_by_this_client() {
            true => Refusal::new(
                Code::Limit,
                format!("{} pops wait on this connection, which is the limit", limits::MAX_WAITING_POPS),
            ),
            false => Refusal::new(Code::Unavailable, "as many pops wait as the broker allows"),
        })?;
        let (id, woken) = broker.waiting.register();
        Ok(Self { broker, id, woken, in_line: true, _place: place })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.broker.waiting.remove(self.id) && self.in_line {
            let _ = self.broker.events.send(Event::StopWaiting(self.id));
        }
    }
}
