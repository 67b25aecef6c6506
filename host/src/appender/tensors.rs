//! The arguments of an append, at the safe level and at the raw one.

use crate::{Strides, View, ViewMut};

/// The tensors of one [`Appender::run`](super::Appender::run).
#[derive(Debug)]
#[must_use]
pub struct Append<'a> {
    pub(super) tokens: usize,
    /// K's, and V's unless it is part of K.
    pub(super) new: [Option<View<'a>>; 2],
    pub(super) new_strides: [Option<Strides>; 2],
    pub(super) slots: View<'a>,
    /// They came as a [`ViewMut`], whose exclusive borrow lasts for `'a`.
    pub(super) caches: [Option<View<'a>>; 2],
    pub(super) scales: [Option<View<'a>>; 2],
}

/// The `CUdeviceptr` of each tensor, for [`Appender::run_raw`](super::Appender::run_raw). [`Append`]
/// describes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AppendPointers {
    /// How many tokens there are.
    pub tokens: usize,
    /// Their keys, aligned to 16 bytes.
    pub new_k: u64,
    /// Their values, aligned to 16 bytes. Zero if they are part of the keys.
    pub new_v: u64,
    /// The strides of `new_k`, if it has gaps.
    pub new_k_strides: Option<Strides>,
    /// The strides of `new_v`, if it has gaps.
    pub new_v_strides: Option<Strides>,
    /// Their i32 slots.
    pub slots: u64,
    /// The keys of the cache.
    pub k: u64,
    /// The values of the cache. Zero if they are part of the keys.
    pub v: u64,
    /// The f32 factors on K, if the problem declares them and the run quantises.
    pub k_scale: u64,
    /// The f32 factors on V, likewise.
    pub v_scale: u64,
}

impl<'a> Append<'a> {
    /// `new_k` is `[tokens, kv_heads, head_dim]` and `new_v` is `[tokens, kv_heads, value_dim]`, of
    /// Q's type. `slots` is i32 `[tokens]`. `k` and `v` are the cache, as a plan reads it.
    pub fn new(
        tokens: usize,
        new_k: impl Into<View<'a>>,
        new_v: impl Into<View<'a>>,
        slots: impl Into<View<'a>>,
        k: impl Into<ViewMut<'a>>,
        v: impl Into<ViewMut<'a>>,
    ) -> Self {
        let mut append = Self::without_v(tokens, new_k, slots, k);
        append.new[1] = Some(new_v.into());
        append.caches[1] = Some(v.into().0);
        append
    }

    /// The same for a problem whose [values are in its keys](crate::Problem::with_values_in_keys).
    pub fn without_v(
        tokens: usize,
        new_k: impl Into<View<'a>>,
        slots: impl Into<View<'a>>,
        k: impl Into<ViewMut<'a>>,
    ) -> Self {
        let (new, caches) = ([Some(new_k.into()), None], [Some(k.into().0), None]);
        Self { tokens, new, new_strides: [None; 2], slots: slots.into(), caches, scales: [None; 2] }
    }

    /// Sets the strides of `new_k`, as for keys in a stacked QKV tensor. `outer` is not used.
    pub fn new_k_strides(mut self, strides: Strides) -> Self {
        self.new_strides[0] = Some(strides);
        self
    }

    /// Sets the strides of `new_v`, likewise.
    pub fn new_v_strides(mut self, strides: Strides) -> Self {
        self.new_strides[1] = Some(strides);
        self
    }

    /// Gives the f32 factors on K that the problem declares, which new keys are divided by. Rows that
    /// are e4m3 already are copied, and take none.
    pub fn k_scale(mut self, k_scale: impl Into<View<'a>>) -> Self {
        self.scales[0] = Some(k_scale.into());
        self
    }

    /// Gives the f32 factors on V, likewise.
    pub fn v_scale(mut self, v_scale: impl Into<View<'a>>) -> Self {
        self.scales[1] = Some(v_scale.into());
        self
    }
}

impl AppendPointers {
    /// New keys and values with no gaps.
    pub fn new(tokens: usize, new_k: u64, new_v: u64, slots: u64, k: u64, v: u64) -> Self {
        Self { tokens, new_k, new_v, slots, k, v, ..Self::default() }
    }
}
