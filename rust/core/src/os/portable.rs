//! What any Unix can do in place of the calls in `linux`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::DiskReads;

/// A temporary file, removed when this is dropped.
pub struct SharedMemory {
    pub file: File,
    pub path: PathBuf,
    generation: u64,
}

impl SharedMemory {
    pub fn new() -> io::Result<SharedMemory> {
        let (file, path) = tempfile::Builder::new().prefix("rollstore").tempfile()?.keep()?;
        Ok(SharedMemory { file, path, generation: super::generation() })
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        if self.generation == super::generation() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

pub fn path_again(_file: &File, path: &Path) -> PathBuf {
    path.to_owned()
}

/// Shared memory is a file here, so the room for it counts as well.
pub fn memory_limit() -> u64 {
    let room = File::open(std::env::temp_dir()).and_then(|folder| super::free_space(&folder));
    super::physical_memory().min(room.unwrap_or(u64::MAX))
}

pub fn boot_id() -> io::Result<u64> {
    let output = std::process::Command::new("/usr/sbin/sysctl").args(["-n", "kern.bootsessionuuid"]).output()?;
    Ok(crc32fast::hash(&output.stdout).into())
}

/// Fills a new file with zeros.
pub fn reserve(mut file: &File, size: u64) -> io::Result<()> {
    io::copy(&mut io::repeat(0).take(size), &mut file).map(drop)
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

pub fn exchange(first: &Path, second: &Path) -> io::Result<()> {
    super::exchange_in_steps(first, second)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn shared_memory_is_reserved_and_leaves_nothing() {
        let memory = SharedMemory::new().unwrap();
        let path = path_again(&memory.file, &memory.path);
        reserve(&memory.file, 10_000).unwrap();
        assert_eq!(fs::read(&path).unwrap(), vec![0; 10_000]);
        drop(memory);
        assert!(!path.exists());
    }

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
}
