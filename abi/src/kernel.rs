//! What describes a kernel, and the macros that read a chip's list of them.

use crate::{
    AUXILIARY_THREADS, COMBINE_CTAS_PER_SM, Chip, Config, Element, LIST_TILES_THREADS,
    QUANTISE_THREADS, QUEUE_COMBINE_THREADS,
};

/// What a kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Attention.
    Attend(Config),
    /// Combines the partial results that a stream-K kernel left.
    Combine(Element),
    /// Combines those that a prefill kernel left.
    CombineQueue(Element),
    /// Merges finished results over different keys.
    Merge(Element),
    /// Quantises Q, K and V for Sage, with rows up to this wide.
    Quantise(Element, u32),
    /// Writes new keys and values into the cache.
    Append,
    /// Copies slots or pages within the cache.
    CopySlots,
    /// Packs a mask of bytes into bits.
    PackMask,
    /// Lists the KV tiles that a mask does not hide.
    ListTiles,
}

/// A kernel and its launch bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelSpec {
    /// The name of its entry point.
    pub name: &'static str,
    /// Where it runs.
    pub chip: Chip,
    /// Threads in a CTA.
    pub threads: u32,
    /// CTAs that must fit on an SM.
    pub ctas_per_sm: u32,
    /// The least dynamic shared memory of a CTA.
    pub shared_bytes: u32,
    /// What it does.
    pub job: Job,
}

impl KernelSpec {
    /// The launch bounds that follow from a job.
    pub const fn new(name: &'static str, chip: Chip, job: Job) -> Self {
        let (threads, ctas_per_sm, shared_bytes) = match job {
            Job::Attend(config) => {
                let shared_bytes = config.shared_bytes(config.min_stages) + config.scratch_bytes;
                (config.threads, config.ctas_per_sm, shared_bytes)
            }
            Job::Quantise(_, dim) => {
                // A tile lies in registers, and each warp has a row of f32 in shared memory.
                let ctas_per_sm = if dim <= 64 { 3 } else { 256 / dim };
                (QUANTISE_THREADS, ctas_per_sm, QUANTISE_THREADS / 32 * dim * 4)
            }
            Job::ListTiles => (LIST_TILES_THREADS, 1, LIST_TILES_THREADS / 32 * 4),
            Job::Combine(_) => (AUXILIARY_THREADS, COMBINE_CTAS_PER_SM, 0),
            Job::CombineQueue(_) => (QUEUE_COMBINE_THREADS, 1, 0),
            _ => (AUXILIARY_THREADS, 1, 0),
        };
        Self { name, chip, threads, ctas_per_sm, shared_bytes, job }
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

/// Hands a chip's list to the macro `$then`, as the chip and then `[name parts]: element, family { fields };`
/// for each kernel. A line under `for each element` stands for two, with the element inside its name.
#[doc(hidden)]
#[macro_export]
macro_rules! expand_kernels {
    (
        $then:ident, $chip:ident,
        for each element { $($stem:tt $rest:tt: $family:ident $fields:tt;)* }
        once { $($name:tt: $only_family:ident $only_fields:tt;)* }
    ) => {
        $then! {
            $chip,
            $([$stem "_bf16" $rest]: Bf16, $family $fields;)*
            $([$stem "_f16" $rest]: F16, $family $fields;)*
            $([$name]: Bf16, $only_family $only_fields;)*
        }
    };
}

/// The [`Job`] of one such line. Fields that it leaves out have their family's default.
#[macro_export]
macro_rules! job {
    ($element:ident, Combine {}) => { $crate::Job::Combine($crate::Element::$element) };
    ($element:ident, CombineQueue {}) => { $crate::Job::CombineQueue($crate::Element::$element) };
    ($element:ident, Merge {}) => { $crate::Job::Merge($crate::Element::$element) };
    ($element:ident, Quantise { dim: $dim:literal }) => {
        $crate::Job::Quantise($crate::Element::$element, $dim)
    };
    ($element:ident, $job:ident {}) => { $crate::Job::$job };
    ($element:ident, $family:ident { $($fields:tt)+ }) => {{
        #[allow(unused_imports, reason = "few lines name a variant")]
        use $crate::{CacheFormat::*, Scores::*};
        #[allow(clippy::needless_update, reason = "some lines give every field")]
        let family = $crate::$family { $($fields)+, ..$crate::$family::DEFAULT };
        $crate::Job::Attend(family.config($crate::Element::$element))
    }};
}

/// The [`KernelSpec`]s of a whole list.
macro_rules! specs {
    ($chip:ident, $([$($name:tt)*]: $element:ident, $family:ident $fields:tt;)*) => {
        &[$($crate::KernelSpec::new(
            concat!($($name),*),
            $crate::Chip::$chip,
            $crate::job!($element, $family $fields),
        ),)*]
    };
}
pub(crate) use specs;

/// Defines a family of attention kernels: the fields that its lines may give, with their defaults, and how
/// they make a [`Config`].
macro_rules! family {
    (
        $(#[$doc:meta])* $name:ident { $($field:ident: $type:ty = $default:expr),* }
        |$fields:pat_param, $element:ident| $config:expr
    ) => {
        $(#[$doc])*
        #[expect(missing_docs, reason = "the fields are named as in `Config`")]
        pub struct $name { $(pub $field: $type),* }

        impl $name {
            /// What a line leaves out.
            pub const DEFAULT: Self = Self { $($field: $default),* };

            /// The kernel with this output type.
            pub const fn config(self, $element: Element) -> Config {
                let $fields = self;
                $config
            }
        }
    };
}
pub(crate) use family;
