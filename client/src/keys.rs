//! Listing a group's keys, and pausing one.

use std::time::{Duration, SystemTime};

use popq_protocol::{
    limits,
    wire::{self, reply::Answer, request::Call},
};

use crate::{
    Client, Error,
    time::{millis, system_time},
};

/// One key, as a group sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyDepth {
    /// The key.
    pub key: String,
    /// How many leases it has.
    pub in_flight: u64,
    /// How many of its messages wait in its line. A fair group without a filter puts all there within seconds.
    /// Any other group has there only messages that a pop has reached.
    pub backlog: u64,
    /// How many of those a pop could not take now.
    pub blocked: u64,
    /// Whether they wait for the group's [`key_rate`](crate::GroupSettings::key_rate).
    pub at_rate: bool,
    /// Whether the key is paused.
    pub paused: bool,
    /// When its pause ends by itself, if it does.
    pub paused_until: Option<SystemTime>,
}

impl Client {
    /// Gives up to `max` of a group's keys, and at most 4,096. Those that are paused come first, then those with the
    /// greatest backlog, then those with the most leases.
    pub async fn deepest_keys(&self, topic: &str, group: &str, max: usize) -> Result<Vec<KeyDepth>, Error> {
        let (max, mut all) = (max.min(limits::MAX_BATCH), wire::KeyPage::default());
        let mut request = wire::DeepKeys {
            topic: topic.into(),
            group: group.into(),
            max: max as u32,
            ..Default::default()
        };
        loop {
            all.add(self.call_for_keys(Call::DeepKeys(request.clone())).await?, max);
            let Some(next) = all.next.take() else {
                return Ok(all.keys.into_iter().map(key_depth).collect());
            };
            request.cursor = next;
        }
    }

    /// Gives one key of the group no new lease for a `time` of up to 30 days, or without one until it is resumed.
    /// That replaces any earlier pause. The key's leases go on, and so do the other keys.
    pub async fn pause_key(
        &self,
        topic: &str,
        group: &str,
        key: &str,
        time: Option<Duration>,
    ) -> Result<KeyDepth, Error> {
        let pause = wire::PauseKey {
            topic: topic.into(),
            group: group.into(),
            key: key.into(),
            for_ms: time.map(millis),
        };
        self.call_for_keys(Call::PauseKey(pause))
            .await?
            .keys
            .pop()
            .map(key_depth)
            .ok_or_else(Error::unexpected_answer)
    }

    /// Ends the key's pause, whoever has set it.
    pub async fn resume_key(&self, topic: &str, group: &str, key: &str) -> Result<KeyDepth, Error> {
        self.pause_key(topic, group, key, Some(Duration::ZERO)).await
    }

    async fn call_for_keys(&self, call: Call) -> Result<wire::KeyPage, Error> {
        let Answer::KeyPage(page) = self.call(call).await? else { return Err(Error::unexpected_answer()) };
        Ok(page)
    }
}

fn key_depth(of: wire::KeyDepth) -> KeyDepth {
    let wire::KeyDepth { key, blocked, backlog, in_flight, paused, paused_until_ms, at_rate } = of;
    KeyDepth {
        key,
        in_flight,
        backlog,
        blocked,
        at_rate,
        paused,
        paused_until: paused_until_ms.map(system_time),
    }
}
