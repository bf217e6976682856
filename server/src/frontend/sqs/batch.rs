//! Batches, whose entries succeed or fail each on its own.

use popq_protocol::quoted;
use serde::{Deserialize, Serialize};

use super::error::{Error, Kind};

const MOST_ENTRIES: usize = 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Batch<T> {
    pub queue_url: Option<String>,
    entries: Option<Vec<T>>,
}

/// An entry has the fields of the single action, and an id.
pub trait Entry {
    fn id(&self) -> Option<&str>;
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct BatchResult<T> {
    successful: Vec<Success<T>>,
    failed: Vec<Failure>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Success<T> {
    #[serde(flatten)]
    output: T,
    id: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Failure {
    id: String,
    sender_fault: bool,
    code: String,
    message: String,
}

impl<T: Entry> Batch<T> {
    /// Gives the entries, if their number and their ids are allowed.
    pub fn entries(&self) -> Result<&[T], Error> {
        let entries = self.entries.as_deref().unwrap_or_default();
        match entries.len() {
            0 => return Err(Kind::EmptyBatchRequest.says("the batch has no entries")),
            1..=MOST_ENTRIES => {}
            count => {
                let message = format!("the batch has {count} entries; the limit is {MOST_ENTRIES}");
                return Err(Kind::TooManyEntriesInBatchRequest.says(message));
            }
        }
        for (index, entry) in entries.iter().enumerate() {
            let id = entry.id().unwrap_or_default();
            if !(1..=80).contains(&id.len())
                || !id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
            {
                let message = format!("the Id {} is not 1 to 80 characters of A-Z a-z 0-9 _ -", quoted(id));
                return Err(Kind::InvalidBatchEntryId.says(message));
            }
            if entries[..index].iter().any(|earlier| earlier.id() == Some(id)) {
                return Err(Kind::BatchEntryIdsNotDistinct.says(format!("two entries have the Id {id:?}")));
            }
        }
        Ok(entries)
    }

    /// `outcomes` has an output or an error for each entry.
    pub fn result<U>(&self, outcomes: Vec<Result<U, Error>>) -> BatchResult<U> {
        let mut result = BatchResult { successful: Vec::new(), failed: Vec::new() };
        for (entry, outcome) in self.entries.iter().flatten().zip(outcomes) {
            let id = entry.id().unwrap_or_default().to_owned();
            match outcome {
                Ok(output) => result.successful.push(Success { output, id }),
                Err(Error { kind, message }) => result.failed.push(Failure {
                    id,
                    sender_fault: kind.is_senders_fault(),
                    code: kind.code(),
                    message,
                }),
            }
        }
        result
    }
}
