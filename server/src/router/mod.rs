//! The one way into the broker. Every front end calls the [`Router`], and holds no rules of its own.

mod backup_folder;
mod backups;
mod outside;
mod sessions;
#[cfg(test)]
mod tests;

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use backup_folder::backups;
pub use backups::Backups;
use popq_certs::Transport;
use popq_engine::{
    Command, PendingRead, Read, Request, Response,
    rows::{RequestId, StoreError},
};
use popq_protocol::{
    REQUEST_ID_BYTES,
    wire::{self, Code, Refusal, Status, reply::Answer, request::Call, settlement::Action},
};
pub use sessions::{Served, Session, Sessions};
use tokio::sync::watch;

use crate::{auth::Access, clock::wall_ms, meters::Meters, replication::Node, shard::Shard};

pub struct Router {
    pub shard: Shard,
    /// A broker has a node if it is one of a cluster.
    pub node: Option<Arc<Node>>,
    pub access: Arc<Access>,
    pub sessions: Sessions,
    pub backups: Backups,
    pub meters: Meters,
    /// Where others reach the broker's HTTP address, if it has one.
    pub http_url: OnceLock<String>,
    /// What is wrong with the broker's disk, while something is.
    pub disk_fault: watch::Sender<Option<String>>,
}

/// What a valid request needs.
enum Work {
    Command { request: Box<Request>, wait: Duration, is_look_up: bool },
    AckAndPop([Box<Request>; 2]),
    Outside(Box<Call>),
}

impl Router {
    /// Whether calls are served here. In a cluster, that is whether this node leads.
    pub fn is_serving(&self) -> bool {
        self.shard.is_loaded() && self.is_fit()
    }

    /// Opens the session of a connection. A token that is unconfirmed is let in, so that its workers start and then wait.
    pub fn greet(&self, hello: &wire::Hello, peer: SocketAddr, over: Transport) -> Result<Session, Refusal> {
        let standby = self.node.as_ref().filter(|_| !self.is_serving());
        let token = match (standby, self.access.by_secret(&self.access.tokens(), &hello.token)) {
            (None, token) => token?,
            // Only the leader knows which other tokens there are.
            (Some(_), Ok(None)) if hello.any_node => None,
            (Some(node), _) => {
                return Err(Refusal { leader: node.leader_addr(), ..StoreError::NotLeader.into() });
            }
        };
        Ok(self.sessions.for_connection(token, &hello.client, peer, over))
    }

    /// Hands a request to the part that serves it. A call that waits stops doing so when `impatient` completes.
    pub fn call(
        &self,
        session: &Session,
        request: wire::Request,
        impatient: impl Future + Unpin,
    ) -> impl Future<Output = Result<Served, Refusal>> {
        // What is large or rare is boxed. The future is copied for each call, and kept for each pop that waits.
        let work = self.validate(session, request);
        async move {
            match work? {
                Work::Command { request, wait, is_look_up } => {
                    self.command(session, request, wait, is_look_up, impatient).await
                }
                Work::AckAndPop(requests) => self.ack_and_pop(session, requests).await,
                Work::Outside(call) => Box::pin(self.outside(session, *call)).await,
            }
        }
    }

    fn validate(&self, session: &Session, request: wire::Request) -> Result<Work, Refusal> {
        self.meters.requests.inc();
        let (id, mut call) = open(request)?;
        if Command::is_served_outside(&call) {
            return Ok(Work::Outside(call.into()));
        }
        let (acks, is_look_up) = (Command::take_acks(&mut call)?, is_look_up(&call));
        let wait = call.wait();
        let request = session.request(Command::parse(call, self.shard.rules.max_body_bytes, wall_ms())?, id);
        Ok(match acks {
            Some(acks) => Work::AckAndPop([session.request(acks, None), request]),
            None => Work::Command { request, wait, is_look_up },
        })
    }

    /// The two commands reach the engine together, and so share a commit unless that is full.
    async fn ack_and_pop(&self, session: &Session, requests: [Box<Request>; 2]) -> Result<Served, Refusal> {
        self.check_fitness()?;
        let [acked, popped] = self.shard.submit_all(requests).await?;
        let popped = match popped.response().await {
            Ok(Response::Read(pending)) => self.read(session, pending.into()).await,
            Ok(Response::Answer(answer)) => Ok(answer.into()),
            Ok(_) => Err(unsupported()),
            Err(refusal) => Err(refusal),
        };
        let settled = match acked.response().await {
            Ok(Response::Answer(Answer::Settled(settled))) => settled,
            Ok(_) => return Err(unsupported()),
            Err(refusal) => {
                if let Ok(Served {
                    answer: Answer::Popped(wire::Popped { deliveries: Some(leased), .. }),
                    ..
                }) = popped
                {
                    let action = Some(Action::Release(wire::Release::default()));
                    let settlements = vec![wire::Settlement { receipts: leased.receipts, action }];
                    self.settle_for(session, wire::Settle { settlements }).await;
                }
                return Err(refusal);
            }
        };
        self.count_lost(&settled);
        let mut served = match popped {
            Ok(served) => served,
            // The client repeats the request, and then gets any leases that the pop holds.
            Err(refusal)
                if refusal.maybe_applied && matches!(refusal.code(), Code::Unavailable | Code::NotLeader) =>
            {
                return Err(refusal);
            }
            Err(_) => Answer::Popped(wire::Popped::pop_again()).into(),
        };
        if let Answer::Popped(popped) = &mut served.answer {
            popped.statuses = settled.statuses;
        }
        Ok(served)
    }

    fn count_lost(&self, settled: &wire::Settled) {
        self.meters
            .lease_lost
            .inc_by(settled.statuses().filter(|&status| status == Status::LeaseLost).count() as u64);
    }

    /// Ends leases that their client will not get. If this fails, they run out.
    async fn settle_for(&self, session: &Session, settle: wire::Settle) {
        if let Ok(command) = Command::parse(Call::Settle(settle), 0, 0) {
            let _ = Box::pin(self.submit(session.request(command, None))).await;
        }
    }

    /// Has the engine carry out a call, and completes its answer.
    async fn command(
        &self,
        session: &Session,
        mut request: Box<Request>,
        wait: Duration,
        is_look_up: bool,
        impatient: impl Future + Unpin,
    ) -> Result<Served, Refusal> {
        // The claim comes first, since a waiter that is dropped sends the engine an event.
        let claim = (!wait.is_zero()).then(|| session.claim_wait()).transpose()?;
        let mut waiter = claim.map(|claim| (self.shard.waiter(), claim));
        let look_up = if is_look_up { Some(session.budget.claim_for_look_up().await) } else { None };

        request.waiter = waiter.as_ref().map(|(waiter, _)| waiter.id);
        let response = self.submit(request).await;
        if let Some((waiter, _)) = &mut waiter {
            waiter.is_in_line = matches!(response, Ok(Response::Waiting(_)));
            if waiter.is_in_line {
                tokio::select! {
                    _ = tokio::time::timeout(wait, &mut waiter.woken) => {}
                    _ = impatient => {}
                }
            }
        }
        match response? {
            Response::Answer(answer) if is_look_up => Ok(Box::pin(session.hold(answer, look_up)).await),
            Response::Answer(answer @ Answer::Outcomes(_)) => {
                let bytes = answer.encoded_len();
                Ok(Served { memory: Box::pin(session.budget.claim_reply(bytes, bytes)).await, answer })
            }
            Response::Answer(answer) => Ok(self.complete(answer).into()),
            Response::Waiting(again) => Ok(again.into()),
            Response::Read(pending) => {
                drop(look_up);
                self.read(session, pending.into()).await
            }
            Response::Permitted(_) => Err(unsupported()),
        }
    }

    /// Adds a new token's secret and URL, which the engine does not know, and counts lost leases.
    fn complete(&self, mut answer: Answer) -> Answer {
        match &mut answer {
            Answer::Issued(issued) => {
                issued.secret =
                    issued.token.as_ref().map(|token| self.access.secret(Some(token))).unwrap_or_default();
                issued.http_url = self.http_url.get().cloned();
            }
            Answer::Settled(settled) => self.count_lost(settled),
            _ => {}
        }
        answer
    }

    async fn read(&self, session: &Session, pending: Box<PendingRead>) -> Result<Served, Refusal> {
        let now_ms = wall_ms();
        self.meters.send_to_pop.observe(pending.first_popped_since_ms().map(|ms| now_ms.saturating_sub(ms)));
        let memory = session.budget.claim_reply(pending.frame_bytes(), pending.memory_bytes()).await;
        let bodies = self
            .shard
            .bodies(pending.chunks())
            .await
            .map_err(|error| Refusal::from(error).maybe_applied())?;
        let Read { answer, rejects } = pending.finish(bodies.as_deref())?;
        if let Some(rejects) = rejects {
            self.settle_for(session, rejects).await;
        }
        Ok(Served { answer, memory })
    }

    async fn submit(&self, request: Box<Request>) -> Result<Response, Refusal> {
        self.check_fitness()?;
        let [submitted] = self.shard.submit_all([request]).await?;
        submitted.response().await
    }

    /// The engine of a node that is unfit may hang on the disk, and would never say so.
    fn check_fitness(&self) -> Result<(), Refusal> {
        self.is_fit().then_some(()).ok_or_else(|| StoreError::NotLeader.into())
    }

    fn is_fit(&self) -> bool {
        self.node.as_ref().is_none_or(|node| node.is_fit())
    }
}

fn open(wire::Request { id, turn, call }: wire::Request) -> Result<(Option<RequestId>, Call), Refusal> {
    let call = call.ok_or_else(unsupported)?;
    let id = (!id.is_empty()).then(|| id[..].try_into()).transpose();
    let id =
        id.map_err(|_| Refusal::new(Code::Invalid, format!("a request id has {REQUEST_ID_BYTES} bytes")))?;
    Ok((id.map(|id| RequestId { number: u128::from_be_bytes(id), turn }), call))
}

fn unsupported() -> Refusal {
    Refusal::new(Code::Unsupported, "this broker does not know that call")
}

/// Whether the call's answer may be large, and is built whole before its size is known.
fn is_look_up(call: &Call) -> bool {
    use Call::{
        Ask, Dead, DeepKeys, ListBarriers, ListGroups, ListSchedules, ListTokens, ListTopics, Show, Stats,
        Workers,
    };
    matches!(call, Ask(_) | Dead(_) | DeepKeys(_) | Show(_) | Stats(_) | Workers(_))
        || matches!(call, ListBarriers(_) | ListGroups(_) | ListSchedules(_) | ListTokens(_) | ListTopics(_))
}
