//! What is popped.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use popq_protocol::{MessageId, Receipt, limits, wire};
use tokio::time::Instant;

use crate::{Client, Error, Message, Settled, riders::Riders};

/// A popped message. It settles as its [`Lease`] does. If it is dropped unsettled, the message comes back when the
/// lease ends.
#[derive(Clone, Debug)]
pub struct Delivery {
    message: Message,
    lease: Lease,
    id: MessageId,
    attempt: u32,
    queue: u32,
    fence: u64,
    sent_at_ms: u64,
    invisible_until_ms: u64,
    /// When about half of the lease has passed, on this machine's clock.
    pub(crate) half_gone_at: Instant,
    /// The lease certainly lasts until then.
    pub(crate) safe_until: Instant,
    pub(crate) suspect: bool,
    is_last_attempt: bool,
}

/// The means to settle one delivery, without its message.
#[derive(Clone, Debug)]
pub struct Lease {
    client: Client,
    receipt: Receipt,
    /// Those of the stream that it has come from.
    riders: Option<Arc<Riders>>,
}

impl Delivery {
    /// The deliveries of a pop that began at `asked_at`.
    pub(crate) fn all_of(
        client: &Client,
        popped: wire::Popped,
        asked_at: Instant,
    ) -> Result<Vec<Self>, Error> {
        let half = Duration::from_millis(popped.invisible_ms).min(*limits::INVISIBLE.end()) / 2;
        // A reply that was slow must not be stale on arrival, or no reader would ever get one.
        let half_gone_at = (asked_at + half).max(Instant::now() + half / 2);
        let Some(mut all) = popped.deliveries else { return Ok(Vec::new()) };
        if !all.is_whole() {
            return Err(Error::unexpected_answer());
        }
        let mut batch = all.messages.take().unwrap_or_default();
        let mut labels = std::mem::take(&mut batch.labels).into_iter();
        let mut deliveries = Vec::with_capacity(batch.count());
        for (index, (message, receipt)) in batch.iter().zip(Receipt::all_in(&all.receipts)).enumerate() {
            let (id, attempt, labels) = (all.ids[index], all.attempts[index], labels.next());
            let message = match Message::checked(id, &message) {
                Ok(message) => message.labelled(labels),
                // Most likely the fault was in memory on the way, so it gets another try.
                Err(error) => {
                    tracing::error!("{error}");
                    let nacking = client.clone();
                    client
                        .spawn(async move { drop(nacking.nack([receipt], &error.to_string(), None).await) });
                    continue;
                }
            };
            deliveries.push(Self {
                message,
                lease: Lease { client: client.clone(), receipt, riders: None },
                id: MessageId::from_wire(id),
                attempt,
                queue: all.queues[index],
                fence: popped.fence,
                sent_at_ms: all.sent_at_ms[index],
                invisible_until_ms: popped.invisible_until_ms,
                half_gone_at,
                safe_until: asked_at + 2 * half,
                suspect: all.is_suspect(index),
                is_last_attempt: (1..=attempt).contains(&popped.max_attempts),
            });
        }
        Ok(deliveries)
    }

    pub(crate) fn of_stream(mut self, riders: &Arc<Riders>) -> Self {
        self.lease.riders = Some(riders.clone());
        self
    }

    /// The message as it was sent.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// The message's id, the same on every delivery.
    pub fn id(&self) -> MessageId {
        self.id
    }

    /// Names this delivery to the broker.
    pub fn receipt(&self) -> Receipt {
        self.lease.receipt
    }

    /// 1 at first, and one more after each nack or lease that ran out.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Whether a failure now makes the message a dead letter.
    pub fn is_last_attempt(&self) -> bool {
        self.is_last_attempt
    }

    /// The queue that holds the message, from 0.
    pub fn queue(&self) -> u32 {
        self.queue
    }

    /// A number that is greater on every later delivery of the message. A system that remembers the
    /// greatest it has seen can refuse a worker that has lost its lease without knowing.
    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// When the broker took the message, by its clock.
    pub fn sent_at(&self) -> SystemTime {
        crate::time::system_time(self.sent_at_ms)
    }

    /// The deadline that the pop set, by the broker's clock.
    pub fn invisible_until(&self) -> SystemTime {
        crate::time::system_time(self.invisible_until_ms)
    }

    /// Parts the message from its lease, so that the body can be moved or freed first.
    pub fn split(self) -> (Message, Lease) {
        (self.message, self.lease)
    }
}

impl std::ops::Deref for Delivery {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.lease
    }
}

impl Lease {
    /// Names this delivery to the broker.
    pub fn receipt(&self) -> Receipt {
        self.receipt
    }

    /// The message is done, and its group never gets it again.
    pub async fn ack(&self) -> Result<Settled, Error> {
        let alone = async || Ok::<_, Error>(self.client.ack([self.receipt]).await?[0]);
        let Some(riders) = &self.riders else { return alone().await };
        let _busy = self.client.busy();
        let Some(settled) = riders.join(self.receipt) else { return alone().await };
        match settled.await {
            Ok(settled) => settled,
            Err(_) => alone().await.map_err(|error| error.or_applied(true)),
        }
    }

    /// See [`Client::ack_with_result`].
    pub async fn ack_with_result(&self, result: impl Into<bytes::Bytes>) -> Result<Settled, Error> {
        self.client.ack_with_result(self.receipt, result).await
    }

    /// See [`Client::ack_and_send`].
    pub async fn ack_and_send(
        &self,
        sends: impl IntoIterator<Item = (impl Into<String>, impl Into<Message>)>,
    ) -> Result<Settled, Error> {
        self.client.ack_and_send(self.receipt, sends).await
    }

    /// The attempt failed. The message is retried after the group's backoff, or becomes a dead
    /// letter if that was its last attempt.
    pub async fn nack(&self, error: &str) -> Result<Settled, Error> {
        Ok(self.client.nack([self.receipt], error, None).await?[0])
    }

    /// As [`nack`](Self::nack), with `delay` in place of the backoff.
    pub async fn retry_after(&self, delay: Duration, error: &str) -> Result<Settled, Error> {
        Ok(self.client.nack([self.receipt], error, Some(delay)).await?[0])
    }

    /// The message becomes a dead letter now.
    pub async fn reject(&self, error: &str) -> Result<Settled, Error> {
        Ok(self.client.reject([self.receipt], error).await?[0])
    }

    /// Gives the message back, ready after `delay` and with no attempt counted.
    pub async fn release_after(&self, delay: Duration) -> Result<Settled, Error> {
        Ok(self.client.release_after([self.receipt], delay).await?[0])
    }

    /// Gives the message back with no attempt counted, and pauses its key. See [`Client::release_and_pause_key`].
    pub async fn release_and_pause_key(&self, pause: Duration) -> Result<Settled, Error> {
        Ok(self.client.release_and_pause_key([self.receipt], pause).await?[0])
    }

    /// Gives the message back, ready at once and with no attempt counted.
    pub async fn release(&self) -> Result<Settled, Error> {
        Ok(self.client.release([self.receipt]).await?[0])
    }

    /// Sets the deadline to `invisible` from now.
    pub async fn extend(&self, invisible: Duration) -> Result<Settled, Error> {
        Ok(self.client.extend([self.receipt], invisible).await?[0])
    }
}

/// Deliveries that no caller has been given yet. Those still here when it is dropped are released.
#[derive(Debug, Default)]
pub(crate) struct Unclaimed(pub std::collections::VecDeque<Delivery>);

impl Unclaimed {
    /// Hands them to a caller.
    pub fn claim(mut self) -> Vec<Delivery> {
        std::mem::take(&mut self.0).into()
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let Some(client) = self.0.front().map(|delivery| delivery.lease.client.clone()) else { return };
        let receipts: Vec<_> = self.0.iter().map(Delivery::receipt).collect();
        client.clone().spawn(async move {
            if let Err(error) = client.release(receipts).await {
                tracing::debug!(%error, "cannot release messages; they come back at their deadline");
            }
        });
    }
}
