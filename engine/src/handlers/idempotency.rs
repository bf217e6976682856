//! A repeated request takes effect once, and gets the same answer.

use popq_protocol::wire::{self, Refusal, reply::Answer};

use crate::{
    planted::Bug,
    rows::{RequestId, StoreError, expiring},
    transaction::Transaction,
};

/// Does `work` unless this request has done it.
pub fn once(
    tx: &mut Transaction,
    request: Option<RequestId>,
    work: impl FnOnce(&mut Transaction) -> Result<Answer, Refusal>,
) -> Result<Answer, Refusal> {
    if let Some(answer) = recall(tx, request)? {
        return Ok(answer);
    }
    work(tx).inspect(|answer| remember(tx, request, answer.clone()))
}

pub fn recall(tx: &Transaction, request: Option<RequestId>) -> Result<Option<Answer>, StoreError> {
    let Some(request) = request else { return Ok(None) };
    Ok(tx.rows.get(&expiring::answer(&request))?.and_then(|reply| reply.answer))
}

pub fn remember(tx: &mut Transaction, request: Option<RequestId>, answer: Answer) {
    if let Some(request) = request.filter(|_| !Bug::ForgetsRequests.is_planted()) {
        tx.rows.put(expiring::answer(&request), &wire::Reply { answer: Some(answer) });
        tx.expiry.add_request(request);
    }
}
