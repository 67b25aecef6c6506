"""The attention function that a model's layers call."""

from typing import Any

import torch
from torch import Tensor

from fmha import _ops
from fmha._checks import unsupported
from fmha._launch import Call
from fmha._layout import HALVES, as_bias, as_scores, tokens_first
from fmha.transformers import _batching
from fmha.transformers._mask import LazyMask
from fmha.transformers._source import HONOURED, IGNORED, read_source

_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "mask": "attention_mask",
    "bias": "attention_mask or position_bias",
    "sinks": "s_aux or sinks",
    "scale": "scaling",
}


def attention(
    module: torch.nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    unserved, has_eager_function = _about(type(module))
    is_paged = _batching.is_step(kwargs)
    _refuse((unserved or ()) if is_paged else unserved, dropout, kwargs)
    dtype = _kernel_type(query, key, value)
    sinks = s_aux if sinks is None else sinks
    # The kernels take a sink for each head. One for each query is applied afterwards.
    has_head_sinks = sinks is not None and sinks.ndim == 1
    if is_paged:
        if (
            indices is not None
            or position_bias is not None
            or not (sinks is None or has_head_sinks)
        ):
            raise unsupported("cache", "use another attn_implementation for continuous batching")
        key, value, fields = _batching.read_step(module, key, value, kwargs)
    else:
        fields = _read_mask(attention_mask, query.shape[2], key.shape[2])
        # Eager functions hide only what the mask does, and some layers' `is_causal` is wrong.
        if attention_mask is None and not has_eager_function:
            fields = _implied_mask(module, query.shape[2], kwargs)
        _refuse_unmasked_packing(attention_mask, query.shape[0], kwargs)
        fields = _with_scores(fields, indices, position_bias, key.shape[2], dtype)
    if sinks is not None and has_head_sinks:
        fields["sinks"] = sinks if sinks.dtype == dtype else sinks.float()

    batch = max(query.shape[0], key.shape[0])  # Learned queries may be shared by a batch.
    q, k, v = (tokens_first(states, batch, dtype) for states in (query, key, value))
    call = Call(
        *((q[0], k[0], v[0]) if is_paged else (q, k, v)),
        scale=query.shape[3] ** -0.5 if scaling is None else scaling,
        softcap=softcap or 0.0,
        with_lse=sinks is not None and not has_head_sinks,
        **fields,
    )
    out, lse = _ops.attention(call, _NAMES)
    if is_paged:
        out = out[None]
    if sinks is not None and lse is not None:
        out = _with_query_sinks(out, lse, sinks)
    return (out if v.shape[3] == value.shape[3] else out[..., : value.shape[3]].contiguous()), None


def _refuse(unserved: tuple[str, ...] | None, dropout: float, kwargs: dict[str, Any]) -> None:
    if dropout != 0:
        raise unsupported("dropout", "fmha is for inference, so call model.eval()")
    if kwargs.get("output_attentions"):
        raise unsupported("output_attentions", 'use attn_implementation="eager"')
    # The check at load misses a layer from another file, and a config that was changed directly.
    if unserved is None:  # With no source to say otherwise, any keyword may matter.
        given = (name for name, each in kwargs.items() if each is not None)
        unserved = tuple(name for name in given if name not in HONOURED and name not in IGNORED)
    if unserved:
        raise unsupported(unserved[0], "use another attn_implementation")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _about(layer_class: type) -> tuple[tuple[str, ...] | None, bool]:
    """What it takes that fmha does not, if that is known, and whether it has an eager function."""
    for each in layer_class.__mro__:
        source = read_source(each.__module__)
        if source is not None and source.calls_registry:
            return source.unserved, source.has_eager_function
    return None, False


def _refuse_unmasked_packing(mask: Tensor | None, batch: int, kwargs: dict[str, Any]) -> None:
    offsets = kwargs.get("cu_seq_lens_q")
    is_unmasked = mask is None or (
        isinstance(mask, LazyMask) and mask.visible is None and mask.written is None
    )
    if is_unmasked and offsets is not None and len(offsets) > batch + 1:
        raise unsupported("cu_seq_lens_q", "mark packed sequences by position_ids, with no cache")


def _kernel_type(query: Tensor, key: Tensor, value: Tensor) -> torch.dtype:
    device = query.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    # A 16-bit model may leave q and k in f32, after a norm or a rotation.
    for states in (value, key, query):
        if states.dtype in HALVES:
            return states.dtype
    raise TypeError(
        f"query has type {query.dtype}, but must have bfloat16 or float16: "
        "load the model in one of those, or call it under torch.autocast"
    )


def _read_mask(mask: Tensor | None, queries: int, keys: int) -> dict[str, Any]:
    """The fields of a `Call` that say what it hides."""
    if not isinstance(mask, LazyMask):
        return {"mask" if mask is not None and mask.dtype == torch.bool else "bias": mask}
    if mask.written is not None:
        return {"bias": mask.written}
    if mask.window is None:
        return {"mask": mask.visible}
    if mask.shape[2:] != (queries, keys):
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, "
            f"but must be [batch, 1, {queries}, {keys}]"
        )
    left, right, spare = mask.window
    edges = {"window_left": left, "window_right": right, "causal": right == 0}
    return {"mask": mask.visible, "max_kv_len": keys - spare, **edges}


def _implied_mask(
    module: torch.nn.Module | None, queries: int, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Those for what no mask means to SDPA and FlashAttention."""
    is_causal, window = kwargs.get("is_causal"), kwargs.get("sliding_window")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    reach = -1 if window is None else window - 1
    if is_causal and queries > 1:
        return {"causal": True, "top_left": True, "max_kv_len": queries, "window_left": reach}
    return {"window_left": reach, "window_right": reach}


def _with_scores(
    fields: dict[str, Any],
    indices: Tensor | None,
    position_bias: Tensor | None,
    keys: int,
    dtype: torch.dtype,
) -> dict[str, Any]:
    """The same with lists in the mask and a position bias in the bias, as the kernels take them."""
    mask, bias = fields.get("mask"), fields.get("bias")
    if indices is not None:
        chosen = _chosen_keys(indices, keys)
        mask = chosen if mask is None else mask & chosen
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    return fields | {
        "mask": None if mask is None else as_scores(mask, keys),
        "bias": None if bias is None else as_bias(bias, keys, dtype),
    }


def _chosen_keys(indices: Tensor, keys: int) -> Tensor:
    """A mask from [batch, queries, count] positions, where -1 is none."""
    chosen = indices.new_zeros((*indices.shape[:2], keys + 1), dtype=torch.bool)
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    return chosen.scatter(2, columns, True)[:, None, :, :keys]


def _with_query_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    if sinks.ndim != 4 or sinks.shape[3] != 1:
        raise ValueError(
            f"sinks has shape {list(sinks.shape)}, "
            "but must be [heads] or [batch, heads, queries, 1]"
        )
    share_of_keys = torch.sigmoid(lse[..., None] - sinks.float())
    return (out * share_of_keys.transpose(1, 2)).to(out.dtype).contiguous()
