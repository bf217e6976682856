//! The options of every command.

use std::{path::PathBuf, time::Duration};

use popq_client::{Client, ClientBuilder};

use crate::values;

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Globals {
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// The profile to connect with [default: $POPQ_PROFILE, else admin.toml in the default data folder]
    #[arg(long, global = true, value_name = "FILE", value_parser = values::path())]
    pub profile: Option<PathBuf>,
    /// Give up on a call after this long, beyond its wait
    #[arg(long, global = true, value_name = "DURATION", default_value = "10s", value_parser = values::duration)]
    pub call_timeout: Duration,
    /// How log lines are written to stderr; $POPQ_LOG, like `debug`, says which
    #[arg(long, global = true, env = "POPQ_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl Globals {
    pub fn client(&self) -> ClientBuilder {
        self.profile.iter().fold(Client::builder().call_timeout(self.call_timeout), ClientBuilder::profile)
    }

    pub async fn connect(&self) -> Result<Client, popq_client::Error> {
        self.client().connect().await
    }
}
