//! Where one message is, and why.

use std::time::SystemTime;

use popq_protocol::{
    MessageId,
    wire::{self, reply::Answer, request::Call},
};

use crate::{Client, Error, MessageState, Stored, time::system_time};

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
    /// Done: the result of its ack.
    pub result: Option<bytes::Bytes>,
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
    let state = MessageState::from_wire(found.state());
    let wire::Whereabouts { group, reason, attempt, until_ms, client, error, behind, result, .. } = found;
    Whereabouts {
        group,
        state,
        reason,
        attempt,
        until: until_ms.map(system_time),
        client,
        error,
        behind: behind.map(MessageId::from_wire),
        result,
    }
}
