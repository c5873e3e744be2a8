//! What is asked of the operating system. `unix` and `windows` give the same names, and the rest is built on those.

mod files;
mod map;
mod owned;
mod read_ahead;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;
pub mod threads;
mod wait;

pub use files::*;
pub use map::{Map, SharedMap, may_map_more};
pub use owned::Owned;
pub use read_ahead::{Region, Regions, Warmth};
pub use system::*;
pub use wait::{CHECK_SIGNALS, Interrupt, Pauses};

use crate::error::fail;

/// Random reads from pages of this size miss the TLB far less often.
pub const HUGE_PAGE: usize = 2 << 20;

/// What this thread has read from disks so far.
#[derive(Clone, Copy, Default)]
pub struct DiskReads {
    pub major_faults: u64,
    pub bytes: u64,
}

/// An empty vector with room for `count` items. A large one is in huge pages, to be filled and read at random sooner.
pub fn table<T>(count: usize) -> Vec<T> {
    let table = Vec::<T>::with_capacity(count);
    if count * size_of::<T>() >= 2 * HUGE_PAGE {
        prefer_huge_pages(table.as_ptr().cast(), count * size_of::<T>());
    }
    table
}

/// Fails if `bytes` more cannot be allocated now. Collections that then grow within them do not abort the process.
pub fn check_memory(bytes: usize, purpose: &str) -> crate::Result<()> {
    // Below this, the allocator has what is asked for in hand, or the interpreter is about to fail as well.
    const SMALL: usize = 1 << 20;
    if bytes >= SMALL && memmap2::MmapMut::map_anon(bytes).is_err() {
        fail!(Memory, "there is no memory for the {bytes} bytes that {purpose} needs");
    }
    Ok(())
}

/// Adds `size` zeros, or fails where `Vec::resize` would abort.
pub fn extend_with_zeros(bytes: &mut Vec<u8>, size: usize) -> crate::Result<&mut [u8]> {
    if bytes.try_reserve(size).is_err() {
        fail!(Memory, "there is no memory for {} bytes", bytes.len() + size);
    }
    bytes.resize(bytes.len() + size, 0);
    Ok(bytes)
}
