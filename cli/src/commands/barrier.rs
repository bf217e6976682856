//! `popq barrier`.

use popq_client::{BarrierInfo, Client};
use serde_json::{Value, json};

use crate::output::Output;

#[derive(clap::Subcommand)]
pub enum Barrier {
    /// Make a barrier, which `popq send --barrier` adds messages to; it also succeeds if it exists with these settings
    Create {
        #[command(flatten)]
        barrier: Name,
        /// The topic that gets one message, once the barrier is closed and all its messages have ended
        #[arg(long, value_name = "TOPIC2")]
        then: String,
        /// The group whose work it counts [default: default]
        #[arg(long, value_name = "G")]
        group: Option<String>,
    },
    /// Say that no more messages are to come
    Close(Name),
    /// Count a barrier's messages
    Show(Name),
    /// List a topic's barriers
    List { topic: String },
    /// Delete a barrier, which then never fires; its messages stay
    Delete(Name),
}

#[derive(clap::Args)]
pub struct Name {
    topic: String,
    name: String,
}

impl Barrier {
    pub async fn run(self, client: &Client, out: &mut Output) -> anyhow::Result<()> {
        let barriers = match self {
            Self::Create { barrier: Name { topic, name }, then, group } => {
                vec![client.create_barrier(&topic, &name, &then, group.as_deref()).await?]
            }
            Self::Close(Name { topic, name }) => vec![client.close_barrier(&topic, &name).await?],
            Self::Show(Name { topic, name }) => vec![client.barrier(&topic, &name).await?],
            Self::List { topic } => client.barriers(&topic).await?,
            Self::Delete(Name { topic, name }) => {
                let mut record = record(&client.delete_barrier(&topic, &name).await?);
                record["deleted"] = true.into();
                out.line(&record, || format!("deleted barrier {name} of topic {topic}"));
                return Ok(());
            }
        };
        out.table(&Vec::from_iter(barriers.iter().map(record)), &[]);
        if barriers.is_empty() {
            out.note("the topic has no barriers");
        }
        Ok(())
    }
}

fn record(of: &BarrierInfo) -> Value {
    json!({
        "topic": of.topic,
        "barrier": of.barrier,
        "group": of.group,
        "then": of.then,
        "closed": of.closed,
        "fired": of.fired,
        "pending": of.pending,
        "acked": of.acked,
        "dead": of.dead,
        "dropped": of.dropped,
        "skipped": of.skipped,
        "expired": of.expired,
    })
}
