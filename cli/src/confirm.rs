//! Asking before what cannot be undone.

use std::io::{self, IsTerminal, Write};

use anyhow::bail;

use crate::{failure::Usage, output::printable};

pub fn is_on_a_terminal() -> bool {
    io::stdin().is_terminal()
}

/// Whether a person runs the command, though its standard input may be a pipe.
pub fn is_watched() -> bool {
    is_on_a_terminal() || io::stderr().is_terminal()
}

/// Fails if nobody is there to be asked.
pub fn needs_a_terminal(deed: &str) -> anyhow::Result<()> {
    if !is_on_a_terminal() {
        bail!(Usage(format!("add --yes to {deed}")));
    }
    Ok(())
}

/// As [`ask`], while a connection must stay alive.
pub async fn ask_meanwhile(deed: String) -> anyhow::Result<()> {
    tokio::task::spawn_blocking(move || ask(&deed)).await?
}

/// Fails unless the answer is yes. It blocks.
pub fn ask(deed: &str) -> anyhow::Result<()> {
    needs_a_terminal(deed)?;
    write!(io::stderr(), "Really {}? [y/N] ", printable(deed))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        bail!("nothing was changed");
    }
    Ok(())
}
