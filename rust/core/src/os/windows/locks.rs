//! Locks that end when their process dies.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsRawHandle;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_LOCK_VIOLATION, ERROR_SHARING_VIOLATION};
use windows_sys::Win32::Storage::FileSystem::{FILE_FLAG_DELETE_ON_CLOSE, LockFile, UnlockFile};

use super::{check, has_code, patiently};
use crate::os::FileLock;

/// A lock also bars reading and writing, so the bytes that are locked lie this far past those that are named.
const BEYOND: u64 = 1 << 62;

/// Exclusive locks on bytes of a file, which end when this is dropped or the process dies.
///
/// Windows lets no two overlap, even through one handle, and unlocks only exactly what it locked.
pub struct ByteLocks {
    file: File,
    /// The end of each held range, by its start.
    held: Mutex<BTreeMap<u64, u64>>,
}

impl ByteLocks {
    pub fn open(file: &File, _path: &Path) -> io::Result<ByteLocks> {
        Ok(ByteLocks { file: file.try_clone()?, held: Mutex::default() })
    }

    /// Returns false if someone else has one of the bytes.
    pub fn try_lock(&self, bytes: Range<u64>) -> io::Result<bool> {
        let (mut held, mut start, mut gaps) = (self.held(), bytes.start, Vec::new());
        for (&next, &end) in held.range(bytes.clone()).chain([(&bytes.end, &bytes.end)]) {
            gaps.extend((start < next).then_some((start, next)));
            start = end;
        }
        for (taken, &gap) in gaps.iter().enumerate() {
            if let Err(error) = self.set(gap, true) {
                gaps[..taken].iter().try_for_each(|&gap| self.set(gap, false))?;
                return if has_code(&error, ERROR_LOCK_VIOLATION) { Ok(false) } else { Err(error) };
            }
        }
        held.extend(gaps);
        Ok(true)
    }

    /// Ends the locks that start in these bytes.
    pub fn unlock(&self, bytes: Range<u64>) -> io::Result<()> {
        let mut held = self.held();
        while let Some((&start, &end)) = held.range(bytes.clone()).next() {
            held.remove(&start);
            self.set((start, end), false)?;
        }
        Ok(())
    }

    fn held(&self) -> MutexGuard<'_, BTreeMap<u64, u64>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, (start, end): (u64, u64), locked: bool) -> io::Result<()> {
        let ([low, high], [size_low, size_high]) = (bytemuck::cast(BEYOND + start), bytemuck::cast(end - start));
        let call = if locked { LockFile } else { UnlockFile };
        // SAFETY: the handle is open.
        check(unsafe { call(self.file.as_raw_handle(), low, high, size_low, size_high) })
    }
}

impl Drop for ByteLocks {
    fn drop(&mut self) {
        let _ = self.unlock(0..BEYOND);
    }
}

/// The lock of those who change a folder's files in turn, unless someone else has it.
///
/// A folder cannot be locked. This is a file in it, which no one else can open, and which goes when it is closed.
pub fn try_lock_folder(folder: &Path) -> io::Result<Option<FileLock>> {
    let mut options = File::options();
    options.write(true).create(true).share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    // Access is denied while the last holder's file is being deleted.
    match patiently(|| options.open(folder.join(".tmplocked")), &[ERROR_ACCESS_DENIED]) {
        Err(error) if has_code(&error, ERROR_SHARING_VIOLATION) => Ok(None),
        file => FileLock::try_new(file?, false),
    }
}
