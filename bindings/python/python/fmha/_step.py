"""What a call on a cache does before attention: RoPE, and writing the new tokens.

That is one launch, if there is a query for each new token and the two turn alike.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmha import _ops
from fmha._cache import WRITE_NAMES
from fmha._checks import check_axes, check_indices, check_tensor, refuse_gradients
from fmha._launch import Write, has_deepseek_rows
from fmha._layout import has_odd_width, padded, with_contiguous_rows

_PE_DIM = 64


class NewTokens(NamedTuple):
    """A step's keys and values, and their rotation."""

    k: Tensor | None
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    k_pe: Tensor | None = None  # the last columns of k, if they are apart
    cu_seqlens: Tensor | None = None  # their offsets, if they are packed
    first_positions: Tensor | None = None  # for RoPE, if not the lengths


def append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None, new: NewTokens, fields: dict[str, Any]
) -> Tensor:
    """Writes the `new` tokens, and has the `fields` of a `Call` count them. Returns `q`, turned."""
    if new.k is None and new.v is None:
        name = "rotary_sin" if new.cos is None else "rotary_cos"
        raise ValueError(f"{name} is given, but needs k and v to append")
    if new.v is not None and v_cache is None:
        raise ValueError("v is given, but must be None when v_cache is")
    if new.k is None or (new.v is None and v_cache is not None):
        raise ValueError("k and v must be given together")
    refuse_gradients(q=q)
    before = fields["kv_lens"]
    check_indices("cache_seqlens", before, q, "sequences")
    batch = before.shape[0]
    k, v = _flat("k", new.k, batch, new.cu_seqlens), _flat("v", new.v, batch, new.cu_seqlens)
    k_pe = _flat("k_pe", new.k_pe, batch, new.cu_seqlens)
    if new.cu_seqlens is None:
        fields["appended_keys"] = new.k.shape[1]
    else:
        check_indices("cu_seqlens_k_new", new.cu_seqlens, q, "batch + 1")
        fields["kv_lens"] = torch.where(before < 0, -1, before + new.cu_seqlens.diff())

    rope: dict[str, Any] = {}
    if new.cos is not None or new.sin is not None:
        rope, q = _rope(q, k_cache, new, before, fields)

    # Rows of the cache's own type are copied, and only attention uses their factors.
    is_quantised = new.k.dtype != k_cache.dtype
    write = Write(
        k_cache,
        v_cache,
        k,
        v,
        k_scale=fields.get("k_scale") if is_quantised else None,
        v_scale=fields.get("v_scale") if is_quantised else None,
        k_token_scales=fields.get("k_token_scales"),
        v_token_scales=fields.get("v_token_scales"),
        k_pe=fields.get("k_pe"),
        new_k_pe=k_pe,
        kv_lens=fields["kv_lens"],
        page_table=fields["page_table"],
        left_padding=fields["left_padding"],
        cu_seqlens_q=new.cu_seqlens,
        **rope,
    )
    if has_odd_width(k_cache) or has_odd_width(v_cache):
        _append_padded(write)
    else:
        _ops.append(write, WRITE_NAMES)
    return q


def _flat(name: str, rows: Any, batch: int, offsets: Tensor | None) -> Any:
    """New rows as [tokens, kv_heads, dim]."""
    if rows is None:
        return None
    if offsets is not None:
        return with_contiguous_rows(rows)
    check_axes(name, rows, "batch", "tokens", "kv_heads", "dim")
    if rows.shape[0] != batch:
        raise ValueError(f"{name} has {rows.shape[0]} on its batch axis, but must have {batch}")
    return with_contiguous_rows(rows).flatten(0, 1)


def _rope(
    q: Tensor, k_cache: Tensor, new: NewTokens, lengths: Tensor, fields: dict[str, Any]
) -> tuple[dict[str, Any], Tensor]:
    """RoPE's fields of a `Write`, and the queries, which are turned once that has run."""
    assert new.k is not None
    q_pe, q_offsets = fields.get("q_pe"), fields.get("cu_seqlens_q")
    is_latent = q_pe is not None or fields.get("k_pe") is not None or has_deepseek_rows(k_cache)
    k_shape = new.k.shape
    dim = k_shape[-1] + (0 if new.k_pe is None else _PE_DIM)
    first = lengths if new.first_positions is None else new.first_positions
    rope: dict[str, Any] = {
        "cos": with_contiguous_rows(new.cos),
        "sin": with_contiguous_rows(new.sin),
        "interleaved": new.interleaved,
        "first_column": dim - _PE_DIM if is_latent else 0,
    }
    if new.first_positions is not None:
        check_indices("rotary_seqlens", first, q, "sequences")
        rope["positions"] = _positions(first, new.k, new.cu_seqlens, 1)

    plain = q if q_pe is None else q_pe
    check_tensor("q_pe", plain)
    has_order = fields["causal"] or fields["window_left"] >= 0 or fields["window_right"] >= 0
    shape, rows = plain.shape, with_contiguous_rows(plain).flatten(0, -3)
    are_the_same_tokens = q_offsets is new.cu_seqlens and shape[:-2] == k_shape[:-2]
    is_one_token = q_offsets is None and shape[1] == 1
    if are_the_same_tokens and (has_order or is_one_token) and not has_odd_width(rows):
        turned = torch.empty_like(rows, memory_format=torch.contiguous_format)
        rope.update(q=turned, new_q=rows)
    else:
        own = {"positions": _positions(first, plain, q_offsets, int(has_order))}
        turned = _turned(rows, rope | own | ({} if q_pe is None else {"first_column": 0}))
    turned = turned.view_as(plain)
    if q_pe is None:
        return rope, turned
    fields["q_pe"] = turned
    return rope, q


def _positions(first: Tensor, rows: Tensor, offsets: Tensor | None, step: int) -> Tensor:
    """Those of each token of `rows`, from the `first` of its sequence on and `step` apart."""
    if offsets is None:
        tokens = torch.arange(rows.shape[1], device=first.device)
        return (first[:, None] + step * tokens).flatten()
    tokens = torch.arange(rows.shape[0], dtype=torch.int32, device=first.device)
    sequences = (torch.searchsorted(offsets, tokens, right=True) - 1).clamp(0, first.shape[0] - 1)
    return first[sequences] + step * (tokens - offsets[sequences])


def _turned(rows: Tensor, rope: dict[str, Any]) -> Tensor:
    """Turns queries by themselves, as keys that go to a cache of their own."""
    wide = padded(rows) if has_odd_width(rows) else rows
    out, slots = wide.new_empty(1, *wide.shape), torch.arange(rows.shape[0], device=rows.device)
    _ops.append(Write(out, None, wide, None, slots, **rope), WRITE_NAMES)
    return out[0, ..., : rows.shape[-1]]


def _append_padded(write: Write) -> None:
    """Heads of any width are padded with zeros, in copies of the whole cache."""
    check_tensor("v_cache", write.v)
    assert write.v is not None and write.new_v is not None
    for name, rows, cache in (("k", write.new_k, write.k), ("v", write.new_v, write.v)):
        if rows.shape[-1] != cache.shape[-1]:
            raise ValueError(f"{name} must be as wide as its cache, which has {cache.shape[-1]}")
    k, v, new_k, new_v = (padded(x) for x in (write.k, write.v, write.new_k, write.new_v))
    _ops.append(write._replace(k=k, v=v, new_k=new_k, new_v=new_v), WRITE_NAMES)
    write.k.copy_(k[..., : write.k.shape[-1]])
    write.v.copy_(v[..., : write.v.shape[-1]])
