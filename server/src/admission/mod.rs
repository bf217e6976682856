//! What clients may hold of the broker: connections, memory and waiting pops.

mod budget;
mod gate;
mod memory;

pub use budget::{Budget, Claim, FREE_BYTES};
pub use gate::{Gate, Limit, Slot};
pub use memory::Memory;
