//! Hands a sample to the reference.

use fmha::reference::Inputs;
use fmha::{Element, Result};

use super::{HostTensor, Sample};
use crate::{Expected, SetIfSome};

impl Sample {
    /// The right answer, and the accuracy rule around it.
    pub fn expected(&self) -> Result<Expected> {
        let bits = HostTensor::clone;
        match (self.problem.dtype().bytes(), self.problem.cache_dtype().bytes()) {
            (1, _) => self.expected_as(HostTensor::bytes, HostTensor::bytes),
            (_, 1) => self.expected_as(bits, HostTensor::bytes),
            _ => self.expected_as(bits, bits),
        }
    }

    fn expected_as<Q: Element, C: Element>(
        &self,
        queries: fn(&HostTensor) -> HostTensor<Q>,
        cache: fn(&HostTensor) -> HostTensor<C>,
    ) -> Result<Expected> {
        let (q, k) = (queries(&self.q), cache(&self.k));
        let [v, pool] = [&self.v, &self.compressed_k].map(|tensor| tensor.as_ref().map(cache));
        let (q, k) = (q.elements(), k.elements());
        let inputs = match &v {
            Some(v) => Inputs::new(q, k, v.elements()),
            None if self.problem.values_in_keys() => Inputs::without_v(q, k),
            None => Inputs::new(q, k, k),
        };
        let [q_scale, k_scale, v_scale] = self.scales.each_ref().map(Option::as_deref);
        let inputs = inputs
            .set(self.cu_seqlens_q.as_deref(), Inputs::cu_seqlens_q)
            .set(self.cu_seqlens_k.as_deref(), Inputs::cu_seqlens_k)
            .set(self.kv_lens.as_deref(), Inputs::kv_lens)
            .set(self.page_table.as_deref(), Inputs::page_table)
            .set(self.extras.page_offsets.as_deref(), Inputs::page_offsets)
            .set(self.extras.last_page_lens.as_deref(), Inputs::last_page_lens)
            .set(self.extras.left_padding.as_deref(), Inputs::left_padding)
            .set(self.extras.tail_mask.as_deref(), Inputs::tail_mask)
            .set(self.extras.ranges.as_deref(), Inputs::ranges)
            .set(self.extras.index_lens.as_deref(), Inputs::index_lens)
            .set(self.extras.compressed_index_lens.as_deref(), Inputs::compressed_index_lens)
            .set(self.pe[0].as_ref().map(HostTensor::elements), Inputs::q_pe)
            .set(self.pe[1].as_ref().map(HostTensor::elements), Inputs::k_pe)
            .set(self.sinks_16.as_deref(), Inputs::sinks)
            .set(self.indices.as_deref(), Inputs::indices)
            .set(pool.as_ref().map(HostTensor::elements), Inputs::compressed_k)
            .set(self.compressed_page_table.as_deref(), Inputs::compressed_page_table)
            .set(self.compressed_indices.as_deref(), Inputs::compressed_indices)
            .set(q_scale, Inputs::q_scale)
            .set(k_scale, Inputs::k_scale)
            .set(v_scale, Inputs::v_scale)
            .set(self.score_offsets.as_deref(), Inputs::score_offsets)
            .set(self.bias_16.as_ref().map(HostTensor::elements), Inputs::bias)
            .set(self.bias_32.as_ref().map(HostTensor::elements), Inputs::bias)
            .set(self.mask.as_ref().map(HostTensor::elements), Inputs::mask)
            .set(self.scale.as_deref(), Inputs::scale)
            .set(self.sinks.as_deref(), Inputs::sinks)
            .set(self.slopes.as_deref(), Inputs::alibi_slopes);
        Expected::new(&self.problem, &inputs)
    }
}
