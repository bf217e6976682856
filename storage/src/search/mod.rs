//! Searches. The engine only checks the caller's rights; a search reads the store off its thread, a page at a time.
//!
//! A search sees at least every commit before its call. Rows can change between two of its reads.

mod find;

use popq_engine::{Bounds, Target, rows::Rows};
use popq_protocol::{
    limits,
    wire::{self, Code, Refusal},
};

/// The engine says of each message of a page where it is for a group, so such a page is kept small.
const MAX_SIFTED: u32 = 512;

/// A call that has passed every check which needs no state.
pub struct Search(wire::Find);

impl Search {
    pub fn find(mut find: wire::Find) -> Result<Self, Refusal> {
        limits::one_to("the number of messages on one page", find.max.into(), limits::MAX_BATCH as u64)?;
        if find.group.is_some() || !find.states.is_empty() {
            find.max = find.max.min(MAX_SIFTED);
        }
        let (key, properties) = (find.key.clone(), find.properties.clone());
        limits::message(
            &wire::Message { key, properties, priority: find.priority(), ..Default::default() }.view(),
            0,
            0,
        )?;
        let fault = match (find.queue, find.offset) {
            (None, Some(_)) => "an offset needs a queue",
            (Some(_), _) if find.scheduled || find.held => "scheduled and held messages are in no queue yet",
            _ => return Ok(Self(find)),
        };
        Err(Refusal::new(Code::Invalid, fault))
    }

    /// Reads one page, and blocks on the disk. `target` is what the engine has given for the call's permit.
    pub fn run(self, rows: &Rows, target: Option<Target>, bounds: &Bounds) -> Result<wire::Found, Refusal> {
        let target = target
            .ok_or_else(|| Refusal::new(Code::Forbidden, "the engine has not permitted this search"))?;
        find::page(rows, self.0, &target, bounds)
    }
}
