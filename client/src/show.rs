//! Where one message is, and why.

use std::time::SystemTime;

use popq_protocol::{
    MessageId,
    wire::{self, State, reply::Answer, request::Call},
};

use crate::{Client, Error, Stored, time::system_time};

/// A message, and where it is for each group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shown {
    /// Its topic.
    pub topic: String,
    /// The message.
    pub stored: Stored,
    /// By the group's name.
    pub groups: Vec<Whereabouts>,
}

/// Where a message is for one group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Whereabouts {
    /// The group.
    pub group: String,
    /// Where it is.
    pub state: MessageState,
    /// Why, for people.
    pub reason: String,
    /// In flight or dead: that attempt. Ready or retrying: the next.
    pub attempt: Option<u32>,
    /// In flight: its deadline. Retrying or scheduled: when it is ready.
    pub until: Option<SystemTime>,
    /// In flight: the program, process and address that popped it.
    pub client: Option<String>,
    /// Retrying or dead: the last error.
    pub error: Option<String>,
    /// Blocked: the message that has its key.
    pub behind: Option<MessageId>,
}

/// The places that a message can be in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MessageState {
    /// Not yet due.
    Scheduled,
    /// Not yet committed.
    Held,
    /// To be popped.
    Ready,
    /// Behind a busy key.
    Blocked,
    /// Popped, and not yet settled or revived.
    InFlight,
    /// Waiting for another attempt.
    Retrying,
    /// A dead letter, also one that has been moved to another topic or purged.
    Dead,
    /// Passed over, by a filter, a done key or a seek.
    Skipped,
    /// Not popped in time.
    Expired,
    /// Acked.
    Done,
    /// One that this client is too old to know.
    Unknown,
}

impl Client {
    /// Looks at one message. It leases nothing.
    pub async fn show(&self, id: MessageId) -> Result<Shown, Error> {
        let Answer::Shown(shown) = self.call(Call::Show(wire::Show { id: id.to_wire() })).await? else {
            return Err(Error::unexpected_answer());
        };
        let wire::Shown { topic, stored: Some(stored), groups } = *shown else {
            return Err(Error::unexpected_answer());
        };
        Ok(Shown {
            topic,
            stored: Stored::from_wire(stored)?,
            groups: groups.into_iter().map(whereabouts).collect(),
        })
    }
}

fn whereabouts(found: wire::Whereabouts) -> Whereabouts {
    let state = match found.state() {
        State::Scheduled => MessageState::Scheduled,
        State::Held => MessageState::Held,
        State::Ready => MessageState::Ready,
        State::Blocked => MessageState::Blocked,
        State::InFlight => MessageState::InFlight,
        State::Retrying => MessageState::Retrying,
        State::Dead => MessageState::Dead,
        State::Skipped => MessageState::Skipped,
        State::Expired => MessageState::Expired,
        State::Done => MessageState::Done,
        State::Unspecified => MessageState::Unknown,
    };
    let wire::Whereabouts { group, reason, attempt, until_ms, client, error, behind, .. } = found;
    Whereabouts {
        group,
        state,
        reason,
        attempt,
        until: until_ms.map(system_time),
        client,
        error,
        behind: behind.map(MessageId::from_wire),
    }
}
