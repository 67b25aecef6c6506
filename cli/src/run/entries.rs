//! The tensors that an input file may hold, and the problem that their shapes describe.

use anyhow::{Context, Result, bail, ensure};
use fmha::{Cache, DType, HeadValues, Problem};
use safetensors::Dtype;

use super::Args;
use super::input_file::{Entry, InputFile};

const NAMES: [&str; 7] = ["q", "k", "v", "kv_lens", "page_table", "sinks", "alibi_slopes"];
/// Part of the file format, for features that have no kernels yet.
const RESERVED_NAMES: [&str; 8] =
    ["cu_seqlens_q", "cu_seqlens_k", "bias", "mask", "q_scale", "k_scale", "v_scale", "indices"];

/// The tensors of an input file, not yet read.
pub struct Entries<'a> {
    pub q: Entry<'a>,
    pub k: Entry<'a>,
    pub v: Option<Entry<'a>>,
    pub kv_lens: Option<Entry<'a>>,
    pub page_table: Option<Entry<'a>>,
    pub sinks: Option<Entry<'a>>,
    pub alibi_slopes: Option<Entry<'a>>,
}

impl<'a> Entries<'a> {
    /// Refuses a file with any other tensor, so that a misspelt name is not silently dropped.
    pub fn of(file: &'a InputFile) -> Result<Self> {
        for name in file.names() {
            ensure!(!RESERVED_NAMES.contains(&&*name), "tensor `{name}` is not supported yet");
            ensure!(
                NAMES.contains(&&*name),
                "unknown tensor `{name}`; the names are {}",
                NAMES.join(", ")
            );
        }
        let [q, k, v, kv_lens, page_table, sinks, alibi_slopes] = NAMES.map(|name| file.get(name));
        let (q, k) = (q.context("tensor `q` is missing")?, k.context("tensor `k` is missing")?);
        Ok(Self { q, k, v, kv_lens, page_table, sinks, alibi_slopes })
    }

    /// Checks the types and shapes against each other and the options.
    pub fn problem(&self, args: &Args) -> Result<Problem> {
        let dtype = self.dtype()?;
        let [batch, q_len, heads, dim] = four_axes(&self.q, args, ["B", "Sq", "H", "D"])?;
        let (cache, kv_heads) = self.cache(args, batch, dim)?;
        let problem = Problem::new(dtype, heads, dim, cache)
            .with_batch(batch)
            .with_q_len(q_len)
            .with_kv_heads(kv_heads)
            .with_layout(args.layout.into());
        let mut problem = self.add_values(args, args.apply_to(problem))?;

        if let Some(kv_lens) = &self.kv_lens {
            kv_lens.check_integers()?;
            ensure!(kv_lens.shape() == [batch], kv_lens.wrong_shape(&format!("[B] = [{batch}]")));
        }
        if let Some(sinks) = &self.sinks {
            problem = problem.with_sinks(head_values(sinks, batch, heads)?);
        }
        if let Some(slopes) = &self.alibi_slopes {
            problem = problem.with_alibi_slopes(head_values(slopes, batch, heads)?);
        }
        problem.sizes()?;
        Ok(problem)
    }

    fn dtype(&self) -> Result<DType> {
        let cache = [Some(self.k), self.v].into_iter().flatten();
        if let Some(fp8) = cache.clone().chain([self.q]).find(|t| t.dtype() == Dtype::F8_E4M3) {
            bail!("`{}` has type e4m3, which is not supported yet", fp8.name);
        }
        let dtype = match self.q.dtype() {
            Dtype::BF16 => DType::Bf16,
            Dtype::F16 => DType::F16,
            _ => bail!(self.q.wrong_type("bf16 or f16")),
        };
        for tensor in cache {
            ensure!(tensor.dtype() == self.q.dtype(), tensor.wrong_type(&format!("q's {dtype}")));
        }
        Ok(dtype)
    }

    /// The cache, and how many heads it has.
    fn cache(&self, args: &Args, batch: usize, dim: usize) -> Result<(Cache, usize)> {
        let k = &self.k;
        let axes = match self.page_table {
            Some(_) => ["pages", "page", "Hkv", "D"],
            None => ["B", "Sk", "Hkv", "D"],
        };
        let [outer, tokens, kv_heads, k_dim] = four_axes(k, args, axes)?;
        let mismatch = |axis, wanted| {
            let axes = args.layout.arrange(axes).join(",");
            k.wrong_shape(&format!("[{axes}] with q's {axis} = {wanted}"))
        };
        ensure!(k_dim == dim, mismatch("D", dim));
        let Some(table) = &self.page_table else {
            ensure!(outer == batch, mismatch("B", batch));
            return Ok((Cache::dense(tokens), kv_heads));
        };

        table.check_integers()?;
        let expected = format!("[B,n] with q's B = {batch}");
        let [rows, table_width] = table.extents(&expected)?;
        ensure!(rows == batch, table.wrong_shape(&expected));
        ensure!(self.kv_lens.is_some(), "tensor `kv_lens` is missing, and `page_table` needs it");
        ensure!(!args.v_transposed, "--v-transposed is for a dense cache, not for `page_table`");
        Ok((Cache::paged(outer, tokens, table_width), kv_heads))
    }

    /// Adds the width and the strides of V.
    fn add_values(&self, args: &Args, problem: Problem) -> Result<Problem> {
        let Some(v) = &self.v else {
            ensure!(!args.v_transposed, "tensor `v` is missing, and --v-transposed needs it");
            let (dim, k_strides) = (problem.head_dim(), problem.k_strides());
            let value_dim = args.value_dim.unwrap_or(dim);
            ensure!(value_dim <= dim, "--value-dim is {value_dim}, but `k` has {dim} columns");
            return Ok(problem.with_value_dim(value_dim).with_v_strides(k_strides));
        };

        let [outer, tokens, kv_heads, _] = args.layout.arrange(self.k.extents("of four axes")?);
        // `None` stands for the one axis that K does not decide.
        let wanted = if args.v_transposed {
            [Some(outer), Some(kv_heads), None, Some(tokens)]
        } else {
            args.layout.arrange([Some(outer), Some(tokens), Some(kv_heads), None])
        };
        let axes = wanted.map(|extent| extent.map_or("DV".to_owned(), |known| known.to_string()));
        let expected = format!("[{}], to match `k`", axes.join(", "));
        let found: [usize; 4] = v.extents(&expected)?;
        let agrees =
            wanted.iter().zip(found).all(|(wanted, found)| wanted.is_none_or(|w| w == found));
        ensure!(agrees, v.wrong_shape(&expected));

        let value_dim = if args.v_transposed { found[2] } else { found[3] };
        if let Some(asked) = args.value_dim {
            ensure!(asked == value_dim, "--value-dim is {asked}, but `v` has {value_dim} columns");
        }
        Ok(problem.with_value_dim(value_dim).with_v_transposed(args.v_transposed))
    }
}

/// A tensor's extents along `axes`, which name batch, token, head and dim.
fn four_axes(tensor: &Entry<'_>, args: &Args, axes: [&str; 4]) -> Result<[usize; 4]> {
    let expected = format!("[{}]", args.layout.arrange(axes).join(","));
    Ok(args.layout.arrange(tensor.extents(&expected)?))
}

fn head_values(tensor: &Entry<'_>, batch: usize, heads: usize) -> Result<HeadValues> {
    ensure!(tensor.dtype() == Dtype::F32, tensor.wrong_type("f32"));
    match tensor.shape() {
        shape if shape == [heads] => Ok(HeadValues::PerHead),
        shape if shape == [batch, heads] => Ok(HeadValues::PerSequenceAndHead),
        _ => bail!(tensor.wrong_shape(&format!("[H] = [{heads}] or [B,H] = [{batch}, {heads}]"))),
    }
}
