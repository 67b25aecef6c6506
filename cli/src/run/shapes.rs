//! The problem that a file's header and the options describe.

use anyhow::{Result, bail, ensure};
use fmha::{DType, HeadValues, Problem};
use safetensors::Dtype;

use super::entries::Entries;
use super::input_file::Entry;
use super::{Args, caches, compressed, formats, lists};

/// Checks the types and shapes against each other and the options. The bounds on lengths, the
/// bias, the mask and the scales are left out: they depend on the values of the lengths.
pub fn problem(entries: &Entries<'_>, args: &Args) -> Result<Problem> {
    let [dtype, cache_dtype] = dtypes(entries, args)?;
    let [batch, tokens, heads, dim] = query_extents(entries, args)?;
    let (cache, kv_heads) = match (&entries.cu_seqlens_k, &entries.page_table) {
        _ if args.slots => caches::slots(&entries.k, entries, args)?,
        (Some(cu_seqlens), _) => caches::packed(entries, args, cu_seqlens, batch)?,
        (None, Some(table)) => caches::paged(entries, args, table, batch)?,
        (None, None) => caches::dense(&entries.k, "[Tk,Hkv,D] with `cu_seqlens_k`", args, batch)?,
    };
    let problem = Problem::new(dtype, heads, formats::head_dim(entries, dim), cache)
        .with_cache_dtype(cache_dtype)
        .with_batch(batch)
        .with_kv_heads(kv_heads);
    let problem = formats::add(entries, problem)?;
    let problem = match entries.cu_seqlens_q {
        Some(_) => problem.with_packed_queries(tokens),
        None => problem.with_q_len(tokens),
    };
    let mut problem = add_values(entries, args, args.apply_to(problem))?;

    if let Some(kv_lens) = &entries.kv_lens {
        kv_lens.check_integers()?;
        ensure!(kv_lens.shape() == [batch], kv_lens.wrong_shape(&format!("[B] = [{batch}]")));
    }
    if let Some(sinks) = &entries.sinks {
        problem = problem.with_sinks(head_values(sinks, batch, heads)?);
    }
    if let Some(slopes) = &entries.alibi_slopes {
        problem = problem.with_alibi_slopes(head_values(slopes, batch, heads)?);
    }
    if let Some(scale) = &entries.scale {
        ensure!(args.scale.is_none(), "tensor `scale` cannot be used with --scale");
        scale.check_floats()?;
        ensure!(scale.shape().iter().all(|&extent| extent == 1), scale.wrong_shape("one element"));
        problem = problem.with_device_scale();
    }
    if let Some(indices) = &entries.indices {
        ensure!(!args.v_transposed, "--v-transposed cannot be used with `indices`");
        let count = lists::count(indices, entries, &problem)?;
        problem = problem.with_indices(count);
    }
    if let Some(lens) = &entries.index_lens {
        let shape = lists::lens_shape(lens, entries, &problem)?;
        problem = problem.with_index_lens(shape);
    }
    if let Some(pool) = compressed::pool(entries, args, &problem)? {
        problem = problem.with_compressed(pool);
    }
    problem.sizes()?;
    Ok(problem)
}

/// The types of Q and K. V and the pool have been checked against them.
fn dtypes(entries: &Entries<'_>, args: &Args) -> Result<[DType; 2]> {
    let Entries { q, k, v, compressed_k, .. } = entries;
    let dtype = match q.dtype() {
        Dtype::BF16 => DType::Bf16,
        Dtype::F16 => DType::F16,
        Dtype::F8_E4M3 => DType::E4m3,
        Dtype::I8 if args.options.sage => DType::Int8,
        _ => bail!(q.wrong_type("bf16, f16, e4m3, or with --sage i8")),
    };
    let may_be_e4m3 = dtype.bytes() > 1 && !args.options.sage;
    let cache_dtype = match k.dtype() {
        same if same == q.dtype() => dtype,
        Dtype::F8_E4M3 | Dtype::U8 if may_be_e4m3 => DType::E4m3,
        _ if may_be_e4m3 => bail!(k.wrong_type(&format!("q's {dtype}, or e4m3"))),
        _ if args.options.sage => {
            bail!(k.wrong_type(&format!("q's {} with --sage", q.type_name())))
        }
        _ => bail!(k.wrong_type(&format!("q's {dtype}"))),
    };
    for tensor in [v, compressed_k].into_iter().flatten() {
        let (wanted, why) = match dtype {
            DType::Int8 if tensor.name == "v" => (Dtype::F8_E4M3, "e4m3 beside i8".to_owned()),
            _ => (k.dtype(), format!("k's {}", k.type_name())),
        };
        ensure!(tensor.dtype() == wanted, tensor.wrong_type(&why));
    }
    Ok([dtype, cache_dtype])
}

/// Batch, tokens, heads and dim. The tokens of a packed `q` are those of all sequences together.
fn query_extents(entries: &Entries<'_>, args: &Args) -> Result<[usize; 4]> {
    let Some(cu_seqlens) = &entries.cu_seqlens_q else {
        let axes = args.options.layout.shape_text(["B", "Sq", "H", "D"]);
        let extents = entries.q.extents(&format!("{axes}, or [T,H,D] with `cu_seqlens_q`"))?;
        return Ok(args.options.layout.arrange(extents));
    };
    let [tokens, heads, dim] = entries.q.extents("[T,H,D], since there is a `cu_seqlens_q`")?;
    cu_seqlens.check_integers()?;
    match *cu_seqlens.shape() {
        [edges] if edges > 0 => Ok([edges - 1, tokens, heads, dim]),
        _ => bail!(cu_seqlens.wrong_shape("[B+1]")),
    }
}

/// Adds the width and the place of V. The shape of K has been checked.
fn add_values(entries: &Entries<'_>, args: &Args, problem: Problem) -> Result<Problem> {
    let Some(v) = &entries.v else {
        ensure!(!args.v_transposed, "tensor `v` is missing, and --v-transposed needs it");
        let dim = problem.head_dim();
        let value_dim = args.value_dim.unwrap_or(formats::default_value_dim(entries, &problem));
        ensure!(value_dim <= dim, "--value-dim is {value_dim}, but `k` has {dim} columns");
        return Ok(problem.with_value_dim(value_dim).with_values_in_keys());
    };

    // K decides every axis but the columns.
    let k_shape = entries.k.shape();
    let (before, after): (&[usize], &[usize]) = if args.v_transposed {
        (&[problem.batch(), problem.kv_heads()], &[problem.cache().max_len()])
    } else {
        (&k_shape[..k_shape.len() - 1], &[])
    };
    let columns = v.shape().strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
    let Some(&[value_dim]) = columns else {
        let mut axes: Vec<_> = before.iter().chain(after).map(usize::to_string).collect();
        axes.insert(before.len(), "DV".to_owned());
        bail!(v.wrong_shape(&format!("[{}], to match `k`", axes.join(", "))));
    };
    if let Some(asked) = args.value_dim {
        ensure!(asked == value_dim, "--value-dim is {asked}, but `v` has {value_dim} columns");
    }
    Ok(problem.with_value_dim(value_dim).with_v_transposed(args.v_transposed))
}

fn head_values(tensor: &Entry<'_>, batch: usize, heads: usize) -> Result<HeadValues> {
    tensor.check_floats()?;
    match tensor.shape() {
        shape if shape == [heads] || shape == [1, heads] => Ok(HeadValues::PerHead),
        shape if shape == [batch, heads] => Ok(HeadValues::PerSequenceAndHead),
        _ => bail!(tensor.wrong_shape(&format!("[H] = [{heads}] or [B,H] = [{batch}, {heads}]"))),
    }
}
