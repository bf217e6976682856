//! Which part answers a request, and on which node.

use std::time::Duration;

use futures_util::FutureExt;
use popq_protocol::wire::{Code, Refusal};
use prost::Message;
use tokio::time::{Instant, sleep};

use super::{Request, Response, Site, dashboard};
use crate::{sqs, store::StoreError};

/// A request is tried for as long as one may take. Its client's own retries would not take effect just once.
pub const FAILOVER: Duration = Duration::from_secs(10);
const RETRY_EVERY: Duration = Duration::from_millis(100);

impl Site {
    pub(super) async fn answer(&self, request: Request) -> Response {
        let only_reads = matches!(&*request.method, "GET" | "HEAD");
        match &*request.path {
            "/healthz" if only_reads => return verdict(self.check_health()),
            "/readyz" if only_reads => return verdict(self.check_readiness().await),
            _ => {}
        }
        let is_sqs = sqs::claims(&request);
        // A signature covers the name.
        if self.is_for_another_name(&request) && (!is_sqs || request.is_open) {
            return Response::text(403, "this broker does not go by that name; if it should, set http_url");
        }
        if self.is_from_another_site(&request) {
            return Response::text(403, "requests from other sites are refused");
        }
        match &*request.path {
            _ if is_sqs => self.answer_at_leader(&request, FAILOVER).await,
            path if path.starts_with(dashboard::API) => {
                match self.answer_at_leader(&request, dashboard::retry_for(&request)).await {
                    failed if failed.status == Response::UNAVAILABLE => {
                        dashboard::answer_alone(&self.broker, &self.stores[0], &request)
                            .boxed()
                            .await
                            .unwrap_or(failed)
                    }
                    response => response,
                }
            }
            _ if !only_reads => Response::text(405, "only GET is allowed here").with("allow", "GET, HEAD"),
            "/metrics" => self.metrics(&request).boxed().await,
            path => dashboard::asset(path).unwrap_or_else(|| Response::text(404, "there is no such page")),
        }
    }

    fn check_health(&self) -> Result<(), String> {
        match self.broker.disk_fault.borrow().clone() {
            _ if !self.broker.is_running() => Err("the engine has ended".into()),
            Some(fault) => Err(format!("its disk is failing: {fault}")),
            None if self.broker.node.is_none() && !self.broker.is_serving() => {
                Err(StoreError::Closed.to_string())
            }
            None => Ok(()),
        }
    }

    pub(super) async fn check_readiness(&self) -> Result<(), String> {
        self.check_health()?;
        match &self.broker.node {
            Some(node) if !self.broker.is_serving() => Ok(node.check_following().await?),
            _ => Ok(()),
        }
    }

    async fn answer_at_leader(&self, request: &Request, retry_for: Duration) -> Response {
        let mut give_up = None;
        loop {
            let response = match &self.broker.node {
                Some(node) if !self.broker.is_serving() => {
                    let relayed = node.relay(request.encode_to_vec().into()).await.ok();
                    relayed
                        .and_then(|response| Response::decode(response).ok())
                        .unwrap_or_else(|| self.cannot_serve(request))
                }
                _ => self.answer_as_leader(request).await,
            };
            if !response.is_worth_a_retry()
                || !self.broker.is_running()
                || Instant::now() >= *give_up.get_or_insert(Instant::now() + retry_for)
            {
                return response;
            }
            sleep(RETRY_EVERY).await;
        }
    }

    pub(super) async fn answer_as_leader(&self, request: &Request) -> Response {
        match sqs::claims(request) {
            // Only an engine knows which tokens there are.
            _ if !self.broker.is_serving() => self.cannot_serve(request),
            true => self.sqs.answer(request).boxed().await,
            false => dashboard::answer(&self.broker, request).boxed().await,
        }
    }

    fn cannot_serve(&self, request: &Request) -> Response {
        let refusal = match self.broker.node {
            Some(_) => Refusal::new(
                Code::NotLeader,
                "no node leads: a majority of the cluster is down or out of reach",
            ),
            None => StoreError::Closed.into(),
        };
        if sqs::claims(request) { sqs::refuse(request, refusal) } else { dashboard::refuse(&refusal) }
    }
}

fn verdict(outcome: Result<(), String>) -> Response {
    outcome.map_or_else(|fault| Response::text(Response::UNAVAILABLE, &fault), |()| Response::text(200, "ok"))
}
