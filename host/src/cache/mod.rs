//! Writing to a cache on the device: appending new rows, and copying old ones.

mod append;
mod copy;
mod rope;

pub(crate) use self::append::Wanted;
pub use self::append::{Append, AppendPointers, Appender};
pub use self::copy::{Copier, Copies, CopyPointers};
pub use self::rope::Rope;
use crate::element::Kind;
use crate::problem::{Checked, Operand, Role, check_axes_are_disjoint, check_rows_are_disjoint};
use crate::{DType, Device, Error, Result, Strides, View, ViewMut};

/// K and V, borrowed for writing.
#[derive(Clone, Copy, Debug, Default)]
struct CacheMut<'a> {
    /// They came as [`ViewMut`]s, whose exclusive borrows last for `'a`.
    k: Option<View<'a>>,
    v: Option<View<'a>>,
    /// If they came as one, the elements from K's start to V's.
    v_offset: Option<usize>,
}

impl<'a> CacheMut<'a> {
    fn pool(pool: ViewMut<'a>, v_offset: usize) -> Self {
        Self { k: Some(pool.0), v: Some(pool.0.offset(v_offset)), v_offset: Some(v_offset) }
    }

    fn views(self) -> impl Iterator<Item = View<'a>> + Clone {
        self.k.into_iter().chain(self.v)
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
            Self { cache: CacheMut::pool(pool.into(), v_offset), ..self }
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
    operands: [Operand; 2],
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
            check_rows_are_disjoint("k_strides", strides[0], extents, shape.head_dim)?;
            check_rows_are_disjoint("v_strides", strides[1], extents, shape.value_dim)?;
        }
        let operands = [Role::K, Role::V].map(|role| problem.operand(role));
        Ok(Self { problem, strides, operands })
    }

    /// The addresses of K and V, if they are what the problem asks, with so many `more` elements each.
    fn addresses(&self, device: &Device, cache: CacheMut<'_>, more: usize) -> Result<[u64; 2]> {
        let [k, v] = self.operands.map(|operand| operand.longer_by(more));
        let addresses = [address(cache.k, device, &k)?, address(cache.v, device, &v)?];
        cache.v_offset.map_or(Ok(()), |offset| self.check_v_is_apart(offset))?;
        Ok(addresses)
    }

    fn check_addresses(&self, addresses: [u64; 2]) -> Result<()> {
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
        let Checked { shape, sizes, .. } = &self.problem;
        let mut tensors =
            self.strides.into_iter().zip([shape.head_dim, shape.value_dim]).filter(|_| sizes.k > 0);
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
