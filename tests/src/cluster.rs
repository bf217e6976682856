//! Real nodes on loopback, each known to the others by the address of a relay in front of it.

use std::{
    net::{SocketAddr, UdpSocket},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, ensure};
use popq_client::{Client, ClientBuilder, NodeStatus, Role, Transport};
use tempfile::TempDir;

use crate::{Broker, Relay, broker::any_addr, eventually, transport};

/// Dropping it ends the processes and removes their data.
pub struct Cluster {
    /// In the order of their addresses. A node that is replaced keeps its place.
    pub nodes: Vec<Broker>,
    /// In the same order. Empty if the nodes reach each other directly.
    pub relays: Vec<Relay>,
    addrs: Vec<String>,
    binary: PathBuf,
    settings: String,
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
        Self::start_nodes(3, binary, settings, relayed.then(transport), from).await
    }

    /// As [`start_with`](Self::start_with), with `count` nodes, behind relays that pass only the transport that is given.
    pub async fn start_nodes(
        count: usize,
        binary: impl Into<PathBuf>,
        settings: &str,
        relayed: Option<Transport>,
        from: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let (mut listen, mut relays) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let addr = UdpSocket::bind(any_addr())?.local_addr()?.to_string();
            if let Some(transport) = relayed {
                relays.push(Relay::passing(transport, &addr).await?);
            }
            listen.push(addr);
        }
        let addrs = if relayed.is_some() {
            relays.iter().map(|relay| relay.addr.clone()).collect()
        } else {
            listen.clone()
        };
        let (binary, settings, dir) =
            (binary.into(), settings.to_owned(), tempfile::Builder::new().prefix("popq-").tempdir()?);
        let mut cluster = Self { nodes: Vec::new(), relays, addrs, binary, settings, dir };
        let mut init = cluster.popq();
        init.args(["cluster", "init", "--dir", "."])
            .args(&cluster.addrs)
            .args(from.iter().flat_map(|from| [Path::new("--from"), from]));
        succeed(&mut init)?;
        for (number, listen) in (1..).zip(listen) {
            let node = cluster.serve(&format!("node{number}"), &listen)?;
            cluster.nodes.push(node);
        }
        Ok(cluster)
    }

    fn serve(&self, folder: &str, listen: &str) -> anyhow::Result<Broker> {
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
        let mut last = None;
        let found = eventually("the nodes are as wanted", async || {
            let mut nodes = self.client_builder().nodes().await?;
            nodes.sort_by_key(|node| self.addrs.iter().position(|addr| *addr == node.addr));
            last = Some(nodes);
            Ok(last.clone().filter(|nodes| nodes.len() == self.nodes.len() && wanted(nodes)))
        });
        let found = found.await;
        found.with_context(|| format!("last: {last:?}"))
    }

    /// Waits until one node leads and the others follow, and gives its place.
    pub async fn leader(&self) -> anyhow::Result<usize> {
        let count = |nodes: &[NodeStatus], role| nodes.iter().filter(|node| node.role == role).count();
        let wanted = (1, self.nodes.len() - 1);
        let nodes = self
            .status_when(|nodes| (count(nodes, Role::Leader), count(nodes, Role::Follower)) == wanted)
            .await?;
        nodes.iter().position(|node| node.role == Role::Leader).context("no leader")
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
        let old = self.status_when(|_| true).await?[place].node.to_string();
        self.nodes[place].process.kill();
        // It is refused until the leader has heard from the third node.
        eventually("the node is removed", async || {
            Ok(succeed(self.popq().args(["cluster", "remove", &old])).ok())
        })
        .await?;
        succeed(self.popq().args([
            "cluster",
            "add",
            &self.addrs[place],
            "--data",
            "new",
            "--call-timeout",
            "2m",
        ]))?;
        self.nodes[place] = self.serve("new", &self.nodes[place].addr)?;
        Ok(())
    }
}

fn succeed(command: &mut Command) -> anyhow::Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
