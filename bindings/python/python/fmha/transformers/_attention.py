"""The attention function that a model's layers call."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from fmha import _ops
from fmha._checks import unsupported
from fmha._launch import Call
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
_HALVES = (torch.bfloat16, torch.float16)
_ALIGNMENT = 8  # 16 bytes.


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
    _refuse(unserved, dropout, kwargs)
    dtype = _kernel_type(query, key, value)
    queries, keys = query.shape[2], key.shape[2]
    causal, mask, bias = _read_mask(attention_mask, queries, keys)
    # Eager functions hide only what the mask does, and some layers' `is_causal` is wrong.
    reach = -1
    if attention_mask is None and not has_eager_function:
        causal, reach = _implied_mask(module, queries, kwargs)
    _refuse_unmasked_packing(mask is None and bias is None, query.shape[0], kwargs)
    if indices is not None:
        chosen = _chosen_keys(indices, keys)
        mask = chosen if mask is None else mask & chosen
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    sinks = s_aux if sinks is None else sinks
    # The kernels take a sink for each head. One for each query is applied afterwards.
    head_sinks = sinks.float() if sinks is not None and sinks.ndim == 1 else None

    batch = max(query.shape[0], key.shape[0])  # Learned queries may be shared by a batch.
    q, k, v = (_for_kernel(states, batch, dtype) for states in (query, key, value))
    call = Call(
        q,
        k,
        v,
        sinks=head_sinks,
        bias=None if bias is None else _as_bias(bias, keys, dtype),
        mask=None if mask is None else _as_scores(mask, keys),
        max_kv_len=queries if causal else None,
        scale=query.shape[3] ** -0.5 if scaling is None else scaling,
        causal=causal,
        top_left=causal,
        window_left=reach,
        window_right=-1 if causal else reach,
        softcap=softcap or 0.0,
        with_lse=sinks is not None and head_sinks is None,
    )
    out, lse = _ops.attention(call, _NAMES)
    if sinks is not None and lse is not None:
        out = _with_query_sinks(out, lse, sinks)
    return (out if v.shape[3] == value.shape[3] else out[..., : value.shape[3]].contiguous()), None


def _refuse(unserved: tuple[str, ...] | None, dropout: float, kwargs: dict[str, Any]) -> None:
    if dropout != 0:
        raise unsupported("dropout", "fmha is for inference, so call model.eval()")
    if kwargs.get("output_attentions"):
        raise unsupported("output_attentions", 'use attn_implementation="eager"')
    if isinstance(kwargs.get("cache"), PagedAttentionCache):
        raise unsupported("cache", "use another attn_implementation for continuous batching")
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


def _refuse_unmasked_packing(is_unmasked: bool, batch: int, kwargs: dict[str, Any]) -> None:
    offsets = kwargs.get("cu_seq_lens_q")
    if is_unmasked and offsets is not None and len(offsets) > batch + 1:
        raise unsupported("cu_seq_lens_q", "mark packed sequences by position_ids, with no cache")


def _kernel_type(query: Tensor, key: Tensor, value: Tensor) -> torch.dtype:
    device = query.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    # A 16-bit model may leave q and k in f32, after a norm or a rotation.
    for states in (value, key, query):
        if states.dtype in _HALVES:
            return states.dtype
    raise TypeError(
        f"query has type {query.dtype}, but must have bfloat16 or float16: "
        "load the model in one of those, or call it under torch.autocast"
    )


def _read_mask(
    mask: Tensor | None, queries: int, keys: int
) -> tuple[bool, Tensor | None, Tensor | None]:
    """Whether it is causal from the first key, its bools, and its bias. At most one is set."""
    if isinstance(mask, LazyMask):
        if mask.written is not None:
            return False, None, mask.written
        if mask.visible is not None:
            return False, mask.visible, None
        if mask.shape[2] == 1:
            return False, None, None
        if mask.shape[2:] != (queries, keys):
            raise ValueError(
                f"attention_mask has shape {list(mask.shape)}, "
                f"but must be [batch, 1, {queries}, {keys}]"
            )
        return True, None, None
    if mask is not None and mask.dtype == torch.bool:
        return False, mask, None
    return False, None, mask


def _implied_mask(
    module: torch.nn.Module | None, queries: int, kwargs: dict[str, Any]
) -> tuple[bool, int]:
    """What no mask means to SDPA and FlashAttention: whether it is causal, and a window's reach."""
    is_causal, window = kwargs.get("is_causal"), kwargs.get("sliding_window")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    return bool(is_causal and queries > 1), -1 if window is None else window - 1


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


def _for_kernel(states: Tensor, batch: int, dtype: torch.dtype) -> Tensor:
    """Tokens first, and copied only if the kernels cannot read it in place."""
    states = states.to(dtype)
    *strides, last = states.stride()
    if padding := -states.shape[3] % _ALIGNMENT:
        states = torch.nn.functional.pad(states, (0, padding)).contiguous()
    elif last != 1 or any(stride % _ALIGNMENT for stride in strides):
        states = states.contiguous()
    if states.shape[0] != batch:
        states = states.expand(batch, -1, -1, -1)
    return states.transpose(1, 2)


def _as_bias(bias: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    bias = _as_scores(bias if bias.dtype == dtype else bias.float(), keys)
    return bias if bias.stride(3) == 1 else bias.contiguous()


def _as_scores(tensor: Tensor, keys: int) -> Tensor:
    """Eager attention takes whatever broadcasts to the scores."""
    if tensor.ndim < 4:
        tensor = tensor[(None,) * (4 - tensor.ndim)]
    return tensor.expand(-1, -1, -1, keys) if tensor.shape[3] == 1 else tensor
