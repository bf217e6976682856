//! One connection that has shown its token.

use std::{
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use popq_protocol::{
    frame::{self, FrameError},
    limits,
    wire::{self, Code, reply::Answer, request::Call},
};
use popq_transport::{IDLE_TIMEOUT, ReadError};
use quinn::{Connection, Endpoint, RecvStream};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::failure::Failure;
use crate::{Error, ErrorKind, error::refused};

/// How often the connection is checked for silence.
const LISTEN_EVERY: Duration = Duration::from_millis(250);
/// A broker from which nothing comes this long after a ping is given up.
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// In a cluster, by then the others are electing its successor.
const LEADER_PING_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Session {
    endpoint: Endpoint,
    connection: Connection,
    pub max_body_bytes: usize,
    /// The addresses of its cluster, if it has one.
    pub nodes: Vec<String>,
    /// The session's node no longer leads. Calls that are under way still get their answers.
    is_retired: AtomicBool,
    /// The calls under way that should be answered at once.
    urgent: AtomicUsize,
}

/// How long a pop waits.
pub struct Wait {
    pub until: Instant,
    /// Closed when nobody wants the answer.
    pub wanted: watch::Sender<()>,
}

pub enum Unanswered {
    NotSent,
    Lost,
    Garbled(Error),
}

impl Session {
    pub(super) async fn greet(
        endpoint: Endpoint,
        connection: Connection,
        token: &str,
        any_node: bool,
    ) -> Result<Arc<Self>, Failure> {
        let mut session = Self {
            endpoint,
            connection,
            max_body_bytes: 0,
            nodes: Vec::new(),
            is_retired: false.into(),
            urgent: AtomicUsize::new(0),
        };
        let welcome = match session
            .ask(Call::Hello(wire::Hello { token: token.to_owned(), client: process_name(), any_node }))
            .await
        {
            Ok(Answer::Welcome(welcome)) => welcome,
            Ok(Answer::Refusal(refusal)) => {
                return Err(match refusal.code() {
                    Code::NotLeader => Failure::NotLeader(refusal.leader),
                    Code::Unavailable => Failure::passing(refusal),
                    _ => Failure::Lasting(refused(refusal)),
                });
            }
            Ok(_) => return Err(Failure::Lasting(Error::unexpected_answer())),
            Err(Unanswered::Garbled(error)) => return Err(Failure::Lasting(error)),
            Err(Unanswered::NotSent | Unanswered::Lost) => {
                return Err(Failure::passing("the connection broke"));
            }
        };
        session.max_body_bytes = welcome.max_body_bytes.min(limits::MAX_BODY_BYTES as u64) as usize;
        session.nodes = welcome.nodes;
        let session = Arc::new(session);
        tokio::spawn(Self::watch(Arc::downgrade(&session), welcome.ping_after_ms));
        Ok(session)
    }

    pub fn is_open(&self) -> bool {
        self.connection.close_reason().is_none()
    }

    pub fn takes_calls(&self) -> bool {
        self.is_open() && !self.is_retired.load(Ordering::Relaxed)
    }

    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    /// One try. A pop that waits is told to stop rather than dropped, since leases may be on their way.
    pub async fn exchange(&self, request: Bytes, wait: Option<&Wait>) -> Result<Answer, Unanswered> {
        let _urgent = wait.is_none().then(|| Urgent::new(&self.urgent));
        let (mut send, recv) = self.connection.open_bi().await.map_err(|_| Unanswered::NotSent)?;
        let mut answer = pin!(read_answer(recv));
        // The broker may refuse a request before it has read all of it. If both of quinn's windows
        // are full just then, the write never ends.
        tokio::select! {
            biased;
            _ = send.write_chunk(request) => {}
            answer = &mut answer => return answer,
        }
        if let Some(wait) = wait {
            tokio::select! {
                answer = &mut answer => return answer,
                () = sleep_until(wait.until) => {}
                () = wait.wanted.closed() => {}
            }
            let _ = send.write_all(&[0]).await;
        }
        drop(send);
        answer.await
    }

    async fn ask(&self, call: Call) -> Result<Answer, Unanswered> {
        let request = frame::encode(&wire::Request { id: Bytes::new(), call: Some(call) });
        self.exchange(request.map_err(|_| Unanswered::NotSent)?, None).await
    }

    /// A broker that is killed says nothing, so a silent connection is pinged: soon if a call is
    /// under way, else when the broker said to. A restarted broker then answers with a reset.
    async fn watch(session: Weak<Self>, mut ping_after_ms: u32) {
        let (mut heard, mut silence) = (0, Duration::ZERO);
        loop {
            sleep(LISTEN_EVERY).await;
            let Some(session) = session.upgrade().filter(|session| session.is_open()) else { return };
            silence = if session.heard() == heard { silence + LISTEN_EVERY } else { Duration::ZERO };
            heard = session.heard();
            let idle = session.urgent.load(Ordering::Relaxed) == 0;
            if silence < if idle { Duration::from_millis(ping_after_ms.into()) } else { LISTEN_EVERY } {
                continue;
            }
            let patience = if session.nodes.len() > 1 { LEADER_PING_TIMEOUT } else { PING_TIMEOUT };
            match timeout(patience, session.ask(Call::Ping(wire::Ping {}))).await {
                Ok(Ok(Answer::Pong(pong))) => ping_after_ms = pong.ping_after_ms,
                Err(_) if session.heard() == heard => {
                    tracing::debug!("the broker is silent; reconnecting");
                    return session.connection.close(0u8.into(), b"no answer");
                }
                _ => {}
            }
        }
    }

    fn heard(&self) -> u64 {
        self.connection.stats().udp_rx.datagrams
    }

    /// Waits until the goodbye has left, but not for QUIC's draining period after it.
    pub async fn close(&self) {
        let sent = || self.connection.stats().udp_tx.datagrams;
        let before = sent();
        self.connection.close(0u8.into(), b"");
        for _ in 0..20 {
            tokio::task::yield_now().await;
            if sent() > before || timeout(Duration::from_millis(1), self.endpoint.wait_idle()).await.is_ok() {
                return;
            }
        }
    }
}

async fn read_answer(mut recv: RecvStream) -> Result<Answer, Unanswered> {
    let read = async {
        let length = popq_transport::read_length(&mut recv, limits::MAX_FRAME_BYTES).await?;
        Ok(frame::decode_reply(popq_transport::read_payload(&mut recv, length, IDLE_TIMEOUT).await?)?)
    };
    let reply = read.await;
    popq_transport::discard(recv);
    match reply {
        Ok(wire::Reply { answer }) => answer.ok_or_else(|| Unanswered::Garbled(Error::unexpected_answer())),
        Err(ReadError::Stream(_) | ReadError::Stalled | ReadError::Frame(FrameError::CutShort)) => {
            Err(Unanswered::Lost)
        }
        Err(ReadError::Frame(error)) => Err(Unanswered::Garbled(Error::new(ErrorKind::Protocol, error))),
    }
}

struct Urgent<'a>(&'a AtomicUsize);

impl<'a> Urgent<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Urgent<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// As a log names it, like `mailer[4711]`.
fn process_name() -> String {
    let program = std::env::current_exe().unwrap_or_default();
    format!("{}[{}]", program.file_name().unwrap_or_default().display(), std::process::id())
}
