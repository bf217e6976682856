//! Waiting for a condition.

use std::time::{Duration, Instant};

/// It is there to end a hang, not to time anything.
pub(crate) const PATIENCE: Duration = Duration::from_secs(180);

/// Waits until `check` gives something.
pub async fn eventually<T>(
    what: &str,
    mut check: impl AsyncFnMut() -> anyhow::Result<Option<T>>,
) -> anyhow::Result<T> {
    let give_up = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = check().await? {
            return Ok(found);
        }
        anyhow::ensure!(Instant::now() < give_up, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
