//! A shared, writable map that starts on a huge page, which the kernel needs before it will use any.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use super::{HUGE_PAGE, check};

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
