//! Stores that go around the cache, so that a line which is overwritten whole is not read first.
//!
//! x86 orders them with no other store, and Rust's `Release` compiles to nothing there. So [`streaming`] puts an
//! `sfence` on either side of them, and to everything outside they are relaxed stores. `tests/loom.rs` has the argument.

use std::sync::atomic::AtomicU64;

/// Elsewhere, [`Stream::write`] is [`super::write`].
pub const HAS_STREAMING: bool = cfg!(target_arch = "x86_64");

/// It exists only between the fences.
pub struct Stream(());

/// Every store before `job` is visible before those of its stream are, and those before every store after `job`.
///
/// The job must not touch what it has written through the stream.
#[inline(always)]
pub fn streaming<T>(job: impl FnOnce(&Stream) -> T) -> T {
    fence();
    job(&Stream(()))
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
    /// Fills `words` with as many `bytes`.
    #[cfg(not(target_arch = "x86_64"))]
    #[inline(always)]
    pub fn write(&self, words: &[AtomicU64], bytes: &[u8]) {
        super::write(words, bytes);
    }

    /// Fills `words` with as many `bytes`. A cache line that they fill only in part gets plain stores.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn write(&self, words: &[AtomicU64], bytes: &[u8]) {
        assert_eq!(size_of_val(words), bytes.len());
        let ahead = (words.as_ptr().addr().wrapping_neg() % 64).min(bytes.len());
        let ((head, rest), (lines, _)) = (words.split_at(ahead / 8), bytes[ahead..].as_chunks::<64>());
        super::write(head, &bytes[..ahead]);
        for (to, from) in rest.as_chunks::<8>().0.iter().zip(lines) {
            // SAFETY: both have 64 bytes, and `to` is aligned to them. The stream ends with a fence.
            unsafe {
                std::arch::asm!(
                    "movdqu {a}, [{from}]",
                    "movdqu {b}, [{from} + 16]",
                    "movdqu {c}, [{from} + 32]",
                    "movdqu {d}, [{from} + 48]",
                    "movntdq [{to}], {a}",
                    "movntdq [{to} + 16], {b}",
                    "movntdq [{to} + 32], {c}",
                    "movntdq [{to} + 48], {d}",
                    from = in(reg) from.as_ptr(), to = in(reg) to.as_ptr(),
                    a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
        }
        super::write(&rest[lines.len() * 8..], &bytes[ahead + lines.len() * 64..]);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_stream_fills_just_its_words_at_every_alignment() {
        let values: Vec<u64> = (1..40).collect();
        for (start, count) in (0..9).flat_map(|start| (0..40).map(move |count| (start, count))) {
            let words: Vec<AtomicU64> = (0..50).map(|_| AtomicU64::new(0)).collect();
            streaming(|stream| stream.write(&words[start..][..count], bytemuck::cast_slice(&values[..count])));
            let mut expected = vec![0; 50];
            expected[start..][..count].copy_from_slice(&values[..count]);
            assert_eq!(words.iter().map(|word| word.load(Relaxed)).collect::<Vec<_>>(), expected);
        }
    }
}
