//! Cancelling, committing and rescheduling messages that are scheduled or held.

use popq_protocol::{
    MessageId, limits,
    wire::{self, Status, decide::Action, reply::Answer, request::Call},
};

use crate::{Client, Due, Error};

const CANCEL: Action = Action::Cancel(wire::Cancel { unless_committed: false });
pub const COMMIT: Action = Action::Commit(wire::Commit {});

/// The broker's answer to a cancel, commit or reschedule of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decided {
    /// It is done, by this call or an earlier one.
    Ok,
    /// The message has become ready. Nothing changed.
    TooLate,
    /// There is no such message, it was cancelled, or for a commit it was never held.
    NotFound,
}

impl Client {
    /// Cancels messages that are scheduled or held, and frees their dedup ids. `Ok` means that a
    /// message is never delivered. There is an answer for each id, in their order.
    pub async fn cancel(&self, ids: impl IntoIterator<Item = MessageId>) -> Result<Vec<Decided>, Error> {
        self.decide(ids.into_iter().collect(), CANCEL).await
    }

    /// Makes held messages ready, or scheduled if they are not yet due.
    pub async fn commit(&self, ids: impl IntoIterator<Item = MessageId>) -> Result<Vec<Decided>, Error> {
        self.decide(ids.into_iter().collect(), COMMIT).await
    }

    /// Gives scheduled or held messages a new due time. A held one stays held.
    pub async fn reschedule(
        &self,
        ids: impl IntoIterator<Item = MessageId>,
        due: impl Into<Due>,
    ) -> Result<Vec<Decided>, Error> {
        self.decide(ids.into_iter().collect(), Action::Reschedule(due.into().0)).await
    }

    /// [Cancels](Self::cancel) the topic's scheduled and held messages that have this key, and says which they were.
    pub async fn cancel_by_key(&self, topic: &str, key: &str) -> Result<Vec<MessageId>, Error> {
        self.decide_by_key(topic, key, CANCEL).await
    }

    /// [Commits](Self::commit) the topic's held messages that have this key, and says which they were.
    pub async fn commit_by_key(&self, topic: &str, key: &str) -> Result<Vec<MessageId>, Error> {
        self.decide_by_key(topic, key, COMMIT).await
    }

    /// [Reschedules](Self::reschedule) the topic's scheduled and held messages that have this key, and
    /// says which they were.
    pub async fn reschedule_by_key(
        &self,
        topic: &str,
        key: &str,
        due: impl Into<Due>,
    ) -> Result<Vec<MessageId>, Error> {
        self.decide_by_key(topic, key, Action::Reschedule(due.into().0)).await
    }

    pub(crate) async fn decide(&self, ids: Vec<MessageId>, action: Action) -> Result<Vec<Decided>, Error> {
        let mut all = Vec::with_capacity(ids.len());
        for ids in ids.chunks(limits::MAX_DECISIONS) {
            let request = wire::Decide {
                ids: ids.iter().map(|id| id.to_wire()).collect(),
                of_key: None,
                action: Some(action),
            };
            let decisions = self.decide_page(request, !all.is_empty()).await?.decisions;
            if decisions.len() != ids.len() {
                return Err(Error::unexpected_answer());
            }
            for decision in decisions {
                all.push(match decision.status() {
                    Status::Ok => Decided::Ok,
                    Status::TooLate => Decided::TooLate,
                    Status::NotFound => Decided::NotFound,
                    _ => return Err(Error::unexpected_answer()),
                });
            }
        }
        Ok(all)
    }

    async fn decide_by_key(&self, topic: &str, key: &str, action: Action) -> Result<Vec<MessageId>, Error> {
        let (mut all, mut next) = (Vec::new(), Some(0));
        while let Some(start) = next {
            let of_key = Some(wire::OfKey { topic: topic.into(), key: key.into(), start });
            let request = wire::Decide { ids: Vec::new(), of_key, action: Some(action) };
            let page = self.decide_page(request, !all.is_empty()).await?;
            let done = page.decisions.iter().filter(|decision| decision.status() == Status::Ok);
            all.extend(done.map(|decision| MessageId::from_wire(decision.id)));
            next = page.next;
        }
        Ok(all)
    }

    async fn decide_page(&self, request: wire::Decide, after_others: bool) -> Result<wire::Decided, Error> {
        match self.call(Call::Decide(request)).await.map_err(|error| error.or_applied(after_others))? {
            Answer::Decided(decided) => Ok(decided),
            _ => Err(Error::unexpected_answer()),
        }
    }
}
