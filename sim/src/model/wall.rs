//! What the wall clock said, and when.

use std::time::Duration;

use super::During;

/// From each uptime on, the wall clock less the uptime.
#[derive(Default)]
pub struct Wall(Vec<(Duration, i64)>);

impl Wall {
    pub fn step(&mut self, at: Duration, offset_ms: i64) {
        self.0.push((at, offset_ms));
    }

    pub fn last_step(&self) -> Duration {
        self.0.last().unwrap().0
    }

    /// The least and the most that it showed.
    pub fn span(&self, when: During) -> (u64, u64) {
        let (mut least, mut most, mut end) = (u64::MAX, 0, Duration::MAX);
        for &(start, offset_ms) in self.0.iter().rev() {
            if end < when.from {
                break;
            }
            if start <= when.to {
                let shown = |at: Duration| (at.as_millis() as u64).saturating_add_signed(offset_ms);
                (least, most) = (least.min(shown(start.max(when.from))), most.max(shown(end.min(when.to))));
            }
            end = start;
        }
        (least, most)
    }
}
