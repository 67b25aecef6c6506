//! The machine instructions that show a kernel to use the hardware that it was written for.

use fmha_abi::{ChipSpec, Job, KernelSpec, Mma};

/// The opcodes that a kernel's SASS must hold.
pub fn required_opcodes(kernel: &KernelSpec) -> &'static [&'static str] {
    let Job::Attend(config) = kernel.job else { return &[] };
    match config.mma {
        Mma::MmaSync if !ChipSpec::of(kernel.chip).has_hopper_instructions() => &["HMMA", "LDGSTS"],
        Mma::MmaSync => &["HMMA", "UTMALDG"],
        Mma::Wgmma if config.sage => &["IGMMA", "QGMMA", "UTMALDG"],
        Mma::Wgmma if config.has_8_bit_mma => &["QGMMA", "UTMALDG"],
        Mma::Wgmma => &["HGMMA", "UTMALDG"],
        Mma::Tcgen05 => &["UTCHMMA", "UTMALDG", "LDTM"],
    }
}

/// Those of `opcodes` that no instruction has.
pub fn missing<'a>(sass: &str, opcodes: &[&'a str]) -> Vec<&'a str> {
    let has = |opcode: &str| sass.split([' ', '\t', '.', ';']).any(|word| word == opcode);
    opcodes.iter().copied().filter(|opcode| !has(opcode)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_opcode_counts_with_modifiers_but_not_as_part_of_another() {
        let sass = "/*0a30*/ @P0 UTCHMMA gdesc[UR4] ;\n/*0a40*/ LDTM.16dp256bit.x2 R4, tmem[UR6] ;";
        assert_eq!(missing(sass, &["UTCHMMA", "HMMA", "LDTM", "UTMALDG"]), ["HMMA", "UTMALDG"]);
    }
}
