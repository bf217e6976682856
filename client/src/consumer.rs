//! Popping.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use popq_protocol::{
    Receipt, limits,
    wire::{self, reply::Answer, request::Call},
};
use tokio::time::Instant;

use crate::{
    Client, Delivery, Error, ErrorKind, Settled,
    coalesce::{Coalescable, Kind, Part},
    delivery::Unclaimed,
    error::refused,
    link::{Answered, Wait},
    settle::{joined_receipts, next_settled},
    time::millis,
};

/// Pops from one topic for one group. It holds nothing at the broker, so there can be any number,
/// and they can come and go freely.
///
/// If its topic or group is deleted, its next pop fails with [`ErrorKind::NotFound`], and it never makes
/// either again. Later pops succeed once somebody else has.
#[derive(Clone, Debug)]
#[must_use]
pub struct Consumer {
    pub(crate) client: Client,
    /// Its clones share it, and it changes when a pop shows which group it is of.
    popping: Arc<Mutex<Arc<Popping>>>,
    /// Whether the last pop of this consumer or a clone left messages behind.
    backlog: Arc<AtomicBool>,
}

/// What a consumer's pops have in common.
#[derive(Debug)]
pub struct Popping {
    pop: wire::Pop,
    lane: String,
}

impl Popping {
    fn new(pop: wire::Pop) -> Arc<Self> {
        let lane = format!(
            "{:?}",
            (
                &pop.topic,
                &pop.group,
                pop.group_serial,
                pop.must_exist,
                pop.invisible_ms,
                pop.queue,
                pop.isolates
            )
        );
        Arc::new(Self { pop, lane })
    }
}

impl Client {
    /// A consumer of `topic`, in the group `default`. Its first pop makes the topic if that is
    /// missing, and the group if the topic has never had one.
    pub fn consumer(&self, topic: impl Into<String>) -> Consumer {
        let pop = wire::Pop { topic: topic.into(), ..Default::default() };
        Consumer {
            client: self.clone(),
            popping: Arc::new(Popping::new(pop).into()),
            backlog: Arc::default(),
        }
    }
}

impl Consumer {
    /// Pops for another group, which must have been [made](Client::create_group).
    pub fn group(self, group: impl Into<String>) -> Self {
        self.with(|pop| (pop.group, pop.group_serial) = (Some(group.into()), None))
    }

    /// How long its leases last, from 100 ms to 12 h. Default: the group's setting, at first 30 s.
    pub fn invisible(self, invisible: Duration) -> Self {
        self.with(|pop| pop.invisible_ms = Some(millis(invisible)))
    }

    /// Pops from one queue alone. Default: from all, oldest first.
    pub fn queue(self, queue: u32) -> Self {
        self.with(|pop| pop.queue = Some(queue))
    }

    /// Promises the broker to run suspects alone.
    pub(crate) fn isolating(self) -> Self {
        self.with(|pop| pop.isolates = true)
    }

    fn with(self, change: impl FnOnce(&mut wire::Pop)) -> Self {
        let mut pop = self.popping().pop.clone();
        change(&mut pop);
        Self { popping: Arc::new(Popping::new(pop).into()), ..self }
    }

    fn popping(&self) -> MutexGuard<'_, Arc<Popping>> {
        self.popping.lock()
    }

    /// Ties later pops to the group that answered `asked`, or unties them from one that is gone.
    fn noted(&self, asked: &Popping, taken: Result<Taken, Error>) -> Result<Taken, Error> {
        self.backlog.store(taken.as_ref().is_ok_and(|taken| taken.more), Ordering::Relaxed);
        let group_serial = match &taken {
            Ok(taken) => taken.group_serial.or(asked.pop.group_serial),
            Err(error) => asked.pop.group_serial.filter(|_| error.kind() != ErrorKind::NotFound),
        };
        if group_serial != asked.pop.group_serial {
            *self.popping() = Popping::new(wire::Pop { group_serial, must_exist: true, ..asked.pop.clone() });
        }
        taken
    }

    /// Leases up to `max` messages. If none is ready, it waits up to `wait` (at most 5 minutes) for
    /// the first, and is empty if none comes. More than 4,096 take several requests.
    ///
    /// Pops that overlap in time share requests while there is a backlog.
    ///
    /// Safe to cancel: if the future is dropped, whatever it had leased is released.
    pub async fn pop(&self, max: usize, wait: Duration) -> Result<Vec<Delivery>, Error> {
        let wait = checked(max, wait)?;
        let (until, deadline) = (Instant::now() + wait, self.client.deadline() + wait);
        // Dropped last, so that a close waits until what this pop held is being released.
        let _busy = self.client.busy();
        tokio::select! {
            biased;
            () = self.client.closing() => Err(Error::closed()),
            leased = self.lease(max, until, deadline) => Ok(leased?.claim()),
        }
    }

    /// Acks leases and then [pops](Self::pop), in one request and with one sync of the broker's disk. It gives what
    /// [`Client::ack`] would, and the new deliveries.
    ///
    /// The acks take effect at once, however long the pop then waits. An error is that of the acks. If only the
    /// pop fails, there are no deliveries, and the next call that has no receipts gets the error.
    ///
    /// ```no_run
    /// # async fn run(consumer: popq_client::Consumer) -> Result<(), popq_client::Error> {
    /// let mut done = Vec::new();
    /// loop {
    ///     let (_, batch) = consumer.ack_and_pop(done, 10, std::time::Duration::from_secs(20)).await?;
    ///     batch.iter().for_each(|delivery| println!("{:?}", delivery.message().text()));
    ///     done = batch.iter().map(|delivery| delivery.receipt()).collect();
    /// }
    /// # }
    /// ```
    ///
    /// If the future is dropped, the acks may still take effect, and whatever it had leased is released.
    pub async fn ack_and_pop(
        &self,
        receipts: impl IntoIterator<Item = Receipt>,
        max: usize,
        wait: Duration,
    ) -> Result<(Vec<Settled>, Vec<Delivery>), Error> {
        let (mut earlier, until) = (Vec::from_iter(receipts), Instant::now() + checked(max, wait)?);
        if earlier.is_empty() {
            return Ok((Vec::new(), self.pop(max, wait).await?));
        }
        let _busy = self.client.busy();
        let riding = if self.client.is_closing() { 0 } else { limits::MAX_BATCH };
        let acks = earlier.split_off(earlier.len().saturating_sub(riding));
        let mut settled = Box::pin(self.client.ack(earlier)).await?;
        if acks.is_empty() {
            return Ok((settled, Vec::new()));
        }
        let (mut last, taken) =
            self.ride(acks, max).await.map_err(|error| error.or_applied(!settled.is_empty()))?;
        settled.append(&mut last);
        let deliveries = match taken.deliveries.0.len() {
            0 if taken.again || !wait.is_zero() => {
                let wait = until.saturating_duration_since(Instant::now());
                self.leaving_errors(Box::pin(self.pop(max, wait))).await
            }
            _ => self.top_up(taken.deliveries, max, self.client.deadline()).await.claim(),
        };
        Ok((settled, deliveries))
    }

    /// The one request of [`ack_and_pop`](Self::ack_and_pop), for those who must not wait to hear of their acks.
    pub(crate) async fn pop_with_acks(
        &self,
        acks: Vec<Receipt>,
        max: usize,
    ) -> Result<(Vec<Settled>, Vec<Delivery>), Error> {
        self.ride(acks, max).await.map(|(settled, taken)| (settled, taken.deliveries.claim()))
    }

    /// It shares no request, or its acks could wait for the answers to other pops.
    async fn ride(&self, acks: Vec<Receipt>, max: usize) -> Result<(Vec<Settled>, Taken), Error> {
        let (count, max, popping) = (acks.len(), max.min(limits::MAX_BATCH) as u32, self.popping().clone());
        let request = wire::Pop { max, acks: joined_receipts(acks), ..popping.pop.clone() };
        let mut taken = self.noted(&popping, self.request(request, None, self.client.deadline()).await)?;
        let settled = next_settled(&mut taken.statuses.drain(..), count)?;
        Ok((settled, taken))
    }

    /// Gives nothing if `pop` fails. The next pop then meets the same error, even that of a deleted group.
    async fn leaving_errors<T: Default>(&self, pop: impl Future<Output = Result<T, Error>>) -> T {
        let before = self.popping().clone();
        pop.await.unwrap_or_else(|_| {
            *self.popping() = before;
            T::default()
        })
    }

    async fn lease(&self, max: usize, until: Instant, deadline: Instant) -> Result<Unclaimed, Error> {
        Ok(self.top_up(self.lease_some(max, until, deadline).await?, max, deadline).await)
    }

    /// Asks for more as long as replies are full, and the first leases fresh.
    async fn top_up(&self, mut all: Unclaimed, max: usize, deadline: Instant) -> Unclaimed {
        let mut last_count = all.0.len();
        while last_count == limits::MAX_BATCH && all.0.len() < max && Instant::now() < all.0[0].half_gone_at {
            // What is leased must reach the caller.
            let more = Box::pin(self.lease_some(max - all.0.len(), Instant::now(), deadline));
            let mut more = self.leaving_errors(more).await;
            last_count = more.0.len();
            all.0.append(&mut more.0);
        }
        all
    }

    /// The broker answers a wait with "again", and only the next request leases. So a consumer
    /// that dies while it waits takes nothing with it.
    async fn lease_some(
        &self,
        max: usize,
        until: Instant,
        mut deadline: Instant,
    ) -> Result<Unclaimed, Error> {
        let count = max.min(limits::MAX_BATCH);
        loop {
            let wait_ms = until.saturating_duration_since(Instant::now()).as_millis() as u64;
            let popping = self.popping().clone();
            // Only a pop that does not wait can share a request.
            let taken = if wait_ms == 0 || self.backlog.load(Ordering::Relaxed) {
                let part = Part { request: popping.clone(), count, weight: 0 };
                self.client.coalesce(&popping.lane, part, deadline).await
            } else {
                let request = wire::Pop { max: count as u32, wait_ms, ..popping.pop.clone() };
                self.request(request, Some(until), deadline).await
            };
            match self.noted(&popping, taken) {
                Ok(taken) if taken.deliveries.0.is_empty() && (taken.again || wait_ms > 0) => {
                    // A broker that parks a long backlog says "again" many times, and is not late.
                    deadline = deadline.max(self.client.deadline());
                }
                // A pop that waits also waits for room.
                Err(error) if wait_ms > 0 && error.kind() == ErrorKind::GroupFull => {}
                taken => return Ok(taken?.deliveries),
            }
        }
    }

    /// Makes a request that is this caller's alone. It is seen through if this future is dropped, since leases
    /// may be on their way.
    async fn request(
        &self,
        request: wire::Pop,
        wait_until: Option<Instant>,
        deadline: Instant,
    ) -> Result<Taken, Error> {
        // This comes first, so that pops dropped during an outage leave nothing running.
        self.client.0.link.session(deadline).await?;
        let (wait, _wanting) = wait_until.map(Wait::until).unzip();
        let client = self.client.clone();
        let pop = Box::pin(async move {
            Taken::from(&client, client.0.link.call(Call::Pop(request), deadline, wait.as_ref()).await?)
        });
        self.client.see_through(pop).await
    }
}

fn checked(max: usize, wait: Duration) -> Result<Duration, Error> {
    limits::one_to("the number of messages to pop", max as u64, limits::MAX_IN_FLIGHT).map_err(refused)?;
    limits::wait(millis(wait)).map_err(refused)
}

/// The answer to a pop request, or one caller's share of it.
pub struct Taken {
    /// Those of the request's acks.
    statuses: Vec<i32>,
    deliveries: Unclaimed,
    /// If there are none: that does not mean that nothing is ready.
    again: bool,
    more: bool,
    group_serial: Option<u64>,
}

impl Taken {
    fn from(client: &Client, answered: Answered) -> Result<Self, Error> {
        let Answer::Popped(mut popped) = answered.answer else { return Err(Error::unexpected_answer()) };
        let (again, more, group_serial) = (popped.again || popped.more, popped.more, popped.group_serial);
        let statuses = std::mem::take(&mut popped.statuses);
        let deliveries = Unclaimed(Delivery::all_of(client, popped, answered.asked_at)?.into());
        Ok(Self { statuses, deliveries, again, more, group_serial })
    }
}

impl Coalescable for Arc<Popping> {
    type Share = Taken;

    const OUTLIVES_CALLER: bool = false;

    const KIND: Kind = Kind::Pop;

    fn join(_: &str, parts: Vec<Self>, count: usize) -> Call {
        Call::Pop(wire::Pop { max: count as u32, ..parts[0].pop.clone() })
    }

    fn divide(client: &Client, answered: Answered, counts: &[usize]) -> Result<Vec<Taken>, Error> {
        let Taken { mut deliveries, again, more, group_serial, .. } = Taken::from(client, answered)?;
        let mut take = |count| match deliveries.0.len() {
            left if left <= count => std::mem::take(&mut deliveries),
            _ => Unclaimed(deliveries.0.drain(..count).collect()),
        };
        let share =
            |&count| Taken { statuses: Vec::new(), deliveries: take(count), again, more, group_serial };
        Ok(counts.iter().map(share).collect())
    }
}
