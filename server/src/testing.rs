//! A real broker for the tests of a program that uses popq.

use std::{error::Error, ops::Deref, path::PathBuf, thread};

use popq_client::Client;
use tokio::sync::oneshot;

use crate::{config::Config, server::Server};

type Failure = Box<dyn Error + Send + Sync>;

/// A [`Client`] with a broker of its own. Dropping it stops the broker and removes its data.
pub struct TestClient {
    client: Client,
    profile: PathBuf,
    _broker: Running,
}

struct Running {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<thread::JoinHandle<()>>,
}

/// Starts a broker in this process, on a temporary folder and a free port of loopback, and connects
/// to it. The broker has its own thread, so a test may block its runtime.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
/// let client = popq_server::test_client().await?;
/// client.send("emails", "hello").await?;
///
/// let report = client.worker("emails").max_jobs(1).run(|_job| async { Ok(()) }).await?;
/// assert_eq!(report.acked, 1);
/// # Ok(())
/// # }
/// ```
pub async fn test_client() -> Result<TestClient, Failure> {
    let folder = tempfile::Builder::new().prefix("popq-").tempdir()?;
    let ((started, starting), (stop, stopping)) = (oneshot::channel(), oneshot::channel());
    let serve = async move {
        let config = Config { listen: Some(([127, 0, 0, 1], 0).into()), ..Config::new(folder.path()) };
        match Server::start(config).await {
            Ok(server) => {
                let _ = started.send(Ok((server.profile_path(), server.local_addr())));
                let _ = stopping.await;
                let _ = server.stop().await;
            }
            Err(error) => drop(started.send(Err(error))),
        }
    };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let run = move || {
        runtime().map_or_else(
            |error| tracing::error!(%error, "cannot start a runtime"),
            |runtime| runtime.block_on(serve),
        )
    };
    let thread = thread::Builder::new().name("popq-test-broker".into()).spawn(run)?;
    let broker = Running { stop: Some(stop), thread: Some(thread) };

    let (profile, addr) = starting.await.map_err(|_| "the broker's thread ended")??;
    let client = Client::builder().profile(&profile).addr(addr.to_string()).connect().await?;
    Ok(TestClient { client, profile, _broker: broker })
}

impl TestClient {
    /// The broker's profile, for other clients and for `POPQ_PROFILE`.
    pub fn profile_path(&self) -> &std::path::Path {
        &self.profile
    }
}

impl Deref for TestClient {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.stop.take());
        let _ = self.thread.take().map(thread::JoinHandle::join);
    }
}
