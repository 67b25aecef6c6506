//! A 16-bit sample in the formats that have more than plain rows. They are written from their definitions here, so that
//! the library is not its own judge.

use anyhow::{Context, Result};
use fmha::{Cache, DType, Problem, RowFormat, Scale, Strides};

use super::{HostTensor, POISON, POISON_F32, Sample, e4m3, narrow, widen};

/// The bits of NaN as a byte of any element or scale.
const POISON_BYTE: u16 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    DeepSeekV32,
    DeepSeekV4,
    PerToken,
    /// Whether the last 64 columns of Q, and of K, are apart.
    Apart([bool; 2]),
}

impl Format {
    pub fn declare(self, problem: Problem) -> Problem {
        match self {
            Self::DeepSeekV32 => problem.with_row_format(RowFormat::DeepSeekV32),
            Self::DeepSeekV4 => problem.with_row_format(RowFormat::DeepSeekV4),
            Self::Apart([q, k]) => problem.with_q_pe_apart(q).with_k_pe_apart(k),
            Self::PerToken => {
                let problem =
                    problem.with_cache_dtype(DType::E4m3).with_k_scale(Scale::PerTokenAndHead);
                if problem.values_in_keys() {
                    problem
                } else {
                    problem.with_v_scale(Scale::PerTokenAndHead)
                }
            }
        }
    }
}

/// The page, token and head of each row of a cache.
fn slots(problem: &Problem, cache: Cache) -> impl Iterator<Item = [usize; 3]> + use<> {
    let ([pages, tokens], heads) = (extents(problem, cache), problem.kv_heads());
    (0..pages * tokens * heads)
        .map(move |row| [row / heads / tokens, row / heads % tokens, row % heads])
}

fn extents(problem: &Problem, cache: Cache) -> [usize; 2] {
    match cache {
        Cache::Paged { pages, page_size, .. } | Cache::Csr { pages, page_size, .. } => {
            [pages, page_size]
        }
        Cache::Packed { tokens, .. } => [1, tokens],
        _ => [problem.batch(), cache.max_len()],
    }
}

fn row(
    tensor: &mut HostTensor,
    strides: Strides,
    [outer, token, head]: [usize; 3],
    len: usize,
) -> &mut [u16] {
    &mut tensor.elements_mut()[strides.offset(outer, token, head)..][..len]
}

/// Writes the `codes` of a `block`, leaves in it what they stand for, and gives its scale.
fn quantise(dtype: DType, block: &mut [u16], codes: &mut [u16], round: fn(f32) -> f32) -> f32 {
    let largest = block.iter().map(|&bits| widen(dtype, bits).abs()).fold(0.0, f32::max);
    let scale = round(largest / e4m3::MAX);
    for (bits, code) in block.iter_mut().zip(codes) {
        *code = e4m3::narrow(widen(dtype, *bits) / scale).into();
        *bits = narrow(dtype, widen(DType::E4m3, *code) * scale);
    }
    scale
}

/// A cache of `len` bytes in one of DeepSeek's formats, whose rows lie `to`. The plain one is left with their values.
fn deepseek(
    plain: &mut HostTensor,
    problem: &Problem,
    cache: Cache,
    [from, to]: [Strides; 2],
    len: usize,
) -> HostTensor {
    let mut coded = HostTensor::filled(POISON_BYTE, 0, len);
    let (is_v4, dim) = (problem.row_format() == RowFormat::DeepSeekV4, problem.head_dim());
    for at @ [page, token, head] in slots(problem, cache) {
        let (values, start) = (row(plain, from, at, dim), to.offset(page, token, head));
        if values[0] == POISON {
            continue;
        }
        let (latent, pe) = values.split_at_mut(dim - 64);
        let mut put = |at: usize, bytes: &[u8]| {
            coded.buffer[at..].iter_mut().zip(bytes).for_each(|(to, &byte)| *to = byte.into())
        };
        put(
            start + if is_v4 { 448 } else { 528 },
            &pe.iter().flat_map(|bits| bits.to_le_bytes()).collect::<Vec<_>>(),
        );
        let block = if is_v4 { 64 } else { 128 };
        for (index, values) in latent.chunks_mut(block).enumerate() {
            let mut codes = vec![0; block];
            let scale = quantise(DType::Bf16, values, &mut codes, |it| {
                f64::from(it.max(1e-4)).log2().ceil().exp2() as f32
            });
            put(start + index * block, &codes.iter().map(|&code| code as u8).collect::<Vec<_>>());
            match is_v4 {
                true => put(
                    page * to.outer + extents(problem, cache)[1] * 576 + token * 8 + index,
                    &[(scale.log2() + 127.0) as u8],
                ),
                false => put(start + 512 + 4 * index, &scale.to_le_bytes()),
            }
        }
    }
    coded
}

/// Likewise with a scale for each token and head. Rows lie alike in both, and with no gaps.
fn per_token(plain: &mut HostTensor, dtype: DType, dim: usize) -> (HostTensor, Vec<f32>) {
    let mut coded = HostTensor::filled(POISON_BYTE, 0, plain.elements().len());
    let rows = plain.elements_mut().chunks_mut(dim).zip(coded.buffer.chunks_mut(dim));
    let scales = rows.map(|(values, codes)| match values[0] {
        POISON => POISON_F32,
        _ => quantise(dtype, values, codes, |scale| scale.max(f32::MIN_POSITIVE)),
    });
    let scales = scales.collect();
    (coded, scales)
}

/// Takes the last 64 of every 576 columns out of a tensor with no gaps.
fn take_pe(whole: &mut HostTensor) -> HostTensor {
    let part = |columns: std::ops::Range<usize>| HostTensor {
        buffer: whole
            .elements()
            .chunks(576)
            .flat_map(|row| &row[columns.clone()])
            .copied()
            .collect(),
        lead: 0,
    };
    let (latent, pe) = (part(0..512), part(512..576));
    *whole = latent;
    pe
}

impl Sample {
    /// This sample, which has no placements, in another `format`. It is itself left with the values that those
    /// rows stand for.
    pub fn recode(&mut self, format: Format) -> Result<Self> {
        let (plain, problem) = (self.problem.clone(), format.declare(self.problem.clone()));
        let (sizes, mut coded) =
            (problem.sizes()?, Self { problem: problem.clone(), ..self.clone() });
        match format {
            Format::DeepSeekV32 | Format::DeepSeekV4 => {
                let strides = [&plain, &problem].map(Problem::k_strides);
                coded.k = deepseek(&mut self.k, &problem, problem.cache(), strides, sizes.k);
                if let (Some(pool), Some(entries)) = (problem.compressed(), &mut self.compressed_k)
                {
                    let [from, to] = [&plain, &problem]
                        .map(|it| it.compressed_strides().context("a pool has strides"));
                    coded.compressed_k = Some(deepseek(
                        entries,
                        &problem,
                        pool.cache(),
                        [from?, to?],
                        sizes.compressed_k,
                    ));
                }
            }
            Format::PerToken => {
                let (k, scales) = per_token(&mut self.k, plain.dtype(), plain.head_dim());
                (coded.k, coded.scales[1]) = (k, Some(scales));
                let v = self.v.as_mut().map(|v| per_token(v, plain.dtype(), plain.value_dim()));
                (coded.v, coded.scales[2]) = v.unzip();
            }
            Format::Apart([q, k]) => {
                coded.pe = [q.then(|| take_pe(&mut coded.q)), k.then(|| take_pe(&mut coded.k))]
            }
        }
        Ok(coded)
    }
}
