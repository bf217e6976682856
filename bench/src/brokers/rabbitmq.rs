//! A RabbitMQ quorum queue through `lapin`: a batch of publishes and then its confirms, and consumers that
//! ack a batch at a time.

use std::{
    net::{Ipv4Addr, TcpStream},
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Context, ensure};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, LocalBoxFuture, try_join_all},
};
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, Consumer, Queue,
    options::{BasicAckOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use popq_client::Bytes;
use popq_tests::{Process, eventually};
use rustix::process::Signal;
use tempfile::TempDir;

use super::{Broker, Lane, QUEUE, Role, free_port, output};
use crate::ledger::Ledger;

const ON_LOOPBACK: &str = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}";
const PERSISTENT: u8 = 2;
/// Its manual advises 100 to 300.
const PREFETCH: u16 = 200;

/// On loopback, with a name server of their own.
pub struct Nodes {
    servers: Vec<Process>,
    ports: Vec<u16>,
    epmd_port: u16,
    _epmd: Process,
    dir: TempDir,
}

impl Nodes {
    fn none() -> anyhow::Result<Self> {
        let (dir, epmd_port) = (tempfile::tempdir()?, free_port()?);
        let epmd = Process::spawn(Command::new("epmd").args([
            "-address",
            "127.0.0.1",
            "-port",
            &epmd_port.to_string(),
        ]))?;
        Ok(Self { servers: Vec::new(), ports: Vec::new(), epmd_port, _epmd: epmd, dir })
    }

    pub fn version() -> anyhow::Result<String> {
        Self::none()?.control(&["version"])
    }

    pub async fn start(count: usize) -> anyhow::Result<Self> {
        let mut nodes = Self::none()?;
        for number in 0..count {
            nodes.add(number)?;
            // Not through `lapin`, which now and then never reports that it was refused.
            let addr = (Ipv4Addr::LOCALHOST, nodes.ports[number]);
            eventually("RabbitMQ is up", async || Ok(TcpStream::connect(addr).ok())).await?;
        }
        nodes.declare().await?;
        if count > 1 {
            nodes.check_queue_is_on_all()?;
        }
        Ok(nodes)
    }

    async fn declare(&self) -> anyhow::Result<Queue> {
        let (connection, mut quorum) = (self.connection(0).await?, FieldTable::default());
        quorum.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        Ok(connection.create_channel().await?.queue_declare(QUEUE.into(), options, quorum).await?)
    }

    fn add(&mut self, number: usize) -> anyhow::Result<()> {
        let (port, home) = (free_port()?, self.dir.path().join(number.to_string()));
        std::fs::create_dir(&home)?;
        let settings = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n\
             cluster_formation.peer_discovery_backend = classic_config\n\
             cluster_formation.classic_config.nodes.1 = rabbit0@localhost\n"
        );
        std::fs::write(home.join("rabbitmq.conf"), settings)?;
        let mut command = self.command("rabbitmq-server");
        command
            .env("RABBITMQ_NODENAME", format!("rabbit{number}@localhost"))
            .env("RABBITMQ_DIST_PORT", free_port()?.to_string());
        for (name, file) in [
            ("CONFIG_FILE", "rabbitmq.conf"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", "logs"),
            ("ENABLED_PLUGINS_FILE", "plugins"),
        ] {
            command.env(format!("RABBITMQ_{name}"), home.join(file));
        }
        command.env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", ON_LOOPBACK);
        self.servers.push(Process::spawn(command.stdout(Stdio::null()))?);
        self.ports.push(port);
        Ok(())
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env("HOME", self.dir.path())
            .env("ERL_EPMD_PORT", self.epmd_port.to_string())
            .env("ERL_EPMD_ADDRESS", "127.0.0.1");
        command
    }

    async fn connection(&self, number: usize) -> lapin::Result<Connection> {
        Connection::connect(
            &format!("amqp://127.0.0.1:{}/%2f", self.ports[number]),
            ConnectionProperties::default(),
        )
        .await
    }

    /// Every `rabbitmqctl` is an Erlang node, which by default listens on all interfaces.
    fn control(&self, args: &[&str]) -> anyhow::Result<String> {
        output(self.command("rabbitmqctl").env("RABBITMQ_CTL_ERL_ARGS", ON_LOOPBACK).args(args))
    }

    fn check_queue_is_on_all(&self) -> anyhow::Result<()> {
        let listing = self.control(&["-n", "rabbit0@localhost", "list_queues", "online"])?;
        ensure!(
            (0..self.servers.len()).all(|number| listing.contains(&format!("rabbit{number}@"))),
            "the queue is not on all nodes: {listing}"
        );
        Ok(())
    }
}

impl Drop for Nodes {
    /// Each is a script, which passes on SIGTERM and could not pass on SIGKILL.
    fn drop(&mut self) {
        for server in self.servers.iter_mut().rev() {
            let _ = server.signal(Signal::TERM).map(|()| server.0.wait());
        }
    }
}

impl Broker for Nodes {
    /// All clients use the node that leads the queue.
    fn connect(&self, tasks: usize, _: Role) -> LocalBoxFuture<'_, anyhow::Result<Vec<Box<dyn Lane>>>> {
        Box::pin(async move {
            let (connection, mut lanes) = (Arc::new(self.connection(0).await?), Vec::<Box<dyn Lane>>::new());
            for _ in 0..tasks {
                let channel = connection.create_channel().await?;
                channel.confirm_select(Default::default()).await?;
                channel.basic_qos(PREFETCH, Default::default()).await?;
                lanes.push(Box::new(Calls { channel, consumer: None, _connection: connection.clone() }));
            }
            Ok(lanes)
        })
    }

    /// What a consumer had not acked is ready again once it has gone.
    fn is_drained(&self) -> LocalBoxFuture<'_, anyhow::Result<bool>> {
        Box::pin(async {
            let queue = self.declare().await?;
            Ok(queue.consumer_count() == 0 && queue.message_count() == 0)
        })
    }

    /// The leader's.
    fn pid(&self) -> u32 {
        self.servers[0].0.id()
    }
}

struct Calls {
    channel: Channel,
    consumer: Option<Consumer>,
    _connection: Arc<Connection>,
}

impl Lane for Calls {
    fn send(&mut self, bodies: Vec<Bytes>) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async move {
            let publishes = bodies.iter().map(|body| {
                let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
                self.channel.basic_publish("".into(), QUEUE.into(), Default::default(), body, properties)
            });
            for confirm in try_join_all(publishes).await? {
                ensure!(confirm.await?.is_ack(), "RabbitMQ refused a message");
            }
            Ok(())
        })
    }

    /// RabbitMQ does not confirm acks, which is in its favour.
    fn consume<'a>(
        &'a mut self,
        most: usize,
        ledger: &'a Arc<Ledger>,
    ) -> BoxFuture<'a, anyhow::Result<usize>> {
        Box::pin(async move {
            let consumer = match &mut self.consumer {
                Some(consumer) => consumer,
                none => none.insert(
                    self.channel
                        .basic_consume(QUEUE.into(), "".into(), Default::default(), FieldTable::default())
                        .await?,
                ),
            };
            let (mut last, mut count) = (consumer.next().await.context("the consumer was cancelled")??, 1);
            ledger.arrive(&last.data)?;
            while count < most
                && let Some(delivery) = consumer.next().now_or_never().flatten()
            {
                (last, count) = (delivery?, count + 1);
                ledger.arrive(&last.data)?;
            }
            last.ack(BasicAckOptions { multiple: true }).await?;
            Ok(count)
        })
    }
}
