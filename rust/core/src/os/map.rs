//! Files in memory.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};

use super::system::WritableView;

static MAPS: AtomicUsize = AtomicUsize::new(0);

/// Whether `count` more maps leave room for others. Linux allows a process 65,530.
pub fn may_map_more(count: usize) -> bool {
    MAPS.load(Relaxed) + count <= 1 << 15
}

/// Bytes of a file that never change. The file must have them all: touching a page beyond its end is a bus error.
pub struct Map(MmapRaw);

impl Map {
    pub fn new(file: &File, size: usize) -> io::Result<Map> {
        MmapOptions::new().len(size).map_raw_read_only(file).map(Map::counted)
    }

    /// A map that can be written through [`Map::start`], which changes neither the file nor any other map.
    pub fn private(file: &File, offset: u64, size: usize) -> io::Result<Map> {
        // SAFETY: the bytes never change in the file.
        unsafe { MmapOptions::new().offset(offset).len(size).no_reserve_swap().map_copy(file) }
            .map(|map| Map::counted(map.into()))
    }

    fn counted(map: MmapRaw) -> Map {
        MAPS.fetch_add(1, Relaxed);
        Map(map)
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// Has a fault read one page, not its neighbours too.
    pub fn expect_random_access(&self) {
        super::expect_random_access(self.0.as_ptr(), self.0.len());
    }
}

impl std::ops::Deref for Map {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: committed bytes never change, but for the commit in an index's header, which is not read from here.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        MAPS.fetch_sub(1, Relaxed);
    }
}

/// A shared, writable map of a file's first bytes.
pub struct SharedMap {
    start: *mut u8,
    size: usize,
    view: WritableView,
}

// SAFETY: it only gives out its address.
unsafe impl Send for SharedMap {}
// SAFETY: as above.
unsafe impl Sync for SharedMap {}

impl SharedMap {
    pub fn new(file: &File, size: usize) -> io::Result<SharedMap> {
        WritableView::new(file, size).map(|view| SharedMap { start: view.start(), size, view })
    }

    #[inline]
    pub fn start(&self) -> *const u8 {
        self.start
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the map is aligned and lives as long as `self`, and everyone changes it only through atomics.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.size / 8) }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Has a fault read one page, not its neighbours too.
    pub fn expect_random_access(&self) {
        super::expect_random_access(self.start, self.size);
    }

    /// Makes the first `size` bytes durable. On macOS and Windows, only syncing `file` empties the drive's cache.
    pub fn flush(&self, file: &File, size: usize) -> io::Result<()> {
        self.view.write_back(size.min(self.size)).and_then(|()| super::sync(file))
    }
}
