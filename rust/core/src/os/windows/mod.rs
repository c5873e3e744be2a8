//! Windows. It neither deletes nor renames a mapped file, nor renames a folder with an open file in it.

mod locks;
mod memory;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::windows::ffi::OsStrExt;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

pub use locks::{ByteLocks, try_lock_folder};
pub use memory::*;
use windows_sys::Wdk::System::SystemInformation::{NtQuerySystemInformation, SystemTimeOfDayInformation};
use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION};
use windows_sys::Win32::Storage::FileSystem::{FILE_FLAG_BACKUP_SEMANTICS, GetDiskFreeSpaceExW};

use super::Identity;

fn check(succeeded: windows_sys::core::BOOL) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn has_code(error: &io::Error, code: u32) -> bool {
    error.raw_os_error() == Some(code as i32)
}

/// Tries again while a file is in someone's hands for a moment: a reader's, a virus scanner's, or an indexer's.
fn patiently<T>(mut attempt: impl FnMut() -> io::Result<T>, codes: &[u32]) -> io::Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error) if codes.iter().any(|&code| has_code(&error, code)) && started.elapsed().as_secs() < 2 => {
                std::thread::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}

/// There is no fork.
#[inline]
pub fn generation() -> u64 {
    0
}

/// A number that changes when the machine restarts: the time of the boot, less what the clock was moved by since.
pub fn boot_id() -> io::Result<u64> {
    const BOOT_TIME: usize = 0;
    const BOOT_TIME_BIAS: usize = 4;
    let mut words = [0u64; 6];
    // SAFETY: the size is that of `words`.
    match unsafe { NtQuerySystemInformation(SystemTimeOfDayInformation, words.as_mut_ptr().cast(), 48, null_mut()) } {
        0 => Ok(crc32fast::hash(&words[BOOT_TIME].wrapping_sub(words[BOOT_TIME_BIAS]).to_le_bytes()).into()),
        status => Err(io::Error::other(format!("the time of the boot is not known (status {status:#x})"))),
    }
}

pub fn identity(file: &File) -> io::Result<Identity> {
    winapi_util::file::information(file).map(|file| (file.volume_serial_number(), file.file_index()))
}

/// How many names a file has.
pub(super) fn links(file: &File) -> io::Result<u64> {
    winapi_util::file::information(file).map(|file| file.number_of_links())
}

pub fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    in_pieces(bytes.len(), ErrorKind::UnexpectedEof, |done| file.seek_read(&mut bytes[done..], offset + done as u64))
}

pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    in_pieces(bytes.len(), ErrorKind::WriteZero, |done| file.seek_write(&bytes[done..], offset + done as u64))
}

fn in_pieces(size: usize, at_end: ErrorKind, mut piece: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < size {
        done += Some(piece(done)?).filter(|&count| count > 0).ok_or(at_end)?;
    }
    Ok(())
}

pub fn sync(file: &File) -> io::Result<()> {
    file.sync_all()
}

/// Makes a file's contents, or the names in a folder, durable. Not every file system or user may sync a folder.
pub fn sync_path(path: &Path) -> io::Result<()> {
    let opened = File::options().write(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path);
    opened.and_then(|file| sync(&file)).or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    patiently(|| fs::rename(from, to), &[ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION])
}

pub fn try_exchange(_first: &Path, _second: &Path) -> io::Result<bool> {
    Ok(false)
}

/// The bytes that may still be written in a folder.
pub fn free_space(folder: &Path) -> io::Result<u64> {
    // The name of a network share must end with a backslash.
    let (name, mut free): (Vec<u16>, _) = (folder.join("").as_os_str().encode_wide().chain([0]).collect(), 0);
    // SAFETY: the name ends with a zero.
    check(unsafe { GetDiskFreeSpaceExW(name.as_ptr(), &mut free, null_mut(), null_mut()) }).map(|()| free)
}

/// A file that is not sparse gets its clusters as it grows.
pub fn reserve(file: &File, size: u64) -> io::Result<()> {
    file.set_len(size)
}

pub fn start_writeback(_file: &File, _offset: u64, _size: usize) {}

pub fn discard(_file: &File, _size: u64) {}
