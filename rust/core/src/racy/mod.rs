//! Copies to and from memory that another thread or process may be overwriting.
//!
//! A racing plain copy is undefined behaviour in Rust even if its result is thrown away. So both sides use relaxed
//! atomic words, or loads and stores in assembly, which act like relaxed ones of each byte and are wider.
//! Either way a reader may get a mix of old and new bytes, which the ring's protocol then detects.
//!
//! All the memory that is passed here lies in regions that start and end on a multiple of 8 bytes.

mod stores;
mod streaming;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use self::stores::{Bound, Filler, Stores, with_stores};
pub use self::streaming::Stream;

/// Stores `bytes` and then zeros, to fill `words`.
#[inline]
pub fn write(words: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks::<8>();
    let (front, back) = words.split_at(whole.len());
    for (word, chunk) in front.iter().zip(whole) {
        word.store(u64::from_le_bytes(*chunk), Relaxed);
    }
    if let Some((partial, zeros)) = back.split_first() {
        partial.store(rest.iter().rev().fold(0, |word, &byte| (word << 8) | u64::from(byte)), Relaxed);
        zeros.iter().for_each(|word| word.store(0, Relaxed));
    }
}

/// # Safety
/// `source` is aligned to 8, and readable for 8 bytes.
#[inline(always)]
pub unsafe fn word(source: *const u8) -> u64 {
    // SAFETY: the caller's promise. Relaxed loads of a word are allowed on read-only memory too.
    unsafe { AtomicU64::from_ptr(source.cast_mut().cast()) }.load(Relaxed)
}

/// Fills `target` with relaxed loads of the aligned words that hold its bytes.
///
/// # Safety
/// `source` is readable for the length of `target`.
#[inline]
pub unsafe fn read_words(mut source: *const u8, mut target: &mut [u8]) {
    while !target.is_empty() {
        let skip = source.addr() % 8;
        // SAFETY: the aligned word around a readable byte is in the same region.
        let bytes = unsafe { word(source.sub(skip)) }.to_le_bytes();
        let count = target.len().min(8 - skip);
        match count {
            8 => target[..8].copy_from_slice(&bytes),
            _ => target[..count].copy_from_slice(&bytes[skip..skip + count]),
        }
        (source, target) = (source.wrapping_add(count), &mut target[count..]);
    }
}

/// Fills `target` from the start of `words`.
#[inline]
pub fn load(words: &[AtomicU64], target: &mut [u8]) {
    assert!(target.len() <= size_of_val(words));
    // SAFETY: the words are readable for that length.
    unsafe { read(words.as_ptr().cast(), target) }
}

/// Fills `target` from `source`.
///
/// # Safety
/// `source` is readable for the length of `target`.
#[inline(always)]
pub unsafe fn read(source: *const u8, target: &mut [u8]) {
    // SAFETY: the caller's promise.
    unsafe { read_in::<0>(source, target) }
}

/// As `read`, and without a loop if `BLOCKS` is not 0: the length is then above `16 * BLOCKS` by 1 to 16.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
#[inline(always)]
unsafe fn read_in<const BLOCKS: usize>(source: *const u8, target: &mut [u8]) {
    // SAFETY: the caller's promise.
    unsafe { read_words(source, target) }
}

/// One load of so many bytes: the instruction, the class of its register, and the types of that and of the value.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
macro_rules! with_load {
    (1, $then:ident, $at:expr) => { $then!("movzx {:e}, byte ptr [{}]", reg, u32, u8, $at) };
    (2, $then:ident, $at:expr) => { $then!("movzx {:e}, word ptr [{}]", reg, u32, u16, $at) };
    (4, $then:ident, $at:expr) => { $then!("mov {:e}, dword ptr [{}]", reg, u32, u32, $at) };
    (8, $then:ident, $at:expr) => { $then!("mov {}, qword ptr [{}]", reg, u64, u64, $at) };
    (16, $then:ident, $at:expr) => { $then!("movdqu {}, [{}]", xmm_reg, Vector, Vector, $at) };
}
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;

#[cfg(target_arch = "aarch64")]
#[rustfmt::skip]
macro_rules! with_load {
    (1, $then:ident, $at:expr) => { $then!("ldrb {:w}, [{}]", reg, u32, u8, $at) };
    (2, $then:ident, $at:expr) => { $then!("ldrh {:w}, [{}]", reg, u32, u16, $at) };
    (4, $then:ident, $at:expr) => { $then!("ldr {:w}, [{}]", reg, u32, u32, $at) };
    (8, $then:ident, $at:expr) => { $then!("ldr {}, [{}]", reg, u64, u64, $at) };
    (16, $then:ident, $at:expr) => { $then!("ldr {:q}, [{}]", vreg, Vector, Vector, $at) };
}
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint8x16_t;

/// As `read`, and without a loop if `BLOCKS` is not 0: the length is then above `16 * BLOCKS` by 1 to 16.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
unsafe fn read_in<const BLOCKS: usize>(source: *const u8, target: &mut [u8]) {
    use std::arch::asm;

    let (size, to) = (target.len(), target.as_mut_ptr());
    /// Copies the `$type` at `$offset`, which the caller keeps within both slices.
    macro_rules! copy {
        ($load:literal, $class:ident, $register:ty, $type:ty, $offset:expr) => {{
            let value: $register;
            asm!($load, out($class) value, in(reg) source.add($offset), options(nostack, readonly, preserves_flags));
            to.add($offset).cast::<$type>().write_unaligned(value as $type);
        }};
    }
    // SAFETY: each copy lies within `size` bytes; the last may overlap the one before.
    unsafe {
        match if BLOCKS > 0 { 16 } else { size } {
            0 => {}
            1 => with_load!(1, copy, 0),
            2..4 => {
                with_load!(2, copy, 0);
                with_load!(2, copy, size - 2);
            }
            4 => with_load!(4, copy, 0),
            5..8 => {
                with_load!(4, copy, 0);
                with_load!(4, copy, size - 4);
            }
            8 => with_load!(8, copy, 0),
            9..16 => {
                with_load!(8, copy, 0);
                with_load!(8, copy, size - 8);
            }
            #[cfg(target_arch = "x86_64")]
            1024.. => asm!(
                "rep movsb",
                inout("rsi") source => _, inout("rdi") to => _, inout("rcx") size => _,
                options(nostack, preserves_flags),
            ),
            _ => {
                for block in 0..if BLOCKS > 0 { BLOCKS } else { (size - 1) / 16 } {
                    with_load!(16, copy, block * 16);
                }
                with_load!(16, copy, size - 16);
            }
        }
    }
}

/// Fills each `size` bytes of `target` from the next of `sources`, in a loop that is compiled for that size.
///
/// # Safety
/// Each source is readable for `size` bytes, which is not 0.
#[inline(always)]
pub unsafe fn gather(sources: impl Iterator<Item = *const u8>, size: usize, target: &mut [u8]) {
    #[inline(always)]
    unsafe fn each<const BLOCKS: usize>(sources: impl Iterator<Item = *const u8>, size: usize, target: &mut [u8]) {
        for (slot, source) in target.chunks_exact_mut(size).zip(sources) {
            // SAFETY: the promise of `gather`'s caller.
            unsafe { read_in::<BLOCKS>(source, slot) };
        }
    }
    // SAFETY: the caller's promise, and each size has its number of blocks.
    unsafe {
        match size {
            1 => each::<0>(sources, 1, target),
            4 => each::<0>(sources, 4, target),
            8 => each::<0>(sources, 8, target),
            17..=32 => each::<1>(sources, size, target),
            33..=48 => each::<2>(sources, size, target),
            49..=64 => each::<3>(sources, size, target),
            65..=80 => each::<4>(sources, size, target),
            81..=96 => each::<5>(sources, size, target),
            _ => each::<0>(sources, size, target),
        }
    }
}

/// Brings the cache line of `address` in, with a load whose value nothing waits for.
///
/// A loop of these has many misses in flight at once. Prefetch instructions would not: Zen processors drop them
/// when they come in a burst, and a gather after such a burst was no faster than one without.
///
/// # Safety
/// `address` is readable.
#[inline(always)]
pub unsafe fn touch(address: *const u8) {
    // SAFETY: the caller's promise.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("movzx {:e}, byte ptr [{}]", out(reg) _, in(reg) address, options(nostack, readonly, preserves_flags));
    }
    // SAFETY: the caller's promise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("ldrb {:w}, [{}]", out(reg) _, in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Touches the bytes at `offsets` after each of `starts`. A few offsets get a loop without an inner one.
///
/// # Safety
/// They are readable.
#[inline(always)]
pub unsafe fn touch_all(starts: impl Iterator<Item = *const u8>, offsets: &[usize]) {
    #[inline(always)]
    unsafe fn each(starts: impl Iterator<Item = *const u8>, offsets: &[usize]) {
        // SAFETY: the promise of `touch_all`'s caller.
        starts.for_each(|start| offsets.iter().for_each(|&offset| unsafe { touch(start.add(offset)) }));
    }
    macro_rules! unrolled {
        ($($count:literal)*) => {$(
            if let Ok(offsets) = <[usize; $count]>::try_from(offsets) {
                // SAFETY: the caller's promise.
                return unsafe { each(starts, &offsets) };
            }
        )*};
    }
    unrolled!(2 3 4 5 6 7 8);
    // SAFETY: the caller's promise.
    unsafe { each(starts, offsets) }
}

/// Brings some items of a table into the cache, all at once, unless it is small enough to be there.
#[inline(always)]
pub fn touch_items<T>(table: &[T], indices: impl Iterator<Item = usize>) {
    const CACHED_BYTES: usize = 64 << 10;
    if size_of_val(table) > CACHED_BYTES {
        // SAFETY: a reference is readable.
        indices.filter_map(|index| table.get(index)).for_each(|item| unsafe { touch(std::ptr::from_ref(item).cast()) });
    }
}

/// Asks, without waiting, for where the next `size` bytes will be written after `end`, which need not be valid.
///
/// A row for each of many envs makes more streams than the processor follows by itself, and a store that misses
/// holds up all that come after it.
#[inline(always)]
pub fn prefetch_after(end: *const u8, size: usize) {
    (1..3).for_each(|line| ask(end.wrapping_add(line * 64)));
    if size > 128 {
        (3..5).for_each(|line| ask(end.wrapping_add(line * 64)));
    }
}

/// Asks, without waiting, for `size` bytes that are about to be written. `start` need not be valid.
#[inline(always)]
pub fn prefetch(start: *const u8, size: usize) {
    let (mut line, end) = (start.wrapping_sub(start.addr() % 64), start.wrapping_add(size));
    while line < end {
        ask(line);
        line = line.wrapping_add(64);
    }
}

/// Asks, without waiting, for the cache line of an address, which need not be valid.
#[inline(always)]
pub fn ask(_address: *const u8) {
    // SAFETY: a prefetch never faults and changes nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_give_what_was_written_at_every_offset_and_size() {
        let bytes: Vec<u8> = (0..2045u32).map(|index| (index * 7 + 1) as u8).collect();
        let words: Vec<AtomicU64> = (0..258).map(|_| AtomicU64::new(u64::MAX)).collect();
        write(&words, &bytes);
        assert_eq!((words[255].load(Relaxed) >> 40, words[257].load(Relaxed)), (0, 0));
        for (offset, size) in
            (0..9).flat_map(|offset| (0..100).chain([1023, 1024, 2000]).map(move |size| (offset, size)))
        {
            let twice = |source, target: &mut [u8]| {
                let mut both = vec![0; 2 * size];
                // SAFETY: as below.
                unsafe { gather([source; 2].into_iter(), size.max(1), &mut both) };
                target.copy_from_slice(&both[size..]);
            };
            let mut gathered = vec![0; size];
            twice(words.as_ptr().cast::<u8>().wrapping_add(offset), &mut gathered);
            assert_eq!(gathered, bytes[offset..offset + size]);
            for copy in [read, read_words] {
                let mut target = vec![0; size];
                // SAFETY: offset + size is within the words.
                unsafe { copy(words.as_ptr().cast::<u8>().add(offset), &mut target) };
                assert_eq!(target, bytes[offset..offset + size]);
            }
        }
    }
}
