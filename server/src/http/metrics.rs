//! `/metrics`, for Prometheus. `docs/monitoring.md` lists them.

use std::time::{Duration, UNIX_EPOCH};

use popq_protocol::wire::{Code, GroupStats, Refusal};
use prometheus::{
    Encoder, TextEncoder,
    core::Collector,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};

use super::{Calls, Request, Response, Site};
use crate::{
    broker::Token,
    cluster::Standing,
    engine::Tokens,
    store::{Committer, Readings, Rocks, Rows, StoreError},
};

/// The rest is wanted most when the engine is stuck.
const COUNTS_WITHIN: Duration = Duration::from_secs(5);
/// So is it when the disk hangs.
const READINGS_WITHIN: Duration = Duration::from_secs(2);
const MOST_GROUPS: usize = 20_000;

type Count = (&'static str, &'static str, fn(&GroupStats) -> f64);

const OF_TOPICS: [Count; 4] = [
    ("sent_total", "Messages that have become ready.", |stats| stats.sent as f64),
    ("scheduled_messages", "Messages that are not yet due.", |stats| stats.scheduled as f64),
    ("held_messages", "Messages that wait for a commit.", |stats| stats.held as f64),
    ("size_bytes", "The size of its messages, as max_bytes counts it.", |stats| stats.topic_bytes as f64),
];

const OF_GROUPS: [Count; 17] = [
    ("ready_messages", "Messages that a pop could take.", |stats| stats.ready as f64),
    ("unmatched_messages", "Messages that its filter will pass over.", |stats| stats.unmatched as f64),
    ("stuck", "1 if the broker fails at some of its background work.", |stats| stats.stuck.is_some().into()),
    ("blocked_messages", "Messages behind a busy key.", |stats| stats.blocked as f64),
    ("in_flight_messages", "Leases that are held.", |stats| stats.in_flight as f64),
    ("retrying_messages", "Messages that wait for their next attempt.", |stats| stats.retrying as f64),
    ("dead_messages", "Dead letters.", |stats| stats.dead as f64),
    ("waiting_pops", "Pops that wait for a message.", |stats| stats.waiting as f64),
    ("paused", "1 if it is paused.", |stats| stats.paused.into()),
    ("oldest_ready_age_seconds", "How long the oldest ready message has been ready.", |stats| {
        stats.oldest_ready_age_ms() as f64 / 1000.0
    }),
    ("popped_total", "Leases that were given.", |stats| stats.popped as f64),
    ("acked_total", "Messages that were acked.", |stats| stats.acked as f64),
    ("failed_total", "Nacks and rejects.", |stats| stats.failed as f64),
    ("revived_total", "Leases that were lost by running out.", |stats| stats.revived as f64),
    ("skipped_total", "Messages that a filter, a done key or a seek passed over.", |stats| {
        stats.skipped as f64
    }),
    ("expired_total", "Messages that were past their ttl or the group's max_age.", |stats| {
        stats.expired as f64
    }),
    ("damaged_total", "Messages that could not be read.", |stats| stats.damaged as f64),
];

#[derive(Default)]
struct Families(Vec<MetricFamily>);

impl Site {
    pub(super) async fn metrics(&self, request: &Request) -> Response {
        match self.scrape(request).await {
            Ok(Families(families)) => {
                let (encoder, mut text) = (TextEncoder::new(), Vec::new());
                match encoder.encode(&families, &mut text) {
                    Ok(()) => Response::new(200, encoder.format_type(), text),
                    Err(error) => Response::text(500, &error.to_string()),
                }
            }
            Err(refusal) => Response::text(Response::status_of(&refusal), &refusal.message)
                .with("www-authenticate", "Bearer"),
        }
    }

    async fn scrape(&self, request: &Request) -> Result<Families, Refusal> {
        let tokens = self.tokens().await;
        let token = self.scraper(request, &tokens)?;
        let mut families = Families::default();
        families.one(
            "popq_tokens_unconfirmed",
            "Tokens that wait for `popq token confirm` after a restore.",
            tokens.unconfirmed().count() as f64,
        );
        // Any refusal of the token would tell as much, and an alert can fire on this.
        if token.as_ref().is_some_and(|token| token.unconfirmed) {
            return Ok(families);
        }
        let _turn = self.scraping.acquire().await;
        families.add("popq_build_info", "Always 1.", [([("version", env!("CARGO_PKG_VERSION"))], 1.0)]);
        families.one(
            "popq_ready",
            "1 if this node serves, or reaches a leader that does.",
            self.check_readiness().await.is_ok().into(),
        );
        families.one(
            "popq_disk_failing",
            "1 while its disk fails or hangs.",
            self.broker.disk_fault.borrow().is_some().into(),
        );
        let expiry =
            self.identity.certificate_validity().and_then(|valid| valid.end.duration_since(UNIX_EPOCH).ok());
        families.add(
            "popq_certificate_expiry_timestamp_seconds",
            "When the certificate that clients are shown expires.",
            expiry.map(|since| ([], since.as_secs_f64())),
        );
        families.one("popq_connections", "QUIC connections of clients.", self.broker.connections() as f64);
        let meters = &self.broker.meters;
        let synced = self.stores.last().map(|store| store.sync_times.collect()).unwrap_or_default();
        families.0.extend(
            [
                meters.commit.collect(),
                synced,
                meters.send_to_pop.collect(),
                meters.lease_lost.collect(),
                meters.failed_chores.collect(),
            ]
            .concat(),
        );

        let stores = self.stores.clone();
        if let Some((readings, room_bytes)) = self.read_disk(move || read(&stores)).await {
            families.of_stores(&readings, room_bytes);
        }
        if let Some(node) = &self.broker.node {
            families.of_node(&node.standing());
        }
        let mut calls = Calls::new(&self.broker, self.broker.request_session(token, None, "metrics"), 0);
        if self.broker.is_serving() {
            let counts = tokio::time::timeout(COUNTS_WITHIN, calls.all_stats(MOST_GROUPS)).await;
            let (groups, lacks_some) = counts.ok().and_then(Result::ok).unwrap_or((Vec::new(), true));
            families.one(
                "popq_counts_complete",
                "0 if topics or groups are missing here.",
                (!lacks_some).into(),
            );
            families.of_groups(&groups);
        }
        Ok(families)
    }

    /// `None` if it fails or takes long. While one read hangs, no other is begun.
    async fn read_disk<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
    ) -> Option<T> {
        let reading = async {
            let turn = self.reading.clone().acquire_owned().await.ok()?;
            tokio::task::spawn_blocking(move || (read(), turn).0).await.ok()?.ok()
        };
        tokio::time::timeout(READINGS_WITHIN, reading).await.ok()?
    }

    /// Only an engine keeps them up to date in memory.
    async fn tokens(&self) -> Tokens {
        if self.broker.is_serving() {
            return self.broker.access.tokens();
        }
        let rows = Rows::new(self.stores[0].clone());
        self.read_disk(move || Tokens::stored(&rows)).await.unwrap_or_default()
    }

    fn scraper(&self, request: &Request, tokens: &Tokens) -> Result<Token, Refusal> {
        let secret = match request.bearer() {
            Some(secret) => secret,
            // With `http_url`, a proxy may bring anybody here.
            None if self.is_loopback && self.url.is_none() => return Ok(None),
            None => {
                return Err(Refusal::new(
                    Code::Unauthenticated,
                    "beyond loopback or with http_url, send `Authorization: Bearer TOKEN`",
                ));
            }
        };
        self.broker.access.by_secret(tokens, secret)
    }
}

fn read(stores: &[std::sync::Arc<Rocks>]) -> Result<(Vec<Readings>, u64), StoreError> {
    Ok((
        stores.iter().map(|store| store.readings()).collect::<Result<_, _>>()?,
        stores[0].space()?.room_bytes,
    ))
}

impl Families {
    fn of_stores(&mut self, readings: &[Readings], room_bytes: u64) {
        let sum = |part: fn(&Readings) -> f64| readings.iter().map(part).sum::<f64>();
        self.one("popq_disk_room_bytes", "What sends may still add to the disk.", room_bytes as f64);
        self.one(
            "popq_rocksdb_size_bytes",
            "The size of its tables, blob files and memtables.",
            sum(|of| of.bytes as f64),
        );
        self.one(
            "popq_rocksdb_pending_compaction_bytes",
            "What compactions have yet to rewrite.",
            sum(|of| of.pending_compaction_bytes as f64),
        );
        self.one(
            "popq_rocksdb_write_stalled",
            "1 while it slows or stops writes.",
            sum(|of| of.is_stalled.into()).min(1.0),
        );
        self.one(
            "popq_rocksdb_stall_seconds_total",
            "Time that writes were held up.",
            sum(|of| of.stalled_seconds),
        );
        self.one(
            "popq_rocksdb_background_errors_total",
            "Flushes and compactions that failed.",
            sum(|of| of.background_errors as f64),
        );
    }

    fn of_node(&mut self, Standing { role, term, members }: &Standing) {
        let roles = ["leader", "follower", "candidate", "learner"]
            .map(|each| ([("role", each)], (each == *role).into()));
        self.add("popq_raft_role", "1 for the role that this node has.", roles);
        self.one("popq_raft_term", "It grows with every election.", *term as f64);
        let members = Vec::from_iter(
            members
                .iter()
                .map(|&(id, lag, is_in_reach)| (id.to_string(), lag as f64, f64::from(is_in_reach))),
        );
        self.add(
            "popq_raft_lag_entries",
            "Entries of the leader's log that a node lacks.",
            members.iter().map(|(id, lag, _)| ([("node", &**id)], *lag)),
        );
        self.add(
            "popq_raft_node_reachable",
            "1 if the leader hears from a node.",
            members.iter().map(|(id, _, heard)| ([("node", &**id)], *heard)),
        );
    }

    /// A topic without groups has its ready messages under the group "".
    fn of_groups(&mut self, groups: &[GroupStats]) {
        for (name, help, count) in OF_TOPICS {
            let topics = groups
                .chunk_by(|a, b| a.topic == b.topic)
                .map(|of| ([("topic", &*of[0].topic)], count(&of[0])));
            self.add(&format!("popq_topic_{name}"), help, topics);
        }
        for (name, help, count) in OF_GROUPS {
            let series = groups.iter().map(|of| ([("topic", &*of.topic), ("group", of.group())], count(of)));
            self.add(&format!("popq_group_{name}"), help, series);
        }
    }

    fn one(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, [([], value)]);
    }

    /// It is a counter if its name ends in `_total`.
    fn add<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = ([(&'a str, &'a str); N], f64)>,
    ) {
        let is_counter = name.ends_with("_total");
        let label = |(name, value): (&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let metric = |(labels, value): ([_; N], f64)| {
            let (mut metric, mut counter, mut gauge) =
                (Metric::default(), Counter::default(), Gauge::default());
            metric.set_label(labels.map(label).into());
            counter.set_value(value);
            gauge.set_value(value);
            if is_counter {
                metric.set_counter(counter)
            } else {
                metric.set_gauge(gauge)
            }
            metric
        };
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
        family.set_metric(series.into_iter().map(metric).collect());
        self.0.extend((!family.get_metric().is_empty()).then_some(family));
    }
}
