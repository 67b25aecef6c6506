"""How each peer is called. A peer's package is imported only when that peer is asked for."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from shapes import PAGE, DecodeShape, shuffled_pages

SDPA_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}
PEERS = [*SDPA_BACKENDS, "fa3", "flashinfer", "xqa"]

# Takes q [B, Sq, H, D], and k and v [B, N, Hkv, D].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Decoder:
    """A peer, set up for one decode shape."""

    attend: Attend
    # A paged peer sees the cache as a pool of pages, and reads it through this table.
    page_table: Tensor | None = None

    def last_sequence(self, cache: Tensor) -> Tensor:
        """The rows [N, Hkv, D] that the peer takes as the batch's last sequence."""
        if self.page_table is None:
            return cache[-1]
        return _pages(cache)[self.page_table[-1].long()].flatten(0, 1)


def decoder(peer: str, shape: DecodeShape) -> Decoder:
    """Sets `peer` up for `shape`, or raises NotImplementedError."""
    if not shape.is_plain:
        raise NotImplementedError("peers are timed without q_len, dtype, window and softcap")
    is_ragged = len(set(shape.lengths)) > 1
    if peer in SDPA_BACKENDS:
        if is_ragged:
            raise NotImplementedError("no per-sequence lengths")
        return Decoder(lambda q, k, v: _sdpa(peer, q, k, v, causal=False))
    if peer == "fa3":
        from fa3_fwd_interface import flash_attn_with_kvcache

        lengths = _ints(shape.lengths) if is_ragged else None
        return Decoder(lambda q, k, v: flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths))
    if max(shape.lengths) % PAGE:
        raise NotImplementedError(f"the longest sequence must fill its {PAGE}-token pages")
    table = _ints(shuffled_pages(shape.batch * max(shape.lengths) // PAGE)).view(shape.batch, -1)
    scratch = torch.zeros(512 << 20, device="cuda", dtype=torch.uint8)
    paged = _xqa if peer == "xqa" else _flashinfer
    return Decoder(paged(shape, table, scratch), table)


def prefiller(peer: str, causal: bool) -> Attend:
    """Sets `peer` up for prefill, or raises NotImplementedError."""
    if peer in SDPA_BACKENDS:
        return lambda q, k, v: _sdpa(peer, q, k, v, causal)
    if peer == "fa3":
        from fa3_fwd_interface import flash_attn_func

        return lambda q, k, v: flash_attn_func(q, k, v, causal=causal)
    raise NotImplementedError("timed on decode alone")


def _sdpa(peer: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPA_BACKENDS[peer]):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2)


def _xqa(shape: DecodeShape, table: Tensor, scratch: Tensor) -> Attend:
    import flashinfer

    lengths, longest, scale = _ints(shape.lengths), max(shape.lengths), shape.dim**-0.5
    return lambda q, k, v: flashinfer.decode.xqa_batch_decode_with_kv_cache(
        q[:, 0], (_pages(k), _pages(v)), scratch, table, lengths, longest, bmm1_scale=scale
    )


def _flashinfer(shape: DecodeShape, table: Tensor, scratch: Tensor) -> Attend:
    import flashinfer

    page_counts = [-(-length // PAGE) for length in shape.lengths]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        scratch, "NHD", use_tensor_cores=True, backend="fa2"
    )
    wrapper.plan(
        _ints([0, *itertools.accumulate(page_counts)]),
        torch.cat([row[:count] for row, count in zip(table, page_counts, strict=True)]),
        _ints([(length - 1) % PAGE + 1 for length in shape.lengths]),
        shape.heads,
        shape.kv_heads,
        shape.dim,
        PAGE,
        q_data_type=torch.bfloat16,
    )
    return lambda q, k, v: wrapper.run(q[:, 0], (_pages(k), _pages(v)))


def _pages(cache: Tensor) -> Tensor:
    return cache.view(-1, PAGE, *cache.shape[2:])


def _ints(values: list[int]) -> Tensor:
    return torch.tensor(values, device="cuda", dtype=torch.int32)
