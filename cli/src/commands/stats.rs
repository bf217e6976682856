//! `popq stats`.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use popq_client::{Client, GroupStats};
use serde_json::{Value, json};

use crate::{output::Output, values};

const DEEPEST_KEYS: usize = 20;

#[derive(clap::Args)]
pub struct Stats {
    /// [default: every topic]
    topic: Option<String>,
    /// Only groups of this name
    #[arg(long, value_name = "G")]
    group: Option<String>,
    /// List each group's keys instead: those that are paused, then those with the greatest backlog or most leases
    #[arg(long)]
    keys: bool,
    /// Print them again and again, this often, until it is interrupted [default: 1s]
    #[arg(long, value_name = "INTERVAL", num_args = 0..=1, default_missing_value = "1s", value_parser = interval)]
    watch: Option<Duration>,
}

impl Stats {
    pub async fn run(self, client: &Client, out: &mut Output) -> anyhow::Result<()> {
        let count = async || client.stats(self.topic.as_deref(), self.group.as_deref()).await;
        let mut groups = count().await?;
        let Some(every) = self.watch else { return self.print(client, &groups, Vec::new(), out).await };
        let (mut rates, mut counted_at) = (Vec::new(), Instant::now());
        loop {
            out.new_screen();
            self.print(client, &groups, rates, out).await?;
            if !out.flush()? {
                return Ok(());
            }
            tokio::time::sleep(every).await;
            let before = std::mem::replace(&mut groups, count().await?);
            rates = ack_rates(&before, &groups, std::mem::replace(&mut counted_at, Instant::now()).elapsed());
        }
    }

    async fn print(
        &self,
        client: &Client,
        groups: &[GroupStats],
        rates: Vec<Option<u64>>,
        out: &mut Output,
    ) -> anyhow::Result<()> {
        if self.keys {
            return deepest_keys(client, groups, out).await;
        }
        let mut records: Vec<_> = groups.iter().map(record).collect();
        for (index, record) in records.iter_mut().enumerate().filter(|_| self.watch.is_some()) {
            record["acked_per_s"] = rates.get(index).copied().flatten().into();
        }
        // People see these only when there is something to see.
        let mut hidden = vec![
            "unmatched",
            "blocked",
            "key_limited",
            "key_paused",
            "paused_keys",
            "at_rate",
            "retrying",
            "scheduled",
            "held",
            "dead",
            "skipped",
            "expired",
            "dropped",
            "damaged",
            "paused",
            "holds_oldest",
        ];
        hidden.retain(|field| records.iter().all(|record| record[field] == 0 || record[field] == false));
        hidden.push("stuck");
        out.table(&records, &hidden);
        for (of, stuck) in groups
            .iter()
            .filter_map(|of| Some((of, of.stuck.as_ref()?)))
            .filter(|_| !out.is_json())
            .collect::<Vec<_>>()
        {
            let group = of.group.as_ref().map(|group| format!("group {group:?} of ")).unwrap_or_default();
            out.line(&Value::Null, || format!("{group}topic {:?} is stuck: {stuck}", of.topic));
        }
        if records.is_empty() {
            out.note("there is nothing to count");
        }
        Ok(())
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(values::duration(text)?)
        .filter(|every| every.as_millis() >= 10)
        .ok_or_else(|| "it must be at least 10ms".into())
}

/// Gives a rate for each line of `now`.
fn ack_rates(before: &[GroupStats], now: &[GroupStats], between: Duration) -> Vec<Option<u64>> {
    let before: HashMap<_, _> = before.iter().map(|of| ((&of.topic, &of.group), of.acked)).collect();
    let acked = now.iter().map(|of| of.acked.checked_sub(*before.get(&(&of.topic, &of.group))?));
    acked.map(|acked| Some((acked? as f64 / between.as_secs_f64()).round() as u64)).collect()
}

async fn deepest_keys(client: &Client, groups: &[GroupStats], out: &mut Output) -> anyhow::Result<()> {
    let mut records = Vec::new();
    for GroupStats { topic, group, .. } in
        groups.iter().filter(|of| of.ready + of.blocked + of.in_flight + of.paused_keys > 0)
    {
        let Some(group) = group else { continue };
        for key in client.deepest_keys(topic, group, DEEPEST_KEYS).await? {
            records.push(json!({
                "topic": topic,
                "group": group,
                "key": key.key,
                "in_flight": key.in_flight,
                "backlog": key.backlog,
                "blocked": key.blocked,
                "at_rate": key.at_rate,
                "paused": key.paused,
                "paused_until": key.paused_until.and_then(values::timestamp),
            }));
        }
    }
    let mut hidden = vec!["at_rate", "paused"];
    hidden.retain(|field| records.iter().all(|record| record[field] == false));
    out.table(&records, &hidden);
    if records.is_empty() {
        out.note(&match groups.iter().map(|of| of.ready).sum::<u64>() {
            0 => "no key has a lease, a backlog or a pause".into(),
            ready => format!("no key has a lease or a pause; {ready} ready message(s) count for their keys only once a pop has reached them"),
        });
    }
    Ok(())
}

fn record(stats: &GroupStats) -> Value {
    json!({
        "topic": stats.topic,
        "group": stats.group,
        "ready": stats.ready,
        "unmatched": stats.unmatched,
        "blocked": stats.blocked,
        "key_limited": stats.key_limited,
        "key_paused": stats.key_paused,
        "paused_keys": stats.paused_keys,
        "at_rate": stats.at_rate,
        "in_flight": stats.in_flight,
        "retrying": stats.retrying,
        "scheduled": stats.scheduled,
        "held": stats.held,
        "dead": stats.dead,
        "acked": stats.acked,
        "skipped": stats.skipped,
        "expired": stats.expired,
        "dropped": stats.dropped,
        "damaged": stats.damaged,
        "revived": stats.revived,
        "waiting": stats.waiting,
        "paused": stats.paused,
        "oldest_ready_age_ms": stats.oldest_ready_age.map(values::millis),
        "topic_bytes": stats.topic_bytes,
        "holds_oldest": stats.holds_oldest,
        "stuck": stats.stuck,
    })
}
