//! Deciding on messages that were sent held and then left.

use std::{collections::HashSet, panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use popq_protocol::{
    MessageId,
    wire::{self, decide::Action, reply::Answer, request::Call},
};
use tokio::time::{Instant, sleep_until, timeout};

use crate::{Client, Decided, Error, Stored, patience::persist, pending::COMMIT, time::millis};

/// The most messages that one resolver works on at once.
const CONCURRENCY: usize = 64;
/// Others' resolvers may die with messages in hand, whose next time this one does not know.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_secs(60);

/// What a resolver says of a held message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resolution {
    /// Its transaction happened.
    Commit,
    /// Its transaction did not happen, and never will.
    Cancel,
    /// It stays held, and a resolver is asked again later.
    Unknown,
}

/// Is asked about a topic's messages that have been [held](crate::Message::hold) for too long, whoever sent them.
///
/// ```no_run
/// # use popq_client::{Client, Error, Resolution};
/// # async fn order_exists(key: Option<&str>) -> std::io::Result<bool> { Ok(key.is_some()) }
/// # async fn run(client: Client) -> Result<(), Error> {
/// client.resolver("orders").run(|held| async move {
///     match order_exists(held.message.get_key()).await {
///         Ok(true) => Resolution::Commit,
///         Ok(false) => Resolution::Cancel,
///         Err(_) => Resolution::Unknown,
///     }
/// }).await
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Resolver {
    client: Client,
    topic: String,
    after: Duration,
}

impl Client {
    /// A resolver for `topic`, which it makes if that is missing.
    pub fn resolver(&self, topic: impl Into<String>) -> Resolver {
        Resolver { client: self.clone(), topic: topic.into(), after: Duration::from_secs(30) }
    }
}

impl Resolver {
    /// How long a message is held before this is asked, from 100 ms to 30 days. Make it longer than
    /// any transaction. The next ask comes as much later, doubling up to 10 min. Default: 30 s.
    pub fn after(mut self, time: Duration) -> Self {
        self.after = time;
        self
    }

    /// Runs until the client is closed or this future is dropped, and fails only with what waiting
    /// cannot mend, such as that its topic is deleted. A panic, or no answer within a minute, counts as [`Resolution::Unknown`].
    pub async fn run<F: Future<Output = Resolution>>(
        self,
        resolve: impl Fn(Stored) -> F,
    ) -> Result<(), Error> {
        tokio::select! {
            biased;
            () = self.client.closing() => Ok(()),
            failed = self.serve(&resolve) => failed,
        }
    }

    async fn serve<F: Future<Output = Resolution>>(
        &self,
        resolve: &impl Fn(Stored) -> F,
    ) -> Result<(), Error> {
        let (mut running, mut in_hand, mut ask_at) =
            (FuturesUnordered::new(), HashSet::new(), Instant::now());
        let mut topic_serial = None;
        loop {
            let mut asking = std::pin::pin!(self.ask(ask_at, CONCURRENCY - running.len(), topic_serial));
            // An ask is never dropped: what it was given would wait out a backoff.
            let asked = loop {
                tokio::select! {
                    asked = &mut asking, if in_hand.len() < CONCURRENCY => break asked?,
                    Some(done) = running.next() => drop(in_hand.take(&done?)),
                }
            };
            topic_serial = asked.topic_serial;
            ask_at = Instant::now() + Duration::from_millis(asked.next_in_ms).min(LONGEST_SLEEP);
            let held = asked
                .messages
                .into_iter()
                .filter_map(|held| {
                    Stored::from_wire(held).inspect_err(|error| tracing::error!("{error}")).ok()
                })
                .filter(|held| in_hand.insert(held.id));
            running.extend(held.map(|held| self.resolve_one(held, resolve)));
        }
    }

    async fn ask(&self, at: Instant, room: usize, topic_serial: Option<u64>) -> Result<wire::Asked, Error> {
        sleep_until(at).await;
        let ask = wire::Ask {
            topic: self.topic.clone(),
            after_ms: millis(self.after),
            max: room.max(1) as u32,
            topic_serial,
        };
        match persist(|| self.client.call(Call::Ask(ask.clone()))).await? {
            Answer::Asked(asked) => Ok(asked),
            _ => Err(Error::unexpected_answer()),
        }
    }

    async fn resolve_one<F: Future<Output = Resolution>>(
        &self,
        held: Stored,
        resolve: &impl Fn(Stored) -> F,
    ) -> Result<MessageId, Error> {
        let id = held.id;
        let answer = AssertUnwindSafe(async { resolve(held).await }).catch_unwind();
        let action = match timeout(ANSWER_WITHIN, answer).await {
            Ok(Ok(Resolution::Commit)) => COMMIT,
            Ok(Ok(Resolution::Cancel)) => Action::Cancel(wire::Cancel { unless_committed: true }),
            Ok(Ok(Resolution::Unknown)) => return Ok(id),
            Ok(Err(_)) | Err(_) => {
                tracing::warn!(%id, "the resolver panicked or took too long; the message stays held");
                return Ok(id);
            }
        };
        if persist(|| self.client.decide(vec![id], action)).await? != [Decided::Ok] {
            tracing::warn!(%id, "the message was decided the other way before the resolver answered");
        }
        Ok(id)
    }
}
