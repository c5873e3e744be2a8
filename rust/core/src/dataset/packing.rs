//! Makes the bytes of rows from their columns.

use crate::Result;
use crate::intake::Run;
use crate::layout::{HEADER_BYTES, Layout};

/// Rows are packed a column at a time, in chunks of about this size.
const PACKED_BYTES: usize = 16 << 10;

/// Calls `take` with the index and the bytes of each of the run's rows. References to the heap are left to it.
#[inline(always)]
pub fn each_packed(
    run: Run,
    layout: &Layout,
    room: &mut Vec<u8>,
    mut take: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<()> {
    let (row_size, mut start) = (layout.row_size, 0);
    let most = if run.lanes.len() == 1 { 1 } else { PACKED_BYTES.div_ceil(row_size) };
    while start < run.lanes.len() {
        let count = most.min(run.lanes.len() - start);
        room.resize(room.len().max(count * row_size), 0);
        let rows = &mut room[..count * row_size];
        pack(bytemuck::cast_slice(&run.headers[start..]), HEADER_BYTES, rows, row_size, 0);
        for [field, offset, size] in layout.in_row() {
            let values = run.columns[field].data.get((run.first + start) * size..).unwrap_or_default();
            pack(values, size, rows, row_size, offset);
        }
        for index in 0..count {
            take(start + index, &rows[index * row_size..][..row_size])?;
        }
        start += count;
    }
    Ok(())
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
