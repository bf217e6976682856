//! A message as the engine holds it.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;

/// What a producer says about a message, beside its body and priority.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Labels {
    #[prost(string, optional, tag = "2")]
    pub key: Option<String>,
    #[prost(string, optional, tag = "3")]
    pub tag: Option<String>,
    #[prost(btree_map = "string, string", tag = "4")]
    pub properties: BTreeMap<String, String>,
    #[prost(uint64, optional, tag = "5")]
    pub ttl_ms: Option<u64>,
    #[prost(string, optional, tag = "6")]
    pub dedup_id: Option<String>,
    /// The serial number of the barrier that the message is in.
    #[prost(uint64, optional, tag = "8")]
    pub barrier: Option<u64>,
}

/// The labels that decide whether a message is delivered. They are read from the same bytes as
/// [`Labels`], and decoding them allocates nothing.
#[derive(Clone, prost::Message)]
pub struct DeliveryLabels {
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub key: Option<Bytes>,
    #[prost(uint64, optional, tag = "5")]
    pub ttl_ms: Option<u64>,
    /// Without an origin, the message's sequence is its id, and it was sent when it became ready.
    #[prost(message, optional, tag = "7")]
    pub origin: Option<Origin>,
    #[prost(uint64, optional, tag = "8")]
    pub barrier: Option<u64>,
}

/// The id that a message's send was answered with, and the time of that send.
#[derive(Clone, Copy, prost::Message)]
pub struct Origin {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub sent_at_ms: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub body: Bytes,
    /// The body's CRC-32C.
    pub checksum: u32,
    pub priority: u8,
    pub labels: Labels,
}

/// A message whose body may lie among others, as in a batch.
pub struct MessageRef<'a> {
    pub bodies: &'a Bytes,
    /// Where in `bodies` its own is.
    pub body: Range<usize>,
    pub checksum: u32,
    pub priority: u8,
    pub labels: Option<&'a Labels>,
}

impl Message {
    pub fn view(&self) -> MessageRef<'_> {
        let Self { body, checksum, priority, labels } = self;
        MessageRef {
            bodies: body,
            body: 0..body.len(),
            checksum: *checksum,
            priority: *priority,
            labels: Some(labels),
        }
    }

    pub fn is_intact(&self) -> bool {
        crc_fast::crc32_iscsi(&self.body) == self.checksum
    }

    /// An upper bound on what the message adds to a reply.
    pub fn weight(&self) -> usize {
        popq_protocol::limits::weight(self.body.len(), prost::Message::encoded_len(&self.labels))
    }
}

impl<'a> MessageRef<'a> {
    pub fn key(&self) -> Option<&'a str> {
        self.labels?.key.as_deref()
    }

    /// What the message counts for in `max_bytes`: about its size on disk, before compression.
    pub fn size(&self) -> u64 {
        size(self.body.len(), self.labels)
    }

    /// The message shares the memory of its body with this.
    pub fn to_message(&self) -> Message {
        Message {
            body: self.bodies.slice(self.body.clone()),
            checksum: self.checksum,
            priority: self.priority,
            labels: self.labels.cloned().unwrap_or_default(),
        }
    }
}

pub(super) fn size(body_bytes: usize, labels: Option<&Labels>) -> u64 {
    let label_bytes = |labels: &Labels| {
        let texts = [&labels.key, &labels.tag, &labels.dedup_id].into_iter().flatten();
        let properties = labels.properties.iter().flat_map(|(name, value)| [name, value]);
        texts.chain(properties).map(String::len).sum()
    };
    (body_bytes + labels.map_or(0, label_bytes) + 8) as u64
}
