//! Backups, one at a time. One may outlast a call, so its client asks until it is done.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use popq_protocol::wire::{self, Code, Refusal, reply::Answer};
use tokio::sync::watch;

/// Well within any call's timeout.
const ANSWER_WITHIN: Duration = Duration::from_millis(250);

type Write = dyn Fn(&Path) -> Result<(), Refusal> + Send + Sync;
type Outcome = watch::Receiver<Option<Result<(), Refusal>>>;

pub struct Backups {
    write: Arc<Write>,
    /// The latest backup, with the number by which its client asks after it.
    latest: Mutex<Option<(u64, Outcome)>>,
}

impl Backups {
    /// `write` blocks.
    pub fn new(write: impl Fn(&Path) -> Result<(), Refusal> + Send + Sync + 'static) -> Self {
        Self { write: Arc::new(write), latest: Mutex::new(None) }
    }

    pub async fn serve(&self, backup: wire::Backup) -> Result<Answer, Refusal> {
        let mut outcome = self.start_or_join(backup)?;
        let done = match tokio::time::timeout(ANSWER_WITHIN, outcome.wait_for(Option::is_some)).await {
            Ok(Ok(ended)) => ended.clone().transpose()?.is_some(),
            Ok(Err(_)) => {
                return Err(Refusal::new(Code::Storage, "the backup ended by a bug").maybe_applied());
            }
            Err(_) => false,
        };
        Ok(Answer::BackedUp(wire::BackedUp { done }))
    }

    fn start_or_join(&self, wire::Backup { path, token }: wire::Backup) -> Result<Outcome, Refusal> {
        let mut latest = self.latest.lock();
        match &*latest {
            Some((same, outcome)) if *same == token => return Ok(outcome.clone()),
            Some((_, outcome)) if outcome.has_changed().is_ok() && outcome.borrow().is_none() => {
                return Err(Refusal::new(Code::Conflict, "another backup is under way"));
            }
            _ => {}
        }
        let (write, (ended, outcome)) = (self.write.clone(), watch::channel(None));
        tokio::task::spawn_blocking(move || ended.send(Some(write(&PathBuf::from(path)))));
        Ok(latest.insert((token, outcome)).1.clone())
    }
}
