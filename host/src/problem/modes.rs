//! The limits of the modes that trade accuracy for speed: 8-bit types, Sage and Skip-Softmax.

use super::limits::{refuse_any, refuse_transposed};
use super::{Cache, Problem, Sage, Scale, Splits};
use crate::{DType, Error, Result};

/// Elements of an 8-bit row come 16 bytes at a time.
const DIM_MULTIPLE: usize = 16;
/// One warp appends such a row at once, and so finds its largest element.
const MAX_TOKEN_SCALED_DIM: usize = 512;
const MAX_SAGE_DIM: usize = 256;
const MAX_SAGE_BLOCK_BITS: u32 = 16;
const SCALE_NAMES: [&str; 3] = ["q_scale", "k_scale", "v_scale"];

pub(super) fn check(problem: &Problem) -> Result<()> {
    match problem.modes.sage {
        Some(sage) => check_sage(problem, sage)?,
        None if problem.types.dtype == DType::Int8 => {
            return Err(Error::invalid("sage", "unset", "set when dtype is int8"));
        }
        None => {}
    }
    check_types(problem)?;
    check_scales(problem)?;
    check_skip_softmax(problem)
}

fn check_types(problem: &Problem) -> Result<()> {
    let (dtype, cache_dtype) = (problem.types.dtype, problem.cache_dtype());
    if cache_dtype != dtype && (cache_dtype != DType::E4m3 || dtype.is_8_bit()) {
        let or_e4m3 = if dtype.is_8_bit() { "" } else { " or e4m3" };
        let allowed = format_args!("{dtype}{or_e4m3} when dtype is {dtype}");
        return Err(Error::invalid("cache_dtype", cache_dtype, allowed));
    }
    if !cache_dtype.is_8_bit() {
        return Ok(());
    }
    for (argument, dim) in dims(problem) {
        if !dim.is_multiple_of(DIM_MULTIPLE) {
            let allowed = format_args!("a multiple of {DIM_MULTIPLE} with an 8-bit cache");
            return Err(Error::invalid(argument, dim, allowed));
        }
    }
    refuse_transposed(problem, "false with an 8-bit cache")
}

fn check_scales(problem: &Problem) -> Result<()> {
    let dtypes = [problem.types.dtype, problem.cache_dtype(), problem.format().v_dtype()];
    let scales = [problem.q_scale(), problem.k_scale(), problem.v_scale()];
    for index in (0..3).filter(|&index| scales[index].is_some()) {
        let allowed = match dtypes[index] {
            _ if problem.modes.sage.is_some() => {
                "unset with sage, whose scales go by blocks".to_owned()
            }
            DType::E4m3 if index == 2 && problem.kv.values_in_keys => {
                "unset when values are in keys".to_owned()
            }
            DType::E4m3 => continue,
            dtype => format!("unset for a {dtype} tensor"),
        };
        return Err(Error::invalid(SCALE_NAMES[index], "set", allowed));
    }
    match scales.map(|scale| scale == Some(Scale::PerTokenAndHead)) {
        [false, false, false] => Ok(()),
        [true, ..] => Err(Error::invalid("q_scale", "per token", "for the tensor or for KV heads")),
        [_, false, _] => Err(Error::invalid("k_scale", "not per token", "so when v_scale is")),
        [.., false] if !problem.kv.values_in_keys => {
            Err(Error::invalid("v_scale", "not per token", "so when k_scale is"))
        }
        _ => check_token_scales(problem),
    }
}

fn check_token_scales(problem: &Problem) -> Result<()> {
    if problem.dtype().is_8_bit() {
        return Err(Error::invalid("dtype", problem.dtype(), "bf16 or f16 with scales per token"));
    }
    if problem.head_dim() > MAX_TOKEN_SCALED_DIM {
        let allowed = format_args!("at most {MAX_TOKEN_SCALED_DIM} with scales per token");
        return Err(Error::invalid("head_dim", problem.head_dim(), allowed));
    }
    refuse_any([("compressed", problem.kv.compressed.is_some())], "unset with scales per token")
}

fn check_sage(problem: &Problem, sage: Sage) -> Result<()> {
    let least_blocks = ["Q", "K", "V"].into_iter().zip(Sage::new().blocks());
    for ((tensor, least), block) in least_blocks.zip(sage.blocks()) {
        if !block.is_power_of_two() || !(least..=1 << MAX_SAGE_BLOCK_BITS).contains(&block) {
            return Err(Error::invalid(
                "sage_blocks",
                format_args!("{block} for {tensor}"),
                format_args!("a power of two from {least} to 2^{MAX_SAGE_BLOCK_BITS}"),
            ));
        }
    }
    if problem.types.dtype == DType::E4m3 {
        return Err(Error::invalid("dtype", problem.types.dtype, "bf16, f16 or int8 with sage"));
    }
    if problem.cache_dtype() != problem.types.dtype {
        let allowed = format_args!("dtype ({}) with sage", problem.types.dtype);
        return Err(Error::invalid("cache_dtype", problem.cache_dtype(), allowed));
    }
    let excluded = [
        ("indices", problem.kv.indices.is_some()),
        ("compressed", problem.kv.compressed.is_some()),
        ("skip_softmax", problem.skips_tiles()),
        ("left_padding", problem.counting.left_padding),
        ("tail_mask", problem.scores.tail_mask > 0),
        ("ranges", problem.rules.ranges > 0),
    ];
    refuse_any(excluded, "unset with sage")?;
    if let Cache::Csr { .. } = problem.kv.cache {
        return Err(Error::invalid("cache", "CSR", "dense, paged or packed with sage"));
    }
    if problem.kv.values_in_keys {
        return Err(Error::invalid("values_in_keys", true, "false with sage"));
    }
    refuse_transposed(problem, "false with sage")?;
    if let Splits::Fixed(splits @ 2..) = problem.modes.splits {
        return Err(Error::invalid("splits", splits, "1 with sage"));
    }
    for (argument, dim) in dims(problem) {
        if dim > MAX_SAGE_DIM || !dim.is_multiple_of(DIM_MULTIPLE) {
            let allowed =
                format_args!("a multiple of {DIM_MULTIPLE} up to {MAX_SAGE_DIM} with sage");
            return Err(Error::invalid(argument, dim, allowed));
        }
    }
    Ok(())
}

fn check_skip_softmax(problem: &Problem) -> Result<()> {
    match problem.modes.skip_softmax {
        Some(factor) if !(factor.is_finite() && factor >= 0.0) => {
            Err(Error::invalid("skip_softmax", factor, "finite and at least 0"))
        }
        _ if problem.skips_tiles() => refuse_transposed(problem, "false with skip_softmax"),
        _ => Ok(()),
    }
}

fn dims(problem: &Problem) -> [(&'static str, usize); 2] {
    [("head_dim", problem.shape.head_dim), ("value_dim", problem.shape.value_dim)]
}
