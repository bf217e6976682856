//! A repeated request takes effect once, and gets the same answer.

use popq_protocol::wire::{Refusal, reply::Answer};

use crate::{planted::Bug, rows::RequestId, transaction::Transaction};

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

pub fn recall(tx: &mut Transaction, request: Option<RequestId>) -> Result<Option<Answer>, Refusal> {
    request.map_or(Ok(None), |request| tx.answers.recall(&tx.rows, request))
}

pub fn remember(tx: &mut Transaction, request: Option<RequestId>, answer: Answer) {
    if let Some(request) = request.filter(|_| !Bug::ForgetsRequests.is_planted()) {
        tx.remember(request, answer);
    }
}
