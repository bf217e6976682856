//! One client's connection.

use std::{pin::pin, sync::Arc, time::Duration};

use popq_protocol::{
    REVISION,
    frame::{self, FrameError},
    wire::{self, Code, Refusal, reply::Answer, request::Call},
};
use popq_transport::{CONNECTION_WINDOW_BYTES, IDLE_TIMEOUT, LEAST_BYTES_PER_SECOND, SMALL_FRAME_BYTES};
use quinn::{Connecting, Connection, RecvStream, SendStream};
use tokio::{sync::SemaphorePermit, time::timeout};

use super::{
    intake::{self, Intake, Untaken},
    shared::{MAX_HELLO_BYTES, STALL, Shared},
};
use crate::{
    admission::Slot,
    replication::Node,
    router::{Served, Session},
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
/// Each allowed stream costs memory, so a connection starts with few and gets more while it uses them.
const FIRST_STREAMS: u32 = 64;
const MAX_STREAMS: u32 = 8192;
/// A pop may wait only if this many streams stay free, for settles and pings.
const UNWAITING_STREAMS: u32 = 16;
/// The pings of all idle clients come about this far apart.
const PING_SPACING: Duration = Duration::from_millis(20);
/// Lets a client that has revoked its own token hear that it has.
const LAST_ANSWERS: Duration = Duration::from_millis(100);

struct Client {
    shared: Arc<Shared>,
    connection: Connection,
    session: Session,
    intake: Intake,
}

#[expect(clippy::large_enum_variant, reason = "most are clients")]
enum Greeted {
    Client(Session, Slot),
    Node(Arc<Node>),
}

pub async fn serve(connecting: Connecting, stranger: Slot, shared: Arc<Shared>) {
    let peer = connecting.remote_address();
    let greeted = timeout(HELLO_TIMEOUT, greet(connecting, &shared)).await;
    drop(stranger);
    let (connection, session, _place) = match greeted {
        Ok(Ok((connection, Greeted::Client(session, place)))) => (connection, session, place),
        Ok(Ok((connection, Greeted::Node(node)))) => return node.serve_peer(connection).await,
        Ok(Err(error)) => return tracing::debug!(%peer, error = ?error.to_string(), "no session"),
        Err(_) => return tracing::debug!(%peer, "no token in time"),
    };
    let client = Arc::new(Client { shared, connection, session, intake: Intake::default() });
    let (mut revoked, mut extra_streams) =
        (pin!(client.shared.router.access.revoked(&client.session.caller)), Vec::new());
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut revoked => break,
            accepted = client.connection.accept_bi() => accepted,
        };
        let Ok((send, recv)) = accepted else { return };
        let spare = client.fit_streams(Arc::strong_count(&client) as u32, &mut extra_streams);
        tokio::spawn(client.clone().serve_stream(send, recv, spare >= UNWAITING_STREAMS));
    }
    tokio::time::sleep(LAST_ANSWERS).await;
    client.connection.close(0u8.into(), b"the token is revoked");
}

/// Finishes the handshake and checks the token in the first request. A node shows a certificate instead.
async fn greet(
    connecting: Connecting,
    shared: &Shared,
) -> Result<(Connection, Greeted), Box<dyn std::error::Error + Send + Sync>> {
    let connection = connecting.await?;
    if let Some(node) = shared.router.node.clone().filter(|_| connection.peer_identity().is_some()) {
        return Ok((connection, Greeted::Node(node)));
    }
    let (mut send, mut recv) = connection.accept_bi().await?;
    let session = match intake::read_first(&mut recv, MAX_HELLO_BYTES).await.map(|request| request.call) {
        Ok(Some(Call::Hello(hello))) => shared.router.greet(&hello, connection.remote_address()),
        Ok(_) => Err(Refusal::new(
            Code::Unauthenticated,
            "a connection's first request must be a Hello with a token",
        )),
        Err(refusal) => Err(refusal),
    };
    let full = || {
        Refusal::new(
            Code::Unavailable,
            "it has as many connections as max_connections or max_connections_per_address allows",
        )
    };
    match session.and_then(|session| {
        Ok((session, shared.gate.admit_client(connection.remote_address().ip()).ok_or_else(full)?))
    }) {
        Ok((session, place)) => {
            connection.set_max_concurrent_bi_streams(FIRST_STREAMS.into());
            connection.set_receive_window(CONNECTION_WINDOW_BYTES.into());
            let max_body_bytes = shared.router.shard.rules.max_body_bytes as u64;
            let welcome = wire::Welcome {
                revision: REVISION,
                max_body_bytes,
                ping_after_ms: ping_after_ms(shared),
                nodes: shared.router.node.iter().flat_map(|node| node.addrs()).collect(),
            };
            reply(&connection, &mut send, Ok(Answer::Welcome(welcome).into())).await;
            Ok((connection, Greeted::Client(session, place)))
        }
        Err(refusal) => {
            if refusal.code() != Code::NotLeader {
                tracing::warn!(peer = %connection.remote_address(), "refused a connection: {refusal}");
            }
            reply(&connection, &mut send, Err(refusal.clone())).await;
            // Closing at once would discard the reply.
            let _ = send.stopped().await;
            Err(refusal.into())
        }
    }
}

impl Client {
    /// Each of `extra` doubles the limit. Says how many streams are spare.
    fn fit_streams<'a>(&'a self, in_use: u32, extra: &mut Vec<SemaphorePermit<'a>>) -> u32 {
        let allowed = FIRST_STREAMS << extra.len();
        if in_use > allowed / 2 && allowed < MAX_STREAMS {
            extra.extend(self.shared.extra_streams.try_acquire_many(allowed));
        } else if in_use < allowed / 8 {
            extra.pop();
        }
        if FIRST_STREAMS << extra.len() != allowed {
            self.connection.set_max_concurrent_bi_streams((FIRST_STREAMS << extra.len()).into());
        }
        (FIRST_STREAMS << extra.len()).saturating_sub(in_use)
    }

    /// Whatever goes wrong here ends this stream and nothing else.
    async fn serve_stream(self: Arc<Self>, mut send: SendStream, mut recv: RecvStream, may_wait: bool) {
        let served = match self.intake.read(&mut recv, &self.session.budget).await {
            Ok((wire::Request { call: Some(Call::Pop(pop)), .. }, _)) if pop.wait_ms > 0 && !may_wait => {
                Err(Untaken::Refused(Refusal::new(
                    Code::Unavailable,
                    "the connection has no stream to spare for a wait",
                )))
            }
            Ok((request, _memory)) => self.answer(request, &send, &mut recv).await.map_err(Untaken::Refused),
            Err(untaken) => Err(untaken),
        };
        popq_transport::discard(recv);
        let served = match served {
            Ok(served) => Ok(served),
            Err(Untaken::Refused(refusal)) => Err(refusal),
            Err(Untaken::NoRoom(wanted)) => tokio::select! {
                refusal = self.intake.keep_room(wanted, &self.session.budget) => Err(refusal),
                _ = send.stopped() => return,
            },
        };
        reply(&self.connection, &mut send, served).await;
    }

    async fn answer(
        &self,
        request: wire::Request,
        send: &SendStream,
        recv: &mut RecvStream,
    ) -> Result<Served, Refusal> {
        if let Some(Call::Ping(_)) = request.call {
            return Ok(Answer::Pong(wire::Pong { ping_after_ms: ping_after_ms(&self.shared) }).into());
        }
        // A client ends a wait with one more byte, or by going away.
        let impatient = async {
            if let Ok(None) = recv.read_chunk(1, true).await {
                let _ = send.stopped().await;
            }
        };
        self.shared.router.call(&self.session, request, impatient).await
    }
}

async fn reply(connection: &Connection, send: &mut SendStream, served: Result<Served, Refusal>) {
    let Served { answer, memory: _memory } = served.unwrap_or_else(|refusal| Answer::Refusal(refusal).into());
    let encode = |answer| frame::encode(&wire::Reply { answer: Some(answer) });
    let too_large = |error: FrameError| {
        encode(Answer::Refusal(Refusal::new(Code::Limit, error.to_string()).maybe_applied()))
    };
    let frame = encode(answer).or_else(too_large).unwrap_or_default();
    if !matches!(
        timeout(
            3 * STALL + Duration::from_secs((frame.len() / LEAST_BYTES_PER_SECOND) as u64),
            deliver(connection, send, frame)
        )
        .await,
        Ok(Some(()))
    ) {
        let _ = send.reset(0u8.into());
    }
}

/// QUIC keeps a frame until its client has all of it, so for a large one this waits for that.
async fn deliver(connection: &Connection, send: &mut SendStream, frame: bytes::Bytes) -> Option<()> {
    let (is_large, mut rest) = (frame.len() > SMALL_FRAME_BYTES, [frame]);
    while !rest[0].is_empty() {
        timeout(STALL, send.write_chunks(&mut rest)).await.ok()?.ok()?;
    }
    send.finish().ok()?;
    let acks = || connection.stats().frame_rx.acks;
    while is_large
        && let before = acks()
        && timeout(STALL, send.stopped()).await.is_err()
    {
        (acks() > before).then_some(())?;
    }
    Some(())
}

/// A broker that is killed says nothing, so idle clients ask. The more there are, the less often each does.
fn ping_after_ms(shared: &Shared) -> u32 {
    let after = PING_SPACING * shared.endpoint.open_connections() as u32;
    after.clamp(Duration::from_secs(1), IDLE_TIMEOUT / 3).as_millis() as u32
}
