//! The calls that only Linux has.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::{Path, PathBuf};

use super::{DiskReads, advise, check};

/// A file in memory that has no name to leave behind and is not limited by the size of `/dev/shm`.
pub struct SharedMemory {
    pub file: File,
    /// Where other processes can open it while this one lives.
    pub path: PathBuf,
}

impl SharedMemory {
    pub fn new() -> io::Result<SharedMemory> {
        // SAFETY: the name is a C string, and the new descriptor is ours alone.
        let file = unsafe { File::from_raw_fd(check(libc::memfd_create(c"rollstore".as_ptr(), libc::MFD_CLOEXEC))?) };
        let path = fs::canonicalize("/proc/self")?.join(format!("fd/{}", file.as_raw_fd()));
        Ok(SharedMemory { file, path })
    }

    /// Opens what another has made. It lasts for as long as anyone has it open.
    pub fn open(path: &Path) -> io::Result<SharedMemory> {
        Ok(SharedMemory { file: File::options().read(true).write(true).open(path)?, path: path.into() })
    }
}

/// A path that opens `file` anew, even if `path` no longer does.
pub(super) fn path_again(file: &File, _path: &Path) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// The most memory that this process could have: the machine's, or its container's limit.
pub fn memory_limit() -> u64 {
    ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
        .iter()
        .filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok())
        .fold(super::physical_memory(), u64::min)
}

/// A number that changes when the machine restarts.
pub fn boot_id() -> io::Result<u64> {
    Ok(crc32fast::hash(&fs::read("/proc/sys/kernel/random/boot_id")?).into())
}

/// Gives `file` real blocks for `size` bytes, so that writing through a map cannot be a bus error.
pub fn reserve(file: &File, size: u64) -> io::Result<()> {
    // SAFETY: the descriptor is open.
    match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, size as libc::off_t) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// Sends written bytes on their way to the disk, so that a later sync finds little to do.
pub fn start_writeback(file: &File, offset: u64, size: usize) {
    // SAFETY: the descriptor is open. An error shows in the sync that follows.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset as _, size as _, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Gives back the disk space of a file's first `size` bytes, where the file system can.
pub fn discard(file: &File, size: u64) {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the descriptor is open.
    unsafe { libc::fallocate(file.as_raw_fd(), mode, 0, size as libc::off_t) };
}

/// Waits until mapped bytes are in memory, and enters them in the page table.
pub fn populate(start: *const u8, size: usize) {
    advise(start, size, libc::MADV_POPULATE_READ);
}

/// Asks for huge pages as private memory is touched.
pub fn prefer_huge_pages(start: *const u8, size: usize) {
    advise(start, size, libc::MADV_HUGEPAGE);
}

/// Turns the whole huge pages within some mapped bytes into real ones, on Linux 6.1 and later. Contents stay as they are.
pub fn make_huge(start: *const u8, size: usize) {
    const MADV_COLLAPSE: libc::c_int = 25;
    advise(start, size, MADV_COLLAPSE);
}

pub fn disk_reads() -> DiskReads {
    super::disk_reads_of(libc::RUSAGE_THREAD)
}

pub fn sync(file: &File) -> io::Result<()> {
    file.sync_data()
}
