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

/// Head counts that lead to the `_r16` kernel, on `mma.sync`, and to the `_r64` one, on wgmma.
const NARROW: usize = 4;
const WIDE: usize = 20;

/// Rewrites the text of a kernel.
type Edit = Box<dyn Fn(&str) -> String + Send + Sync>;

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
fn failures(heads: usize, edit: Edit) -> Vec<String> {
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
fn assert_caught(heads: usize, edit: Edit, words: &str) {
    let failures = failures(heads, edit);
    assert!(failures.iter().any(|failure| failure.contains(words)), "{failures:#?}");
}

/// Rewrites each line that has the word.
fn rewrite(word: &'static str, new_line: fn(&str) -> String) -> Edit {
    Box::new(move |ptx| {
        assert!(ptx.contains(word), "the kernel has no `{word}` to plant a fault in");
        let edit = |line: &str| if line.contains(word) { new_line(line) } else { line.into() };
        ptx.lines().map(edit).collect::<Vec<_>>().join("\n")
    })
}

fn remove(word: &'static str) -> Edit {
    rewrite(word, |_| String::new())
}

/// Rewrites the wait before each run of `ldmatrix`, and the release that follows the run.
fn rewrite_stages(new_lines: fn(&str, &str) -> (String, String)) -> Edit {
    Box::new(move |ptx| {
        let mut lines: Vec<String> = ptx.lines().map(Into::into).collect();
        let (mut wait, mut loaded) = (0, false);
        for at in 0..lines.len() {
            if lines[at].contains("mbarrier.try_wait") {
                (wait, loaded) = (at, false);
            } else if lines[at].contains("ldmatrix") {
                loaded = true;
            } else if lines[at].contains("mbarrier.arrive") && std::mem::take(&mut loaded) {
                (lines[wait], lines[at]) = new_lines(&lines[wait], &lines[at]);
            }
        }
        lines.join("\n")
    })
}

#[test]
fn nothing_is_reported_when_nothing_is_planted() {
    assert_eq!(failures(NARROW, rewrite("mma.sync", str::to_owned)), [""; 0]);
    assert_eq!(failures(WIDE, rewrite("wgmma", str::to_owned)), [""; 0]);
}

#[test]
fn no_wait_for_a_tile() {
    assert_caught(
        NARROW,
        rewrite_stages(|_, release| (String::new(), release.into())),
        WRONG_ANSWER,
    );
}

#[test]
fn a_slot_that_is_released_before_it_is_read() {
    let release_at_once = |wait: &str, _: &str| {
        // The barrier that releases a slot comes right after the one that announces it.
        let filled = wait.split(['[', ']']).nth(1).unwrap();
        let release = format!("@p mbarrier.arrive.shared::cta.b64 _, [{filled}+8];");
        (format!("{wait} {{ .reg .pred p; setp.eq.u32 p, %laneid, 0; {release} }}"), String::new())
    };
    assert_caught(NARROW, rewrite_stages(release_at_once), WRONG_ANSWER);
}

#[test]
fn no_wait_for_a_product() {
    assert_caught(WIDE, remove("wgmma.wait_group"), "before the wait for the wgmma");
}

#[test]
fn no_proxy_fence() {
    assert_caught(WIDE, remove("fence.proxy.async"), "missing proxy fence");
}

#[test]
fn no_wait_for_the_kernel_ahead() {
    assert_caught(NARROW, remove("griddepcontrol.wait"), "before griddepcontrol.wait");
}

#[test]
fn no_mbarrier_init() {
    assert_caught(NARROW, remove("mbarrier.init"), "not initialised");
}

#[test]
fn a_slot_that_is_never_released() {
    assert_caught(NARROW, remove("mbarrier.arrive.shared::cta"), "deadlock");
}

#[test]
fn a_copy_that_is_announced_and_never_made() {
    assert_caught(NARROW, remove("cp.async.bulk.tensor"), "deadlock");
}

#[test]
fn a_tile_that_is_announced_before_its_copies_land() {
    assert_caught(NARROW, remove("cp.async.mbarrier.arrive"), WRONG_ANSWER);
}

#[test]
fn no_wait_for_the_query() {
    assert_caught(NARROW, remove("cp.async.wait_all"), WRONG_ANSWER);
}

#[test]
fn a_shuffle_copied_into_both_arms_of_a_branch() {
    let duplicate = |line: &str| {
        format!(
            "{{ .reg .pred p; setp.eq.u32 p, %laneid, 0; @p bra ELSE; {line} bra END; ELSE: {line} END: }}"
        )
    };
    assert_caught(NARROW, rewrite("shfl.sync.bfly", duplicate), "divergent warp");
}

#[test]
fn a_store_past_the_output() {
    assert_caught(
        NARROW,
        rewrite("st.global", |line| line.replace("],", "+1024],")),
        "out of bounds",
    );
}
