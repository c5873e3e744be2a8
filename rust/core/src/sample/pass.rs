//! The pass that an epoch or blocks order is in, and the reading ahead of its blocks.

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::engine::Stream;
use super::feed::Feed;
use super::paging::Regions;
use super::starts::Starts;
use super::tour::{Tour, mix, part};
use crate::os;
use crate::source::{Source, View, with_view};

/// A block has from half this to this many bytes, enough to be read at the disk's sequential speed.
const BLOCK_BYTES: u64 = 2 << 20;
/// The blocks that are shuffled together. They wait in the page cache, with the next group, and take no other memory.
const GROUP_BLOCKS: u64 = 256;

pub struct Pass {
    pub starts: Arc<Starts>,
    pub tour: Tour,
    /// The positions of the tour that are this worker's.
    pub positions: Range<u64>,
    /// Every rank cuts its positions into this many batches, so that none is left waiting for another's step.
    pub batches: u64,
    /// The group that is in memory, and the thread that reads the one after, with its fork generation.
    ready: Option<u64>,
    ahead: Option<(u64, JoinHandle<()>)>,
}

impl Pass {
    pub fn new(
        feed: &Feed,
        starts: Arc<Starts>,
        stream: &Stream,
        number: u64,
        in_blocks: bool,
        batch_size: u64,
    ) -> Pass {
        let total = starts.count();
        let (block, group) = if in_blocks {
            let bytes = match &feed.source {
                Source::Dataset(dataset) => dataset.stored_size(),
                Source::Ring(ring) => ring.view().candidates() * ring.layout().bytes_per_row() as u64,
            };
            let block = 1 << (BLOCK_BYTES / (bytes / total.max(1)).max(1)).max(1).ilog2();
            (block, block * GROUP_BLOCKS)
        } else {
            (1, u64::MAX)
        };
        let tour = Tour::new(
            total,
            block,
            group,
            mix(stream.seed, number),
            stream.salt,
            part(total, stream.rank, stream.ranks),
        );
        let positions = part(tour.count(), stream.worker, stream.workers);
        let largest = |rank| {
            let (stretch, worker) = (part(total, rank, stream.ranks), stream.worker);
            let positions = part(stretch.end - stretch.start, worker, stream.workers);
            positions.end - positions.start
        };
        let batches = (0..stream.ranks).map(largest).max().unwrap_or(0).div_ceil(batch_size);
        Pass { starts, tour, positions, batches, ready: None, ahead: None }
    }

    /// Has the group of `position` in memory, and the next on its way.
    pub fn read_ahead(&mut self, feed: &Feed, position: u64) {
        let group = position / self.tour.group;
        if self.ready == Some(group) || !feed.source.on_disk() {
            return;
        }
        let reader = |group| {
            let (source, starts, fields) = (feed.source.clone(), self.starts.clone(), feed.plan.outside.clone());
            let (blocks, reach) = (self.tour.blocks_of(group), feed.window.reach);
            move || with_view!(&source, |view| read(view, &starts, &blocks, reach, &fields))
        };
        let (this, next) = (reader(group), reader(group + 1));
        if !(self.wait() && self.ready == group.checked_sub(1)) {
            this();
        }
        self.ready = Some(group);
        if (group + 1) * self.tour.group < self.positions.end {
            // Without a thread the group is read when it is reached.
            let thread = std::thread::Builder::new().name("rollstore-blocks".into()).spawn(next);
            self.ahead = thread.ok().map(|thread| (os::generation(), thread));
        }
    }

    /// Whether a thread of this process has read ahead.
    fn wait(&mut self) -> bool {
        self.forget_if_forked();
        self.ahead.take().is_some_and(|(_, thread)| thread.join().is_ok())
    }

    fn forget_if_forked(&mut self) {
        std::mem::forget(self.ahead.take_if(|(generation, _)| *generation != os::generation()));
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.forget_if_forked();
    }
}

fn read(view: &impl View, starts: &Starts, blocks: &[Range<u64>], reach: u64, fields: &[usize]) {
    let each_run = |visit: &mut dyn FnMut(usize, Range<u64>)| {
        for block in blocks {
            let mut index = block.start;
            while index < block.end {
                let (spot, count) = (starts.get(view, index), starts.run(view, index).min(block.end - index));
                let extent = view.extent(spot.track);
                let end = (spot.at + count + reach).min(extent.end);
                visit(spot.track, spot.at.max(extent.start).min(end)..end);
                index += count;
            }
        }
    };
    let mut regions = Regions::default();
    each_run(&mut |track, rows| regions.add_rows(view, track, rows, fields));
    regions.request(true);
    if !fields.is_empty() {
        each_run(&mut |track, rows| view.rows(track, rows, |row| regions.add_values(view, row, fields)));
        regions.request(true);
    }
}
