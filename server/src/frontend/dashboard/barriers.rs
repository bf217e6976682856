//! A group's barriers.

use popq_protocol::wire::{self, request::Call};
use serde::{Deserialize, Serialize};

use super::extract::{Answer, Parameters, SignedIn, json};

#[derive(Deserialize)]
pub struct OfGroup {
    topic: String,
    group: String,
}

#[derive(Serialize)]
struct Barriers {
    complete: bool,
    barriers: Vec<Barrier>,
}

#[derive(Serialize)]
struct Barrier {
    name: String,
    then: String,
    closed: bool,
    fired: bool,
    pending: u64,
    acked: u64,
    dead: u64,
    dropped: u64,
    skipped: u64,
    expired: u64,
}

impl From<wire::BarrierInfo> for Barrier {
    fn from(wire::BarrierInfo { name, then, closed, fired, counts, .. }: wire::BarrierInfo) -> Self {
        let wire::BarrierCounts { pending, acked, dead, dropped, skipped, expired } =
            counts.unwrap_or_default();
        Self { name, then, closed, fired, pending, acked, dead, dropped, skipped, expired }
    }
}

/// Gives the group's among the first page of its topic's.
pub async fn list(
    SignedIn(mut calls): SignedIn,
    Parameters(OfGroup { topic, group }): Parameters<OfGroup>,
) -> Answer {
    let list = Call::ListBarriers(wire::ListBarriers { topic, after: String::new() });
    let page: wire::Barriers = calls.call(list).await?;
    let barriers = page.barriers.into_iter().filter(|info| info.group == group).map(Into::into).collect();
    json(calls, &Barriers { complete: page.next.is_none(), barriers })
}
