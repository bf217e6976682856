//! `popq export` and `popq apply`: topics, groups and schedules as a TOML file.

mod read;
mod write;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Context;
use popq_client::{Client, Error};
use read::{Item, Wanted};
use serde_json::json;
use toml::{Table, Value};

use crate::{confirm, input::Source, output::Output, values};

#[derive(clap::Args)]
pub struct Export {
    /// [default: every topic]
    #[arg(value_name = "TOPIC")]
    topics: Vec<String>,
}

#[derive(clap::Args)]
pub struct Apply {
    /// A file as `popq export` writes it; - is standard input. What it leaves out stays as it is
    #[arg(value_parser = values::path())]
    file: PathBuf,
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before a new filter skips waiting messages
    #[arg(long)]
    yes: bool,
}

impl Export {
    pub async fn run(self, client: &Client, out: &mut Output) -> anyhow::Result<()> {
        let mut topics = client.topics().await?;
        if let Some(missing) = self.topics.iter().find(|name| topics.iter().all(|info| info.topic != **name))
        {
            anyhow::bail!("there is no topic {missing:?}");
        }
        topics.retain(|info| self.topics.is_empty() || self.topics.contains(&info.topic));
        let mut all = Table::new();
        for info in topics {
            let (mut table, name) = (write::topic(&info), &info.topic);
            let groups = Table::from_iter(
                client.groups(name).await?.iter().map(|of| (of.group.clone(), write::group(of).into())),
            );
            let schedules = client.schedules(Some(name)).await?;
            let schedules: Result<Table, anyhow::Error> =
                schedules.iter().map(|of| Ok((of.name.clone(), write::schedule(of)?.into()))).collect();
            let parts = [("groups", groups), ("schedules", schedules?)]
                .into_iter()
                .filter(|(_, part)| !part.is_empty());
            table.extend(parts.map(|(kind, part)| (kind.to_owned(), Value::from(part))));
            all.insert(info.topic, table.into());
        }
        let file = Table::from_iter([("topics".to_owned(), all.into())]);
        match out.is_json() {
            true => out.record(&json!(file)),
            false => out.verbatim(toml::to_string(&file)?.trim_end()),
        }
        Ok(())
    }
}

impl Apply {
    /// The broker checks every change before any is made, so a mistake in the file changes nothing.
    pub async fn run(self, client: &Client, out: &mut Output) -> anyhow::Result<()> {
        let source = Source::new(&self.file);
        let items = read::items(&source.text()?).with_context(|| format!("cannot use {source}"))?;
        let (present, mut changes, mut skipped) = (present(client, &items).await?, Vec::new(), Vec::new());
        for item in &items {
            let old = present.get(&(item.kind(), item.name()));
            let (new, skips) =
                preview(client, item, old).await.with_context(|| format!("nothing was changed: {item}"))?;
            let said =
                if skips > 0 { format!("; that skips {skips} waiting message(s)") } else { String::new() };
            changes.extend(change(old, &new).map(|change| (item, change + &said)));
            skipped.extend((skips > 0).then(|| format!("{item} skip {skips} waiting message(s)")));
        }
        if !skipped.is_empty() && !self.dry_run && !self.yes && confirm::is_watched() {
            confirm::ask_meanwhile(format!("have {}", skipped.join(", and "))).await?;
        }
        for (item, change) in &changes {
            if !self.dry_run {
                apply(client, item).await.with_context(|| {
                    format!("stopped at {item}; applying the file again goes on from there")
                })?;
            }
            out.line(&json!({"kind": item.kind(), "name": item.name(), "change": change}), || {
                format!("{item}: {change}")
            });
        }
        out.flush()?;
        out.note(&format!("{} change(s){}", changes.len(), if self.dry_run { " would be made" } else { "" }));
        Ok(())
    }
}

/// Gives the settings that the broker has for the file's topics, by kind and name.
async fn present(client: &Client, items: &[Item]) -> anyhow::Result<BTreeMap<(&'static str, String), Table>> {
    let (topics, mut present) = (client.topics().await?, BTreeMap::new());
    let named = std::collections::BTreeSet::from_iter(items.iter().map(|item| &item.topic));
    for info in topics.iter().filter(|info| named.contains(&info.topic)) {
        let topic = &info.topic;
        present.insert(("topic", topic.clone()), write::topic(info));
        for group in client.groups(topic).await? {
            present.insert(("group", format!("{topic}/{}", group.group)), write::group(&group));
        }
        for schedule in client.schedules(Some(topic)).await? {
            present.insert(("schedule", format!("{topic}/{}", schedule.name)), write::schedule(&schedule)?);
        }
    }
    Ok(present)
}

/// Gives the settings that the item would have, and how many waiting messages its new filter would skip.
async fn preview(
    client: &Client,
    Item { topic, wanted }: &Item,
    old: Option<&Table>,
) -> anyhow::Result<(Table, u64)> {
    Ok(match wanted {
        Wanted::Topic(settings) => (write::topic(&client.preview_topic(topic, settings.clone()).await?), 0),
        Wanted::Group(name, settings) => {
            let new = write::group(&client.preview_group(topic, name, settings.clone()).await?);
            let is_refiltered =
                old.is_some_and(|old| ["tags", "filter"].iter().any(|name| old.get(*name) != new.get(*name)));
            (new, if is_refiltered { client.would_skip(topic, name, settings.clone()).await? } else { 0 })
        }
        Wanted::Schedule(name, schedule, message) => (
            write::schedule(&client.preview_schedule(topic, name, schedule.clone(), message.clone()).await?)?,
            0,
        ),
    })
}

async fn apply(client: &Client, Item { topic, wanted }: &Item) -> Result<(), Error> {
    match wanted {
        Wanted::Topic(settings) => client.declare_topic(topic, settings.clone()).await.map(drop),
        Wanted::Group(name, settings) => client.declare_group(topic, name, settings.clone()).await.map(drop),
        Wanted::Schedule(name, schedule, message) => {
            client.set_schedule(topic, name, schedule.clone(), message.clone()).await.map(drop)
        }
    }
}

/// Says for people how the settings differ, if they do.
fn change(old: Option<&Table>, new: &Table) -> Option<String> {
    let Some(old) = old else { return Some("created".into()) };
    let names = std::collections::BTreeSet::from_iter(old.keys().chain(new.keys()));
    let show = |value: Option<&Value>| value.map_or("none".into(), |value| json!(value).to_string());
    let said = names.into_iter().filter(|&name| old.get(name) != new.get(name)).map(|name| {
        match name.starts_with("body") {
            true => format!("{name} changed"),
            false => format!("{name}: {} -> {}", show(old.get(name)), show(new.get(name))),
        }
    });
    Some(Vec::from_iter(said).join(", ")).filter(|said| !said.is_empty())
}
