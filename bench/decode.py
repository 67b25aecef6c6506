"""How each peer is called on decode. A peer's package is imported only when it is asked for."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from measure import Trial, error
from shapes import PAGE, DecodeShape, shuffled_pages
from tensors import DEVICE, ints, randn, sdpa

ROTATED_BYTES = 400e6
CALLS_PER_GRAPH = 8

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


class Decode:
    """One decode shape, set up for any peer, with enough caches that none stays in L2."""

    def __init__(self, shape: DecodeShape) -> None:
        if not shape.is_plain:
            raise NotImplementedError("peers are timed without q_len, dtype, window and softcap")
        self.shape = shape
        self.q = randn(shape.batch, 1, shape.heads, shape.dim)
        cache = partial(randn, shape.batch, max(shape.lengths), shape.kv_heads, shape.dim)
        copies = max(2, math.ceil(ROTATED_BYTES / shape.cache_bytes))
        self.caches = [(cache(), cache()) for _ in range(copies)]

    def trial(self, peer: str) -> Trial:
        """Runs `peer` once, or raises NotImplementedError if it cannot do the shape."""
        shape, library = self.shape, _decoder(peer, self.shape)
        calls = [partial(library.attend, self.q, k, v) for k, v in self.caches]
        out = calls[0]()[-1].view(1, shape.heads, -1)
        keys, values = (library.last_sequence(x)[: shape.lengths[-1]] for x in self.caches[0])
        rotations = math.ceil(CALLS_PER_GRAPH / len(calls))
        return Trial(calls * rotations, error(out, self.q[-1], keys, values))


def _decoder(peer: str, shape: DecodeShape) -> Decoder:
    is_ragged = len(set(shape.lengths)) > 1
    if peer in ("cudnn", "fa2"):
        if is_ragged:
            raise NotImplementedError("no per-sequence lengths")
        return Decoder(partial(sdpa, peer))
    if peer == "fa3":
        from fa3_fwd_interface import flash_attn_with_kvcache

        lengths = ints(shape.lengths) if is_ragged else None
        return Decoder(lambda q, k, v: flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths))
    if peer not in ("flashinfer", "xqa"):
        raise NotImplementedError("timed on prefill alone")
    if max(shape.lengths) % PAGE:
        raise NotImplementedError(f"the longest sequence must fill its {PAGE}-token pages")
    table = ints(shuffled_pages(shape.batch * max(shape.lengths) // PAGE)).view(shape.batch, -1)
    scratch = torch.zeros(512 << 20, device=DEVICE, dtype=torch.uint8)
    paged = _xqa if peer == "xqa" else _flashinfer
    return Decoder(paged(shape, table, scratch), table)


def _xqa(shape: DecodeShape, table: Tensor, scratch: Tensor) -> Attend:
    import flashinfer

    lengths, longest, scale = ints(shape.lengths), max(shape.lengths), shape.dim**-0.5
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
        ints([0, *itertools.accumulate(page_counts)]),
        torch.cat([row[:count] for row, count in zip(table, page_counts, strict=True)]),
        ints([(length - 1) % PAGE + 1 for length in shape.lengths]),
        shape.heads,
        shape.kv_heads,
        shape.dim,
        PAGE,
        q_data_type=torch.bfloat16,
    )
    return lambda q, k, v: wrapper.run(q[:, 0], (_pages(k), _pages(v)))


def _pages(cache: Tensor) -> Tensor:
    return cache.view(-1, PAGE, *cache.shape[2:])
