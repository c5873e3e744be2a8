//! For a ring whose values live on a device: each row names the slot that has its values there.
//!
//! A lane takes a slot for each row, in a circle as long as its circle of rows, so a slot is taken again only when no
//! row names it any more. Slot 0 holds zeros. `storage/device_values.py` has the tables.

use crate::block::Values;
use crate::intake::Run;

/// The ring's first fields, `obs` and `action`, hold the slot.
const SLOT_FIELDS: usize = 2;

/// The slots that one block takes.
pub struct Slots {
    /// How many slots each lane has taken.
    counts: Vec<i64>,
    capacity: i64,
    /// The slot of each of the block's rows.
    column: Vec<i64>,
    /// For each row that was stored: its place in the answer, its lane and that lane's count before it.
    taken: Vec<(usize, usize, i64)>,
    /// The count before an episode's first row, until its step says which of the block's rows it comes before.
    first: Option<i64>,
}

impl Slots {
    pub fn new(counts: Vec<i64>, capacity: u64, rows: usize) -> Slots {
        let (column, taken) = (vec![0; rows], Vec::with_capacity(rows));
        Slots { counts, capacity: capacity as i64, column, taken, first: None }
    }

    fn slot(&self, lane: usize, count: i64) -> i64 {
        1 + count % self.capacity * self.counts.len() as i64 + lane as i64
    }

    /// Takes a slot for each row of `run`, and returns its columns with those slots.
    pub(super) fn take<'a>(&'a mut self, run: Run<'a>) -> Vec<Values<'a>> {
        for (row, (&lane, header)) in (run.first..).zip(run.lanes.iter().zip(run.headers)) {
            let count = self.counts[lane];
            self.counts[lane] += 1;
            self.column[row] = self.slot(lane, count);
            if header.timestep() == 0 {
                self.first = Some(count);
                continue;
            }
            self.taken.extend(self.first.take().map(|first| (row, lane, first)));
            self.taken.push((self.column.len() + row, lane, count));
        }
        let mut columns = run.columns.to_vec();
        for column in columns[..SLOT_FIELDS].iter_mut().filter(|column| !column.data.is_empty()) {
            column.data = bytemuck::cast_slice(&self.column);
        }
        columns
    }

    /// Calls `note` with each lane that has taken a slot, with its count and with the last of them.
    pub fn each_lane(&self, mut note: impl FnMut(usize, i64, i64)) {
        for &(_, lane, count) in &self.taken {
            note(lane, count + 1, self.slot(lane, count));
        }
    }

    /// Gives each of the block's rows the slot of the observation before it, and after all those the slot of its values.
    ///
    /// What was not stored, or is overwritten already, is left as it is in `slots`.
    pub fn answer(&self, slots: &mut [i64]) {
        for &(place, lane, count) in &self.taken {
            if count + self.capacity >= self.counts[lane] {
                slots[place] = self.slot(lane, count);
            }
        }
    }
}
