//! The kernels that ship in this crate.

/// One kernel's PTX.
#[derive(Debug)]
pub(crate) struct Embedded {
    /// The name of its entry point.
    pub(crate) name: &'static str,
    /// The compute capability that it runs on.
    pub(crate) capability: (u32, u32),
    /// What it computes, in a line.
    pub(crate) summary: &'static str,
}

impl Embedded {
    pub(crate) fn ptx(&self) -> String {
        String::new()
    }
}

/// Reads memory and does nothing else, to measure bandwidth.
pub(crate) static READ: Embedded =
    Embedded { name: "read_only", capability: (9, 0), summary: "reads memory" };

/// Every kernel.
pub(crate) static ALL: &[&Embedded] = &[&READ];
