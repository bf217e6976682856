//! The calls about drops, barriers and schedules, whose answers [`Calls`] does not know.

use std::{future::pending, pin::pin};

use bytes::Bytes;
use popq_protocol::wire::{self, Code, Refusal, reply::Answer, request::Call};

use crate::frontend::http::Calls;

/// A call with an `id` takes effect once, however often the request is tried.
pub async fn ask(calls: &Calls, id: Option<u128>, call: Call) -> Result<Answer, Refusal> {
    let id = id.map_or_else(Bytes::new, |id| Bytes::copy_from_slice(&id.to_be_bytes()));
    let request = wire::Request { id, ..call.into() };
    Ok(calls.router.call(&calls.session, request, pin!(pending::<()>())).await?.answer)
}

pub fn unexpected() -> Refusal {
    Refusal::new(Code::Storage, "the engine gave another kind of answer")
}
