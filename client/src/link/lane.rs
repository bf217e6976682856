//! A long-lived stream that many calls share. A tag ties each reply to its request.
//!
//! A caller writes its own frame if there is room at once. Otherwise a task does, so that no call depends on
//! another's being polled, and no frame is left half written.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use popq_protocol::{
    frame::{self, Tag},
    limits,
};
use popq_transport::{Connection, IDLE_TIMEOUT, Reader, Writer};
use tokio::{
    runtime::Handle,
    sync::{Semaphore, SemaphorePermit, oneshot},
};

/// More calls wait their turn. The broker refuses more waiting pops before this is reached.
const MAX_CALLS: usize = limits::MAX_WAITING_POPS + 512;

/// Its stream is opened by the first call, and again after it has broken.
pub struct Lane {
    connection: Connection,
    /// The runtime that drives the connection.
    runtime: Handle,
    stream: Mutex<Option<Arc<Stream>>>,
    places: Semaphore,
}

#[derive(Default)]
struct Stream(Mutex<State>);

#[derive(Default)]
struct State {
    /// There is none while a task opens the stream or writes the backlog.
    writer: Option<Writer>,
    backlog: VecDeque<(Tag, Bytes)>,
    awaited: BTreeMap<Tag, oneshot::Sender<Bytes>>,
    is_broken: bool,
}

/// A request that is on its way. Dropping it withdraws the request, unless that has begun to leave.
pub struct Asked<'a> {
    /// It gives the reply's payload, or fails if the stream has broken.
    pub reply: oneshot::Receiver<Bytes>,
    tag: Tag,
    lane: &'a Lane,
    stream: Arc<Stream>,
    _place: SemaphorePermit<'a>,
}

/// Breaks the stream when it is dropped, and so tells the calls that still wait.
struct Breaker(Arc<Stream>);

impl Lane {
    pub fn new(connection: &Connection) -> Self {
        let (runtime, places) = (Handle::current(), Semaphore::new(MAX_CALLS));
        Self { connection: connection.clone(), runtime, stream: Mutex::default(), places }
    }

    /// Gives `None` if none of the request has left.
    pub async fn ask(&self, tag: Tag, request: Bytes) -> Option<Asked<'_>> {
        let _place = match self.places.try_acquire() {
            Ok(place) => place,
            Err(_) => Box::pin(self.places.acquire()).await.ok()?,
        };
        let (stream, (sender, reply)) = (self.stream(), oneshot::channel());
        let mut state = stream.0.lock();
        if state.is_broken {
            return None;
        }
        state.awaited.insert(tag, sender);
        self.write(&stream, &mut state, tag, request);
        drop(state);
        Some(Asked { reply, tag, lane: self, stream, _place })
    }

    fn stream(&self) -> Arc<Stream> {
        let mut current = self.stream.lock();
        current.take_if(|stream| stream.0.lock().is_broken);
        let open = || {
            let (stream, connection) = (Arc::<Stream>::default(), self.connection.clone());
            let breaker = Breaker(stream.clone());
            self.runtime.spawn(async move {
                let Ok((writer, reader)) = connection.open().await else { return };
                tokio::spawn(breaker.0.clone().write_backlog(writer, Bytes::new()));
                breaker.0.listen(reader).await;
                drop(breaker);
            });
            stream
        };
        current.get_or_insert_with(open).clone()
    }

    fn write(&self, stream: &Arc<Stream>, state: &mut State, tag: Tag, mut frame: Bytes) {
        let Some(writer) = &mut state.writer else { return state.backlog.push_back((tag, frame)) };
        // The task meets an error again.
        let _ = writer.write_some(&mut frame).now_or_never();
        if let Some(writer) = state.writer.take_if(|_| !frame.is_empty()) {
            self.runtime.spawn(stream.clone().write_backlog(writer, frame));
        }
    }
}

impl Stream {
    async fn write_backlog(self: Arc<Self>, mut writer: Writer, mut frame: Bytes) {
        while writer.write(frame).await.is_ok() {
            let mut state = self.0.lock();
            match state.backlog.pop_front() {
                Some((_, next)) => frame = next,
                None => return state.writer = (!state.is_broken).then_some(writer),
            }
        }
        drop(Breaker(self));
    }

    async fn listen(&self, mut reader: Reader) {
        while let Ok(header) = reader.header(limits::MAX_FRAME_BYTES).await
            && let Ok(payload) = reader.payload(header.length, IDLE_TIMEOUT).await
        {
            let caller = header.tag.and_then(|tag| self.0.lock().awaited.remove(&tag));
            caller.map(|caller| caller.send(payload));
        }
    }
}

impl Asked<'_> {
    /// Tells the broker to answer a pop that waits.
    pub fn end_wait(&self) {
        self.lane.write(&self.stream, &mut self.stream.0.lock(), self.tag, frame::end_of_wait(self.tag));
    }
}

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        let mut state = self.stream.0.lock();
        if state.awaited.remove(&self.tag).is_some() {
            state.backlog.retain(|&(tag, _)| tag != self.tag);
        }
    }
}

impl Drop for Breaker {
    fn drop(&mut self) {
        let broken = State { is_broken: true, ..Default::default() };
        let _ended = std::mem::replace(&mut *self.0.0.lock(), broken);
    }
}
