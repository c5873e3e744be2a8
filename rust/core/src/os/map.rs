//! Files in memory.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::{HUGE_PAGE, check};

static MAPS: AtomicUsize = AtomicUsize::new(0);

/// Whether `count` more maps leave room for others. Linux allows a process 65,530.
pub fn may_map_more(count: usize) -> bool {
    MAPS.load(Relaxed) + count <= 1 << 15
}

/// Bytes of a file that never change. The file must have them all: touching a page beyond its end is a bus error.
pub struct Map(MmapRaw);

impl Map {
    pub fn new(file: &File, size: usize) -> io::Result<Map> {
        MmapOptions::new().len(size).map_raw_read_only(file).map(Map::counted)
    }

    /// A map that can be written through [`Map::start`], which changes neither the file nor any other map.
    pub fn private(file: &File, offset: u64, size: usize) -> io::Result<Map> {
        // SAFETY: the bytes never change in the file.
        unsafe { MmapOptions::new().offset(offset).len(size).no_reserve_swap().map_copy(file) }
            .map(|map| Map::counted(map.into()))
    }

    fn counted(map: MmapRaw) -> Map {
        MAPS.fetch_add(1, Relaxed);
        Map(map)
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// Has a fault read one page, not its neighbours too.
    pub fn expect_random_access(&self) -> io::Result<()> {
        self.0.advise(Advice::Random)
    }
}

impl std::ops::Deref for Map {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: committed bytes never change, but for the commit in an index's header, which is not read from here.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        MAPS.fetch_sub(1, Relaxed);
    }
}

/// A shared, writable map that starts on a huge page, which the kernel needs before it will use any.
pub struct SharedMap {
    /// The address space that was taken, a huge page more than is mapped.
    reserved: *mut libc::c_void,
    start: *mut u8,
    size: usize,
}

// SAFETY: it only gives out its address.
unsafe impl Send for SharedMap {}
// SAFETY: as above.
unsafe impl Sync for SharedMap {}

impl SharedMap {
    pub fn new(file: &File, size: usize) -> io::Result<SharedMap> {
        let mapped = |address| if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address) };
        let (nothing, access) = (libc::MAP_PRIVATE | libc::MAP_ANON, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the second map replaces only part of the first, which is ours.
        unsafe {
            let reserved = mapped(libc::mmap(null_mut(), size + HUGE_PAGE, libc::PROT_NONE, nothing, -1, 0))?;
            let start = reserved.cast::<u8>().map_addr(|address| address.next_multiple_of(HUGE_PAGE));
            let map = SharedMap { reserved, start, size };
            mapped(libc::mmap(start.cast(), size, access, libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd(), 0))?;
            Ok(map)
        }
    }

    #[inline]
    pub fn start(&self) -> *const u8 {
        self.start
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the map is aligned and lives as long as `self`, and everyone changes it only through atomics.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.size / 8) }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Has a fault read one page, not its neighbours too.
    pub fn expect_random_access(&self) {
        super::advise(self.start, self.size, libc::MADV_RANDOM);
    }

    /// Makes the first `size` bytes durable.
    pub fn flush(&self, size: usize) -> io::Result<()> {
        // SAFETY: the range is within the map.
        check(unsafe { libc::msync(self.start.cast(), size.min(self.size), libc::MS_SYNC) }).map(drop)
    }
}

impl Drop for SharedMap {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the map any more.
        unsafe { libc::munmap(self.reserved, self.size + HUGE_PAGE) };
    }
}
