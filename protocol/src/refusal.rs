//! Building refusals.

use std::fmt;

use crate::generated::{Code, Refusal};

impl Refusal {
    /// A refusal that changed nothing.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into(), maybe_applied: false, leader: None }
    }

    /// Marks the request as one that may have taken effect.
    pub fn maybe_applied(self) -> Self {
        Self { maybe_applied: true, ..self }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

/// A user's text for an error message: in quotes, with control characters escaped, and cut short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(130) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
