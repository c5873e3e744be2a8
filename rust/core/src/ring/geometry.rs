//! Where each region of a ring lies.

use std::cell::Cell;

use super::heap::Heap;
use super::mutable::Slot;
use crate::Result;
use crate::error::fail;
use crate::layout::{Field, Layout, Place};

pub const MAX_LANES: usize = 1 << 16;
/// The description follows the fixed header.
pub const HEADER_BYTES: usize = 128;
/// Two cache lines, so that lanes with different writers share none.
pub const CONTROL_WORDS: usize = 16;
pub const RECORD_WORDS: usize = 5;
const ALIGNMENT: usize = 4096;

/// Offsets are in bytes. Each region holds its lanes one after the other.
pub struct Geometry {
    pub lanes: usize,
    /// Rows in a lane.
    pub capacity: u64,
    /// Episode records in a lane. An episode takes two rows or more, so a record outlives its episode's rows.
    pub records: u64,
    pub control: usize,
    pub table: usize,
    pub rows: usize,
    pub planes: Vec<usize>,
    /// For each plane that is mutable, where its updates are.
    pub updates: Vec<Option<usize>>,
    /// The size without the heaps, most of which is never touched.
    pub dense_size: usize,
    pub heaps: Vec<Heap>,
    pub size: usize,
}

impl Geometry {
    pub fn new(layout: &Layout, total: u64, lanes: usize, description: usize) -> Result<Geometry> {
        if !(1..=MAX_LANES).contains(&lanes) {
            fail!(Invalid, "num_envs: expected 1 to {MAX_LANES}, got {lanes}");
        }
        let capacity = total / lanes as u64;
        if capacity < 2 {
            fail!(Invalid, "capacity: expected at least {}, two observations for each env, got {total}", 2 * lanes);
        }
        let is_doubled = |field: &&Field| field.mutable || matches!(field.place, Place::Heap { .. });
        let doubled: usize = layout.fields.iter().filter(is_doubled).map(Slot::bytes).sum();
        let wanted = u128::from(total) * (layout.bytes_per_row() + doubled + RECORD_WORDS * 4) as u128;
        if wanted > 1 << 46 {
            fail!(Memory, "capacity: {total} observations need {wanted} bytes, more than the limit of 2^46");
        }
        let (records, slots) = (capacity / 2 + 2, capacity as usize * lanes);
        let size = Cell::new(HEADER_BYTES + description);
        let region = |bytes: usize| {
            size.set(size.get().next_multiple_of(ALIGNMENT) + bytes);
            size.get() - bytes
        };
        let control = region(lanes * CONTROL_WORDS * 8);
        let table = region(lanes * records as usize * RECORD_WORDS * 8);
        let rows = region(slots * layout.row_size);
        let planes = layout.planes.iter().map(|&field| region(slots * layout.fields[field].stride())).collect();
        let in_planes = layout.planes.iter().map(|&field| &layout.fields[field]);
        let updates = in_planes.map(|field| field.mutable.then(|| region(slots * Slot::bytes(field)))).collect();
        let dense_size = size.get();
        let mut heaps = Vec::new();
        for (number, field) in layout.fields.iter().enumerate().filter(|(_, it)| matches!(it.place, Place::Heap { .. }))
        {
            let mut heap = Heap::new(number, field.size(), capacity as usize);
            heap.table = region(lanes * (1 + heap.blocks) * 8);
            heap.start = region(lanes * heap.blocks * heap.block_size);
            heaps.push(heap);
        }
        let size = size.get();
        Ok(Geometry { lanes, capacity, records, control, table, rows, planes, updates, dense_size, heaps, size })
    }
}
