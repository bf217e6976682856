//! Many tenants on one queue: how soon quiet keys are served, and what keys that wait for their rates cost.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::ensure;
use popq_client::{Client, Delivery, GroupSettings, Message, PerKey, Rate};
use popq_tests::{Broker, eventually};

use super::bounded::peak_mib;
use crate::results::Figures;

const NOW: Duration = Duration::ZERO;
const BATCH: usize = 100;

async fn start(binary: &Path, settings: GroupSettings) -> anyhow::Result<(Broker, Client)> {
    let broker = Broker::start(binary)?;
    let client = broker.client().await?;
    client.create_group("t", "default", settings.per_key(PerKey::Any).fair(true)).await?;
    Ok((broker, client))
}

/// Sends one message for each key, several times over. Keys are scattered, as real ones are.
async fn send_rounds(client: &Client, keys: u64, rounds: u64) -> anyhow::Result<()> {
    let key = |number: u64| format!("{:016x}", (number % keys).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    client.send_batch("t", (0..keys * rounds).map(|number| Message::new("job").key(key(number)))).await?;
    Ok(())
}

/// Sends a message with a key of its own, and waits with no pop until the group has put it in its line.
async fn until_sorted(client: &Client) -> anyhow::Result<()> {
    let last = client.send("t", Message::new("last").key("last")).await?.id;
    client.pause_key("t", "default", "last", None).await?;
    let is_sorted = async || Ok((client.stats(Some("t"), None).await?[0].key_paused > 0).then_some(()));
    eventually(&format!("message {last} is sorted"), is_sorted).await
}

/// How many leases it takes until 100 quiet keys have had theirs, behind 1,000,000 messages of one other.
pub async fn quiet_keys(binary: &Path) -> anyhow::Result<Figures> {
    const QUIET: usize = 100;
    let (_broker, client) = start(binary, GroupSettings::default()).await?;
    client.set_group("t", "default", GroupSettings::default().fair(false)).await?;
    client.send_batch("t", (0..1_000_000).map(|_| Message::new("loud").key("loud"))).await?;
    client.send_batch("t", (0..QUIET).map(|key| Message::new("quiet").key(key.to_string()))).await?;
    let started = Instant::now();
    client.set_group("t", "default", GroupSettings::default().fair(true)).await?;
    until_sorted(&client).await?;
    let (pass, consumer, mut leases, mut quiet) = (started.elapsed(), client.consumer("t"), 0, 0);
    while quiet < QUIET && leases < 100 * QUIET {
        let batch = consumer.pop(1, NOW).await?;
        quiet += batch.iter().filter(|delivery| delivery.message().body() == "quiet").count();
        leases += 1;
        client.ack(batch.iter().map(Delivery::receipt)).await?;
    }
    Ok([("leases", leases as f64), ("pass_ms", pass.as_millis() as f64)].into())
}

/// What a lease costs the broker, and its memory, when each of `keys` has a backlog and then waits for its rate.
pub async fn many_keys(binary: &Path, keys: u64) -> anyhow::Result<Figures> {
    let (broker, client) = start(binary, GroupSettings::default().key_rate(Rate::per_hour(1))).await?;
    send_rounds(&client, keys, 2).await?;
    until_sorted(&client).await?;
    let (consumer, before, started, mut leased) =
        (client.consumer("t"), broker.process.cpu_time()?, Instant::now(), 0);
    let mut done = Vec::new();
    while let (_, batch) = consumer.ack_and_pop(done, BATCH, NOW).await?
        && !batch.is_empty()
    {
        leased += batch.len() as u64;
        done = batch.iter().map(Delivery::receipt).collect();
    }
    let (time, used) = (started.elapsed(), broker.process.cpu_time()? - before);
    ensure!(
        (leased, client.stats(Some("t"), None).await?[0].key_limited) == (keys, keys),
        "{leased} were leased"
    );
    Ok([
        ("cpu_us_per_lease", used.as_secs_f64() * 1e6 / keys as f64),
        ("per_s", keys as f64 / time.as_secs_f64()),
        ("peak_mib", peak_mib(&broker)?),
    ]
    .into())
}

/// The broker's CPU use while a consumer waits, and each of `keys` gets one lease in each `period`.
pub async fn limited_keys(binary: &Path, keys: u64, period: Duration) -> anyhow::Result<Figures> {
    const MEASURING: Duration = Duration::from_secs(30);
    let (broker, client) = start(binary, GroupSettings::default().key_rate(Rate::new(1, period))).await?;
    send_rounds(&client, keys, 3 + 2 * MEASURING.as_secs() / period.as_secs()).await?;
    until_sorted(&client).await?;
    let consumer = client.consumer("t");
    let work = async |time: Duration| {
        let (started, mut leased) = (Instant::now(), 0);
        while let Some(left) = time.checked_sub(started.elapsed()) {
            leased += client.ack(consumer.pop(BATCH, left).await?.iter().map(Delivery::receipt)).await?.len();
        }
        anyhow::Ok(leased as f64 / time.as_secs_f64())
    };
    // The keys begin with their bursts, and those that then wait for long leave memory.
    work(MEASURING / 2).await?;
    let before = broker.process.cpu_time()?;
    let per_s = work(MEASURING).await?;
    let percent = (broker.process.cpu_time()? - before).as_secs_f64() / MEASURING.as_secs_f64() * 100.0;
    Ok([("per_s", per_s), ("cpu_percent", percent)].into())
}
