//! The calls on one stream. They run side by side on its task, and each is answered as soon as it can be.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, OnceLock},
};

use futures_util::{StreamExt, stream::unfold};
use parking_lot::Mutex;
use popq_protocol::{
    frame::Tag,
    wire::{self, Code, Refusal, reply::Answer, request::Call},
};
use popq_transport::{Connection, Header, Reader, Writer};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use super::{
    intake::{self, Intake, Taken, Untaken},
    replies::Replies,
    shared::Shared,
};
use crate::{admission::Claim, router::Session};

/// The most streams of one connection that may carry tagged frames. Each can hold replies that are not yet sent.
const MAX_LANES: usize = 16;

/// What the streams of one connection share.
pub struct Client {
    pub shared: Arc<Shared>,
    pub connection: Connection,
    pub session: Session,
    intake: Intake,
    lanes: Semaphore,
}

impl Client {
    pub fn new(shared: Arc<Shared>, connection: Connection, session: Session) -> Self {
        Self { shared, connection, session, intake: Intake::default(), lanes: Semaphore::new(MAX_LANES) }
    }
}

struct Stream<'a> {
    client: &'a Client,
    replies: Replies<'a>,
    /// One call at a time needs no claim, so that a stream goes on whatever others hold.
    own_place: Semaphore,
    /// Dropping a sender ends the wait of the pop with that tag.
    waits: Mutex<HashMap<Tag, oneshot::Sender<()>>>,
    /// It is taken at the first tagged frame.
    lane: OnceLock<SemaphorePermit<'a>>,
    /// Whether the connection can spare this stream for a wait.
    is_spare: bool,
}

/// A frame that has been read.
struct Arrival<'a> {
    tag: Option<Tag>,
    request: Result<Box<Taken>, Untaken>,
    patience: Patience,
    /// It is held until the reply is written.
    _place: Place<'a>,
}

#[expect(dead_code, reason = "they are only dropped")]
enum Place<'a> {
    Own(SemaphorePermit<'a>),
    Claimed(Claim),
}

/// What ends a pop's wait.
enum Patience {
    NotNeeded,
    UntilDropped(oneshot::Receiver<()>),
    /// One more byte after the stream's last frame does, or the client's going away.
    UntilMore(Box<Reader>),
}

/// Whatever goes wrong here ends this stream and nothing else.
pub async fn serve(client: Arc<Client>, writer: Writer, mut reader: Reader, is_spare: bool) {
    let (replies, own_place) = (Replies::new(&client.connection, writer), Semaphore::new(1));
    let stream = &Stream {
        client: &client,
        replies,
        own_place,
        waits: Mutex::default(),
        lane: OnceLock::new(),
        is_spare,
    };
    if let Err(refusal) = intake::await_first_frame(&mut reader).await {
        return stream.replies.send(None, Err(refusal)).await;
    }
    let arrivals = unfold(Some(reader), |mut reader| async move {
        let arrival = stream.next(&mut reader).await;
        if arrival.is_none() {
            stream.waits.lock().clear();
        }
        Some((arrival?, reader))
    });
    arrivals.for_each_concurrent(None, |arrival| stream.answer(arrival)).await;
}

impl Stream<'_> {
    /// Reads the next call. It takes the reader away once no other can follow.
    async fn next(&self, source: &mut Option<Reader>) -> Option<Arrival<'_>> {
        let Client { intake, session, .. } = self.client;
        let reader = source.as_mut()?;
        let header = loop {
            reader.has_more().await.ok()?.then_some(())?;
            match intake::read_header(reader).await {
                Ok(Header { length: 0, tag: Some(tag) }) => drop(self.waits.lock().remove(&tag)),
                header => break header,
            }
        };
        let tag = header.as_ref().ok().and_then(|header| header.tag);
        let read = match header.and_then(|header| self.admit(header)) {
            Ok(header) => intake.read(reader, header, &session.budget).await,
            Err(refusal) => Err(Untaken::Refused(refusal)),
        };
        let last_of = source.take_if(|_| read.is_err() || tag.is_none());
        let mut request = read.flatten();

        let (mut patience, mut place) = (Patience::NotNeeded, None);
        if request.as_ref().is_ok_and(|taken| may_wait(&taken.request)) {
            // A wait must leave room for the frames that would end it.
            place = tag.and_then(|_| session.budget.calls.try_claim(1)).map(Place::Claimed);
            match (tag, last_of) {
                (Some(tag), _) if place.is_some() => {
                    let (sender, receiver) = oneshot::channel();
                    self.waits.lock().insert(tag, sender);
                    patience = Patience::UntilDropped(receiver);
                }
                (None, Some(reader)) if self.is_spare => patience = Patience::UntilMore(reader.into()),
                _ => {
                    let message = "the connection has no room to spare for a wait";
                    request = Err(Untaken::Refused(Refusal::new(Code::Unavailable, message)));
                }
            }
        }
        let _place = match place {
            Some(place) => place,
            None => tokio::select! {
                biased;
                Ok(own) = self.own_place.acquire() => Place::Own(own),
                claim = session.budget.calls.claim(1) => Place::Claimed(claim),
            },
        };
        Some(Arrival { tag, request, patience, _place })
    }

    fn admit(&self, header: Header) -> Result<Header, Refusal> {
        if header.tag.is_some() && self.lane.get().is_none() {
            let too_many = |_| {
                let message =
                    format!("{MAX_LANES} streams of this connection carry tagged frames, which is the limit");
                Refusal::new(Code::Unavailable, message)
            };
            let _ = self.lane.set(self.client.lanes.try_acquire().map_err(too_many)?);
        }
        Ok(header)
    }

    async fn answer(&self, Arrival { tag, request, patience, _place }: Arrival<'_>) {
        let Client { shared, session, intake, .. } = self.client;
        let has_waited = matches!(patience, Patience::UntilDropped(_));
        let served = match request {
            Ok(taken) if matches!(taken.request.call, Some(Call::Ping(_))) => {
                Ok(Answer::Pong(wire::Pong { ping_after_ms: shared.ping_after_ms() }).into())
            }
            // Its memory stays claimed meanwhile.
            Ok(mut taken) => {
                shared
                    .router
                    .call(session, std::mem::take(&mut taken.request), pin!(self.end_of(patience)))
                    .await
            }
            Err(Untaken::Refused(refusal)) => Err(refusal),
            Err(Untaken::NoRoom(wanted)) => tokio::select! {
                refusal = intake.keep_room(wanted, &session.budget) => Err(refusal),
                () = self.abandoned() => return,
            },
        };
        if let Some(tag) = tag.filter(|_| has_waited) {
            self.waits.lock().remove(&tag);
        }
        self.replies.send(tag, served).await;
    }

    async fn end_of(&self, patience: Patience) {
        match patience {
            Patience::NotNeeded => {}
            Patience::UntilDropped(receiver) => _ = receiver.await,
            Patience::UntilMore(mut reader) => {
                if let Ok(false) = Box::pin(reader.has_more()).await {
                    Box::pin(self.abandoned()).await;
                }
            }
        }
    }

    /// Completes when the client reads no more replies. Beside other calls' writes, only the connection's end tells.
    async fn abandoned(&self) {
        if self.lane.get().is_some() {
            return self.client.connection.closed().await;
        }
        self.replies.stopped().await;
    }
}

fn may_wait(request: &wire::Request) -> bool {
    request.call.as_ref().is_some_and(|call| !call.wait().is_zero())
}
