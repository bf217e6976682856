//! Reading the bodies of requests within a budget.
//!
//! A signature covers the body, so a body takes memory before anybody knows whose it is. When there is
//! none left, the upload that has held some for longest is dropped. So uploads that never end cannot
//! keep out those that do.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::body::{Body, HttpBody as _};
use bytes::Bytes;
use http_body_util::BodyExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::{Instant, timeout, timeout_at},
};

/// SQS takes 1 MiB of messages, which escaping can treble.
pub const MAX_BODY_BYTES: usize = 4 << 20;
/// This much of a body is its connection's own, so that small requests wait for nothing.
const FREE_BYTES: usize = 16 << 10;
/// Most clients read no answer until they have written all, so this much of a refused body is read and dropped.
const MAX_DROPPED_BYTES: u64 = 256 << 20;
const ARRIVE_WITHIN: Duration = Duration::from_secs(20);
/// An upload is safe from being dropped for this long.
const SAFE_FOR: Duration = Duration::from_millis(250);

pub struct Uploads {
    room: Arc<Semaphore>,
    unfinished: Mutex<Unfinished>,
}

#[derive(Default)]
struct Unfinished {
    next: u64,
    /// The uploads that hold memory, oldest first. Dropping a sender ends its upload.
    holders: BTreeMap<u64, (Instant, oneshot::Sender<()>)>,
}

/// A whole body, and its claim on memory.
pub type Upload = (Bytes, Option<OwnedSemaphorePermit>);

pub enum Fault {
    TooLarge,
    Late,
    Malformed,
    Dropped,
}

/// An upload's place among the holders, once it has one.
struct Reading<'a> {
    uploads: &'a Uploads,
    number: Option<u64>,
    end: Option<oneshot::Sender<()>>,
}

impl Uploads {
    pub fn new(bytes: usize) -> Self {
        Self { room: Arc::new(Semaphore::new(bytes)), unfinished: Mutex::default() }
    }

    /// A client that `awaits_leave` sends its body only when it is read.
    pub async fn read(&self, mut body: Body, awaits_leave: bool) -> Result<Upload, Fault> {
        let (announced, deadline) = (body.size_hint().lower(), Instant::now() + ARRIVE_WITHIN);
        let (end, ended) = oneshot::channel();
        let read = match announced > MAX_BODY_BYTES as u64 {
            true if awaits_leave || announced > MAX_DROPPED_BYTES => return Err(Fault::TooLarge),
            true => Err(Fault::TooLarge),
            false => tokio::select! {
                biased;
                read = timeout_at(deadline, self.gather(&mut body, end)) => read.unwrap_or(Err(Fault::Late)),
                _ = ended => Err(Fault::Dropped),
            },
        };
        if let Err(Fault::TooLarge | Fault::Dropped) = read {
            let mut dropped = 0;
            while dropped < MAX_DROPPED_BYTES
                && let Ok(Some(Ok(frame))) = timeout_at(deadline, body.frame()).await
            {
                dropped += frame.data_ref().map_or(0, Bytes::len) as u64;
            }
        }
        read
    }

    /// It claims memory as the bytes come, so a client that only announces them holds none.
    async fn gather(&self, body: &mut Body, end: oneshot::Sender<()>) -> Result<Upload, Fault> {
        let mut place = Reading { uploads: self, number: None, end: Some(end) };
        let (mut bytes, mut memory) = (Vec::new(), None::<OwnedSemaphorePermit>);
        while let Some(frame) = body.frame().await {
            let data = frame.map_err(|_| Fault::Malformed)?.into_data().unwrap_or_default();
            if bytes.len() + data.len() > MAX_BODY_BYTES {
                return Err(Fault::TooLarge);
            }
            if let unclaimed @ 1.. = (bytes.len() + data.len()).saturating_sub(bytes.len().max(FREE_BYTES)) {
                let more = place.claim(unclaimed as u32).await;
                match &mut memory {
                    Some(memory) => memory.merge(more),
                    None => memory = Some(more),
                }
            }
            bytes.extend_from_slice(&data);
        }
        Ok((bytes.into(), memory))
    }

    fn unfinished(&self) -> MutexGuard<'_, Unfinished> {
        self.unfinished.lock()
    }
}

impl Reading<'_> {
    async fn claim(&mut self, bytes: u32) -> OwnedSemaphorePermit {
        let mut claiming = std::pin::pin!(self.uploads.room.clone().acquire_many_owned(bytes));
        let claim = loop {
            match timeout(SAFE_FOR / 25, &mut claiming).await {
                Ok(claim) => break claim.expect("it is never closed"),
                Err(_) => self.drop_the_oldest_other(),
            }
        };
        if let Some(end) = self.end.take() {
            let unfinished = &mut *self.uploads.unfinished();
            unfinished.next += 1;
            unfinished.holders.insert(*self.number.insert(unfinished.next), (Instant::now(), end));
        }
        claim
    }

    fn drop_the_oldest_other(&self) {
        let holders = &mut self.uploads.unfinished().holders;
        let oldest = holders.iter().find(|(number, _)| Some(**number) != self.number);
        if let Some((&number, _)) = oldest.filter(|(_, (since, _))| since.elapsed() >= SAFE_FOR) {
            holders.remove(&number);
        }
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.number.map(|number| self.uploads.unfinished().holders.remove(&number));
    }
}
