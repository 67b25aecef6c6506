//! Buffers and the safe level's checks, on the emulator.

use fmha::{
    Append, Buffer, Cache, DType, Device, EmulatorOptions, Error, Graph, Plan, Problem, Stream,
    Strides, Tensors, Workspace, bf16, f16,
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
    buffer.fill_repeating(1..9, &[1, 2, 3]).unwrap();
    buffer.fill_repeating(..1, &[7, 8]).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [7, 1, 2, 3, 1, 2, 3, 1, 2, -1]);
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
        buffer.fill_repeating(.., &[]),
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
fn an_append_has_values_exactly_when_they_are_not_in_the_keys() {
    let (device, apart) = (emulator(), Problem::new(DType::Bf16, 1, 8, Cache::dense(1)));
    let in_keys = apart.clone().with_values_in_keys();
    let (stream, slots) = (device.stream().unwrap(), device.upload(&[0]).unwrap());
    let [new, mut k, mut v] = [(); 3].map(|()| device.zeros::<bf16>(8).unwrap());
    let refusal = |problem: &Problem, append: Append<'_>| {
        device.appender(problem).unwrap().run(&stream, append).unwrap_err().to_string()
    };
    assert_eq!(
        refusal(&apart, Append::without_v(1, &new, &slots, &mut k)),
        "new_v is absent, but must be given for every run"
    );
    assert_eq!(
        refusal(&in_keys, Append::new(1, &new, &new, &slots, &mut k, &mut v)),
        "new_v is given, but must be absent when values are in keys"
    );
    let strided = Append::without_v(1, &new, &slots, &mut k).new_v_strides(Strides::new(0, 8, 8));
    assert_eq!(
        refusal(&in_keys, strided),
        "new_v_strides is set, but must be unset when values are in keys"
    );
}

#[test]
fn a_failed_recording_ends_its_capture() {
    let stream = emulator().stream().unwrap();
    let failed = stream.capture(|| Err::<(), Box<dyn std::error::Error>>("gave up".into()));
    assert_eq!(failed.unwrap_err().to_string(), "gave up");
    assert!(stream.capture(|| Ok::<(), Error>(())).is_ok());
}
