//! Remembers each lane's last observation, to tell whether the next transition follows on from it.

use super::{Observation, Run};
use crate::block::{BREAK, Block, SKIP};
use crate::layout::{Field, Layout, Place};
use crate::racy;
use crate::simd::widest;

/// Consecutive lanes are compared and replaced in one pass, in pieces of this size.
const PIECE_BYTES: usize = 128;
/// The pieces that come this much later are asked for, since the processor's own guesses stop at each page.
const AHEAD_BYTES: usize = 1024;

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

/// Marks the rows in which two pieces differ. They begin at the byte `start` of the block's own values of `size` bytes.
#[cold]
fn mark_breaks(block: &Block, marks: &mut Vec<u8>, size: usize, start: usize, own: &[u8], given: &[u8]) {
    for index in start / size..(start + own.len()).div_ceil(size) {
        let part = (index * size).saturating_sub(start)..((index + 1) * size - start).min(own.len());
        if own[part.clone()] != given[part] {
            mark_break(block, marks, block.rows.start + index);
        }
    }
}

/// Puts `after` in place of `own`. Where a piece of that is not as in `before`, `differ` gets its offset and both.
#[inline(always)]
fn replace(own: &mut [u8], before: &[u8], after: &[u8], differ: &mut impl FnMut(usize, &[u8], &[u8])) {
    let (pieces, rest) = own.as_chunks_mut::<PIECE_BYTES>();
    let whole = pieces.len() * PIECE_BYTES;
    if whole > 0 {
        let given = before.as_chunks::<PIECE_BYTES>().0.iter().zip(after.as_chunks::<PIECE_BYTES>().0);
        widest(
            #[inline(always)]
            || {
                for (index, (own, (before, after))) in pieces.iter_mut().zip(given).enumerate() {
                    for piece in [&*own, before, after] {
                        racy::ask(piece.as_ptr().wrapping_add(AHEAD_BYTES));
                        racy::ask(piece.as_ptr().wrapping_add(AHEAD_BYTES + 64));
                    }
                    if own.iter().zip(before).fold(0, |bits, (own, before)| bits | (own ^ before)) != 0 {
                        differ(index * PIECE_BYTES, own, before);
                    }
                    *own = *after;
                }
            },
        );
    }
    if *rest != before[whole..] {
        differ(whole, rest, &before[whole..]);
    }
    rest.copy_from_slice(&after[whole..]);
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
        let is_dense = is_range && !block.rows.is_empty() && block.all_marks() & SKIP == 0;
        for (index, (last, field)) in self.fields.iter_mut().zip(&layout.fields).enumerate() {
            let (before, after, size) = (block.before[index], block.columns[index], field.size());
            if let (Last::Packed(all), true) = (&mut *last, is_dense) {
                let bytes = block.rows.start * size..block.rows.end * size;
                let own = &mut all[block.lanes[block.rows.start] * size..][..bytes.len()];
                replace(own, &before.data[bytes.clone()], &after.data[bytes], &mut |start, own, given| {
                    mark_breaks(block, marks, size, start, own, given);
                });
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
