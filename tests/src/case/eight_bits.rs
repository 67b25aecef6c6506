//! Tensors of eight bits, and their scales.

use fastrand::Rng;
use fmha::{DType, Sage, Scale};

use super::{Case, ROW_BYTES, Storage, ValueSource};

/// One of the three tensors that a run multiplies. The pool goes with K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Q,
    K,
    V,
}

/// The scale of an e4m3 tensor.
#[derive(Clone, Copy, Debug)]
pub enum Scaling {
    /// From 1/16 to 2, and no power of two.
    Random(Scale),
    /// One for the whole tensor.
    Constant(f32),
}

/// SageAttention: over 8-bit input if the case's type is int8, and otherwise quantising by itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blocks {
    /// The tokens to a scale in Q, K and V. `None` leaves them to the library.
    pub sizes: Option<[usize; 3]>,
    /// Whether a run over int8 is given `score_offsets`.
    pub has_offsets: bool,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Q, Self::K, Self::V];
}

impl Scaling {
    pub const PER_TENSOR: Option<Self> = Some(Self::Random(Scale::PerTensor));
    pub const PER_HEAD: Option<Self> = Some(Self::Random(Scale::PerHead));
    pub const PER_SEQUENCE: Option<Self> = Some(Self::Random(Scale::PerSequenceAndHead));

    pub fn shape(self) -> Scale {
        match self {
            Self::Random(shape) => shape,
            Self::Constant(_) => Scale::PerTensor,
        }
    }

    pub fn values(self, [batch, kv_heads]: [usize; 2], rng: &mut Rng) -> Vec<f32> {
        let count = match self.shape() {
            Scale::PerSequenceAndHead => batch * kv_heads,
            Scale::PerHead => kv_heads,
            _ => 1,
        };
        let value = |_| match self {
            Self::Random(_) => (5.0 * rng.f32() - 4.0).exp2(),
            Self::Constant(scale) => scale,
        };
        (0..count).map(value).collect()
    }
}

impl Blocks {
    const DEFAULT_SIZES: [usize; 3] = [1, 16, 128];

    pub fn of(sizes: [usize; 3]) -> Self {
        Self { sizes: Some(sizes), ..Self::default() }
    }

    pub fn size(self, part: Part) -> usize {
        self.sizes.unwrap_or(Self::DEFAULT_SIZES)[part as usize]
    }

    pub(super) fn declare(self) -> Sage {
        self.sizes.map_or(Sage::new(), |[q, k, v]| Sage::new().with_blocks(q, k, v))
    }
}

impl Case {
    /// The case over an e4m3 cache, with a scale for each head of K and of V.
    pub fn with_e4m3_cache(self) -> Self {
        let scales = [None, Scaling::PER_HEAD, Scaling::PER_HEAD];
        Self { e4m3_cache: true, scales, ..self }.fit_for_eight_bits()
    }

    /// The same with e4m3 queries too.
    pub fn in_e4m3(self) -> Self {
        Self { dtype: DType::E4m3, scales: [Scaling::PER_HEAD; 3], ..self }.fit_for_eight_bits()
    }

    /// The case under SageAttention, with Q of this type.
    pub fn with_sage(self, dtype: DType, blocks: Blocks) -> Self {
        let value_source = ValueSource::Apart;
        Self { dtype, sage: Some(blocks), value_source, ..self }.fit_for_eight_bits()
    }

    /// The case with every code standing for itself.
    pub fn unscaled(self) -> Self {
        Self { scales: [None; 3], ..self }
    }

    /// Drops what the library refuses beside an 8-bit tensor.
    pub fn fit_for_eight_bits(self) -> Self {
        let [q, k, v] = self.scales;
        let is_transposed = self.storage == Storage::TransposedV;
        Self {
            head_dim: self.head_dim.next_multiple_of(ROW_BYTES),
            value_dim: self.value_dim.next_multiple_of(ROW_BYTES),
            storage: if is_transposed { Storage::Dense } else { self.storage },
            scales: [q, k, v.filter(|_| self.value_source != ValueSource::InKeys)],
            ..self
        }
    }

    pub fn dtype_of(&self, part: Part) -> DType {
        match (part, self.dtype) {
            (Part::Q, dtype) => dtype,
            (Part::V, DType::Int8) => DType::E4m3,
            _ if self.e4m3_cache => DType::E4m3,
            (_, dtype) => dtype,
        }
    }

    pub fn out_dtype(&self) -> DType {
        if self.dtype == DType::F16 { DType::F16 } else { DType::Bf16 }
    }

    /// Rows start on multiples of this many elements.
    pub fn alignment(&self, part: Part) -> usize {
        ROW_BYTES / self.dtype_of(part).bytes()
    }
}
