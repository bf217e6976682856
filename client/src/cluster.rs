//! Looking at a cluster, and changing it. All of it needs the admin right.

use std::{collections::BTreeMap, fmt};

use popq_protocol::wire::{self, cluster::Action, reply::Answer, request::Call};

use crate::{Client, ClientBuilder, Error};

/// One node of a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its id, which no other node ever has.
    pub node: u64,
    /// Its `host:port`.
    pub addr: String,
    /// What it does.
    pub role: Role,
    /// How many commits it is behind the node that is furthest on, if it can be reached.
    pub lag: Option<u64>,
}

/// What a node does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It serves the clients.
    Leader,
    /// It keeps a copy, and votes.
    Follower,
    /// It is new, and gets a vote when it has caught up.
    Learner,
    /// The node that was asked cannot reach it.
    Unreachable,
}

/// What `popq_server::cluster::join` makes a new node's data folder from.
#[derive(Clone)]
#[non_exhaustive]
pub struct Invitation {
    /// The new node's id.
    pub node: u64,
    /// The cluster's.
    pub cluster: u64,
    /// The cluster's keys. `Debug` leaves them out.
    pub identity: BTreeMap<String, String>,
}

impl fmt::Debug for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invitation").field("node", &self.node).finish_non_exhaustive()
    }
}

impl ClientBuilder {
    /// As [`Client::nodes`], but with the token of `admin.toml` it works while no node leads.
    pub async fn nodes(self) -> Result<Vec<NodeStatus>, Error> {
        let client = self.connect_to(true).await?;
        let nodes = client.nodes().await;
        client.close().await;
        nodes
    }
}

impl Client {
    /// The nodes of the cluster, by id.
    pub async fn nodes(&self) -> Result<Vec<NodeStatus>, Error> {
        self.call_for_nodes(Action::Status(wire::ClusterStatus {})).await
    }

    /// Makes room for a node at `addr`. It is a learner until it runs and has caught up.
    ///
    /// The answer holds the cluster's keys, so only the token in `admin.toml` may do this.
    pub async fn add_node(&self, addr: &str) -> Result<Invitation, Error> {
        match self.call(Call::Cluster(wire::Cluster { action: Some(Action::Add(addr.into())) })).await? {
            Answer::Invitation(wire::Invitation { node, cluster, identity }) => {
                Ok(Invitation { node, cluster, identity })
            }
            _ => Err(Error::unexpected_answer()),
        }
    }

    /// Takes a node out of the cluster for good, and gives those that are left.
    pub async fn remove_node(&self, node: u64) -> Result<Vec<NodeStatus>, Error> {
        self.call_for_nodes(Action::Remove(node)).await
    }

    /// Has `node` lead, or else any that does not now.
    pub async fn transfer_lead(&self, node: Option<u64>) -> Result<Vec<NodeStatus>, Error> {
        self.call_for_nodes(Action::Transfer(node.unwrap_or(0))).await
    }

    async fn call_for_nodes(&self, action: Action) -> Result<Vec<NodeStatus>, Error> {
        let Answer::Nodes(list) = self.call(Call::Cluster(wire::Cluster { action: Some(action) })).await?
        else {
            return Err(Error::unexpected_answer());
        };
        let status = |line: wire::NodeStatus| {
            let role = match line.role() {
                wire::Role::Leader => Role::Leader,
                wire::Role::Follower => Role::Follower,
                wire::Role::Learner => Role::Learner,
                wire::Role::Unreachable => Role::Unreachable,
            };
            NodeStatus { node: line.node, addr: line.addr, role, lag: line.lag }
        };
        Ok(list.nodes.into_iter().map(status).collect())
    }
}
