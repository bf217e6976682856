//! One HTTP connection.

use std::{net::IpAddr, time::Duration};

use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::watch,
    time::timeout,
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

/// A response of which its client takes nothing for this long is given up, since it holds memory that
/// others wait for.
const STALL: Duration = Duration::from_secs(5);
/// A handshake gets this long.
const PATIENCE: Duration = Duration::from_secs(20);
/// A client gets this long to read a response, and then to send the head of its next request.
const IDLE: Duration = Duration::from_secs(65);
const MAX_HEAD_BYTES: usize = 16 << 10;

/// The client's address, which every request has among its extensions.
#[derive(Clone, Copy)]
pub struct Peer(pub IpAddr);

pub async fn serve(stream: TcpStream, peer: IpAddr, tls: Option<TlsAcceptor>, routes: axum::Router) {
    let _ = stream.set_nodelay(true);
    // Or the kernel takes megabytes at once, and a client that reads them slowly looks like one that has stalled.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(32 << 10);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(STALL));
    let stream = Box::pin(stream);
    match tls {
        None => speak(stream, peer, routes).await,
        Some(tls) => {
            if let Ok(Ok(stream)) = timeout(PATIENCE, tls.accept(stream)).await {
                speak(stream, peer, routes).await;
            }
        }
    }
}

/// When the client hangs up, hyper drops the work on its request.
async fn speak(stream: impl AsyncRead + AsyncWrite + Unpin, peer: IpAddr, routes: axum::Router) {
    let (is_busy, mut busy) = watch::channel(false);
    let service = service_fn(async |mut request: hyper::Request<Incoming>| {
        is_busy.send_replace(true);
        request.extensions_mut().insert(Peer(peer));
        let response = routes.clone().oneshot(request).await;
        is_busy.send_replace(false);
        response
    });
    let idled = async { while timeout(IDLE, busy.changed()).await.is_ok() || *busy.borrow() {} };
    tokio::select! {
        _ = http1::Builder::new().max_buf_size(MAX_HEAD_BYTES).serve_connection(TokioIo::new(stream), service) => {}
        () = idled => {}
    }
}
