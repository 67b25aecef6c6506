//! The device's side of a step: keep the drafts that were accepted, apply RoPE and append, then attend.

use std::any::Any;

use fmha::{
    Append, Buffer, Copies, DType, Device, Graph, Result, Rope, Step, Stream, Strides, Tensors,
    bf16,
};

use crate::config::Config;

/// One attention layer. It is all allocated, loaded and captured before the first step.
pub struct Engine {
    stream: Stream,
    /// It serves every step, since all that differs between them is read on the device.
    graph: Graph,
    index: Buffer<i32>,
    copies: Buffer<i64>,
    qkv: Buffer<bf16>,
    pub out: Buffer<bf16>,
    /// The rest of what the graph uses.
    _kept: Box<dyn Any>,
}

impl Engine {
    /// `angles` has a row for each position: RoPE's cosines, and then its sines.
    pub fn new(device: &Device, config: &Config, angles: &[f32]) -> Result<Self> {
        let Config { limits, heads, kv_heads, head_dim, .. } = *config;
        let problem = (limits.problem(DType::Bf16, heads, head_dim).with_kv_heads(kv_heads))
            .with_q_strides(Strides::new(0, config.qkv_width(), head_dim));
        let rope =
            Rope::halves(head_dim, limits.max_kv_len).with_table_stride(head_dim).with_f32_tables();
        let (plan, copier) = (device.plan(&problem)?, device.copier(&problem)?);
        let appender = device.appender(&problem)?.with_rope(rope)?;

        let (stream, sizes) = (device.stream()?, problem.sizes()?);
        let (mut workspace, angles) =
            (device.workspace(plan.workspace_bytes())?, device.upload(angles)?);
        // Zeros would do. With NaN, any use of a slot that was never written shows.
        let mut pool = device.upload(&vec![bf16::NAN; sizes.k + sizes.v])?;
        let (mut qkv, mut out) =
            (device.zeros(limits.tokens * config.qkv_width())?, device.zeros(sizes.out)?);
        let (index, copies) = (device.zeros(limits.words())?, device.zeros(2 * config.copies())?);

        let graph = stream.capture(|| {
            let (index, sines) = (limits.index(&index), angles.view().offset(head_dim / 2));
            copier.run(
                &stream,
                Copies::of_slots(config.copies(), &copies).pool(&mut pool, sizes.k),
            )?;
            let append = Append::of(limits.tokens).qkv(&mut qkv).pool(&mut pool, sizes.k);
            appender.run(&stream, append.cos(&angles).sin(sines).step(index))?;
            let tensors = Tensors::new(&qkv, &pool, pool.view().offset(sizes.k), &mut out);
            plan.run(&stream, tensors.step(index).tail_mask(index.tail_mask), &mut workspace)
        })?;
        let _kept = Box::new((plan, copier, appender, workspace, angles, pool));
        Ok(Self { stream, graph, index, copies, qkv, out, _kept })
    }

    /// Runs a step whose tokens have these rows of stacked Q, K and V, after the `copies` that the last one left.
    pub fn run(&mut self, step: &Step, copies: &[[i64; 2]], qkv: &[bf16]) -> Result<()> {
        self.index.write_at(0, step.words())?;
        self.copies.fill(.., -1)?;
        self.copies.write_at(0, copies.as_flattened())?;
        self.qkv.write_at(0, qkv)?;
        // SAFETY: the engine owns all that the graph uses, and replaces none of it.
        unsafe { self.graph.replay(&self.stream) }?;
        self.stream.synchronize()
    }
}
