//! One running node.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use openraft::{Instant, RaftMetrics, ServerState, SnapshotPolicy, async_runtime::WatchReceiver};
use tokio::sync::{Mutex, watch};

use super::{
    elections::{LEASE, LEAST_TIMEOUT},
    formats::{Kind, Own, Reply, Request},
    log::Log,
    machine::{Machine, Raft},
    network::Network,
    peers::Peers,
    relay::{Answerer, Relay},
    types::{LogId, Types},
};
use crate::data_dir::IdentityFiles;

const HEARTBEAT: Duration = Duration::from_millis(150);
/// A follower is ready if it has, within this time, all that its leader had when it was asked.
const CATCH_UP_WITHIN: Duration = Duration::from_secs(1);

pub type Metrics = RaftMetrics<Types>;

/// What a node knows without asking the others.
#[derive(Debug)]
pub struct Standing {
    pub role: &'static str,
    pub term: u64,
    /// How many entries it has deleted from the start of its log.
    pub trimmed_entries: u64,
    /// If it leads: each node's id, how many entries it lacks, and whether it is in reach.
    pub members: Vec<(u64, u64, bool)>,
}

pub struct Node {
    pub(super) id: u64,
    pub(super) cluster: u64,
    pub(super) raft: Raft,
    pub(super) log: Log,
    pub(super) machine: Machine,
    pub(super) network: Network,
    pub(super) relay: Relay,
    pub(super) identity: IdentityFiles,
    /// Whether it leads, and hears from a majority.
    pub(super) leads: watch::Sender<bool>,
    /// Why it cannot go on.
    pub(super) fault: watch::Sender<Option<String>>,
    /// Held while it changes the members, and while it receives a snapshot.
    pub(super) changing: Mutex<()>,
    pub(super) receiving: Mutex<()>,
    /// It changes whenever a snapshot begins to come in.
    pub(super) copies: watch::Sender<()>,
    /// Whether its disk fails or hangs, and another voter could lead in its place.
    is_unfit: AtomicBool,
}

impl Node {
    pub(super) async fn start(
        Own { node: id, cluster, .. }: Own,
        log: Log,
        machine: Machine,
        peers: Peers,
        identity: IdentityFiles,
    ) -> Result<Arc<Self>, String> {
        let config = openraft::Config {
            heartbeat_interval: HEARTBEAT.as_millis() as u64,
            election_timeout_min: LEAST_TIMEOUT.as_millis() as u64,
            election_timeout_max: LEASE.as_millis() as u64,
            enable_pre_vote: Some(true),
            // A leader that has lost its majority falls silent now and then. Or the followers that still
            // hear it would refuse their votes to a majority that can reach them.
            quorum_loss_probe_interval: Some(2 * LEASE.as_millis() as u64),
            // Its store may be behind what it had applied.
            enable_leader_restore: Some(false),
            broadcast_submitted_on_append: Some(true),
            backoff: "50ms 100ms ...400ms".into(),
            // Maintenance trims the log, by its size.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX / 2,
            ..Default::default()
        };
        let config = config.validate().map_err(|error| error.to_string())?;
        let relay = Relay::new(peers.another());
        let network = Network {
            cluster,
            patient_peers: Arc::new(peers.patient()),
            voting: log.voting.clone(),
            peers: Arc::new(peers),
            scratch: machine.scratch.clone(),
            copying: Default::default(),
        };
        let raft = Raft::new(id, config.into(), network.clone(), log.clone(), machine.clone())
            .await
            .map_err(|error| error.to_string())?;
        let (leads, fault, changing, receiving, copies, is_unfit) = Default::default();
        let node = Arc::new(Self {
            id,
            cluster,
            raft,
            log,
            machine,
            network,
            relay,
            identity,
            leads,
            fault,
            changing,
            receiving,
            copies,
            is_unfit,
        });
        tokio::spawn(node.clone().follow_lead());
        Ok(node)
    }

    pub(super) fn metrics(&self) -> Metrics {
        self.raft.metrics().borrow_watched().clone()
    }

    /// The addresses of all members.
    pub fn addrs(&self) -> Vec<String> {
        self.metrics().membership_config.nodes().map(|(_, node)| node.addr.clone()).collect()
    }

    pub fn leader_addr(&self) -> Option<String> {
        self.leader().map(|(_, addr)| addr)
    }

    pub(super) fn leader(&self) -> Option<(u64, String)> {
        let metrics = self.metrics();
        let id = metrics.current_leader?;
        Some((id, metrics.membership_config.get_node(&id)?.addr.clone()))
    }

    /// Says why it is not ready, unless another node leads, says so when it is asked, and is not ahead.
    pub async fn check_following(&self) -> Result<(), &'static str> {
        const NO_LEADER: &str = "it can neither serve nor reach a leader";
        let (to, addr) = self.leader().filter(|&(id, _)| id != self.id).ok_or(NO_LEADER)?;
        let request = Request::for_node(to, self.cluster);
        let reply = tokio::time::timeout(LEASE, self.network.peers.call(&addr, &request)).await;
        let reply = reply.ok().and_then(Result::ok).filter(|reply| reply.yes).ok_or(NO_LEADER)?;
        let applied = reply.log_id.map(|id| LogId::from(id).index);
        let caught_up =
            self.raft.wait(Some(CATCH_UP_WITHIN)).applied_index_at_least(applied, "it is ready").await;
        caught_up.map(drop).map_err(|_| "it is still catching up with its leader")
    }

    /// While its disk is at fault it does not lead, unless it is the only voter.
    pub fn set_disk_fault(&self, is_at_fault: bool) {
        let has_others = || self.metrics().membership_config.voter_ids().any(|voter| voter != self.id);
        self.is_unfit.store(is_at_fault && has_others(), Relaxed);
    }

    pub fn is_fit(&self) -> bool {
        !self.is_unfit.load(Relaxed)
    }

    /// It cannot go on.
    pub fn fail(&self, cause: String) {
        self.fault.send_replace(Some(cause));
    }

    pub fn standing(&self) -> Standing {
        let metrics = self.metrics();
        let role = match metrics.state {
            ServerState::Leader => "leader",
            ServerState::Follower => "follower",
            ServerState::Candidate => "candidate",
            ServerState::Learner | ServerState::Shutdown => "learner",
        };
        let entries = metrics.last_log_index.map_or(0, |last| last + 1);
        let members = metrics.membership_config.nodes().filter(|_| metrics.state == ServerState::Leader);
        let member =
            |(&id, _)| (id, entries.saturating_sub(replicated(&metrics, id)), is_in_reach(&metrics, id));
        let trimmed_entries = metrics.purged.map_or(0, |last| last.index);
        Standing { role, term: metrics.current_term, trimmed_entries, members: members.map(member).collect() }
    }

    pub(super) fn own_status(&self) -> Reply {
        Reply {
            yes: *self.leads.borrow(),
            log_id: self.metrics().last_applied.map(Into::into),
            ..Default::default()
        }
    }

    pub fn on_change_of_lead(&self, tell: impl Fn() + Send + 'static) {
        let mut leads = self.leads.subscribe();
        tokio::spawn(async move {
            while leads.changed().await.is_ok() {
                tell();
            }
        });
    }

    async fn follow_lead(self: Arc<Self>) {
        let (mut changes, mut resigned_in) = (self.raft.server_metrics(), None);
        while let metrics = self.metrics()
            && metrics.running_state.is_ok()
        {
            let is_heard = metrics.membership_config.voter_ids().eq([self.id])
                || metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < 2 * LEASE);
            let (is_leader, is_fit) = (metrics.state == ServerState::Leader, self.is_fit());
            let leads = is_leader && is_heard && is_fit;
            self.raft.runtime_config().elect(is_fit && !self.log.voting.is_under_way());
            // If no heir takes over, the silence makes the others elect one.
            self.raft.runtime_config().heartbeat(is_fit);
            if is_leader && !is_fit && resigned_in.replace(metrics.current_term) != Some(metrics.current_term)
            {
                tracing::warn!("giving up the lead, since this node's disk is failing");
                if let Ok(heir) = self.heir(&metrics, None) {
                    let _ = tokio::time::timeout(HEARTBEAT, self.raft.trigger().transfer_leader(heir)).await;
                }
            }
            self.leads.send_if_modified(|led| std::mem::replace(led, leads) != leads);
            let pause = if is_leader && is_fit && !leads { HEARTBEAT / 15 } else { HEARTBEAT };
            if let Ok(Err(_)) = tokio::time::timeout(pause, changes.changed()).await {
                break;
            }
        }
        self.leads.send_replace(false);
    }

    /// Completes when it cannot go on, as when its disk fails.
    pub async fn failed(&self) -> String {
        loop {
            let ended = self.raft.with_raft_state(|_| ()).await.err().map(|fatal| fatal.to_string());
            if let Some(cause) = self.fault.borrow().clone().or(ended) {
                return cause;
            }
            tokio::time::sleep(HEARTBEAT).await;
        }
    }

    pub async fn stop(&self) {
        let _ = self.raft.shutdown().await;
    }
}

/// Whether the leader, whose metrics these are, has lately heard from the node.
pub fn is_in_reach(metrics: &Metrics, node: u64) -> bool {
    let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(&node)?);
    node == metrics.id || heard.is_some_and(|at| at.elapsed() < 2 * LEASE)
}

/// How many entries the node is known to have.
pub fn replicated(metrics: &Metrics, node: u64) -> u64 {
    metrics.replication.as_ref().and_then(|all| *all.get(&node)?).map_or(0, |last| last.index + 1)
}

/// Passing requests on to the leader.
impl Node {
    /// Says how to answer what other nodes pass on.
    pub fn answer_relays_with(&self, answerer: Answerer) {
        let _ = self.relay.answerer.set(answerer);
    }

    /// Dropping this drops the leader's work on it.
    pub async fn relay(&self, relayed: Bytes) -> std::io::Result<Bytes> {
        let (to, addr) =
            self.leader().filter(|&(id, _)| id != self.id).ok_or(std::io::ErrorKind::NotConnected)?;
        let request = Request { kind: Kind::Relay.into(), relayed, ..Request::for_node(to, self.cluster) };
        Ok(self.relay.peers.call(&addr, &request).await?.relayed)
    }
}
