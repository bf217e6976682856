//! The crate's one error type.

use std::{io, path::PathBuf};

/// Why a profile, certificate or key could not be read or made. It never holds a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// What was tried.
        action: &'static str,
        /// On which file.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// Something was read, but is not what it should be.
    #[error("{what} is not valid: {cause}")]
    Invalid {
        /// What was read.
        what: String,
        /// What is wrong with it.
        cause: String,
    },
}

impl Error {
    pub(crate) fn invalid(what: impl ToString, cause: impl ToString) -> Self {
        Self::Invalid { what: what.to_string(), cause: cause.to_string() }
    }
}
