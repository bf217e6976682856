//! `popq bench`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{bail, ensure};
use bytes::Bytes;
use clap::value_parser;
use futures_util::future::try_join_all;
use popq_client::{Client, Delivery, ErrorKind, Message, Settled};
use serde_json::json;
use tokio::task::JoinSet;

use crate::{globals::Globals, output::Output};

/// Bodies are slices of this many random bytes.
const POOL_BYTES: usize = 32 << 20;

#[derive(Clone, clap::Args)]
pub struct Bench {
    /// How many messages to send
    #[arg(long, value_name = "N", default_value_t = 200_000, value_parser = value_parser!(u64).range(1..=1 << 40))]
    messages: u64,
    /// The size of each body, which is random bytes
    #[arg(long, value_name = "BYTES", default_value_t = 128, value_parser = value_parser!(u32).range(..=16 << 20))]
    size: u32,
    /// Messages per call
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u16).range(1..=4096))]
    batch: u16,
    /// Connections
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=10_000))]
    clients: u16,
    /// Tasks on each connection, each with one call under way at a time
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(1..=4096))]
    tasks: u16,
    /// Give the messages this many keys, in turn [default: no keys]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    keys: Option<u64>,
    /// Use and keep this topic, which must have nothing unacked [default: a new one, deleted afterwards]
    #[arg(long, value_name = "T")]
    topic: Option<String>,
}

/// Enough to tell that the messages acked are the messages sent.
#[derive(Debug, Default, PartialEq)]
struct Tally {
    messages: u64,
    id_hashes: u64,
    bytes: u64,
}

impl Bench {
    pub async fn run(self, globals: &Globals, out: &mut Output) -> anyhow::Result<()> {
        let clients = try_join_all((0..self.clients).map(|_| globals.connect())).await?;
        let measured = match &self.topic {
            Some(topic) => {
                refuse_if_in_use(&clients[0], topic).await?;
                self.measure(&clients, topic).await
            }
            None => {
                let topic = format!("popq-bench-{:08x}", rand::random::<u32>());
                clients[0].create_topic(&topic, Default::default()).await?;
                let measured = self.measure(&clients, &topic).await;
                let deleted = clients[0].delete_topic(&topic).await;
                measured.and_then(|measured| Ok(deleted.map(|()| measured)?))
            }
        };
        futures_util::future::join_all(clients.iter().map(Client::close)).await;

        let (sending, popping) = measured?;
        let [send, pop_ack, cycle] = [sending, popping, sending + popping]
            .map(|time| (self.messages as f64 / time.as_secs_f64()).round() as u64);
        let record = json!({"send_per_s": send, "pop_ack_per_s": pop_ack, "cycle_per_s": cycle});
        out.line(&record, || {
            format!(
                "messages a second: {send} sent, {pop_ack} popped and acked, {cycle} through the whole cycle"
            )
        });
        Ok(())
    }

    async fn measure(&self, clients: &[Client], topic: &str) -> anyhow::Result<(Duration, Duration)> {
        let clients =
            &clients.iter().flat_map(|client| vec![client.clone(); self.tasks.into()]).collect::<Vec<_>>();
        let mut pool = vec![0; POOL_BYTES];
        rand::fill(&mut pool[..]);
        let (pool, claimed) = (Bytes::from(pool), Arc::new(AtomicU64::new(0)));
        let (sent, sending) = together(clients, |client| {
            self.clone().send(client, topic.into(), pool.clone(), claimed.clone())
        })
        .await?;
        let (acked, popping) =
            together(clients, |client| self.clone().pop_and_ack(client, topic.into())).await?;
        ensure!(
            sent == acked,
            "the {} messages acked are not the {} sent; does something else use the topic?",
            acked.messages,
            sent.messages
        );
        Ok((sending, popping))
    }

    async fn send(
        self,
        client: Client,
        topic: String,
        pool: Bytes,
        claimed: Arc<AtomicU64>,
    ) -> anyhow::Result<Tally> {
        let (mut tally, size, batch) = (Tally::default(), self.size as usize, u64::from(self.batch));
        loop {
            let first = claimed.fetch_add(batch, Ordering::Relaxed);
            if first >= self.messages {
                return Ok(tally);
            }
            let message = |n: u64| {
                let start = (n * size as u64 % (POOL_BYTES - size) as u64) as usize;
                let key = self.keys.map(|keys| format!("key-{}", n % keys));
                key.into_iter().fold(Message::new(pool.slice(start..start + size)), Message::key)
            };
            for sent in
                client.send_batch(&topic, (first..self.messages.min(first + batch)).map(message)).await?
            {
                tally.add(sent.id, size);
            }
        }
    }

    async fn pop_and_ack(self, client: Client, topic: String) -> anyhow::Result<Tally> {
        let (mut tally, consumer) = (Tally::default(), client.consumer(topic));
        loop {
            let deliveries = consumer.pop(self.batch.into(), Duration::ZERO).await?;
            if deliveries.is_empty() {
                return Ok(tally);
            }
            for (delivery, settled) in
                deliveries.iter().zip(client.ack(deliveries.iter().map(Delivery::receipt)).await?)
            {
                ensure!(settled == Settled::Ok, "a lease ran out before its ack");
                tally.add(delivery.id(), delivery.message().body().len());
            }
        }
    }
}

/// It would ack messages that somebody needs.
async fn refuse_if_in_use(client: &Client, topic: &str) -> anyhow::Result<()> {
    match client.stats(Some(topic), None).await {
        Ok(groups)
            if groups.iter().any(|of| {
                of.ready + of.blocked + of.in_flight + of.retrying + of.scheduled + of.held + of.waiting > 0
            }) =>
        {
            bail!("topic {topic:?} is in use: it has unacked messages or waiting consumers")
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// Runs a task for each of `clients`, and times them until the last ends.
async fn together<F>(clients: &[Client], task: impl Fn(Client) -> F) -> anyhow::Result<(Tally, Duration)>
where
    F: Future<Output = anyhow::Result<Tally>> + Send + 'static,
{
    let (started, mut all) = (Instant::now(), Tally::default());
    let mut tasks: JoinSet<_> = clients.iter().cloned().map(task).collect();
    while let Some(done) = tasks.join_next().await {
        let tally = done??;
        all = Tally {
            messages: all.messages + tally.messages,
            id_hashes: all.id_hashes ^ tally.id_hashes,
            bytes: all.bytes + tally.bytes,
        };
    }
    Ok((all, started.elapsed()))
}

impl Tally {
    fn add(&mut self, id: popq_client::MessageId, bytes: usize) {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        self.messages += 1;
        self.id_hashes ^= BuildHasherDefault::<DefaultHasher>::default().hash_one(id);
        self.bytes += bytes as u64;
    }
}
