//! Waiting for the disk from a task.

use popq_engine::rows::StoreError;

/// Does work that waits for the disk.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(std::io::Error::other)
}
