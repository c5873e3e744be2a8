//! Writes columns straight into rows that readers may be copying.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Some rows of a table, of which this thread is the only writer.
pub struct Rows<'a> {
    /// Each of `indices` has `size` bytes in it, from `index * size` on.
    table: &'a [AtomicU64],
    size: usize,
    indices: &'a [usize],
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn new(table: &'a [AtomicU64], size: usize, indices: &'a [usize]) -> Rows<'a> {
        let last = indices.iter().fold(0, |last, &index| index.max(last));
        assert!((last as u128 + 1) * size as u128 <= size_of_val(table) as u128);
        Rows { table, size, indices }
    }

    #[inline(always)]
    fn start(&self, index: usize) -> *const u8 {
        self.table.as_ptr().cast::<u8>().wrapping_add(index * self.size)
    }

    /// Brings the rows into the cache, with many misses in flight at once.
    #[inline(always)]
    pub fn touch(&self) {
        for &index in self.indices {
            for offset in (0..self.size).step_by(64).chain(self.size.checked_sub(1)) {
                // SAFETY: the byte is in a row, and so in the table.
                unsafe { super::touch(self.start(index).wrapping_add(offset)) };
            }
        }
    }

    /// Asks for the row after each.
    #[inline(always)]
    pub fn prefetch_next(&self) {
        self.indices.iter().for_each(|&index| super::prefetch_after(self.start(index + 1), self.size));
    }

    /// Stores the next `size` bytes of `values` at `offset` in each row, or zeros if there are no values.
    #[inline(always)]
    pub fn scatter(&self, offset: usize, size: usize, values: &[u8]) {
        assert!(offset <= self.size && size <= self.size - offset);
        if values.is_empty() {
            return self.merge(offset, size, |_, _| 0);
        }
        let values = &values[..self.indices.len() * size];
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        // SAFETY: the bytes are within a row, and there is a value for each row. Each size has its own copies.
        unsafe {
            match size {
                0 => {}
                1 => self.each::<1, 0>(offset, 1, values),
                2..4 => self.each::<2, 1>(offset, size, values),
                4 => self.each::<4, 0>(offset, 4, values),
                5..8 => self.each::<4, 1>(offset, size, values),
                8 => self.each::<8, 0>(offset, 8, values),
                9..16 => self.each::<8, 1>(offset, size, values),
                16 => self.each::<16, 0>(offset, 16, values),
                17..=32 => self.each::<16, 1>(offset, size, values),
                33..=48 => self.each::<16, 2>(offset, size, values),
                49..=64 => self.each::<16, 3>(offset, size, values),
                65..=80 => self.each::<16, 4>(offset, size, values),
                81..=96 => self.each::<16, 5>(offset, size, values),
                _ => self.each::<16, { usize::MAX }>(offset, size, values),
            }
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        self.merge(offset, size, |row, byte| values[row * size + byte]);
    }

    /// As `scatter`, with whole words, for any processor. `value` gives each byte of each row.
    #[inline(never)]
    fn merge(&self, offset: usize, size: usize, value: impl Fn(usize, usize) -> u8) {
        for (row, &index) in self.indices.iter().enumerate() {
            let (start, mut done) = (index * self.size + offset, 0);
            while done < size {
                let (word, skip) = (&self.table[(start + done) / 8], (start + done) % 8);
                let (mut bytes, count) = (word.load(Relaxed).to_le_bytes(), (8 - skip).min(size - done));
                for (byte, slot) in (done..).zip(&mut bytes[skip..skip + count]) {
                    *slot = value(row, byte);
                }
                word.store(u64::from_le_bytes(bytes), Relaxed);
                done += count;
            }
        }
    }

    /// Copies each value as `BLOCKS` blocks of `WIDTH` bytes, or as many as it takes, and then its last `WIDTH` bytes.
    ///
    /// # Safety
    /// `size` is at least `WIDTH`, `offset + size` is within a row, and `values` has `size` bytes for each row.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    #[inline(always)]
    unsafe fn each<const WIDTH: usize, const BLOCKS: usize>(&self, offset: usize, size: usize, values: &[u8]) {
        let blocks = if BLOCKS == usize::MAX { (size - 1) / WIDTH } else { BLOCKS };
        let mut from = values.as_ptr();
        for &index in self.indices {
            let to = self.start(index).wrapping_add(offset);
            // SAFETY: each block lies within `size` bytes of both; the last may overlap the one before.
            unsafe {
                for block in 0..blocks {
                    store::<WIDTH>(to.add(block * WIDTH), from.add(block * WIDTH));
                }
                store::<WIDTH>(to.add(size - WIDTH), from.add(size - WIDTH));
                from = from.add(size);
            }
        }
    }
}

/// Copies `WIDTH` bytes with one store.
///
/// # Safety
/// `from` is readable for so many bytes, and `to` lies in atomic words for so many.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
unsafe fn store<const WIDTH: usize>(to: *const u8, from: *const u8) {
    macro_rules! with {
        ($store:literal, $class:ident, $type:ty, $register:ty) => {{
            let value: $register = from.cast::<$type>().read_unaligned().into();
            std::arch::asm!($store, value = in($class) value, to = in(reg) to, options(nostack, preserves_flags))
        }};
    }
    // SAFETY: the caller's promise.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        match WIDTH {
            1 => with!("mov byte ptr [{to}], {value:l}", reg, u8, u32),
            2 => with!("mov word ptr [{to}], {value:x}", reg, u16, u32),
            4 => with!("mov dword ptr [{to}], {value:e}", reg, u32, u32),
            8 => with!("mov qword ptr [{to}], {value}", reg, u64, u64),
            _ => with!("movdqu [{to}], {value}", xmm_reg, super::Vector, super::Vector),
        }
    }
    // SAFETY: the caller's promise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        match WIDTH {
            1 => with!("strb {value:w}, [{to}]", reg, u8, u32),
            2 => with!("strh {value:w}, [{to}]", reg, u16, u32),
            4 => with!("str {value:w}, [{to}]", reg, u32, u32),
            8 => with!("str {value}, [{to}]", reg, u64, u64),
            _ => with!("str {value:q}, [{to}]", vreg, super::Vector, super::Vector),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_changes_only_its_own_bytes_at_every_offset_and_size() {
        const ROW: usize = 160;
        let values: Vec<u8> = (0..2 * ROW).map(|index| (index % 200 + 1) as u8).collect();
        for (offset, size) in (0..9).flat_map(|offset| (0..=ROW - offset).map(move |size| (offset, size))) {
            for way in 0..3 {
                let table: Vec<AtomicU64> = (0..3 * ROW / 8).map(|_| AtomicU64::new(u64::MAX)).collect();
                let (rows, mut expected) = (Rows::new(&table, ROW, &[2, 0]), vec![0xff; 3 * ROW]);
                let given = if way == 2 { &[0; 2 * ROW] } else { &values[..] };
                match way {
                    0 => rows.scatter(offset, size, &values),
                    1 => rows.merge(offset, size, |row, byte| values[row * size + byte]),
                    _ => rows.scatter(offset, size, &[]),
                }
                expected[2 * ROW + offset..][..size].copy_from_slice(&given[..size]);
                expected[offset..][..size].copy_from_slice(&given[size..][..size]);
                let found: Vec<u8> = table.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect();
                assert_eq!(found, expected);
            }
        }
    }
}
