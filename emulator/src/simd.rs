//! Picks the CPU's wide vector instructions at run time, so that the crate needs no build flags.
//! The results are the same with and without them.

use crate::registers::LANES;

/// How many products one wgmma adds to each sum.
pub const DEPTH: usize = 16;

/// The bits of two registers of f32.
pub type Sums = [[u32; LANES]; 2];

/// Runs `work`, compiled for AVX2 and FMA where the CPU has them.
///
/// Only inlined code gains, so `work` and its hot callees are marked `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if avx2::available() {
        // SAFETY: the CPU has the features.
        return unsafe { avx2::run(work) };
    }
    run(work)
}

/// Out of line, so that its stack frame costs the vectorised path nothing.
#[inline(never)]
fn run<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Adds `a[depth][lane] * b[depth][register][lane % 4]` to each sum, in order of depth.
#[inline(always)]
pub fn multiply_add(a: &[[f32; LANES]; DEPTH], b: &[[[f32; 4]; 2]; DEPTH], sums: &mut Sums) {
    #[cfg(target_arch = "x86_64")]
    if avx2::available() {
        // SAFETY: the CPU has the features.
        return unsafe { avx2::multiply_add(a, b, sums) };
    }
    portable_multiply_add(a, b, sums);
}

fn portable_multiply_add(a: &[[f32; LANES]; DEPTH], b: &[[[f32; 4]; 2]; DEPTH], sums: &mut Sums) {
    let sums: &mut [[[f32; 4]; LANES / 4]; 2] = bytemuck::cast_mut(sums);
    for (a, b) in a.iter().zip(b) {
        for (sums, b) in sums.iter_mut().zip(b) {
            for (sums, a) in sums.iter_mut().zip(a.as_chunks::<4>().0) {
                *sums = std::array::from_fn(|at| a[at].mul_add(b[at], sums[at]));
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{__m256, _mm256_fmadd_ps, _mm256_set_m128};

    use bytemuck::must_cast;

    use super::{DEPTH, LANES, Sums};

    #[inline(always)]
    pub fn available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn run<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    /// With intrinsics, as the compiler leaves this loop scalar.
    #[target_feature(enable = "avx2,fma")]
    pub fn multiply_add(a: &[[f32; LANES]; DEPTH], b: &[[[f32; 4]; 2]; DEPTH], sums: &mut Sums) {
        let mut vectors: [[__m256; 4]; 2] = must_cast(*sums);
        for (a, b) in a.iter().zip(b) {
            let a: [__m256; 4] = must_cast(*a);
            for (vectors, &b) in vectors.iter_mut().zip(b) {
                let b = _mm256_set_m128(must_cast(b), must_cast(b));
                for (sum, a) in vectors.iter_mut().zip(a) {
                    *sum = _mm256_fmadd_ps(a, b, *sum);
                }
            }
        }
        *sums = must_cast(vectors);
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use super::*;

    #[test]
    fn products_have_the_same_bits_on_every_cpu() {
        let wave = |index: usize| (index as f32).sin();
        let a = from_fn(|depth| from_fn(|lane| wave(depth * LANES + lane)));
        let b = from_fn(|depth| from_fn(|odd| from_fn(|at| wave(1000 + depth * 8 + odd * 4 + at))));
        let start: Sums = from_fn(|odd| from_fn(|lane| wave(odd * 77 + lane).to_bits()));
        let (mut fast, mut portable) = (start, start);
        multiply_add(&a, &b, &mut fast);
        portable_multiply_add(&a, &b, &mut portable);
        assert_eq!(fast, portable);
        assert_ne!(fast, start);
    }
}
