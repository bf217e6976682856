//! A stream of deliveries with bounded prefetch.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures_core::Stream;
use parking_lot::{Mutex, MutexGuard};
use popq_protocol::limits;
use tokio::{
    sync::Notify,
    task::AbortHandle,
    time::{Instant, sleep_until},
};

use crate::{
    Consumer, Delivery, Error, ErrorKind,
    delivery::Unclaimed,
    riders::{Rider, Riders},
};

/// The stream of [`Consumer::stream`]. It pops nothing until it is first polled.
///
/// A prefetched message is released when about half of its lease has passed, so a slow reader
/// costs no attempts. All are released when the stream is dropped.
///
/// An [ack](crate::Lease::ack) that comes just as the stream pops shares that request.
///
/// An error does not end the stream: the next poll tries again. Only [closing](crate::Client::close)
/// the client does.
///
/// ```no_run
/// # async fn run(client: popq_client::Client) -> Result<(), popq_client::Error> {
/// use futures_util::TryStreamExt;
///
/// let deliveries = client.consumer("emails").stream(64);
/// deliveries
///     .try_for_each_concurrent(16, |delivery| async move {
///         println!("{:?}", delivery.message().text());
///         delivery.ack().await.map(drop)
///     })
///     .await
/// # }
/// ```
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct Deliveries {
    shared: Arc<Shared>,
    prefetcher: AbortHandle,
}

#[derive(Debug)]
struct Shared {
    prefetch: usize,
    buffer: Mutex<Buffer>,
    riders: Arc<Riders>,
    polled: Notify,
    filled: Notify,
}

#[derive(Debug, Default)]
struct Buffer {
    deliveries: Unclaimed,
    error: Option<Error>,
    /// Whether the reader has polled since the last error or release. If not, nothing is popped.
    reading: bool,
    is_popping: bool,
    ended: bool,
    reader: Option<Waker>,
}

impl Consumer {
    /// An endless stream of deliveries, of which up to `prefetch` (at least 1) are popped ahead.
    pub fn stream(&self, prefetch: usize) -> Deliveries {
        Deliveries::new(self.clone(), prefetch)
    }
}

impl Deliveries {
    fn new(consumer: Consumer, prefetch: usize) -> Self {
        let shared = Arc::new(Shared {
            prefetch,
            buffer: Mutex::default(),
            riders: Arc::default(),
            polled: Notify::new(),
            filled: Notify::new(),
        });
        let (client, prefetching) = (consumer.client.clone(), shared.clone());
        let prefetcher = client.spawn(async move {
            tokio::select! {
                biased;
                () = consumer.client.closing() => {}
                () = prefetching.fill(&consumer) => {}
                () = prefetching.release_stale() => {}
            }
            prefetching
                .tell_reader(|buffer| (buffer.deliveries, buffer.ended) = (Unclaimed::default(), true));
            prefetching.riders.take();
        });
        Self { shared, prefetcher }
    }
}

impl Stream for Deliveries {
    type Item = Result<Delivery, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut buffer = self.shared.buffer();
        let next = match buffer.deliveries.0.pop_front() {
            Some(delivery) => Poll::Ready(Some(Ok(delivery.of_stream(&self.shared.riders)))),
            None if buffer.error.is_some() => return Poll::Ready(buffer.error.take().map(Err)),
            None if buffer.ended => Poll::Ready(None),
            None => {
                buffer.reader = Some(context.waker().clone());
                Poll::Pending
            }
        };
        buffer.reading = true;
        if self.shared.wants_more(&buffer) && !buffer.is_popping && !buffer.ended {
            self.shared.riders.invite();
            self.shared.polled.notify_one();
        }
        next
    }
}

impl Drop for Deliveries {
    fn drop(&mut self) {
        // The buffer releases what it holds when the task, too, has let go of it.
        self.prefetcher.abort();
        self.shared.riders.take();
    }
}

impl Shared {
    fn buffer(&self) -> MutexGuard<'_, Buffer> {
        self.buffer.lock()
    }

    fn tell_reader(&self, change: impl FnOnce(&mut Buffer)) {
        let mut buffer = self.buffer();
        change(&mut buffer);
        buffer.reader.take().inspect(|reader| reader.wake_by_ref());
    }

    /// Not before half is gone, so that pops stay large.
    fn wants_more(&self, buffer: &Buffer) -> bool {
        buffer.reading && buffer.error.is_none() && buffer.deliveries.0.len() <= self.prefetch / 2
    }

    /// How many to pop now, and the acks to take along.
    fn next_pop(&self) -> Option<(usize, Vec<Rider>)> {
        let (mut buffer, riders) = (self.buffer(), self.riders.take());
        buffer.is_popping = self.wants_more(&buffer);
        buffer.is_popping.then(|| (self.prefetch - buffer.deliveries.0.len(), riders))
    }

    async fn fill(&self, consumer: &Consumer) {
        loop {
            let Some((room, riders)) = self.next_pop() else {
                self.polled.notified().await;
                continue;
            };
            let popped = match riders.is_empty() {
                true => consumer.pop(room, limits::MAX_WAIT).await,
                false => Ok(pop_with(consumer, riders, room).await),
            };
            match popped {
                Ok(deliveries) => {
                    self.tell_reader(|buffer| buffer.deliveries.0.extend(deliveries));
                    self.filled.notify_one();
                }
                // Said at the end of a whole wait.
                Err(error) if error.kind() == ErrorKind::GroupFull => {}
                Err(error) if error.kind() == ErrorKind::Closed => return,
                Err(error) => {
                    self.tell_reader(|buffer| (buffer.error, buffer.reading) = (Some(error), false))
                }
            }
        }
    }

    async fn release_stale(&self) {
        loop {
            let oldest = self.buffer().deliveries.0.front().map(|delivery| delivery.half_gone_at);
            match oldest {
                Some(half_gone_at) => sleep_until(half_gone_at).await,
                None => self.filled.notified().await,
            }
            self.tell_reader(|buffer| {
                let now = Instant::now();
                let stale =
                    buffer.deliveries.0.iter().take_while(|delivery| delivery.half_gone_at <= now).count();
                if stale > 0 {
                    drop(Unclaimed(buffer.deliveries.0.drain(..stale).collect()));
                    buffer.reading = false;
                }
            });
        }
    }
}

/// An error is that of the acks, so it goes to them.
async fn pop_with(consumer: &Consumer, riders: Vec<Rider>, room: usize) -> Vec<Delivery> {
    let (receipts, callers): (Vec<_>, Vec<_>) = riders.into_iter().unzip();
    let (settled, deliveries) = match consumer.pop_with_acks(receipts, room).await {
        Ok((settled, deliveries)) => (settled.into_iter().map(Ok).collect(), deliveries),
        Err(error) => (vec![Err(error); callers.len()], Vec::new()),
    };
    callers.into_iter().zip(settled).for_each(|(caller, settled)| drop(caller.send(settled)));
    deliveries
}
