//! A relay on loopback, between clients and a broker, that can mistreat what passes.

mod faults;
mod tcp;
mod udp;

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
};

use faults::Shared;
pub use faults::Weather;
use popq_client::Transport;
use tokio::{net::TcpListener, task::JoinSet};

/// The transport that the tests run on: that of `POPQ_TRANSPORT`, which brokers and clients heed by themselves.
pub fn transport() -> Transport {
    let named = std::env::var("POPQ_TRANSPORT").ok().and_then(|name| name.parse().ok());
    named.filter(|&named| named != Transport::Auto).unwrap_or(Transport::Quic)
}

/// It stops when it is dropped.
pub struct Relay {
    /// Where clients reach it.
    pub addr: String,
    shared: Arc<Shared>,
    _task: JoinSet<io::Result<()>>,
}

impl Relay {
    /// Starts one in front of the broker at `broker`, for the [`transport`] of the tests.
    pub async fn start(broker: &str) -> io::Result<Self> {
        Self::passing(transport(), broker).await
    }

    /// Starts one that passes only this transport, and is silent on the other.
    pub async fn passing(transport: Transport, broker: &str) -> io::Result<Self> {
        let broker = broker.parse().map_err(io::Error::other)?;
        let (front, listener) = loop {
            let front = udp::bind().await?;
            match TcpListener::bind(front.local_addr()?).await {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                listener => break (front, listener?),
            }
        };
        let (addr, mut task) = (front.local_addr()?.to_string(), JoinSet::new());
        let shared = Arc::new(Shared {
            front: front.into(),
            faults: Mutex::default(),
            losing_replies: false.into(),
            request_bytes: 0.into(),
        });
        let carried = shared.clone();
        task.spawn(async move {
            match transport {
                Transport::Tcp => tcp::to_broker(carried, listener, broker).await,
                // It keeps the TCP port, or another test's server could get it.
                _ => (udp::to_broker(carried, broker).await, listener).0,
            }
        });
        Ok(Self { addr, shared, _task: task })
    }

    /// Whether to lose all that the broker sends from now on.
    pub fn lose_replies(&self, lose: bool) {
        self.shared.losing_replies.store(lose, SeqCst);
    }

    /// From now on.
    pub fn set_weather(&self, weather: Weather) {
        self.shared.faults().set_weather(weather);
    }

    /// From now on it loses all packets from the first addresses, and all to the second.
    pub fn cut_off(&self, unheard: Vec<SocketAddr>, unanswered: Vec<SocketAddr>) {
        let mut faults = self.shared.faults();
        (faults.unheard, faults.unanswered) = (unheard, unanswered);
    }

    /// All that clients have sent through it.
    pub fn request_bytes(&self) -> usize {
        self.shared.request_bytes.load(SeqCst)
    }
}
