//! What the log writes, and whether its room comes back.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::ensure;
use popq_client::{Client, GroupSettings, Role, TopicSettings};
use popq_tests::{Broker, Cluster};

use crate::{results::Figures, usage::Usage};

const MIB: f64 = (1 << 20) as f64;
const BATCH: usize = 100;
const SIZE: usize = 1024;
const CONNECTIONS: usize = 16;

/// They are cheap to clone.
fn shared_bodies(count: usize, size: usize) -> Vec<popq_client::Bytes> {
    popq_tests::random_bodies(count, size).into_iter().map(Into::into).collect()
}

/// Sends `batches` of these bodies on each of several connections, a call at a time.
async fn fill(
    builder: popq_client::ClientBuilder,
    bodies: &[popq_client::Bytes],
    batches: usize,
) -> anyhow::Result<()> {
    let send = async |_| {
        let client = builder.clone().connect().await?;
        for _ in 0..batches {
            client.send_batch("t", bodies.to_vec()).await?;
        }
        anyhow::Ok(())
    };
    futures_util::future::try_join_all((0..CONNECTIONS).map(send)).await.map(drop)
}

/// The bytes that each of three nodes writes for a byte of a growing backlog.
pub async fn written_by_nodes(binary: &Path) -> anyhow::Result<Figures> {
    const BATCHES: usize = 1000;
    let cluster = Cluster::start_with(binary, "", false, None).await?;
    cluster.leader().await?;
    fill(cluster.client_builder(), &shared_bodies(BATCH, SIZE), BATCHES).await?;
    cluster.status_when(|nodes| nodes.iter().all(|node| node.lag == Some(0))).await?;
    let sent = (CONNECTIONS * BATCHES * BATCH * SIZE) as f64;
    let written =
        cluster.nodes.iter().map(|node| Ok(Usage::of(node.process.0.id())?.written_bytes as f64 / sent));
    let written = written.collect::<anyhow::Result<Vec<_>>>()?;
    Ok(["node_1", "node_2", "node_3"].into_iter().zip(written).collect())
}

/// The peaks of memory, with `memory` at its least, while 400 MB of large bodies are sent. In a cluster one node
/// is away meanwhile, and then catches up.
pub async fn peak_memory(binary: &Path, is_cluster: bool) -> anyhow::Result<Figures> {
    const SETTINGS: &str = "memory = '128MiB'\ncluster_log = '1GiB'";
    let (bodies, peak) =
        (shared_bodies(1, 4 << 20), |node: &Broker| anyhow::Ok(node.process.peak_memory()? as f64 / MIB));
    if !is_cluster {
        let broker = Broker::with_settings(binary, SETTINGS)?;
        fill(broker.client_builder(), &bodies, 6).await?;
        return Ok([("peak_mib", peak(&broker)?)].into());
    }
    let mut cluster = Cluster::start_with(binary, SETTINGS, false, None).await?;
    let leader = cluster.leader().await?;
    let [follower, away] = [1, 2].map(|step| (leader + step) % 3);
    cluster.nodes[away].process.kill();
    fill(cluster.client_builder(), &bodies, 6).await?;
    cluster.nodes[away].restart()?;
    let nodes = cluster.status_when(|nodes| nodes.iter().all(|node| node.lag == Some(0))).await?;
    ensure!(nodes[leader].role == Role::Leader, "the lead has moved");
    let [leader, follower, away] = [leader, follower, away].map(|place| peak(&cluster.nodes[place]));
    let [leader, follower, away] = [leader?, follower?, away?];
    let peaks = [("leader_mib", leader), ("follower_mib", follower), ("caught_up_mib", away)];
    Ok(peaks.into_iter().chain([("peak_mib", leader.max(follower).max(away))]).collect())
}

/// An hour of 3,000 messages a second, at full speed. One in 1,000 waits for a retry that never comes.
/// Gives the most that the store takes in each third of that, and what it takes after a rest.
pub async fn churn(binary: &Path) -> anyhow::Result<Figures> {
    const BATCHES: usize = 3600 * 3000 / BATCH / CONNECTIONS;
    let broker = Broker::start(binary)?;
    let (client, bodies) = (broker.client().await?, shared_bodies(BATCH, SIZE));
    client.create_topic("t", TopicSettings::default().retention(Duration::ZERO)).await?;
    client.create_group("t", "default", GroupSettings::default()).await?;
    let (mut figures, started) = (Figures::new(), Instant::now());
    for third in ["first_third_mib", "second_third_mib", "last_third_mib"] {
        let mut most = 0;
        let watch = async {
            loop {
                most = most.max(broker.store_bytes()?);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        let cycles =
            (0..CONNECTIONS).map(async |_| cycle(&broker.client().await?, &bodies, BATCHES / 3).await);
        tokio::select! {
            failed = watch => failed,
            done = futures_util::future::try_join_all(cycles) => done.map(drop),
        }?;
        figures.insert(third, most as f64 / MIB);
    }
    figures.insert("seconds", started.elapsed().as_secs_f64());
    tokio::time::sleep(Duration::from_secs(40)).await;
    let live = client.stats(Some("t"), None).await?[0].retrying * SIZE as u64;
    figures.extend([("live_mib", live as f64 / MIB), ("at_rest_mib", broker.store_bytes()? as f64 / MIB)]);
    Ok(figures)
}

async fn cycle(client: &Client, bodies: &[popq_client::Bytes], batches: usize) -> anyhow::Result<()> {
    let consumer = client.consumer("t");
    for batch in 0..batches {
        client.send_batch("t", bodies.to_vec()).await?;
        let mut popped = consumer.pop(BATCH, Duration::ZERO).await?;
        if let Some(straggler) = popped.pop_if(|_| batch % 10 == 0) {
            straggler.release_after(Duration::from_secs(36_000)).await?;
        }
        client.ack(popped.iter().map(popq_client::Delivery::receipt)).await?;
    }
    Ok(())
}
