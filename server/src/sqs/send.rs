//! `SendMessage` and its batch.

use popq_protocol::{
    limits,
    wire::{self, due::When, request::Call},
};
use serde_json::{Value, json};

use super::{
    Context, Input,
    attributes::{DELAY, MOST_BYTES},
    batch::Batch,
    error::{Error, Kind, invalid},
    input::missing,
    message::{self, Attributes, is_allowed, md5, without_nulls},
    queue::Queue,
    signature::sha256,
};
use crate::broker::wall_ms;

/// A message that is checked, and what is said of it once it is stored.
struct Outgoing {
    message: wire::Message,
    bytes: usize,
    digests: Value,
}

impl Context<'_> {
    pub(super) async fn send_message(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let queue = self.queue(input).await?;
        let outgoing = self.outgoing(&queue, input)?;
        self.send(&queue, vec![Ok(outgoing)]).await?.remove(0)
    }

    pub(super) async fn send_message_batch(&mut self, input: Input<'_>) -> Result<Value, Error> {
        let (queue, batch) = (self.queue(input).await?, Batch::read(input)?);
        if queue.is_fifo() {
            // Storing the others would leave a gap in their order.
            batch.entries.iter().try_for_each(|&entry| check_fifo_labels(&queue, entry))?;
        }
        let entries = Vec::from_iter(batch.entries.iter().map(|&entry| self.outgoing(&queue, entry)));
        let bytes: usize = entries.iter().flatten().map(|outgoing| outgoing.bytes).sum();
        if bytes as u64 > MOST_BYTES {
            return Err(Kind::BatchRequestTooLong
                .says(format!("the batch has {bytes} bytes; the limit is {MOST_BYTES}")));
        }
        Ok(batch.result(self.send(&queue, entries).await?))
    }

    /// Those that have passed their checks are stored together.
    async fn send(
        &mut self,
        queue: &Queue,
        mut entries: Vec<Result<Outgoing, Error>>,
    ) -> Result<Vec<Result<Value, Error>>, Error> {
        let messages = entries.iter_mut().flatten().map(|outgoing| std::mem::take(&mut outgoing.message));
        let send = wire::Send::new(&queue.name, messages);
        let sent: wire::Sent = self.calls.once(0, Call::Send(send)).await?;
        for (index, Outgoing { digests, .. }) in (0..).zip(entries.iter_mut().flatten()) {
            let first = sent.duplicates.iter().find(|duplicate| duplicate.index == index);
            let id = first.map_or(sent.first_id + u64::from(index), |duplicate| duplicate.id);
            digests["MessageId"] = message::id_text(id).into();
            digests["SequenceNumber"] = queue.is_fifo().then(|| id.to_string()).into();
        }
        Ok(entries.into_iter().map(|entry| Ok(without_nulls(entry?.digests))).collect())
    }

    fn outgoing(&self, queue: &Queue, input: Input) -> Result<Outgoing, Error> {
        let body = input.required("MessageBody")?;
        if let Some(c) = body.chars().find(|&c| !is_allowed(c)) {
            return Err(Kind::InvalidMessageContents
                .says(format!("the body holds U+{:04X}, which SQS does not allow", u32::from(c))));
        }
        let (attributes, of_system) = (Attributes::read(input)?, Attributes::read_of_system(input)?);
        let bytes = body.len() + attributes.bytes();
        limits::at_most("the message's size in bytes", bytes as u64, queue.number("MaximumMessageSize"))?;
        let digests = json!({
            "MD5OfMessageBody": md5(body.as_bytes()),
            "MD5OfMessageAttributes": attributes.md5(),
            "MD5OfMessageSystemAttributes": of_system.md5(),
        });
        let delay = match input.number("DelaySeconds", DELAY)? {
            Some(1..) if queue.is_fifo() => {
                return Err(invalid("a FIFO queue takes no DelaySeconds per message"));
            }
            own => own.filter(|_| !queue.is_fifo()).unwrap_or(queue.number("DelaySeconds")),
        };
        let when = if queue.is_fifo() {
            Some(When::InLineMs(delay * 1000))
        } else {
            (delay > 0).then_some(When::DelayMs(delay * 1000))
        };
        let mut message = wire::Message {
            body: body.to_owned().into(),
            key: label(input, "MessageGroupId")?.map(str::to_owned),
            properties: attributes.into_properties(),
            due: when.map(|when| wire::Due { when: Some(when) }),
            ..Default::default()
        };
        message.properties.extend(of_system.into_trace().map(|trace| (message::TRACE.into(), trace)));
        deduplicate(queue, label(input, "MessageDeduplicationId")?, &mut message)?;
        // Or the engine would refuse the whole batch.
        limits::message(&message.view(), self.calls.broker.rules.max_body_bytes, wall_ms())?;
        Ok(Outgoing { message, bytes, digests })
    }
}

pub fn label<'a>(input: Input<'a>, name: &str) -> Result<Option<&'a str>, Error> {
    match input.text(name)? {
        Some(text)
            if !(1..=128).contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_graphic()) =>
        {
            Err(invalid(format!("{name} must be 1 to 128 letters, digits and punctuation marks")))
        }
        text => Ok(text),
    }
}

fn check_fifo_labels(queue: &Queue, input: Input) -> Result<(), Error> {
    let mut labels =
        wire::Message { key: label(input, "MessageGroupId")?.map(str::to_owned), ..Default::default() };
    deduplicate(queue, label(input, "MessageDeduplicationId")?, &mut labels)
}

fn deduplicate(queue: &Queue, given: Option<&str>, message: &mut wire::Message) -> Result<(), Error> {
    if !queue.is_fifo() {
        return given.map_or(Ok(()), |_| Err(invalid("only a FIFO queue takes a MessageDeduplicationId")));
    }
    let group = message.key.as_deref().ok_or_else(|| missing("MessageGroupId"))?;
    let id = match given {
        Some(id) => id.to_owned(),
        None if queue.attribute("ContentBasedDeduplication") == Some("true") => sha256(&message.body),
        None => {
            return Err(invalid(
                "the queue has no ContentBasedDeduplication, so a message needs a MessageDeduplicationId",
            ));
        }
    };
    if queue.attribute("DeduplicationScope") == Some("messageGroup") {
        message.dedup_id = Some(sha256(format!("{group} {id}").as_bytes()));
        message.properties.insert(message::DEDUP_ID.into(), id);
    } else {
        message.dedup_id = Some(id);
    }
    Ok(())
}
