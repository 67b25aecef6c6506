//! What a problem asks of each tensor: its size, its type, and whether it is there at all.

use super::{Cache, Checked, HeadValues, Problem, Strides, ValueStrides};
use crate::element::Kind;
use crate::{Error, Result};

/// No device addresses more.
const TENSOR_BYTES_BITS: u32 = 48;

/// The fewest elements that each tensor of a [`Problem`] may have: from its first element to its
/// last, gaps included. Zero for a tensor that the problem does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sizes {
    /// The queries.
    pub q: usize,
    /// The keys.
    pub k: usize,
    /// The values.
    pub v: usize,
    /// The output.
    pub out: usize,
    /// The log-sum-exp, if it is asked for.
    pub lse: usize,
    /// The lengths, if they are given.
    pub kv_lens: usize,
    /// The page table.
    pub page_table: usize,
    /// The sinks.
    pub sinks: usize,
    /// The ALiBi slopes.
    pub alibi_slopes: usize,
}

impl Sizes {
    pub(super) fn of(problem: &Problem, v_strides: ValueStrides) -> Result<Self> {
        let &Problem { batch, q_len, heads, kv_heads, head_dim, value_dim, cache, .. } = problem;
        let (outer, tokens) = cache.extents(batch);
        let kind = problem.dtype.kind();
        let rows = |argument, strides: Strides, [outer, tokens, heads]: [usize; 3], dim| {
            let axes = [(outer, strides.outer), (tokens, strides.token), (heads, strides.head)];
            span(argument, kind, &axes, dim)
        };
        let head_values = |argument, shape| match shape {
            None => Ok(0),
            Some(HeadValues::PerHead) => Ok(heads),
            Some(HeadValues::PerSequenceAndHead) => {
                span(argument, Kind::F32, &[(batch, heads)], heads)
            }
        };
        Ok(Self {
            q: rows("q", problem.q_strides(), [batch, q_len, heads], head_dim)?,
            k: rows("k", problem.k_strides(), [outer, tokens, kv_heads], head_dim)?,
            v: match v_strides {
                ValueStrides::Rows(v) => rows("v", v, [outer, tokens, kv_heads], value_dim)?,
                ValueStrides::Transposed(v) => {
                    let axes = [(batch, v.batch), (kv_heads, v.head), (value_dim, v.dim)];
                    span("v", kind, &axes, tokens)?
                }
            },
            out: rows("out", problem.out_strides(), [batch, q_len, heads], value_dim)?,
            lse: batch * q_len * heads,
            kv_lens: batch,
            page_table: match cache {
                Cache::Dense { .. } => 0,
                Cache::Paged { table_width, .. } => {
                    let stride = problem.page_table_stride.unwrap_or(table_width);
                    span("page_table", Kind::I32, &[(batch, stride)], table_width)?
                }
            },
            sinks: head_values("sinks", problem.sinks)?,
            alibi_slopes: head_values("alibi_slopes", problem.alibi_slopes)?,
        })
    }
}

/// The elements covered by contiguous rows laid out along `axes`, each an extent and a stride.
fn span(argument: &'static str, kind: Kind, axes: &[(usize, usize)], row: usize) -> Result<usize> {
    if row == 0 || axes.iter().any(|&(extent, _)| extent == 0) {
        return Ok(0);
    }
    let last_row: u128 =
        axes.iter().map(|&(extent, stride)| (extent as u128 - 1) * stride as u128).sum();
    let bytes = (last_row + row as u128) * kind.bytes() as u128;
    match usize::try_from(bytes) {
        Ok(size) if bytes < 1 << TENSOR_BYTES_BITS => Ok(size / kind.bytes()),
        _ => Err(Error::invalid(
            argument,
            format_args!("{bytes} bytes long"),
            format_args!("below 2^{TENSOR_BYTES_BITS} bytes"),
        )),
    }
}

/// Whether a run gives a tensor. The text completes "must be given ..." or "must be absent ...".
#[derive(Clone, Copy, Debug)]
pub(crate) enum Presence {
    Required(&'static str),
    Optional,
    Refused(&'static str),
}

/// What a problem asks of one tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    pub(crate) elements: usize,
    /// Of its device address, in bytes.
    pub(crate) alignment: u64,
    pub(crate) presence: Presence,
}

impl Operand {
    /// An empty tensor may always be left out, since it may have no address.
    pub(crate) fn check_presence(&self, given: bool) -> Result<()> {
        match self.presence {
            Presence::Required(when) if !given && self.elements > 0 => {
                Err(Error::invalid(self.name, "absent", format_args!("given {when}")))
            }
            Presence::Refused(when) if given => {
                Err(Error::invalid(self.name, "given", format_args!("absent {when}")))
            }
            _ => Ok(()),
        }
    }

    /// Checks a tensor that is given, as `len` elements of type `kind`.
    pub(crate) fn check_given(&self, kind: Kind, len: usize) -> Result<()> {
        self.check_presence(true)?;
        if !kind.serves_as(self.kind) {
            return Err(Error::invalid(self.name, kind, self.kind));
        }
        if len < self.elements {
            let (bytes, needed) = (len * kind.bytes(), self.elements * kind.bytes());
            return Err(Error::TooSmall { argument: self.name, bytes, needed });
        }
        Ok(())
    }
}

/// What a problem asks of all its tensors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operands {
    pub(crate) q: Operand,
    pub(crate) k: Operand,
    pub(crate) v: Operand,
    pub(crate) out: Operand,
    pub(crate) lse: Operand,
    pub(crate) kv_lens: Operand,
    pub(crate) page_table: Operand,
    pub(crate) sinks: Operand,
    pub(crate) alibi_slopes: Operand,
}

impl Checked {
    pub(crate) fn operands(&self) -> Operands {
        let sizes = &self.sizes;
        let rows = |name, elements| Operand {
            name,
            kind: self.dtype.kind(),
            elements,
            alignment: 16,
            presence: Presence::Required("for every run"),
        };
        let words = |name, kind, elements, presence| Operand {
            name,
            kind,
            elements,
            alignment: 4,
            presence,
        };
        let head_values = |name, elements, shape: Option<HeadValues>| {
            let presence = match shape {
                Some(_) => Presence::Required("when the problem declares it"),
                None => Presence::Refused("unless the problem declares it"),
            };
            words(name, Kind::F32, elements, presence)
        };
        let for_pages = Presence::Required("for a paged cache");
        let (kv_lens, page_table) = match self.cache {
            Cache::Dense { .. } => (Presence::Optional, Presence::Refused("for a dense cache")),
            Cache::Paged { .. } => (for_pages, for_pages),
        };
        Operands {
            q: rows("q", sizes.q),
            k: rows("k", sizes.k),
            v: match self.v_strides {
                ValueStrides::Rows(_) => rows("v", sizes.v),
                ValueStrides::Transposed(_) => {
                    Operand { alignment: self.dtype.bytes() as u64, ..rows("v", sizes.v) }
                }
            },
            out: rows("out", sizes.out),
            lse: words("lse", Kind::F32, sizes.lse, Presence::Optional),
            kv_lens: words("kv_lens", Kind::I32, sizes.kv_lens, kv_lens),
            page_table: words("page_table", Kind::I32, sizes.page_table, page_table),
            sinks: head_values("sinks", sizes.sinks, self.sinks),
            alibi_slopes: head_values("alibi_slopes", sizes.alibi_slopes, self.alibi_slopes),
        }
    }
}
