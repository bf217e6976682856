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
    limits,
    wire::{self, reply::Answer, request::Call},
};
use tokio::{
    sync::{oneshot, watch},
    time::Instant,
};

use crate::{
    Client, Delivery, Error, ErrorKind,
    coalesce::{Coalescable, Kind, Part},
    delivery::Unclaimed,
    error::refused,
    link::{Answered, Wait},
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
    fn note_group(&self, asked: &Popping, taken: &Result<Taken, Error>) {
        let group_serial = match taken {
            Ok(taken) => taken.group_serial.or(asked.pop.group_serial),
            Err(error) => asked.pop.group_serial.filter(|_| error.kind() != ErrorKind::NotFound),
        };
        if group_serial != asked.pop.group_serial {
            *self.popping() = Popping::new(wire::Pop { group_serial, must_exist: true, ..asked.pop.clone() });
        }
    }

    /// Leases up to `max` messages. If none is ready, it waits up to `wait` (at most 5 minutes) for
    /// the first, and is empty if none comes. More than 4,096 take several requests.
    ///
    /// Pops that overlap in time share requests while there is a backlog.
    ///
    /// Safe to cancel: if the future is dropped, whatever it had leased is released.
    pub async fn pop(&self, max: usize, wait: Duration) -> Result<Vec<Delivery>, Error> {
        limits::one_to("the number of messages to pop", max as u64, limits::MAX_IN_FLIGHT)
            .map_err(refused)?;
        let wait = limits::wait(millis(wait)).map_err(refused)?;
        let (until, deadline) = (Instant::now() + wait, self.client.deadline() + wait);
        // Dropped last, so that a close waits until what this pop held is being released.
        let _busy = self.client.busy();
        tokio::select! {
            biased;
            () = self.client.closing() => Err(Error::closed()),
            leased = self.lease(max, until, deadline) => Ok(std::mem::take(&mut leased?.0).into()),
        }
    }

    /// Asks for more as long as replies are full, and the first leases fresh.
    async fn lease(&self, max: usize, until: Instant, deadline: Instant) -> Result<Unclaimed, Error> {
        let mut all = self.lease_some(max, until, deadline).await?;
        let mut last_count = all.0.len();
        while last_count == limits::MAX_BATCH && all.0.len() < max && Instant::now() < all.0[0].half_gone_at {
            // What is leased must reach the caller, who meets a lasting error on the next pop.
            let mut more =
                self.lease_some(max - all.0.len(), Instant::now(), deadline).await.unwrap_or_default();
            last_count = more.0.len();
            all.0.append(&mut more.0);
        }
        Ok(all)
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
                self.wait(request, until, deadline).await
            };
            self.note_group(&popping, &taken);
            self.backlog.store(taken.as_ref().is_ok_and(|taken| taken.more), Ordering::Relaxed);
            match taken {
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

    /// The request runs in a task, which sees it through if this future is dropped.
    async fn wait(&self, request: wire::Pop, until: Instant, deadline: Instant) -> Result<Taken, Error> {
        // Here and not in the task, so that pops dropped during an outage leave nothing running.
        self.client.0.link.session(deadline).await?;
        let (client, (reply, taken), (wanted, _wanting)) =
            (self.client.clone(), oneshot::channel(), watch::channel(()));
        self.client.spawn(async move {
            let answered =
                client.0.link.call(Call::Pop(request), deadline, Some(&Wait { until, wanted })).await;
            let _ = reply.send(answered.and_then(|answered| Taken::from(&client, answered)));
        });
        taken.await.map_err(|_| Error::closed())?
    }
}

/// The answer to a pop request, or one caller's share of it.
pub struct Taken {
    deliveries: Unclaimed,
    /// If there are none: that does not mean that nothing is ready.
    again: bool,
    more: bool,
    group_serial: Option<u64>,
}

impl Taken {
    fn from(client: &Client, answered: Answered) -> Result<Self, Error> {
        let Answer::Popped(popped) = answered.answer else { return Err(Error::unexpected_answer()) };
        let (again, more, group_serial) = (popped.again || popped.more, popped.more, popped.group_serial);
        Ok(Self {
            deliveries: Unclaimed(Delivery::all_of(client, popped, answered.asked_at)?.into()),
            again,
            more,
            group_serial,
        })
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
        let Taken { mut deliveries, again, more, group_serial } = Taken::from(client, answered)?;
        let mut take = |count| match deliveries.0.len() {
            left if left <= count => std::mem::take(&mut deliveries),
            _ => Unclaimed(deliveries.0.drain(..count).collect()),
        };
        Ok(counts.iter().map(|&count| Taken { deliveries: take(count), again, more, group_serial }).collect())
    }
}
