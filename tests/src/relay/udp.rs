//! Passing datagrams on.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::{net::UdpSocket, task::JoinSet};

use super::faults::Shared;

const DATAGRAM_BYTES: usize = 65_536;

/// With as large a buffer as a broker asks for, so that it loses no packets of its own accord.
pub async fn bind() -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind("127.0.0.1:0").await?;
    let _ = socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20);
    Ok(socket)
}

pub async fn to_broker(shared: Arc<Shared>, broker: SocketAddr) -> io::Result<()> {
    let (mut backs, mut tasks, mut datagram) = (HashMap::new(), JoinSet::new(), vec![0; DATAGRAM_BYTES]);
    loop {
        let (length, client) = shared.front.recv_from(&mut datagram).await?;
        shared.request_bytes.fetch_add(length, SeqCst);
        let back = match backs.get(&client).and_then(Weak::upgrade) {
            Some(back) => back,
            None => {
                while tasks.try_join_next().is_some() {}
                backs.retain(|_, back| back.strong_count() > 0);
                let back = Arc::new(bind().await?);
                tasks.spawn(to_client(shared.clone(), back.clone(), client));
                backs.insert(client, Arc::downgrade(&back));
                back
            }
        };
        if !shared.faults().unheard.contains(&client) {
            pass_on(&shared, &back, &datagram[..length], broker).await?;
        }
    }
}

/// It ends when the broker has been silent for a while. A client that goes on gets a new one, as behind a NAT.
async fn to_client(shared: Arc<Shared>, back: Arc<UdpSocket>, client: SocketAddr) -> io::Result<()> {
    let mut datagram = vec![0; DATAGRAM_BYTES];
    loop {
        let length = tokio::time::timeout(Duration::from_secs(4), back.recv(&mut datagram)).await??;
        if !shared.losing_replies.load(SeqCst) && !shared.faults().unanswered.contains(&client) {
            pass_on(&shared, &shared.front, &datagram[..length], client).await?;
        }
    }
}

async fn pass_on(
    shared: &Shared,
    socket: &Arc<UdpSocket>,
    datagram: &[u8],
    to: SocketAddr,
) -> io::Result<()> {
    let weather = shared.faults().weather;
    let [lost, repeated, reordered, cut_off] =
        [weather.lost, weather.repeated, weather.reordered, weather.cut_off].map(rand::random_bool);
    let datagram = if cut_off { &datagram[..rand::random_range(0..=datagram.len())] } else { datagram };
    let send_after = |delay| {
        let (socket, datagram) = (socket.clone(), datagram.to_vec());
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            socket.send_to(&datagram, to).await
        });
    };
    if repeated || reordered {
        send_after(weather.delay + Duration::from_millis(rand::random_range(0..30)));
    }
    match weather.delay {
        _ if lost || reordered => {}
        Duration::ZERO => _ = socket.send_to(datagram, to).await?,
        delay => send_after(delay),
    }
    Ok(())
}
