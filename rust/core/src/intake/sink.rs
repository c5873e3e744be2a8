//! What a ring or a dataset is given.

use crate::Result;
use crate::block::Values;
use crate::episode::Tag;
use crate::layout::{Field, HEADER_BYTES, Header, Layout, Place};

/// Rows are packed a column at a time, in chunks of about this size.
const PACKED_BYTES: usize = 8 << 10;

/// The fields of one observation.
pub type Observation = Vec<Vec<u8>>;

/// The last row that an earlier writer, or a save, left in a lane.
pub struct Adopted {
    pub lane: usize,
    pub header: Header,
    pub obs: Observation,
    /// Its episode was open when the buffer was saved, and may go on.
    pub goes_on: bool,
}

/// Where rows go.
pub trait Sink {
    /// Whether it has `recall`. If not, the intake keeps a copy of each lane's last observation.
    const RECALLS: bool = false;

    /// Makes sure that rows for these lanes can be taken. It is called before anything is changed.
    fn admit(&mut self, lanes: &[usize]) -> Result<()>;
    /// One of the last rows that admitting has found.
    fn adopted(&mut self) -> Option<Adopted> {
        None
    }
    /// An episode of this lane that could still be adopted is cut.
    fn disown(&mut self, _lane: usize) {}
    /// The observation in the last row that it has stored in a lane, unless that is gone.
    fn recall(&self, _lane: usize) -> Option<Observation> {
        None
    }
    /// The lane's next row is the first of an episode. That row is a run by itself, and its step starts the next run.
    fn begin(&mut self, lane: usize, tag: &Tag);
    fn store(&mut self, run: Run) -> Result<()>;
    /// The lane's open episode gets no more rows.
    fn cut(&mut self, lane: usize) -> Result<()>;
    /// A call that stored or cut something is over.
    fn settle(&mut self) {}
    /// Whether taking `bytes` more for these lanes can mean waiting for a disk or a lock.
    fn may_wait(&self, lanes: &[usize], bytes: usize) -> bool;
}

/// Consecutive rows of some columns, each ready to be appended to its lane.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub lanes: &'a [usize],
    pub headers: &'a [Header],
    /// Every field of the layout.
    pub columns: &'a [Values<'a>],
    /// Where the run starts in the columns.
    pub first: usize,
}

impl<'a> Run<'a> {
    #[inline]
    pub(crate) fn split_at(self, count: usize) -> (Run<'a>, Run<'a>) {
        let (lanes, headers) = (self.lanes.split_at(count), self.headers.split_at(count));
        let rest = Run { lanes: lanes.1, headers: headers.1, first: self.first + count, ..self };
        (Run { lanes: lanes.0, headers: headers.0, ..self }, rest)
    }

    /// A field of the run's row `index`. If it is empty though the field is not variable, it stands for zeros.
    #[inline]
    pub(crate) fn value(&self, layout: &Layout, field: usize, index: usize) -> &'a [u8] {
        self.columns[field].get(&layout.fields[field], self.first + index)
    }

    /// Each field that lives in the row behind the header, with its offset and the run's values or none.
    #[inline(always)]
    pub(crate) fn each_in_row(&self, layout: &Layout, mut visit: impl FnMut(&Field, usize, &'a [u8])) {
        for (field, values) in layout.fields.iter().zip(self.columns) {
            if let Place::Row { offset: offset @ HEADER_BYTES.. } = field.place {
                visit(field, offset, values.data.get(self.first * field.size()..).unwrap_or_default());
            }
        }
    }

    /// Calls `take` with the index and the bytes of each row. References to a heap are left to it.
    #[inline(always)]
    pub(crate) fn each_packed(
        self,
        layout: &Layout,
        room: &mut Vec<u8>,
        mut take: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (row_size, mut rest) = (layout.row_size, self);
        let most = if self.lanes.len() == 1 { 1 } else { PACKED_BYTES.div_ceil(row_size) };
        while !rest.lanes.is_empty() {
            let chunk;
            (chunk, rest) = rest.split_at(most.min(rest.lanes.len()));
            let size = chunk.lanes.len() * row_size;
            room.resize(room.len().max(size), 0);
            let rows = &mut room[..size];
            pack(bytemuck::cast_slice(chunk.headers), HEADER_BYTES, rows, row_size, 0);
            chunk.each_in_row(layout, |field, offset, values| pack(values, field.size(), rows, row_size, offset));
            for index in 0..chunk.lanes.len() {
                take(chunk.first - self.first + index, &rows[index * row_size..][..row_size])?;
            }
        }
        Ok(())
    }
}

/// Copies values, or else zeros, to `offset` in each of `rows`.
#[inline]
fn pack(values: &[u8], size: usize, rows: &mut [u8], row_size: usize, offset: usize) {
    /// Copies each value as its first and its last `N` bytes, which takes less time than a call of `memcpy`.
    #[inline(always)]
    fn by_ends<const N: usize>(values: &[u8], size: usize, rows: &mut [u8], row_size: usize, offset: usize) {
        let (mut values, mut start) = (values, offset);
        while let Some(slot) = rows.get_mut(start..start + size) {
            let value;
            (value, values) = values.split_at(size);
            slot[..N].copy_from_slice(&value[..N]);
            slot[size - N..].copy_from_slice(&value[size - N..]);
            start += row_size;
        }
    }
    match if values.is_empty() { 0 } else { size } {
        1 => by_ends::<1>(values, 1, rows, row_size, offset),
        4..8 => by_ends::<4>(values, size, rows, row_size, offset),
        8 => by_ends::<8>(values, 8, rows, row_size, offset),
        9..16 => by_ends::<8>(values, size, rows, row_size, offset),
        16..=32 => by_ends::<16>(values, size, rows, row_size, offset),
        33..=64 => by_ends::<32>(values, size, rows, row_size, offset),
        65..=96 => by_ends::<48>(values, size, rows, row_size, offset),
        0 => rows.chunks_exact_mut(row_size).for_each(|row| row[offset..offset + size].fill(0)),
        _ => {
            let pairs = rows.chunks_exact_mut(row_size).zip(values.chunks_exact(size));
            pairs.for_each(|(row, value)| row[offset..offset + size].copy_from_slice(value));
        }
    }
}
