//! The kernels that are compiled together and ship together.
//!
//! The order of a kernel's instructions can depend on which others are compiled with it. So the compiler
//! always gets one whole archive, and any build of a kernel gives the PTX that ships.

use fmha_abi::{Chip, KernelSpec};

/// Kernels that differ only in element type and head dim.
pub struct Archive {
    /// The name of its file.
    pub name: String,
    /// The chip that they run on.
    pub chip: Chip,
    /// In the order of the list.
    pub kernels: Vec<&'static KernelSpec>,
}

/// Every archive, in the order of the list.
pub fn all() -> Vec<Archive> {
    let mut archives: Vec<Archive> = Vec::new();
    for kernel in fmha_abi::kernels() {
        let name = kernel.archive().collect::<Vec<_>>().join("_");
        match archives.iter_mut().find(|archive| archive.name == name) {
            Some(archive) => archive.kernels.push(kernel),
            None => archives.push(Archive { name, chip: kernel.chip, kernels: vec![kernel] }),
        }
    }
    archives
}

/// The first archive of each chip whose name starts with each word, such as `decode`.
pub fn sample() -> Vec<Archive> {
    let (mut archives, mut taken) = (all(), Vec::new());
    archives.retain(|archive| {
        let kind = (archive.chip, archive.name.split('_').next().map(str::to_owned));
        let is_first = !taken.contains(&kind);
        taken.push(kind);
        is_first
    });
    archives
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Unpacking a kernel reads all those before it, at under 2 ms for each.
    #[test]
    fn an_archive_is_small_and_of_one_chip() {
        for Archive { name, chip, kernels } in all() {
            assert!(
                kernels.len() <= 32 && kernels.iter().all(|kernel| kernel.chip == chip),
                "{name}"
            );
        }
    }
}
