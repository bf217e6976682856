//! Waiting until messages have ended.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use futures_core::Stream;
use futures_util::{StreamExt, TryStreamExt, stream};
use popq_protocol::{
    MessageId, limits,
    wire::{self, reply::Answer, request::Call},
};
use serde::Deserialize;
use tokio::time::{Instant, sleep_until};

use crate::{Client, Error, link::Wait};

/// A request that finds no place to wait in asks this often.
const ASK_EVERY: Duration = Duration::from_secs(1);

/// What has become of one message, for one group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The message's id.
    pub id: MessageId,
    /// How it has ended.
    pub state: Ending,
    /// The result of its ack, if that had one.
    pub result: Option<Bytes>,
    /// The last error of a dead letter.
    pub error: Option<String>,
}

impl Outcome {
    /// The result as JSON. An ack without one counts as `null`.
    pub fn parse_json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, serde_json::Error> {
        serde_json::from_slice(self.result.as_deref().unwrap_or(b"null"))
    }
}

/// The ways in which a message can end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It was acked.
    Acked,
    /// It became a dead letter.
    Dead,
    /// It was [dropped](Client::drop_messages).
    Dropped,
    /// It was passed over, by a filter, a done key or a seek.
    Skipped,
    /// It was not popped in time.
    Expired,
    /// It was [cancelled](Client::cancel), or replaced by a [debounce](crate::Message::debounce).
    Cancelled,
    /// It had not ended when the time was up.
    Pending,
    /// The broker has no such message: it was never sent there, or is no longer kept.
    Unknown,
}

/// A wait for several messages. Made by [`Client::wait_for`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Waiting {
    client: Client,
    ids: BTreeSet<u64>,
    group: Option<String>,
}

impl Client {
    /// Waits up to `time` until the message has ended for the group `default`. Whoever may send to its topic may wait.
    ///
    /// ```no_run
    /// # async fn run(client: popq_client::Client) -> Result<(), popq_client::Error> {
    /// let sent = client.send("sums", "2 + 2").await?;
    /// let outcome = client.wait(sent.id, std::time::Duration::from_secs(30)).await?;
    /// println!("{:?}: {:?}", outcome.state, outcome.result);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn wait(&self, id: MessageId, time: Duration) -> Result<Outcome, Error> {
        self.wait_for([id]).within(time).try_next().await?.ok_or_else(Error::unexpected_answer)
    }

    /// A wait for any number of messages, of any topics.
    pub fn wait_for(&self, ids: impl IntoIterator<Item = MessageId>) -> Waiting {
        Waiting { client: self.clone(), ids: ids.into_iter().map(MessageId::to_wire).collect(), group: None }
    }
}

impl Waiting {
    /// Waits for the work of another group than `default`.
    pub fn group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    /// Gives one outcome for each message, as it ends. Those that have not after `time` are [pending](Ending::Pending).
    pub fn within(self, time: Duration) -> impl Stream<Item = Result<Outcome, Error>> + Send + Unpin {
        let (until, ids) = (Instant::now() + time.min(limits::MAX_AHEAD), Vec::from_iter(self.ids));
        let parts = ids.chunks(limits::MAX_WAIT_IDS).map(|ids| {
            let part = Self {
                client: self.client.clone(),
                ids: ids.iter().copied().collect(),
                group: self.group.clone(),
            };
            let pages = stream::try_unfold(part, move |mut rest| async move {
                let page = if rest.ids.is_empty() { None } else { Some(rest.next_page(until).await?) };
                Ok::<_, Error>(page.map(|page| (stream::iter(page).map(Ok), rest)))
            });
            Box::pin(pages.try_flatten())
        });
        stream::iter(Vec::from_iter(parts)).flatten_unordered(limits::MAX_WAITING_POPS)
    }

    /// Gives the outcomes that one request finds, and waits no more for those.
    async fn next_page(&mut self, until: Instant) -> Result<Vec<Outcome>, Error> {
        let ((link, place), asked_at) = (self.client.0.wait_places.take(), Instant::now());
        let time = if place.is_some() {
            until.saturating_duration_since(asked_at).min(limits::MAX_WAIT)
        } else {
            Duration::ZERO
        };
        let call = wire::Wait {
            ids: self.ids.iter().copied().collect(),
            group: self.group.clone(),
            wait_ms: crate::time::millis(time),
        };
        let ((wait, _wanting), deadline, has_place) =
            (Wait::until(asked_at + time), link.deadline() + time, place.is_some());
        // This comes first, so that waits dropped during an outage leave nothing running.
        link.session(deadline).await?;
        // If this future is dropped, the request goes on until the broker has been told to end it.
        let request = Box::pin(async move {
            let _place = place;
            link.call(Call::Wait(call), deadline, Some(&wait).filter(|_| !time.is_zero())).await
        });
        let answered = tokio::select! {
            biased;
            () = self.client.closing() => return Err(Error::closed()),
            answered = self.client.see_through(request) => answered?,
        };
        let Answer::Outcomes(wire::Outcomes { mut outcomes }) = answered.answer else {
            return Err(Error::unexpected_answer());
        };
        outcomes.retain(|outcome| self.ids.remove(&outcome.id));
        if outcomes.is_empty() && asked_at >= until {
            let pending = |id| Outcome {
                id: MessageId::from_wire(id),
                state: Ending::Pending,
                result: None,
                error: None,
            };
            return Ok(std::mem::take(&mut self.ids).into_iter().map(pending).collect());
        }
        if outcomes.is_empty() && !has_place {
            sleep_until(until.min(asked_at + ASK_EVERY)).await;
        }
        Ok(outcomes.into_iter().map(outcome).collect())
    }
}

fn outcome(found: wire::Outcome) -> Outcome {
    let state = match found.ending() {
        wire::Ending::Acked => Ending::Acked,
        wire::Ending::Dead => Ending::Dead,
        wire::Ending::Dropped => Ending::Dropped,
        wire::Ending::Skipped => Ending::Skipped,
        wire::Ending::Expired => Ending::Expired,
        wire::Ending::Cancelled => Ending::Cancelled,
        wire::Ending::Unknown => Ending::Unknown,
    };
    Outcome { id: MessageId::from_wire(found.id), state, result: found.result, error: found.error }
}
