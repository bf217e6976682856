//! How a message is to be delivered, as the flags of `popq send` and the fields of a JSON line say it.

use std::time::{Duration, SystemTime};

use popq_client::Message;

use crate::values;

#[derive(clap::Args)]
pub struct Handling {
    /// Deliver after this long, up to 10 years
    #[arg(long, value_name = "DURATION", value_parser = values::duration, allow_hyphen_values = true, conflicts_with = "at")]
    pub delay: Option<Duration>,
    /// Deliver at this time, like 2030-01-31T08:00:00Z, 2030-01-31T08:00[Europe/Berlin] or 2030-01-31; one in the past means now
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub at: Option<SystemTime>,
    /// From 0 to 9; higher pops first [default: 0]
    #[arg(long, value_name = "N", value_parser = priority, allow_hyphen_values = true)]
    pub priority: Option<u8>,
    /// Do not deliver if it is not popped this long after it became ready
    #[arg(long, value_name = "DURATION", value_parser = values::duration, allow_hyphen_values = true)]
    pub ttl: Option<Duration>,
    /// Store nothing if the topic has seen this within its dedup window
    #[arg(long, value_name = "X")]
    pub dedup_id: Option<String>,
    /// Deliver after this long, in place of the key's debounced message that is not yet due
    #[arg(long, value_name = "DURATION", value_parser = values::duration, conflicts_with_all = ["delay", "at"])]
    pub debounce: Option<Duration>,
    /// Deliver at most this long after the first of the messages that have replaced each other
    #[arg(long, value_name = "DURATION", value_parser = values::duration, requires = "debounce")]
    pub debounce_max: Option<Duration>,
    /// Join this barrier of the topic, which must be open
    #[arg(long, value_name = "NAME", value_parser = values::not_blank)]
    pub barrier: Option<String>,
}

/// One that is only too high is refused by the limit, which names it.
pub fn priority(text: &str) -> Result<u8, &'static str> {
    text.parse().map_err(|_| "a priority is a whole number from 0 to 9")
}

impl Handling {
    /// Replaces what the message has.
    pub fn apply(&self, message: Message) -> Message {
        let message = self.delay.into_iter().fold(message, Message::delay);
        let message = self.at.into_iter().fold(message, Message::at);
        let message = self.priority.into_iter().fold(message, Message::priority);
        let message = self.ttl.into_iter().fold(message, Message::ttl);
        let message = self.debounce.into_iter().fold(message, Message::debounce);
        let message = self.debounce_max.into_iter().fold(message, Message::debounce_max);
        let message = self.barrier.iter().fold(message, Message::barrier);
        self.dedup_id.iter().fold(message, Message::dedup_id)
    }
}
