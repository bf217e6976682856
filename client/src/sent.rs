//! What a send gives back.

use popq_protocol::MessageId;

/// A message that is on the broker's disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sent {
    /// Its id, or for a duplicate that of the first with its dedup id.
    pub id: MessageId,
    /// Whether the topic had it already, so that this send stored nothing.
    pub duplicate: bool,
    /// The [debounced](crate::Message::debounce) message that this one has replaced.
    pub replaced: Option<MessageId>,
}
