//! The checks, one group to a file.

/// Lists a group's functions as its `CHECKS`. `name: Need + Need` restricts where one runs.
macro_rules! checks {
    ($group:literal: $($body:ident $(: $need:ident $(+ $more:ident)*)?),* $(,)?) => {
        pub const CHECKS: &[crate::Check] = &[$(crate::Check {
            name: concat!($group, "::", stringify!($body)),
            needs: &[$(crate::Need::$need $(, crate::Need::$more)*)?],
            body: $body,
        }),*];
    };
}

mod append;
mod bias_and_mask;
mod bits;
mod bounds;
mod compressed;
mod contexts;
mod copy;
mod drafts;
mod early_start;
mod extremes;
mod formats;
mod forms;
mod fused_append;
mod invalid;
mod kernels;
mod large;
mod launches;
mod lists;
mod mask_packing;
mod merge;
mod mixed;
mod modes;
mod numerics;
mod pairs;
mod prefill;
mod prefill_numerics;
mod prefill_random;
mod prefill_semantics;
mod prefill_splits;
mod random;
mod reads;
mod semantics;
mod steps;
mod streams;
mod untrusted;
mod wide;
mod wide_random;

pub const GROUPS: &[&[crate::Check]] = &[
    kernels::CHECKS,
    semantics::CHECKS,
    launches::CHECKS,
    prefill::CHECKS,
    prefill_semantics::CHECKS,
    prefill_splits::CHECKS,
    bias_and_mask::CHECKS,
    mixed::CHECKS,
    wide::CHECKS,
    pairs::CHECKS,
    lists::CHECKS,
    compressed::CHECKS,
    forms::CHECKS,
    drafts::CHECKS,
    formats::CHECKS,
    modes::e4m3_cache::CHECKS,
    modes::e4m3_queries::CHECKS,
    modes::sage::CHECKS,
    modes::skip_softmax::CHECKS,
    random::CHECKS,
    prefill_random::CHECKS,
    wide_random::CHECKS,
    modes::random::CHECKS,
    numerics::CHECKS,
    prefill_numerics::CHECKS,
    extremes::CHECKS,
    merge::CHECKS,
    append::CHECKS,
    modes::e4m3_append::CHECKS,
    fused_append::CHECKS,
    copy::CHECKS,
    steps::CHECKS,
    mask_packing::CHECKS,
    bits::CHECKS,
    invalid::CHECKS,
    bounds::CHECKS,
    untrusted::CHECKS,
    reads::CHECKS,
    streams::CHECKS,
    early_start::CHECKS,
    contexts::CHECKS,
    large::CHECKS,
];
