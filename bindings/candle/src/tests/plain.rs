//! Attention from candle's own operations, in f32 on the CPU.

use candle_core::{D, Device, IndexOp, Result, Tensor};

use super::{HEADS, KV_HEADS, SCALE, SINKS, SLOPES, to_host};

#[derive(Clone, Copy, Default)]
pub(super) struct Plain<'a> {
    pub(super) left: Option<i64>,
    pub(super) right: Option<i64>,
    pub(super) alibi: bool,
    pub(super) softcap: Option<f64>,
    pub(super) sinks: bool,
    pub(super) ranges: &'a [[i32; 2]],
}

impl Plain<'_> {
    pub(super) fn window(left: Option<i64>, right: Option<i64>) -> Self {
        Self { left, right, ..Self::default() }
    }

    pub(super) fn causal() -> Self {
        Self::window(None, Some(0))
    }

    pub(super) fn with_alibi(self) -> Self {
        Self { alibi: true, ..self }
    }

    pub(super) fn with_softcap(self, softcap: f64) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    pub(super) fn dense(self, qkv: [&Tensor; 3]) -> Result<Tensor> {
        let [q, k, v] = qkv;
        let outs = (0..q.dim(0)?).map(|b| self.sequence([&q.i(b)?, &k.i(b)?, &v.i(b)?]));
        Tensor::stack(&outs.collect::<Result<Vec<_>>>()?, 0)
    }

    /// Of tensors that are `(tokens, heads, dim)`.
    pub(super) fn sequence(self, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
        let (q, k, v) = (to_host(q)?, to_host(k)?, to_host(v)?);
        let heads = (0..HEADS).map(|head| {
            let kv_head = head / (HEADS / KV_HEADS);
            self.head(&q.i((.., head))?, &k.i((.., kv_head))?, &v.i((.., kv_head))?, head)
        });
        Tensor::stack(&heads.collect::<Result<Vec<_>>>()?, 1)
    }

    fn head(self, q: &Tensor, k: &Tensor, v: &Tensor, head: usize) -> Result<Tensor> {
        let slope = if self.alibi { SLOPES[head] } else { 0.0 };
        let mut scores = (q.matmul(&k.t()?)? * f64::from(SCALE))?;
        if let Some(cap) = self.softcap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let (q_len, kv_len) = (q.dim(0)? as i64, k.dim(0)? as i64);
        let bias = (kv_len - q_len..kv_len).flat_map(|position| {
            (0..kv_len).map(move |key| match self.sees(position, key) {
                true => -slope * (position - key).abs() as f32,
                false => f32::NEG_INFINITY,
            })
        });
        let scores = (Tensor::from_vec(bias.collect(), scores.shape(), &Device::Cpu)? + scores)?;
        // The two floors make a row with no keys zero.
        let max = scores.max_keepdim(D::Minus1)?.maximum(-1e30)?;
        let weights = scores.broadcast_sub(&max)?.exp()?;
        let sink = if self.sinks { SINKS[head].into() } else { f64::NEG_INFINITY };
        let sum = (weights.sum_keepdim(D::Minus1)? + (sink - max)?.exp()?)?;
        weights.matmul(v)?.broadcast_div(&sum.maximum(1e-30)?)
    }

    fn sees(self, position: i64, key: i64) -> bool {
        let in_window = self.left.is_none_or(|left| key >= position - left)
            && self.right.is_none_or(|right| key <= position + right);
        let holds_both = |&[start, end]: &[i32; 2]| {
            [position, key].iter().all(|index| (start.into()..end.into()).contains(index))
        };
        in_window || self.ranges.iter().any(holds_both)
    }
}
