//! Where each region of a ring lies.

use crate::Result;
use crate::error::fail;
use crate::layout::Layout;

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
        let wanted = u128::from(total) * (layout.bytes_per_row() + RECORD_WORDS * 4) as u128;
        if wanted > 1 << 46 {
            fail!(Memory, "capacity: {total} observations need {wanted} bytes, more than the limit of 2^46");
        }
        let (records, slots) = (capacity / 2 + 2, capacity as usize * lanes);
        let mut size = HEADER_BYTES + description;
        let mut region = |bytes: usize| {
            size = size.next_multiple_of(ALIGNMENT) + bytes;
            size - bytes
        };
        let control = region(lanes * CONTROL_WORDS * 8);
        let table = region(lanes * records as usize * RECORD_WORDS * 8);
        let rows = region(slots * layout.row_size);
        let planes = layout.planes.iter().map(|&field| region(slots * layout.fields[field].stride())).collect();
        Ok(Geometry { lanes, capacity, records, control, table, rows, planes, size })
    }
}
