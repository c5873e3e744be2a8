//! Everything that rollstore does per row: the row layout, the ring, the dataset files and the samplers.
//!
//! Steps come in through [`intake`], rest in a [`ring`] or a [`dataset`], and leave through [`sample`], which sees
//! either of them as a [`source::View`].

#[cfg(not(all(unix, target_endian = "little", target_pointer_width = "64")))]
compile_error!("rollstore needs a 64-bit little-endian Unix");

mod continuity;
pub mod dataset;
pub mod dtype;
pub mod episode;
mod error;
pub mod intake;
pub mod layout;
mod offsets;
pub mod os;
pub mod racy;
pub mod ring;
pub mod sample;
pub mod source;
mod wide;

pub use error::{Error, Result};
