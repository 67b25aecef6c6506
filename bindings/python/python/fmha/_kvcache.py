"""Attention over a dense or paged cache, with the arguments of FlashAttention 2."""

from typing import Literal, overload

import torch
from torch import Tensor

from fmha import _compressed, _ops
from fmha._cache import slots_after
from fmha._checks import check_axes, check_indices, check_tensor, refuse_gradients, unsupported
from fmha._compressed import CompressedCache
from fmha._flash import NAMES, sides
from fmha._launch import Call
from fmha._modes import Sage, sage_blocks

_NAMES = NAMES | {
    "k": "k_cache",
    "v": "v_cache",
    "kv_lens": "cache_seqlens",
    "splits": "num_splits",
}
_PAGE_TABLE_NAMES = _NAMES | {"page_table": "page_table"}


@overload
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    *,
    page_table: Tensor | None = None,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    value_dim: int | None = None,
    indices: Tensor | None = None,
    compressed: CompressedCache | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sage: Sage = False,
    score_offsets: Tensor | None = None,
    skip_softmax: float = 0.0,
    skip_counts: Tensor | None = None,
    return_softmax_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    *,
    page_table: Tensor | None = None,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    value_dim: int | None = None,
    indices: Tensor | None = None,
    compressed: CompressedCache | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sage: Sage = False,
    score_offsets: Tensor | None = None,
    skip_softmax: float = 0.0,
    skip_counts: Tensor | None = None,
    return_softmax_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    *,
    page_table: Tensor | None = None,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    value_dim: int | None = None,
    indices: Tensor | None = None,
    compressed: CompressedCache | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sage: Sage = False,
    score_offsets: Tensor | None = None,
    skip_softmax: float = 0.0,
    skip_counts: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends `k` and `v` to a cache, and attends to it. Other arguments are `flash_attn_func`'s.

    Args:
        q: `[batch, queries, heads, dim]`.
        k_cache, v_cache: `[batch, max_len, kv_heads, dim]`, or with `block_table`
            `[pages, page_size, kv_heads, dim]`. Pages may have any size. With `v_cache` None, the
            values are in the keys, and an append gives no `v`.
        k, v: `[batch, tokens, kv_heads, dim]`, written in place at `cache_seqlens`. 16-bit rows
            for a float8_e4m3fn cache are divided by `k_descale` and `v_descale`, and rounded. An
            int8 cache takes none.
        cache_seqlens: Each sequence's length before the append: int32 `[batch]`, or one for all.
            It is not updated. None means a full cache. An int that leaves no room for `k` is
            refused. In a tensor, such a length or a negative one makes its sequence's output NaN.
        cache_batch_idx: int32 `[batch]`, each sequence's row of a dense cache.
        block_table, page_table: Two names for int32 `[batch, pages]`.
        num_splits: Into how many parts each sequence's keys are cut. 0 balances them on the device.
        value_dim: With `v_cache` None, how many leading columns of a key are its value. By default,
            all.
        indices: Contiguous int32 `[batch, queries, count]`, the only keys that each query may read,
            as positions in its sequence. A duplicate counts twice, and -1 is no key.
        compressed: A second pool for the same softmax. It needs `v_cache` None, and no ALiBi.
        rotary_cos, rotary_sin, cache_leftpad: Refused.
    """
    if rotary_cos is not None or rotary_sin is not None:
        name = "rotary_sin" if rotary_cos is None else "rotary_cos"
        raise unsupported(name, "rotate q and k before the call")
    if cache_leftpad is not None:
        raise unsupported("cache_leftpad", "start each sequence at its first slot")
    left, right = sides(window_size)
    entries, ratio, entry_table, entry_lists = _compressed.unpack(compressed)
    table = _table(q, block_table, page_table, cache_batch_idx)
    names = _NAMES if page_table is None else _PAGE_TABLE_NAMES

    if k is None and v is None and isinstance(cache_seqlens, Tensor):
        lengths: Tensor | None = cache_seqlens
    elif k is None and v is None and cache_seqlens is None and table is None:
        lengths = None
    else:
        check_axes("q", q, "batch", "queries", "heads", "dim")
        check_axes("k_cache", k_cache, "batch or pages", "tokens", "kv_heads", "dim")
        if table is not None:
            check_indices(names["page_table"], table, q, "batch", "pages")
        lengths = _lengths(q, k_cache, table, cache_seqlens, k)
        if k is not None or v is not None:
            lengths = _append(q, k_cache, v_cache, k, v, lengths, table, (k_descale, v_descale))

    call = Call(
        q,
        k_cache,
        v_cache,
        kv_lens=lengths,
        page_table=table,
        splits=num_splits,
        indices=indices,
        compressed_k=entries,
        compress_ratio=ratio,
        compressed_page_table=entry_table,
        compressed_indices=entry_lists,
        value_dim=value_dim,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        scale=softmax_scale,
        causal=causal,
        window_left=left,
        window_right=right,
        chunk=attention_chunk,
        softcap=softcap,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        score_offsets=score_offsets,
        sage=sage is not False,
        sage_blocks=sage_blocks(sage),
        skip_softmax=skip_softmax,
        with_lse=return_softmax_lse,
    )
    out, lse = _ops.attention(call, names, skip_counts)
    return out if lse is None else (out, lse)


def _table(
    q: Tensor, block_table: Tensor | None, page_table: Tensor | None, rows: Tensor | None
) -> Tensor | None:
    if (block_table is not None) + (page_table is not None) + (rows is not None) > 1:
        raise ValueError("block_table, page_table and cache_batch_idx exclude each other")
    if rows is None:
        return block_table if page_table is None else page_table
    check_tensor("q", q)
    check_indices("cache_batch_idx", rows, q, "batch")
    return rows[:, None]  # A row of a dense cache is one long page.


def _lengths(
    q: Tensor, k_cache: Tensor, table: Tensor | None, given: Tensor | int | None, k: Tensor | None
) -> Tensor:
    if isinstance(given, Tensor):
        check_indices("cache_seqlens", given, q, "batch")
        return given
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    if given is None:
        if k is not None:
            raise ValueError("cache_seqlens is None, but must say where to append k and v")
        given = capacity
    if not isinstance(given, (int, torch.SymInt)):
        raise TypeError(f"cache_seqlens is a {type(given).__name__}, but must be a tensor or int")
    new = k.shape[1] if isinstance(k, Tensor) and k.ndim == 4 else 0
    if not 0 <= given <= capacity - new:
        why = f", since the cache holds {capacity} and k adds {new}" if new else ""
        raise ValueError(f"cache_seqlens is {given}, but must be from 0 to {capacity - new}{why}")
    return q.new_full(q.shape[:1], given, dtype=torch.int32)


def _append(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    lengths: Tensor,
    table: Tensor | None,
    descales: tuple[Tensor | None, Tensor | None],
) -> Tensor:
    """Writes the new tokens, and returns the lengths that count them."""
    if v is not None and v_cache is None:
        raise ValueError("v is given, but must be None when v_cache is")
    if k is None or (v is None and v_cache is not None):
        raise ValueError("k and v must be given together")
    refuse_gradients(q=q)
    batch = q.shape[0]
    for name, new in (("k", k), ("v", v)):
        if new is None:
            continue
        check_axes(name, new, "batch", "tokens", "kv_heads", "dim")
        if new.shape[0] != batch:
            raise ValueError(f"{name} has {new.shape[0]} on its batch axis, but must have {batch}")
    if table is None and k_cache.shape[0] != batch:
        raise ValueError(f"k_cache has {k_cache.shape[0]} on its batch axis, but must have {batch}")
    # A negative length is moved past every cache, so that it writes nothing and gives NaN.
    lengths = lengths.masked_fill(lengths < 0, 2**30)
    slots = slots_after(lengths, k.shape[1], k_cache.shape[1], table)
    if k.dtype == k_cache.dtype:  # Such rows are copied, and only attention uses the factors.
        descales = None, None
    new_v = None if v is None else v.flatten(0, 1)
    _ops.append(k_cache, v_cache, k.flatten(0, 1), new_v, slots, *descales)
    return lengths + k.shape[1]
