//! Runs a decode kernel whose text has been edited.

use std::sync::Arc;
use std::time::Duration;

use fmha::reference::{self, Inputs};
use fmha::{Cache, DType, Problem, Splits, Tensors, bf16};
use fmha_driver::{
    DeviceInfo, DevicePtr, Driver, Graph, Kernel, Launch, Result, Stream, TensorMap, TensorMapSpec,
};
use fmha_emulator::{Chip, Config, Emulator};

use crate::edits::Edit;

pub const SEEDS: std::ops::Range<u64> = 0..24;
pub const WRONG_ANSWER: &str = "wrong answer";

/// What picks a kernel: up to 16 heads lead to the `_r16` one, and more to the `_r64` one.
#[derive(Clone, Copy)]
pub struct Victim {
    pub chip: Chip,
    pub heads: usize,
}

/// An emulator that edits what it loads.
struct Saboteur {
    emulator: Emulator,
    edit: Edit,
}

macro_rules! forward {
    ($([$($unsafe:tt)?] $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        $($unsafe)? fn $name(&self, $($argument: $type),*) -> $result {
            // SAFETY: the caller's promises are passed on.
            $($unsafe)? { self.emulator.$name($($argument),*) }
        }
    )*};
}

impl Driver for Saboteur {
    fn load(&self, ptx: &str, entry: &str) -> Result<Kernel> {
        self.emulator.load(&(self.edit)(ptx), entry)
    }

    forward! {
        [] info() -> &DeviceInfo;
        [] alloc(bytes: usize) -> Result<DevicePtr>;
        [] encode_tensor_map(spec: &TensorMapSpec) -> Result<TensorMap>;
        [] create_stream() -> Result<Stream>;
        [unsafe] free(address: DevicePtr) -> Result<()>;
        [unsafe] write(to: DevicePtr, from: &[u8]) -> Result<()>;
        [unsafe] read(from: DevicePtr, to: &mut [u8]) -> Result<()>;
        [unsafe] copy(to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()>;
        [unsafe] fill(to: DevicePtr, value: u8, bytes: usize) -> Result<()>;
        [unsafe] launch(kernel: Kernel, launch: &Launch, stream: Stream, params: &[&[u8]]) -> Result<()>;
        [unsafe] destroy_stream(stream: Stream) -> Result<()>;
        [unsafe] synchronize(stream: Stream) -> Result<()>;
        [unsafe] begin_capture(stream: Stream) -> Result<()>;
        [unsafe] end_capture(stream: Stream) -> Result<Graph>;
        [unsafe] replay(graph: Graph, stream: Stream) -> Result<()>;
        [unsafe] destroy_graph(graph: Graph) -> Result<()>;
        [unsafe] time(stream: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;
    }
}

/// What goes wrong, seed by seed, in a decode that goes round the ring and ends in a partial tile.
pub fn failures(Victim { chip, heads }: Victim, edit: Edit) -> Vec<String> {
    const KEYS: usize = 1000;
    let problem = Problem::new(DType::Bf16, heads, 128, Cache::dense(KEYS))
        .with_kv_heads(1)
        .with_scale(0.5)
        .with_splits(Splits::Fixed(1));
    let sizes = problem.sizes().unwrap();
    let noise = |length: usize, salt: usize| -> Vec<bf16> {
        (0..length).map(|at| bf16::from_f64(((at * at + salt) as f64).sin())).collect()
    };
    let inputs = [noise(sizes.q, 1), noise(sizes.k, 2), noise(sizes.v, 3)];
    let exact = reference::attention(&problem, &Inputs::new(&inputs[0], &inputs[1], &inputs[2]));
    let exact = exact.unwrap().out;

    let emulator = Emulator::new(Config { chip, ..Config::default() });
    let saboteur = Arc::new(Saboteur { emulator, edit });
    let device = fmha::internal::device_over(saboteur.clone());
    let (plan, stream) = (device.plan(&problem).unwrap(), device.stream().unwrap());
    let [q, k, v] = inputs.each_ref().map(|input| device.upload(input).unwrap());
    let failure = |seed| {
        saboteur.emulator.set_seed(seed);
        let mut out = device.zeros::<bf16>(sizes.out).unwrap();
        let mut workspace = device.workspace(plan.workspace_bytes()).unwrap();
        if let Err(error) = plan.run(&stream, Tensors::new(&q, &k, &v, &mut out), &mut workspace) {
            return Some(error.to_string());
        }
        let out = out.to_vec().unwrap();
        let right = out.iter().zip(&exact).all(|(out, exact)| (out.to_f64() - exact).abs() < 0.01);
        (!right).then(|| WRONG_ANSWER.into())
    };
    SEEDS.filter_map(failure).collect()
}

#[track_caller]
pub fn assert_caught(victim: Victim, edit: Edit, words: &str) {
    let failures = failures(victim, edit);
    assert!(failures.iter().any(|failure| failure.contains(words)), "{failures:#?}");
}
