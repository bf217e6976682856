//! The model knows a time only as the two between which it lies.

use std::time::Duration;

use crate::time::ms;

/// Background work is done this soon after it is due, unless the broker has been away or slow.
pub const MOST_LATE: Duration = ms(100);

/// The uptimes between which something happened, or must.
#[derive(Clone, Copy, Debug)]
pub struct During {
    pub from: Duration,
    pub to: Duration,
}

impl During {
    pub fn later(self, least: Duration, most: Duration) -> Self {
        Self { from: self.from + least, to: self.to + most }
    }
}
