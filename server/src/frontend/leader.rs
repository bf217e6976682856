//! The requests that only a leader can answer: those of the SQS API and of the dashboard's API.
//! An HTTP client knows one address, so a follower passes its request on, whole.

use std::{sync::Arc, time::Duration};

use axum::response::Response;
use bytes::Bytes;
use popq_engine::rows::StoreError;
use popq_protocol::wire::{Code, Refusal};
use prost::Message;
use tokio::time::{Instant, sleep};

use super::{
    dashboard::{self, Api},
    http::{RelayedResponse, Request, is_worth_a_retry},
    sqs::{self, Sqs},
};
use crate::router::Router;

/// A request is tried for as long as a failover may take. Its client's own retries would not take effect just once.
pub const FAILOVER: Duration = Duration::from_secs(10);
const RETRY_EVERY: Duration = Duration::from_millis(100);

pub struct Leader {
    pub router: Arc<Router>,
    pub sqs: Arc<Sqs>,
    pub dashboard: Api,
}

impl Leader {
    /// Has the leader answer, wherever that is. While none does, it tries again for `retry_for`.
    pub async fn answer(&self, request: &Arc<Request>, retry_for: Duration) -> Response {
        let mut give_up = None;
        loop {
            let response = match &self.router.node {
                Some(node) if !self.router.is_serving() => {
                    let relayed = node.relay(request.encode_to_vec().into()).await.ok();
                    let response =
                        relayed.and_then(|response| RelayedResponse::decode(response).ok()?.into_response());
                    response.unwrap_or_else(|| self.cannot_serve(request))
                }
                _ => self.answer_here(request).await,
            };
            if !is_worth_a_retry(&response)
                || !self.router.shard.is_running()
                || Instant::now() >= *give_up.get_or_insert(Instant::now() + retry_for)
            {
                return response;
            }
            sleep(RETRY_EVERY).await;
        }
    }

    /// Answers what another node has passed on.
    pub async fn answer_relayed(&self, request: Bytes) -> Option<Bytes> {
        let response = self.answer_here(&Request::decode(request).ok()?.into()).await;
        Some(RelayedResponse::of(response).await?.encode_to_vec().into())
    }

    async fn answer_here(&self, request: &Arc<Request>) -> Response {
        match sqs::claims(request) {
            // Only an engine knows which tokens there are.
            _ if !self.router.is_serving() => self.cannot_serve(request),
            true => Box::pin(sqs::answer(&self.sqs, request)).await,
            false => self.dashboard.answer(request).await,
        }
    }

    fn cannot_serve(&self, request: &Request) -> Response {
        let refusal = match self.router.node {
            Some(_) => Refusal::new(
                Code::NotLeader,
                "no node leads: a majority of the cluster is down or out of reach",
            ),
            None => StoreError::Closed.into(),
        };
        if sqs::claims(request) { sqs::refuse(request, refusal) } else { dashboard::refuse(refusal) }
    }
}
