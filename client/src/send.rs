//! Sending.

use std::{borrow::Cow, collections::BTreeSet};

use popq_protocol::{
    MessageId, limits,
    wire::{self, reply::Answer, request::Call},
};

use crate::{
    Client, Error, Message, Sent,
    coalesce::{Coalescable, Kind, Part, fitting},
    error::refused,
    link::Answered,
    time::now_ms,
    trace,
};

impl Client {
    /// Sends one message, and makes the topic if it is missing.
    ///
    /// Sends that overlap in time share requests, and may be stored in any order. If this future is
    /// dropped, the message may still be sent.
    pub async fn send(&self, topic: &str, message: impl Into<Message>) -> Result<Sent, Error> {
        Ok(self.send_all(topic, vec![message.into()]).await?[0])
    }

    /// Sends messages in their order, as [`send`](Self::send) does.
    ///
    /// If one is past a limit, none is sent. Up to 4,096 messages and nearly 16 MiB are stored whole
    /// or not at all. A larger batch takes several requests, each with its own timeout, and
    /// [`Error::sent`] tells how far a failed one got.
    pub async fn send_batch(
        &self,
        topic: &str,
        messages: impl IntoIterator<Item = impl Into<Message>>,
    ) -> Result<Vec<Sent>, Error> {
        self.send_all(topic, messages.into_iter().map(Into::into).collect()).await
    }

    /// Says whether the broker's limits allow a message, without sending it.
    pub async fn check(&self, message: &Message) -> Result<(), Error> {
        limits::message(&message.view(), self.0.link.session(self.deadline()).await?.max_body_bytes, now_ms())
            .map_err(refused)
    }

    async fn send_all(&self, topic: &str, mut messages: Vec<Message>) -> Result<Vec<Sent>, Error> {
        let _ = trace::CURRENT.try_with(|parent| {
            messages.iter_mut().for_each(|message| trace::pass_on(parent, message.labels_mut()))
        });
        let mut deadline = self.deadline();
        limits::name("topic", topic).map_err(refused)?;
        let max_body_bytes = self.0.link.session(deadline).await?.max_body_bytes;
        limits::messages(messages.iter().map(Message::view), max_body_bytes, now_ms()).map_err(refused)?;

        // A barrier that is closed fails a whole request, so only sends to the same barriers share one.
        let barriers =
            BTreeSet::from_iter(messages.iter().filter_map(|message| message.labels().barrier.as_deref()));
        let lane =
            barriers.into_iter().fold(Cow::from(topic), |lane, barrier| format!("{lane} {barrier}").into());
        let (mut sent, mut rest) = (Vec::new(), messages.into_iter());
        while rest.len() > 0 {
            let weights = rest.as_slice().iter().map(|message| message.view().weight());
            let (count, weight) = fitting(weights.map(|weight| (1, weight)));
            let messages = if count == rest.len() {
                std::mem::take(&mut rest).collect()
            } else {
                rest.by_ref().take(count).collect()
            };
            match self.coalesce(&lane, Part { request: Sending(messages), count, weight }, deadline).await {
                Ok(share) if sent.is_empty() && rest.len() == 0 => return Ok(share),
                Ok(share) => sent.extend(share),
                Err(error) => return Err(error.after_sending(sent)),
            }
            deadline = self.deadline();
        }
        Ok(sent)
    }
}

/// Messages for the topic that their lane's name begins with.
pub struct Sending(Vec<Message>);

impl Coalescable for Sending {
    type Share = Vec<Sent>;

    const KIND: Kind = Kind::Send;

    fn join(lane: &str, mut parts: Vec<Self>, count: usize) -> Call {
        let topic = lane.split_once(' ').map_or(lane, |(topic, _)| topic);
        let messages = Message::pack(parts.iter_mut().flat_map(|part| &mut part.0), count);
        Call::Send(wire::Send { topic: topic.into(), messages: Some(messages) })
    }

    fn divide(_: &Client, answered: Answered, counts: &[usize]) -> Result<Vec<Self::Share>, Error> {
        let Answer::Sent(wire::Sent { first_id, duplicates, replacements }) = answered.answer else {
            return Err(Error::unexpected_answer());
        };
        let (mut duplicates, mut replacements) =
            (duplicates.into_iter().peekable(), replacements.into_iter().peekable());
        let mut all = (0..).map(|index| {
            let first =
                duplicates.next_if(|duplicate| duplicate.index == index).map(|duplicate| duplicate.id);
            Sent {
                id: MessageId::from_wire(first.unwrap_or(first_id.wrapping_add(index.into()))),
                duplicate: first.is_some(),
                replaced: replacements.next_if(|of| of.index == index).map(|of| MessageId::from_wire(of.id)),
            }
        });
        Ok(counts.iter().map(|&count| all.by_ref().take(count).collect()).collect())
    }
}
