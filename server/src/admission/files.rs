//! The file descriptors that TCP connections may take, those of HTTP included.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rustix::process::{Resource, getrlimit};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};

/// Connections must not take the file descriptors that the stores may need.
const STORE_FILES: u64 = 1200;
const LEAST_FILES: u64 = 128;
/// popq's own clients leave this many, for probes, for other nodes, and for telling a client why it is refused.
const SPARE_FILES: usize = 64;

#[derive(Clone)]
pub struct Files(Arc<Semaphore>);

impl Files {
    pub fn of_this_process() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let files = limit.saturating_sub(STORE_FILES).clamp(LEAST_FILES, u32::MAX.into());
        Self(Arc::new(Semaphore::new(files as usize)))
    }

    /// Gives the next connection for which there is a descriptor beyond the last `leaving`, and the claim on that.
    /// Others are closed.
    pub async fn accept(
        &self,
        listener: &TcpListener,
        leaving: usize,
    ) -> (TcpStream, SocketAddr, OwnedSemaphorePermit) {
        loop {
            match listener.accept().await {
                Ok((socket, peer))
                    if self.0.available_permits() > leaving
                        && let Ok(file) = self.0.clone().try_acquire_owned() =>
                {
                    return (socket, peer, file);
                }
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a TCP connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    pub fn are_short(&self) -> bool {
        self.0.available_permits() < SPARE_FILES
    }
}
