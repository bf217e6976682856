//! One HTTP connection.

use std::{
    convert::Infallible,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use popq_protocol::wire::{Code, Refusal};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::{OwnedSemaphorePermit, watch},
    time::timeout,
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;

use super::{
    Calls, Request, Response, Site,
    exchange::Header,
    uploads::{Fault, MAX_BODY_BYTES},
};
use crate::sqs;

/// A response of which its client takes nothing for this long is given up, since it holds memory that
/// others wait for.
const STALL: Duration = Duration::from_secs(5);
/// For a handshake.
const PATIENCE: Duration = Duration::from_secs(20);
/// For reading a response and then sending the head of the next request.
const IDLE: Duration = Duration::from_secs(65);
const MAX_HEAD_BYTES: usize = 16 << 10;

pub async fn serve(stream: TcpStream, peer: IpAddr, tls: Option<TlsAcceptor>, site: Arc<Site>) {
    let _ = stream.set_nodelay(true);
    // Or the kernel takes megabytes at once, and a client that reads them slowly looks like one that has stalled.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(32 << 10);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(STALL));
    let stream = Box::pin(stream);
    match tls {
        None => speak(stream, peer, &site).await,
        Some(tls) => {
            if let Ok(Ok(stream)) = timeout(PATIENCE, tls.accept(stream)).await {
                speak(stream, peer, &site).await;
            }
        }
    }
}

/// When the client hangs up, hyper drops the work on its request.
async fn speak(stream: impl AsyncRead + AsyncWrite + Unpin, peer: IpAddr, site: &Site) {
    let (is_busy, mut busy) = watch::channel(false);
    let service = service_fn(async |request| {
        is_busy.send_replace(true);
        let response = match read(request, peer, site).await {
            Ok((request, _memory)) => site.answer(request).await,
            Err(response) => response.with("connection", "close"),
        };
        is_busy.send_replace(false);
        Ok::<_, Infallible>(written(response))
    });
    let idled = async { while timeout(IDLE, busy.changed()).await.is_ok() || *busy.borrow() {} };
    tokio::select! {
        _ = http1::Builder::new().max_buf_size(MAX_HEAD_BYTES).serve_connection(TokioIo::new(stream), service) => {}
        () = idled => {}
    }
}

async fn read(
    request: hyper::Request<Incoming>,
    peer: IpAddr,
    site: &Site,
) -> Result<(Request, Option<OwnedSemaphorePermit>), Response> {
    let (head, body) = request.into_parts();
    let header = |(name, value): (&hyper::header::HeaderName, &hyper::header::HeaderValue)| Header {
        name: name.as_str().into(),
        value: String::from_utf8_lossy(value.as_bytes()).into(),
    };
    let first_id = site.first_id.wrapping_add(u128::from(site.ids.fetch_add(1, Relaxed)) * Calls::IDS);
    let mut request = Request {
        first_id: first_id.to_be_bytes().into(),
        peer: peer.to_string(),
        base_url: String::new(),
        is_open: site.sqs_open,
        method: head.method.as_str().into(),
        path: head.uri.path().into(),
        query: head.uri.query().unwrap_or_default().into(),
        headers: head.headers.iter().map(header).collect(),
        body: Bytes::new(),
    };
    request.base_url = site.base_url(&request);
    match site.uploads.read(body, request.header("expect").is_some()).await {
        Ok((body, memory)) => Ok((Request { body, ..request }, memory)),
        Err(fault) => Err(refuse(&request, &fault)),
    }
}

/// In the form that the request's client reads.
fn refuse(request: &Request, fault: &Fault) -> Response {
    let (status, code, message) = match fault {
        Fault::TooLarge => (413, Code::Limit, format!("a request's body may have {MAX_BODY_BYTES} bytes")),
        Fault::Late => (408, Code::Invalid, "the body did not arrive in time".into()),
        Fault::Malformed => (400, Code::Invalid, "the body is cut short or malformed".into()),
        Fault::Dropped => (
            Response::UNAVAILABLE,
            Code::Unavailable,
            "the body came too slowly while others waited for room".into(),
        ),
    };
    match sqs::claims(request) {
        true => Response { status, ..sqs::refuse(request, Refusal::new(code, message)) },
        false => Response::text(status, &message),
    }
}

fn written(Response { status, headers, body }: Response) -> hyper::Response<Full<Bytes>> {
    let head = hyper::Response::builder()
        .status(status as u16)
        .header("x-content-type-options", "nosniff")
        .header("cross-origin-resource-policy", "same-origin")
        .header("cache-control", "no-store");
    let response = headers
        .into_iter()
        .fold(head, |head, Header { name, value }| head.header(name, value))
        .body(body.into());
    response.unwrap_or_else(|_| written(Response::text(500, "the response has a malformed header")))
}
