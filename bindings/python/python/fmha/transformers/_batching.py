"""Continuous batching: sequences lie end to end, and their keys come from a paged cache."""

import functools
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager

from fmha._checks import unsupported
from fmha.transformers import _loading

# No mask function has this name, so a model that runs under it makes no mask.
NAME = "fmha_paged"


def keep_fmha_in_continuous_batching() -> None:
    # transformers would switch to FlashAttention, or refuse a name that it does not know.
    original = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(original)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation == _loading.NAME:
            model.set_attn_implementation(NAME)
            manager._original_attn_impl = _loading.NAME
        elif model.config._attn_implementation != NAME:
            original(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch


def is_step(kwargs: dict[str, Any]) -> bool:
    """Whether a layer's keywords are those of a step of continuous batching."""
    return kwargs.get("read_index") is not None


def read_step(
    module: Any, key: Tensor, value: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """All the keys and values of a step's sequences, and the fields of a `Call` that place them.

    They are `[1, kv_heads, tokens, dim]`. Newer layers have updated the cache themselves.
    """
    cache: Any = kwargs.get("cache")
    window = _window(module)
    if hasattr(cache, "sliding_windows"):  # As in transformers 5.17.
        indices = kwargs["read_index"], kwargs["write_index"]
        key, value = cache.update(key, value, module.layer_idx, *indices)
        key, value = key.transpose(0, 1)[None], value.transpose(0, 1)[None]
    elif isinstance(kwargs["cu_seq_lens_k"], dict) or kwargs.get("block_table") is not None:
        raise unsupported("cache", "this layer does not update the cache of continuous batching")

    def of_layer(*names: str) -> Any:
        given = next(kwargs[name] for name in names if name in kwargs)
        kind = "full_attention" if window is None else "sliding_attention"
        return given[kind] if isinstance(given, dict) else given

    fields = {
        "cu_seqlens_q": kwargs["cu_seq_lens_q"].int(),
        "cu_seqlens_k": of_layer("cu_seq_lens_k").int(),
        "max_q_len": of_layer("max_length_q", "max_seqlen_q"),
        "max_kv_len": of_layer("max_length_k", "max_seqlen_k"),
        "causal": True,
        "window_left": -1 if window is None else window - 1,
    }
    return key, value, fields


def _window(module: Any) -> int | None:
    # From the config, as the cache has it: some layers with a window pass none on.
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None
