//! Ending messages that are not to run.

use popq_protocol::{
    MessageId, limits,
    wire::{self, reply::Answer, request::Call},
};

use crate::{Client, Error, GroupSettings};

/// A choice among one group's unfinished messages. A message is chosen if it meets every condition given, so with
/// none all are. Scheduled messages are among them, and held ones are not.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dropping {
    client: Client,
    request: wire::DropMessages,
    ids: Option<Vec<u64>>,
}

impl Client {
    /// The unfinished messages of `topic`, for the group `default`.
    pub fn drop_messages(&self, topic: impl Into<String>) -> Dropping {
        Dropping {
            client: self.clone(),
            request: wire::DropMessages { topic: topic.into(), ..Default::default() },
            ids: None,
        }
    }

    /// Counts the waiting messages that the group would deliver as it is, and would skip with the tags and the filter
    /// of `settings`.
    pub async fn would_skip(&self, topic: &str, group: &str, settings: GroupSettings) -> Result<u64, Error> {
        let new = self.preview_group(topic, group, settings).await?;
        if new.tags.is_empty() && new.filter.is_none() {
            return Ok(0);
        }
        let mut choice =
            self.drop_messages(topic).group(group).tags(new.tags).filter(new.filter.unwrap_or_default());
        choice.request.newly_unmatched = true;
        choice.dry_run(|_| {}).await
    }
}

impl Dropping {
    /// Chooses for another group.
    pub fn group(mut self, group: impl Into<String>) -> Self {
        self.request.group = Some(group.into());
        self
    }

    /// Only these messages. An empty list chooses none.
    pub fn ids(mut self, ids: impl IntoIterator<Item = MessageId>) -> Self {
        self.ids = Some(ids.into_iter().map(MessageId::to_wire).collect());
        self
    }

    /// Only those with this key.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.request.key = Some(key.into());
        self
    }

    /// Only those with one of these tags. An empty list is no condition.
    pub fn tags(mut self, tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.request.tags = tags.into_iter().map(Into::into).collect();
        self
    }

    /// Only those with this property.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.properties.insert(name.into(), value.into());
        self
    }

    /// Only those for which this [expression](GroupSettings::filter) is true. An empty one is no condition.
    pub fn filter(mut self, sql: impl Into<String>) -> Self {
        self.request.filter = sql.into();
        self
    }

    /// Drops the messages that were sent before this call, and says how many those were. The group never delivers them
    /// again. The worker of a running one learns at its next renewal that its lease is lost.
    ///
    /// It takes many requests, each of which is whole or nothing, and `progress` is given the ids of each.
    pub async fn run(mut self, progress: impl FnMut(&[MessageId])) -> Result<u64, Error> {
        self.pages(false, progress).await
    }

    /// Gives what [`run`](Self::run) would, and changes nothing.
    pub async fn dry_run(mut self, progress: impl FnMut(&[MessageId])) -> Result<u64, Error> {
        self.pages(true, progress).await
    }

    /// Counts the messages, and from now on leaves out all that are sent later. So a `run` that follows takes none that
    /// came after the count.
    pub async fn count_and_pin(&mut self) -> Result<u64, Error> {
        self.pages(true, |_| {}).await
    }

    async fn pages(&mut self, dry_run: bool, mut progress: impl FnMut(&[MessageId])) -> Result<u64, Error> {
        let batches = match &self.ids {
            Some(ids) => ids.chunks(limits::MAX_DROP_IDS).collect(),
            None => vec![&[][..]],
        };
        let mut count = 0;
        for ids in batches {
            let mut request = wire::DropMessages { ids: ids.to_vec(), dry_run, ..self.request.clone() };
            loop {
                let answer = self.client.call(Call::Drop(request.clone().into())).await;
                let answer = answer.map_err(|error| error.or_applied(count > 0 && !dry_run))?;
                let Answer::Dropped(page) = answer else { return Err(Error::unexpected_answer()) };
                count += page.ids.len() as u64;
                progress(&Vec::from_iter(page.ids.into_iter().map(MessageId::from_wire)));
                (request.cursor, self.request.cursor) = (page.next, page.start);
                if request.cursor.is_none() {
                    break;
                }
            }
        }
        Ok(count)
    }
}
