//! The writable map under a ring.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use super::check;
use crate::os::HUGE_PAGE;

/// It starts on a huge page, which the kernel needs before it will use any.
pub struct WritableView {
    /// The address space that was taken, a huge page more than is mapped.
    reserved: *mut libc::c_void,
    size: usize,
}

impl WritableView {
    pub fn new(file: &File, size: usize) -> io::Result<WritableView> {
        let mapped = |address| if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address) };
        let (nothing, access) = (libc::MAP_PRIVATE | libc::MAP_ANON, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the second map replaces only part of the first, which is ours.
        unsafe {
            let reserved = mapped(libc::mmap(null_mut(), size + HUGE_PAGE, libc::PROT_NONE, nothing, -1, 0))?;
            let (view, flags) = (WritableView { reserved, size }, libc::MAP_SHARED | libc::MAP_FIXED);
            mapped(libc::mmap(view.start().cast(), size, access, flags, file.as_raw_fd(), 0))?;
            Ok(view)
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.reserved.cast::<u8>().map_addr(|address| address.next_multiple_of(HUGE_PAGE))
    }

    /// Writes the changed pages among the first `size` bytes to the file.
    pub fn write_back(&self, size: usize) -> io::Result<()> {
        // SAFETY: the kernel checks the range.
        check(unsafe { libc::msync(self.start().cast(), size, libc::MS_SYNC) }).map(drop)
    }
}

impl Drop for WritableView {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the map any more.
        unsafe { libc::munmap(self.reserved, self.size + HUGE_PAGE) };
    }
}
