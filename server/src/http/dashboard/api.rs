//! The dashboard's calls. Each is made with the rights of its token.

use popq_protocol::{
    MessageId,
    wire::{self, Code, PutMode, Refusal, request::Call},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{API, body, dead, views};
use crate::{
    broker::wall_ms,
    engine::Right,
    http::{Calls, Request},
};

const MOST_GROUPS: usize = 2000;
const MOST_KEYS: u32 = 10;
const MOST_FOUND: usize = 100;
/// How many pages of a look-up one request reads.
const MOST_PAGES: usize = 8;

#[derive(Deserialize)]
pub struct Chosen {
    pub topic: String,
    pub group: String,
    paused: Option<bool>,
    pub error: Option<String>,
    /// That of the list of dead letters that the page has shown.
    pub as_of: Option<u64>,
}

pub async fn answer(calls: &mut Calls, request: &Request) -> Result<Value, Refusal> {
    let missing = |name| Refusal::new(Code::Invalid, format!("`{name}` is missing"));
    let given = |name| request.parameter(name).ok_or_else(|| missing(name));
    match (&*request.method, request.path.strip_prefix(API).unwrap_or_default()) {
        ("GET", "overview") => overview(calls).await,
        ("GET", "group") => {
            let with_keys = request.parameter("keys").is_none_or(|keys| keys != "no");
            group(calls, given("topic")?, given("group")?, with_keys).await
        }
        ("GET", "dead") => dead::by_error(calls, given("topic")?, given("group")?).await,
        ("GET", "message") => message(calls, &given("id")?).await,
        ("GET", "find") => find(calls, given("topic")?, given("key")?).await,
        ("GET", "nodes") => nodes(calls).await,
        ("POST", "redrive") => dead::redrive(calls, body(request)?).await,
        ("POST", "sign-out") => {
            calls.call(Call::SignOut(wire::SignOut {})).await.map(|_: wire::Deleted| json!({}))
        }
        ("POST", "pause") => {
            let Chosen { topic, group, paused, .. } = body(request)?;
            let settings = Some(wire::GroupSettings {
                paused: Some(paused.ok_or_else(|| missing("paused"))?),
                ..Default::default()
            });
            let put = wire::PutGroup { topic, group, mode: PutMode::Set.into(), settings, from: None };
            calls.once(0, Call::PutGroup(put)).await.map(|_: wire::Groups| json!({}))
        }
        ("POST", "retry-now") => {
            let Chosen { topic, group, .. } = body(request)?;
            calls
                .once(0, Call::RetryNow(wire::RetryNow { topic, group }))
                .await
                .map(|_: wire::Groups| json!({}))
        }
        _ => Err(Refusal::new(Code::NotFound, "the dashboard has no such call")),
    }
}

async fn overview(calls: &mut Calls) -> Result<Value, Refusal> {
    let (groups, truncated) = calls.all_stats(MOST_GROUPS).await?;
    let caller = calls.caller();
    Ok(json!({
        "now_ms": wall_ms(),
        "version": env!("CARGO_PKG_VERSION"),
        "token": {"name": caller.token_name(), "admin": caller.is_admin()},
        "truncated": truncated,
        "groups": Vec::from_iter(groups.iter().map(|stats| views::stats(stats, caller))),
    }))
}

async fn group(calls: &mut Calls, topic: String, group: String, with_keys: bool) -> Result<Value, Refusal> {
    let stats = wire::Stats { topic: Some(topic.clone()), group: Some(group.clone()), after: None };
    let stats = calls.call::<wire::StatsPage>(Call::Stats(stats)).await?.groups.pop().unwrap_or_default();
    let groups =
        calls.call::<wire::Groups>(Call::ListGroups(wire::ListGroups { topic: topic.clone() })).await?.groups;
    let settings = groups.into_iter().find(|info| info.group == group).and_then(|info| info.settings);

    let may_read = calls.caller().may(Right::Pop, &topic);
    let (mut keys, mut cursor) =
        (Vec::new(), (may_read && with_keys && stats.blocked > 0).then(Default::default));
    for _ in 0..MOST_PAGES {
        let Some(from) = cursor.take() else { break };
        let deep =
            wire::DeepKeys { topic: topic.clone(), group: group.clone(), max: MOST_KEYS, cursor: from };
        let page: wire::KeyPage = calls.call(Call::DeepKeys(deep)).await?;
        keys.extend(page.keys);
        cursor = page.next;
    }
    keys.sort_by_key(|depth| std::cmp::Reverse(depth.blocked));
    keys.truncate(MOST_KEYS as usize);

    let workers = Call::Workers(wire::Workers { topic, group });
    let workers: wire::WorkerPage = if may_read { calls.call(workers).await? } else { Default::default() };
    Ok(json!({
        "now_ms": wall_ms(),
        "stats": views::stats(&stats, calls.caller()),
        "settings": views::settings(&settings.unwrap_or_default()),
        "keys": Vec::from_iter(keys.iter().map(|depth| json!({"key": depth.key, "blocked": depth.blocked}))),
        "keys_complete": cursor.is_none(),
        "workers_total": workers.total,
        "workers": Vec::from_iter(workers.workers.iter().map(|worker| views::worker(worker, &calls.broker))),
    }))
}

async fn message(calls: &mut Calls, id: &str) -> Result<Value, Refusal> {
    let id =
        id.trim().parse::<MessageId>().map_err(|error| Refusal::new(Code::Invalid, error.to_string()))?;
    let shown: wire::Shown = calls.call(Call::Show(wire::Show { id: id.to_wire() })).await?;
    Ok(json!({
        "now_ms": wall_ms(),
        "topic": shown.topic,
        "message": views::message(shown.stored.unwrap_or_default()),
        "groups": Vec::from_iter(shown.groups.iter().map(views::whereabouts)),
    }))
}

async fn find(calls: &mut Calls, topic: String, key: String) -> Result<Value, Refusal> {
    let (mut messages, mut is_complete) = (Vec::new(), true);
    for is_pending in [false, true] {
        let mut cursor = Some(Default::default());
        for _ in 0..MOST_PAGES {
            let Some(from) = cursor.take_if(|_| messages.len() < MOST_FOUND) else { break };
            let (topic, key, max) = (topic.clone(), Some(key.clone()), (MOST_FOUND - messages.len()) as u32);
            let find = wire::Find {
                topic,
                key,
                max,
                scheduled: is_pending,
                held: is_pending,
                cursor: from,
                ..Default::default()
            };
            let found: wire::Found = calls.call(Call::Find(find)).await?;
            messages.extend(found.messages.into_iter().map(views::message));
            cursor = found.next;
        }
        is_complete &= cursor.is_none();
    }
    Ok(json!({"complete": is_complete, "messages": messages}))
}

async fn nodes(calls: &mut Calls) -> Result<Value, Refusal> {
    let status = wire::Cluster { action: Some(wire::cluster::Action::Status(wire::ClusterStatus {})) };
    let nodes = match calls.call::<wire::Nodes>(Call::Cluster(status)).await {
        Err(refusal) if refusal.code() == Code::Invalid && calls.broker.node.is_none() => Vec::new(),
        status => status?.nodes,
    };
    Ok(json!({"nodes": Vec::from_iter(nodes.iter().map(views::node))}))
}
