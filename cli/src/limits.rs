//! How much memory a command may take, checked before it is taken.

use anyhow::{Result, anyhow, bail};
use bytemuck::Zeroable;

/// The most that the tensors of one input file may hold together, and so may its results.
pub const FILE_BYTES: usize = 16 << 30;

/// The product of `factors`. An overflow gives `usize::MAX`, which no limit admits.
pub fn product(factors: &[usize]) -> usize {
    factors.iter().fold(1, |product, &factor| product.saturating_mul(factor))
}

/// Refuses `what`, which takes `bytes`, if that is more than `limit`.
pub fn check(what: &str, bytes: usize, limit: usize) -> Result<()> {
    if bytes > limit {
        let needed = if bytes == usize::MAX { "over 16 EiB".to_owned() } else { size(bytes) };
        bail!("{what} would take {needed}, and the limit is {}", size(limit));
    }
    Ok(())
}

/// `len` zeros, or an error where `vec!` would abort.
pub fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        anyhow!("out of memory: {} could not be allocated", size(product(&[len, size_of::<T>()])))
    })
}

/// All of `items`, or an error where `collect` would abort.
pub fn collect<T: Zeroable>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut all = zeroed(items.len())?;
    all.clear();
    all.extend(items);
    Ok(all)
}

/// A byte count for people to read.
pub fn size(bytes: usize) -> String {
    bytesize::ByteSize::b(bytes as u64).to_string()
}
