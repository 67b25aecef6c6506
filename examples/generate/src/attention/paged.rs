//! Attention through `fmha`, in bf16, over a paged cache.

use anyhow::{Result, ensure};
use fmha::{
    Append, Appender, Buffer, Cache, DType, Device, EmulatorOptions, Plan, Problem, Stream,
    Tensors, Workspace, bf16,
};

use super::{Attention, NewTokens};
use crate::{Config, Heads};

const PAGE_SIZE: usize = 16;

/// The first GPU that `fmha` has kernels for, or else the emulator.
pub fn gpu_or_emulator() -> fmha::Result<Device> {
    (0..Device::cuda_count().unwrap_or(0))
        .filter_map(|ordinal| Device::cuda(ordinal).ok())
        .find(|gpu| gpu.info().supported)
        .map_or_else(|| Device::emulator(EmulatorOptions::default()), Ok)
}

/// A pool of pages for each layer, and the plans that read them.
pub struct Paged {
    stream: Stream,
    appender: Appender,
    prefill: Step,
    decode: Step,
    workspace: Workspace,
    pools: Vec<Pool>,
    /// The text's pages, which are the same in every layer's pool.
    pages: Vec<i32>,
    page_table: Buffer<i32>,
    kv_lens: Buffer<i32>,
}

struct Pool {
    k: Buffer<bf16>,
    v: Buffer<bf16>,
}

/// The plan and buffers for a fixed number of new tokens, which all layers share.
struct Step {
    plan: Plan,
    q: Buffer<bf16>,
    new_k: Buffer<bf16>,
    new_v: Buffer<bf16>,
    slots: Buffer<i32>,
    out: Buffer<bf16>,
}

impl Paged {
    /// Plans and allocates for a prompt of `prompt_len` tokens, and up to `new_tokens` more.
    pub fn new(
        device: &Device,
        config: &Config,
        prompt_len: usize,
        new_tokens: usize,
    ) -> Result<Self> {
        let heads = config.heads();
        let page_count = (prompt_len + new_tokens).div_ceil(PAGE_SIZE);
        let cache = Cache::paged(page_count, PAGE_SIZE, page_count);
        let problem = Problem::new(DType::Bf16, heads.q, heads.dim, cache)
            .with_kv_heads(heads.kv)
            .with_causal(true);
        let sizes = problem.sizes()?;

        let prefill = Step::new(device, &problem, heads, prompt_len)?;
        let decode = Step::new(device, &problem, heads, 1)?;
        let workspace_bytes = prefill.plan.workspace_bytes().max(decode.plan.workspace_bytes());
        let new_pool = |_| Ok(Pool { k: device.zeros(sizes.k)?, v: device.zeros(sizes.v)? });
        // A server's pages come in any order. These run backwards, so the table matters here too.
        let pages: Vec<i32> = (0..page_count as i32).rev().collect();

        Ok(Self {
            stream: device.stream()?,
            appender: device.appender(&problem)?,
            prefill,
            decode,
            workspace: device.workspace(workspace_bytes)?,
            pools: (0..config.num_hidden_layers).map(new_pool).collect::<Result<_>>()?,
            page_table: device.upload(&pages)?,
            pages,
            kv_lens: device.zeros(1)?,
        })
    }

    /// The plan that serves the prompt.
    pub fn prefill_plan(&self) -> &Plan {
        &self.prefill.plan
    }

    fn slot(&self, position: usize) -> i32 {
        self.pages[position / PAGE_SIZE] * PAGE_SIZE as i32 + (position % PAGE_SIZE) as i32
    }
}

impl Attention for Paged {
    fn attend(&mut self, layer: usize, new: NewTokens) -> Result<Vec<f32>> {
        let (tokens, length) = (new.positions.len(), new.positions.end);
        ensure!(length <= self.pages.len() * PAGE_SIZE, "the cache is full");
        let slots: Vec<i32> = new.positions.map(|position| self.slot(position)).collect();
        let step = if tokens == 1 { &mut self.decode } else { &mut self.prefill };
        let Pool { k, v } = &mut self.pools[layer];

        // Only because the rest of the model is on the CPU does anything cross to the device here.
        step.q.write(&to_bf16(&new.q))?;
        step.new_k.write(&to_bf16(&new.k))?;
        step.new_v.write(&to_bf16(&new.v))?;
        step.slots.write(&slots)?;
        self.kv_lens.write(&[length as i32])?;

        let append = Append::new(tokens, &step.new_k, &step.new_v, &step.slots, &mut *k, &mut *v);
        self.appender.run(&self.stream, append)?;
        let tensors = Tensors::new(&step.q, &*k, &*v, &mut step.out)
            .kv_lens(&self.kv_lens)
            .page_table(&self.page_table);
        step.plan.run(&self.stream, tensors, &mut self.workspace)?;
        self.stream.synchronize()?;

        Ok(step.out.to_vec()?.into_iter().map(bf16::to_f32).collect())
    }
}

impl Step {
    fn new(device: &Device, problem: &Problem, heads: Heads, tokens: usize) -> Result<Self> {
        Ok(Self {
            plan: device.plan(&problem.clone().with_q_len(tokens))?,
            q: device.zeros(tokens * heads.q_width())?,
            new_k: device.zeros(tokens * heads.kv_width())?,
            new_v: device.zeros(tokens * heads.kv_width())?,
            slots: device.zeros(tokens)?,
            out: device.zeros(tokens * heads.q_width())?,
        })
    }
}

fn to_bf16(values: &[f32]) -> Vec<bf16> {
    values.iter().copied().map(bf16::from_f32).collect()
}
