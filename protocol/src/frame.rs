//! A frame is a 4-byte big-endian length, then that many bytes of one Protocol Buffers message.
//!
//! The length is needed although a stream carries one frame each way: a QUIC stream whose writer
//! was dropped halfway ends as cleanly as a complete one.

use bytes::{BufMut, Bytes};
use prost::{Message, encoding};

use crate::{
    Receipt,
    limits::{MAX_BATCH, MAX_FRAME_BYTES, MAX_PROPERTIES},
    wire,
};

/// The size of the length prefix.
pub const PREFIX_BYTES: usize = 4;

/// Why bytes are not a frame.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// The frame is past the limit.
    #[error("a frame of {bytes} bytes is past the limit of {limit} bytes")]
    TooLarge {
        /// Its length.
        bytes: usize,
        /// The greatest length allowed.
        limit: usize,
    },
    /// The request lists more of something than one may.
    #[error("the request lists {count} messages, receipts, properties or names; the limit is {limit}")]
    TooMany {
        /// How many it lists.
        count: usize,
        /// How many it may.
        limit: usize,
    },
    /// The stream ended before the frame did.
    #[error("malformed frame: the stream ended before the frame did")]
    CutShort,
    /// The payload is not the expected message.
    #[error("malformed frame: {0}")]
    Malformed(#[from] prost::DecodeError),
}

fn within(bytes: usize, limit: usize) -> Result<usize, FrameError> {
    if bytes > limit {
        return Err(FrameError::TooLarge { bytes, limit });
    }
    Ok(bytes)
}

/// The frame of `message`, prefix included.
pub fn encode(message: &impl Message) -> Result<Bytes, FrameError> {
    encode_within(message, MAX_FRAME_BYTES)
}

/// As [`encode`], with another limit.
pub fn encode_within(message: &impl Message, limit: usize) -> Result<Bytes, FrameError> {
    let length = within(message.encoded_len(), limit)?;
    let mut frame = Vec::with_capacity(PREFIX_BYTES + length);
    frame.put_u32(length as u32);
    message.encode_raw(&mut frame);
    Ok(frame.into())
}

/// The length that a prefix announces, if it is at most `limit`.
pub fn payload_length(prefix: [u8; PREFIX_BYTES], limit: usize) -> Result<usize, FrameError> {
    within(u32::from_be_bytes(prefix) as usize, limit)
}

/// About the memory that a request's payload takes once it is decoded. It allocates nothing.
///
/// An empty message is 2 bytes on the wire and 200 in memory, so entries are counted first.
pub fn decoded_bytes(payload: &[u8]) -> Result<usize, FrameError> {
    const MESSAGE: usize = size_of::<wire::Message>();
    const TEXT: usize = 32;
    /// A map's first entry brings a whole node.
    const PROPERTY: usize = 256;
    const NUMBER: usize = size_of::<u32>();
    const PROPERTIES: usize = MAX_BATCH * MAX_PROPERTIES;
    /// In order, so that those that share a start lie together.
    const LISTS: [List; 20] = [
        List::packed(&[4, 2, 2], NUMBER),
        List::packed(&[4, 2, 3], NUMBER),
        List::of(&[4, 2, 4], MESSAGE),
        List { limit: PROPERTIES, ..List::of(&[4, 2, 4, 4], PROPERTY) },
        List::of(&[6, 1], size_of::<wire::Settlement>()),
        List::packed(&[6, 1, 1], Receipt::BYTES),
        List::of(&[6, 1, 2, 1], size_of::<wire::Send>()),
        List::packed(&[6, 1, 2, 1, 2, 2], NUMBER),
        List::packed(&[6, 1, 2, 1, 2, 3], NUMBER),
        List::of(&[6, 1, 2, 1, 2, 4], MESSAGE),
        List { limit: PROPERTIES, ..List::of(&[6, 1, 2, 1, 2, 4, 4], PROPERTY) },
        List::of(&[8, 3, 5, 1], TEXT),
        List::of(&[8, 3, 7], PROPERTY),
        List::of(&[8, 3, 8], TEXT),
        List::of(&[8, 4, 9, 1], TEXT),
        List::of(&[11, 4, 9, 1], TEXT),
        List::of(&[18, 7], PROPERTY),
        List::of(&[23, 2, 1], TEXT),
        List::of(&[23, 2, 2], TEXT),
        List::of(&[23, 2, 3], TEXT),
    ];
    let mut counts = [0; LISTS.len()];
    count_entries(payload, 0, &LISTS, &mut counts)?;
    LISTS.iter().zip(counts).try_fold(payload.len(), |bytes, (&List { bytes: size, limit, .. }, count)| {
        match count > limit {
            true => Err(FrameError::TooMany { count, limit }),
            false => Ok(bytes + count * size),
        }
    })
}

/// Something of which a request may have many.
struct List {
    /// Field numbers from `Request` down.
    path: &'static [u32],
    /// Of an entry in memory.
    bytes: usize,
    /// Whether one field holds many entries, each as large as in memory.
    is_packed: bool,
    limit: usize,
}

impl List {
    const fn of(path: &'static [u32], bytes: usize) -> Self {
        Self { path, bytes, is_packed: false, limit: MAX_BATCH }
    }

    const fn packed(path: &'static [u32], bytes: usize) -> Self {
        Self { is_packed: true, ..Self::of(path, bytes) }
    }
}

/// Decodes a request's payload, which must be small or have passed [`decoded_bytes`].
pub fn decode_request(payload: Bytes) -> Result<wire::Request, FrameError> {
    Ok(wire::Request::decode(payload)?)
}

/// Counts the entries of each of `lists`, whose paths all lead through `message` and go on at `depth`.
fn count_entries(
    mut message: &[u8],
    depth: usize,
    lists: &[List],
    counts: &mut [usize],
) -> Result<(), prost::DecodeError> {
    while !message.is_empty() {
        let (tag, wire_type) = encoding::decode_key(&mut message)?;
        let before = message;
        encoding::skip_field(wire_type, tag, &mut message, Default::default())?;
        let leads_here = |list: &List| list.path[depth] == tag;
        let Some(mut first) = lists.iter().position(leads_here) else { continue };
        let end = first + lists[first..].iter().take_while(|list| leads_here(list)).count();
        // A packed list of numbers may also come one number at a time.
        let (mut field, is_nested) =
            (&before[..before.len() - message.len()], wire_type == encoding::WireType::LengthDelimited);
        if is_nested {
            prost::decode_length_delimiter(&mut field)?;
        }
        if let list = &lists[first]
            && list.path.len() == depth + 1
        {
            counts[first] += if list.is_packed { field.len() / list.bytes } else { 1 };
            first += 1;
        }
        if is_nested && first < end {
            count_entries(field, depth + 1, &lists[first..end], &mut counts[first..end])?;
        }
    }
    Ok(())
}

/// Decodes a reply's payload.
pub fn decode_reply(payload: Bytes) -> Result<wire::Reply, FrameError> {
    Ok(wire::Reply::decode(payload)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_empty_entries_is_refused_before_it_is_decoded() {
        use wire::request::Call;
        let weigh =
            |call| decoded_bytes(&wire::Request { id: Bytes::new(), call: Some(call) }.encode_to_vec());
        let of = |batch| wire::Send { topic: "t".into(), messages: Some(batch) };
        let send = |count| of(wire::Batch { labels: vec![Default::default(); count], ..Default::default() });
        let sizes = |count| of(wire::Batch { sizes: vec![0; count], ..Default::default() });
        let checksums = |count| of(wire::Batch { checksums: vec![0; count], ..Default::default() });
        assert!(weigh(Call::Send(send(MAX_BATCH))).unwrap() > MAX_BATCH * size_of::<wire::Message>());

        let (names, rights) = (vec![String::new(); 5000], wire::Rights::default());
        let list = Some(wire::Names { names: names.clone() });
        let settle = |settlement| Call::Settle(wire::Settle { settlements: vec![settlement; 2] });
        let ack = |send| {
            let ack = wire::settlement::Action::Ack(wire::Ack { sends: vec![send] });
            settle(wire::Settlement::new(ack, [[0; 16]]))
        };
        let token =
            |rights| Call::CreateToken(wire::CreateToken { rights: Some(rights), name: String::new() });
        let pairs = || (0..5000).map(|n| (n.to_string(), String::new())).collect();
        let topic = |settings, default_group| {
            Call::PutTopic(
                wire::PutTopic { settings: Some(settings), default_group, ..Default::default() }.into(),
            )
        };
        for call in [
            Call::Send(send(5000)),
            Call::Send(sizes(5000)),
            Call::Send(checksums(5000)),
            settle(wire::Settlement { receipts: vec![0; 16 * 2500].into(), action: None }),
            ack(send(2500)),
            ack(sizes(2500)),
            ack(checksums(2500)),
            topic(wire::TopicSettings { index: list.clone(), ..Default::default() }, None),
            topic(wire::TopicSettings { drop_notes: names.clone(), ..Default::default() }, None),
            topic(wire::TopicSettings { notes: pairs(), ..Default::default() }, None),
            topic(Default::default(), Some(wire::GroupSettings { tags: list.clone(), ..Default::default() })),
            Call::PutGroup(wire::PutGroup {
                settings: Some(wire::GroupSettings { tags: list, ..Default::default() }),
                ..Default::default()
            }),
            Call::Find(wire::Find { properties: pairs(), ..Default::default() }),
            token(wire::Rights { send: names.clone(), ..rights.clone() }),
            token(wire::Rights { pop: names.clone(), ..rights.clone() }),
            token(wire::Rights { manage: names, ..rights }),
        ] {
            assert_eq!(weigh(call), Err(FrameError::TooMany { count: 5000, limit: MAX_BATCH }));
        }
    }

    #[test]
    fn properties_are_weighed_in_a_send_and_in_an_ack() {
        use wire::{request::Call, settlement::Action};
        let properties = (0..100).map(|n| (n.to_string(), String::new())).collect();
        let send = wire::Send::new("t", [wire::Message { properties, ..Default::default() }]);
        let ack = wire::Settlement::new(Action::Ack(wire::Ack { sends: vec![send.clone()] }), [[0; 16]]);
        for call in [Call::Send(send), Call::Settle(wire::Settle { settlements: vec![ack] })] {
            let request = wire::Request { id: Bytes::new(), call: Some(call) }.encode_to_vec();
            assert!(decoded_bytes(&request).unwrap() > 100 * 256);
        }
    }

    #[test]
    fn sizes_count_when_they_come_one_by_one_too() {
        let nested = |tag, inner: Vec<u8>| {
            let mut outer = Vec::new();
            encoding::bytes::encode(tag, &inner, &mut outer);
            outer
        };
        let mut sizes = Vec::new();
        encoding::fixed32::encode_repeated(2, &[0; 5000], &mut sizes);
        let request = nested(4, nested(2, sizes));
        assert_eq!(decoded_bytes(&request), Err(FrameError::TooMany { count: 5000, limit: MAX_BATCH }));
    }

    #[test]
    fn a_frame_is_its_length_then_its_message() {
        let frame = encode(&wire::Pong { ping_after_ms: 5 }).unwrap();
        assert_eq!(&frame[..], [0, 0, 0, 2, 0x08, 5]);
        assert_eq!(payload_length([0, 0, 0, 2], 2), Ok(2));
        assert_eq!(payload_length([0, 0, 0, 3], 2), Err(FrameError::TooLarge { bytes: 3, limit: 2 }));
    }

    #[test]
    fn an_oversized_message_is_not_framed() {
        let message = wire::Message { body: vec![0; MAX_FRAME_BYTES].into(), ..Default::default() };
        assert!(matches!(encode(&message), Err(FrameError::TooLarge { .. })));
    }
}
