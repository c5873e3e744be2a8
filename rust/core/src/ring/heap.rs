//! Where a ring keeps one compressed field. Each lane has room for the worst case, and touches only what it needs.
//!
//! A lane's room is a list of blocks. A value and its base lie in one block, and a block is used again only once all
//! rows that refer to it have been announced as overwritten. So whoever finds a row intact has read its value whole.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Ring;
use crate::codec::{self, Encoder, Reference};
use crate::layout::Codec;
use crate::racy;

/// A block holds at least this many values with their bases, unless the lane is short or they are huge.
const VALUES: usize = 16;
const BLOCK_BYTES: usize = 64 << 20;

/// Offsets are in bytes from the start of the ring.
pub struct Heap {
    pub field: usize,
    /// For each lane, a word that says how far its blocks are filled, and then one for each block: the position after
    /// the last row that refers to it.
    pub table: usize,
    pub start: usize,
    pub blocks: usize,
    pub block_size: usize,
    /// The most that one row adds: a value and a new base.
    most: usize,
}

impl Heap {
    /// One without a place yet.
    pub fn new(field: usize, size: usize, capacity: usize) -> Heap {
        let most = (2 * size).next_multiple_of(8);
        let values = VALUES.min(capacity.div_ceil(4)).min(BLOCK_BYTES.div_ceil(most));
        Heap { field, table: 0, start: 0, blocks: capacity.div_ceil(values) + 2, block_size: values * most, most }
    }

    pub fn table_of(&self, lane: usize) -> usize {
        self.table + lane * (1 + self.blocks) * 8
    }

    pub fn block_of(&self, lane: usize, block: usize) -> usize {
        self.start + (lane * self.blocks + block) * self.block_size
    }
}

/// One writer's end of one lane's heap.
pub struct Appender {
    encoder: Box<dyn Encoder>,
    staged: Vec<u8>,
}

impl Default for Appender {
    fn default() -> Appender {
        Appender { encoder: codec::encoder(Codec::Lz4), staged: Vec::new() }
    }
}

impl Appender {
    /// Stores the value of the row at `position`, which has been announced.
    pub fn append(&mut self, ring: &Ring, heap: &Heap, lane: usize, position: u64, value: &[u8]) -> Reference {
        if value.is_empty() {
            return Reference { start: 0, length: 0, base: 0 };
        }
        let words = ring.backing.words(heap.table_of(lane), 1 + heap.blocks);
        let (ends, mut filled) = (&words[1..], words[0].load(Relaxed) as usize / 8 * 8);
        let (block, used) = (filled / heap.block_size, filled % heap.block_size);
        if used == 0 || block >= heap.blocks || used + heap.most > heap.block_size {
            filled = free_block(ring, lane, ends, position) * heap.block_size;
            self.encoder.restart();
        }
        ends[filled / heap.block_size].store(position + 1, Relaxed);
        let offset = heap.block_of(lane, 0) + filled;
        self.staged.clear();
        let staged = self.encoder.append(&mut self.staged, value, offset as u64);
        racy::write(ring.backing.words(offset, self.staged.len().div_ceil(8)), &self.staged);
        words[0].store((filled + self.staged.len().next_multiple_of(8)) as u64, Relaxed);
        let reference = self.encoder.relocate(staged, offset as u64);
        self.encoder.written(offset as u64);
        reference
    }
}

/// The first block that no row needs, so that the memory that was touched before is used again.
fn free_block(ring: &Ring, lane: usize, ends: &[AtomicU64], position: u64) -> usize {
    let oldest = (position + 1).saturating_sub(ring.lane_capacity());
    ends.iter().position(|end| end.load(Relaxed) <= oldest).unwrap_or_else(|| {
        // Killed writers have wasted room, so the oldest rows go early.
        let (end, block) = ends.iter().map(|end| end.load(Relaxed)).zip(0..).min().expect("a heap has blocks");
        ring.control(lane).lane.announce(end.min(position) + ring.lane_capacity());
        block
    })
}
