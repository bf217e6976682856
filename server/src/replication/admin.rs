//! Looking at a cluster, and changing its members and its leader.

use std::time::Duration;

use futures_util::future::join_all;
use openraft::{BasicNode, ChangeMembers};
use popq_engine::rows::StoreError;
use popq_protocol::{
    limits,
    wire::{self, Code, Refusal, Role, cluster::Action, reply::Answer},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    formats::Request,
    node::{Metrics, Node, is_in_reach, replicated},
    types::LogId,
};

const STATUS_WITHIN: Duration = Duration::from_secs(1);
const MOST_LAG_OF_HEIR: u64 = 500;
/// A node that has just taken the lead has yet to hear from some of the others.
const HEAR_WITHIN: Duration = Duration::from_secs(2);
const CHANGE_WITHIN: Duration = Duration::from_secs(3);

impl Node {
    pub async fn administer(&self, call: wire::Cluster) -> Result<Answer, Refusal> {
        match call
            .action
            .ok_or_else(|| Refusal::new(Code::Unsupported, "this broker cannot do that with its cluster"))?
        {
            Action::Status(_) => return Ok(Answer::Nodes(self.status().await)),
            Action::Add(addr) => return self.add(addr).await.map(Answer::Invitation),
            Action::Remove(node) => self.remove(node).await?,
            Action::Transfer(node) if node == self.id => {}
            Action::Transfer(node) => {
                let wanted = (node > 0).then_some(node);
                let heir = self.once_heard(|metrics| self.heir(metrics, wanted)).await?;
                self.transfer(heir, wanted).await?;
            }
        }
        // A new leader takes a moment to hear from the others.
        let until = Instant::now() + STATUS_WITHIN;
        loop {
            let status = self.status().await;
            if status.nodes.iter().any(|line| line.role() == Role::Leader) || Instant::now() > until {
                return Ok(Answer::Nodes(status));
            }
            sleep(STATUS_WITHIN / 20).await;
        }
    }

    /// Every node is asked, so it needs no leader.
    async fn status(&self) -> wire::Nodes {
        let members = self.metrics().membership_config;
        let ask = async |(&to, BasicNode { addr }): (&u64, &BasicNode)| match to == self.id {
            true => Some(self.own_status()),
            false => {
                timeout(STATUS_WITHIN, self.network.peers.call(addr, &Request::for_node(to, self.cluster)))
                    .await
                    .ok()?
                    .ok()
            }
        };
        let replies = join_all(members.nodes().map(ask)).await;
        let applied = |reply: &super::formats::Reply| reply.log_id.map_or(0, |id| LogId::from(id).index + 1);
        let furthest = replies.iter().flatten().map(applied).max().unwrap_or(0);
        let line = |((&node, known), reply): ((&u64, &BasicNode), Option<super::formats::Reply>)| {
            let role = match &reply {
                None => Role::Unreachable,
                Some(reply) if reply.yes => Role::Leader,
                Some(_) if members.voter_ids().any(|voter| voter == node) => Role::Follower,
                Some(_) => Role::Learner,
            };
            wire::NodeStatus {
                node,
                addr: known.addr.clone(),
                role: role.into(),
                lag: reply.map(|reply| furthest - applied(&reply)),
            }
        };
        wire::Nodes { nodes: members.nodes().zip(replies).map(line).collect() }
    }

    /// It starts as a learner, under an id of its own.
    async fn add(&self, addr: String) -> Result<wire::Invitation, Refusal> {
        popq_certs::check_addr(&addr).map_err(|error| Refusal::new(Code::Invalid, error.to_string()))?;
        let _turn = self.changing.lock().await;
        let members = self.metrics().membership_config;
        let old = members.nodes().find(|(_, known)| known.addr == addr).map(|(&id, _)| id);
        if let Some(voter) = old.filter(|&old| members.voter_ids().any(|voter| voter == old)) {
            return Err(Refusal::new(
                Code::Conflict,
                format!("node {voter} has that address; to replace it, remove it first"),
            ));
        }
        limits::at_most(
            "the number of nodes",
            members.nodes().count() + usize::from(old.is_none()),
            limits::MAX_NODES,
        )?;
        let node = self.machine.last_node() + 1;
        let new = ChangeMembers::AddNodes([(node, BasicNode::new(&addr))].into());
        self.change(ChangeMembers::Batch(vec![ChangeMembers::RemoveNodes(old.into_iter().collect()), new]))
            .await?;
        Ok(wire::Invitation { node, cluster: self.cluster, identity: self.identity.clone() })
    }

    /// Removing one that has been removed succeeds.
    async fn remove(&self, node: u64) -> Result<(), Refusal> {
        let _turn = self.changing.lock().await;
        if !(1..=self.machine.last_node()).contains(&node) {
            return Err(no_such_node(node));
        }
        let (removed, rest): (Vec<_>, Vec<_>) =
            self.metrics().membership_config.voter_ids().partition(|&voter| voter == node);
        if removed.is_empty() {
            return self.change(ChangeMembers::RemoveNodes([node].into())).await;
        }
        let keeps_majority = |metrics: &Metrics| {
            let in_reach = rest.iter().filter(|&&voter| is_in_reach(metrics, voter)).count();
            if 2 * in_reach > rest.len() {
                return Ok(());
            }
            let message = format!(
                "without node {node} there would be no majority: {in_reach} of {} other voters are in reach",
                rest.len()
            );
            Err(Refusal::new(Code::Conflict, message))
        };
        self.once_heard(keeps_majority).await?;
        self.change(ChangeMembers::RemoveVoters([node].into())).await
    }

    /// What `check` says, once the nodes that it misses have had time to answer.
    async fn once_heard<T>(&self, check: impl Fn(&Metrics) -> Result<T, Refusal>) -> Result<T, Refusal> {
        let until = Instant::now() + HEAR_WITHIN;
        loop {
            let metrics = self.metrics();
            match check(&metrics) {
                Err(refusal) if refusal.code() == Code::Conflict => {
                    // Only a leader knows who is in reach.
                    if metrics.current_leader != Some(self.id) {
                        return Err(StoreError::NotLeader.into());
                    }
                    if Instant::now() > until {
                        return Err(refusal);
                    }
                }
                verdict => return verdict,
            }
            sleep(HEAR_WITHIN / 40).await;
        }
    }

    async fn change(&self, change: ChangeMembers<u64, BasicNode>) -> Result<(), Refusal> {
        match timeout(CHANGE_WITHIN, self.raft.change_membership(change, false)).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) if error.forward_to_leader().is_none() => {
                Err(Refusal::new(Code::Unavailable, format!("the members cannot change just now: {error}"))
                    .maybe_applied())
            }
            _ => Err(Refusal::from(StoreError::NotLeader).maybe_applied()),
        }
    }

    async fn transfer(&self, heir: u64, wanted: Option<u64>) -> Result<(), Refusal> {
        let _ = self.raft.trigger().transfer_leader(heir).await;
        let has_passed = |metrics: &Metrics| metrics.current_leader.is_some_and(|leader| leader != self.id);
        match self.raft.wait(Some(CHANGE_WITHIN)).metrics(has_passed, "another node leads").await {
            Ok(metrics) if wanted.is_none() || wanted == metrics.current_leader => Ok(()),
            _ => Err(Refusal::new(Code::Unavailable, format!("node {heir} has not taken the lead"))
                .maybe_applied()),
        }
    }

    /// Without a wish, the voter that is furthest on.
    pub(super) fn heir(&self, metrics: &Metrics, wanted: Option<u64>) -> Result<u64, Refusal> {
        // While one that lags catches up, nobody would serve.
        let is_near =
            |voter| replicated(metrics, voter) + MOST_LAG_OF_HEIR > metrics.last_log_index.unwrap_or(0);
        let able = metrics
            .membership_config
            .voter_ids()
            .filter(|&voter| voter != self.id && is_in_reach(metrics, voter) && is_near(voter));
        let heir = able
            .filter(|&voter| wanted.is_none_or(|wanted| wanted == voter))
            .max_by_key(|&voter| replicated(metrics, voter));
        heir.ok_or_else(|| match wanted {
            Some(node) if metrics.membership_config.get_node(&node).is_none() => no_such_node(node),
            Some(node) => Refusal::new(
                Code::Conflict,
                format!("node {node} is out of reach, far behind, or still a learner"),
            ),
            None => Refusal::new(Code::Conflict, "no other voter is in reach and up to date"),
        })
    }

    /// Has another node lead, if this one does and one can.
    pub async fn hand_over(&self) {
        if *self.leads.borrow() {
            match async { self.transfer(self.heir(&self.metrics(), None)?, None).await }.await {
                Ok(()) => tracing::info!("handed the lead to another node"),
                Err(refusal) => tracing::warn!("stopping without a successor: {refusal}"),
            }
        }
    }
}

fn no_such_node(node: u64) -> Refusal {
    Refusal::new(Code::NotFound, format!("there is no node {node}; `popq cluster status` lists the nodes"))
}
