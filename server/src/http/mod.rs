//! The HTTP front end: health, metrics, the dashboard, and the way to the SQS API.

mod calls;
mod connection;
mod dashboard;
mod exchange;
mod listener;
mod metrics;
mod route;
mod sites;
mod uploads;

use std::sync::{Arc, Weak, atomic::AtomicU64};

pub use calls::Calls;
pub use exchange::{Request, Response};
pub use listener::{Listener, Listening};
use popq_certs::Identity;
use prost::Message;
pub use sites::{authority_of, is_from_a_browser};
use tokio::sync::Semaphore;

use crate::{Config, broker::Broker, sqs::Sqs, store::Rocks};

/// What all requests share.
struct Site {
    broker: Arc<Broker>,
    /// Its store, and in a cluster its log.
    stores: Vec<Arc<Rocks>>,
    identity: Arc<Identity>,
    sqs: Arc<Sqs>,
    sqs_open: bool,
    is_tls: bool,
    is_loopback: bool,
    /// The setting `http_url`.
    url: Option<String>,
    /// Request ids count up from a random start, so that their rows lie together.
    first_id: u128,
    ids: AtomicU64,
    uploads: uploads::Uploads,
    scraping: Semaphore,
    /// A scrape's turn at the disk.
    reading: Arc<Semaphore>,
}

/// Even without a listener, a node answers what the others pass on. Needs a tokio runtime.
pub fn start(
    listener: Option<Listener>,
    broker: &Arc<Broker>,
    stores: &[Arc<Rocks>],
    identity: &Arc<Identity>,
    config: &Config,
) -> Option<Listening> {
    let site = Arc::new(Site {
        broker: broker.clone(),
        stores: stores.to_vec(),
        identity: identity.clone(),
        sqs: Arc::new(Sqs::new(broker.clone(), config.disk_encrypted)),
        sqs_open: config.sqs_open,
        is_tls: config.http_tls,
        is_loopback: listener.as_ref().is_none_or(|listener| listener.addr.ip().is_loopback()),
        url: config.http_url.as_deref().map(sites::plain_url),
        first_id: rand::random(),
        ids: AtomicU64::new(0),
        uploads: uploads::Uploads::new(config.memory().requests()),
        scraping: Semaphore::new(1),
        reading: Arc::new(Semaphore::new(1)),
    });
    if let Some(node) = &broker.node {
        let weak = Arc::downgrade(&site);
        node.answer_relays_with(Box::new(move |request| Box::pin(answer_relayed(weak.clone(), request))));
        let site = site.clone();
        tokio::spawn(async move { site.broker.stopped().await });
    }
    let listener = listener?;
    let _ = broker.http_url.set(site.url.clone().unwrap_or_else(|| listener.url(config)));
    Some(listener.serve(site, config))
}

async fn answer_relayed(site: Weak<Site>, request: bytes::Bytes) -> Option<bytes::Bytes> {
    Some(site.upgrade()?.answer_as_leader(&Request::decode(request).ok()?).await.encode_to_vec().into())
}
