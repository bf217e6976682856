//! Waiting for a condition.

use std::time::Duration;

use anyhow::Context;

/// It is there to end a hang, not to time anything.
pub(crate) const PATIENCE: Duration = Duration::from_secs(180);

/// Waits until `check` gives something. A check that hangs is given up too.
pub async fn eventually<T>(
    what: &str,
    mut check: impl AsyncFnMut() -> anyhow::Result<Option<T>>,
) -> anyhow::Result<T> {
    let checking = async {
        loop {
            if let Some(found) = check().await? {
                return Ok(found);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(PATIENCE, checking).await.with_context(|| format!("gave up waiting until {what}"))?
}
