//! Getting rows from the disk before they are touched.
//!
//! Touching a mapped row that is not in memory waits for one read. Telling the kernel about a whole batch first lets
//! the disk work on all of them at once, but costs more than the gather itself when they are in memory already.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::threads;
use crate::layout::Place;
use crate::os::{self, DiskReads};
use crate::racy;
use crate::source::{Blob, Row, View};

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

/// Mapped bytes that are about to be read.
#[derive(Default)]
pub struct Regions(Vec<(Row, usize)>);

impl Regions {
    /// Adds some rows, with their slots in the planes among `fields`. Nothing is read.
    pub fn add_rows(&mut self, view: &impl View, track: usize, rows: Range<u64>, fields: &[usize]) {
        let layout = view.layout();
        view.runs(track, rows, |first, count| {
            self.0.push((first, count * layout.row_size));
            for field in fields.iter().map(|&field| &layout.fields[field]).filter(|field| !field.variable && count > 0)
            {
                if let Place::Plane { .. } = field.place {
                    self.0.extend(view.blob(first, field).map(|blob| (Row(blob.start), count * field.stride())));
                }
            }
        });
    }

    /// Adds a row's values for those of `fields` that cannot be found without reading the row.
    pub fn add_values(&mut self, view: &impl View, row: Row, fields: &[usize]) {
        for field in fields.iter().map(|&field| &view.layout().fields[field]) {
            if let (Place::Heap { .. }, Some(Blob { start, size, base })) = (field.place, view.blob(row, field)) {
                self.0.extend([(Row(start), size), (Row(base.as_ptr()), base.len())]);
            }
        }
    }

    /// Starts reading them all, and with `wait` also maps them. Then forgets them.
    pub fn request(&mut self, wait: bool) {
        self.merge();
        self.advise();
        if wait {
            self.0.iter().for_each(|&(start, size)| os::populate(start.0, size));
        }
        self.0.clear();
    }

    /// For many small regions, where mapping a page takes the kernel as long as asking the disk for it. Other threads
    /// map the first page of each while this one asks, so that its count of disk reads stays whole.
    pub fn request_scattered(&mut self) {
        self.merge();
        // SAFETY: each region has a readable byte.
        let map = |index: usize| unsafe { racy::touch(self.0[index].0.0) };
        threads::run_beside(|| self.advise(), self.0.len(), &map);
        self.0.clear();
    }

    fn advise(&self) {
        self.0.iter().for_each(|&(start, size)| os::will_need(start.0, size));
    }

    fn merge(&mut self) {
        self.0.retain(|&(_, size)| size > 0);
        self.0.sort_unstable();
        self.0.dedup_by(|(start, size), (before, merged)| {
            let distance = start.0.addr() - before.0.addr();
            let near = distance <= *merged + PAGE;
            if near {
                *merged = (*merged).max(distance + *size);
            }
            near
        });
    }
}
