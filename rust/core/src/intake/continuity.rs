//! Remembers each lane's last observation, to tell whether the next transition follows on from it.

use super::{Observation, Run};
use crate::block::{BREAK, Block, SKIP};
use crate::layout::{Field, Layout, Place};

/// Consecutive lanes are compared and replaced in chunks of about this size, which stay in the cache between the two.
const CHUNK_BYTES: usize = 8 << 10;

/// One field of the observation, for every lane.
enum Last {
    /// Small values lie back to back, so that consecutive lanes are compared and kept all at once.
    Packed(Vec<u8>),
    Apart(Vec<Vec<u8>>),
}

pub struct Continuity {
    fields: Vec<Last>,
}

impl Last {
    fn get(&self, field: &Field, lane: usize) -> &[u8] {
        match self {
            Last::Packed(all) => &all[lane * field.size()..][..field.size()],
            Last::Apart(each) => &each[lane],
        }
    }

    fn set(&mut self, field: &Field, lane: usize, value: &[u8]) {
        match self {
            Last::Packed(all) => all[lane * field.size()..][..value.len()].copy_from_slice(value),
            Last::Apart(each) => value.clone_into(&mut each[lane]),
        }
    }
}

/// `marks` are those of the block's own rows, or none yet.
#[cold]
fn mark_break(block: &Block, marks: &mut Vec<u8>, row: usize) {
    marks.resize(block.rows.len(), 0);
    marks[row - block.rows.start] |= BREAK;
}

impl Continuity {
    pub fn new(layout: &Layout, lanes: usize) -> Continuity {
        let last = |field: &Field| match field.place {
            Place::Row { .. } => Last::Packed(vec![0; lanes * field.size()]),
            _ => Last::Apart(vec![Vec::new(); lanes]),
        };
        Continuity { fields: layout.fields[..layout.obs_fields].iter().map(last).collect() }
    }

    /// Takes one transition for each of the block's lanes, and marks the breaks. `is_range` is true of the lanes.
    #[inline]
    pub fn across(&mut self, layout: &Layout, block: &Block, is_range: bool, marks: &mut Vec<u8>) {
        let is_dense = is_range && block.all_marks() & SKIP == 0;
        for (index, (last, field)) in self.fields.iter_mut().zip(&layout.fields).enumerate() {
            let (before, after, size) = (block.before[index], block.columns[index], field.size());
            if let (Last::Packed(all), true) = (&mut *last, is_dense) {
                let mut first = block.rows.start;
                while first < block.rows.end {
                    let mut count = block.rows.end - first;
                    if count * size > CHUNK_BYTES {
                        count = CHUNK_BYTES.div_ceil(size);
                    }
                    let own = &mut all[block.lanes[first] * size..][..count * size];
                    let given = &before.data[first * size..][..own.len()];
                    if own != given {
                        for (row, (own, given)) in (first..).zip(own.chunks_exact(size).zip(given.chunks_exact(size))) {
                            if own != given {
                                mark_break(block, marks, row);
                            }
                        }
                    }
                    own.copy_from_slice(&after.data[first * size..][..own.len()]);
                    first += count;
                }
                continue;
            }
            for row in block.rows.clone().filter(|&row| block.mark(row) & SKIP == 0) {
                if last.get(field, block.lanes[row]) != before.get(field, row) {
                    mark_break(block, marks, row);
                }
                last.set(field, block.lanes[row], after.get(field, row));
            }
        }
    }

    /// Takes at least one consecutive transition of one lane, and marks the breaks.
    pub fn along(&mut self, layout: &Layout, lane: usize, block: &Block, marks: &mut Vec<u8>) {
        for (index, (last, field)) in self.fields.iter_mut().zip(&layout.fields).enumerate() {
            let (before, after) = (block.before[index], block.columns[index]);
            let mut earlier = last.get(field, lane);
            for row in block.rows.clone() {
                if earlier != before.get(field, row) {
                    mark_break(block, marks, row);
                }
                earlier = after.get(field, row);
            }
            last.set(field, lane, after.get(field, block.rows.end - 1));
        }
    }

    /// Takes the observations of rows that are not compared.
    pub fn keep(&mut self, layout: &Layout, run: Run) {
        for (number, (last, field)) in self.fields.iter_mut().zip(&layout.fields).enumerate() {
            for (index, &lane) in run.lanes.iter().enumerate() {
                last.set(field, lane, run.value(layout, number, index));
            }
        }
    }

    pub fn get(&self, layout: &Layout, lane: usize) -> Observation {
        self.fields.iter().zip(&layout.fields).map(|(last, field)| last.get(field, lane).to_vec()).collect()
    }

    pub fn set(&mut self, layout: &Layout, lane: usize, obs: &[Vec<u8>]) {
        for ((last, field), value) in self.fields.iter_mut().zip(&layout.fields).zip(obs) {
            last.set(field, lane, value);
        }
    }

    /// Whether the observation before a row is this lane's last one. Changes nothing.
    pub fn follows(&self, layout: &Layout, lane: usize, block: &Block, row: usize) -> bool {
        let mut fields = self.fields.iter().zip(&layout.fields).zip(block.before);
        fields.all(|((last, field), before)| last.get(field, lane) == before.get(field, row))
    }
}
