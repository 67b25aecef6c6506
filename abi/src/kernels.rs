//! What describes a kernel.

use crate::{QUANTISE_THREADS, Storage, Tiling};

/// A family of GPUs that runs the same PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// Hopper.
    Sm90,
    /// Blackwell, in data centres.
    Sm100,
}

impl Chip {
    /// The compute capabilities in the family.
    pub const fn capabilities(self) -> &'static [(u32, u32)] {
        match self {
            Self::Sm90 => &[(9, 0)],
            Self::Sm100 => &[(10, 0), (10, 3)],
        }
    }

    /// The oldest PTX version that has all that its kernels use.
    pub const fn ptx_version(self) -> (u32, u32) {
        match self {
            Self::Sm90 => (8, 1),
            Self::Sm100 => (8, 8),
        }
    }

    /// The first CUDA version, and the first driver, that run its kernels as designed. Before 12.4, the
    /// compiler serialises the wide kernels' wgmma, and before 12.3 graphs have no programmatic edges.
    pub const fn first_driver(self) -> ((u32, u32), u32) {
        match self {
            Self::Sm90 => ((12, 4), 550),
            Self::Sm100 => ((12, 9), 575),
        }
    }

    /// Whether its kernels have been run on such a GPU, and not only assembled and emulated.
    pub const fn has_run_on_hardware(self) -> bool {
        matches!(self, Self::Sm90)
    }
}

/// The type of the output, and of Q, K and V unless they have 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
}

/// What sets one attention kernel apart from the others. Every other option is a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    /// The type of the output.
    pub element: Element,
    /// The sizes of its tiles.
    pub tiling: Tiling,
    /// Whether V is stored with keys along its rows.
    pub v_transposed: bool,
    /// Which scores it computes.
    pub scores: Scores,
    /// Whether it can skip tiles, for Skip-Softmax.
    pub skips: bool,
    /// Whether Q and K are int8, with a scale for each block of tokens.
    pub sage: bool,
}

impl Variant {
    /// One with no flags. Each flag in the list of kernels is a method below.
    pub const fn new(element: Element, tiling: Tiling) -> Self {
        Self {
            element,
            tiling,
            v_transposed: false,
            scores: Scores::Full,
            skips: tiling.sparse,
            sage: false,
        }
    }

    /// Reads a transposed V.
    pub const fn transposed(self) -> Self {
        Self { v_transposed: true, ..self }
    }

    /// Computes only [`Scores::Plain`].
    pub const fn plain(self) -> Self {
        Self { scores: Scores::Plain, ..self }
    }

    /// Can skip tiles.
    pub const fn skips(self) -> Self {
        Self { skips: true, ..self }
    }

    /// Can widen e4m3.
    pub const fn widens(self) -> Self {
        Self { tiling: Tiling { storage: Storage::Widened, ..self.tiling }, ..self }
    }

    /// Can do both.
    pub const fn general(self) -> Self {
        self.skips().widens()
    }

    /// Is general, and reads lists and a compressed pool. Its loaders need the registers of a second block.
    pub const fn sparse(self) -> Self {
        let tiling = Tiling { sparse: true, keys: 64, blocks_per_sm: 1, ..self.tiling };
        Self { tiling, ..self }.general()
    }

    /// Keeps an e4m3 cache as it is. Past 64 columns, its longer tiles take the registers of a second block.
    pub const fn e4m3_cache(self) -> Self {
        let keys = if self.tiling.dim <= 128 { 128 } else { 64 };
        let blocks_per_sm = if self.tiling.dim <= 64 { 2 } else { 1 };
        let tiling = Tiling { storage: Storage::Bytes, keys, blocks_per_sm, ..self.tiling };
        Self { tiling, ..self }
    }

    /// Computes SageAttention.
    pub const fn sage(self) -> Self {
        Self { sage: true, ..self }
    }
}

/// Which scores a kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scores {
    /// Only `scale * q.k`, with a positive scale. That spares two of the softmax's
    /// instructions for each score.
    Plain,
    /// Any that fit in f32, with every option.
    Full,
}

/// What a kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Attention.
    Attend(Variant),
    /// Joins the partial results that a decode kernel left.
    Join(Element),
    /// Merges finished results over different keys.
    Merge(Element),
    /// Quantises Q, K and V for Sage, with rows up to this wide.
    Quantise(Element, u32),
    /// Writes new keys and values into the cache.
    Append,
    /// Packs a mask of bytes into bits.
    PackMask,
    /// Finds the first and the last key of each row of a mask.
    BoundMask,
    /// Only reads memory.
    Read,
}

/// Threads in a block of the kernels that join, merge, append and work on masks.
pub const SMALL_THREADS: u32 = 128;

/// Threads in a block of a read kernel.
pub const READ_THREADS: u32 = 1024;

/// Blocks of a read kernel that fill an SM.
pub const READ_BLOCKS_PER_SM: u32 = 2;

/// A kernel and its launch bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelSpec {
    /// The name of its entry and of its PTX file.
    pub name: &'static str,
    /// Where it runs.
    pub chip: Chip,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks that must fit on an SM.
    pub blocks_per_sm: u32,
    /// The least dynamic shared memory per block.
    pub shared_bytes: u32,
    /// What it does.
    pub job: Job,
}

impl KernelSpec {
    /// The launch bounds that follow from a job.
    pub const fn new(name: &'static str, chip: Chip, job: Job) -> Self {
        let (threads, blocks_per_sm, shared_bytes) = match job {
            Job::Attend(Variant { tiling, .. }) => {
                (tiling.threads(), tiling.blocks_per_sm, tiling.min_shared_bytes())
            }
            Job::Join(_) | Job::Merge(_) | Job::Append | Job::PackMask | Job::BoundMask => {
                (SMALL_THREADS, 1, 0)
            }
            Job::Quantise(_, dim) => {
                // A tile lies in registers, and each warp has a row of f32 in shared memory.
                let blocks_per_sm = if dim <= 64 { 3 } else { 256 / dim };
                (QUANTISE_THREADS, blocks_per_sm, QUANTISE_THREADS / 32 * dim * 4)
            }
            Job::Read => (READ_THREADS, READ_BLOCKS_PER_SM, 0),
        };
        Self { name, chip, threads, blocks_per_sm, shared_bytes, job }
    }

    /// The words in the name of the archive that its PTX ships in. Attention kernels that differ only in
    /// element type and head dim share one, and so do all the other kernels of a chip.
    pub fn archive(&self) -> impl Iterator<Item = &'static str> {
        let is_attention = matches!(self.job, Job::Attend(_));
        let is_numbered = |word: &str, stem| {
            word.strip_prefix(stem).is_some_and(|rest| rest.starts_with(char::is_numeric))
        };
        let words = self.name.split('_').filter(move |word| match is_attention {
            true => !is_numbered(word, "d") && !matches!(*word, "bf16" | "f16"),
            false => is_numbered(word, "sm"),
        });
        (!is_attention).then_some("auxiliary").into_iter().chain(words)
    }
}
