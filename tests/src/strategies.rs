//! Random cases: a shape, and layers that each vary one more aspect of it.

use fmha::{Align, DType, HeadValues, Layout, Splits};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::{Case, Pages, Placement, Placements, Rules, Scores, Sinks, Storage, Values};

pub type Cases = BoxedStrategy<Case>;

/// Varies one aspect of its cases.
pub type Layer = fn(Cases) -> Cases;

/// Every layer, for cases in which all options meet.
pub const EVERY_LAYER: &[Layer] = &[any_storage, strided, masked, scored, split, patterned];

/// The kernels' tiles have this many rows and columns, and once or twice as many keys.
const TILE: usize = 64;
/// The most work in one case, in tiles. It keeps the emulator to a fraction of a second.
const TILE_BUDGET: usize = 400;

const AXIS_ORDERS: &[[usize; 3]] =
    &[[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
const HEAD_VALUES: &[HeadValues] = &[HeadValues::PerHead, HeadValues::PerSequenceAndHead];

/// Random shapes under the given layers.
pub fn cases(layers: &[Layer]) -> Cases {
    layers.iter().fold(shapes(), |cases, layer| layer(cases))
}

/// Key counts, most of them at the edge of something.
pub fn length() -> impl Strategy<Value = usize> {
    prop_oneof![
        2 => 0..=18usize,
        3 => (1..=8usize, 0..=2usize).prop_map(|(tiles, step)| tiles * TILE - 1 + step),
        3 => 0..600usize,
        2 => 600..4000usize,
    ]
}

fn dim() -> impl Strategy<Value = usize> {
    prop_oneof![select(&[64, 128, 256][..]), (1..=32usize).prop_map(|eighths| eighths * 8)]
}

fn shapes() -> Cases {
    let dtype = select(&[DType::Bf16, DType::F16][..]);
    let q_len = prop_oneof![2 => Just(1), 3 => 1..=16usize];
    let group = prop_oneof![4 => 1..=8usize, 2 => 9..=40usize, 1 => 60..=140usize];
    let heads = (prop_oneof![4 => 1..=4usize, 1 => 5..=12usize], group);
    let dims = (dim(), option::weighted(0.3, dim()));
    let keys = (vec(length(), 1..=6), prop_oneof![Just(0), 0..1500usize]);
    (dtype, q_len, heads, dims, keys, prop::bool::weighted(0.15), any::<u64>().no_shrink())
        .prop_map(|(dtype, q_len, heads, dims, keys, omit_lse, seed)| {
            within_budget(Case {
                dtype,
                q_len,
                kv_heads: heads.0,
                group: heads.1,
                head_dim: dims.0,
                value_dim: dims.1.unwrap_or(dims.0),
                lengths: keys.0,
                min_capacity: keys.1,
                wants_lse: !omit_lse,
                seed,
                ..Case::default()
            })
        })
        .boxed()
}

/// Gives up KV heads, then sequences, then keys, until a case is small enough.
fn within_budget(mut case: Case) -> Case {
    loop {
        let key_tiles: usize = case.lengths.iter().map(|length| length.div_ceil(TILE) + 1).sum();
        let row_blocks = (case.q_len * case.group).div_ceil(TILE);
        let panels = case.head_dim.max(case.value_dim).div_ceil(TILE);
        if key_tiles * case.kv_heads * row_blocks * panels <= TILE_BUDGET {
            return case;
        }
        if case.kv_heads > 2 {
            case.kv_heads -= 1;
        } else if case.lengths.len() > 1 {
            case.lengths.pop();
        } else if case.kv_heads > 1 {
            case.kv_heads = 1;
        } else if case.lengths[0] > TILE {
            case.lengths[0] /= 2;
        } else {
            return case;
        }
    }
}

fn pages() -> impl Strategy<Value = Storage> {
    let size = prop_oneof![
        3 => select(&[16, 32, 64, 128, 256][..]),
        2 => (1..=25usize).prop_map(|eighths| eighths * 8),
        2 => 1..=20usize,
        1 => 21..=300usize,
    ];
    (size, prop_oneof![Just(0), 0..6usize], 0..3usize)
        .prop_map(|(size, shared, table_gap)| Storage::Paged(Pages { size, shared, table_gap }))
}

pub fn paged(cases: Cases) -> Cases {
    (cases, pages()).prop_map(|(case, storage)| Case { storage, ..case }).boxed()
}

pub fn transposed_v(cases: Cases) -> Cases {
    cases.prop_map(|case| Case { storage: Storage::TransposedV, ..case }).boxed()
}

pub fn any_storage(cases: Cases) -> Cases {
    let storage =
        prop_oneof![1 => Just(Storage::Dense), 2 => pages(), 1 => Just(Storage::TransposedV)];
    (cases, storage).prop_map(|(case, storage)| Case { storage, ..case }).boxed()
}

fn placement() -> impl Strategy<Value = Option<Placement>> {
    let gaps = [0..3usize, 0..3usize, 0..3usize];
    let placement = (select(AXIS_ORDERS), gaps, 0..9usize, option::weighted(0.1, 0..3usize))
        .prop_map(|(order, gaps, lead, broadcast)| Placement { order, gaps, lead, broadcast });
    option::weighted(0.6, placement)
}

/// Layouts, strides, addresses aligned no more than they must be, and V inside K.
pub fn strided(cases: Cases) -> Cases {
    let layout = select(&[Layout::Bshd, Layout::Bhsd][..]);
    let placements = [placement(), placement(), placement(), placement()];
    (cases, layout, placements, prop::bool::weighted(0.15))
        .prop_map(|(case, layout, [q, k, v, out], alias)| {
            let out = out.map(|out| Placement { broadcast: None, ..out });
            let can_alias = case.value_dim <= case.head_dim && case.storage != Storage::TransposedV;
            let placements = Placements { q, k, v, out };
            Case { layout, placements, values_in_keys: alias && can_alias, ..case }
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

/// Scale, softcap, sinks and ALiBi.
pub fn scored(cases: Cases) -> Cases {
    let scale = option::weighted(0.4, select(&[0.125, 0.03, 0.5, 0.0, -0.1][..]));
    let softcap = option::weighted(0.4, select(&[30.0, 50.0, 5.0, 0.5, 1000.0][..]));
    let sinks = option::of(select(HEAD_VALUES).prop_map(Sinks::Random));
    (cases, scale, softcap, sinks, option::weighted(0.4, select(HEAD_VALUES)))
        .prop_map(|(case, scale, softcap, sinks, slopes)| Case {
            scale,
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
    use Scores::{Equal, Falling, Normal, Peaked, Rising};
    let scores = select(&[Normal, Peaked, Peaked, Equal, Rising, Falling][..]);
    let values = select(&[Values::Normal, Values::Normal, Values::Ones, Values::Index][..]);
    (cases, scores, values)
        .prop_map(|(case, scores, values)| Case { scores, values, ..case })
        .boxed()
}
