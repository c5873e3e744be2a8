//! For a pass over data far beyond memory: reads the blocks that are shuffled together before they are drawn from.

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::eligible::Eligible;
use super::permutation::Shuffle;
use crate::os::{Owned, Regions};
use crate::sample::gather::{add_rows, add_values};
use crate::source::{Source, with_view};
use crate::view::View;

/// A block has from half this to this many bytes, enough to be read at the disk's sequential speed.
const BLOCK_BYTES: u64 = 2 << 20;
/// The blocks that are shuffled together. They wait in the page cache, with the next group, and take no other memory.
const GROUP_BLOCKS: u64 = 256;

pub struct Blocks {
    blobs: Vec<usize>,
    /// The group that is in memory, and the thread that reads the one after.
    ready: Option<u64>,
    ahead: Option<Owned<JoinHandle<()>>>,
}

impl Blocks {
    pub fn new(blobs: &[usize]) -> Blocks {
        Blocks { blobs: blobs.into(), ready: None, ahead: None }
    }

    /// The steps in a block and in a group, for a source with `steps` to draw.
    pub fn sizes(source: &Source, steps: u64) -> (u64, u64) {
        let bytes = match source {
            Source::Dataset(dataset) => dataset.stored_size(),
            Source::Ring(ring) => {
                let rows = |lane| ring.lane(lane).state.head.saturating_sub(ring.lane(lane).state.oldest + 1);
                (0..ring.lanes()).map(rows).sum::<u64>() * ring.layout().bytes_per_row() as u64
            }
        };
        let block = 1 << (BLOCK_BYTES / (bytes / steps).max(1)).max(1).ilog2();
        (block, block * GROUP_BLOCKS)
    }

    pub fn forget(&mut self) {
        (self.ready, self.ahead) = (None, None);
    }

    pub fn hand_over(&mut self) -> Blocks {
        std::mem::replace(self, Blocks::new(&self.blobs))
    }

    /// Has the group of the first position that is `left` in memory, and the next on its way.
    pub fn read_ahead(
        &mut self,
        source: &Source,
        reach: u64,
        eligible: &Arc<Eligible>,
        shuffle: &Shuffle,
        left: Range<u64>,
    ) {
        let group = left.start / shuffle.group;
        if self.ready == Some(group) {
            return;
        }
        let reader = |group| {
            let (source, eligible, blobs, blocks) =
                (source.clone(), eligible.clone(), self.blobs.clone(), shuffle.blocks_of(group));
            move || with_view!(&source.view(), |view| read(view, &eligible, &blocks, reach, &blobs))
        };
        let (this, next) = (reader(group), reader(group + 1));
        let was_read = self.ahead.take().and_then(Owned::into_inner).is_some_and(|thread| thread.join().is_ok());
        if !(was_read && self.ready == group.checked_sub(1)) {
            this();
        }
        self.ready = Some(group);
        if (group + 1) * shuffle.group < left.end {
            // Without a thread the group is read when it is reached.
            self.ahead = std::thread::Builder::new().name("rollstore-blocks".into()).spawn(next).ok().map(Owned::new);
        }
    }
}

fn read(view: &impl View, eligible: &Eligible, blocks: &[Range<u64>], reach: u64, blobs: &[usize]) {
    let each_run = |visit: &mut dyn FnMut(usize, Range<u64>)| {
        for block in blocks {
            let mut index = block.start;
            while index < block.end {
                let (spot, count) = eligible.run(index);
                let (extent, count) = (view.extent(spot.track), count.min(block.end - index));
                let end = (spot.at + count * eligible.stride() + reach).min(extent.end);
                visit(spot.track, spot.at.max(extent.start).min(end)..end);
                index += count;
            }
        }
    };
    let mut regions = Regions::default();
    each_run(&mut |track, rows| add_rows(&mut regions, view, track, rows, blobs));
    regions.request(true);
    if !blobs.is_empty() {
        each_run(&mut |track, rows| view.rows(track, rows, |row| add_values(&mut regions, view, row, blobs)));
        regions.request(true);
    }
}
