//! The device's side of a step: append the new K and V to the cache, then attend to it.

use fmha::{
    Append, Appender, Buffer, Cache, DType, Device, Graph, Plan, Problem, Result, Stream, Strides,
    Tensors, Workspace, bf16,
};

use crate::config::Config;
use crate::step::Step;

/// Everything on the device. It is all allocated, loaded and captured before the first step.
pub struct Engine {
    stream: Stream,
    /// A decode step of the whole batch. Smaller ones are padded.
    decode_graph: Graph,
    layer: Layer,
}

/// One attention layer. A model has a K and V for each layer, and shares the rest.
struct Layer {
    config: Config,
    appender: Appender,
    decode: Plan,
    mixed: Plan,
    workspace: Workspace,
    k: Buffer<bf16>,
    v: Buffer<bf16>,
    qkv: Buffer<bf16>,
    out: Buffer<bf16>,
    cu_seqlens_q: Buffer<i32>,
    kv_lens: Buffer<i32>,
    slots: Buffer<i32>,
    page_table: Buffer<i32>,
}

impl Engine {
    pub fn new(device: &Device, config: Config) -> Result<Self> {
        let (stream, mut layer) = (device.stream()?, Layer::new(device, config)?);
        let decode_graph = stream.capture(|| layer.run_decode(&stream))?;
        Ok(Self { stream, decode_graph, layer })
    }

    /// Runs a step whose tokens have these rows of stacked Q, K and V, and waits for it as a server
    /// waits for the tokens that it samples.
    pub fn run(&mut self, step: &Step, qkv: &[bf16]) -> Result<()> {
        let layer = &mut self.layer;
        layer.qkv.write_at(0, qkv)?;
        layer.kv_lens.write(&step.kv_lens)?;
        layer.slots.write(&step.slots)?;
        layer.page_table.write(&step.page_table)?;
        if step.is_decode() {
            // SAFETY: all that the graph uses is in the layer, and is never replaced.
            unsafe { self.decode_graph.replay(&self.stream) }?;
        } else {
            layer.cu_seqlens_q.write(&step.cu_seqlens_q)?;
            layer.run_mixed(&self.stream, step.tokens())?;
        }
        self.stream.synchronize()
    }

    /// The last step's output for one of its tokens.
    pub fn output(&self, token: usize) -> Result<Vec<bf16>> {
        let mut row = vec![bf16::ZERO; self.layer.config.q_width()];
        self.layer.out.read_at(token * row.len(), &mut row)?;
        Ok(row)
    }
}

impl Layer {
    fn new(device: &Device, config: Config) -> Result<Self> {
        let cache = Cache::paged(config.pages, config.page_size, config.table_width());
        let decode = Problem::new(DType::Bf16, config.heads, config.head_dim, cache)
            .with_batch(config.batch)
            .with_kv_heads(config.kv_heads)
            .with_q_strides(qkv_strides(&config));
        let mixed = decode
            .clone()
            .with_packed_queries(config.step_tokens)
            .with_q_len(config.chunk_tokens)
            .with_causal(true);
        let (appender, sizes) = (device.appender(&mixed)?, mixed.sizes()?);
        let (decode, mixed) = (device.plan(&decode)?, device.plan(&mixed)?);
        Ok(Self {
            workspace: device.workspace(decode.workspace_bytes().max(mixed.workspace_bytes()))?,
            // Zeros would do. With NaN, any use of a slot that was never written shows.
            k: device.upload(&vec![bf16::NAN; sizes.k])?,
            v: device.upload(&vec![bf16::NAN; sizes.v])?,
            qkv: device.zeros(config.step_tokens * config.qkv_width())?,
            out: device.zeros(sizes.out)?,
            cu_seqlens_q: device.zeros(config.batch + 1)?,
            kv_lens: device.zeros(config.batch)?,
            slots: device.zeros(config.step_tokens)?,
            page_table: device.zeros(config.batch * config.table_width())?,
            config,
            appender,
            decode,
            mixed,
        })
    }

    fn run_decode(&mut self, stream: &Stream) -> Result<()> {
        self.append(stream, self.config.batch)?;
        let tensors = Tensors::new(&self.qkv, &self.k, &self.v, &mut self.out)
            .kv_lens(&self.kv_lens)
            .page_table(&self.page_table);
        self.decode.run(stream, tensors, &mut self.workspace)
    }

    fn run_mixed(&mut self, stream: &Stream, tokens: usize) -> Result<()> {
        self.append(stream, tokens)?;
        let tensors = Tensors::new(&self.qkv, &self.k, &self.v, &mut self.out)
            .cu_seqlens_q(&self.cu_seqlens_q)
            .kv_lens(&self.kv_lens)
            .page_table(&self.page_table);
        self.mixed.run(stream, tensors, &mut self.workspace)
    }

    fn append(&mut self, stream: &Stream, tokens: usize) -> Result<()> {
        let new_k = self.qkv.view().offset(self.config.q_width());
        let new_v = new_k.offset(self.config.kv_width());
        let strides = qkv_strides(&self.config);
        let append = Append::new(tokens, new_k, new_v, &self.slots, &mut self.k, &mut self.v)
            .new_k_strides(strides)
            .new_v_strides(strides);
        self.appender.run(stream, append)
    }
}

/// Q, K and V are read in place, from a row for each token. In decode that is a row for each sequence.
fn qkv_strides(config: &Config) -> Strides {
    Strides::new(config.qkv_width(), config.qkv_width(), config.head_dim)
}
