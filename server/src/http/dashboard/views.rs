//! The broker's answers as the dashboard's JSON.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use popq_protocol::{
    MessageId,
    wire::{self, KeyMode},
};
use serde_json::{Value, json};

use crate::{
    broker::Broker,
    engine::{Caller, Right},
    sqs,
};

const BODY_BYTES: usize = 4096;

/// As text, since a JSON number cannot hold it.
pub fn id(id: u64) -> String {
    MessageId::from_wire(id).to_string()
}

pub fn stats(stats: &wire::GroupStats, caller: &Caller) -> Value {
    json!({
        "topic": stats.topic,
        "group": stats.group,
        "ready": stats.ready,
        "unmatched": stats.unmatched,
        "blocked": stats.blocked,
        "in_flight": stats.in_flight,
        "retrying": stats.retrying,
        "scheduled": stats.scheduled,
        "held": stats.held,
        "dead": stats.dead,
        "sent": stats.sent,
        "popped": stats.popped,
        "acked": stats.acked,
        "failed": stats.failed,
        "revived": stats.revived,
        "skipped": stats.skipped,
        "expired": stats.expired,
        "damaged": stats.damaged,
        "waiting": stats.waiting,
        "paused": stats.paused,
        "max_in_flight": stats.max_in_flight,
        "oldest_ready_age_ms": stats.oldest_ready_age_ms,
        "topic_bytes": stats.topic_bytes,
        "holds_oldest": stats.holds_oldest,
        "stuck": stats.stuck,
        "may_read": caller.may(Right::Pop, &stats.topic),
        "may_manage": caller.may(Right::Manage, &stats.topic),
    })
}

pub fn settings(settings: &wire::GroupSettings) -> Value {
    let per_key = settings.per_key.unwrap_or_default();
    json!({
        "invisible_ms": settings.invisible_ms,
        "max_in_flight": settings.max_in_flight,
        "max_attempts": settings.max_attempts.filter(|&count| count > 0),
        "backoff_min_ms": settings.backoff_min_ms,
        "backoff_max_ms": settings.backoff_max_ms,
        "per_key": match per_key.mode() {
            KeyMode::Limited => per_key.limit.to_string(),
            mode => word(mode.as_str_name(), "KEY_MODE_"),
        },
        "once_for_ms": settings.once_for_ms,
        "tags": settings.tags.as_ref().map(|tags| &tags.names),
        "filter": settings.filter.as_ref().filter(|filter| !filter.is_empty()),
        "paused": settings.paused,
        "max_age_ms": settings.max_age_ms.filter(|&ms| ms > 0),
        "dead_letter_topic": settings.dead_letter_topic.as_ref().filter(|topic| !topic.is_empty()),
    })
}

pub fn worker(worker: &wire::WorkerInfo, broker: &Broker) -> Value {
    let lease = |lease: &wire::LeaseInfo| json!({"id": id(lease.id), "key": lease.key, "attempt": lease.attempt, "until_ms": lease.until_ms});
    json!({
        "client": worker.client,
        "connected": (!worker.client.starts_with(sqs::CLIENT_PREFIX)).then(|| broker.is_connected(&worker.client)),
        "waiting": worker.waiting,
        "in_flight": worker.in_flight,
        "leases": Vec::from_iter(worker.leases.iter().map(lease)),
    })
}

pub fn message(stored: wire::Stored) -> Value {
    let message = stored.message.unwrap_or_default();
    let text = str::from_utf8(&message.body).ok().map(|text| &text[..text.floor_char_boundary(BODY_BYTES)]);
    json!({
        "id": id(stored.id),
        "key": message.key,
        "tag": message.tag,
        "properties": message.properties,
        "priority": message.priority,
        "sent_at_ms": stored.sent_at_ms,
        "due_at_ms": stored.due_at_ms,
        "held": stored.held,
        "body": text,
        "body_base64": text.is_none().then(|| BASE64_STANDARD.encode(&message.body[..message.body.len().min(BODY_BYTES)])),
        "body_bytes": message.body.len(),
    })
}

pub fn whereabouts(of: &wire::Whereabouts) -> Value {
    json!({
        "group": of.group,
        "state": word(of.state().as_str_name(), "STATE_"),
        "reason": of.reason,
        "attempt": of.attempt,
        "until_ms": of.until_ms,
        "client": of.client,
        "error": of.error,
        "behind": of.behind.map(id),
    })
}

pub fn node(node: &wire::NodeStatus) -> Value {
    json!({"node": node.node, "addr": node.addr, "role": word(node.role().as_str_name(), "ROLE_"), "lag": node.lag})
}

fn word(constant: &str, prefix: &str) -> String {
    constant.trim_start_matches(prefix).to_lowercase()
}
