//! Checking every row of a stopped store, and copying what is intact.

mod copy;
mod intact;
mod survey;

pub use survey::{Finding, Survey};
