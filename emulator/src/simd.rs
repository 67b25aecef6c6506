//! Picks the CPU's wide vector instructions at run time, so that the crate needs no build flags.

/// Runs `work`, compiled for AVX2 and FMA where the CPU has them. The results are the same.
///
/// Only inlined code gains, so `work` and its hot callees are marked `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the CPU has both features.
            return unsafe { with_avx2(work) };
        }
    }
    portable(work)
}

/// Out of line, so that its stack frame costs the vectorised path nothing.
#[inline(never)]
fn portable<R>(work: impl FnOnce() -> R) -> R {
    work()
}
