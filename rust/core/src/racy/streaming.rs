//! Stores that go around the cache, so that a line which is overwritten whole is not read first.
//!
//! x86 orders them with no other store, and Rust's `Release` compiles to nothing there. So a [`Stream`] begins and ends
//! with an `sfence`, and to everything outside it they are relaxed stores. `tests/loom.rs` has the argument.

use std::sync::atomic::AtomicU64;

use super::Stores;

/// The stores before it are visible before its own are, and those before the stores after it.
///
/// Until it is dropped, this thread must not otherwise touch the words that it has copied to.
pub struct Stream(());

impl Stores {
    /// A stream, if this processor has such stores.
    #[inline(always)]
    pub fn stream(self) -> Option<Stream> {
        self.can_stream().then(|| {
            fence();
            Stream(())
        })
    }
}

impl Drop for Stream {
    #[inline(always)]
    fn drop(&mut self) {
        fence();
    }
}

#[inline(always)]
fn fence() {
    // SAFETY: it only orders stores, and every x86-64 has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("sfence", options(nostack, preserves_flags));
    }
}

impl Stream {
    /// Fills `to` from as many words.
    #[inline(always)]
    pub fn copy(&self, from: &[AtomicU64], to: &[AtomicU64]) {
        assert_eq!(from.len(), to.len());
        // SAFETY: a stream exists only where the processor has AVX2, and the lengths are the same.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            copy(from, to);
        }
    }
}

/// # Safety
/// The processor has AVX2, and both are equally long.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    use std::arch::asm;

    let (mut from, mut to, end) = (from.as_ptr(), to.as_ptr(), to.as_ptr_range().end);
    /// Copies so many words with these two instructions.
    macro_rules! copy {
        ($words:literal, $load:literal, $store:literal, $class:ident) => {{
            asm!($load, $store, from = in(reg) from, to = in(reg) to, value = out($class) _, options(nostack, preserves_flags));
            (from, to) = (from.add($words), to.add($words));
        }};
    }
    // SAFETY: each copy ends at `end` or before, and the wide ones start at a multiple of 32.
    unsafe {
        while to < end && !to.addr().is_multiple_of(32) {
            copy!(1, "mov {value}, [{from}]", "movnti [{to}], {value}", reg);
        }
        while to.wrapping_add(8) <= end {
            copy!(4, "vmovdqu {value}, [{from}]", "vmovntdq [{to}], {value}", ymm_reg);
            copy!(4, "vmovdqu {value}, [{from}]", "vmovntdq [{to}], {value}", ymm_reg);
        }
        if to.wrapping_add(4) <= end {
            copy!(4, "vmovdqu {value}, [{from}]", "vmovntdq [{to}], {value}", ymm_reg);
        }
        while to < end {
            copy!(1, "mov {value}, [{from}]", "movnti [{to}], {value}", reg);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_stream_fills_just_its_words_at_every_alignment() {
        let values: Vec<AtomicU64> = (1..20).map(AtomicU64::new).collect();
        for (start, count) in (0..5).flat_map(|start| (0..20).map(move |count| (start, count))) {
            let (words, mut expected): (Vec<_>, _) = ((0..30).map(|_| AtomicU64::new(0)).collect(), vec![0; 30]);
            crate::racy::with_stores(|stores| {
                if let Some(stream) = stores.stream() {
                    stream.copy(&values[..count], &words[start..][..count]);
                    expected.splice(start..start + count, 1..=count as u64);
                }
            });
            assert_eq!(words.iter().map(|word| word.load(Relaxed)).collect::<Vec<_>>(), expected);
        }
    }
}
