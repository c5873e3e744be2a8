//! What all Unixes share. The calls that only Linux has are in `linux`, and their counterparts in `portable`.

#[cfg_attr(all(target_os = "linux", not(feature = "portable")), path = "linux.rs")]
#[cfg_attr(any(not(target_os = "linux"), feature = "portable"), path = "portable.rs")]
mod flavour;
mod fork;
mod view;

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

pub use flavour::*;
pub use fork::{ByteLocks, generation};
pub use view::WritableView;

use super::{DiskReads, FileLock, Identity};

fn disk_reads_of(who: libc::c_int) -> DiskReads {
    // SAFETY: zeros are a valid `rusage`, which the call fills.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(who, &mut usage);
        usage
    };
    DiskReads { major_faults: usage.ru_majflt as u64, bytes: usage.ru_inblock as u64 * 512 }
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn page_size() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn physical_memory() -> u64 {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as u64 * page_size() as u64 }
}

/// Gives advice that leaves the contents as they are. It is only advice, so a refusal is ignored.
fn advise(start: *const u8, size: usize, advice: libc::c_int) {
    let skip = start.addr() % page_size();
    // SAFETY: no advice used here changes memory, and the kernel checks the range.
    unsafe { libc::madvise(start.wrapping_sub(skip).cast_mut().cast(), size + skip, advice) };
}

/// Starts reading mapped bytes from the disk, without waiting for them.
pub fn will_need(start: *const u8, size: usize) {
    // Linux reads no more for one call than the device's read-ahead, which is at least this by default.
    const PIECE: usize = 128 << 10;
    for offset in (0..size).step_by(PIECE) {
        advise(start.wrapping_add(offset), PIECE.min(size - offset), libc::MADV_WILLNEED);
    }
}

pub(super) fn expect_random_access(start: *const u8, size: usize) {
    advise(start, size, libc::MADV_RANDOM);
}

pub fn identity(file: &File) -> io::Result<Identity> {
    file.metadata().map(|file| (file.dev(), file.ino()))
}

/// How many names a file has.
pub(super) fn links(file: &File) -> io::Result<u64> {
    file.metadata().map(|file| file.nlink())
}

pub fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Makes a file's contents, or the names in a folder, durable.
pub fn sync_path(path: &Path) -> io::Result<()> {
    sync(&File::open(path)?)
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)
}

/// The lock of those who change a folder's files in turn, unless someone else has it.
pub fn try_lock_folder(folder: &Path) -> io::Result<Option<FileLock>> {
    FileLock::try_new(File::open(folder)?, false)
}

/// The bytes that may still be written in a folder.
pub fn free_space(folder: &Path) -> io::Result<u64> {
    let status = rustix::fs::statvfs(folder)?;
    Ok(status.f_bavail * status.f_frsize)
}

/// Swaps two paths in one step, or returns false if the file system cannot.
pub fn try_exchange(first: &Path, second: &Path) -> io::Result<bool> {
    let (first, second) = (c_string(first)?, c_string(second)?);
    // SAFETY: both are C strings. This is the raw call because glibc before 2.28 has no wrapper.
    #[cfg(target_os = "linux")]
    let result = unsafe {
        let here = libc::AT_FDCWD;
        libc::syscall(libc::SYS_renameat2, here, first.as_ptr(), here, second.as_ptr(), libc::RENAME_EXCHANGE) as _
    };
    // SAFETY: both are C strings.
    #[cfg(not(target_os = "linux"))]
    let result = unsafe { libc::renamex_np(first.as_ptr(), second.as_ptr(), libc::RENAME_SWAP) };
    match check(result) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOSYS | libc::ENOTSUP)) => Ok(false),
        swapped => swapped.map(|_| true),
    }
}

fn c_string(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_encoded_bytes())?)
}
