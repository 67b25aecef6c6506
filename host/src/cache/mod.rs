//! Writing to a cache on the device: appending new rows, and copying old ones.

mod append;
mod copy;
mod rope;

pub(crate) use self::append::Wanted;
pub use self::append::{Append, AppendPointers, Appender};
pub use self::copy::{Copier, Copies, CopyPointers};
pub use self::rope::Rope;
use crate::element::Kind;
use crate::problem::{
    CacheFormat, Checked, Operand, PE_DIM, Role, ScaleLayout, check_axes_are_disjoint,
    check_rows_are_disjoint,
};
use crate::{DType, Device, Error, Result, Strides, View, ViewMut};

/// A cache's tensors, borrowed for writing.
#[derive(Clone, Copy, Debug, Default)]
struct CacheMut<'a> {
    /// They came as [`ViewMut`]s, whose exclusive borrows last for `'a`.
    k: Option<View<'a>>,
    v: Option<View<'a>>,
    /// `k_pe`, and the scales of each token in K and in V.
    sides: [Option<View<'a>>; 3],
    /// If K and V came as one, the elements from K's start to V's.
    v_offset: Option<usize>,
}

impl<'a> CacheMut<'a> {
    fn pool(self, pool: ViewMut<'a>, v_offset: usize) -> Self {
        Self { k: Some(pool.0), v: Some(pool.0.offset(v_offset)), v_offset: Some(v_offset), ..self }
    }

    fn views(self) -> impl Iterator<Item = View<'a>> + Clone {
        self.k.into_iter().chain(self.v).chain(self.sides.into_iter().flatten())
    }
}

/// The setters of a [`CacheMut`] in the field `cache`.
macro_rules! cache_setters {
    () => {
        /// Gives the keys of the cache, as a plan reads them.
        pub fn k(mut self, k: impl Into<ViewMut<'a>>) -> Self {
            self.cache.k = Some(k.into().0);
            self
        }

        /// Gives its values, unless they are in its keys.
        pub fn v(mut self, v: impl Into<ViewMut<'a>>) -> Self {
            self.cache.v = Some(v.into().0);
            self
        }

        /// Gives one buffer that holds both. K starts with it, and V `v_offset` elements later. Their rows may
        /// alternate, as the problem's strides say, but may not overlap.
        pub fn pool(self, pool: impl Into<ViewMut<'a>>, v_offset: usize) -> Self {
            Self { cache: self.cache.pool(pool.into(), v_offset), ..self }
        }

        /// Gives the last 64 columns of its keys, if they are [apart](crate::Problem::with_k_pe_apart).
        pub fn k_pe(mut self, k_pe: impl Into<ViewMut<'a>>) -> Self {
            self.cache.sides[0] = Some(k_pe.into().0);
            self
        }

        /// Gives the [scales of each token](crate::Scale::PerTokenAndHead) in K, which a plan reads as `k_scale`.
        pub fn k_token_scales(mut self, scales: impl Into<ViewMut<'a>>) -> Self {
            self.cache.sides[1] = Some(scales.into().0);
            self
        }

        /// Likewise in V.
        pub fn v_token_scales(mut self, scales: impl Into<ViewMut<'a>>) -> Self {
            self.cache.sides[2] = Some(scales.into().0);
            self
        }
    };
}
use cache_setters;

/// The cache of a problem, in which each slot has rows of its own.
#[derive(Debug)]
pub(crate) struct Writable {
    pub(crate) problem: Checked,
    /// Those of K and of V.
    pub(crate) strides: [Strides; 2],
    /// K, V and the [sides](CacheMut::sides).
    operands: [Operand; 5],
}

impl Writable {
    /// `user` completes "must be ... for".
    fn new(problem: Checked, user: &str) -> Result<Self> {
        if problem.dtype == DType::Int8 {
            let allowed = format_args!("bf16, f16 or e4m3 for {user}");
            return Err(Error::invalid("dtype", problem.dtype, allowed));
        }
        let Some(v_strides) = problem.strides.v_rows() else {
            return Err(Error::invalid("v_transposed", true, format_args!("false for {user}")));
        };
        let (strides, shape) = ([problem.strides.k, v_strides], problem.shape);
        if problem.sizes.k > 0 {
            let (outer, tokens) = problem.cache.extents(shape.batch);
            let extents = [outer, tokens, shape.kv_heads];
            check_rows_are_disjoint("k_strides", strides[0], extents, problem.widths[1])?;
            check_rows_are_disjoint("v_strides", strides[1], extents, shape.value_dim)?;
            if let Some(strides) = problem.strides.k_pe {
                check_rows_are_disjoint("k_pe_strides", strides, extents, PE_DIM)?;
            }
        }
        let token_scales = |name, index: usize, elements| match problem.scales()[index] {
            ScaleLayout::PerSlot => Operand::required(name, Kind::F32, elements),
            _ => Operand::refused(name, Kind::F32, "unless the problem has such scales"),
        };
        let [k, v, k_pe] = [Role::K, Role::V, Role::KPe].map(|role| problem.operand(role));
        let k_scales = token_scales("k_token_scales", 1, problem.sizes.k_scale);
        let v_scales = token_scales("v_token_scales", 2, problem.sizes.v_scale);
        Ok(Self { problem, strides, operands: [k, v, k_pe, k_scales, v_scales] })
    }

    /// The strides and the width of what an append takes as its queries: all of each, or the part that is apart.
    pub(crate) fn appended_q(&self) -> (Strides, usize) {
        let Checked { shape, strides, .. } = &self.problem;
        strides.q_pe.map_or((strides.q, shape.head_dim), |strides| (strides, PE_DIM))
    }

    /// The addresses of its tensors, if they are what the problem asks, with so many `more` elements each.
    fn addresses(&self, device: &Device, cache: CacheMut<'_>, more: usize) -> Result<[u64; 5]> {
        let (mut addresses, views) = ([0; 5], [cache.k, cache.v].into_iter().chain(cache.sides));
        for (index, view) in views.enumerate() {
            addresses[index] = address(view, device, &self.operands[index].longer_by(more))?;
        }
        cache.v_offset.map_or(Ok(()), |offset| self.check_v_is_apart(offset))?;
        Ok(addresses)
    }

    fn check_addresses(&self, addresses: [u64; 5]) -> Result<()> {
        self.operands.iter().zip(addresses).try_for_each(|(it, address)| it.check_address(address))
    }

    /// The stride, the extent and the name of each axis of K or of V.
    fn axes(&self, strides: Strides) -> [(usize, usize, &'static str); 3] {
        let Checked { shape, cache, .. } = &self.problem;
        let (outer, tokens) = cache.extents(shape.batch);
        [
            (strides.outer, outer, "outer"),
            (strides.token, tokens, "token"),
            (strides.head, shape.kv_heads, "head"),
        ]
    }

    fn check_layers_are_apart(&self, layers: usize, stride: usize) -> Result<()> {
        let Checked { shape, sizes, cache, format, widths, .. } = &self.problem;
        match format {
            CacheFormat::TwoParts(_) | CacheFormat::PerToken if layers > 1 => {
                return Err(Error::invalid(
                    "layers",
                    layers,
                    "1 when the cache has tensors beside K and V",
                ));
            }
            CacheFormat::DeepSeek(format) if format.has_footer && sizes.k > 0 => {
                let axes = [self.axes(self.strides[0])[0], (stride, layers, "layer")];
                return check_axes_are_disjoint(
                    "layer_stride",
                    axes,
                    format.page_bytes(cache.extents(1).1),
                );
            }
            _ => {}
        }
        let mut tensors =
            self.strides.into_iter().zip([widths[1], shape.value_dim]).filter(|_| sizes.k > 0);
        tensors.try_for_each(|(strides, dim)| {
            let [outer, token, head] = self.axes(strides);
            check_axes_are_disjoint(
                "layer_stride",
                [outer, token, head, (stride, layers, "layer")],
                dim,
            )
        })
    }

    /// Refuses a V that starts at this `offset` from K and shares an element with it.
    fn check_v_is_apart(&self, offset: usize) -> Result<()> {
        let Checked { shape, sizes, .. } = &self.problem;
        if offset >= sizes.k {
            return Ok(());
        }
        if self.strides[0] != self.strides[1] {
            return Err(Error::invalid("v_strides", "not K's", "K's where their rows alternate"));
        }
        let axes = self.axes(self.strides[0]);
        // Either each row of V follows its key's, or K and V are one more axis.
        let as_one_row = check_axes_are_disjoint("v_offset", axes, offset + shape.value_dim);
        let [outer, token, head] = axes;
        let axes = [outer, token, head, (offset, 2, "K and V")];
        match offset >= shape.head_dim && as_one_row.is_ok() {
            true => Ok(()),
            false => check_axes_are_disjoint("v_offset", axes, shape.head_dim.max(shape.value_dim)),
        }
    }
}

/// An absent tensor has the address zero, which the launch judges.
fn address(view: Option<View<'_>>, device: &Device, operand: &Operand) -> Result<u64> {
    view.map_or(Ok(0), |view| view.checked_address(device, operand))
}

/// The type of integers that may have 64 bits.
fn integer_kind(is_i64: bool) -> Kind {
    if is_i64 { Kind::I64 } else { Kind::I32 }
}

fn is_i64(view: Option<View<'_>>) -> bool {
    view.is_some_and(|view| view.kind == Kind::I64)
}
