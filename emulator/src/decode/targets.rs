//! The first target that has each instruction, by the PTX manual's notes.

/// An instruction is Hopper's if its name has any of these parts.
const FROM_HOPPER: [&str; 14] = [
    "bulk",
    "cluster",
    "elect",
    "expect_tx",
    "griddepcontrol",
    "mapa",
    "mbarrier_init",
    "proxy",
    "setmaxnreg",
    "shared::cluster",
    "stmatrix",
    "tensormap",
    "try_wait",
    "u16x2",
];

const FROM_ADA: [&str; 2] = ["e4m3", "e4m3x2"];

/// The number of that target, from 80 on. Instructions that only one chip has are not judged here.
pub fn first_with(opcode: &str) -> u32 {
    let has_any = |parts: &[&str]| opcode.split('.').any(|part| parts.contains(&part));
    if has_any(&FROM_HOPPER) || (has_any(&["mul"]) && has_any(&["bf16x2"])) {
        90
    } else if has_any(&FROM_ADA) {
        89
    } else {
        80
    }
}
