//! Files in memory.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};

use super::system::WritableView;

static MAPS: AtomicUsize = AtomicUsize::new(0);
/// The bytes of all maps that copy on write.
static PRIVATE_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Windows charges such a map whole to the commit limit that all programs share, even if nothing is ever written.
const MOST_PRIVATE_BYTES: usize = if cfg!(windows) { 1 << 30 } else { usize::MAX };

/// Whether `count` more maps leave room for others. Linux allows a process 65,530.
pub fn may_map_more(count: usize) -> bool {
    MAPS.load(Relaxed) + count <= 1 << 15
}

/// Bytes of a file that never change. The file must have them all: touching a page beyond its end is a bus error.
pub struct Map {
    raw: MmapRaw,
    private_bytes: usize,
}

impl Map {
    pub fn new(file: &File, size: usize) -> io::Result<Map> {
        MmapOptions::new().len(size).map_raw_read_only(file).map(|raw| Map::counted(raw, 0))
    }

    /// A map for others to read. A stray write through [`Map::start`] changes neither the file nor any other map.
    ///
    /// Such a write gets its own copy of the page. On Windows it faults instead, once there are many of these maps.
    pub fn private(file: &File, offset: u64, size: usize) -> io::Result<Map> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(size);
        if size > MOST_PRIVATE_BYTES.saturating_sub(PRIVATE_BYTES.load(Relaxed)) {
            return options.map_raw_read_only(file).map(|raw| Map::counted(raw, 0));
        }
        // SAFETY: the bytes never change in the file.
        unsafe { options.no_reserve_swap().map_copy(file) }.map(|map| Map::counted(map.into(), size))
    }

    fn counted(raw: MmapRaw, private_bytes: usize) -> Map {
        MAPS.fetch_add(1, Relaxed);
        PRIVATE_BYTES.fetch_add(private_bytes, Relaxed);
        Map { raw, private_bytes }
    }

    pub fn start(&self) -> *mut u8 {
        self.raw.as_mut_ptr()
    }

    /// Has a fault read one page, not its neighbours too.
    pub fn expect_random_access(&self) {
        super::expect_random_access(self.raw.as_ptr(), self.raw.len());
    }
}

impl std::ops::Deref for Map {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: committed bytes never change, but for the commit in an index's header, which is not read from here.
        unsafe { std::slice::from_raw_parts(self.raw.as_ptr(), self.raw.len()) }
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        MAPS.fetch_sub(1, Relaxed);
        PRIVATE_BYTES.fetch_sub(self.private_bytes, Relaxed);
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
