//! Making, listing, tagging, purging and deleting queues.

use popq_protocol::{
    DEFAULT_GROUP, limits, quoted,
    wire::{self, Code, PutMode, Status, decide, request::Call},
};
use serde_json::{Map, Value, json};

use super::{
    Context, Input,
    attributes::Change,
    error::{Error, Kind, invalid},
    input::missing,
    queue::{Queue, is_fifo},
};
use crate::{broker::wall_ms, engine::Right};

const MOST_NAME_CHARS: usize = 80;
const MOST_LISTED: u64 = 1000;
const MOST_TAGS: usize = 50;
/// How often a purge looks for delayed messages that have yet to become ready.
const MOST_PURGE_ROUNDS: usize = 10_000;
/// Of the notes that are tags.
const TAG: &str = "sqs.tag.";

impl Context<'_> {
    pub(super) async fn create_queue(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let name = input.required("QueueName")?;
        let stem = name.strip_suffix(".fifo").unwrap_or(name);
        if name.len() > MOST_NAME_CHARS
            || stem.is_empty()
            || !stem.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        {
            return Err(invalid(format!(
                "the name {} is not 1 to {MOST_NAME_CHARS} characters of A-Z a-z 0-9 _ - and perhaps .fifo",
                quoted(name)
            )));
        }
        let says_fifo = input
            .text_map("Attributes")?
            .iter()
            .any(|&(name, text)| name == "FifoQueue" && text.eq_ignore_ascii_case("true"));
        if says_fifo != is_fifo(name) {
            return Err(invalid("FifoQueue must be true if, and only if, the queue's name ends in .fifo"));
        }
        let url = json!({"QueueUrl": self.url(name)});
        let found = self.find(name).await?;
        if found.as_ref().is_none_or(|queue| queue.group.is_none()) {
            let (new, mode) = match found {
                None => (Change::for_new_queue(name), PutMode::Create),
                Some(_) => (Change::for_adopted_queue(name), PutMode::Adopt),
            };
            let mut new = self.read_attributes(name, input, new).await?;
            // The two protocols differ in its case.
            add_tags(
                &mut new,
                found.as_deref(),
                [input.text_map("tags")?, input.text_map("Tags")?].concat(),
            )?;
            match self.calls.once::<wire::Topics>(0, new.into_call(name, mode)).await {
                // The topic has had a group, or another request has made it meanwhile.
                Err(refusal) if refusal.code() == Code::Conflict => {}
                made => return Ok(made.map(|_| url)?),
            }
        }
        let (wanted, queue) =
            (self.read_attributes(name, input, Change::default()).await?, self.queue_named(name).await?);
        let fault = match queue.unlike_sqs() {
            Some(flags) if queue.group.is_none() => format!(
                "as a topic with no group `default`; to make that, run `popq group create {name} default {flags}`"
            ),
            Some(flags) => format!(
                "as a topic that does not deliver as SQS does; to make it, run `popq group set {name} default {flags}`"
            ),
            None if wanted.is_met_by(&queue) => return Ok(url),
            None => "with other attributes".into(),
        };
        Err(Kind::QueueNameExists.says(format!("queue {name:?} exists {fault}")))
    }

    /// Gives a topic that has never had a group its group `default`, with SQS's ways and not popq's.
    pub(super) async fn make_first_group(&mut self, queue: &Queue) -> Result<(), Error> {
        if queue.group.is_some() || queue.has_other_groups {
            return Ok(());
        }
        let adopt = Change::for_first_group(&queue.name).into_call(&queue.name, PutMode::Adopt);
        match self.calls.call::<wire::Topics>(adopt).await {
            Err(refusal) if refusal.code() != Code::Conflict => Err(refusal.into()),
            _ => Ok(()),
        }
    }

    pub(super) async fn get_queue_url(&mut self, input: Input<'_>) -> Result<Value, Error> {
        Ok(json!({"QueueUrl": self.url(&self.queue_named(input.required("QueueName")?).await?.name)}))
    }

    pub(super) async fn delete_queue(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let topic = self.queue(input).await?.name.clone();
        self.calls.once::<wire::Deleted>(0, Call::DeleteTopic(wire::DeleteTopic { topic })).await?;
        Ok(json!({}))
    }

    pub(super) async fn purge_queue(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let (queue, group) = (self.queue(input).await?, DEFAULT_GROUP.to_owned());
        self.calls.caller().needs(Right::Manage, &queue.name)?;
        let topic = queue.name.clone();
        // A new group that nobody pops would keep all that the topic gets from now on.
        if queue.group.is_none() && queue.has_other_groups {
            return Ok(json!({}));
        }
        self.make_first_group(&queue).await?;
        // First, since some may fall due meanwhile. They are the topic's, so other groups would lose them too.
        if !queue.has_other_groups {
            let until_ms = wall_ms() + 1;
            for _ in 0..MOST_PURGE_ROUNDS {
                if self.cancel_delayed(&topic, until_ms).await? {
                    break;
                }
            }
        }
        let seek = wire::Seek { topic, group, to: Some(wire::Position { at_ms: None }) };
        self.calls.once::<wire::Groups>(0, Call::Seek(seek)).await?;
        Ok(json!({}))
    }

    /// Says whether it could cancel all. A message that only waited behind others becomes ready instead,
    /// which the purge has to wait for.
    async fn cancel_delayed(&mut self, topic: &str, until_ms: u64) -> Result<bool, Error> {
        let (max, until_ms, mut has_all) = (limits::MAX_DECISIONS as u32, Some(until_ms), true);
        let mut find =
            wire::Find { topic: topic.into(), scheduled: true, max, until_ms, ..Default::default() };
        loop {
            let found: wire::Found = self.calls.call(Call::Find(find.clone())).await?;
            let ids = Vec::from_iter(found.messages.iter().map(|stored| stored.id));
            if !ids.is_empty() {
                let action = Some(decide::Action::Cancel(wire::Cancel::default()));
                let decided: wire::Decided =
                    self.calls.call(Call::Decide(wire::Decide { ids, of_key: None, action })).await?;
                has_all &= decided.decisions.iter().all(|decision| decision.status() != Status::TooLate);
            }
            let Some(cursor) = found.next else { return Ok(has_all) };
            find.cursor = cursor;
        }
    }

    pub(super) async fn list_queues(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let prefix = input.text("QueueNamePrefix")?.unwrap_or_default().into();
        let mut page =
            self.list(input, wire::ListTopics { prefix, ..Default::default() }, "QueueUrls").await?;
        page.retain(|_, urls| *urls != json!([]));
        Ok(page.into())
    }

    pub(super) async fn list_dead_letter_source_queues(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let dead_letter_topic = Some(self.queue(input).await?.name.clone());
        Ok(self
            .list(input, wire::ListTopics { dead_letter_topic, ..Default::default() }, "queueUrls")
            .await?
            .into())
    }

    async fn list(
        &mut self,
        input: Input<'_>,
        list: wire::ListTopics,
        field: &str,
    ) -> Result<Map<String, Value>, Error> {
        let (wanted, after) =
            (input.number("MaxResults", 1..=MOST_LISTED)?, input.text("NextToken")?.unwrap_or_default());
        let count = wanted.unwrap_or(MOST_LISTED) as usize;
        let list = wire::ListTopics { after: after.into(), max: count as u32 + 1, ..list };
        let topics = self.calls.call::<wire::Topics>(Call::ListTopics(list)).await?.topics;
        let mut page = Map::from_iter([(
            field.into(),
            topics.iter().take(count).map(|info| self.url(&info.topic)).collect(),
        )]);
        if wanted.is_some() && topics.len() > count {
            page.insert("NextToken".into(), topics[count - 1].topic.clone().into());
        }
        Ok(page)
    }

    pub(super) async fn tag_queue(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let (queue, tags, mut change) =
            (self.queue(input).await?, input.text_map("Tags")?, Change::default());
        if tags.is_empty() {
            return Err(missing("Tags"));
        }
        add_tags(&mut change, Some(&queue), tags)?;
        self.calls.once::<wire::Topics>(0, change.into_call(&queue.name, PutMode::Set)).await?;
        Ok(json!({}))
    }

    pub(super) async fn untag_queue(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let (queue, mut change) = (self.queue(input).await?, Change::default());
        change.topic.drop_notes = input.texts("TagKeys")?.iter().map(|key| format!("{TAG}{key}")).collect();
        self.calls.once::<wire::Topics>(0, change.into_call(&queue.name, PutMode::Set)).await?;
        Ok(json!({}))
    }

    pub(super) async fn list_queue_tags(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let queue = self.queue(input).await?;
        let tags = Map::from_iter(tags(&queue).map(|(key, text)| (key.into(), text.into())));
        Ok(if tags.is_empty() { json!({}) } else { json!({"Tags": tags}) })
    }
}

fn tags(queue: &Queue) -> impl Iterator<Item = (&str, &str)> {
    queue.notes.iter().filter_map(|(note, text)| Some((note.strip_prefix(TAG)?, &**text)))
}

fn add_tags(change: &mut Change, queue: Option<&Queue>, new: Vec<(&str, &str)>) -> Result<(), Error> {
    let all =
        std::collections::BTreeMap::from_iter(queue.into_iter().flat_map(tags).chain(new.iter().copied()));
    limits::at_most("the number of tags", all.len(), MOST_TAGS)?;
    for (key, text) in new {
        limits::one_to("a tag's key in characters", key.chars().count() as u64, 128)?;
        limits::at_most("a tag's value in characters", text.chars().count(), 256)?;
        change.topic.notes.insert(format!("{TAG}{key}"), text.into());
    }
    Ok(())
}
