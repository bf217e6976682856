//! Why no connection was made.

use crate::{Error, ErrorKind};

pub enum Failure {
    /// Worth another try. It has a cause unless there was just no answer.
    Passing(Option<String>),
    /// With the address of the node that it takes for the leader.
    NotLeader(Option<String>),
    Lasting(Error),
}

impl Failure {
    pub fn passing(cause: impl ToString) -> Self {
        Self::Passing(Some(cause.to_string()))
    }

    /// Of the failures at several addresses, the heaviest counts. A stranger at one does not end
    /// the wait for an election at the others.
    pub fn weight(&self) -> u8 {
        match self {
            Self::Passing(cause) => cause.is_some().into(),
            Self::Lasting(error) if error.kind() != ErrorKind::Unauthenticated => 2,
            Self::NotLeader(_) => 3,
            Self::Lasting(_) => 4,
        }
    }
}
