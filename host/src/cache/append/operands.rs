//! What one append asks of its tensors. That depends on which of them it gives.

use std::borrow::Cow;

use super::tensors::Input;
use super::{AppendPointers, Appender};
use crate::cache::integer_kind;
use crate::element::Kind;
use crate::problem::{
    CacheFormat, Checked, INDEX_BITS, Operand, PE_DIM, Role, Shape, below, check_row_strides,
    check_rows_are_disjoint, span,
};
use crate::{Cache, DType, Error, Result, Scale, Strides};

/// One append, as far as it is known without its addresses.
pub(crate) struct Wanted<'a> {
    appender: &'a Appender,
    pub(crate) tokens: usize,
    /// The problem in this step, if the kernel has to find its tokens among the sequences.
    pub(crate) step: Option<Cow<'a, Checked>>,
    /// Those of the new Q, K, V and `k_pe`.
    pub(crate) new_strides: [Strides; 4],
    /// Whether the keys' last columns come or go apart from the others.
    pub(crate) is_k_in_parts: bool,
    /// The columns of `new_k`.
    new_k_dim: usize,
    kinds: [Kind; 2],
    has_q: bool,
    has_sequences: bool,
}

impl Input {
    /// Its role in attention, if it says where the sequences are.
    pub(super) fn role(self) -> Option<Role> {
        match self {
            Self::KvLens => Some(Role::KvLens),
            Self::PageTable => Some(Role::PageTable),
            Self::PageOffsets => Some(Role::PageOffsets),
            Self::LastPageLens => Some(Role::LastPageLens),
            Self::LeftPadding => Some(Role::LeftPadding),
            Self::CuSeqlensQ => Some(Role::CuSeqlensQ),
            Self::CuSeqlensK => Some(Role::CuSeqlensK),
            _ => None,
        }
    }
}

impl<'a> Wanted<'a> {
    /// Only whether each of the addresses is zero matters here.
    pub(super) fn new(appender: &'a Appender, given: &AppendPointers) -> Result<Self> {
        let (problem, tokens) = (&appender.cache.problem, given.tokens);
        let Shape { heads, kv_heads, head_dim, value_dim, .. } = problem.shape;
        below("tokens * kv_heads", tokens.saturating_mul(kv_heads), INDEX_BITS)?;
        below("tokens * heads", tokens.saturating_mul(heads), INDEX_BITS)?;
        if problem.values_in_keys() && given.new_v_strides.is_some() {
            return Err(Error::invalid("new_v_strides", "set", "unset when values are in keys"));
        }
        let flat = |given: Option<Strides>, dim| Strides::of_packed(given, kv_heads, dim);
        let takes_parts = problem.values_in_keys()
            && problem.format != CacheFormat::PerToken
            && head_dim > PE_DIM;
        if given.new_k_pe != 0 && !takes_parts {
            let allowed =
                "absent unless values are in keys, wider than it and with no scales for each token";
            return Err(Error::invalid("new_k_pe", "given", allowed));
        }
        let new_k_dim = head_dim - if given.new_k_pe != 0 { PE_DIM } else { 0 };
        let new_strides = [
            given.new_q_strides.unwrap_or(appender.cache.appended_q().0),
            flat(given.new_k_strides, new_k_dim),
            flat(given.new_v_strides, value_dim),
            flat(given.new_k_pe_strides, PE_DIM),
        ];
        for (name, strides) in
            ["new_q_strides", "new_k_strides", "new_v_strides", "new_k_pe_strides"]
                .into_iter()
                .zip(new_strides)
        {
            check_row_strides(name, strides, problem.dtype)?;
        }
        let finds_tokens = given.slots == 0 || (appender.rope.is_some() && given.positions == 0);
        let mut wanted = Self {
            appender,
            tokens,
            step: None,
            new_strides,
            is_k_in_parts: given.new_k_pe != 0
                || matches!(problem.format, CacheFormat::TwoParts(_) | CacheFormat::DeepSeek(_)),
            new_k_dim,
            kinds: [given.slots_are_i64, given.positions_are_i64].map(integer_kind),
            has_q: given.q != 0,
            has_sequences: given.sequences != 0,
        };
        if tokens > 0 {
            wanted.step = finds_tokens.then(|| wanted.find_step(given)).transpose()?;
            wanted.check_combination(given)?;
        }
        Ok(wanted)
    }

    fn problem(&self) -> &'a Checked {
        &self.appender.cache.problem
    }

    fn find_step(&self, given: &AppendPointers) -> Result<Cow<'a, Checked>> {
        let (problem, mut size) = (self.problem(), given.step);
        if given.kv_lens | given.last_page_lens | given.cu_seqlens_k == 0 {
            let missing = if given.slots == 0 { "slots" } else { "positions" };
            return Err(Error::invalid(missing, "absent", "given unless the lengths are"));
        }
        if problem.shape.packed_queries.is_none() && !self.has_sequences {
            let (q_len, most) = (problem.q_len, problem.shape.batch);
            if !self.tokens.is_multiple_of(q_len) || self.tokens / q_len > most {
                let allowed = format_args!("{q_len} for each of at most {most} sequences");
                return Err(Error::invalid("tokens", self.tokens, allowed));
            }
            size.batch = Some(self.tokens / q_len).filter(|&batch| batch < most);
        }
        let step = self.appender.problem.in_step(problem, size)?;
        step.check_lengths(given.kv_lens != 0, given.last_page_lens != 0)?;
        match step.shape.batch {
            0 => Err(Error::invalid("batch", 0, "at least 1 when there are tokens to place")),
            _ => Ok(step),
        }
    }

    fn check_combination(&self, given: &AppendPointers) -> Result<()> {
        let (problem, scales) =
            (self.problem(), [self.appender.problem.k_scale(), self.appender.problem.v_scale()]);
        if given.slots != 0 && self.has_sequences {
            return Err(Error::invalid("sequences", "given", "absent beside slots"));
        }
        if given.slots != 0
            && !problem.dtype.is_8_bit()
            && scales.contains(&Some(Scale::PerSequenceAndHead))
        {
            return Err(Error::invalid(
                "slots",
                "given",
                "absent when each sequence has its own scales",
            ));
        }
        if self.has_q {
            let (strides, dim) = self.appender.cache.appended_q();
            check_rows_are_disjoint("q_strides", strides, self.q_extents()?, dim)?;
        }
        let is_in_parts = self.is_k_in_parts || (self.has_q && problem.strides.q_pe.is_some());
        if let Some((rope, _)) = self.appender.rope
            && is_in_parts
            && rope.first_column + PE_DIM < problem.shape.head_dim
        {
            let allowed = format_args!(
                "at least {} when rows are in two parts",
                problem.shape.head_dim - PE_DIM
            );
            return Err(Error::invalid("rope_first_column", rope.first_column, allowed));
        }
        Ok(())
    }

    /// The extents of the batch, token and head axes of the queries.
    fn q_extents(&self) -> Result<[usize; 3]> {
        let Checked { shape, q_len, .. } = *self.problem();
        match shape.packed_queries {
            Some(_) => Ok([1, self.tokens, shape.heads]),
            None if self.tokens.is_multiple_of(q_len) => {
                Ok([self.tokens / q_len.max(1), q_len, shape.heads])
            }
            None => Err(Error::invalid(
                "tokens",
                self.tokens,
                format_args!("a multiple of q_len ({q_len})"),
            )),
        }
    }

    fn rows(
        &self,
        name: &'static str,
        strides: Strides,
        [outer, tokens, heads]: [usize; 3],
        dim: usize,
    ) -> Result<Operand> {
        let (kind, axes) = (
            self.problem().dtype.kind(),
            [(outer, strides.outer), (tokens, strides.token), (heads, strides.head)],
        );
        Ok(Operand::rows(name, kind, span(name, kind, &axes, dim)?))
    }

    /// What it asks of the queries that it writes, if it gives them.
    pub(super) fn q(&self) -> Result<Operand> {
        let (problem, (strides, dim)) = (self.problem(), self.appender.cache.appended_q());
        match self.has_q {
            true => self.rows("q", strides, self.q_extents()?, dim),
            false => Ok(Operand::optional("q", problem.dtype.kind(), 0)),
        }
    }

    pub(super) fn input(&self, input: Input) -> Result<Operand> {
        let (problem, name, tokens) = (self.problem(), input.name(), self.tokens);
        let (Shape { kv_heads, value_dim, .. }, kind) = (problem.shape, problem.dtype.kind());
        let [new_q, new_k, new_v, new_k_pe] = self.new_strides;
        let factors = |role| match problem.dtype {
            DType::E4m3 => Operand::refused(name, Kind::F32, "when new rows are e4m3"),
            _ if problem.format == CacheFormat::PerToken => {
                Operand::refused(name, Kind::F32, "when the append finds a scale for each token")
            }
            _ => self.step.as_deref().unwrap_or(problem).operand(role),
        };
        Ok(match input {
            Input::NewQ if self.has_q => self
                .rows(name, new_q, self.q_extents()?, self.appender.cache.appended_q().1)?
                .or_absent(),
            Input::NewQ => Operand::refused(name, kind, "without q"),
            Input::NewK => self.rows(name, new_k, [1, tokens, kv_heads], self.new_k_dim)?,
            Input::NewKPe => self.rows(name, new_k_pe, [1, tokens, kv_heads], PE_DIM)?.or_absent(),
            Input::NewV if problem.values_in_keys() => Operand::in_keys(name, kind),
            Input::NewV => self.rows(name, new_v, [1, tokens, kv_heads], value_dim)?,
            Input::Slots => Operand::optional(name, self.kinds[0], tokens),
            Input::Positions if self.has_sequences => {
                Operand::required(name, self.kinds[1], tokens)
            }
            Input::Positions => Operand::optional(name, self.kinds[1], tokens),
            Input::Sequences => Operand::optional(name, Kind::I32, tokens),
            Input::Cos | Input::Sin => match self.appender.rope {
                Some((_, (kind, elements))) => Operand::rows(name, kind, elements),
                None => Operand::refused(name, kind, "unless the appender has RoPE"),
            },
            Input::KScale => factors(Role::KScale),
            Input::VScale => factors(Role::VScale),
            Input::CuSeqlensQ if self.has_sequences => Operand::optional(name, Kind::I32, 0),
            _ => match (&self.step, input.role()) {
                (Some(step), Some(Role::KvLens)) if matches!(step.cache, Cache::Dense { .. }) => {
                    Operand::required(name, Kind::I32, step.shape.batch)
                }
                (Some(step), Some(role)) => step.operand(role),
                _ => Operand::optional(name, Kind::I32, 0),
            },
        })
    }
}
