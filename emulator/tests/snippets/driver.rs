//! The stand-in for the driver: loading, limits, memory, graphs and threads.
#![expect(clippy::undocumented_unsafe_blocks, reason = "the emulator checks all that it is given")]

use bytemuck::bytes_of;
use fmha_driver::{Driver, DriverError, Kernel, Launch, Result, Stream, Swizzle, TensorMapSpec};
use fmha_emulator::{Chip, Config, Emulator};

use crate::copies::MAP;
use crate::harness::{ONE_WARP, module};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    match result {
        Err(DriverError::Call { message, .. }) => assert!(message.contains(words), "{message}"),
        other => panic!("expected a refusal with `{words}`, found {other:?}"),
    }
}

/// A kernel that counts its threads.
struct Counter {
    device: Emulator,
    kernel: Kernel,
    total: u64,
    output: u64,
}

impl Counter {
    fn new() -> Self {
        let device = Emulator::new(Config::default());
        let kernel =
            device.load(&module(Chip::Sm90, "red.global.add.u32 [%input], 1;"), "snippet").unwrap();
        let (total, output) = (device.alloc(4).unwrap(), device.alloc(4096).unwrap());
        Self { device, kernel, total, output }
    }

    fn launch(&self, launch: Launch, stream: Stream) -> Result<()> {
        let params = [&[0; 128], bytes_of(&self.total), bytes_of(&self.output)];
        unsafe { self.device.launch(self.kernel, &launch, stream, &params) }
    }

    fn total(&self) -> u32 {
        let mut bytes = [0; 4];
        unsafe { self.device.read(self.total, &mut bytes) }.unwrap();
        u32::from_le_bytes(bytes)
    }
}

#[test]
fn what_is_not_emulated_is_refused_by_name() {
    let device = Emulator::new(Config::default());
    for (body, words) in [
        ("sin.approx.f32 %r0, %r1;", "PTX line 2: `sin.approx.f32`: this instruction is not"),
        ("add.rz.f32 %r0, %r1, %r2;", "`.rz` is not emulated"),
        ("add.f64 %d0, %d1, %d2;", "`add.f64`"),
        ("ld.local.b32 %r0, [%d0];", "`.local` is not emulated"),
        (".local .b8 depot[8];", "`.local` is not emulated"),
        ("mov.u32 %r0, %clock;", "`%clock`"),
        ("mov.u32 %r32, 0;", "not a declared register"),
        ("add.s64 %d0, %r0, 1;", "does not have 64 bits"),
        ("add.s32 %r0, %r1;", "operand is missing"),
        ("{ INNER: } bra INNER;", "no label `INNER`"),
    ] {
        assert_refused(device.load(&module(Chip::Sm90, body), "snippet"), words);
    }
    assert_refused(device.load(&module(Chip::Sm90, ""), "other"), "no kernel `other`");
    assert_refused(
        device.load(&module(Chip::Sm90, "").replace("sm_90a", "sm_100a"), "snippet"),
        "`sm_100a`",
    );
}

#[test]
fn a_module_cut_short_anywhere_is_refused() {
    let device = Emulator::new(Config::default());
    let text = module(
        Chip::Sm90,
        "/* é */ ld.global.v2.b32 {%r0, %r1}, [%input+8]; .pragma \"nounroll\";",
    );
    for (end, _) in text.char_indices() {
        assert_refused(device.load(&text[..end], "snippet"), "PTX line");
    }
}

#[test]
fn launches_keep_to_the_drivers_limits() {
    let counter = Counter::new();
    for (launch, words) in [
        (Launch { threads: 0, ..ONE_WARP }, "thread count is 0"),
        (Launch { threads: 513, ..ONE_WARP }, "from 1 to 512"),
        (Launch { blocks: 0, ..ONE_WARP }, "block count is 0"),
        (Launch { blocks: 1 << 31, ..ONE_WARP }, "block count is 2147483648"),
        (Launch { blocks: 16, cluster: 16, ..ONE_WARP }, "cluster size is 16"),
        (Launch { blocks: 3, cluster: 2, ..ONE_WARP }, "multiple of 2"),
        (Launch { shared_bytes: 232_449, ..ONE_WARP }, "from 0 to 232448"),
    ] {
        assert_refused(counter.launch(launch, Stream::default()), words);
    }
    assert_refused(counter.launch(ONE_WARP, Stream(99)), "does not exist");
    let bare = unsafe { counter.device.launch(counter.kernel, &ONE_WARP, Stream::default(), &[]) };
    assert_refused(bare, "parameters of [128, 8, 8] bytes");
    assert_eq!(counter.total(), 0);
}

#[test]
fn tensor_maps_keep_to_the_drivers_limits() {
    let device = Emulator::new(Config::default());
    for (spec, words) in [
        (TensorMapSpec { rank: 6, ..MAP }, "rank is 6"),
        (TensorMapSpec { element_bytes: 3, ..MAP }, "3 bytes"),
        (TensorMapSpec { address: 264, ..MAP }, "address is 264"),
        (TensorMapSpec { extents: [0; 5], ..MAP }, "extent is 0"),
        (TensorMapSpec { strides: [24; 4], ..MAP }, "stride is 24"),
        (TensorMapSpec { strides: [1 << 40; 4], ..MAP }, "stride is 1099511627776"),
        (TensorMapSpec { box_extents: [32, 257, 1, 1, 1], ..MAP }, "box extent is 257"),
        (TensorMapSpec { box_extents: [3; 5], ..MAP }, "multiple of 16"),
        (TensorMapSpec { swizzle: Swizzle::Bytes64, ..MAP }, "swizzle is 64"),
    ] {
        assert_refused(device.encode_tensor_map(&spec), words);
    }
}

#[test]
fn memory_reaches_past_4_gib_and_ends_when_freed() {
    let device = Emulator::new(Config::default());
    let (large, small) = (device.alloc(5 << 30).unwrap(), device.alloc(4).unwrap());
    let (far, mut bytes) = (large + (5 << 30) - 4, [0; 4]);
    unsafe {
        device.write(large, &[1, 2, 3, 4]).unwrap();
        device.fill(large + 1, 9, 2).unwrap();
        device.copy(far, large, 4).unwrap();
        device.copy(small, far, 4).unwrap();
        device.read(small, &mut bytes).unwrap();
        assert_refused(device.read(far + 1, &mut [0; 4]), "out of bounds");
        assert_eq!(device.alloc(12 << 30), Err(DriverError::OutOfMemory { bytes: 12 << 30 }));
        assert_refused(device.free(far), "not the start");
        device.free(large).unwrap();
        assert_refused(device.read(large, &mut [0]), "not in a live allocation");
    }
    assert_eq!(bytes, [1, 9, 9, 4]);
}

#[test]
fn a_graph_runs_when_replayed_and_not_when_captured() {
    let counter = Counter::new();
    let (device, stream) = (&counter.device, counter.device.create_stream().unwrap());
    unsafe {
        assert_refused(device.begin_capture(Stream::default()), "default stream");
        device.begin_capture(stream).unwrap();
        counter.launch(ONE_WARP, stream).unwrap();
        assert_refused(device.synchronize(stream), "capturing");
        let graph = device.end_capture(stream).unwrap();
        assert_eq!(counter.total(), 0);
        device.replay(graph, stream).unwrap();
        device.replay(graph, Stream::default()).unwrap();
        assert_eq!(counter.total(), 64);
        device.destroy_graph(graph).unwrap();
        assert_refused(device.replay(graph, stream), "does not exist");
    }
}

#[test]
fn threads_share_a_device() {
    let counter = Counter::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let stream = counter.device.create_stream().unwrap();
                (0..50).try_for_each(|_| counter.launch(ONE_WARP, stream)).unwrap();
            });
        }
    });
    assert_eq!(counter.total(), 4 * 50 * 32);
}

#[test]
fn each_chip_loads_its_own_targets_in_the_versions_that_have_them() {
    for (chip, capability, header, refusal) in [
        (Chip::Sm90, (9, 0), "8.8 .target sm_90a", None),
        (Chip::Sm90, (9, 0), "8.8 .target sm_100f", Some("does not run on Sm90")),
        (Chip::Sm100, (10, 0), "8.6 .target sm_100a", None),
        (Chip::Sm100, (10, 0), "8.8 .target sm_100f", None),
        (Chip::Sm100, (10, 0), "8.7 .target sm_100f", Some("the version is 8.7")),
        (Chip::Sm100, (10, 0), "9.0 .target sm_100a", Some("takes 8.6 to 8.8")),
        (Chip::Sm100, (10, 0), "8.0 .target sm_90a", Some("does not run on Sm100")),
    ] {
        let device = Emulator::new(Config { chip, ..Config::default() });
        assert_eq!(device.info().capability, capability);
        let loaded = device.load(&format!(".version {header} .entry empty() {{ }}"), "empty");
        match (loaded, refusal) {
            (Ok(_), None) => {}
            (Err(error), Some(words)) => assert!(error.to_string().contains(words), "{error}"),
            (other, _) => panic!("{header} gave {other:?}"),
        }
    }
}

#[test]
fn reqntid_allows_one_thread_count() {
    let device = Emulator::new(Config::default());
    let ptx = ".version 8.0 .target sm_90a .entry empty() .reqntid 64 { }";
    let kernel = device.load(ptx, "empty").unwrap();
    // SAFETY: the kernel does nothing.
    let launch = |threads| unsafe {
        device.launch(kernel, &Launch { threads, ..ONE_WARP }, Stream::default(), &[]).is_ok()
    };
    assert_eq!([32, 64, 96].map(launch), [false, true, false]);
}
