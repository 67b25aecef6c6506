"""How each library is called on a shape of models.py."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from libraries import Libraries
from shapes import Shape
from timing import DEVICE, Calls, Race, ints, randn


def race(shape: Shape, libraries: Libraries) -> Race:
    """The shape's queries, and every library's call over each copy of its cache."""
    q = randn(sum(shape.queries), shape.heads, shape.dim)
    calls = _paged if shape.page else _dense if shape.is_even else _packed
    return Race(q, [calls(shape, libraries, q) for _ in range(shape.copies)] * shape.passes)


def _packed(shape: Shape, libraries: Libraries, q: Tensor) -> Calls:
    """Sequences that lie end to end, in Q and in K and V."""
    k, v = keys_and_values(shape, sum(shape.keys))
    arguments, options = (q, k, v, *_packing(shape)), _options(shape)
    calls = libraries.ours(lambda fmha: fmha.flash_attn_varlen_func(*arguments, **options))
    if fa3 := libraries.peers.get("fa3"):
        calls["fa3"] = lambda: fa3.flash_attn_varlen_func(*arguments, **options)
    if "fa2" in libraries.peers and _suits_fa2(shape):
        calls["fa2"] = partial(_fa2, *arguments, causal=shape.causal)
    return calls


def _dense(shape: Shape, libraries: Libraries, q: Tensor) -> Calls:
    """Sequences of one length."""
    q = q.unflatten(0, (shape.batch, -1))
    k, v = keys_and_values(shape, shape.batch, shape.keys[0])
    options = _options(shape)
    calls = libraries.ours(lambda fmha: fmha.flash_attn_func(q, k, v, **options))
    return calls | _even_peers(shape, libraries, q, k, v)


def _paged(shape: Shape, libraries: Libraries, q: Tensor) -> Calls:
    """A cache in shuffled pages. A peer that reads no pages gets a contiguous copy."""
    assert shape.page
    width = math.ceil(max(shape.keys) / shape.page)
    k, v = keys_and_values(shape, shape.batch, width * shape.page)
    order = torch.randperm(shape.batch * width, device=DEVICE)
    pools = [shuffled(x.view(-1, shape.page, *x.shape[2:]), order) for x in (k, v)]
    table, options = order.int().view(shape.batch, width), _options(shape)
    cached = {"cache_seqlens": ints(shape.keys), **options}

    if len(set(shape.queries)) == 1:
        q = q.unflatten(0, (shape.batch, -1))
        calls = libraries.ours(
            lambda fmha: fmha.flash_attn_with_kvcache(q, *pools, block_table=table, **cached)
        )
    else:
        packed = (q, *pools, *_packing(shape))
        calls = libraries.ours(
            lambda fmha: fmha.flash_attn_varlen_func(*packed, block_table=table, **options)
        )
        cached |= {"cu_seqlens_q": starts(shape.queries), "max_seqlen_q": max(shape.queries)}

    if fa3 := libraries.peers.get("fa3"):
        calls["fa3"] = lambda: fa3.flash_attn_with_kvcache(q, k, v, **cached)
    if paged := libraries.peers.get("fa3-paged"):
        calls["fa3-paged"] = lambda: paged.flash_attn_with_kvcache(
            q, *pools, page_table=table, **cached
        )
    if shape.is_even:
        calls |= _even_peers(shape, libraries, q, k[:, : shape.keys[0]], v[:, : shape.keys[0]])
    return calls


def _even_peers(shape: Shape, libraries: Libraries, q: Tensor, k: Tensor, v: Tensor) -> Calls:
    """The calls that take no lengths, on tensors [B, S, H, D]."""
    calls: Calls = {}
    queries, keys, options = shape.queries[0], shape.keys[0], _options(shape)
    if fa3 := libraries.peers.get("fa3"):
        calls["fa3-even"] = lambda: fa3.flash_attn_with_kvcache(q, k, v, **options)
    if "fa2" in libraries.peers and _suits_fa2(shape):
        calls["fa2"] = partial(_fa2, q, k, v, None, None, queries, keys, causal=shape.causal)
    # PyTorch's causal mask starts at the top left, where a cache needs the bottom right.
    has_mask = not shape.causal or queries in (1, keys)
    if "cudnn" in libraries.peers and has_mask and not shape.softcap:
        calls["cudnn"] = partial(_cudnn, q, k, v, causal=shape.causal and queries > 1)
    return calls


def _suits_fa2(shape: Shape) -> bool:
    return not shape.softcap and shape.value_dim is None


def _fa2(*arguments: Tensor | int | None, causal: bool) -> Tensor:
    """Takes Q, K, V and then the four arguments of `_packing`."""
    dropout, return_debug_mask = 0.0, False
    return torch.ops.aten._flash_attention_forward(*arguments, dropout, causal, return_debug_mask)[
        0
    ]


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2)


def keys_and_values(shape: Shape, *tokens: int) -> tuple[Tensor, Tensor]:
    """Random ones, with these leading axes."""
    k = randn(*tokens, shape.kv_heads, shape.dim)
    return k, randn(*tokens, shape.kv_heads, shape.value_dim or shape.dim)


def shuffled(pages: Tensor, order: Tensor) -> Tensor:
    """A pool in which each of `pages` lies where `order` says."""
    return torch.empty_like(pages).index_copy_(0, order, pages)


def _options(shape: Shape) -> dict[str, Any]:
    return {"causal": shape.causal, "softcap": shape.softcap}


def _packing(shape: Shape) -> tuple[Tensor, Tensor, int, int]:
    """Where each sequence's queries and keys start, and the most of each."""
    return starts(shape.queries), starts(shape.keys), max(shape.queries), max(shape.keys)


def starts(counts: Sequence[int]) -> Tensor:
    """Where runs of these lengths start, and where the last ends."""
    return ints([0, *itertools.accumulate(counts)])
