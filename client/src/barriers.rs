//! Sending one message when many have ended.

use popq_protocol::wire::{self, Act, barrier::Action, reply::Answer, request::Call};

use crate::{Client, Error};

/// A barrier, with the counts of its messages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BarrierInfo {
    /// Its topic.
    pub topic: String,
    /// Its name.
    pub barrier: String,
    /// The group whose work it counts.
    pub group: String,
    /// The topic that gets its message.
    pub then: String,
    /// Whether it is closed to new messages.
    pub closed: bool,
    /// Whether it has sent its message. From then on its counts stay as they are.
    pub fired: bool,
    /// Its messages that have not ended.
    pub pending: u64,
    /// Those that were acked.
    pub acked: u64,
    /// Those that became dead letters, and were not redriven.
    pub dead: u64,
    /// Those that were dropped, cancelled, or replaced by a debounce.
    pub dropped: u64,
    /// Those that the group passed over.
    pub skipped: u64,
    /// Those that were not popped in time.
    pub expired: u64,
}

/// Messages [join](crate::Message::barrier) a barrier when they are sent. Once it is closed and all of them have ended,
/// it sends exactly one message, whose body is its counts as JSON.
///
/// ```no_run
/// # async fn run(client: popq_client::Client) -> Result<(), popq_client::Error> {
/// use popq_client::Message;
///
/// client.create_barrier("thumbnails", "album-7", "mails", None).await?;
/// client.send_batch("thumbnails", ["a.jpg", "b.jpg"].map(|file| Message::from(file).barrier("album-7"))).await?;
/// client.close_barrier("thumbnails", "album-7").await?;
/// # Ok(())
/// # }
/// ```
impl Client {
    /// Makes a barrier whose message goes to the topic `then`. It counts the work of `group`, or else of `default`.
    /// It succeeds too if the barrier exists with these settings.
    pub async fn create_barrier(
        &self,
        topic: &str,
        name: &str,
        then: &str,
        group: Option<&str>,
    ) -> Result<BarrierInfo, Error> {
        self.act_on_barrier(
            topic,
            name,
            Action::Create(wire::CreateBarrier { then: then.into(), group: group.map(Into::into) }),
        )
        .await
    }

    /// From now on only the [acks of its own messages](crate::Message::same_barrier) can add to the barrier.
    pub async fn close_barrier(&self, topic: &str, name: &str) -> Result<BarrierInfo, Error> {
        self.act_on_barrier(topic, name, Action::Close(Act {})).await
    }

    /// Looks at a barrier. One that has fired is kept for a day.
    pub async fn barrier(&self, topic: &str, name: &str) -> Result<BarrierInfo, Error> {
        self.act_on_barrier(topic, name, Action::Show(Act {})).await
    }

    /// Deletes a barrier, which then never fires. Its messages stay.
    pub async fn delete_barrier(&self, topic: &str, name: &str) -> Result<BarrierInfo, Error> {
        self.act_on_barrier(topic, name, Action::Delete(Act {})).await
    }

    /// A topic's barriers, by name.
    pub async fn barriers(&self, topic: &str) -> Result<Vec<BarrierInfo>, Error> {
        let (mut all, mut next) = (Vec::new(), Some(String::new()));
        while let Some(after) = next {
            let page = self
                .call_for_barriers(Call::ListBarriers(wire::ListBarriers { topic: topic.into(), after }))
                .await?;
            all.extend(page.barriers.into_iter().map(info));
            next = page.next;
        }
        Ok(all)
    }

    async fn act_on_barrier(&self, topic: &str, name: &str, action: Action) -> Result<BarrierInfo, Error> {
        let call =
            Call::Barrier(wire::Barrier { topic: topic.into(), name: name.into(), action: Some(action) });
        self.call_for_barriers(call).await?.barriers.pop().map(info).ok_or_else(Error::unexpected_answer)
    }

    async fn call_for_barriers(&self, call: Call) -> Result<wire::Barriers, Error> {
        let Answer::Barriers(page) = self.call(call).await? else { return Err(Error::unexpected_answer()) };
        Ok(page)
    }
}

fn info(
    wire::BarrierInfo { topic, name, group, then, closed, fired, counts }: wire::BarrierInfo,
) -> BarrierInfo {
    let wire::BarrierCounts { pending, acked, dead, dropped, skipped, expired } = counts.unwrap_or_default();
    BarrierInfo {
        topic,
        barrier: name,
        group,
        then,
        closed,
        fired,
        pending,
        acked,
        dead,
        dropped,
        skipped,
        expired,
    }
}
