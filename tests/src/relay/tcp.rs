//! Passing connections on, as a forwarder does.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use super::faults::Shared;

const PIECE_BYTES: usize = 64 << 10;
/// It holds this many each way, as a tunnel holds megabytes.
const PIECES: usize = 64;

pub async fn to_broker(shared: Arc<Shared>, front: TcpListener, broker: SocketAddr) -> io::Result<()> {
    let mut connections = JoinSet::<io::Result<()>>::new();
    loop {
        let ((mut near, client), shared) = (front.accept().await?, shared.clone());
        while connections.try_join_next().is_some() {}
        connections.spawn(async move {
            let mut far = TcpStream::connect(broker).await?;
            near.set_nodelay(true).and(far.set_nodelay(true))?;
            let ((from_client, to_client), (from_broker, to_broker)) = (near.split(), far.split());
            let way = |is_reply| Way { shared: &shared, client, is_reply };
            tokio::select! {
                ended = way(false).carry(from_client, to_broker) => ended,
                ended = way(true).carry(from_broker, to_client) => ended,
            }
        });
    }
}

/// One direction of a connection.
#[derive(Clone, Copy)]
struct Way<'a> {
    shared: &'a Shared,
    client: SocketAddr,
    is_reply: bool,
}

impl Way<'_> {
    async fn carry(self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
        let (sender, mut pieces) = mpsc::channel(PIECES);
        let read = async move {
            while let mut piece = Vec::with_capacity(PIECE_BYTES)
                && from.read_buf(&mut piece).await.is_ok_and(|count| count > 0)
            {
                self.shared.request_bytes.fetch_add(if self.is_reply { 0 } else { piece.len() }, SeqCst);
                let due = Instant::now() + self.shared.faults().weather.delay;
                sender.send((due, piece)).await.map_err(io::Error::other)?;
            }
            Ok(())
        };
        let write = async {
            while let Some((due, piece)) = pieces.recv().await {
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                self.pass_on(&piece, &mut to).await?;
            }
            self.until_open().await;
            Ok(())
        };
        tokio::try_join!(read, write).map(drop)
    }

    async fn pass_on(self, piece: &[u8], to: &mut WriteHalf<'_>) -> io::Result<()> {
        // Nothing can follow bytes that are lost for good.
        let loses = || self.is_reply && self.shared.losing_replies.load(SeqCst);
        if loses() {
            while loses() {
                sleep(Duration::from_millis(5)).await;
            }
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        self.until_open().await;
        let weather = self.shared.faults().weather;
        if self.shared.faults().breaks() {
            to.write_all(&piece[..rand::random_range(0..piece.len())]).await?;
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        if rand::random_bool(weather.lost) {
            sleep(Duration::from_millis(rand::random_range(1..200))).await;
        }
        if weather.bytes_per_second > 0 {
            sleep(Duration::from_secs_f64(piece.len() as f64 / weather.bytes_per_second as f64)).await;
        }
        to.write_all(piece).await
    }

    /// A node's connections leave from its IP address, but from any port.
    async fn until_open(self) {
        let is_cut = || {
            let faults = self.shared.faults();
            let cut = if self.is_reply { &faults.unanswered } else { &faults.unheard };
            faults.weather.lost == 1.0 || cut.iter().any(|addr| addr.ip() == self.client.ip())
        };
        while is_cut() {
            sleep(Duration::from_millis(5)).await;
        }
    }
}
