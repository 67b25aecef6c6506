//! Runs PTX that Triton compiled for Blackwell from `emulator/triton/programs.py`.
//!
//! That compiler is in use on real cards, so right answers here mean that the emulator reads
//! descriptors and layouts as the hardware does.

mod forms;
mod program;

use std::collections::BTreeSet;

use forms::{Form, Major, Source};
use program::{Element, Program};

const SEEDS: std::ops::Range<u64> = 0..12;

const QUERY_KEY: Form = Form {
    element: Element::Bf16,
    ctas: 1,
    m: 64,
    n: 64,
    a: Source::Shared(Major::K),
    b: Major::K,
    swizzle: 128,
};
const WEIGHT_VALUE: Form = Form { a: Source::Tensor, b: Major::Mn, ..QUERY_KEY };
const WEIGHT_TRANSPOSED_VALUE: Form = Form { a: Source::Tensor, ..QUERY_KEY };

/// The program has MMAs of this one form and just these transfers, and its answer is exact.
#[track_caller]
fn check(name: &str, form: Form, depth: usize, transfers: &[&str]) {
    let program = Program::read(name, form, depth);
    assert_eq!(forms::of_mmas(&program.ptx), BTreeSet::from([form]));
    assert_eq!(forms::of_transfers(&program.ptx), transfers);
    let expected = program.expected();
    for seed in SEEDS {
        assert!(program.run(seed).unwrap() == expected, "{name} is wrong with seed {seed}");
    }
}

#[test]
fn layouts_of_the_compilers_own_choice() {
    let form = Form { b: Major::Mn, ..QUERY_KEY };
    check("dot_m64", form, 64, &["ld.16x32bx2.x32", "st.16x32bx2.x32"]);
    let form = Form { element: Element::F16, m: 128, n: 128, ..form };
    check("dot_m128", form, 64, &["ld.32x32b.x128", "st.32x32b.x128"]);
}

#[test]
fn both_operands_from_shared_memory_across_two_panels() {
    check("shared_k_n64", QUERY_KEY, 128, &["ld.16x256b.x8", "st.16x256b.x8"]);
    let form = Form { element: Element::F16, n: 128, ..QUERY_KEY };
    check("shared_k_n128", form, 128, &["ld.16x256b.x16", "st.16x256b.x16"]);
}

#[test]
fn narrower_swizzles() {
    let transfers = ["ld.16x256b.x4", "st.16x256b.x4"];
    let form = Form { element: Element::F16, n: 32, swizzle: 64, ..QUERY_KEY };
    check("shared_k_swizzle64", form, 64, &transfers);
    let form = Form { n: 32, b: Major::Mn, swizzle: 32, ..QUERY_KEY };
    check("shared_mn_swizzle32", form, 64, &transfers);
}

#[test]
fn a_from_tensor_memory_and_b_in_panels_along_n() {
    let form = WEIGHT_VALUE;
    check("tensor_mn_n64", form, 128, &["ld.16x256b.x2", "st.16x128b.x16", "st.16x256b.x2"]);
    let form = Form { n: 128, ..WEIGHT_VALUE };
    check("tensor_mn_k16", form, 16, &["ld.16x256b.x8", "st.16x128b.x2", "st.16x256b.x8"]);
    let form = Form { element: Element::F16, ..form };
    check("tensor_mn_n128", form, 64, &["ld.16x256b.x4", "st.16x128b.x8", "st.16x256b.x4"]);
    let form = Form { n: 256, ..WEIGHT_VALUE };
    check("tensor_mn_n256", form, 32, &["ld.16x256b.x16", "st.16x128b.x4", "st.16x256b.x16"]);
}

#[test]
fn a_from_tensor_memory_and_b_along_k() {
    let form = Form { element: Element::F16, ..WEIGHT_TRANSPOSED_VALUE };
    check("tensor_k_n64", form, 128, &["ld.16x256b.x4", "st.16x256b.x4", "st.16x256b.x8"]);
    let transfers = ["ld.16x256b.x8", "st.16x128b.x8", "st.16x256b.x8"];
    check("tensor_k_n128", Form { n: 128, ..WEIGHT_TRANSPOSED_VALUE }, 64, &transfers);
    check("tensor_k_n256", Form { n: 256, ..form }, 64, &transfers);
}

/// The forms of prefill. Each warp moves its 32 lanes in two halves.
#[test]
fn products_of_128_rows() {
    let (bf16, f16, sums) = (Element::Bf16, Element::F16, ["ld.16x256b.x8", "st.16x256b.x8"]);
    for (element, n) in [(f16, 64), (bf16, 128)] {
        check(&format!("shared_k_n{n}_m128"), Form { element, m: 128, n, ..QUERY_KEY }, 128, &sums);
    }
    for (element, n, depth) in [(bf16, 64, 128), (f16, 128, 128), (bf16, 256, 64)] {
        let (form, weights) =
            (Form { element, m: 128, n, ..WEIGHT_VALUE }, format!("st.16x128b.x{}", depth / 8));
        check(&format!("tensor_mn_n{n}_m128"), form, depth, &[sums[0], &weights, sums[1]]);
    }
}

const PAIRED_QUERY_KEY: Form = Form { ctas: 2, m: 128, ..QUERY_KEY };

/// The forms of MLA with more than 64 rows.
#[test]
fn products_of_a_pair_of_ctas() {
    check("shared_k_n64_m128_pair", PAIRED_QUERY_KEY, 128, &["ld.16x256b.x4", "st.16x256b.x4"]);
    let form = Form { element: Element::F16, n: 256, b: Major::Mn, ..PAIRED_QUERY_KEY };
    check("shared_mn_n256_m128_pair", form, 64, &["ld.16x256b.x16", "st.16x256b.x16"]);
}

#[test]
fn a_pair_that_is_out_of_step_is_reported_under_every_seed() {
    for (word, report) in [("barrier.cluster", ""), ("tcgen05.commit", "deadlock")] {
        let program = Program::read("shared_k_n64_m128_pair", PAIRED_QUERY_KEY, 128);
        let kept: Vec<_> = program.ptx.lines().filter(|line| !line.contains(word)).collect();
        let program = Program { ptx: kept.join("\n"), ..program };
        for seed in SEEDS {
            let found = program.run(seed).map(drop).unwrap_err().to_string();
            assert!(
                found.contains("kernel fault") && found.contains(report),
                "without {word}: {found}"
            );
        }
    }
}

/// A program with every kind of operand, and with each line that has `word` rewritten.
fn planted(word: &str, rewrite: impl Fn(&str) -> String) -> Program {
    let program = Program::read("tensor_mn_n256", Form { n: 256, ..WEIGHT_VALUE }, 32);
    assert!(program.ptx.contains(word), "there is no `{word}` to plant a fault in");
    let edit = |line: &str| if line.contains(word) { rewrite(line) } else { line.into() };
    Program { ptx: program.ptx.lines().map(edit).collect::<Vec<_>>().join("\n"), ..program }
}

#[test]
fn a_wrong_offset_in_a_descriptor_gives_a_wrong_answer() {
    // The first of the descriptors, less its address: panels 4096 bytes apart, 8 rows 1024.
    let right = 0x4000_4040_0100_0000_u64.to_string();
    for wrong in [0x4000_4040_0080_0000_u64, 0x4000_4080_0100_0000] {
        let program = planted(&right, |line| line.replace(&right, &wrong.to_string()));
        assert!(program.run(0).unwrap() != program.expected(), "{wrong:#x}");
    }
}

#[test]
fn each_missing_instruction_is_reported_under_every_seed() {
    for (word, stand_in, report) in [
        ("mbarrier.try_wait", "mov.pred complete, 1;", "missing "),
        ("tcgen05.commit", "", "deadlock"),
        ("tcgen05.dealloc", "", "tensor memory not freed"),
        ("tcgen05.wait::ld", "", "missing tcgen05.wait::ld"),
        ("tcgen05.wait::st", "", "missing tcgen05.wait::st"),
        ("fence.proxy.async", "", "missing proxy fence"),
    ] {
        let program = planted(word, |_| stand_in.into());
        for seed in SEEDS {
            let found = program.run(seed).map(drop).unwrap_err().to_string();
            assert!(found.contains(report), "without {word}: {found}");
        }
    }
}
