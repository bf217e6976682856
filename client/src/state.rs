//! The states of a message.

use popq_protocol::wire::State;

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
    /// Ended by a [drop](crate::Client::drop_messages).
    Dropped,
    /// One that this client is too old to know.
    Unknown,
}

const ON_THE_WIRE: [(MessageState, State); 11] = [
    (MessageState::Scheduled, State::Scheduled),
    (MessageState::Held, State::Held),
    (MessageState::Ready, State::Ready),
    (MessageState::Blocked, State::Blocked),
    (MessageState::InFlight, State::InFlight),
    (MessageState::Retrying, State::Retrying),
    (MessageState::Dead, State::Dead),
    (MessageState::Skipped, State::Skipped),
    (MessageState::Expired, State::Expired),
    (MessageState::Done, State::Done),
    (MessageState::Dropped, State::Dropped),
];

impl MessageState {
    /// The states of a message that has become ready, and has not ended.
    pub const UNFINISHED: [Self; 4] = [Self::Ready, Self::Blocked, Self::InFlight, Self::Retrying];

    pub(crate) fn from_wire(state: State) -> Self {
        ON_THE_WIRE.into_iter().find(|&(_, wire)| wire == state).map_or(Self::Unknown, |(state, _)| state)
    }

    pub(crate) fn into_wire(self) -> State {
        ON_THE_WIRE.into_iter().find(|&(state, _)| state == self).map_or(State::Unspecified, |(_, wire)| wire)
    }
}
