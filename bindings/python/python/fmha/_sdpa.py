"""Attention with the arguments and the layout of PyTorch's own."""

import math

import torch
from torch import Tensor

from fmha import _ops
from fmha._checks import check_tensor
from fmha._flash import refuse_dropout
from fmha._launch import Call
from fmha._layout import HALVES, as_bias, as_scores, tokens_first

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "bias": "attn_mask"}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, for inference in bfloat16 or float16.

    Args:
        query, key, value: `[..., heads, tokens, dim]`, whose leading axes broadcast. Under
            `torch.autocast` they may have any float type.
        attn_mask: What broadcasts to `[..., heads, queries, keys]`: bools, where True is visible,
            or a bias.
        dropout_p: Refused unless it is 0.
        is_causal: Query `i` sees keys up to `i`.
        scale: The factor on `q.k`, by default `dim ** -0.5`.
        enable_gqa: Lets a group of query heads share each head of `key` and `value`.
    """
    refuse_dropout(dropout_p)
    for name, states in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, states)
        if states.ndim < 2:
            raise ValueError(f"{name} has {states.ndim} axes, but must be [..., tokens, dim]")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has {key.shape[-1]} columns, but must have {query.shape[-1]}")
    dtype, rank = _kernel_type(query, key, value), max(query.ndim, key.ndim, value.ndim)
    q, k, v = (x[(None,) * (3 - x.ndim)] if x.ndim < 3 else x for x in (query, key, value))
    outer = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    kv_heads = max(k.shape[-3], v.shape[-3])
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    if kv_heads not in (1, heads) and not enable_gqa:
        raise ValueError(f"key has {kv_heads} heads and query {heads}, which needs enable_gqa=True")

    batch, keys = math.prod(outer), k.shape[-2]
    q, k, v = (
        tokens_first(_one_batch_axis(x, outer), batch, dtype).expand(-1, -1, count, -1)
        for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    mask = bias = None
    if attn_mask is not None:
        check_tensor("attn_mask", attn_mask)
        scores = _one_batch_axis(attn_mask, outer) if attn_mask.ndim > 3 else attn_mask
        if scores.dtype == torch.bool:
            mask = as_scores(scores, keys)
        else:
            bias = as_bias(scores, keys, dtype)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    call = Call(q, k, v, mask=mask, bias=bias, scale=scale, causal=is_causal, top_left=True)
    out = _ops.attention(call, _NAMES)[0].transpose(1, 2)[..., : value.shape[-1]]
    return out.reshape(*outer, *out.shape[1:]) if rank > 2 else out[0, 0]


def _kernel_type(query: Tensor, key: Tensor, value: Tensor) -> torch.dtype:
    device = query.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if query.dtype not in HALVES:
        raise TypeError(
            f"query has type {query.dtype}, but must have bfloat16 or float16: "
            "convert it, or call under torch.autocast"
        )
    for name, states in (("key", key), ("value", value)):
        if states.dtype != query.dtype:
            raise TypeError(f"{name} has type {states.dtype}, but must have {query.dtype}")
    return query.dtype


def _one_batch_axis(tensor: Tensor, outer: torch.Size) -> Tensor:
    """Four axes, of which the first has one entry or all of the `outer` ones."""
    if math.prod(tensor.shape[:-3]) == 1:
        return tensor.reshape(1, *tensor.shape[-3:])
    return tensor.expand(*outer, -1, -1, -1).flatten(0, -4)
