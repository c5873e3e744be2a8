//! Copies values straight from their columns into rows that readers may be copying.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::row::Address;

/// Knows the widest stores that this processor has.
#[derive(Clone, Copy)]
pub struct Stores {
    /// It is true only where the processor has AVX2.
    has_avx2: bool,
}

/// Runs `job`, compiled for the widest stores. Only what is inlined into it gains: mark it `#[inline(always)]`.
#[inline(always)]
pub fn with_stores(job: impl FnOnce(Stores)) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(job: impl FnOnce(Stores)) {
            job(Stores { has_avx2: true });
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(job) };
    }
    job(Stores::BASIC);
}

impl Stores {
    const BASIC: Stores = Stores { has_avx2: false };

    #[inline(always)]
    pub fn can_stream(self) -> bool {
        self.has_avx2
    }

    /// Stores `bytes` from the byte `offset` of `words` on. Nobody else may be writing those words.
    ///
    /// # Safety
    /// The bytes fit there.
    #[inline(always)]
    unsafe fn put(self, words: &[AtomicU64], offset: usize, bytes: &[u8]) {
        // SAFETY: the caller's promise, and the bytes are at least as many as each width. Only AVX2 gets 32.
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        unsafe {
            let to = words.as_ptr().cast::<u8>().add(offset);
            match bytes.len() {
                32.. if self.has_avx2 => return copy::<32>(to, bytes),
                16.. => return copy::<16>(to, bytes),
                8.. => return copy_ends::<8>(to, bytes),
                4.. => return copy_ends::<4>(to, bytes),
                _ => {}
            }
        }
        put_words(words, offset, bytes);
    }
}

/// Where one column goes in a row, and where it comes from while it is bound.
struct Part {
    column: usize,
    offset: usize,
    size: usize,
    first: Address,
    stride: usize,
}

/// Knows where some columns go in a row. Each `offset + size` is within `zeros`, which is as long as a row.
pub struct Filler {
    parts: Vec<Part>,
    zeros: Vec<u8>,
}

/// A filler with its columns. Each part's `first` has `count` values, `stride` apart, which live for `'a`.
#[derive(Clone, Copy)]
pub struct Bound<'a> {
    parts: &'a [Part],
    row_words: usize,
    count: usize,
}

impl Filler {
    /// Each of `parts` is a column's number, its offset in a row and its size.
    pub fn new(parts: impl Iterator<Item = [usize; 3]>, row_words: usize) -> Filler {
        let zeros = vec![0; 8 * row_words];
        let part = |[column, offset, size]: [usize; 3]| {
            assert!(offset <= zeros.len() && size <= zeros.len() - offset);
            Part { column, offset, size, first: Address(std::ptr::null()), stride: 0 }
        };
        Filler { parts: parts.map(part).collect(), zeros }
    }

    /// Takes `count` values from the value `first` on, of each column that `column` gives. An empty one is zeros.
    #[inline(always)]
    pub fn bind<'a>(&'a mut self, column: impl Fn(usize) -> &'a [u8], first: usize, count: usize) -> Bound<'a> {
        for part in &mut self.parts {
            let values = column(part.column);
            (part.first, part.stride) = if values.is_empty() {
                (Address(self.zeros.as_ptr()), 0)
            } else {
                (Address(values[first * part.size..][..count.saturating_mul(part.size)].as_ptr()), part.size)
            };
        }
        Bound { parts: &self.parts, row_words: self.zeros.len() / 8, count }
    }
}

impl Bound<'_> {
    /// Copies each column's value `index` into a row, which nobody else may be writing.
    #[inline(always)]
    pub fn fill(self, stores: Stores, row: &[AtomicU64], index: usize) {
        assert!(index < self.count && row.len() == self.row_words);
        for part in self.parts {
            // SAFETY: that value is bound, and each part fits in a row.
            unsafe {
                stores.put(
                    row,
                    part.offset,
                    std::slice::from_raw_parts(part.first.0.add(index * part.stride), part.size),
                );
            }
        }
    }
}

/// As `Stores::put`, with whole words, for any processor.
#[inline]
fn put_words(words: &[AtomicU64], mut offset: usize, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (word, skip) = (&words[offset / 8], offset % 8);
        let (part, rest) = bytes.split_at(bytes.len().min(8 - skip));
        let new = part.iter().rev().fold(0, |new, &byte| (new << 8) | u64::from(byte));
        let mask = u64::MAX >> (64 - 8 * part.len());
        word.store((word.load(Relaxed) & !(mask << (8 * skip))) | (new << (8 * skip)), Relaxed);
        (offset, bytes) = (offset + part.len(), rest);
    }
}

/// Copies blocks of `WIDTH` bytes, of which the last may overlap the one before.
///
/// # Safety
/// `to` lies in atomic words for the length of `bytes`, which is at least `WIDTH`. For 32 the processor has AVX2.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
unsafe fn copy<const WIDTH: usize>(to: *const u8, bytes: &[u8]) {
    let (last, mut offset) = (bytes.len() - WIDTH, 0);
    // SAFETY: the caller's promise, and no block starts after `last`.
    unsafe {
        while offset + WIDTH < last {
            store::<WIDTH>(to.add(offset), bytes.as_ptr().add(offset));
            store::<WIDTH>(to.add(offset + WIDTH), bytes.as_ptr().add(offset + WIDTH));
            offset += 2 * WIDTH;
        }
        if offset < last {
            store::<WIDTH>(to.add(offset), bytes.as_ptr().add(offset));
        }
        store::<WIDTH>(to.add(last), bytes.as_ptr().add(last));
    }
}

/// As `copy`, without a loop, for at most two blocks.
///
/// # Safety
/// As for `copy`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
unsafe fn copy_ends<const WIDTH: usize>(to: *const u8, bytes: &[u8]) {
    let last = bytes.len() - WIDTH;
    // SAFETY: the caller's promise.
    unsafe {
        store::<WIDTH>(to, bytes.as_ptr());
        store::<WIDTH>(to.add(last), bytes.as_ptr().add(last));
    }
}

/// Copies `WIDTH` bytes with one store.
///
/// # Safety
/// `from` is readable for `WIDTH` bytes, and `to` lies in atomic words for as many. For 32 the processor has AVX2.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
unsafe fn store<const WIDTH: usize>(to: *const u8, from: *const u8) {
    macro_rules! with {
        ($store:literal, $class:ident, $type:ty) => {{
            let value = from.cast::<$type>().read_unaligned();
            std::arch::asm!($store, value = in($class) value, to = in(reg) to, options(nostack, preserves_flags))
        }};
    }
    // SAFETY: the caller's promise.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        match WIDTH {
            4 => with!("mov dword ptr [{to}], {value:e}", reg, u32),
            8 => with!("mov qword ptr [{to}], {value}", reg, u64),
            16 => with!("movdqu [{to}], {value}", xmm_reg, super::Vector),
            _ => store_32(to, from),
        }
    }
    // SAFETY: the caller's promise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        match WIDTH {
            4 => with!("str {value:w}, [{to}]", reg, u32),
            8 => with!("str {value}, [{to}]", reg, u64),
            _ => with!("str {value:q}, [{to}]", vreg, super::Vector),
        }
    }
}

/// # Safety
/// As for `store`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn store_32(to: *const u8, from: *const u8) {
    // SAFETY: the caller's promise.
    unsafe {
        let value = from.cast::<std::arch::x86_64::__m256i>().read_unaligned();
        std::arch::asm!("vmovdqu [{}], {}", in(reg) to, in(ymm_reg) value, options(nostack, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_changes_only_its_own_bytes_at_every_offset_and_size() {
        let values: Vec<u8> = (1..=140).collect();
        for (offset, size) in (0..17).flat_map(|offset| (0..140).map(move |size| (offset, size))) {
            for way in 0..3 {
                let words: Vec<AtomicU64> = (0..20).map(|_| AtomicU64::new(u64::MAX)).collect();
                let mut filler = Filler::new([[0, offset, size]].into_iter(), 20);
                let bound = filler.bind(|_| &values, 0, 1);
                match way {
                    0 => with_stores(|stores| bound.fill(stores, &words, 0)),
                    1 => bound.fill(Stores::BASIC, &words, 0),
                    _ => put_words(&words, offset, &values[..size]),
                }
                let mut expected = vec![0xff; 160];
                expected[offset..][..size].copy_from_slice(&values[..size]);
                let found: Vec<u8> = words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect();
                assert_eq!(found, expected);
            }
        }
    }
}
