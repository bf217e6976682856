//! Hints at names that look mistyped.

use std::io::Write;

use clap::ArgMatches;
use popq_client::{Client, ErrorKind};

/// The topic and group that a command names.
pub struct Names {
    topic: Option<String>,
    group: Option<String>,
    /// Whether it makes a topic that is missing, in passing.
    makes_topic: bool,
}

/// An error, and the name that was probably meant.
#[derive(Debug)]
pub struct Slip {
    pub error: anyhow::Error,
    pub hint: String,
}

impl Names {
    pub fn of(matches: &ArgMatches) -> Self {
        let (command, arguments) = matches.subcommand().unwrap_or(("", matches));
        let (deed, arguments) = arguments.subcommand().unwrap_or(("", arguments));
        let given = |id: &str| arguments.try_get_one::<String>(id).ok().flatten().cloned();
        Self {
            topic: given(if command == "topic" { "name" } else { "topic" }),
            group: given(if command == "group" { "name" } else { "group" }),
            makes_topic: matches!(
                (command, deed),
                ("send" | "pop" | "work", _) | ("group" | "barrier", "create") | ("schedule", "set")
            ),
        }
    }

    /// Runs the command. A slip that makes a new topic is no error, so people are told of it beforehand.
    pub async fn watch_over(
        &self,
        client: &Client,
        is_for_a_program: bool,
        command: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        if self.makes_topic
            && !is_for_a_program
            && let Some((topic, meant)) = self.topic.as_ref().zip(self.meant_topic(client).await)
        {
            let _ = writeln!(std::io::stderr(), "note: topic {topic:?} is new; did you mean {meant:?}?");
        }
        let Err(error) = command.await else { return Ok(()) };
        if error.downcast_ref::<popq_client::Error>().is_none_or(|error| error.kind() != ErrorKind::NotFound)
        {
            return Err(error);
        }
        let hint = match self.meant_topic(client).await {
            Some(topic) => format!("did you mean topic {topic:?}?"),
            None => match self.meant_group(client).await {
                Some(group) => format!("did you mean group {group:?}?"),
                None => return Err(error),
            },
        };
        Err(Slip { error, hint }.into())
    }

    async fn meant_topic(&self, client: &Client) -> Option<String> {
        let topic = self.topic.as_ref()?;
        meant(topic, client.topics().await.ok()?.into_iter().map(|info| info.topic))
    }

    async fn meant_group(&self, client: &Client) -> Option<String> {
        let (topic, group) = self.topic.as_ref().zip(self.group.as_ref())?;
        meant(group, client.groups(topic).await.ok()?.into_iter().map(|info| info.group))
    }
}

/// The nearest name, unless the one typed exists. Names that differ only in numbers are a series.
fn meant(typed: &str, names: impl Iterator<Item = String>) -> Option<String> {
    let letters = |name: &str| name.replace(|c: char| c.is_ascii_digit(), "");
    let distance = |name: &str| strsim::osa_distance(&typed.to_lowercase(), &name.to_lowercase());
    let candidates = names.filter(|name| name == typed || letters(name) != letters(typed));
    let nearest = candidates.min_by_key(|name| (name != typed, distance(name)))?;
    (nearest != typed && distance(&nearest) <= (typed.len() / 4).min(2)).then_some(nearest)
}

impl std::fmt::Display for Slip {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#}", self.error)
    }
}

impl std::error::Error for Slip {}

#[test]
fn only_a_near_miss_gets_a_hint() {
    let hint = |typed| meant(typed, ["emails", "Emails2", "jobs-1", "a"].map(String::from).into_iter());
    for typed in ["emials", "email", "EMAILS"] {
        assert_eq!(hint(typed).as_deref(), Some("emails"), "{typed}");
    }
    assert_eq!(["emails", "jobs-2", "b", "orders"].map(hint), [const { None }; 4]);
}
