//! The messages of `proto/popq.proto`.

pub use crate::{
    batch::{Delivery, MessageRef, NO_LABELS, Packer},
    generated::*,
};
