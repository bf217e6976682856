//! The answer to the last request that took effect under an id.

use bytes::{Buf, BufMut};
use popq_protocol::wire::Reply;
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, WireType},
};

use super::{
    family::Family,
    key::{Key, Prefix},
};

/// The fields of both parts lie side by side. The answer of a pop lacks its deliveries, and that of a settle is empty.
#[derive(Debug, Default)]
pub struct AnswerRow {
    pub reply: Reply,
    /// This is empty for an id that is used once.
    pub used: Use,
}

#[derive(Clone, Copy, Message)]
pub struct Use {
    #[prost(uint64, tag = "1000")]
    pub turn: u64,
    /// When the row may be deleted, on the broker's clock.
    #[prost(uint64, tag = "1001")]
    pub until_us: u64,
}

impl Message for AnswerRow {
    fn encode_raw(&self, to: &mut impl BufMut) {
        self.reply.encode_raw(to);
        self.used.encode_raw(to);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        from: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        match tag {
            ..1000 => self.reply.merge_field(tag, kind, from, context),
            _ => self.used.merge_field(tag, kind, from, context),
        }
    }

    fn encoded_len(&self) -> usize {
        self.reply.encoded_len() + self.used.encoded_len()
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}

pub fn answer(id: u128) -> Key<AnswerRow> {
    Prefix::of(Family::Keys).kind(0).bytes(&id.to_be_bytes()).key()
}
