//! Connections to the other nodes. They leave from this node's own socket.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use popq_certs::Identity;
use popq_transport::IDLE_TIMEOUT;
use prost::Message;
use quinn::{ClientConfig, Connection, Endpoint, RecvStream, SendStream, crypto::rustls::QuicClientConfig};
use tokio::{net::lookup_host, sync::watch};

use super::formats::{Reply, Request, check_format};

/// A node that is silent this long is dialled anew.
const SILENCE: Duration = Duration::from_secs(2);
/// A copy of the store is given up only after this long.
const LONG_SILENCE: Duration = IDLE_TIMEOUT;
/// A commit is seldom over 20 MiB, but holds all settles that were waiting.
const MAX_FRAME_BYTES: usize = 1 << 30;

/// `None` while it is under way.
type Dial = watch::Receiver<Option<Result<Connection, String>>>;

pub struct Peers {
    endpoint: Endpoint,
    identity: Arc<Identity>,
    silence: Duration,
    dials: Mutex<HashMap<String, Dial>>,
}

impl Peers {
    pub fn new(endpoint: Endpoint, identity: Arc<Identity>) -> Self {
        Self { endpoint, identity, silence: SILENCE, dials: Mutex::default() }
    }

    /// Gives a copy that has connections of its own.
    pub fn another(&self) -> Self {
        Self::new(self.endpoint.clone(), self.identity.clone())
    }

    /// Gives a copy that has connections of its own, which outlast [`LONG_SILENCE`].
    pub fn patient(&self) -> Self {
        Self { silence: LONG_SILENCE, ..self.another() }
    }

    pub async fn call(&self, addr: &str, request: &Request) -> io::Result<Reply> {
        read_reply(&mut self.begin(addr, request).await?.1).await
    }

    pub async fn begin(&self, addr: &str, request: &Request) -> io::Result<(SendStream, RecvStream)> {
        let (mut send, recv) = self.connection(addr).await?.open_bi().await?;
        // Heartbeats and votes go before entries, and those before snapshots.
        let _ = send
            .set_priority(i32::from(request.entries.is_empty()) - 2 * i32::from(request.applied.is_some()));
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
                    .is_none_or(|dialed| dialed.as_ref().is_ok_and(|open| open.close_reason().is_none()))
            });
            dials.entry(addr.to_owned()).or_insert_with(|| self.dial(addr.to_owned())).clone()
        };
        let dialed = dial.wait_for(Option::is_some).await.map_err(io::Error::other)?.clone();
        dialed.unwrap_or(Err(String::new())).map_err(io::Error::other)
    }

    fn dial(&self, addr: String) -> Dial {
        let ((done, dial), endpoint, identity, silence) =
            (watch::channel(None), self.endpoint.clone(), self.identity.clone(), self.silence);
        tokio::spawn(async move {
            done.send(Some(
                connect(&endpoint, &identity, &addr, silence).await.map_err(|error| error.to_string()),
            ))
        });
        dial
    }
}

async fn connect(
    endpoint: &Endpoint,
    identity: &Identity,
    addr: &str,
    silence: Duration,
) -> Result<Connection, Box<dyn std::error::Error + Send + Sync>> {
    let is_ipv4 = endpoint.local_addr()?.is_ipv4();
    let addr = lookup_host(addr)
        .await?
        .min_by_key(|found| found.is_ipv4() != is_ipv4)
        .ok_or("the name has no address")?;
    let mut transport = popq_transport::transport_config(0);
    transport.max_idle_timeout(silence.try_into().ok()).keep_alive_interval(Some(silence / 8));
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(identity.peer_tls()?)?));
    config.transport_config(transport.into());
    Ok(endpoint.connect_with(config, addr, Identity::PEER_NAME)?.await?)
}

/// Writes the parts of an encoded message, framed as a client's requests are.
pub async fn write_frame(send: &mut SendStream, mut parts: Vec<Bytes>) -> io::Result<()> {
    let length = u32::try_from(parts.iter().map(Bytes::len).sum::<usize>()).map_err(io::Error::other)?;
    parts.insert(0, Bytes::copy_from_slice(&length.to_be_bytes()));
    parts.retain(|part| !part.is_empty());
    Ok(send.write_all_chunks(&mut parts).await?)
}

pub async fn read_frame<T: Message + Default>(recv: &mut RecvStream) -> io::Result<T> {
    let length = popq_transport::read_length(recv, MAX_FRAME_BYTES).await.map_err(io::Error::other)?;
    T::decode(popq_transport::read_payload(recv, length, IDLE_TIMEOUT).await.map_err(io::Error::other)?)
        .map_err(io::Error::other)
}

pub async fn read_reply(recv: &mut RecvStream) -> io::Result<Reply> {
    let reply: Reply = read_frame(recv).await?;
    check_format(reply.format).map_err(io::Error::other)?;
    match reply {
        Reply { error: Some(error), .. } => Err(io::Error::other(error)),
        reply => Ok(reply),
    }
}
