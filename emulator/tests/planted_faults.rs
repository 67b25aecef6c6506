//! Plants one fault at a time in the PTX that ships, and checks that the emulator catches it.

use std::sync::Arc;
use std::time::Duration;

use fmha::reference::{self, Inputs};
use fmha::{Cache, DType, Problem, Splits, Tensors, bf16};
use fmha_driver::{
    DeviceInfo, DevicePtr, Driver, Graph, Kernel, Launch, Result, Stream, TensorMap, TensorMapSpec,
};
use fmha_emulator::{Config, Emulator};

const SEEDS: std::ops::Range<u64> = 0..24;
const WRONG_ANSWER: &str = "wrong answer";

/// Rewrites each line of PTX that has the word.
#[derive(Clone, Copy)]
struct Edit(&'static str, fn(&str) -> String);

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
        let Edit(word, rewrite) = self.edit;
        assert!(ptx.contains(word), "{entry} has no `{word}` to plant a fault in");
        let edit = |line: &str| if line.contains(word) { rewrite(line) } else { line.into() };
        self.emulator.load(&ptx.lines().map(edit).collect::<Vec<_>>().join("\n"), entry)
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
fn failures(edit: Edit) -> Vec<String> {
    const KEYS: usize = 1000;
    let problem = Problem::new(DType::Bf16, 4, 128, Cache::dense(KEYS))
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

    let saboteur = Arc::new(Saboteur { emulator: Emulator::new(Config::default()), edit });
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
fn assert_caught(edit: Edit, words: &str) {
    let failures = failures(edit);
    assert!(failures.iter().any(|failure| failure.contains(words)), "{failures:#?}");
}

fn remove(word: &'static str) -> Edit {
    Edit(word, |_| String::new())
}

#[test]
fn nothing_is_reported_when_nothing_is_planted() {
    assert_eq!(failures(Edit("wgmma", str::to_owned)), [""; 0]);
}

#[test]
fn no_wait_for_a_product() {
    assert_caught(remove("wgmma.wait_group"), "before the wait for the wgmma");
}

#[test]
fn no_proxy_fence() {
    assert_caught(remove("fence.proxy.async"), "missing proxy fence");
}

#[test]
fn no_wait_for_the_kernel_ahead() {
    assert_caught(remove("griddepcontrol.wait"), "before griddepcontrol.wait");
}

#[test]
fn no_mbarrier_init() {
    assert_caught(remove("mbarrier.init"), "not initialised");
}

#[test]
fn a_slot_that_is_never_released() {
    assert_caught(remove("mbarrier.arrive.shared::cta"), "deadlock");
}

#[test]
fn a_copy_that_is_announced_and_never_made() {
    assert_caught(remove("cp.async.bulk.tensor"), "deadlock");
}

#[test]
fn a_tile_that_is_announced_before_its_copies_land() {
    assert_caught(remove("cp.async.mbarrier.arrive"), WRONG_ANSWER);
}

#[test]
fn no_wait_for_the_query() {
    assert_caught(remove("cp.async.wait_all"), WRONG_ANSWER);
}

#[test]
fn a_shuffle_copied_into_both_arms_of_a_branch() {
    let duplicate = |line: &str| {
        format!(
            "{{ .reg .pred p; setp.eq.u32 p, %laneid, 0; @p bra ELSE; {line} bra END; ELSE: {line} END: }}"
        )
    };
    assert_caught(Edit("shfl.sync.bfly", duplicate), "divergent warp");
}

#[test]
fn a_store_past_the_output() {
    assert_caught(Edit("st.global", |line| line.replace("],", "+1024],")), "out of bounds");
}
