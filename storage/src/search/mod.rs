//! Searches. The engine only checks the caller's rights; a search reads the store off its thread, a page at a time.
//!
//! A search sees at least every commit before its call. Rows can change between two of its reads.

mod deep_keys;
mod find;

use popq_engine::{Bounds, Target, rows::Rows};
use popq_protocol::{
    limits,
    wire::{self, Code, Refusal, reply::Answer},
};

/// A call that has passed every check which needs no state.
pub struct Search(Kind);

enum Kind {
    Find(wire::Find),
    DeepKeys(wire::DeepKeys),
}

impl Search {
    pub fn find(find: wire::Find) -> Result<Self, Refusal> {
        limits::one_to("the number of messages on one page", find.max.into(), limits::MAX_BATCH as u64)?;
        let (key, properties) = (find.key.clone(), find.properties.clone());
        limits::message(
            &wire::Message { key, properties, priority: find.priority(), ..Default::default() }.view(),
            0,
            0,
        )?;
        let fault = match (find.queue, find.offset) {
            (None, Some(_)) => "an offset needs a queue",
            (Some(_), _) if find.scheduled || find.held => "scheduled and held messages are in no queue yet",
            _ => return Ok(Self(Kind::Find(find))),
        };
        Err(Refusal::new(Code::Invalid, fault))
    }

    pub fn deep_keys(deep: wire::DeepKeys) -> Result<Self, Refusal> {
        limits::one_to("the number of keys on one page", deep.max.into(), limits::MAX_BATCH as u64)?;
        Ok(Self(Kind::DeepKeys(deep)))
    }

    /// Reads one page, and blocks on the disk. `target` is what the engine has given for the call's permit.
    pub fn run(self, rows: &Rows, target: Option<Target>, bounds: &Bounds) -> Result<Answer, Refusal> {
        match (self.0, target) {
            (Kind::Find(find), Some(target)) => find::page(rows, find, &target, bounds).map(Answer::Found),
            (Kind::DeepKeys(deep), Some(Target { group: Some(group), .. })) => {
                Ok(Answer::KeyPage(deep_keys::page(rows, group, &deep, bounds)?))
            }
            _ => Err(Refusal::new(Code::Forbidden, "the engine has not permitted this search")),
        }
    }
}
