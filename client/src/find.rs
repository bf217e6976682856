//! Looking at messages without leasing them.

use std::time::{Duration, SystemTime};

use futures_core::Stream;
use futures_util::{TryStreamExt, stream};
use popq_protocol::{
    MessageId, limits,
    wire::{self, reply::Answer, request::Call},
};

use crate::{
    Client, Error, Message, MessageState,
    time::{system_time, unix_ms},
};

const FOLLOW_EVERY: Duration = Duration::from_millis(200);

/// A message as the broker has it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stored {
    /// Its id.
    pub id: MessageId,
    /// The message.
    pub message: Message,
    /// When it was sent.
    pub sent_at: SystemTime,
    /// When it is due, if it is still to become ready and has a time.
    pub due_at: Option<SystemTime>,
    /// Whether it waits for a commit.
    pub held: bool,
    /// How often [resolvers](crate::Resolver) have been asked about it.
    pub asks: u32,
    /// Its queue, once it has become ready.
    pub queue: Option<u32>,
    /// Its place there. Each priority has its own offsets.
    pub offset: Option<u64>,
    /// Where it is for the group, if the search has named a [group](Find::group) or [states](Find::states).
    pub state: Option<MessageState>,
}

impl Stored {
    pub(crate) fn from_wire(stored: wire::Stored) -> Result<Self, Error> {
        Ok(Self {
            state: stored.state.map(|_| MessageState::from_wire(stored.state())),
            id: MessageId::from_wire(stored.id),
            message: Message::received(stored.id, stored.message)?,
            sent_at: system_time(stored.sent_at_ms),
            due_at: stored.due_at_ms.map(system_time),
            held: stored.held,
            asks: stored.asks,
            queue: stored.queue,
            offset: stored.offset,
        })
    }
}

/// A search of one topic. It leases nothing.
#[derive(Clone, Debug)]
#[must_use]
pub struct Find {
    client: Client,
    request: wire::Find,
    limit: u64,
    follows: bool,
}

impl Client {
    /// A search of `topic`. It looks among the messages that have become ready and are still kept,
    /// unless it is told [`scheduled`](Find::scheduled) or [`held`](Find::held).
    pub fn find(&self, topic: impl Into<String>) -> Find {
        Find {
            client: self.clone(),
            request: wire::Find { topic: topic.into(), ..Default::default() },
            limit: u64::MAX,
            follows: false,
        }
    }
}

impl Find {
    /// Looks among the messages that are not yet due.
    pub fn scheduled(mut self) -> Self {
        self.request.scheduled = true;
        self
    }

    /// Looks among the messages that wait for a commit.
    pub fn held(mut self) -> Self {
        self.request.held = true;
        self
    }

    /// Only those with this key.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.request.key = Some(key.into());
        self
    }

    /// Only those with this property. Unless the topic [indexes](crate::TopicSettings::index) it, that takes a scan.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.properties.insert(name.into(), value.into());
        self
    }

    /// Only those that became ready at `time` or later; if scheduled or held, that were sent then.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.request.since_ms = Some(unix_ms(time));
        self
    }

    /// As [`since`](Self::since), for before `time`.
    pub fn until(mut self, time: SystemTime) -> Self {
        self.request.until_ms = Some(unix_ms(time));
        self
    }

    /// Only those in this queue.
    pub fn queue(mut self, queue: u32) -> Self {
        self.request.queue = Some(queue);
        self
    }

    /// Only those with this priority.
    pub fn priority(mut self, priority: u8) -> Self {
        self.request.priority = Some(priority.into());
        self
    }

    /// Only those from this offset on. It needs a queue, and counts in priority 0 unless one is given.
    pub fn offset(mut self, offset: u64) -> Self {
        self.request.offset = Some(offset);
        self
    }

    /// Only those that are in one of these states, such as [`MessageState::UNFINISHED`].
    pub fn states(mut self, states: impl IntoIterator<Item = MessageState>) -> Self {
        self.request.states = states.into_iter().map(|state| state.into_wire().into()).collect();
        self
    }

    /// The states are those for this group, and not for `default`.
    pub fn group(mut self, group: impl Into<String>) -> Self {
        self.request.group = Some(group.into());
        self
    }

    /// The list does not end with the last message, but goes on with new ones. It looks for those five times a second.
    pub fn follow(mut self) -> Self {
        self.follows = true;
        self
    }

    /// Only the first `count`.
    pub fn limit(mut self, count: u64) -> Self {
        self.limit = count;
        self
    }

    /// The messages, oldest first. It takes as many requests as it needs.
    pub fn list(self) -> impl Stream<Item = Result<Stored, Error>> + Send + Unpin {
        let pages = stream::try_unfold(self, async |mut rest| {
            if rest.limit == 0 {
                return Ok(None);
            }
            rest.request.max = rest.limit.min(limits::MAX_BATCH as u64) as u32;
            let Answer::Found(page) = rest.client.call(Call::Find(rest.request.clone())).await? else {
                return Err(Error::unexpected_answer());
            };
            if rest.follows && page.next.is_none() && page.messages.is_empty() {
                tokio::time::sleep(FOLLOW_EVERY).await;
            }
            let next = page.next.or(rest.follows.then_some(page.resume));
            rest.limit = next.as_ref().map_or(0, |_| rest.limit.saturating_sub(page.messages.len() as u64));
            rest.request.cursor = next.unwrap_or_default();
            Ok(Some((stream::iter(page.messages.into_iter().map(Stored::from_wire)), rest)))
        });
        Box::pin(pages.try_flatten())
    }
}
