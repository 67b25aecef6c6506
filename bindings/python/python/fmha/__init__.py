"""Fused attention for LLM inference in PyTorch, with every GPU kernel written in Rust.

Every call queues its kernels on the current stream of its tensors' device, and works under
`torch.compile(fullgraph=True)` and CUDA graph capture. There is no backward pass.

This module has the calls of FlashAttention 2, and `fmha.fa3` those of FlashAttention 3.
`fmha.distributed` shards keys over GPUs. Importing `fmha.transformers` adds
`attn_implementation="fmha"` to Hugging Face transformers.
"""

from fmha._cache import append_to_cache
from fmha._compressed import CompressedCache
from fmha._decode import decode, decode_with_lse
from fmha._flash import flash_attn_func, flash_attn_varlen_func
from fmha._kvcache import flash_attn_with_kvcache
from fmha._merge import merge_states
from fmha._options import Options
from fmha._packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from fmha._sdpa import scaled_dot_product_attention

__all__ = [
    "CompressedCache",
    "Options",
    "append_to_cache",
    "decode",
    "decode_with_lse",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "merge_states",
    "scaled_dot_product_attention",
]
