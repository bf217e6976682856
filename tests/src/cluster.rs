//! Real nodes on loopback, each known to the others by the address of a relay in front of it.

use std::{
    net::{SocketAddr, UdpSocket},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, ensure};
use popq_client::{Client, ClientBuilder, ClusterStatus, NodeStatus, Role, Transport};
use tempfile::TempDir;

use crate::{Broker, Relay, broker::any_addr, eventually, transport};

/// What a cluster starts as.
#[derive(Clone, Copy)]
pub struct Shape {
    /// How many nodes it has.
    pub nodes: usize,
    /// How many shards it has.
    pub shards: usize,
    /// How many nodes hold each shard, unless all do.
    pub replicas: Option<usize>,
    /// Its nodes are behind relays that pass only this transport.
    pub relayed: Option<Transport>,
    /// Whether it forms itself from a list of peers and a secret, in place of `cluster init`.
    pub forms_itself: bool,
}

impl Shape {
    /// Nodes that reach each other directly. Three of them, or all if there are fewer, hold each shard.
    pub const fn of(nodes: usize, shards: usize) -> Self {
        Self {
            nodes,
            shards,
            replicas: if nodes > 3 { Some(3) } else { None },
            relayed: None,
            forms_itself: false,
        }
    }
}

/// Dropping it ends the processes and removes their data.
pub struct Cluster {
    /// In the order of their addresses. A node that is replaced keeps its place.
    pub nodes: Vec<Broker>,
    /// In the same order. Empty if the nodes reach each other directly.
    pub relays: Vec<Relay>,
    addrs: Vec<String>,
    binary: PathBuf,
    settings: String,
    shape: Shape,
    dir: TempDir,
}

impl Cluster {
    /// Three nodes behind relays.
    pub async fn start(binary: impl Into<PathBuf>, settings: &str) -> anyhow::Result<Self> {
        Self::start_with(binary, settings, true, None).await
    }

    /// With `from`, they start with the data of that stopped broker.
    pub async fn start_with(
        binary: impl Into<PathBuf>,
        settings: &str,
        relayed: bool,
        from: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let shape = Shape { relayed: relayed.then(transport), ..Shape::of(3, 1) };
        Self::shaped(binary, settings, shape, &Vec::from_iter(from)).await
    }

    /// As [`start_with`](Self::start_with), in any shape.
    pub async fn shaped(
        binary: impl Into<PathBuf>,
        settings: &str,
        shape: Shape,
        from: &[&Path],
    ) -> anyhow::Result<Self> {
        let (binary, settings, dir) =
            (binary.into(), settings.to_owned(), tempfile::Builder::new().prefix("popq-").tempdir()?);
        let mut cluster =
            Self { nodes: Vec::new(), relays: Vec::new(), addrs: Vec::new(), binary, settings, shape, dir };
        let mut listen = Vec::new();
        for _ in 0..shape.nodes {
            listen.push(cluster.new_address().await?);
        }
        if shape.forms_itself {
            let replicas = shape.replicas.map(|count| format!("replicas = {count}")).unwrap_or_default();
            let (shards, secret) = (shape.shards, rand::random::<u128>());
            cluster.settings += &format!("\ncluster_secret = '{secret:032x}'\nshards = {shards}\n{replicas}");
        } else {
            let mut init = cluster.popq();
            init.args(["cluster", "init", "--dir", "."]).args(&cluster.addrs);
            init.args((shape.shards > 1).then(|| format!("--shards={}", shape.shards)));
            init.args(shape.replicas.map(|count| format!("--replicas={count}")));
            succeed(init.args(from.iter().flat_map(|from| [Path::new("--from"), from])))?;
        }
        // Nodes that form their cluster wait for each other.
        let nodes = std::thread::scope(|scope| {
            let (cluster, places) = (&cluster, listen.iter().enumerate());
            let starts = Vec::from_iter(places.map(|(place, listen)| {
                scope.spawn(move || cluster.serve(place, &format!("node{}", place + 1), listen))
            }));
            starts
                .into_iter()
                .map(|start| start.join().expect("a start does not panic"))
                .collect::<anyhow::Result<_>>()
        });
        cluster.nodes = nodes?;
        if shape.forms_itself {
            std::fs::copy(cluster.nodes[0].profile(), cluster.profile())?;
        }
        Ok(cluster)
    }

    /// Adds to the addresses that nodes are known by, and gives the one to listen on.
    async fn new_address(&mut self) -> anyhow::Result<String> {
        let listen = UdpSocket::bind(any_addr())?.local_addr()?.to_string();
        if let Some(transport) = self.shape.relayed {
            self.relays.push(Relay::passing(transport, &listen).await?);
        }
        self.addrs.push(self.relays.last().map_or(&listen, |relay| &relay.addr).clone());
        Ok(listen)
    }

    /// Starts a node on `folder`, or without data if the cluster forms itself.
    fn serve(&self, place: usize, folder: &str, listen: &str) -> anyhow::Result<Broker> {
        if self.shape.forms_itself {
            // The first nodes may all have been removed since.
            let peers = &self.addrs[..self.addrs.len().min(self.shape.nodes)];
            return Broker::prepared(
                &self.binary,
                &format!("{}\npeers = {peers:?}\nadvertise = '{}'", self.settings, self.addrs[place]),
                listen,
                |_| Ok(()),
            );
        }
        Broker::prepared(&self.binary, &self.settings, listen, |dir| {
            Ok(std::fs::rename(self.dir.path().join(folder), dir.join("data"))?)
        })
    }

    /// Its `admin.toml`.
    pub fn profile(&self) -> PathBuf {
        self.dir.path().join("admin.toml")
    }

    /// The command line, set up to use it.
    pub fn popq(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.current_dir(&self.dir).env("POPQ_PROFILE", self.profile()).env_remove("POPQ_ADDR");
        command
    }

    /// Of a client that rides out any election.
    pub fn client_builder(&self) -> ClientBuilder {
        Client::builder().profile(self.profile()).call_timeout(Duration::from_secs(120))
    }

    /// Waits until the nodes, in the order of `nodes`, are as `wanted`.
    pub async fn status_when(
        &self,
        wanted: impl Fn(&[NodeStatus]) -> bool,
    ) -> anyhow::Result<Vec<NodeStatus>> {
        Ok(self.whole_status_when(|status| wanted(&status.nodes)).await?.nodes)
    }

    /// As [`status_when`](Self::status_when), with the shards.
    pub async fn whole_status_when(
        &self,
        wanted: impl Fn(&ClusterStatus) -> bool,
    ) -> anyhow::Result<ClusterStatus> {
        let mut last = None;
        let found = eventually("the nodes are as wanted", async || {
            let mut status = self.client_builder().cluster_status().await?;
            status.nodes.sort_by_key(|node| self.addrs.iter().position(|addr| *addr == node.addr));
            last = Some(status);
            Ok(last.clone().filter(|status| status.nodes.len() == self.nodes.len() && wanted(status)))
        });
        let found = found.await;
        found.with_context(|| format!("last: {last:?}"))
    }

    /// Waits until every node runs, every shard has its replicas, and the leads are spread.
    pub async fn at_rest(&self) -> anyhow::Result<ClusterStatus> {
        self.whole_status_when(|ClusterStatus { nodes, shards, .. }| {
            let leads =
                |node: &NodeStatus| shards.iter().filter(|shard| shard.leader == Some(node.node)).count();
            let replicas = self.shape.replicas.unwrap_or(usize::MAX).min(nodes.len());
            nodes.iter().all(|node| matches!(node.role, Role::Leader | Role::Follower))
                && shards.iter().all(|shard| {
                    shard.leader.is_some() && shard.replicas.len() == replicas && shard.learners.is_empty()
                })
                && nodes.iter().map(leads).max() == Some(shards.len().div_ceil(nodes.len()))
                && nodes.iter().map(leads).min() == Some(shards.len() / nodes.len())
        })
        .await
    }

    /// Waits until the cluster is at rest, and gives the place of shard 0's leader.
    pub async fn leader(&self) -> anyhow::Result<usize> {
        self.leader_of(0).await
    }

    /// The same for any shard.
    pub async fn leader_of(&self, shard: usize) -> anyhow::Result<usize> {
        let status = self.at_rest().await?;
        status
            .nodes
            .iter()
            .position(|node| Some(node.node) == status.shards[shard].leader)
            .context("no leader")
    }

    /// Says whether a node hears the others, and whether they hear it. Clients reach it all the same.
    pub fn connect(&self, place: usize, hears: bool, is_heard: bool) -> anyhow::Result<()> {
        let addrs =
            self.nodes.iter().map(|node| node.addr.parse()).collect::<Result<Vec<SocketAddr>, _>>()?;
        let unless = |works: bool, addrs: &[SocketAddr]| if works { Vec::new() } else { addrs.to_vec() };
        for (index, relay) in self.relays.iter().enumerate() {
            match index == place {
                true => relay.cut_off(unless(hears, &addrs), unless(is_heard, &addrs)),
                false => relay
                    .cut_off(unless(is_heard, &addrs[place..=place]), unless(hears, &addrs[place..=place])),
            }
        }
        Ok(())
    }

    /// From now on a node can call another only if `can_call` says so of their places.
    pub fn allow_calls(&self, can_call: impl Fn(usize, usize) -> bool) -> anyhow::Result<()> {
        for (to, relay) in self.relays.iter().enumerate() {
            let cut = self.nodes.iter().enumerate().filter(|&(from, _)| !can_call(from, to));
            let cut = cut.map(|(_, node)| node.addr.parse()).collect::<Result<Vec<SocketAddr>, _>>()?;
            relay.cut_off(cut.clone(), cut);
        }
        Ok(())
    }

    /// Kills a node, deletes its data, and puts a new one at its address, as the manual says to.
    pub async fn replace(&mut self, place: usize) -> anyhow::Result<()> {
        let old = self.status_when(|_| true).await?[place].node;
        self.nodes[place].process.kill();
        if !self.shape.forms_itself {
            self.remove_id(old).await?;
        }
        self.nodes[place] = self.join(place, &self.nodes[place].addr)?;
        Ok(())
    }

    /// Starts one more node. Its shards move to it after this returns.
    pub async fn add(&mut self) -> anyhow::Result<()> {
        let listen = self.new_address().await?;
        self.join(self.nodes.len(), &listen).map(|node| self.nodes.push(node))
    }

    /// Takes a node out, and ends it once its shards have moved. The later ones move up a place.
    pub async fn remove(&mut self, place: usize) -> anyhow::Result<()> {
        self.remove_id(self.status_when(|_| true).await?[place].node).await?;
        drop((
            self.nodes.remove(place),
            self.addrs.remove(place),
            self.shape.relayed.map(|_| self.relays.remove(place)),
        ));
        // As an operator would.
        let profile =
            popq_certs::Profile { addrs: self.addrs.clone(), ..popq_certs::Profile::load(&self.profile())? };
        Ok(profile.save(&self.profile())?)
    }

    /// It is refused until the leader has heard from the other nodes.
    async fn remove_id(&self, node: u64) -> anyhow::Result<()> {
        eventually("the node is removed", async || {
            Ok(self.client_builder().connect().await?.remove_node(node).await.ok().map(drop))
        })
        .await
    }

    fn join(&self, place: usize, listen: &str) -> anyhow::Result<Broker> {
        if !self.shape.forms_itself {
            succeed(self.popq().args([
                "cluster",
                "add",
                &self.addrs[place],
                "--data",
                "new",
                "--call-timeout",
                "2m",
            ]))?;
        }
        self.serve(place, "new", listen)
    }
}

fn succeed(command: &mut Command) -> anyhow::Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
