//! What is asked of the operating system. The Linux-only calls are in `linux`, and their counterparts in `portable`.

mod fork;
#[cfg(target_os = "linux")]
mod linux;
mod map;
#[cfg(any(test, not(target_os = "linux")))]
#[cfg_attr(target_os = "linux", allow(dead_code))]
mod portable;
mod read_ahead;
pub mod threads;

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

pub use fork::{ByteLocks, Owned, generation};
#[cfg(target_os = "linux")]
pub use linux::*;
pub use map::{Map, SharedMap, may_map_more};
#[cfg(not(target_os = "linux"))]
pub use portable::*;
pub use read_ahead::{Region, Regions, Warmth};
use tempfile::NamedTempFile;

use crate::error::fail;

/// Random reads from pages of this size miss the TLB far less often.
pub const HUGE_PAGE: usize = 2 << 20;

/// What this thread has read from disks so far.
#[derive(Clone, Copy, Default)]
pub struct DiskReads {
    pub major_faults: u64,
    pub bytes: u64,
}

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

/// Runs `job` while no other process runs one for this folder.
pub fn in_turn<T>(folder: &Path, job: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    use std::os::fd::AsRawFd;
    let folder = File::open(folder)?;
    // SAFETY: the descriptor is open.
    let flock = |operation| check(unsafe { libc::flock(folder.as_raw_fd(), operation) });
    while let Err(error) = flock(libc::LOCK_EX) {
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    let outcome = job();
    // A child that was forked meanwhile has the descriptor too, so closing it would not be enough.
    flock(libc::LOCK_UN).and(outcome)
}

/// Whether a file has another name, or is a link to one.
pub fn is_linked(path: &Path) -> bool {
    std::fs::symlink_metadata(path).is_ok_and(|file| file.is_symlink() || file.nlink() > 1)
}

/// What tells a file from one that takes its name later, for as long as it is open or mapped.
pub fn identity(path: &Path) -> io::Result<(u64, u64)> {
    std::fs::metadata(path).map(|file| (file.dev(), file.ino()))
}

pub fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Makes a file's contents durable. Writing to a file that was deleted succeeds and keeps nothing, so that fails here.
pub fn sync_data(file: &File) -> io::Result<()> {
    file.sync_data()?;
    if file.metadata()?.nlink() == 0 { Err(io::Error::from_raw_os_error(libc::ENOENT)) } else { Ok(()) }
}

/// A hidden file beside `path`, to be renamed to it.
pub fn draft(path: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder_of(path))
}

/// Makes a file appear whole and durably. Unless `replace`, fails with `AlreadyExists` if the name is taken.
pub fn publish(path: &Path, bytes: &[u8], replace: bool) -> io::Result<()> {
    let mut file = draft(path)?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all()?;
    if replace { file.persist(path) } else { file.persist_noclobber(path) }?;
    sync_name(path)
}

/// As `publish`, for a large file. Its draft has a fixed name, so that a killed attempt's is used again.
pub fn replace_with(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let mut name = std::ffi::OsString::from(".tmp-");
    name.push(path.file_name().unwrap_or_default());
    let draft = folder_of(path).join(name);
    let (file, _turn) = loop {
        let file = File::options().write(true).create(true).truncate(false).open(&draft)?;
        let (opened, locks) = (file.metadata()?, ByteLocks::open(&path_again(&file, &draft))?);
        locks.lock(0..1)?;
        // Whoever had the lock before may have renamed it.
        if identity(&draft).is_ok_and(|found| found == (opened.dev(), opened.ino())) {
            break (file, locks);
        }
    };
    let written = file.set_len(0).and_then(|()| write(&file)).and_then(|()| file.sync_all());
    let renamed = written.and_then(|()| std::fs::rename(&draft, path));
    renamed.inspect_err(|_| drop(std::fs::remove_file(&draft))).and_then(|()| sync_name(path))
}

/// Makes it durable that `path` exists, by syncing its folder.
pub fn sync_name(path: &Path) -> io::Result<()> {
    File::open(folder_of(path))?.sync_all()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The bytes that may still be written on the file system of `file`.
pub fn free_space(file: &File) -> io::Result<u64> {
    use std::os::fd::AsRawFd;
    // SAFETY: zeros are a valid `statvfs`, which the call fills.
    unsafe {
        let mut status: libc::statvfs = std::mem::zeroed();
        check(libc::fstatvfs(file.as_raw_fd(), &mut status))?;
        #[allow(clippy::unnecessary_cast)] // The widths differ between systems.
        Ok(status.f_bavail as u64 * status.f_frsize as u64)
    }
}

/// Swaps two paths by three renames. A crash between them leaves `second`'s contents under a name ending in `.old`.
fn exchange_in_steps(first: &Path, second: &Path) -> io::Result<()> {
    let mut aside = first.as_os_str().to_owned();
    aside.push(".old");
    std::fs::rename(second, &aside)?;
    std::fs::rename(first, second).inspect_err(|_| drop(std::fs::rename(&aside, second)))?;
    std::fs::rename(&aside, first)
}
