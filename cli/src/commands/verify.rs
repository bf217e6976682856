//! `popq verify`.

use std::path::PathBuf;

use anyhow::bail;
use popq_server::Finding;
use serde_json::json;

use crate::{output::Output, values};

#[derive(clap::Args)]
pub struct Verify {
    /// The data folder of a broker that is stopped
    #[arg(long, value_name = "DIR", value_parser = values::path())]
    data: PathBuf,
    /// Also copy what is intact into this new data folder
    #[arg(long, value_name = "NEW_DIR", value_parser = values::path())]
    salvage: Option<PathBuf>,
}

impl Verify {
    pub fn run(self, out: &mut Output) -> anyhow::Result<()> {
        let verified = popq_server::verify(&self.data, self.salvage.as_deref())?;
        for Finding { problem, topic, place, .. } in &verified.findings {
            let record = json!({
                "event": "damage",
                "problem": problem,
                "topic": topic,
                "queue": place.as_ref().map(|(queue, ..)| queue),
                "priority": place.as_ref().map(|(_, priority, _)| priority),
                "first_offset": place.as_ref().map(|(.., offsets)| offsets.start),
                "last_offset": place.as_ref().map(|(.., offsets)| offsets.end - 1),
            });
            out.line(&record, || problem.clone());
        }
        let (messages, problems) = (verified.messages, verified.findings.len());
        let salvaged = self.salvage.as_ref().map(|path| path.display().to_string());
        out.line(
            &json!({"event": "verified", "messages": messages, "problems": problems, "salvaged": salvaged}),
            || {
                let salvaged = salvaged.as_ref().map(|path| format!("; what is intact is in {path}"));
                format!("{messages} message(s) intact, {problems} problem(s){}", salvaged.unwrap_or_default())
            },
        );
        match (problems, self.salvage) {
            (0, _) => Ok(()),
            (_, Some(path)) => bail!(
                "the store is damaged; to go on without what is missing, run `popq serve --data {}`",
                path.display()
            ),
            (_, None) => bail!(
                "the store is damaged; restore a backup, or add --salvage NEW_DIR to copy what is intact"
            ),
        }
    }
}
