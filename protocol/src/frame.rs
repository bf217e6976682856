//! A frame is a 4-byte big-endian length, perhaps a tag, and then that many bytes of one Protocol Buffers message.
//!
//! The length's highest bit says whether a tag follows. A frame without one is the last of its stream.

use bytes::{BufMut, Bytes};
use prost::Message;

use crate::{limits::MAX_FRAME_BYTES, metered::Meter, wire};

/// The size of the length prefix.
pub const PREFIX_BYTES: usize = 4;
/// The size of a tag.
pub const TAG_BYTES: usize = 4;
const HAS_TAG: u32 = 1 << 31;

/// Ties a reply to its request, on a stream that carries many.
pub type Tag = u32;

/// Why bytes are not a frame.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// The frame is past the limit.
    #[error("a frame of {bytes} bytes is past the limit of {limit} bytes")]
    TooLarge {
        /// The frame's length.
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
    /// The request would take more memory than it was allowed.
    #[error("the request would take {bytes} bytes of memory")]
    TooHeavy {
        /// About how much it takes.
        bytes: usize,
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
pub fn encode(tag: Option<Tag>, message: &impl Message) -> Result<Bytes, FrameError> {
    let length = within(message.encoded_len(), MAX_FRAME_BYTES)?;
    let mut frame = Vec::with_capacity(PREFIX_BYTES + tag.map_or(0, |_| TAG_BYTES) + length);
    frame.put_u32(length as u32 | tag.map_or(0, |_| HAS_TAG));
    tag.into_iter().for_each(|tag| frame.put_u32(tag));
    message.encode_raw(&mut frame);
    Ok(frame.into())
}

/// The empty frame that ends the wait of the pop with this tag.
pub fn end_of_wait(tag: Tag) -> Bytes {
    [HAS_TAG, tag].map(u32::to_be_bytes).concat().into()
}

/// Gives the length that a prefix announces, if it is at most `limit`, and whether a tag follows.
pub fn parse_prefix(prefix: [u8; PREFIX_BYTES], limit: usize) -> Result<(usize, bool), FrameError> {
    let prefix = u32::from_be_bytes(prefix);
    Ok((within((prefix & !HAS_TAG) as usize, limit)?, prefix & HAS_TAG != 0))
}

/// Decodes a request's payload, and says about how much memory the request takes.
/// The decoding never holds much more than `allowance` bytes, the payload included.
pub fn decode_request(payload: Bytes, allowance: usize) -> Result<(wire::Request, usize), FrameError> {
    let (request, meter) = Meter::run(payload.len(), allowance, || wire::Request::decode(payload));
    match (request?, meter.excess()) {
        (_, Some(kind)) => Err(FrameError::TooMany { count: kind.count, limit: kind.limit }),
        _ if meter.bytes > allowance => Err(FrameError::TooHeavy { bytes: meter.bytes }),
        (request, None) => Ok((request, meter.bytes)),
    }
}

/// Decodes a reply's payload.
pub fn decode_reply(payload: Bytes) -> Result<wire::Reply, FrameError> {
    Ok(wire::Reply::decode(payload)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::MAX_BATCH;

    fn decoded_bytes(payload: &[u8]) -> Result<usize, FrameError> {
        decode_request(payload.to_vec().into(), usize::MAX).map(|(_, bytes)| bytes)
    }

    /// `bounded_work.rs` of the simulator has the lists that are refused only once they are decoded.
    #[test]
    fn a_flood_of_empty_entries_is_refused_without_being_kept() {
        use wire::request::Call;
        let weigh = |call| decoded_bytes(&wire::Request::from(call).encode_to_vec());
        let of = |batch| wire::Send { topic: "t".into(), messages: Some(batch) };
        let send = |count| of(wire::Batch { labels: vec![Default::default(); count], ..Default::default() });
        assert!(weigh(Call::Send(send(MAX_BATCH))).unwrap() > MAX_BATCH * size_of::<wire::Message>());

        let (names, rights) = (vec![String::new(); 5000], wire::Rights::default());
        let list = Some(wire::Names { names: names.clone() });
        let settle = |settlement| Call::Settle(wire::Settle { settlements: vec![settlement; 2] });
        let ack = |send| {
            let ack = wire::settlement::Action::Ack(wire::Ack { sends: vec![send], result: None });
            settle(wire::Settlement::new(ack, [[0; 16]]))
        };
        let token =
            |rights| Call::CreateToken(wire::CreateToken { rights: Some(rights), name: String::new() });

        let topic = |settings, default_group| {
            Call::PutTopic(
                wire::PutTopic { settings: Some(settings), default_group, ..Default::default() }.into(),
            )
        };
        for call in [
            Call::Send(send(5000)),
            ack(send(2500)),
            topic(wire::TopicSettings { index: list.clone(), ..Default::default() }, None),
            topic(wire::TopicSettings { drop_notes: names.clone(), ..Default::default() }, None),
            topic(Default::default(), Some(wire::GroupSettings { tags: list.clone(), ..Default::default() })),
            Call::PutGroup(wire::PutGroup {
                settings: Some(wire::GroupSettings { tags: list, ..Default::default() }),
                ..Default::default()
            }),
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
        let ack = wire::Settlement::new(
            Action::Ack(wire::Ack { sends: vec![send.clone()], result: None }),
            [[0; 16]],
        );
        for call in [Call::Send(send), Call::Settle(wire::Settle { settlements: vec![ack] })] {
            let request = wire::Request::from(call).encode_to_vec();
            assert!(decoded_bytes(&request).unwrap() > 100 * 256);
        }
    }

    #[test]
    fn a_request_past_its_allowance_is_weighed_whole_and_then_decodes_with_that() {
        let message = wire::Message { properties: [("a".into(), "b".into())].into(), ..Default::default() };
        let request =
            wire::Request::from(wire::request::Call::Send(wire::Send::new("t", vec![message; 1000])));
        let payload = Bytes::from(request.encode_to_vec());
        let bytes = decoded_bytes(&payload).unwrap();
        assert_eq!(decode_request(payload.clone(), 2 * payload.len()), Err(FrameError::TooHeavy { bytes }));
        assert_eq!(decode_request(payload, bytes), Ok((request, bytes)));
    }

    #[test]
    fn a_frame_is_its_length_then_any_tag_then_its_message() {
        let pong = wire::Pong { ping_after_ms: 5 };
        assert_eq!(&encode(None, &pong).unwrap()[..], [0, 0, 0, 2, 0x08, 5]);
        assert_eq!(&encode(Some(258), &pong).unwrap()[..], [128, 0, 0, 2, 0, 0, 1, 2, 0x08, 5]);
        assert_eq!(&end_of_wait(258)[..], [128, 0, 0, 0, 0, 0, 1, 2]);
        assert_eq!(parse_prefix([0, 0, 0, 2], 2), Ok((2, false)));
        assert_eq!(parse_prefix([128, 0, 0, 2], 2), Ok((2, true)));
        assert_eq!(parse_prefix([0, 0, 0, 3], 2), Err(FrameError::TooLarge { bytes: 3, limit: 2 }));
    }

    #[test]
    fn an_oversized_message_is_not_framed() {
        let message = wire::Message { body: vec![0; MAX_FRAME_BYTES].into(), ..Default::default() };
        assert!(matches!(encode(None, &message), Err(FrameError::TooLarge { .. })));
    }
}
