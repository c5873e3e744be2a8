//! What macOS does in place of the calls in `linux`. The feature `portable` has Linux do the same, to test it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::io::Errno;

use super::DiskReads;

/// A temporary file that is removed once no process has it open, however they end.
///
/// Other processes and new locks need its name, so it cannot be removed at once. Each user keeps a FIFO beside it
/// open for writing, and a shell removes both when it reads the end of that.
pub struct SharedMemory {
    pub file: File,
    pub path: PathBuf,
    user: Option<File>,
}

const REMOVE_AT_END: &str = r#"exec 3<&0; trap '' HUP INT TERM; { read -r _ <&3; /bin/rm -f -- "$@"; } &"#;

fn users(path: &Path) -> PathBuf {
    path.with_extension("users")
}

/// Opens a FIFO without waiting for its other end.
fn open_fifo(path: &Path, write: bool) -> io::Result<File> {
    File::options().read(!write).write(write).custom_flags(libc::O_NONBLOCK).open(path)
}

fn run(command: &mut Command) -> io::Result<()> {
    match command.current_dir("/").stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).status() {
        // A program that ignores SIGCHLD gets no status.
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => Ok(()),
        status => status?.success().then_some(()).ok_or_else(|| io::Error::other(format!("{command:?} failed"))),
    }
}

impl SharedMemory {
    pub fn new() -> io::Result<SharedMemory> {
        let temporary = tempfile::Builder::new().prefix("rollstore-").tempfile()?;
        let fifo = users(temporary.path());
        let name = super::c_string(&fifo)?;
        // SAFETY: the name is a C string.
        super::check(unsafe { libc::mkfifo(name.as_ptr(), 0o600) })?;
        let (_first_reader, user) = (open_fifo(&fifo, false)?, open_fifo(&fifo, true)?);
        let paths = [temporary.path(), &fifo];
        run(Command::new("/bin/sh").args(["-c", REMOVE_AT_END, "rollstore"]).args(paths).stdin(File::open(&fifo)?))?;
        let (file, path) = temporary.keep()?;
        Ok(SharedMemory { file, path, user: Some(user) })
    }

    /// Opens what another has made. It lasts for as long as anyone has it open.
    pub fn open(path: &Path) -> io::Result<SharedMemory> {
        let user = Some(open_fifo(&users(path), true)?);
        Ok(SharedMemory { file: File::options().read(true).write(true).open(path)?, path: path.into(), user })
    }
}

impl Drop for SharedMemory {
    /// The last user does not wait for the shell.
    fn drop(&mut self) {
        self.user = None;
        if open_fifo(&users(&self.path), false).and_then(|mut fifo| fifo.read(&mut [0])).is_ok() {
            let _ = (fs::remove_file(&self.path), fs::remove_file(users(&self.path)));
        }
    }
}

pub(super) fn path_again(_file: &File, path: &Path) -> PathBuf {
    path.to_owned()
}

/// Shared memory is a file here, so the room for it counts as well.
pub fn memory_limit() -> u64 {
    super::physical_memory().min(super::free_space(&std::env::temp_dir()).unwrap_or(u64::MAX))
}

/// A number that changes when the machine restarts.
pub fn boot_id() -> io::Result<u64> {
    #[cfg(target_os = "linux")]
    let id = fs::read("/proc/sys/kernel/random/boot_id")?;
    #[cfg(not(target_os = "linux"))]
    let id = {
        let (mut id, mut size, name) = ([0u8; 64], 64, c"kern.bootsessionuuid".as_ptr());
        // SAFETY: the name is a C string, and `size` is that of `id`.
        super::check(unsafe { libc::sysctlbyname(name, id.as_mut_ptr().cast(), &mut size, std::ptr::null_mut(), 0) })?;
        id
    };
    Ok(crc32fast::hash(&id).into())
}

/// Fills a new file with zeros.
pub fn reserve(mut file: &File, size: u64) -> io::Result<()> {
    io::copy(&mut io::BufReader::with_capacity(1 << 20, io::repeat(0).take(size)), &mut file).map(drop)
}

pub fn start_writeback(_file: &File, _offset: u64, _size: usize) {}

pub fn discard(_file: &File, _size: u64) {}

pub fn populate(start: *const u8, size: usize) {
    super::will_need(start, size);
}

pub fn prefer_huge_pages(_start: *const u8, _size: usize) {}

pub fn make_huge(_start: *const u8, _size: usize) {}

pub fn disk_reads() -> DiskReads {
    super::disk_reads_of(libc::RUSAGE_SELF)
}

/// On macOS `sync_all` is `F_FULLFSYNC`, which also empties the drive's cache.
pub fn sync(file: &File) -> io::Result<()> {
    or_plain_sync(file.sync_all(), file)
}

/// SMB mounts refuse a full sync. Any other error stands: a second sync could report success for lost pages.
fn or_plain_sync(full: io::Result<()>, file: &File) -> io::Result<()> {
    match full.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::NOTSUP | Errno::INVAL | Errno::NOTTY) => Ok(rustix::fs::fsync(file)?),
        _ => full,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_lasts_as_long_as_its_last_user() {
        let first = SharedMemory::new().unwrap();
        let (second, path) = (SharedMemory::open(&first.path).unwrap(), first.path.clone());
        reserve(&first.file, 10_000).unwrap();
        drop(first);
        assert_eq!(fs::read(&path).unwrap(), vec![0; 10_000]);
        drop(second);
        assert!(!path.exists() && !users(&path).exists());
    }

    #[test]
    fn only_a_refused_sync_is_tried_another_way() {
        let file = tempfile::tempfile().unwrap();
        assert!(or_plain_sync(Err(Errno::NOTSUP.into()), &file).is_ok());
        assert!(or_plain_sync(Err(Errno::IO.into()), &file).is_err());
    }
}
