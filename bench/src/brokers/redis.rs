//! Redis Streams through the `redis` crate: pipelined XADD, then XREADGROUP and one XACK a batch.

use std::{
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use futures_util::future::{BoxFuture, LocalBoxFuture};
use popq_client::Bytes;
use popq_tests::{Process, eventually};
use redis::{
    AsyncConnectionConfig, IntoConnectionInfo,
    aio::MultiplexedConnection,
    io::tcp::TcpSettings,
    streams::{StreamInfoGroupsReply, StreamReadReply},
};
use tempfile::TempDir;

use super::{Acks, Broker, Lane, QUEUE, Role, WAIT, free_port};
use crate::ledger::Ledger;

const GROUP: &str = "g";
const FIELD: &str = "b";

pub struct Redis {
    server: Process,
    client: redis::Client,
    acks: Acks,
    _dir: TempDir,
}

struct Calls {
    connection: MultiplexedConnection,
    name: u32,
    role: Role,
    acks: Acks,
    /// The XACK that goes with the next read.
    unsent_ack: Option<redis::Cmd>,
}

impl Redis {
    pub async fn start(appendfsync: &str, acks: Acks) -> anyhow::Result<Self> {
        let (dir, port) = (tempfile::tempdir()?, free_port()?.to_string());
        let mut command = Command::new("redis-server");
        command.args([
            "--bind",
            "127.0.0.1",
            "--port",
            &port,
            "--appendonly",
            "yes",
            "--appendfsync",
            appendfsync,
        ]);
        // Snapshots and log rewrites are off, in its favour: they would take time and add no safety.
        command.args(["--save", "", "--auto-aof-rewrite-percentage", "0"]);
        let server = Process::spawn(command.current_dir(&dir).stdout(Stdio::null()))?;
        // Or a task's command could wait for the answer to another's.
        let at_once = TcpSettings::default().set_nodelay(true);
        let addr = format!("redis://127.0.0.1:{port}").into_connection_info()?.set_tcp_settings(at_once);
        let redis = Self { server, client: redis::Client::open(addr)?, acks, _dir: dir };
        let mut connection = eventually("Redis is up", async || Ok(redis.connection().await.ok())).await?;
        redis::cmd("XGROUP")
            .arg(&["CREATE", QUEUE, GROUP, "0", "MKSTREAM"])
            .exec_async(&mut connection)
            .await?;
        Ok(redis)
    }

    async fn connection(&self) -> redis::RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(Duration::from_secs(60)));
        self.client.get_multiplexed_async_connection_with_config(&config).await
    }
}

impl Broker for Redis {
    /// A read that blocks holds up its whole connection, so tasks that wait get one each.
    fn connect(&self, tasks: usize, role: Role) -> LocalBoxFuture<'_, anyhow::Result<Vec<Box<dyn Lane>>>> {
        Box::pin(async move {
            let (common, mut lanes) = (self.connection().await?, Vec::<Box<dyn Lane>>::new());
            for _ in 0..tasks {
                let connection =
                    if role == Role::Waiting { self.connection().await? } else { common.clone() };
                lanes.push(Box::new(Calls {
                    connection,
                    name: rand::random(),
                    role,
                    acks: self.acks,
                    unsent_ack: None,
                }));
            }
            Ok(lanes)
        })
    }

    fn is_drained(&self) -> LocalBoxFuture<'_, anyhow::Result<bool>> {
        Box::pin(async {
            let info: StreamInfoGroupsReply = redis::cmd("XINFO")
                .arg(&["GROUPS", QUEUE])
                .query_async(&mut self.connection().await?)
                .await?;
            Ok(info.groups[0].pending == 0 && info.groups[0].lag == Some(0))
        })
    }

    fn pid(&self) -> u32 {
        self.server.0.id()
    }
}

impl Lane for Calls {
    fn send(&mut self, bodies: Vec<Bytes>) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async {
            let mut pipeline = redis::Pipeline::with_capacity(bodies.len());
            for body in bodies {
                pipeline.cmd("XADD").arg(&[QUEUE, "*", FIELD]).arg(&body[..]).ignore();
            }
            Ok(pipeline.exec_async(&mut self.connection).await?)
        })
    }

    fn consume<'a>(
        &'a mut self,
        most: usize,
        ledger: &'a Arc<Ledger>,
    ) -> BoxFuture<'a, anyhow::Result<usize>> {
        Box::pin(async move {
            let mut read = redis::cmd("XREADGROUP");
            read.arg(&["GROUP", GROUP]).arg(self.name).arg("COUNT").arg(most);
            if self.role == Role::Waiting {
                read.arg("BLOCK").arg(WAIT.as_millis() as u64);
            }
            read.arg(&["STREAMS", QUEUE, ">"]);
            let (acked, reply): (usize, Option<StreamReadReply>) = match self.unsent_ack.take() {
                Some(ack) => {
                    redis::pipe().add_command(ack).add_command(read).query_async(&mut self.connection).await?
                }
                None => (0, read.query_async(&mut self.connection).await?),
            };
            let Some(stream) = reply.and_then(|mut reply| reply.keys.pop()) else { return Ok(acked) };
            let mut ack = redis::cmd("XACK");
            ack.arg(&[QUEUE, GROUP]);
            for entry in &stream.ids {
                let body = entry.map.get(FIELD).and_then(|value| match value {
                    redis::Value::BulkString(body) => Some(body),
                    _ => None,
                });
                ledger.arrive(body.context("an entry has no body")?)?;
                ack.arg(&entry.id);
            }
            if self.acks == Acks::Riding {
                self.unsent_ack = Some(ack);
                return Ok(acked);
            }
            Ok(ack.query_async(&mut self.connection).await?)
        })
    }
}
