"""Importing this module adds `attn_implementation="fmha"` to Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from fmha import _ops
from fmha._checks import unsupported
from fmha._launch import Call

__all__: list[str] = []

_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "mask": "attention_mask",
    "bias": "attention_mask or position_bias",
    "sinks": "s_aux",
    "scale": "scaling",
}
# Models pass on all their keyword arguments. These would change the result.
_REFUSED = ("indices", "block_indices", "head_mask", "cache")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    _refuse(dropout, attention_mask, query.shape[0], kwargs)
    mask, bias = _mask_and_bias(attention_mask, position_bias)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)

    # A mask holds every rule. It is left out only where one query sees all the keys so far, or
    # where the queries are the first keys, perhaps of a static cache that has room for more.
    causal = attention_mask is None and bool(is_causal)
    queries = query.shape[2]
    prompt_length = queries if causal and queries > 1 else None
    reach = sliding_window - 1 if attention_mask is None and sliding_window is not None else -1

    call = Call(
        _tokens_first(query),
        _tokens_first(key),
        _tokens_first(value),
        sinks=None if s_aux is None else s_aux.float(),
        bias=bias,
        mask=mask,
        max_kv_len=prompt_length,
        scale=scaling,
        causal=causal,
        top_left=prompt_length is not None,
        window_left=reach,
        window_right=-1 if causal else reach,
        softcap=softcap or 0.0,
    )
    return _ops.attention(call, _NAMES)[0], None


def _refuse(dropout: float, mask: Tensor | None, batch: int, kwargs: dict[str, Any]) -> None:
    if dropout != 0:
        raise unsupported("dropout", "fmha is for inference, so call model.eval()")
    if kwargs.get("output_attentions"):
        raise unsupported("output_attentions", 'use attn_implementation="eager"')
    for name in _REFUSED:
        if kwargs.get(name) is not None:
            raise unsupported(name, "use another attn_implementation")
    offsets = kwargs.get("cu_seq_lens_q")
    if mask is None and offsets is not None and len(offsets) > batch + 1:
        raise unsupported("cu_seq_lens_q", "mark packed sequences by position_ids, with no cache")


def _mask_and_bias(mask: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if mask is not None and mask.dtype != torch.bool:
        bias = mask if bias is None else mask + bias
        mask = None
    return mask, None if bias is None else _with_contiguous_rows(bias)


def _tokens_first(states: Tensor) -> Tensor:
    return _with_contiguous_rows(states).transpose(1, 2)


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


AttentionInterface.register("fmha", _attention)
AttentionMaskInterface.register("fmha", sdpa_mask)
