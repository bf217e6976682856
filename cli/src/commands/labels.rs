//! The flags that label a message, which `popq send` and `popq schedule set` share.

use popq_client::Message;

use crate::values;

#[derive(clap::Args)]
pub struct Labels {
    /// By default a group gets the messages of one key one at a time, in order
    #[arg(long)]
    key: Option<String>,
    /// A label for the messages
    #[arg(long)]
    tag: Option<String>,
    /// A property; give it again for more
    #[arg(long, value_name = "K=V", value_parser = values::property)]
    prop: Vec<(String, String)>,
}

impl Labels {
    pub fn apply(&self, message: Message) -> Message {
        let message = self.key.iter().fold(message, Message::key);
        let message = self.tag.iter().fold(message, Message::tag);
        self.prop.iter().fold(message, |message, (name, value)| message.property(name, value))
    }
}
