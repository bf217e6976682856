//! `popq cancel`, `commit` and `reschedule`.

use std::time::{Duration, SystemTime};

use anyhow::bail;
use popq_client::{Client, Decided, Due, MessageId};
use serde_json::json;

use crate::{input, output::Output, values};

#[derive(clap::Args)]
pub struct Messages {
    /// Ids from `popq send`; - reads them from standard input, one a line
    #[arg(required_unless_present_any = ["topic", "key"], conflicts_with_all = ["topic", "key"], value_name = "ID")]
    ids: Vec<String>,
    /// With --key, in place of ids
    #[arg(long, value_name = "T", requires = "key")]
    topic: Option<String>,
    /// All of the topic's scheduled or held messages with this key
    #[arg(long, value_name = "K", requires = "topic")]
    key: Option<String>,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("when").required(true))]
pub struct Reschedule {
    #[command(flatten)]
    messages: Messages,
    /// They are due this long from now
    #[arg(long, group = "when", value_name = "DURATION", value_parser = values::duration, allow_hyphen_values = true)]
    delay: Option<Duration>,
    /// They are due at this time, like 2030-01-31T08:00:00Z, 2030-01-31T08:00[Europe/Berlin] or 2030-01-31; one in the past means now
    #[arg(long, group = "when", value_name = "TIME", value_parser = values::time)]
    at: Option<SystemTime>,
}

#[derive(Clone, Copy)]
pub enum Decision {
    Cancel,
    Commit,
    Reschedule(Due),
}

impl Reschedule {
    pub async fn run(self, client: &Client, out: &mut Output) -> anyhow::Result<()> {
        let due = self.at.map_or(self.delay.unwrap_or_default().into(), Due::from);
        self.messages.run(Decision::Reschedule(due), client, out).await
    }
}

impl Messages {
    pub async fn run(self, decision: Decision, client: &Client, out: &mut Output) -> anyhow::Result<()> {
        if let Some((topic, key)) = self.topic.zip(self.key) {
            let (ids, kind) = match decision {
                Decision::Cancel => (client.cancel_by_key(&topic, &key).await?, "scheduled or held"),
                Decision::Commit => (client.commit_by_key(&topic, &key).await?, "held"),
                Decision::Reschedule(due) => {
                    (client.reschedule_by_key(&topic, &key, due).await?, "scheduled or held")
                }
            };
            ids.iter().for_each(|&id| out.status("id", id, "ok"));
            if ids.is_empty() {
                out.record(&json!({"id": null, "status": "not_found"}));
                bail!("topic {topic:?} has no {kind} message with the key {key:?}");
            }
            return Ok(());
        }
        let (mut late, mut missing) = (0, 0);
        input::in_batches(&self.ids, async |ids: Vec<MessageId>| {
            let answers = match decision {
                Decision::Cancel => client.cancel(ids.clone()).await?,
                Decision::Commit => client.commit(ids.clone()).await?,
                Decision::Reschedule(due) => client.reschedule(ids.clone(), due).await?,
            };
            for (id, decided) in ids.into_iter().zip(answers) {
                let status = match decided {
                    Decided::Ok => "ok",
                    Decided::TooLate => "too_late",
                    _ => "not_found",
                };
                late += usize::from(status == "too_late");
                missing += usize::from(status == "not_found");
                out.status("id", id, status);
            }
            out.flush().map(drop)
        })
        .await?;
        match (late, missing) {
            (0, 0) => Ok(()),
            (_, 0) => bail!("{late} message(s) had already become ready"),
            (0, _) => bail!("{missing} message(s) were not found"),
            _ => bail!("{late} message(s) had already become ready, and {missing} were not found"),
        }
    }
}
