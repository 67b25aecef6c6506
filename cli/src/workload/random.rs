//! The generated data. It is the same on every run.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use bytemuck::Pod;
use fmha::{Buffer, Device};

/// Eight times a prime: copies stay aligned to 16 bytes, and no nearby rows or pages are equal.
const PERIOD: usize = 8 * 131_071;

/// No normal value is larger: that would take a draw below the generator's smallest.
pub const LARGEST: f64 = 6.6;

/// One period of normal values. Zeros would flatter the timings, since they draw less power.
static NORMALS: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut generator = Generator::new();
    let box_muller = |_| (-2.0 * generator.unit().ln()).sqrt() * (TAU * generator.unit()).cos();
    (0..PERIOD).map(box_muller).map(|normal| normal as f32).collect()
});

/// Knuth's MMIX generator, which gives the same data in every release.
pub struct Generator(u64);

impl Generator {
    pub fn new() -> Self {
        Self(1)
    }

    /// The top 32 bits of the next state.
    pub fn word(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) as u32
    }

    /// The top 31 bits of the next state.
    pub fn draw(&mut self) -> usize {
        (self.word() >> 1) as usize
    }

    /// Above zero and at most one.
    fn unit(&mut self) -> f64 {
        (self.draw() + 1) as f64 / f64::from(1u32 << 31)
    }
}

/// The page ids below `count`, after a Fisher-Yates shuffle.
pub fn shuffled_pages(count: usize) -> Vec<i32> {
    let mut pages: Vec<i32> = (0..).take(count).collect();
    let mut generator = Generator::new();
    for last in (1..count).rev() {
        pages.swap(last, generator.draw() % (last + 1));
    }
    pages
}

/// An endless, periodic run of normal values. The device fills gigabytes with it in milliseconds,
/// and the host still knows every element.
pub struct Noise<T> {
    period: Vec<T>,
}

impl<T: Pod> Noise<T> {
    pub fn new(round: impl Fn(f32) -> T) -> Self {
        Self { period: NORMALS.iter().copied().map(round).collect() }
    }

    pub fn map<U>(&self, convert: impl Fn(T) -> U) -> Noise<U> {
        Noise { period: self.period.iter().copied().map(convert).collect() }
    }

    pub fn at(&self, index: usize) -> T {
        self.period[index % PERIOD]
    }

    /// Fills `elements` with the run from `start` on.
    pub fn read(&self, start: usize, elements: &mut [T]) {
        let rest_of_period = &self.period[start % PERIOD..];
        let (first, later) = elements.split_at_mut(rest_of_period.len().min(elements.len()));
        first.copy_from_slice(&rest_of_period[..first.len()]);
        for chunk in later.chunks_mut(PERIOD) {
            chunk.copy_from_slice(&self.period[..chunk.len()]);
        }
    }

    /// `len` elements from `start` on, on `device`.
    pub fn upload(&self, device: &Device, start: usize, len: usize) -> fmha::Result<Buffer<T>> {
        let mut period = vec![T::zeroed(); len.min(PERIOD)];
        self.read(start, &mut period);
        let mut buffer = device.zeros(len)?;
        buffer.fill_repeating(.., &period)?;
        Ok(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_come_in_one_shuffled_order() {
        assert_eq!(shuffled_pages(8), [7, 4, 3, 2, 5, 0, 1, 6]);
    }

    #[test]
    fn the_host_knows_what_the_device_holds_across_a_copy_boundary() {
        let device = Device::emulator(fmha::EmulatorOptions::default()).unwrap();
        let noise = Noise::new(|value| value);
        let start = 2 * PERIOD - 100;
        let buffer = noise.upload(&device, 7, start + 300).unwrap();

        let (mut on_device, mut on_host) = ([0.0; 300], [0.0; 300]);
        buffer.read_at(start, &mut on_device).unwrap();
        noise.read(7 + start, &mut on_host);
        assert_eq!(on_device, on_host);
        assert!(!on_host.contains(&0.0));
    }
}
