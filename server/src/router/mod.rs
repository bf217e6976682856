//! The one way into the broker. Every front end calls the [`Router`], and holds no rules of its own.

mod backup_folder;
mod backups;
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
use popq_engine::{
    Command, PendingRead, Read, Request, Response, Target,
    rows::{RequestId, StoreError},
};
use popq_protocol::{
    REQUEST_ID_BYTES,
    wire::{self, Code, Refusal, Status, reply::Answer, request::Call},
};
use popq_storage::Search;
pub use sessions::{Served, Session, Sessions};
use tokio::sync::watch;

use crate::{
    auth::{Access, Pass},
    clock::wall_ms,
    meters::Meters,
    replication::Node,
    shard::Shard,
};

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

impl Router {
    /// Whether calls are served here. In a cluster, that is whether this node leads.
    pub fn is_serving(&self) -> bool {
        self.shard.is_loaded() && self.is_fit()
    }

    /// Opens the session of a connection. A token that is unconfirmed is let in, so that its workers start and then wait.
    pub fn greet(&self, hello: &wire::Hello, peer: SocketAddr) -> Result<Session, Refusal> {
        let standby = self.node.as_ref().filter(|_| !self.is_serving());
        let token = match (standby, self.access.by_secret(&self.access.tokens(), &hello.token)) {
            (None, token) => token?,
            // Only the leader knows which other tokens there are.
            (Some(_), Ok(None)) if hello.any_node => None,
            (Some(node), _) => {
                return Err(Refusal { leader: node.leader_addr(), ..StoreError::NotLeader.into() });
            }
        };
        Ok(self.sessions.for_connection(token, &hello.client, peer))
    }

    /// Hands a request to the part that serves it. A pop that waits stops doing so when `impatient` completes.
    pub async fn call(
        &self,
        session: &Session,
        request: wire::Request,
        impatient: impl Future,
    ) -> Result<Served, Refusal> {
        let (id, call) = open(request)?;
        let permit = Command::permit(&call);
        match call {
            Call::Find(find) => self.search(session, permit?, Search::find(find)?).await,
            Call::DeepKeys(deep) => self.search(session, permit?, Search::deep_keys(deep)?).await,
            Call::Backup(backup) => {
                self.permit(session, permit?).await?;
                self.backups.serve(backup).await.map(Served::from)
            }
            Call::Cluster(cluster) => {
                // The status is wanted most when nobody leads, and the first token has every right.
                if !(matches!(cluster.action, Some(wire::cluster::Action::Status(_)))
                    && session.is_first_token())
                {
                    self.permit(session, permit?).await?;
                }
                self.node.as_ref().ok_or_else(no_cluster)?.administer(cluster).await.map(Served::from)
            }
            Call::SignIn(_) => {
                self.permit(session, permit?).await?;
                self.dashboard_link(session).map(Served::from)
            }
            call => self.command(session, id, call, impatient).await,
        }
    }

    /// Has the engine carry out a call, and completes its answer.
    async fn command(
        &self,
        session: &Session,
        id: Option<RequestId>,
        call: Call,
        impatient: impl Future,
    ) -> Result<Served, Refusal> {
        let wait =
            if let Call::Pop(pop) = &call { Duration::from_millis(pop.wait_ms) } else { Duration::ZERO };
        let is_look_up = is_look_up(&call);
        let command = Command::parse(call, self.shard.rules.max_body_bytes, wall_ms())?;
        // The claim comes first, since a waiter that is dropped sends the engine an event.
        let claim = (!wait.is_zero()).then(|| session.claim_wait()).transpose()?;
        let mut waiter = claim.map(|claim| (self.shard.waiter(), claim));
        let look_up = if is_look_up { Some(session.budget.claim_for_look_up().await) } else { None };

        let response =
            self.submit(session.request(command, id, waiter.as_ref().map(|(waiter, _)| waiter.id))).await;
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
            Response::Answer(answer) => Ok(session.hold(self.complete(answer), look_up).await),
            Response::Waiting(again) => Ok(Answer::Popped(again).into()),
            Response::Read(pending) => {
                drop(look_up);
                self.read(session, pending).await
            }
            Response::Permitted(_) => {
                Err(Refusal::new(Code::Unsupported, "this broker does not know that call"))
            }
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
            Answer::Settled(settled) => {
                self.meters
                    .lease_lost
                    .inc_by(settled.statuses().filter(|&status| status == Status::LeaseLost).count() as u64);
            }
            _ => {}
        }
        answer
    }

    async fn read(&self, session: &Session, pending: PendingRead) -> Result<Served, Refusal> {
        let now_ms = wall_ms();
        self.meters.send_to_pop.observe(pending.first_popped_since_ms().map(|ms| now_ms.saturating_sub(ms)));
        let memory = session.budget.claim_reply(pending.frame_bytes(), pending.memory_bytes()).await;
        let bodies = self
            .shard
            .bodies(pending.chunks())
            .await
            .map_err(|error| Refusal::from(error).maybe_applied())?;
        let Read { answer, rejects } = pending.finish(bodies.as_deref())?;
        if let Some(Ok(command)) = rejects.map(|rejects| Command::parse(Call::Settle(rejects), 0, now_ms)) {
            // If this fails the leases run out, and the next pop finds the damage again.
            let _ = self.submit(session.request(command, None, None)).await;
        }
        Ok(Served { answer, memory })
    }

    async fn search(&self, session: &Session, permit: Command, search: Search) -> Result<Served, Refusal> {
        let look_up = session.budget.claim_for_look_up().await;
        let answer = self.shard.search(search, self.permit(session, permit).await?).await?;
        Ok(session.hold(answer, Some(look_up)).await)
    }

    fn dashboard_link(&self, session: &Session) -> Result<Answer, Refusal> {
        let off = || Refusal::new(Code::Invalid, "this broker serves no dashboard: its `http` is off");
        let (url, (ticket, expires_at_ms)) = (
            self.http_url.get().ok_or_else(off)?,
            self.access.issue(Pass::Ticket, &session.caller.token, wall_ms()),
        );
        Ok(Answer::Link(wire::Link { url: format!("{url}/#ticket={ticket}"), expires_at_ms }))
    }

    /// Has the engine check the caller's rights for a call that is served outside it.
    async fn permit(&self, session: &Session, permit: Command) -> Result<Option<Target>, Refusal> {
        let response = self.submit(session.request(permit, None, None)).await?;
        Ok(if let Response::Permitted(target) = response { target } else { None })
    }

    async fn submit(&self, request: Request) -> Result<Response, Refusal> {
        // The engine of a node that is unfit may hang on the disk, and would never say so.
        if !self.is_fit() {
            return Err(StoreError::NotLeader.into());
        }
        self.shard.submit(request).await
    }

    fn is_fit(&self) -> bool {
        self.node.as_ref().is_none_or(|node| node.is_fit())
    }
}

/// The id is copied, since it would keep the request's whole frame in memory.
fn open(wire::Request { id, call }: wire::Request) -> Result<(Option<RequestId>, Call), Refusal> {
    let call = call.ok_or_else(|| Refusal::new(Code::Unsupported, "this broker does not know that call"))?;
    let id = (!id.is_empty()).then(|| id[..].try_into()).transpose();
    Ok((
        id.map_err(|_| Refusal::new(Code::Invalid, format!("a request id has {REQUEST_ID_BYTES} bytes")))?,
        call,
    ))
}

/// Whether the call's answer may be large, and is built whole before its size is known.
fn is_look_up(call: &Call) -> bool {
    use Call::{Ask, Dead, ListGroups, ListTokens, ListTopics, Show, Stats, Workers};
    matches!(
        call,
        Ask(_) | Dead(_) | ListGroups(_) | ListTokens(_) | ListTopics(_) | Show(_) | Stats(_) | Workers(_)
    )
}

fn no_cluster() -> Refusal {
    Refusal::new(
        Code::Invalid,
        "this broker is a single node; `popq cluster init --from` makes a cluster of its data",
    )
}
