//! Passing a request on to the leader, for front ends whose clients know only one address.

use std::sync::OnceLock;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::peers::Peers;

pub type Answerer = Box<dyn Fn(Bytes) -> BoxFuture<'static, Option<Bytes>> + Send + Sync>;

pub struct Relay {
    /// The relay has its own connections, so that requests that wait hold no stream that Raft needs.
    pub peers: Peers,
    pub answerer: OnceLock<Answerer>,
}

impl Relay {
    pub fn new(peers: Peers) -> Self {
        Self { peers, answerer: OnceLock::new() }
    }

    pub async fn answer(&self, request: Bytes) -> Option<Bytes> {
        self.answerer.get()?(request).await
    }
}
