//! Tasks that send and consume as fast as a broker lets them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use popq_tests::eventually;
use tokio::{sync::watch, task::JoinSet, time::timeout};

use crate::{
    brokers::{Broker, Lane, Role},
    ledger::Ledger,
};

/// A broker that acks nothing for this long has lost messages.
const STALL: Duration = Duration::from_secs(60);

/// Each client is a connection that `tasks` tasks share, each with one call under way.
#[derive(Clone, Copy)]
pub struct Clients {
    pub count: usize,
    pub tasks: usize,
    /// Messages per call.
    pub batch: usize,
}

pub struct Lanes {
    pub lanes: Vec<Box<dyn Lane>>,
    batch: usize,
}

pub struct Traffic {
    ledger: Arc<Ledger>,
    acked: watch::Sender<u64>,
    consumers: JoinSet<anyhow::Result<()>>,
}

impl Clients {
    pub async fn connect(self, broker: &dyn Broker, role: Role) -> anyhow::Result<Lanes> {
        let mut lanes = Vec::new();
        for _ in 0..self.count {
            lanes.extend(broker.connect(self.tasks, role).await?);
        }
        Ok(Lanes { lanes, batch: self.batch })
    }
}

impl Traffic {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, acked: watch::Sender::new(0), consumers: JoinSet::new() }
    }

    pub fn acked(&self) -> u64 {
        *self.acked.borrow()
    }

    /// Sends until the ledger is used up or `time` has passed, and pauses while `most_unacked` are.
    pub async fn send(&self, producers: Lanes, time: Duration, most_unacked: u64) -> anyhow::Result<()> {
        let (until, batch) = (Instant::now() + time, producers.batch);
        let produce = |mut lane: Box<dyn Lane>| {
            let (ledger, mut acked) = (self.ledger.clone(), self.acked.subscribe());
            async move {
                while Instant::now() < until {
                    let room = acked.wait_for(|acked| ledger.issued() - acked < most_unacked);
                    drop(timeout(STALL, room).await.context("the consumers have stopped")??);
                    match ledger.issue(batch) {
                        none if none.is_empty() => break,
                        bodies => lane.send(bodies).await?,
                    }
                }
                Ok(())
            }
        };
        producers
            .lanes
            .into_iter()
            .map(produce)
            .collect::<JoinSet<_>>()
            .join_all()
            .await
            .into_iter()
            .collect()
    }

    /// They go on until this is dropped or [checked](Self::check).
    pub fn consume(&mut self, Lanes { lanes, batch }: Lanes) {
        for mut lane in lanes {
            let (ledger, acked) = (self.ledger.clone(), self.acked.clone());
            self.consumers.spawn(async move {
                loop {
                    let count = lane.consume(batch, &ledger).await?;
                    acked.send_modify(|acked| *acked += count as u64);
                }
            });
        }
    }

    /// Waits until the consumers have acked `count` in all.
    pub async fn until_acked(&mut self, count: u64) -> anyhow::Result<()> {
        // On the consumers' thread, since waking this one at each ack would cost more than a small call does.
        let mut acked = self.acked.subscribe();
        let mut reached =
            tokio::spawn(async move { acked.wait_for(|&acked| acked >= count).await.map(drop) });
        loop {
            let before = self.acked();
            tokio::select! {
                biased;
                reached = &mut reached => return Ok(reached??),
                Some(ended) = self.consumers.join_next() => ended??,
                () = tokio::time::sleep(STALL) => ensure!(self.acked() > before, "{} never came", count - before),
            }
        }
    }

    /// That every message has arrived, and that the broker agrees.
    pub async fn check(mut self, broker: &dyn Broker) -> anyhow::Result<()> {
        self.consumers.try_join_next().transpose()?.transpose()?;
        // A client that does not wait for its acks to be confirmed may not have sent the last ones yet.
        tokio::time::sleep(Duration::from_millis(500)).await;
        self.consumers.shutdown().await;
        ensure!(self.ledger.missing() == 0, "{} messages never came", self.ledger.missing());
        eventually("the broker has all acks", async || Ok(broker.is_drained().await?.then_some(()))).await
    }
}
