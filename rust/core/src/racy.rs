//! Copies to and from memory that another thread or process may be overwriting.
//!
//! A racing plain copy is undefined behaviour in Rust even if its result is thrown away. So writers store relaxed
//! atomic words, and readers load them, or on x86-64 use assembly loads, which act like relaxed loads of each byte
//! and are wider. Either way a reader may get a mix of old and new bytes, which the ring's protocol then detects.
//!
//! All the memory that is passed here lies in regions that start and end on a multiple of 8 bytes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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

#[cfg(not(target_arch = "x86_64"))]
pub use read_words as read;

/// Fills `target` from `source`.
///
/// # Safety
/// `source` is readable for the length of `target`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub unsafe fn read(source: *const u8, target: &mut [u8]) {
    use std::arch::asm;
    use std::arch::x86_64::__m128i;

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
        match size {
            0 => {}
            1 => copy!("movzx {:e}, byte ptr [{}]", reg, u32, u8, 0),
            2..4 => {
                copy!("movzx {:e}, word ptr [{}]", reg, u32, u16, 0);
                copy!("movzx {:e}, word ptr [{}]", reg, u32, u16, size - 2);
            }
            4..8 => {
                copy!("mov {:e}, dword ptr [{}]", reg, u32, u32, 0);
                copy!("mov {:e}, dword ptr [{}]", reg, u32, u32, size - 4);
            }
            8 => copy!("mov {}, qword ptr [{}]", reg, u64, u64, 0),
            9..16 => {
                copy!("mov {}, qword ptr [{}]", reg, u64, u64, 0);
                copy!("mov {}, qword ptr [{}]", reg, u64, u64, size - 8);
            }
            16..1024 => {
                let mut offset = 0;
                while offset < size - 16 {
                    copy!("movdqu {}, [{}]", xmm_reg, __m128i, __m128i, offset);
                    offset += 16;
                }
                copy!("movdqu {}, [{}]", xmm_reg, __m128i, __m128i, size - 16);
            }
            _ => asm!(
                "rep movsb",
                inout("rsi") source => _, inout("rdi") to => _, inout("rcx") size => _,
                options(nostack, preserves_flags),
            ),
        }
    }
}

/// Asks the processor for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults and changes nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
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
            (0..9).flat_map(|offset| (0..70).chain([1023, 1024, 2000]).map(move |size| (offset, size)))
        {
            for copy in [read, read_words] {
                let mut target = vec![0; size];
                // SAFETY: offset + size is within the words.
                unsafe { copy(words.as_ptr().cast::<u8>().add(offset), &mut target) };
                assert_eq!(target, bytes[offset..offset + size]);
            }
        }
    }
}
