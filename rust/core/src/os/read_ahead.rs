//! Getting rows from the disk before they are touched.
//!
//! Touching a mapped row that is not in memory waits for one read. Telling the kernel about a whole batch first lets
//! the disk work on all of them at once, but costs more than the gather itself when they are in memory already.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use super::{DiskReads, threads};
use crate::{os, racy};

/// A gather that took less than this waited for no disk.
const QUICK: Duration = Duration::from_micros(60);
/// Advice pays once one window in this many is not in memory.
const BREAK_EVEN: u64 = 40;
const PAGE: usize = 4096;

/// Finds out from this thread's disk reads whether the data is in memory.
#[derive(Clone, Copy, Default)]
pub struct Warmth {
    on_disk: bool,
    cold: bool,
    seen: DiskReads,
}

impl Warmth {
    pub fn new(on_disk: bool, cold: bool) -> Warmth {
        Warmth { on_disk, cold: on_disk && cold, seen: os::disk_reads() }
    }

    pub fn is_cold(&self) -> bool {
        self.cold
    }

    /// Runs `gather`, which takes `windows` windows and is told whether to give advice, and learns from it.
    #[inline]
    pub fn watch<T>(&mut self, windows: usize, gather: impl FnOnce(bool) -> T) -> T {
        let started = self.on_disk.then(Instant::now);
        let result = gather(self.cold);
        if started.is_some_and(|started| self.cold || started.elapsed() > QUICK) {
            let now = os::disk_reads();
            let faults = now.major_faults.saturating_sub(self.seen.major_faults);
            // Advice turns faults into reads that were asked for.
            let advised = if self.cold { now.bytes.saturating_sub(self.seen.bytes) / PAGE as u64 } else { 0 };
            (self.cold, self.seen) = ((faults + advised) * BREAK_EVEN > windows as u64, now);
        }
        result
    }
}

/// Some mapped bytes.
#[derive(Clone, Copy)]
pub struct Region<'map> {
    start: *const u8,
    size: usize,
    map: PhantomData<&'map ()>,
}

// SAFETY: its bytes are only touched.
unsafe impl Send for Region<'_> {}
// SAFETY: as above.
unsafe impl Sync for Region<'_> {}

impl<'map> Region<'map> {
    pub fn of<T>(items: &'map [T]) -> Region<'map> {
        Region { start: items.as_ptr().cast(), size: size_of_val(items), map: PhantomData }
    }

    /// # Safety
    /// The bytes stay readable for `'map`.
    pub unsafe fn at(start: *const u8, size: usize) -> Region<'map> {
        Region { start, size, map: PhantomData }
    }
}

/// Mapped bytes that are about to be read.
#[derive(Default)]
pub struct Regions<'map>(Vec<Region<'map>>);

impl<'map> Regions<'map> {
    pub fn add(&mut self, region: Region<'map>) {
        self.0.extend((region.size > 0).then_some(region));
    }

    /// Starts reading them all, and with `wait` also maps them. Then forgets them.
    pub fn request(&mut self, wait: bool) {
        self.merge();
        self.advise();
        if wait {
            self.0.iter().for_each(|region| os::populate(region.start, region.size));
        }
        self.0.clear();
    }

    /// For many small regions, where mapping a page takes the kernel as long as asking the disk for it. Other threads
    /// map the first page of each while this one asks, so that its count of disk reads stays whole.
    pub fn request_scattered(&mut self) {
        self.merge();
        // SAFETY: each region has a readable byte.
        let map = |index: usize| unsafe { racy::touch(self.0[index].start) };
        threads::run_beside(|| self.advise(), self.0.len(), &map);
        self.0.clear();
    }

    fn advise(&self) {
        self.0.iter().for_each(|region| os::will_need(region.start, region.size));
    }

    fn merge(&mut self) {
        self.0.sort_unstable_by_key(|region| region.start);
        self.0.dedup_by(|next, merged| {
            let distance = next.start.addr() - merged.start.addr();
            let near = distance <= merged.size + PAGE;
            if near {
                merged.size = merged.size.max(distance + next.size);
            }
            near
        });
    }
}
