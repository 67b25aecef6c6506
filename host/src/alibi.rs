//! The slopes that ALiBi models are trained with.

/// The standard ALiBi slope of each of `heads` query heads, for
/// [`Tensors::alibi_slopes`](crate::Tensors::alibi_slopes).
///
/// For `n` heads, a power of two, they are `2^(-8 * i / n)` for `i` from 1 to `n`. Any other count
/// takes those of the power of two below it, and then every other slope of the one above. Heads that
/// are sharded across GPUs take their part of the whole model's slopes.
///
/// ```
/// assert_eq!(fmha::alibi_slopes(2), [1.0 / 16.0, 1.0 / 256.0]);
/// assert_eq!(fmha::alibi_slopes(3), [1.0 / 16.0, 1.0 / 256.0, 1.0 / 4.0]);
/// ```
pub fn alibi_slopes(heads: usize) -> Vec<f32> {
    let Some(bits) = heads.checked_ilog2() else { return Vec::new() };
    let power_of_two = 1 << bits;
    let step = |head: usize| match head.checked_sub(power_of_two) {
        None => head as f64 + 1.0,
        Some(extra) => extra as f64 + 0.5,
    };
    (0..heads).map(|head| (-8.0 * step(head) / power_of_two as f64).exp2() as f32).collect()
}
