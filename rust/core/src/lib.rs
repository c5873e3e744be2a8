//! Everything that rollstore does per row: the row layout, the ring, the dataset files and the samplers.
//!
//! A [`block`] of rows comes in through [`intake`], rests in a [`ring`] or a [`dataset`], and leaves through
//! [`sample`], which sees either of them as a [`view::View`].

#![deny(unsafe_code)]

#[cfg(not(all(any(unix, windows), target_endian = "little", target_pointer_width = "64")))]
compile_error!("rollstore needs a 64-bit little-endian Unix or Windows");

pub mod advantages;
pub mod block;
pub mod codec;
pub mod dataset;
pub mod dtype;
pub mod episode;
mod error;
pub mod intake;
pub mod layout;
mod offsets;
#[allow(unsafe_code)]
pub mod os;
#[allow(unsafe_code)]
pub mod racy;
pub mod ring;
#[allow(unsafe_code)]
pub mod row;
pub mod sample;
#[allow(unsafe_code)]
mod simd;
pub mod source;
pub mod view;

pub use error::{Error, Result};
