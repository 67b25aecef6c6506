//! Buffers and the safe level's checks, on the emulator.

use fmha::{
    Buffer, Cache, DType, Device, EmulatorOptions, Error, Graph, Plan, Problem, Stream, Tensors,
    Workspace, bf16, f16,
};

fn emulator() -> Device {
    Device::emulator(EmulatorOptions::default()).unwrap()
}

#[test]
fn handles_cross_threads() {
    const fn shareable<T: Send + Sync>() {}
    const { shareable::<(Device, Plan, Buffer<bf16>, Workspace, Stream, Graph, Error)>() }
    let buffer = emulator().upload(&[7]).unwrap();
    assert_eq!(std::thread::spawn(move || buffer.to_vec()).join().unwrap(), Ok(vec![7]));
}

#[test]
fn ranges_are_written_filled_and_read() {
    let mut buffer = emulator().zeros::<i32>(10).unwrap();
    buffer.fill(1..8, 258).unwrap();
    buffer.fill(9.., -1).unwrap();
    buffer.write_at(2, &[5, 6]).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [0, 258, 5, 6, 258, 258, 258, 258, 0, -1]);
    let mut tail = [0; 3];
    buffer.read_at(7, &mut tail).unwrap();
    assert_eq!(tail, [258, 0, -1]);
}

#[test]
fn ranges_outside_a_buffer_are_refused() {
    let mut buffer = emulator().zeros::<i32>(4).unwrap();
    for result in [
        buffer.write(&[1; 3]),
        buffer.write_at(3, &[1; 2]),
        buffer.read_at(usize::MAX, &mut [0]),
        buffer.fill(..=usize::MAX, 1),
        buffer.fill(5.., 1),
    ] {
        assert!(matches!(result, Err(Error::InvalidArgument { .. })), "{result:?}");
    }
    assert_eq!(buffer.to_vec().unwrap(), [0; 4]);
    assert!(matches!(emulator().zeros::<i32>(usize::MAX), Err(Error::OutOfMemory { .. })));
}

#[test]
fn a_run_checks_type_size_and_device() {
    let (device, other) = (emulator(), emulator());
    let plan = device.plan(&Problem::new(DType::Bf16, 1, 64, Cache::dense(1))).unwrap();
    let stream = device.stream().unwrap();
    let row = device.zeros::<bf16>(64).unwrap();
    let mut out = device.zeros::<bf16>(64).unwrap();
    let mut refusal = |stream: &Stream, k: fmha::View<'_>, workspace_on: &Device| {
        let mut workspace = workspace_on.workspace(plan.workspace_bytes()).unwrap();
        let tensors = Tensors::new(&row, k, &row, &mut out);
        plan.run(stream, tensors, &mut workspace).unwrap_err().to_string()
    };

    let mistyped = device.zeros::<f16>(64).unwrap();
    assert_eq!(refusal(&stream, mistyped.view(), &device), "k is f16, but must be bf16");
    let short = row.view().offset(8);
    assert_eq!(refusal(&stream, short, &device), "k holds 112 bytes, but must hold at least 128");
    let elsewhere = other.zeros::<bf16>(64).unwrap();
    assert!(refusal(&stream, elsewhere.view(), &device).starts_with("k belongs to another"));
    assert!(refusal(&stream, row.view(), &other).starts_with("workspace belongs to another"));
    let other_stream = other.stream().unwrap();
    assert!(refusal(&other_stream, row.view(), &device).starts_with("stream belongs to another"));
}

#[test]
fn a_failed_recording_ends_its_capture() {
    let stream = emulator().stream().unwrap();
    let failed = stream.capture(|| Err::<(), Box<dyn std::error::Error>>("gave up".into()));
    assert_eq!(failed.unwrap_err().to_string(), "gave up");
    assert!(stream.capture(|| Ok::<(), Error>(())).is_ok());
}
