//! Whether popq keeps its pace with many workers, with a long backlog, and for a long time.

use std::{
    fs::File,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use popq_client::TopicSettings;
use rustix::fs::{Advice, fadvise};

use super::{
    cycle::{BATCHES, LARGE, MOST_UNACKED, SMALL},
    rate,
    traffic::{Clients, Lanes, Traffic},
};
use crate::{
    brokers::{Broker, QUEUE, Role, popq::Popq},
    ledger::Ledger,
    results::Figures,
    usage::Usage,
};

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const MANY: u64 = 2_000_000;

async fn filled(messages: u64, size: usize) -> anyhow::Result<(Popq, Arc<Ledger>)> {
    let (popq, ledger) = (Popq::start(None).await?, Ledger::new(messages, size));
    Traffic::new(ledger.clone()).send(BATCHES.connect(&popq, Role::Busy).await?, HOUR, u64::MAX).await?;
    Ok((popq, ledger))
}

/// Consumers, each on a connection of its own, drain a backlog.
pub async fn consumers(count: usize) -> anyhow::Result<Figures> {
    let (popq, ledger) = filled(MANY, SMALL.size).await?;
    let consumers = Clients { count, tasks: 1, ..BATCHES }.connect(&popq, Role::Busy).await?;
    Ok([("per_s", drain(&popq, ledger, consumers, MANY).await?)].into())
}

/// Gives the rate.
async fn drain(popq: &Popq, ledger: Arc<Ledger>, consumers: Lanes, ready: u64) -> anyhow::Result<f64> {
    let (mut traffic, started) = (Traffic::new(ledger), Instant::now());
    traffic.consume(consumers);
    traffic.until_acked(ready).await?;
    let draining = started.elapsed();
    traffic.check(popq).await?;
    Ok(rate(ready, draining))
}

/// Kills a broker that has this backlog, and a tenth as many in flight. It starts again with none of its
/// files in the page cache, and is drained.
pub async fn backlog(ready: u64) -> anyhow::Result<Figures> {
    let in_flight = ready / 10;
    let (mut popq, ledger) = filled(ready + in_flight, LARGE.size).await?;
    let [_, written] = Usage::of(popq.pid())?.figures(ready + in_flight, LARGE.size);
    let (client, mut held) = (popq.broker.client().await?, Vec::new());
    let consumer = client.consumer(QUEUE).invisible(HOUR);
    while (held.len() as u64) < in_flight {
        let deliveries = consumer.pop(BATCHES.batch, Duration::ZERO).await?;
        ensure!(!deliveries.is_empty(), "the backlog is gone");
        for delivery in deliveries {
            ledger.arrive(delivery.message().body())?;
            held.push(delivery.receipt());
        }
    }
    popq.broker.process.kill();
    for file in popq.broker.store_files("")?.into_iter().map(File::open) {
        let file = file?;
        file.sync_all()?;
        fadvise(file, 0, None, Advice::DontNeed)?;
    }

    let started = Instant::now();
    popq.broker.restart()?;
    let stats = popq.broker.client().await?.stats(Some(QUEUE), None).await?;
    let starting = started.elapsed();
    ensure!((stats[0].ready, stats[0].in_flight) == (ready, in_flight), "the restart changed the counts");

    // The group has room for no more in flight than the larger backlog has.
    client.ack(held).await?;
    let per_s = drain(&popq, ledger, BATCHES.connect(&popq, Role::Busy).await?, ready).await?;
    let peak_mib = (popq.broker.process.peak_memory()? >> 20) as f64;
    Ok([("start_s", starting.as_secs_f64()), ("per_s", per_s), ("peak_mib", peak_mib), written].into())
}

/// Producers and consumers at full speed. Gives the rate of each minute, and what the broker used in all.
/// Acked messages are kept for 10 s, or they would fill the disk.
pub async fn steady(minutes: u32) -> anyhow::Result<(Vec<f64>, Figures)> {
    const MOST_PER_MINUTE: u64 = 400_000_000;
    let (popq, ledger) =
        (Popq::start(None).await?, Ledger::new(MOST_PER_MINUTE * u64::from(minutes), SMALL.size));
    let settings = TopicSettings::default().retention(Duration::from_secs(10));
    popq.broker.client().await?.set_topic(QUEUE, settings).await?;
    let (mut traffic, producers) = (Traffic::new(ledger.clone()), BATCHES.connect(&popq, Role::Busy).await?);
    traffic.consume(BATCHES.connect(&popq, Role::Waiting).await?);
    let counting = async {
        let (started, mut rates) = (tokio::time::Instant::now(), Vec::new());
        for minute in 1..=minutes {
            let before = traffic.acked();
            tokio::time::sleep_until(started + MINUTE * minute).await;
            rates.push(rate(traffic.acked() - before, MINUTE));
            eprintln!("steady: {:.0} a second in minute {minute}", rates[rates.len() - 1]);
        }
        Ok(rates)
    };
    let ((), rates) = tokio::try_join!(traffic.send(producers, MINUTE * minutes, MOST_UNACKED), counting)?;
    traffic.until_acked(ledger.issued()).await?;
    traffic.check(&popq).await?;
    let peak_mib = (popq.broker.process.peak_memory()? >> 20) as f64;
    let used = Usage::of(popq.pid())?.figures(ledger.issued(), SMALL.size);
    Ok((rates, used.into_iter().chain([("peak_mib", peak_mib)]).collect()))
}
