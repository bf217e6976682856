//! popq with its defaults, through `popq-client`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::ensure;
use futures_util::future::{BoxFuture, LocalBoxFuture};
use popq_client::{
    Bytes, Client, ClientBuilder, Consumer, Delivery, GroupSettings, Message, Rate, Receipt, Settled,
    Transport,
};
use popq_tests::{Cluster, Relay, Weather};

use super::{Acks, Broker, Flow, Lane, QUEUE, Role, WAIT, shared};
use crate::ledger::Ledger;

/// The one in `POPQ`, else the one that was built with this program.
pub fn binary() -> anyhow::Result<PathBuf> {
    match std::env::var_os("POPQ") {
        Some(path) => Ok(std::path::absolute(path)?),
        None => popq_tests::beside_this_program("popq"),
    }
}

pub struct Popq {
    pub broker: popq_tests::Broker,
    usage: Use,
    relay: Option<Relay>,
}

/// How the clients use it.
#[derive(Clone, Copy)]
struct Use {
    keys: Option<u64>,
    transport: Transport,
    acks: Acks,
}

const USUAL: Use = Use { keys: None, transport: Transport::Auto, acks: Acks::Apart };

pub struct Nodes(Cluster);

#[derive(Clone)]
struct Calls {
    client: Client,
    consumer: Consumer,
    wait: Duration,
    usage: Use,
    /// What the next pop acks.
    done: Vec<Receipt>,
}

impl Popq {
    pub async fn start(keys: Option<u64>) -> anyhow::Result<Self> {
        let broker = popq_tests::Broker::start(binary()?)?;
        broker.client().await?.create_topic(QUEUE, Default::default()).await?;
        Ok(Self { broker, usage: Use { keys, ..USUAL }, relay: None })
    }

    pub async fn with(self, flow: Flow) -> anyhow::Result<Self> {
        let (settings, unreached) = (GroupSettings::default(), Rate::per_second(10_000_000));
        let settings = match flow {
            Flow::Plain => return Ok(self),
            Flow::Fair => settings.fair(true),
            Flow::Rate => settings.rate(unreached),
            Flow::KeyRate => settings.key_rate(Rate::per_second(10_000)),
        };
        self.broker.client().await?.create_group(QUEUE, "default", settings).await?;
        Ok(self)
    }

    pub fn over(self, transport: Transport, acks: Acks) -> Self {
        Self { usage: Use { transport, acks, ..self.usage }, ..self }
    }

    pub async fn relayed(self, lost: f64) -> anyhow::Result<Self> {
        let relay = Relay::start(&self.broker.addr).await?;
        relay.set_weather(Weather { lost, ..Default::default() });
        Ok(Self { relay: Some(relay), ..self.over(Transport::Quic, Acks::Apart) })
    }
}

impl Broker for Popq {
    fn connect(&self, tasks: usize, role: Role) -> LocalBoxFuture<'_, anyhow::Result<Vec<Box<dyn Lane>>>> {
        let addr = self.relay.as_ref().map_or(&self.broker.addr, |relay| &relay.addr);
        Box::pin(connect(self.broker.client_builder().addr(addr), tasks, role, self.usage))
    }

    fn is_drained(&self) -> LocalBoxFuture<'_, anyhow::Result<bool>> {
        Box::pin(is_drained(self.broker.client_builder()))
    }

    fn pid(&self) -> u32 {
        self.broker.process.0.id()
    }
}

impl Nodes {
    pub async fn start() -> anyhow::Result<Self> {
        let mut cluster = Cluster::start_with(binary()?, "", false, None).await?;
        let leader = cluster.leader().await?;
        cluster.nodes.swap(0, leader);
        Ok(Self(cluster))
    }
}

impl Broker for Nodes {
    fn connect(&self, tasks: usize, role: Role) -> LocalBoxFuture<'_, anyhow::Result<Vec<Box<dyn Lane>>>> {
        Box::pin(connect(self.0.client_builder(), tasks, role, USUAL))
    }

    fn is_drained(&self) -> LocalBoxFuture<'_, anyhow::Result<bool>> {
        Box::pin(is_drained(self.0.client_builder()))
    }

    /// The leader's.
    fn pid(&self) -> u32 {
        self.0.nodes[0].process.0.id()
    }
}

async fn connect(
    builder: ClientBuilder,
    tasks: usize,
    role: Role,
    usage: Use,
) -> anyhow::Result<Vec<Box<dyn Lane>>> {
    let client = builder.transport(usage.transport).connect().await?;
    let wait = if role == Role::Waiting || usage.keys.is_some() { WAIT } else { Duration::ZERO };
    Ok(shared(Calls { consumer: client.consumer(QUEUE), client, wait, usage, done: Vec::new() }, tasks))
}

async fn is_drained(builder: ClientBuilder) -> anyhow::Result<bool> {
    let stats = &builder.connect().await?.stats(Some(QUEUE), None).await?[0];
    Ok(stats.acked > 0 && stats.ready + stats.blocked + stats.in_flight + stats.retrying == 0)
}

impl Calls {
    /// Keys are scattered, as real ones are: in order they would be cheaper to index.
    fn message(&self, body: Bytes) -> Message {
        match self.usage.keys.zip(body.first_chunk()) {
            Some((keys, number)) => {
                let key = (u64::from_le_bytes(*number) % keys).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                Message::new(body).key(format!("{key:016x}"))
            }
            None => Message::new(body),
        }
    }
}

impl Lane for Calls {
    fn send(&mut self, bodies: Vec<Bytes>) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async {
            self.client.send_batch(QUEUE, bodies.into_iter().map(|body| self.message(body))).await?;
            Ok(())
        })
    }

    fn consume<'a>(
        &'a mut self,
        most: usize,
        ledger: &'a Arc<Ledger>,
    ) -> BoxFuture<'a, anyhow::Result<usize>> {
        Box::pin(async move {
            let (mut settled, deliveries) = match self.usage.acks {
                Acks::Apart => (Vec::new(), self.consumer.pop(most, self.wait).await?),
                Acks::Riding => self.consumer.ack_and_pop(self.done.drain(..), most, self.wait).await?,
            };
            deliveries.iter().try_for_each(|delivery| ledger.arrive(delivery.message().body()))?;
            self.done.extend(deliveries.iter().map(Delivery::receipt));
            if self.usage.acks == Acks::Apart {
                settled = self.client.ack(self.done.drain(..)).await?;
            }
            ensure!(settled.iter().all(|&settled| settled == Settled::Ok), "a lease ran out before its ack");
            Ok(settled.len())
        })
    }
}
