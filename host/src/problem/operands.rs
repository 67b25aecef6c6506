//! What a problem asks of each tensor: its size, its type, and whether it is there at all.

use std::ops::Index;

use super::{Cache, Checked, Role, ScaleLayout, Values};
use crate::element::Kind;
use crate::{DType, Error, Result};

/// Rows are read and written so many bytes at a time.
const ROW_ALIGNMENT: u64 = 16;

/// Whether a run gives a tensor. The text completes "must be given ..." or "must be absent ...".
#[derive(Clone, Copy, Debug)]
enum Presence {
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
    presence: Presence,
}

impl Operand {
    /// A tensor that is aligned to one element.
    fn new(name: &'static str, kind: Kind, elements: usize, presence: Presence) -> Self {
        Self { name, kind, elements, alignment: kind.bytes() as u64, presence }
    }

    pub(crate) fn required(name: &'static str, kind: Kind, elements: usize) -> Self {
        Self::new(name, kind, elements, Presence::Required("for every run"))
    }

    pub(crate) fn optional(name: &'static str, kind: Kind, elements: usize) -> Self {
        Self::new(name, kind, elements, Presence::Optional)
    }

    /// A required tensor of aligned rows.
    pub(crate) fn rows(name: &'static str, kind: Kind, elements: usize) -> Self {
        Self { alignment: ROW_ALIGNMENT, ..Self::required(name, kind, elements) }
    }

    /// V, or new rows for it, when it is part of K.
    pub(crate) fn in_keys(name: &'static str, kind: Kind) -> Self {
        Self::refused(name, kind, "when values are in keys")
    }

    /// A tensor that a run has no use for. `when` completes "must be absent ...".
    pub(crate) fn refused(name: &'static str, kind: Kind, when: &'static str) -> Self {
        Self::new(name, kind, 0, Presence::Refused(when))
    }

    /// The same, unless a run leaves it out.
    pub(crate) fn or_absent(self) -> Self {
        Self { presence: Presence::Optional, ..self }
    }

    /// The same with so many `more` elements, unless it is empty.
    pub(crate) fn longer_by(self, more: usize) -> Self {
        Self { elements: if self.elements == 0 { 0 } else { self.elements + more }, ..self }
    }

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

    /// Checks a device address, where zero is an absent tensor.
    pub(crate) fn check_address(&self, address: u64) -> Result<()> {
        self.check_presence(address != 0)?;
        // An empty view may start anywhere, and nothing reads it.
        check_alignment(self.name, address, if self.elements == 0 { 1 } else { self.alignment })
    }
}

pub(crate) fn check_alignment(argument: &'static str, address: u64, alignment: u64) -> Result<()> {
    if address.is_multiple_of(alignment) {
        return Ok(());
    }
    let allowed = format_args!("aligned to {alignment} bytes");
    Err(Error::invalid(argument, format_args!("at address {address:#x}"), allowed))
}

/// What a problem asks of all its tensors, worked out once so that a run only compares.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operands([Operand; Role::COUNT]);

impl Index<Role> for Operands {
    type Output = Operand;

    fn index(&self, role: Role) -> &Operand {
        &self.0[role as usize]
    }
}

impl Checked {
    pub(crate) fn operands(&self) -> Operands {
        Operands(Role::ALL.map(|role| self.operand(role)))
    }

    /// A CSR page table comes with exactly one of the two forms of lengths.
    pub(crate) fn check_lengths(&self, has_kv_lens: bool, has_last_page_lens: bool) -> Result<()> {
        match (self.cache, has_kv_lens, has_last_page_lens) {
            (Cache::Csr { .. }, true, true) => {
                Err(Error::invalid("last_page_lens", "given", "absent beside kv_lens"))
            }
            (Cache::Csr { .. }, false, false) if self.shape.batch > 0 => {
                let allowed = "given for a CSR page table, unless last_page_lens is";
                Err(Error::invalid("kv_lens", "absent", allowed))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn operand(&self, role: Role) -> Operand {
        use Presence::{Optional, Refused, Required};

        let Self { cache, counting, compressed, scores, .. } = self;
        let (name, elements) = (role.name(), self.sizes.get(role));
        let [q, k, v, out] =
            [self.dtype, self.format.k_dtype(), self.format.v_dtype(), self.out_dtype]
                .map(DType::kind);
        let declared = |is_declared| match is_declared {
            true => Required("when the problem declares it"),
            false => Refused("unless the problem declares it"),
        };
        let factors = |tensor: usize| match self.scales()[tensor] {
            ScaleLayout::PerBlock(_) => Required("for int8 queries"),
            layout => declared(layout != ScaleLayout::Absent),
        };
        let kind_of_cache = match cache {
            Cache::Dense { .. } => "for a dense cache",
            Cache::Paged { .. } => "for a paged cache",
            Cache::Csr { .. } => "for a CSR page table",
            Cache::Packed { .. } => "for a packed cache",
            Cache::Slots { .. } => "for a cache of slots",
        };
        let comes_if =
            |is_used| if is_used { Required(kind_of_cache) } else { Refused(kind_of_cache) };
        let is_csr = matches!(cache, Cache::Csr { .. });
        let kv_lens = match cache {
            Cache::Paged { .. } => Required(kind_of_cache),
            Cache::Slots { .. } => Refused(kind_of_cache),
            _ if counting.left_padding => Required("with left padding"),
            _ if counting.appended_keys > 0 => Required("with appended keys"),
            _ => Optional,
        };
        let rows = |kind| Operand::rows(name, kind, elements);
        let of = |kind, presence| Operand::new(name, kind, elements, presence);
        match role {
            Role::Q => rows(q),
            Role::K => rows(k),
            Role::V => match self.strides.v {
                Values::InKeys => Operand::in_keys(name, v),
                Values::Rows(_) => rows(v),
                Values::Transposed(_) => Operand::required(name, v, elements),
            },
            Role::Out => rows(out),
            Role::QPe => Operand { presence: declared(self.strides.q_pe.is_some()), ..rows(q) },
            Role::KPe => Operand { presence: declared(self.strides.k_pe.is_some()), ..rows(k) },
            Role::Lse | Role::RowMax | Role::RowSum => of(Kind::F32, Optional),
            Role::KvLens => of(Kind::I32, kv_lens),
            Role::PageTable => of(Kind::I32, comes_if(cache.page_size().is_some())),
            Role::PageOffsets => of(Kind::I32, comes_if(is_csr)),
            Role::LastPageLens => of(Kind::I32, if is_csr { Optional } else { comes_if(false) }),
            Role::LeftPadding => of(Kind::I32, declared(counting.left_padding)),
            Role::CuSeqlensQ if elements > 0 => of(Kind::I32, Required("for packed queries")),
            Role::CuSeqlensQ => of(Kind::I32, Refused("unless queries are packed")),
            Role::CuSeqlensK => of(Kind::I32, comes_if(matches!(cache, Cache::Packed { .. }))),
            Role::Indices => of(Kind::I32, declared(self.indices.is_some())),
            Role::IndexLens => of(Kind::I32, declared(self.index_lens.is_some())),
            Role::CompressedIndexLens => {
                of(Kind::I32, declared(compressed.is_some_and(|pool| pool.index_lens.is_some())))
            }
            Role::CompressedK => Operand { presence: declared(compressed.is_some()), ..rows(k) },
            Role::CompressedPageTable => match compressed.map(|pool| pool.cache) {
                Some(Cache::Paged { .. }) => of(Kind::I32, Required("for a paged compressed pool")),
                _ => of(Kind::I32, Refused("unless there is a paged compressed pool")),
            },
            Role::CompressedIndices => {
                of(Kind::I32, declared(compressed.is_some_and(|pool| pool.indices.is_some())))
            }
            Role::Bias => {
                let kind = scores.bias.map_or(out, |(element, _)| element.kind(self.out_dtype));
                of(kind, declared(scores.bias.is_some()))
            }
            Role::Mask => of(Kind::U32, declared(scores.mask.is_some())),
            Role::TailMask => of(Kind::U32, declared(scores.tail_mask > 0)),
            Role::Ranges => of(Kind::I32, declared(self.rules.ranges > 0)),
            Role::Scale => of(Kind::F32, declared(scores.device_scale)),
            Role::Sinks => of(self.sink_type.kind(self.out_dtype), declared(self.sinks.is_some())),
            Role::AlibiSlopes => of(Kind::F32, declared(scores.alibi_slopes.is_some())),
            Role::QScale => of(Kind::F32, factors(0)),
            Role::KScale => of(Kind::F32, factors(1)),
            Role::VScale => of(Kind::F32, factors(2)),
            Role::ScoreOffsets if self.dtype == DType::Int8 => of(Kind::F32, Optional),
            Role::ScoreOffsets => of(Kind::F32, Refused("unless queries are int8")),
            Role::SkipCounts if elements > 0 => of(Kind::U32, Optional),
            Role::SkipCounts => of(Kind::U32, Refused("without skip_softmax")),
        }
    }
}
