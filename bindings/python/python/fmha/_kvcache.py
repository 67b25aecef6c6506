"""Attention over a dense or paged cache, with the arguments of FlashAttention 2."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from fmha import _options
from fmha._cache import CACHE_NAMES
from fmha._checks import check_axes, check_indices, check_tensor
from fmha._flash import attend
from fmha._layout import with_contiguous_rows
from fmha._options import Options, Window
from fmha._step import NewTokens, append

PAGE_TABLE_NAMES = CACHE_NAMES | {"page_table": "page_table"}


def flash_attn_with_kvcache(  # type: ignore[misc]  # One option has a position here.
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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """Appends `k` and `v` to a cache, and attends to it. Other arguments are `flash_attn_func`'s.

    Args:
        q: `[batch, queries, heads, dim]`.
        k_cache, v_cache: `[batch or more, max_len, kv_heads, dim]`, or with `block_table`
            `[pages, page_size, kv_heads, dim]`. Pages may have any size. With `v_cache` None, the
            values are in the keys, and an append gives no `v`.
        k, v: `[batch, tokens, kv_heads, dim]`, written in place at `cache_seqlens`. 16-bit rows
            for an 8-bit cache are quantised. An int8 cache takes none.
        rotary_cos, rotary_sin: `[positions, pairs]`, in q's type or float32, with a multiple of 8
            pairs. They turn `k` by its positions, and a copy of `q` by those from `cache_seqlens`
            on. With no causal mask or window, every query is turned as the first is.
        cache_seqlens: Each sequence's length before the append: int32 `[batch]`, or one for all.
            It is not updated. None means a full cache. An int that leaves no room for `k` is
            refused. In a tensor, such a length or a negative one makes its sequence's output NaN.
        cache_batch_idx: int32 `[batch]`, each sequence's row of a dense cache.
        cache_leftpad: int32 `[batch]`, the slots before each sequence's first key. The lengths and
            the rotary positions count them.
        block_table, page_table: Two names for int32 `[batch, pages]`.
        rotary_interleaved: Pairs neighbouring columns, and not one of each half.
        num_splits: Into how many parts each sequence's keys are cut. 0 balances them on the device.
    """
    if block_table is not None and page_table is not None:
        raise ValueError("block_table and page_table exclude each other")
    fields = _options.fields(options, softmax_scale, causal, window_size, softcap, alibi_slopes)
    fields.update(
        splits=num_splits,
        with_lse=return_softmax_lse,
        left_padding=cache_leftpad,
        page_table=block_table if page_table is None else page_table,
    )
    new = NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    names = CACHE_NAMES if page_table is None else PAGE_TABLE_NAMES
    return step(q, k_cache, v_cache, new, cache_seqlens, cache_batch_idx, fields, names)


def step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    new: NewTokens,
    lengths: Tensor | int | None,
    rows: Tensor | None,
    fields: dict[str, Any],
    names: Mapping[str, str],
) -> Any:
    """Appends the `new` tokens, if there are any, and attends. `fields` are those of a `Call`."""
    check_tensor("q", q)
    check_axes(names["k"], k_cache, "batch or pages", "tokens", "kv_heads", "dim")
    offsets = fields.get("cu_seqlens_q")
    if offsets is None:
        check_axes("q", q, "batch", "queries", "heads", "dim")
    else:
        check_axes("cu_seqlens_q", offsets, "batch + 1")
    batch = q.shape[0] if offsets is None else offsets.shape[0] - 1

    table = fields["page_table"]
    if rows is not None:
        if table is not None:
            raise ValueError(f"cache_batch_idx and {names['page_table']} exclude each other")
        check_indices("cache_batch_idx", rows, q, "sequences")
        if rows.shape[0] != batch:
            raise ValueError(f"cache_batch_idx has {rows.shape[0]} entries, but must have {batch}")
        table = rows[:, None]  # A row of a dense cache is one long page.
    elif table is None and k_cache.shape[0] > batch and "slots" not in fields:
        k_cache, v_cache = k_cache[:batch], _first_rows(v_cache, batch)
        for name in ("k_pe", "k_token_scales", "v_token_scales"):
            fields[name] = _first_rows(fields.get(name), batch)
    fields["page_table"] = with_contiguous_rows(table)

    is_whole = lengths is None and table is None and fields["left_padding"] is None
    if isinstance(lengths, Tensor):
        fields["kv_lens"] = with_contiguous_rows(lengths)
    elif not is_whole or new.k is not None:
        if table is not None:
            check_axes(names["page_table"], table, "batch", "pages")
        capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
        length = _one_length(lengths, capacity, new.k)
        fields["kv_lens"] = q.new_full((batch,), length, dtype=torch.int32)

    if new.k is not None or new.v is not None or new.cos is not None or new.sin is not None:
        q = append(q, k_cache, v_cache, new, fields)
    return attend(q, k_cache, v_cache, fields, names)


def _first_rows(tensor: Any, batch: int) -> Any:
    return tensor[:batch] if isinstance(tensor, Tensor) and tensor.ndim > 0 else tensor


def _one_length(given: int | None, capacity: int, k: Tensor | None) -> int:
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
    return given
