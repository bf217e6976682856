//! The memory that the keys of all groups share.

/// While there is too little, the groups that have more than an equal share give some back.
#[derive(Default)]
pub struct KeyMemory {
    bytes: usize,
    /// How many groups have any.
    holders: usize,
}

impl KeyMemory {
    /// Notes that a group which had `old` bytes now has `new`.
    pub fn update(&mut self, old: usize, new: usize) {
        self.bytes = self.bytes - old + new;
        self.holders = self.holders - usize::from(old > 0) + usize::from(new > 0);
    }

    /// Whether a group that has `own` bytes must give some back, if all may have `limit`.
    pub fn is_over(&self, own: usize, limit: usize) -> bool {
        self.bytes > limit && own.saturating_mul(self.holders) > limit
    }
}
