//! The time from send to handler, on a fixed schedule. It counts from when a message should have been
//! sent, so a broker that holds its producers up is charged for that.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::Context;
use tokio::runtime::Handle;

use super::{
    cycle::SMALL,
    traffic::{Clients, Traffic},
};
use crate::{
    brokers::{Lane, Role, Side},
    ledger::Ledger,
    results::Figures,
};

/// The first second is not counted.
const SECONDS: u32 = 6;
const PRODUCERS: Clients = Clients { count: 1, tasks: 64, batch: 1 };
const CONSUMERS: Clients = Clients { count: 1, tasks: 8, batch: 100 };

pub async fn run(side: Side, per_s: u32) -> anyhow::Result<Figures> {
    let (messages, spacing) = (SECONDS * per_s, Duration::from_secs(1) / per_s);
    let (broker, ledger) = (side.start().await?, Ledger::timed(messages.into(), SMALL.size));
    let mut traffic = Traffic::new(ledger.clone());
    traffic.consume(CONSUMERS.connect(&*broker, Role::Waiting).await?);
    let (producers, bodies) = (PRODUCERS.connect(&*broker, Role::Busy).await?.lanes, ledger.clone());
    let started = Instant::now();
    let due = (0..messages).map(move |number| started + spacing * number);
    let schedule = due.clone();
    tokio::task::spawn_blocking(move || send(producers, &bodies, schedule)).await??;
    traffic.until_acked(messages.into()).await?;
    traffic.check(&*broker).await?;

    let waits = due.zip(ledger.times()).map(|(due, time)| Some(time? - due));
    let mut waits = waits.skip(per_s as usize).collect::<Option<Vec<_>>>().context("a message never came")?;
    waits.sort_unstable();
    let ms = |share: f64| waits[((waits.len() - 1) as f64 * share) as usize].as_secs_f64() * 1000.0;
    Ok([("p50_ms", ms(0.5)), ("p99_ms", ms(0.99)), ("most_ms", ms(1.0))].into())
}

/// On a thread, because tokio's timers count in milliseconds.
fn send(
    lanes: Vec<Box<dyn Lane>>,
    ledger: &Arc<Ledger>,
    schedule: impl Iterator<Item = Instant>,
) -> anyhow::Result<()> {
    let (count, (rest, idle)) = (lanes.len(), mpsc::channel());
    lanes.into_iter().for_each(|lane| drop(rest.send(anyhow::Ok(lane))));
    for due in schedule {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let (mut lane, bodies, rest) = (idle.recv()??, ledger.issue(1), rest.clone());
        Handle::current().spawn(async move { drop(rest.send(lane.send(bodies).await.map(|()| lane))) });
    }
    idle.iter().take(count).try_for_each(|lane| lane.map(drop))
}
