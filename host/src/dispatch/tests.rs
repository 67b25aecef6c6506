//! What must hold of every launch, on GPUs of any size.

use fmha_abi::{MAX_STAGES, WORKSPACE_COUNTERS};
use fmha_driver::DeviceInfo;

use super::Decode;
use crate::problem::Checked;
use crate::{Cache, DType, Problem, Splits};

const MAX_SHARED_BYTES: u32 = 232_448;
const HOPPER: (u32, u32) = (9, 0);
const BLACKWELL: (u32, u32) = (10, 0);

fn choose(capability: (u32, u32), sm_count: u32, problem: &Problem) -> Decode {
    let device = DeviceInfo {
        name: "test".into(),
        capability,
        sm_count,
        max_shared_bytes: MAX_SHARED_BYTES,
        l2_bytes: 50 << 20,
        memory_bytes: 80 << 30,
        driver_version: None,
    };
    Decode::choose(&device, &Checked::new(problem).unwrap()).unwrap()
}

fn problem(batch: usize, kv_heads: usize, group: usize, dim: usize, keys: usize) -> Problem {
    Problem::new(DType::Bf16, kv_heads * group, dim, Cache::dense(keys))
        .with_batch(batch)
        .with_kv_heads(kv_heads)
}

fn many_problems() -> impl Iterator<Item = Problem> {
    let shapes = [(1, 1), (1, 8), (3, 7), (64, 8), (5000, 2)].into_iter();
    shapes
        .flat_map(|shape| [1, 4, 12, 16, 17, 64, 65, 200].map(|group| (shape, group)))
        .flat_map(|shape| [8, 64, 128, 136, 256].map(|dim| (shape, dim)))
        .flat_map(|shape| [0, 100, 1024, 200_000].map(|keys| (shape, keys)))
        .map(|((((batch, kv_heads), group), dim), keys)| problem(batch, kv_heads, group, dim, keys))
}

#[test]
fn every_launch_fits_the_gpu_and_the_workspace_header() {
    let splits = [Splits::Balanced, Splits::Fixed(128), Splits::BatchInvariant];
    for problem in many_problems().flat_map(|each| splits.map(|how| each.clone().with_splits(how)))
    {
        for (capability, sms) in [(HOPPER, 1), (HOPPER, 114), (HOPPER, 132), (BLACKWELL, 160)] {
            let Decode { main: (_, launch), tiling, params, .. } =
                choose(capability, sms, &problem);
            assert!(launch.shared_bytes <= MAX_SHARED_BYTES, "{problem:?}");
            assert!((tiling.min_stages()..=MAX_STAGES).contains(&params.stages), "{problem:?}");
            assert!((1..=sms * tiling.blocks_per_sm).contains(&launch.blocks), "{problem:?}");
            assert!(2 * launch.blocks <= WORKSPACE_COUNTERS, "{problem:?}");
        }
    }
}

#[test]
fn a_balanced_workspace_stays_under_64_mib() {
    for problem in many_problems() {
        assert!(choose(HOPPER, 132, &problem).workspace_bytes() < 64 << 20, "{problem:?}");
    }
}

/// Two on one SM would wait for each other's tensor memory, and in one cluster that never ends.
#[test]
fn a_blackwell_block_has_its_sm_to_itself() {
    for problem in many_problems() {
        let shared_bytes = choose(BLACKWELL, 148, &problem).main.1.shared_bytes;
        assert!(2 * shared_bytes > MAX_SHARED_BYTES, "{problem:?}");
    }
}

#[test]
fn an_empty_problem_may_have_any_other_extent() {
    let empty = problem(65_536, 65_536, 1, 8, 0).with_q_len(0);
    assert_eq!(choose(HOPPER, 132, &empty).main.1.blocks, 1);
}
