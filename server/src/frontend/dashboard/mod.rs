//! The dashboard: its files, and the API behind them.

mod api;
mod assets;
mod barriers;
mod dead_letters;
mod dropping;
mod extract;
mod schedules;
mod sign_in;
mod views;

pub use api::{Api, answer_alone};
pub use assets::assets;
pub use extract::refuse;
