//! A thousand workers, each on a connection of its own, drain a backlog.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::ensure;
use popq_client::{Job, Transport};
use tokio::{sync::watch, task::JoinSet};

use super::{
    cycle::{BATCHES, SMALL},
    rate,
    traffic::{Clients, Traffic},
};
use crate::{
    brokers::{Broker, QUEUE, Role, Side, popq::Popq},
    ledger::Ledger,
    results::Figures,
};

const WORKERS: usize = 1000;
const MESSAGES: u64 = 1_000_000;
const SENDING: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub enum Fleet {
    /// Real `Worker`s with their defaults, whose handlers do nothing.
    Workers(Transport),
    /// Each reads this many at a time.
    RedisConsumers(usize),
}

impl Fleet {
    pub async fn run(self) -> anyhow::Result<Figures> {
        match self {
            Self::Workers(transport) => workers(transport).await,
            Self::RedisConsumers(batch) => redis_consumers(batch).await,
        }
    }
}

async fn filled(broker: &dyn Broker, messages: u64) -> anyhow::Result<(Traffic, Arc<Ledger>)> {
    let ledger = Ledger::new(messages, SMALL.size);
    let traffic = Traffic::new(ledger.clone());
    traffic.send(BATCHES.connect(broker, Role::Busy).await?, SENDING, u64::MAX).await?;
    Ok((traffic, ledger))
}

/// The clock starts when all are connected.
async fn workers(transport: Transport) -> anyhow::Result<Figures> {
    let popq = Popq::start(None).await?;
    let client = popq.broker.client_builder().transport(transport).connect().await?;
    client.declare_group(QUEUE, "default", Default::default()).await?;
    client.pause_group(QUEUE, "default").await?;
    // A worker tells of a call that has timed out in a warning.
    static WARNINGS: AtomicU64 = AtomicU64::new(0);
    let count = || (WARNINGS.fetch_add(1, Relaxed), std::io::stderr()).1;
    let _ = tracing_subscriber::fmt().with_env_filter("popq_client=warn").with_writer(count).try_init();
    let ((traffic, ledger), stop) = (filled(&popq, MESSAGES).await?, watch::Sender::new(()));
    let start = |_| {
        let (ledger, mut stop) = (ledger.clone(), stop.subscribe());
        let worker = client.worker(QUEUE).shutdown_on(async move { stop.changed().await });
        worker.run(move |job: Job| std::future::ready(ledger.arrive(job.body()).map_err(Into::into)))
    };
    let workers: JoinSet<_> = (0..WORKERS).map(start).collect();
    popq.broker.stats_when(QUEUE, |stats| stats.waiting == WORKERS as u64).await?;

    let started = Instant::now();
    client.resume_group(QUEUE, "default").await?;
    let stats = popq.broker.stats_when(QUEUE, |stats| stats.acked == MESSAGES).await?;
    let per_s = rate(MESSAGES, started.elapsed());
    stop.send_replace(());
    let reports = workers.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    ensure!(reports.iter().all(|report| report.nacked == 0), "a message came twice, or damaged");
    traffic.check(&popq).await?;
    let lost = reports.iter().map(|report| report.lost).sum::<u64>().max(stats.revived);
    let warnings = WARNINGS.swap(0, Relaxed);
    Ok([("per_s", per_s), ("lost_leases", lost as f64), ("warnings", warnings as f64)].into())
}

async fn redis_consumers(batch: usize) -> anyhow::Result<Figures> {
    let (redis, messages) = (Side::Redis.start().await?, if batch == 1 { MESSAGES / 10 } else { MESSAGES });
    let (mut traffic, _) = filled(&*redis, messages).await?;
    let consumers = Clients { count: WORKERS, tasks: 1, batch }.connect(&*redis, Role::Busy).await?;
    let started = Instant::now();
    traffic.consume(consumers);
    traffic.until_acked(messages).await?;
    let per_s = rate(messages, started.elapsed());
    traffic.check(&*redis).await?;
    Ok([("per_s", per_s)].into())
}
