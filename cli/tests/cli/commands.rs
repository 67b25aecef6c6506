//! The commands other than `run`, and what all of them share.

use std::{fs, io};

use crate::harness::*;

#[test]
fn auto_says_that_it_took_the_emulator() {
    let directory = directory_with(&Input::ramp(1, 1, 8).to_bytes());
    let output = fmha_in(&directory, &format!("run {INPUT} --out {OUTPUT}"));
    assert_eq!(success(&output), "");
    assert!(output.stderr.starts_with(b"fmha: using emu-sm90"));
    assert_eq!(read_output(&directory.path().join(OUTPUT)).0.values, [3.5; 8]);
}

#[test]
fn decode_checks_every_row_and_gives_no_speed_for_the_emulator() {
    let report = success(&fmha("decode"));
    assert!(report.contains("377 keys in shuffled 16-token pages"), "{report}");
    assert!(report.contains("passed: 64 of 64 rows"), "{report}");
    assert!(!report.contains("speed"), "{report}");
}

#[test]
fn decode_passes_with_each_option() {
    for (options, expected) in [
        ("--lens 0", "0 keys"),
        ("--lens 70,0 --batch 3", "140 keys"),
        ("--page 0 --layout bhsd", "a dense cache"),
        ("--page 5 --layout hnd", "5-token pages"),
        ("--dtype f16 --dim 72", "decode_sm90_f16_d128_r16"),
        ("--q-len 3 --window=40,0 --softcap 2", "passed: 36 of 36 rows"),
        ("--lens 140 --q-len 130 --dim 8 --window=15,0", "passed: 780 of 780 rows"),
        ("--batch-invariant", "passed: 12 of 12 rows"),
    ] {
        let report = success(&fmha(&format!("decode --heads 6 --kv-heads 2 {options}")));
        assert!(report.contains(expected), "{options}: {report}");
    }
}

#[test]
fn decode_passes_with_wide_heads_lists_and_a_pool() {
    for (options, expected) in [
        ("--dim 576 --value-dim 512 --values-in-keys", "V of 512 in K"),
        ("--dim 64 --indices 9 --q-len 2", "lists of 9 keys"),
        (
            "--dim 64 --values-in-keys --sinks --compress-ratio 4 --compressed-indices 5",
            "5 entries",
        ),
    ] {
        let report = success(&fmha(&format!("decode --lens 50 --heads 4 --kv-heads 1 {options}")));
        assert!(report.contains(expected) && report.contains("passed"), "{options}: {report}");
    }
}

#[test]
fn decode_passes_with_fp8_sage_and_skip_softmax() {
    for (options, expected) in [
        ("--cache-dtype e4m3", "cached as e4m3"),
        ("--dtype e4m3", "e4m3, batch 1"),
        ("--sage", "_sage"),
        ("--skip-softmax 1 --faint 0.5 --batch-invariant", "tiles skipped"),
        ("--skip-softmax 200 --batch-invariant", "tiles skipped"),
    ] {
        let step = "decode --lens 256 --heads 2 --kv-heads 1 --dim 64";
        let report = success(&fmha(&format!("{step} {options}")));
        assert!(report.contains(expected) && report.contains("passed"), "{options}: {report}");
    }
}

#[test]
fn decode_refuses_bad_and_oversized_shapes() {
    assert_refused(&fmha("decode --dim 100"), "head_dim is 100");
    assert_refused(&fmha("decode --kv-heads 5"), "kv_heads is 5");
    assert_refused(&fmha("decode --batch 0"), "batch is 0");
    assert_refused(&fmha("decode --lens 18446744073709551615"), "must be below 2^31");
    assert_refused(&fmha("decode --lens 100000000"), "would take 381.5 GiB");
    assert_refused(&fmha("decode --indices 1000000000 --batch 64"), "the tensors would take");
    assert_refused(&fmha("decode --compress-ratio 4"), "--values-in-keys");
    assert_refused(&fmha("decode --values-in-keys --compress-ratio 0"), "ratio is 0");
    assert_refused(&fmha("decode --compressed-indices 4"), "--compress-ratio");
    assert_refused(&fmha("decode --cache-dtype f16"), "cache_dtype is f16");
    assert_refused(&fmha("decode --faint 1"), "faint is 1");
    assert_refused(&fmha("decode --faint 0.5 --sage"), "faint cannot be used with sage");
    assert_refused(&fmha("decode --device reference"), "runs no kernels");
}

#[test]
fn check_ends_in_a_report() {
    let output = success(&fmha("check --only kernels::one_tile,kernels::none_uses_local_memory"));
    assert!(output.contains("ok       kernels::one_tile"), "{output}");
    assert!(output.contains("device   emu-sm90"), "{output}");
    assert!(output.lines().last().unwrap().contains("1 passed, 1 skipped, 0 failed"), "{output}");
    assert_refused(&fmha("check --only nonsense"), "no check has `nonsense`");
}

#[test]
fn blackwell_is_said_not_to_have_run_on_hardware() {
    const NOTE: &str = "emulated and assembled, but have not run on hardware";
    assert!(success(&fmha("info")).contains(NOTE));
    for (device, noted) in [("emu-sm90", false), ("emu-sm100", true)] {
        let report = success(&fmha(&format!("check --only kernels::one_tile --device {device}")));
        assert_eq!(report.contains(NOTE), noted, "{report}");
        let decode = fmha(&format!("decode --lens 70 --device {device}"));
        assert!(success(&decode).contains("passed"));
        assert_eq!(String::from_utf8_lossy(&decode.stderr).contains(NOTE), noted);
    }
}

#[test]
fn a_failed_check_gives_status_1_and_its_account() {
    // No check can start with this seed.
    let output = command("check --only kernels::one_tile").env("FMHA_SEED", "x").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let stdout = String::from_utf8(output.stdout).unwrap();
    let (_, report) = stdout.split_once("\nreport").unwrap();
    assert!(report.contains("failed   kernels::one_tile") && report.contains("FMHA_SEED is x"));
}

#[test]
fn bench_needs_a_gpu() {
    assert_refused(&fmha("bench decode"), "bench needs a GPU");
    assert_refused(&fmha("bench decode --json --device emu-sm90"), "bench needs a GPU");
    assert_refused(&fmha("bench decode --only b1-1k,b2"), "no shape `b2` among b1-1k, b1-8k");
}

#[test]
fn bench_names_the_fault_in_a_shapes_file() {
    let shape = r#"{"name": "s", "lens": [9], "batch": 1, "heads": 4, "kv_heads": 2, "dim": 64"#;
    let directory = tempfile::tempdir().unwrap();
    for (shapes, cause) in [
        (format!(r#"{shape}, "qlen": 2}}"#), "unknown field `qlen`"),
        (format!(r#"{shape}, "causal": true}}"#), "`causal` is not a key of this list"),
        (format!(r#"{shape}, "softcap": 0}}"#), "shapes.json: shape `s`: softcap is 0"),
        (format!(r#"{shape}, "window": [-2, 0]}}"#), "-1 or more"),
        (
            format!(r#"{shape}, "compressed": {{"ratio": 4, "top_k": 8}}}}"#),
            "unknown field `top_k`",
        ),
        (format!("{shape}}}, {shape}}}"), "two shapes are named `s`"),
        (shape.to_owned(), "at line 1 column"),
        (String::new(), "is empty"),
    ] {
        let text = format!(r#"{{"decode": [{shapes}]}}"#);
        fs::write(directory.path().join("shapes.json"), text).unwrap();
        assert_refused(&fmha_in(&directory, "bench decode --shapes shapes.json"), cause);
    }
}

#[test]
fn a_shapes_file_from_windows_is_read_or_its_encoding_is_named() {
    let text = "\u{feff}{\"decode\": [\r\n{\"name\": \"é\", \"lens\": [9], \"batch\": 1,\r\n\
        \"heads\": 4, \"kv_heads\": 2, \"dim\": 64}]}\r\n";
    let directory = tempfile::tempdir().unwrap();
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, cause) in [(text.as_bytes(), "bench needs a GPU"), (&utf16, "not UTF-8 text")] {
        fs::write(directory.path().join("shapes.json"), bytes).unwrap();
        assert_refused(&fmha_in(&directory, "bench --shapes shapes.json --only é"), cause);
    }
}

#[test]
fn info_lists_the_devices_and_every_kernel() {
    let info = success(&fmha("info"));
    assert!(info.contains("picks emu-sm90"), "{info}");
    assert!(info.contains("emulated sm_100, compute capability 10.0"), "{info}");
    assert!(info.contains("packed cache") && info.contains("paged cache"), "{info}");
    assert!(info.contains("custom mask") && info.contains("refuses `sage`"), "{info}");
    assert!(info.contains("e4m3") && info.contains("Sage") && info.contains("Skip-Softmax"));
    for kernel in fmha::KernelInfo::all() {
        assert!(info.contains(&format!("  {} ", kernel.name)), "{info}");
    }
}

#[test]
fn help_and_version_succeed_and_a_missing_command_does_not() {
    assert!(success(&fmha("run --help")).contains("alibi_slopes"));
    assert_eq!(success(&fmha("--version")), format!("fmha {}\n", env!("CARGO_PKG_VERSION")));
    assert_refused(&fmha(""), "requires a subcommand");
    assert_refused(&fmha("run"), "--out <OUT.safetensors>");
}

#[test]
fn a_closed_pipe_ends_a_command_without_a_panic() {
    for (arguments, status) in [("info", 141), ("decode", 141), ("--help", 141), ("nonsense", 2)] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let mut command = command(arguments);
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        assert_eq!(command.status().unwrap().code(), Some(status), "{arguments}");
    }
}
