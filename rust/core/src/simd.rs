//! Runs loops with the widest vectors that this processor has. The wheel itself assumes only the first x86-64.

/// Runs `job`, compiled for AVX2 where there is that. Only what is inlined into it gains: mark it `#[inline(always)]`.
#[inline(always)]
pub fn widest(job: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(job: impl FnOnce()) {
            job();
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(job) };
    }
    job();
}
