//! Connections to the other nodes. They leave from this node's own address.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use popq_certs::{Identity, Transport};
use popq_protocol::frame::FrameError;
use popq_transport::{Connection, FromNode, IDLE_TIMEOUT, Reader, Route, Writer};
use prost::Message;
use quinn::Endpoint;
use tokio::{net::lookup_host, sync::watch, time::timeout};

use super::formats::{Reply, Request, check_format};

/// A node that is silent this long is dialled anew.
const SILENCE: Duration = Duration::from_secs(2);
/// A copy of the store is given up only after this long.
const LONG_SILENCE: Duration = IDLE_TIMEOUT;
/// A commit is seldom over 20 MiB, but holds all settles that were waiting.
const MAX_FRAME_BYTES: usize = 1 << 30;
const COPIED_BYTES: usize = 4096;

type Failure = Box<dyn std::error::Error + Send + Sync>;
/// `None` while it is under way.
type Dial = watch::Receiver<Option<Result<Connection, String>>>;

pub struct Peers {
    endpoint: Endpoint,
    identity: Arc<Identity>,
    transport: Transport,
    silence: Duration,
    dials: Mutex<HashMap<String, Dial>>,
}

impl Peers {
    pub fn new(endpoint: Endpoint, identity: Arc<Identity>, transport: Transport) -> Self {
        Self { endpoint, identity, transport, silence: SILENCE, dials: Mutex::default() }
    }

    /// Gives a copy that has connections of its own.
    pub fn another(&self) -> Self {
        Self::new(self.endpoint.clone(), self.identity.clone(), self.transport)
    }

    /// Gives a copy that has connections of its own, which outlast [`LONG_SILENCE`].
    pub fn patient(&self) -> Self {
        Self { silence: LONG_SILENCE, ..self.another() }
    }

    pub async fn call(&self, addr: &str, request: &Request) -> io::Result<Reply> {
        read_reply(&mut self.begin(addr, request).await?.1).await
    }

    pub async fn begin(&self, addr: &str, request: &Request) -> io::Result<(Writer, Reader)> {
        let (mut send, recv) = self.connection(addr).await?.open().await?;
        // Heartbeats and votes go before entries, and those before snapshots.
        send.set_priority(i32::from(request.entries.is_empty()) - 2 * i32::from(request.applied.is_some()));
        write_frame(&mut send, request.clone().into_parts()).await?;
        Ok((send, recv))
    }

    /// A dial goes on if its caller gives up, as a heartbeat soon does.
    async fn connection(&self, addr: &str) -> io::Result<Connection> {
        let mut dial = {
            let mut dials = self.dials.lock();
            dials.retain(|_, dial| {
                dial.borrow()
                    .as_ref()
                    .is_none_or(|dialed| dialed.as_ref().is_ok_and(|open| !open.is_closed()))
            });
            dials.entry(addr.to_owned()).or_insert_with(|| self.dial(addr.to_owned())).clone()
        };
        let dialed = dial.wait_for(Option::is_some).await.map_err(io::Error::other)?.clone();
        dialed.unwrap_or(Err(String::new())).map_err(io::Error::other)
    }

    fn dial(&self, addr: String) -> Dial {
        let ((done, dial), route) = (watch::channel(None), self.route());
        let (is_ipv4, silence) = (self.endpoint.local_addr().is_ok_and(|own| own.is_ipv4()), self.silence);
        tokio::spawn(async move {
            let connect = async {
                let found = lookup_host(addr).await?.min_by_key(|found| found.is_ipv4() != is_ipv4);
                let dialed = timeout(silence, route?.dial(found.ok_or("the name has no address")?)).await;
                Ok(dialed.map_err(|_| "it does not answer")??)
            };
            done.send(Some(connect.await.map_err(|error: Failure| error.to_string())))
        });
        dial
    }

    /// It is made for each connection, since the node's certificate is renewed.
    fn route(&self) -> Result<Route, Failure> {
        let node = FromNode { endpoint: self.endpoint.clone(), silence: self.silence };
        let route = Route::new(self.transport, self.identity.peer_tls()?, Identity::PEER_NAME, Some(node));
        Ok(route.ok_or("the nodes' name is not valid")?)
    }
}

/// Writes the parts of an encoded message, framed as a client's requests are.
pub async fn write_frame(send: &mut Writer, parts: Vec<Bytes>) -> io::Result<()> {
    let bytes = parts.iter().map(Bytes::len).sum();
    if bytes > MAX_FRAME_BYTES {
        return Err(io::Error::other(FrameError::TooLarge { bytes, limit: MAX_FRAME_BYTES }));
    }
    // Small parts are joined, since each write has a cost of its own.
    let mut joined = (bytes as u32).to_be_bytes().to_vec();
    for part in parts {
        if part.len() <= COPIED_BYTES {
            joined.extend_from_slice(&part);
        } else {
            send.write(std::mem::take(&mut joined).into()).await?;
            send.write(part).await?;
        }
    }
    send.write(joined.into()).await
}

pub async fn read_frame<T: Message + Default>(recv: &mut Reader) -> io::Result<T> {
    let header = recv.header(MAX_FRAME_BYTES).await.map_err(io::Error::other)?;
    T::decode(recv.payload(header.length, IDLE_TIMEOUT).await.map_err(io::Error::other)?)
        .map_err(io::Error::other)
}

pub async fn read_reply(recv: &mut Reader) -> io::Result<Reply> {
    let reply: Reply = read_frame(recv).await?;
    check_format(reply.format).map_err(io::Error::other)?;
    match reply {
        Reply { error: Some(error), .. } => Err(io::Error::other(error)),
        reply => Ok(reply),
    }
}
