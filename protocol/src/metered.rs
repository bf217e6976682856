//! prost, with a meter on the lists that it decodes. The generated wire types use this module in prost's place.
//!
//! An empty message takes 2 bytes on the wire and 200 in memory, so a request must not be decoded without a
//! bound. While a [`Meter`] runs, every entry of a list or map is counted and weighed as it is decoded, and
//! those past the allowance are dropped at once. Lists of numbers need no meter: in a request they are no
//! larger in memory than on the wire.

use std::cell::RefCell;

pub use prost::*;

use crate::limits::{MAX_BATCH, MAX_PROPERTIES};

/// What a text weighs beyond its own bytes.
const TEXT_BYTES: usize = 32;
/// What a map's entry weighs. Its first brings a whole node.
const MAP_ENTRY_BYTES: usize = 256;

thread_local! {
    static METER: RefCell<Option<Meter>> = const { RefCell::new(None) };
}

pub struct Meter {
    /// About the memory that all entries so far take, or would.
    pub bytes: usize,
    allowance: usize,
    kinds: Vec<Kind>,
}

/// The entries of one type, in all lists of a request.
pub struct Kind {
    name: &'static str,
    pub count: usize,
    pub limit: usize,
}

impl Meter {
    /// Runs `decode` with a meter that starts at `bytes`. What it gives is whole only if the meter then shows
    /// no more than the allowance, and no [excess](Self::excess).
    pub fn run<T>(bytes: usize, allowance: usize, decode: impl FnOnce() -> T) -> (T, Self) {
        let new = || Self { bytes, allowance, kinds: Vec::new() };
        METER.set(Some(new()));
        (decode(), METER.take().unwrap_or_else(new))
    }

    /// The first kind of entry of which there are too many.
    pub fn excess(&self) -> Option<&Kind> {
        self.kinds.iter().find(|kind| kind.count > kind.limit)
    }
}

/// Counts one entry, and says whether it may be kept.
fn admit<T>(bytes: usize, limit: usize) -> bool {
    METER.with_borrow_mut(|meter| {
        let Some(meter) = meter else { return true };
        let name = std::any::type_name::<T>();
        let index = meter.kinds.iter().position(|kind| kind.name == name).unwrap_or_else(|| {
            meter.kinds.push(Kind { name, count: 0, limit });
            meter.kinds.len() - 1
        });
        meter.kinds[index].count += 1;
        meter.bytes += bytes;
        meter.kinds[index].count <= limit && meter.bytes <= meter.allowance
    })
}

/// The functions that the generated code calls. An entry that is not kept is decoded all the same, and then
/// dropped, so that what it holds is weighed too.
pub mod encoding {
    pub use prost::encoding::*;

    pub mod message {
        pub use prost::encoding::message::*;
        use prost::{
            DecodeError, Message,
            bytes::Buf,
            encoding::{DecodeContext, WireType},
        };

        use crate::metered::{MAX_BATCH, admit};

        pub fn merge_repeated<M: Message + Default>(
            wire_type: WireType,
            list: &mut Vec<M>,
            buf: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            match admit::<M>(size_of::<M>(), MAX_BATCH) {
                true => prost::encoding::message::merge_repeated(wire_type, list, buf, context),
                false => merge(wire_type, &mut M::default(), buf, context),
            }
        }
    }

    pub mod string {
        pub use prost::encoding::string::*;
        use prost::{
            DecodeError,
            bytes::Buf,
            encoding::{DecodeContext, WireType},
        };

        use crate::metered::{MAX_BATCH, TEXT_BYTES, admit};

        pub fn merge_repeated(
            wire_type: WireType,
            list: &mut Vec<String>,
            buf: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            match admit::<String>(TEXT_BYTES, MAX_BATCH) {
                true => prost::encoding::string::merge_repeated(wire_type, list, buf, context),
                false => merge(wire_type, &mut String::new(), buf, context),
            }
        }
    }

    pub mod btree_map {
        use std::collections::BTreeMap;

        pub use prost::encoding::btree_map::*;
        use prost::{
            DecodeError,
            bytes::Buf,
            encoding::{DecodeContext, WireType},
        };

        use crate::metered::{MAP_ENTRY_BYTES, MAX_BATCH, MAX_PROPERTIES, admit};

        pub fn merge<B: Buf>(
            merge_key: impl Fn(WireType, &mut String, &mut B, DecodeContext) -> Result<(), DecodeError>,
            merge_value: impl Fn(WireType, &mut String, &mut B, DecodeContext) -> Result<(), DecodeError>,
            map: &mut BTreeMap<String, String>,
            buf: &mut B,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            let is_kept = admit::<(String, String)>(MAP_ENTRY_BYTES, MAX_BATCH * MAX_PROPERTIES);
            let map = if is_kept { map } else { &mut BTreeMap::new() };
            prost::encoding::btree_map::merge(merge_key, merge_value, map, buf, context)
        }
    }
}
