//! Files that appear whole and durably, and the locks of those who change them.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use super::system::links;
use super::{ByteLocks, Pauses, generation, identity, rename, sync, sync_path, try_exchange, try_lock_folder};

/// What tells a file from one that takes its name later, for as long as it is open or mapped.
pub type Identity = (u64, u64);

/// A lock on a whole file, which ends when this is dropped or the process dies.
pub struct FileLock {
    file: File,
    generation: u64,
}

impl FileLock {
    /// `None` if someone else's lock is in the way.
    pub fn try_new(file: File, shared: bool) -> io::Result<Option<FileLock>> {
        match if shared { file.try_lock_shared() } else { file.try_lock() } {
            Ok(()) => Ok(Some(FileLock { file, generation: generation() })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for FileLock {
    /// A child that was forked meanwhile has the descriptor too, so closing it would not be enough.
    fn drop(&mut self) {
        if self.generation == generation() {
            let _ = self.file.unlock();
        }
    }
}

/// Waits until no one else is changing this folder's files.
pub fn lock_folder(folder: &Path) -> io::Result<FileLock> {
    let mut pauses = Pauses::default();
    loop {
        match try_lock_folder(folder)? {
            Some(lock) => return Ok(lock),
            None => pauses.pause()?,
        }
    }
}

/// Whether a file has another name, or is a link to one.
pub fn is_linked(path: &Path) -> bool {
    path.is_symlink() || File::open(path).and_then(|file| links(&file)).is_ok_and(|count| count > 1)
}

/// Whether `path` still names the file with this identity.
pub fn names(path: &Path, known: Identity) -> bool {
    File::open(path).and_then(|file| identity(&file)).is_ok_and(|found| found == known)
}

/// Makes a file's contents durable. Writing to a file that was deleted succeeds and keeps nothing, so that fails here.
pub fn sync_data(file: &File) -> io::Result<()> {
    sync(file)?;
    if links(file)? == 0 { Err(deleted()) } else { Ok(()) }
}

/// "No such file", which has this number on every system.
pub fn deleted() -> io::Error {
    io::Error::from_raw_os_error(2)
}

/// A hidden file beside `path`, to be renamed to it.
pub fn draft(path: &Path) -> io::Result<NamedTempFile> {
    let create = |name: &Path| File::options().read(true).write(true).create_new(true).open(name);
    tempfile::Builder::new().make_in(folder_of(path), create)
}

/// Makes a file appear whole and durably. Unless `replace`, fails with `AlreadyExists` if the name is taken.
pub fn publish(path: &Path, bytes: &[u8], replace: bool) -> io::Result<()> {
    let mut file = draft(path)?;
    file.as_file_mut().write_all(bytes)?;
    sync(file.as_file())?;
    let mut draft = file.into_temp_path();
    if replace {
        rename(&draft, path)?;
        draft.disable_cleanup(true);
    } else {
        draft.persist_noclobber(path)?;
    }
    sync_name(path)
}

/// A draft may become a buffer's file while others wait for this byte, so it lies beyond those that a buffer locks.
const DRAFT_LOCK: std::ops::Range<u64> = 1 << 32..(1 << 32) + 1;

/// As `publish`, for a large file. Its draft has a fixed name, so that a killed attempt's is used again.
pub fn replace_with(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let mut name = std::ffi::OsString::from(".tmp-");
    name.push(path.file_name().unwrap_or_default());
    let draft = folder_of(path).join(name);
    let (file, _turn) = loop {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&draft)?;
        let locks = ByteLocks::open(&file, &draft)?;
        locks.lock(DRAFT_LOCK)?;
        // Whoever had the lock before may have renamed it.
        if names(&draft, identity(&file)?) {
            break (file, locks);
        }
    };
    let written = file.set_len(0).and_then(|()| write(&file)).and_then(|()| sync(&file));
    let renamed = written.and_then(|()| rename(&draft, path));
    renamed.inspect_err(|_| drop(fs::remove_file(&draft))).and_then(|()| sync_name(path))
}

/// Makes it durable that `path` exists, by syncing its folder.
pub fn sync_name(path: &Path) -> io::Result<()> {
    sync_path(folder_of(path))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Swaps two paths. That may take three renames, and a crash between them leaves `second` as `first` with `.old` added.
pub fn exchange(first: &Path, second: &Path) -> io::Result<()> {
    if try_exchange(first, second)? {
        return Ok(());
    }
    let mut aside = first.to_owned();
    aside.as_mut_os_string().push(".old");
    rename(second, &aside)?;
    rename(first, second).inspect_err(|_| drop(rename(&aside, second)))?;
    rename(&aside, first)
}

/// Removes a file or a folder, and returns whether it is gone. Windows keeps a file that is mapped.
pub fn remove(path: &Path) -> bool {
    if path.is_dir() && !path.is_symlink() {
        // `remove_dir_all` would stop at the first that stays.
        fs::read_dir(path).into_iter().flatten().flatten().for_each(|entry| _ = remove(&entry.path()));
        return fs::remove_dir(path).is_ok();
    }
    fs::remove_file(path).map_or_else(|error| error.kind() == ErrorKind::NotFound, |()| true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exchange_swaps() {
        let folder = tempfile::tempdir().unwrap();
        let (a, b) = (folder.path().join("a"), folder.path().join("b"));
        fs::write(&a, "1").unwrap();
        fs::write(&b, "2").unwrap();
        exchange(&a, &b).unwrap();
        assert_eq!((fs::read(a).unwrap(), fs::read(b).unwrap()), (b"2".into(), b"1".into()));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn byte_locks_exclude_others_and_not_their_holder_or_a_reader() {
        let file = NamedTempFile::new().unwrap();
        fs::write(file.path(), "text").unwrap();
        let [mine, theirs] = [(); 2].map(|()| ByteLocks::open(file.as_file(), file.path()).unwrap());
        assert!(mine.try_lock(1..2).unwrap() && theirs.try_lock(5..6).unwrap());
        assert!(!theirs.try_lock(1..2).unwrap() && !mine.try_lock(0..9).unwrap());
        assert!(theirs.try_lock(0..1).unwrap(), "a refused lock keeps nothing");
        assert_eq!(fs::read(file.path()).unwrap(), b"text");
        drop(theirs);
        assert!(mine.try_lock(0..9).unwrap());
    }

    #[test]
    fn a_folder_has_one_lock() {
        let folder = tempfile::tempdir().unwrap();
        let lock = lock_folder(folder.path()).unwrap();
        assert!(try_lock_folder(folder.path()).unwrap().is_none());
        drop(lock);
        assert!(try_lock_folder(folder.path()).unwrap().is_some());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
