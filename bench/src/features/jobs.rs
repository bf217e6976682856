//! What drops, barriers, schedules and waits cost at their largest.

use std::{
    path::Path,
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::{Context, ensure};
use futures_util::{TryStreamExt, future::try_join_all, stream};
use popq_client::{Client, Delivery, GroupSettings, Message, Schedule};
use popq_tests::{Broker, random_bodies};
use tokio::{task::JoinSet, time::sleep};

use super::bounded::{beside_sends, peak_mib};
use crate::{results::Figures, usage::Usage, works::cycle::SMALL};

const NOW: Duration = Duration::ZERO;
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const MESSAGES: usize = 1_000_000;
const BATCH: usize = 1000;
/// The calls that are under way at once, where each is about one schedule or message.
const CALLS: usize = 256;

async fn start(binary: &Path) -> anyhow::Result<(Broker, Client)> {
    let broker = Broker::start(binary)?;
    let client = broker.client().await?;
    client.create_group("t", "default", GroupSettings::default().invisible(HOUR)).await?;
    Ok((broker, client))
}

/// Sends a message without a key, and pops until it comes. By then the group has examined all before it.
async fn pass_backlog(client: &Client) -> anyhow::Result<()> {
    let (last, consumer) = (client.send("t", "last").await?.id, client.consumer("t"));
    loop {
        let batch = consumer.pop(BATCH, MINUTE).await?;
        ensure!(!batch.is_empty(), "message {last} is missing");
        if let Some(delivery) = batch.iter().find(|delivery| delivery.id() == last) {
            delivery.ack().await?;
            return Ok(());
        }
    }
}

/// How long a drop of 1,000,000 messages takes, and the next pop, which passes them. Beside each, the longest that a
/// send to another topic takes.
pub async fn large_drop(binary: &Path, are_parked: bool) -> anyhow::Result<Figures> {
    const KEYS: usize = 1000;
    let (broker, client) = start(binary).await?;
    let other = broker.client().await?;
    client.send_batch("t", (0..MESSAGES).map(|n| Message::new("job").key((n % KEYS).to_string()))).await?;
    if are_parked {
        pass_backlog(&client).await?;
        let blocked = client.stats(Some("t"), None).await?[0].blocked;
        ensure!(blocked == (MESSAGES - KEYS) as u64, "{blocked} are parked");
    }
    other.send("other", "job").await?;
    let dropping = async {
        let count = client.drop_messages("t").run(|_| {}).await?;
        ensure!(count == MESSAGES as u64, "{count} were dropped");
        anyhow::Ok(())
    };
    let (drop_ms, drop_wait_ms) = beside_sends(&other, dropping).await?;
    let (pass_ms, pass_wait_ms) = beside_sends(&other, pass_backlog(&client)).await?;
    Ok([
        ("drop_ms", drop_ms),
        ("drop_wait_ms", drop_wait_ms),
        ("pass_ms", pass_ms),
        ("pass_wait_ms", pass_wait_ms),
    ]
    .into())
}

/// The cycle of 1,000,000 messages, which are all in one barrier or in none.
pub async fn barrier_cycle(binary: &Path, has_barrier: bool) -> anyhow::Result<Figures> {
    let (broker, client) = start(binary).await?;
    let message =
        |body: Vec<u8>| if has_barrier { Message::new(body).barrier("all") } else { Message::new(body) };
    let batch = Vec::from_iter(random_bodies(BATCH, SMALL.size).into_iter().map(message));
    if has_barrier {
        client.create_barrier("t", "all", "done", None).await?;
    }
    let pid = broker.process.0.id();
    let (before, started) = (Usage::of(pid)?, Instant::now());
    for _ in 0..MESSAGES / BATCH {
        client.send_batch("t", batch.clone()).await?;
    }
    if has_barrier {
        client.close_barrier("t", "all").await?;
    }
    let (consumer, mut done) = (client.consumer("t"), Vec::new());
    while let (_, popped) = consumer.ack_and_pop(done, BATCH, NOW).await?
        && !popped.is_empty()
    {
        done = popped.iter().map(Delivery::receipt).collect();
    }
    let (time, used) = (started.elapsed(), Usage::of(pid)? - before);
    ensure!(client.stats(Some("t"), None).await?[0].acked == MESSAGES as u64, "messages are missing");
    if has_barrier {
        ensure!(client.consumer("done").pop(9, MINUTE).await?.len() == 1, "the barrier did not fire once");
        ensure!(client.barrier("t", "all").await?.acked == MESSAGES as u64, "the barrier has miscounted");
    }
    Ok([
        ("per_s", MESSAGES as f64 / time.as_secs_f64()),
        ("cpu_us", used.cpu.as_secs_f64() * 1e6 / MESSAGES as f64),
        ("written_bytes", used.written_bytes as f64 / MESSAGES as f64),
    ]
    .into())
}

/// The broker's CPU use with 100,000 schedules that are hours away, and how late 200 others then run among them.
pub async fn many_schedules(binary: &Path) -> anyhow::Result<Figures> {
    const IDLE: u32 = 100_000;
    const BUSY: usize = 200;
    const RUNS: usize = 15 * BUSY;
    let (broker, client) = start(binary).await?;
    let (client, started) = (&client, Instant::now());
    let set = |name: String, every: Duration| async move {
        client.set_schedule("t", &name, Schedule::every(every).allow_overlap(true), "job").await.map(drop)
    };
    let set_idle = |n: u32| set(format!("idle-{n}"), HOUR + HOUR * 4 * n / IDLE);
    stream::iter((0..IDLE).map(Ok::<u32, popq_client::Error>))
        .try_for_each_concurrent(CALLS, set_idle)
        .await?;
    let set_per_s = f64::from(IDLE) / started.elapsed().as_secs_f64();
    let cpu_percent = percent_of_a_core(&broker).await?;

    let setting = async {
        for n in 0..BUSY {
            set(format!("busy-{n}"), Duration::from_secs(1)).await?;
        }
        anyhow::Ok(())
    };
    let consuming = async {
        let (consumer, mut late) = (client.consumer("t"), Vec::new());
        while late.len() < RUNS {
            let batch = consumer.pop(BATCH, MINUTE).await?;
            ensure!(!batch.is_empty(), "runs are missing");
            for delivery in &batch {
                late.push(late_ms(delivery)?);
            }
            let client = client.clone();
            tokio::spawn(async move { client.ack(batch.iter().map(Delivery::receipt)).await });
        }
        anyhow::Ok(late)
    };
    let ((), mut late) = tokio::try_join!(setting, consuming)?;
    late.sort_by(f64::total_cmp);
    let percentile = |percent: usize| late[(late.len() - 1) * percent / 100];
    Ok([
        ("set_per_s", set_per_s),
        ("cpu_percent", cpu_percent),
        ("peak_mib", peak_mib(&broker)?),
        ("late_p50_ms", percentile(50)),
        ("late_p99_ms", percentile(99)),
        ("late_most_ms", percentile(100)),
    ]
    .into())
}

/// The time since a run was due, if that is under an hour. A due time is like `2030-01-31T08:00:00.000Z`.
fn late_ms(run: &Delivery) -> anyhow::Result<f64> {
    let due_at = run.message().properties().get("popq.due_at").context("a run has no due time")?;
    let due = 60.0 * due_at[14..16].parse::<f64>()? + due_at[17..23].parse::<f64>()?;
    Ok((UNIX_EPOCH.elapsed()?.as_secs_f64() - due).rem_euclid(HOUR.as_secs_f64()) * 1e3)
}

/// The broker's CPU use before and while 10,000 waits wait, and how soon all have their results.
pub async fn many_waits(binary: &Path) -> anyhow::Result<Figures> {
    const WAITS: usize = 10_000;
    const CLIENTS: usize = 8;
    let (broker, worker) = start(binary).await?;
    let clients = try_join_all((0..CLIENTS).map(|_| broker.client())).await?;
    worker.send_batch("t", vec!["job"; WAITS]).await?;
    let mut jobs = Vec::new();
    for _ in 0..WAITS / BATCH {
        jobs.extend(worker.consumer("t").pop(BATCH, NOW).await?);
    }
    ensure!(jobs.len() == WAITS, "{} were leased", jobs.len());
    let with_none = percent_of_a_core(&broker).await?;

    let mut waits = JoinSet::new();
    for (job, client) in jobs.iter().zip(clients.iter().cycle()) {
        let (id, client) = (job.id(), client.clone());
        waits.spawn(async move { client.wait(id, 5 * MINUTE).await });
    }
    let cpu_percent = percent_of_a_core(&broker).await?;
    ensure!(waits.try_join_next().is_none(), "a wait stopped waiting");

    let started = Instant::now();
    for some in jobs.chunks(CALLS) {
        try_join_all(some.iter().map(|job| job.ack_with_result(job.id().to_string()))).await?;
    }
    let acked_at = Instant::now();
    while let Some(outcome) = waits.join_next().await {
        let outcome = outcome??;
        ensure!(outcome.result.as_deref() == Some(outcome.id.to_string().as_bytes()), "{outcome:?}");
    }
    Ok([
        ("cpu_percent", cpu_percent),
        ("cpu_percent_with_none", with_none),
        ("acks_ms", (acked_at - started).as_secs_f64() * 1e3),
        ("results_after_acks_ms", acked_at.elapsed().as_secs_f64() * 1e3),
    ]
    .into())
}

async fn percent_of_a_core(broker: &Broker) -> anyhow::Result<f64> {
    const SETTLING: Duration = Duration::from_secs(5);
    const MEASURING: Duration = Duration::from_secs(20);
    sleep(SETTLING).await;
    let before = broker.process.cpu_time()?;
    sleep(MEASURING).await;
    Ok(broker.process.cpu_time()?.saturating_sub(before).as_secs_f64() / MEASURING.as_secs_f64() * 100.0)
}
