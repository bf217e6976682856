//! Asking before what cannot be undone.

use std::io::{self, IsTerminal, Write};

use anyhow::bail;

use crate::{failure::Usage, output::printable};

/// Fails if nobody is there to be asked.
pub fn needs_a_terminal(deed: &str) -> anyhow::Result<()> {
    if !io::stdin().is_terminal() {
        bail!(Usage(format!("add --yes to {deed}")));
    }
    Ok(())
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
