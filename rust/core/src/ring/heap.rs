//! Where a ring keeps one compressed field. Each lane has room for the worst case, and touches only what it needs.
//!
//! A lane's room is a list of blocks. A value and its base lie in one block, and a block is used again only once all
//! rows that refer to it have been announced as overwritten. So whoever finds a row intact has read its value whole.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Ring;
use crate::codec::{self, Encoder, Reference};
use crate::error::fail;
use crate::layout::Codec;
use crate::{Result, os, racy};

/// A block holds at least this many values with their bases, unless the lane is short or they are huge.
const VALUES: usize = 16;
const BLOCK_BYTES: usize = 64 << 20;
/// Each time that a writer has stored this much more, it checks that the full ring will fit in the memory.
const CHECK_BYTES: u64 = 64 << 20;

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
    /// The bytes that the last value took.
    pub fn last_size(&self) -> usize {
        self.staged.len()
    }

    /// Stores the value of the row at `position`, which has been announced.
    pub fn append(&mut self, ring: &Ring, heap: &Heap, lane: usize, position: u64, value: &[u8]) -> Reference {
        self.staged.clear();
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

/// What a writer's rows have taken in the heaps, from which follows what the full ring will take.
#[derive(Default)]
pub struct Usage {
    rows: u64,
    bytes: u64,
    /// `bytes` when they were last found to fit.
    bytes_checked: u64,
}

impl Usage {
    pub fn count_row(&mut self, bytes: usize) {
        self.rows += 1;
        self.bytes += bytes as u64;
    }

    /// Fails if the ring would outgrow the memory at this rate. The writer has `lanes` lanes.
    #[inline]
    pub fn check(&mut self, ring: &Ring, lanes: usize) -> Result<()> {
        // A lane's first values say little, because they have no base to differ from.
        if self.bytes - self.bytes_checked < CHECK_BYTES || self.rows < (VALUES * lanes) as u64 || ring.in_file() {
            return Ok(());
        }
        let (each, slots) = (self.bytes / self.rows, ring.lane_capacity() * ring.lanes() as u64);
        let (needed, limit) = (ring.geometry.dense_size as u64 + each * slots, os::memory_limit());
        if needed > limit {
            fail!(
                Memory,
                "the buffer needs {needed} bytes and the memory holds {limit}, since a step compresses to {each} bytes: \
                 lower capacity, or give a path"
            );
        }
        self.bytes_checked = self.bytes;
        Ok(())
    }
}
