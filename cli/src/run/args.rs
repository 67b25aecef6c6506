//! The options of `fmha run`.

use std::path::PathBuf;

use clap::ValueEnum;
use fmha::{Problem, Sage, Splits};
use fmha_conformance::SetIfSome;

use super::entries::Entries;
use crate::device::Choice;
use crate::options::{Layout, Options};

pub const TENSORS_HELP: &str = "\
Tensors read (shapes for --layout bshd):
  q                    [B,Sq,H,D], or [T,H,D] with cu_seqlens_q; bf16, f16, e4m3, or with --sage i8
  k, v                 [B,Sk,Hkv,D], [Tk,Hkv,D] with cu_seqlens_k, or [pages,page,Hkv,D] with
                       page_table; with no v, V is the first DV columns of k; of q's type, or e4m3;
                       with an i8 q, k is i8 and v is e4m3; a k of u8 with 656 or 584 bytes in
                       place of D has DeepSeek's rows, and no v
  q_pe, k_pe           as q and k, with 64 in place of D; the last columns of MLA's 576, which q
                       or k then lacks
  cu_seqlens_q, _k     [B+1]; from 0 up to the number of tokens
  page_table           [B,n]
  kv_lens              [B]; needed with page_table
  sinks, alibi_slopes  [H] or [B,H]
  bias                 [B,H,Sq,Sk], or what broadcasts to it, such as [B,1,1,Sk] or [Sq,Sk]
  mask                 as bias; bool; true is visible
  scale                one element, in place of --scale
  indices              [B,Sq,n], or also [T,n] with cu_seqlens_q; the keys that each query reads;
                       -1 is none
  compressed_k         [B,N,Hkv,D], or [pages,page,Hkv,D] with compressed_page_table [B,n]; a second
                       pool of keys and values; needs --compress-ratio, and no v
  compressed_indices   as indices; the entries of compressed_k that each query reads
  index_lens,          [B] or [B,Sq], or [T] with cu_seqlens_q; how many of each list's first
  compressed_index_lens  entries count
  q_scale, k_scale,    [1] or [Hkv], or for k and v their shape without D; the factors on an e4m3
  v_scale              tensor. With an i8 q they are needed, and are [B,H,blocks] for q and
                       [B,Hkv,blocks] for k and v
  score_offsets        as lse; with an i8 q, added to each row's q.k
Lengths, page tables and lists have any integer type. Sinks, slopes, scales, score_offsets and the
bias have any float type.
Tensors written:
  out                  q's shape with DV last, of q's type, or bf16 if that has 8 bits
  lse                  q's shape without D, f32
  row_max, row_sum     as lse, with --row-stats
  skip_counts          [2], i64, with --skip-softmax; the tiles skipped and the tiles seen";

#[derive(Clone, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The tensors to read, at most 16 GiB of them
    #[arg(value_name = "IN.safetensors")]
    pub input: PathBuf,
    /// Where to write `out` and `lse`
    #[arg(long, value_name = "OUT.safetensors")]
    pub out: PathBuf,
    /// auto, cuda, cuda:N, reference, or an emulated chip such as emu-sm90
    #[arg(long, default_value = "auto")]
    pub device: Choice,
    /// Read a dense v as [B,Hkv,DV,Sk]
    #[arg(long)]
    pub v_transposed: bool,
    /// With no v, take the first DV columns of k as V [default: all, or 512 for DeepSeek's rows and with k_pe]
    #[arg(long, value_name = "DV")]
    pub value_dim: Option<usize>,
    /// Lists name slots, page * page size + offset: `k` and `compressed_k` are pages with no table
    #[arg(long)]
    pub slots: bool,
    /// The tokens that each entry of `compressed_k` stands for
    #[arg(long, value_name = "R")]
    pub compress_ratio: Option<usize>,
    /// The factor on q.k [default: 1/sqrt(D)]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    pub scale: Option<f32>,
    /// Hide keys after a query's own position
    #[arg(long)]
    causal: bool,
    /// Whether the last query stands at the last key, or the first at the first
    #[arg(long, value_enum, default_value_t)]
    align: Align,
    /// Keep only keys in the query's own chunk of C positions
    #[arg(long, value_name = "C")]
    chunk: Option<usize>,
    /// Exempt the first N keys from the window's left edge and from chunking
    #[arg(long, value_name = "N", default_value_t = 0)]
    prefix: usize,
    #[command(flatten)]
    pub options: Options,
    /// Split-KV: cut each sequence's keys into N parts [default: stream-K, balanced over the device]
    #[arg(long, value_name = "N", conflicts_with = "batch_invariant")]
    splits: Option<usize>,
    /// Also write `row_max`, each row's largest score, and `row_sum`, its sum of exp(score - row_max)
    #[arg(long)]
    pub row_stats: bool,
    /// The tokens to a scale in Q, K and V [default: 1,16,128]
    #[arg(long, value_name = "Q,K,V", requires = "sage", value_parser = sage_blocks)]
    sage_blocks: Option<Sage>,
}

fn sage_blocks(text: &str) -> Result<Sage, &'static str> {
    let blocks: Option<Vec<_>> = text.split(',').map(|block| block.trim().parse().ok()).collect();
    match blocks.as_deref() {
        Some(&[q, k, v]) => Ok(Sage::new().with_blocks(q, k, v)),
        _ => Err("expected three counts, as in 1,16,128"),
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Align {
    #[default]
    BottomRight,
    TopLeft,
}

impl Args {
    /// A line for each option that changes nothing. They are allowed, so that one command line can
    /// serve many files.
    pub fn idle(&self, entries: &Entries<'_>) -> impl Iterator<Item = String> {
        let window = self.options.window;
        let has_positions = self.causal
            || window.left.or(window.right).or(self.chunk).is_some()
            || entries.alibi_slopes.or(entries.compressed_k).is_some();
        let is_all_packed = entries.cu_seqlens_q.and(entries.cu_seqlens_k).is_some()
            && entries.compressed_k.is_none();
        let (is_bhsd, is_top_left) =
            (matches!(self.options.layout, Layout::Bhsd), matches!(self.align, Align::TopLeft));
        let has_idle_prefix = self.prefix > 0 && window.left.or(self.chunk).is_none();
        [
            (
                has_idle_prefix,
                "--prefix has no effect: only --chunk and a --window's left edge hide early keys",
            ),
            (is_bhsd && is_all_packed, "--layout has no effect: packed tensors are always [T,H,D]"),
            (is_top_left && !has_positions, "--align has no effect: no rule goes by position"),
        ]
        .into_iter()
        .filter(|&(is_idle, _)| is_idle)
        .map(|(_, line)| line.to_owned())
        .chain(window.idle_right_edge(self.causal))
    }

    /// Adds the options that do not depend on the tensors.
    pub fn apply_to(&self, problem: Problem) -> Problem {
        let align = match self.align {
            Align::BottomRight => fmha::Align::BottomRight,
            Align::TopLeft => fmha::Align::TopLeft,
        };
        (self.options.apply_to(problem))
            .with_causal(self.causal)
            .with_align(align)
            .with_prefix(self.prefix)
            .set(self.splits.map(Splits::Fixed), Problem::with_splits)
            .set(self.scale, Problem::with_scale)
            .set(self.chunk, Problem::with_chunk)
            .set(self.sage_blocks, Problem::with_sage)
    }
}
