//! Errors, as help.

use std::{io::Write, process::ExitCode};

use popq_client::ErrorKind;
use serde_json::json;

use crate::{globals::LogFormat, output::printable, suggestions::Slip};

/// A mistake in how a command was called, which clap cannot see.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

pub fn report(error: &anyhow::Error, format: LogFormat) -> ExitCode {
    let (message, hint) = (
        shortened(format!("{error:#}")),
        error.downcast_ref().map(|slip: &Slip| &*slip.hint).or(hint(error)),
    );
    let lines = match (format, hint) {
        (LogFormat::Json, _) => json!({"level": "ERROR", "message": message, "hint": hint}).to_string(),
        (LogFormat::Text, Some(hint)) => format!("error: {}\n  {hint}", printable(&message)),
        (LogFormat::Text, None) => format!("error: {}", printable(&message)),
    };
    let _ = writeln!(std::io::stderr(), "{lines}");
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

/// A parser may quote megabytes of its input. What it has to say is before and after that.
fn shortened(mut message: String) -> String {
    const KEPT_BYTES: usize = 600;
    if message.len() > 3 * KEPT_BYTES {
        message.replace_range(
            message.floor_char_boundary(KEPT_BYTES)..message.ceil_char_boundary(message.len() - KEPT_BYTES),
            "…",
        );
    }
    message
}

fn hint(error: &anyhow::Error) -> Option<&'static str> {
    #[cfg(feature = "serve")]
    match error.downcast_ref() {
        Some(popq_server::Error::Listen { cause, .. }) if cause.kind() == std::io::ErrorKind::AddrInUse => {
            return Some("is another broker running? Stop it, or choose another port with --listen");
        }
        Some(popq_server::Error::ListenHttp { .. }) => {
            return Some("choose another port with --http, or none with --http off");
        }
        Some(popq_server::Error::DataInUse { .. }) => {
            return Some("stop that broker, or choose another folder with --data");
        }
        Some(popq_server::Error::Damaged { .. }) => {
            return Some(
                "nothing was changed. Restore a backup, or copy what is intact with `popq verify --data DIR --salvage NEW_DIR`",
            );
        }
        _ => {}
    }
    let error = error.downcast_ref::<popq_client::Error>()?;
    match error.kind() {
        ErrorKind::Profile => Some(
            "`popq serve` writes a profile, admin.toml, in its data folder; name one with --profile or POPQ_PROFILE",
        ),
        ErrorKind::Unreachable if error.to_string().contains("certificate has expired") => {
            Some("the broker's operator must replace its certificate, unless this machine's clock is wrong")
        }
        ErrorKind::Unreachable => Some("is `popq serve` running, and is that port open?"),
        ErrorKind::Unauthenticated => {
            Some("was the token revoked or rotated? `popq token list` shows an administrator those there are")
        }
        ErrorKind::Forbidden if error.to_string().contains("lacks") => {
            Some("an administrator can make a token with that right: see `popq token create --help`")
        }
        ErrorKind::Untrusted => {
            Some("is the profile that of another broker? Each writes its own admin.toml in its data folder")
        }
        ErrorKind::NotFound if error.to_string().contains("has no group") => {
            Some("choose one with --group, or make it with `popq group create`")
        }
        ErrorKind::NotFound if error.to_string().ends_with("was deleted") => {
            Some("to go on, make it again with `popq topic create` or `popq group create`")
        }
        _ => None,
    }
}
