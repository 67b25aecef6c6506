//! Layers that each vary one aspect of a case.

use fmha::{Align, HeadValues, Layout, Splits};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{Cases, MAX_VALUE_DIM, length};
use crate::case::{
    Case, Packing, Padding, Pages, Placement, Placements, Rules, Scores, Sinks, Statistics,
    Storage, ValueSource, Values,
};

const AXIS_ORDERS: &[[usize; 3]] =
    &[[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
const HEAD_VALUES: &[HeadValues] = &[HeadValues::PerHead, HeadValues::PerSequenceAndHead];

fn padding() -> impl Strategy<Value = Padding> {
    let tokens = || prop_oneof![2 => Just(0), 2 => 1..9usize, 1 => 9..200usize];
    (tokens(), tokens()).prop_map(|(before, after)| Padding { before, after })
}

/// Packed queries. One sequence keeps all of its own, and the bound may be higher still.
pub fn packed(cases: Cases) -> Cases {
    let count = prop_oneof![Just(0), Just(1), 2..=20usize, 21..600usize];
    let headroom = prop_oneof![3 => Just(0), 1 => 1..200usize];
    (cases, vec(count, 1..=6), any::<Index>(), padding(), headroom)
        .prop_map(|(case, counts, longest, padding, headroom)| {
            let counts = counts.into_iter().map(|count| count % (case.q_len + 1));
            let mut counts: Vec<_> = counts.cycle().take(case.lengths.len()).collect();
            *longest.get_mut(&mut counts) = case.q_len;
            Case {
                q_len: case.q_len + headroom,
                packing: Some(Packing { counts, padding }),
                ..case
            }
        })
        .boxed()
}

pub fn sometimes_packed(cases: Cases) -> Cases {
    prop_oneof![3 => cases.clone(), 2 => packed(cases)].boxed()
}

/// A `max_kv_len` below the cache's own.
pub fn bounded(cases: Cases) -> Cases {
    (cases, option::of(prop_oneof![Just(0), 1..100usize]))
        .prop_map(|(case, kv_headroom)| Case { kv_headroom, ..case })
        .boxed()
}

pub(super) fn page_size() -> impl Strategy<Value = usize> {
    prop_oneof![
        3 => select(&[16, 32, 64, 128, 256][..]),
        2 => (1..=25usize).prop_map(|eighths| eighths * 8),
        2 => 1..=20usize,
        1 => 21..=300usize,
    ]
}

fn pages() -> impl Strategy<Value = Storage> {
    (page_size(), prop_oneof![Just(0), 0..6usize], 0..3usize)
        .prop_map(|(size, shared, table_gap)| Storage::Paged(Pages { size, shared, table_gap }))
}

fn stored(cases: Cases, storage: impl Strategy<Value = Storage> + 'static) -> Cases {
    (cases, storage)
        .prop_map(|(case, storage)| {
            let widest = if storage == Storage::TransposedV { MAX_VALUE_DIM } else { usize::MAX };
            Case { storage, head_dim: case.head_dim.min(widest), ..case }
        })
        .boxed()
}

pub fn paged(cases: Cases) -> Cases {
    stored(cases, pages())
}

pub fn transposed_v(cases: Cases) -> Cases {
    stored(cases, Just(Storage::TransposedV))
}

pub fn packed_cache(cases: Cases) -> Cases {
    stored(cases, padding().prop_map(Storage::Packed))
}

/// The caches that take `kv_lens`.
pub fn unpacked_storage(cases: Cases) -> Cases {
    let storage =
        prop_oneof![1 => Just(Storage::Dense), 2 => pages(), 1 => Just(Storage::TransposedV)];
    stored(cases, storage)
}

/// All but transposed V.
pub fn prefill_storage(cases: Cases) -> Cases {
    let packed = padding().prop_map(Storage::Packed);
    stored(cases, prop_oneof![1 => Just(Storage::Dense), 2 => pages(), 1 => packed])
}

pub fn any_storage(cases: Cases) -> Cases {
    prop_oneof![4 => unpacked_storage(cases.clone()), 1 => packed_cache(cases)].boxed()
}

pub(super) fn placement() -> impl Strategy<Value = Option<Placement>> {
    let gaps = [0..3usize, 0..3usize, 0..3usize];
    let placement = (select(AXIS_ORDERS), gaps, 0..9usize, option::weighted(0.1, 0..3usize))
        .prop_map(|(order, gaps, lead, broadcast)| Placement { order, gaps, lead, broadcast });
    option::weighted(0.6, placement)
}

/// Layouts, strides, addresses aligned no more than they must be, V inside K, and stacked QKV.
pub fn strided(cases: Cases) -> Cases {
    let layout = select(&[Layout::Bshd, Layout::Bhsd][..]);
    let placements = [placement(), placement(), placement(), placement()];
    let source = prop_oneof![
        8 => Just(ValueSource::Apart),
        1 => Just(ValueSource::InKeys),
        1 => Just(ValueSource::KeysAgain),
    ];
    (cases, layout, placements, source, prop::bool::weighted(0.15))
        .prop_map(|(case, layout, [q, k, v, out], source, stack)| {
            let out = out.map(|out| Placement { broadcast: None, ..out });
            let v_has_rows = case.storage != Storage::TransposedV;
            let fits_in_keys = v_has_rows && case.value_dim <= case.head_dim;
            let value_source = if fits_in_keys { source } else { ValueSource::Apart };
            let placements = Placements { q, k, v, out };
            let case = Case { layout, placements, value_source, ..case };
            if stack && v_has_rows { case.stacked() } else { case }
        })
        .boxed()
}

/// Causal, window, chunk and prefix, under either alignment.
pub fn masked(cases: Cases) -> Cases {
    let reach = || prop_oneof![12 => length().prop_map(|keys| keys % 700), 1 => Just(usize::MAX)];
    let align = prop_oneof![4 => Just(Align::BottomRight), 1 => Just(Align::TopLeft)];
    let window = (option::weighted(0.5, reach()), option::weighted(0.3, reach()));
    let chunk = option::weighted(0.3, reach().prop_map(|chunk| chunk.max(1)));
    (cases, any::<bool>(), align, window, chunk, prop_oneof![Just(0), reach()])
        .prop_map(|(case, causal, align, (left, right), chunk, prefix)| Case {
            rules: Rules { causal, align, left, right, chunk, prefix },
            ..case
        })
        .boxed()
}

/// Scale, on the host or the device, softcap, sinks and ALiBi.
pub fn scored(cases: Cases) -> Cases {
    let scale = option::weighted(0.4, select(&[0.125, 0.03, 0.5, 0.0, -0.1][..]));
    let softcap = option::weighted(0.4, select(&[30.0, 50.0, 5.0, 0.5, 1000.0][..]));
    let sinks = option::of(select(HEAD_VALUES).prop_map(Sinks::Random));
    let slopes = option::weighted(0.4, select(HEAD_VALUES));
    (cases, scale, prop::bool::weighted(0.2), softcap, sinks, slopes)
        .prop_map(|(case, scale, device_scale, softcap, sinks, slopes)| Case {
            scale,
            device_scale,
            softcap,
            sinks,
            slopes,
            ..case
        })
        .boxed()
}

pub fn split(cases: Cases) -> Cases {
    let splits = prop_oneof![
        3 => Just(Splits::Balanced),
        3 => (1..=8usize).prop_map(Splits::Fixed),
        1 => (9..=128usize).prop_map(Splits::Fixed),
        2 => Just(Splits::BatchInvariant),
    ];
    (cases, splits).prop_map(|(case, splits)| Case { splits, ..case }).boxed()
}

/// Data that is not normal.
pub fn patterned(cases: Cases) -> Cases {
    use Scores::{Equal, Falling, Fan, Normal, Peaked, Rising};
    let scores = select(&[Normal, Peaked, Peaked, Equal, Rising, Falling, Fan(0.25)][..]);
    let values = select(&[Values::Normal, Values::Normal, Values::Ones, Values::Index][..]);
    (cases, scores, values)
        .prop_map(|(case, scores, values)| Case { scores, values, ..case })
        .boxed()
}

pub fn any_statistics(cases: Cases) -> Cases {
    (cases, [0.8, 0.3, 0.3].map(prop::bool::weighted))
        .prop_map(|(case, [lse, row_max, row_sum])| Case {
            wants: Statistics { lse, row_max, row_sum },
            ..case
        })
        .boxed()
}

/// Scores on both sides of where prefill leaves its fast path, and far past it; and the largest values.
pub fn extreme(cases: Cases) -> Cases {
    let size = select(&[32.0, 45.0, 64.0, 640.0, 2048.0][..]);
    let scale = select(vec![1.0, 0.5, 2f32.powi(20), 2f32.powi(90)]);
    let values = select(&[Values::Normal, Values::Index, Values::Largest][..]);
    (cases, size, scale, values)
        .prop_map(|(case, size, scale, values)| Case {
            scores: Scores::Raised(size),
            scale: Some(scale),
            values,
            ..case
        })
        .boxed()
}
