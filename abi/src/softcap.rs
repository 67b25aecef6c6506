//! The constants with which a kernel caps `q.k` before it is scaled.

use core::f64::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};

/// The kernels' tanh is off by about 2e-7 of the soft cap. Up to this cap, that does not show.
pub const SMALL_SOFTCAP: f32 = 256.0;

/// Up to [`RANGE`], `tanh(x)` is within 1.3e-7 of `LEAD * x * (u^3 + P * u + Q)`, where `u = x^2 + K`. That is
/// the closest odd polynomial of degree 7, in the form with the fewest operations.
const RANGE: f64 = 0.5;
const LEAD: f64 = -0.043_372_482_1;
const K: f64 = -1.010_252_363_829;
const P: f64 = 4.620_612_162_977;
const Q: f64 = -17.356_981_981_289;

/// That polynomial, for an `x` that is `q.k` itself. Its leading factor is left for the softmax's scale.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CapSeries {
    /// The largest `x` that it serves.
    pub range: f32,
    /// Its `K`, `P` and `Q`.
    pub terms: [f32; 3],
    /// Past the range, the result is `amplitude * tanh(x * ratio)`.
    pub amplitude: f32,
    /// `2 * ratio * log2(e)`.
    pub to_exponent: f32,
}

impl CapSeries {
    /// The series, and the scale that takes its result to the capped score. There is none for an unusual
    /// `cap`, or where a power of `scale / cap` would leave the range of f32.
    pub fn new(scale: f32, cap: f32) -> Option<(Self, f32)> {
        let ratio = f64::from(scale) / f64::from(cap);
        let square = ratio * ratio;
        let left_over = -LEAD * square * square * square * f64::from(scale);
        let series = Self {
            range: (RANGE / ratio) as f32,
            terms: [K / square, P / (square * square), Q / (square * square * square)]
                .map(|it| it as f32),
            amplitude: (f64::from(cap) / left_over) as f32,
            to_exponent: (2.0 * ratio * LOG2_E) as f32,
        };
        let fits = (1.0..=SMALL_SOFTCAP).contains(&cap) && (1e-4..=1e3).contains(&ratio);
        fits.then_some((series, left_over as f32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_is_as_close_as_the_exponential_form() {
        for (scale, cap) in [(0.0625, 50.0), (0.088, 30.0), (0.03, 256.0), (900.0, 1.0)] {
            let (CapSeries { range, terms: [k, p, q], .. }, left_over) =
                CapSeries::new(scale, cap).unwrap();
            for x in (-1000..=1000).map(|step| range * step as f32 / 1000.0) {
                let u = x.mul_add(x, k);
                let got = f64::from(-x * u.mul_add(u.mul_add(u, p), q)) * f64::from(left_over);
                let exact = (f64::from(x) * f64::from(scale) / f64::from(cap)).tanh();
                assert!((got / f64::from(cap) - exact).abs() < 2.5e-7, "{x} under {cap}");
            }
        }
    }
}
