//! Noticing a fork, and file locks that a forked child does not keep.

use std::cell::RefCell;
use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::{IntoRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static GENERATION: AtomicU64 = AtomicU64::new(0);
static LOCK_FILES: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { RefCell::new(None) };
}

fn lock_files() -> MutexGuard<'static, Vec<RawFd>> {
    LOCK_FILES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that is higher in a forked child than it was in the parent. Threads and locks belong to one generation.
#[inline]
pub fn generation() -> u64 {
    extern "C" fn before() {
        HELD_OVER_FORK.set(Some(lock_files()));
    }
    extern "C" fn in_parent() {
        HELD_OVER_FORK.take();
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        for descriptor in HELD_OVER_FORK.take().iter_mut().flat_map(|files| files.drain(..)) {
            // SAFETY: its `ByteLocks` is of the last generation now, and will not touch it again.
            unsafe { libc::close(descriptor) };
        }
    }
    static WATCH: Once = Once::new();
    // SAFETY: the handlers only take and release a mutex, count, and close descriptors.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
    GENERATION.load(Relaxed)
}

/// Exclusive locks on bytes of a file, which end when this is dropped or the process dies.
///
/// They belong to a descriptor of their own that is never mapped, and a forked child closes it at once: otherwise
/// the child would keep a dead parent's locks alive.
pub struct ByteLocks {
    descriptor: RawFd,
    generation: u64,
}

impl ByteLocks {
    /// `path` is where `file` was opened.
    pub fn open(file: &File, path: &Path) -> io::Result<ByteLocks> {
        let (path, generation) = (super::path_again(file, path), generation());
        let mut files = lock_files();
        let descriptor = OpenOptions::new().read(true).write(true).open(path)?.into_raw_fd();
        files.push(descriptor);
        Ok(ByteLocks { descriptor, generation })
    }

    /// Returns false if someone else has one of the bytes.
    pub fn try_lock(&self, bytes: Range<u64>) -> io::Result<bool> {
        match self.set(libc::F_WRLCK as _, bytes) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            other => other.map(|()| true),
        }
    }

    pub fn unlock(&self, bytes: Range<u64>) -> io::Result<()> {
        self.set(libc::F_UNLCK as _, bytes)
    }

    fn set(&self, kind: libc::c_short, bytes: Range<u64>) -> io::Result<()> {
        if self.generation != generation() {
            return Err(io::Error::from_raw_os_error(libc::EBADF));
        }
        // SAFETY: zeros are a valid `flock`, and the descriptor is open in this generation.
        unsafe {
            let mut lock: libc::flock = std::mem::zeroed();
            (lock.l_type, lock.l_start, lock.l_len) = (kind, bytes.start as _, (bytes.end - bytes.start) as _);
            super::check(libc::fcntl(self.descriptor, libc::F_OFD_SETLK, &lock)).map(drop)
        }
    }
}

impl Drop for ByteLocks {
    fn drop(&mut self) {
        if self.generation == generation() {
            // A child that was forked a moment ago may not have closed its copy yet. An empty range means all bytes.
            let _ = self.unlock(0..0);
            let mut files = lock_files();
            files.retain(|&descriptor| descriptor != self.descriptor);
            // SAFETY: the descriptor is ours, and open in this generation.
            unsafe { libc::close(self.descriptor) };
        }
    }
}
