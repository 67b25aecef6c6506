"""The calls of FlashAttention 3, with the arguments that its forks in vLLM and SGLang add.

They mean what they do in `fmha`'s own calls, and take its `Options` too. These are new:

    qv, q_v: MLA's 512 latent columns of each query. `q` and the keys are then 64 wide, and the
        values are 512 wide.
    num_splits: 1 makes a sequence's bits independent of the rest of the batch. Any other number
        leaves the splits to the device.
    s_aux: Another name for `sinks`.
    scheduler_metadata, pack_gqa, deterministic, fa_version, ver: Ignored. The kernels schedule
        themselves.

A descale is ignored unless its tensor has 8 bits.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fmha import _flash, _kvcache, _options
from fmha._checks import check_axes, check_tensor, unsupported
from fmha._layout import with_contiguous_rows
from fmha._merge import merge_states
from fmha._options import NAMES, Window
from fmha._step import NewTokens

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "merge_attn_states",
    "merge_state_v2",
]

_IGNORED = ("scheduler_metadata", "pack_gqa", "deterministic", "fa_version", "ver")
# Each with the one value that changes nothing.
_REFUSED = {"seqused_q": None, "dropout_p": 0, "cp_world_size": 1, "cp_rank": 0}
_REFUSED |= {"cp_tot_seqused_k": None}
_VARLEN_NAMES = NAMES | {"kv_lens": "seqused_k"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **options: Any,
) -> Any:
    """`fmha.flash_attn_func`. With `return_attn_probs`, it returns the output and log-sum-exp."""
    options.update(attention_chunk=attention_chunk, sm_margin=sm_margin)
    options.update(_descales(q, k, q_descale, k_descale, v_descale))
    fields = _fields(options, softmax_scale, causal, window_size, softcap, num_splits)
    if return_attn_probs:
        fields["with_lse"] = True
    return _attend(q, k, v, qv, fields, NAMES)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    num_heads_q: int | None = None,
    **options: Any,
) -> Any:
    """`flash_attn_func` of `[batch, tokens, 3, heads, dim]`, or of all heads along one axis."""
    if num_heads_q is None:
        check_axes("qkv", qkv, "batch", "tokens", "3", "heads", "dim")
        q, k, v = qkv.unbind(2)
    else:
        check_axes("qkv", qkv, "batch", "tokens", "heads + 2 * kv_heads", "dim")
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], dim=2)
    return flash_attn_func(q, k, v, softmax_scale, causal, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    q_v: Tensor | None = None,
    **options: Any,
) -> Any:
    """`fmha.flash_attn_varlen_func`.

    Args:
        seqused_k: int32 `[batch]`, the keys of each sequence. Beside `block_table` it takes the
            place of `cu_seqlens_k`.
    """
    check_tensor("q", q)
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    options.update(attention_chunk=attention_chunk, sm_margin=sm_margin, seqused_q=seqused_q)
    options.update(_descales(q, k, q_descale, k_descale, v_descale))
    fields = _fields(options, softmax_scale, causal, window_size, softcap, num_splits)
    fields.update(cu_seqlens_q=cu_seqlens_q, max_q_len=max_seqlen_q, max_kv_len=max_seqlen_k)
    if seqused_k is None:
        fields.update(_flash.packed_keys(q, cu_seqlens_k, block_table))
    elif block_table is None:
        fields.update(kv_lens=seqused_k, cu_seqlens_k=cu_seqlens_k)
    else:
        fields.update(kv_lens=seqused_k, page_table=block_table)
    if return_attn_probs:
        fields["with_lse"] = True
    return _attend(q, k, v, q_v if qv is None else qv, fields, _VARLEN_NAMES)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **options: Any,
) -> Any:
    """`fmha.flash_attn_with_kvcache`.

    Args:
        cu_seqlens_q, max_seqlen_q: For a packed `q`, as in `flash_attn_varlen_func`.
        cu_seqlens_k_new: The offsets of a packed `k` and `v`. Without those it is ignored.
        rotary_seqlens: int32 `[batch]`, the position of each first new token, if not its length.
    """
    options.update(attention_chunk=attention_chunk, sm_margin=sm_margin)
    options.update(_descales(q, k_cache, q_descale, k_descale, v_descale))
    fields = _fields(options, softmax_scale, causal, window_size, softcap, num_splits)
    fields.update(with_lse=return_softmax_lse, left_padding=cache_leftpad, page_table=page_table)
    if cu_seqlens_q is not None:
        fields.update(cu_seqlens_q=cu_seqlens_q, max_q_len=max_seqlen_q)
    rope, names = (rotary_cos, rotary_sin, rotary_interleaved), _kvcache.PAGE_TABLE_NAMES
    if qv is None:
        new = NewTokens(k, v, *rope, None, cu_seqlens_k_new, rotary_seqlens)
        return _kvcache.step(
            q, k_cache, v_cache, new, cache_seqlens, cache_batch_idx, fields, names
        )
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    fields.update(q_pe=with_contiguous_rows(q), k_pe=k_cache)
    new = NewTokens(v, None, *rope, k, cu_seqlens_k_new, rotary_seqlens)
    return _kvcache.step(
        qv, v_cache, None, new, cache_seqlens, cache_batch_idx, fields, _mla(names)
    )


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> Tensor:
    """An empty tensor beside `cache_seqlens`, since the kernels need none."""
    lengths: Tensor = kwargs["cache_seqlens"] if "cache_seqlens" in kwargs else args[6]
    return lengths.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges `[parts, batch, queries, heads, dim]` and `[parts, batch, queries, heads]`.

    The result has 16 bits, and float32 parts are first rounded to those.
    """
    check_axes("out_partial", out_partial, "parts", "batch", "queries", "heads", "dim")
    check_axes("lse_partial", lse_partial, "parts", "batch", "queries", "heads")
    parts = out_partial.to(out_dtype or (out_partial if out is None else out).dtype).contiguous()
    heads_first = lse_partial.stride(2) == 1
    lses = (lse_partial.mT if heads_first else lse_partial).contiguous()
    out, lse = merge_states(parts.unbind(), lses.unbind(), out=out, heads_first=heads_first)
    return out, lse.mT if heads_first else lse


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
) -> None:
    """vLLM's merge, of `[tokens, heads, dim]` and `[heads, tokens]`."""
    merge_states(
        [prefix_output, suffix_output], [prefix_lse, suffix_lse], out=output, lse=output_lse
    )


def merge_state_v2(
    v_a: Tensor,
    s_a: Tensor,
    v_b: Tensor,
    s_b: Tensor,
    v_merged: Tensor | None = None,
    s_merged: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """SGLang's merge, of `[tokens, heads, dim]` and `[tokens, heads]`."""
    return merge_states([v_a, v_b], [s_a, s_b], out=v_merged, lse=s_merged, heads_first=False)


def _fields(
    options: dict[str, Any],
    scale: float | None,
    causal: bool,
    window: Window,
    softcap: float,
    num_splits: int,
) -> dict[str, Any]:
    """The fields of a `Call`. The `options` are used up."""
    for name in _IGNORED:
        options.pop(name, None)
    for name, idle in _REFUSED.items():
        value = options.pop(name, idle)
        if isinstance(value, Tensor) or value != idle:
            raise unsupported(name, f"it must be {idle}")
    sinks = options.pop("s_aux", None)
    if sinks is not None:
        options["sinks"] = sinks
    if num_splits == 1:
        options["batch_invariant"] = True
    slopes = options.pop("alibi_slopes", None)
    return _options.fields(options, scale, causal, window, softcap, slopes)


def _descales(
    q: Tensor, k: Tensor, of_q: Tensor | None, of_k: Tensor | None, of_v: Tensor | None
) -> dict[str, Tensor | None]:
    """Servers pass them whatever the types are."""
    has_8_bits = [isinstance(x, Tensor) and x.dtype.itemsize == 1 for x in (q, k)]
    return {
        "q_descale": of_q if has_8_bits[0] else None,
        "k_descale": of_k if has_8_bits[1] else None,
        "v_descale": of_v if has_8_bits[1] else None,
    }


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    fields: dict[str, Any],
    names: Mapping[str, str],
) -> Any:
    k, v = with_contiguous_rows(k), with_contiguous_rows(v)
    if qv is None:
        return _flash.attend(q, k, v, fields, names)
    fields.update(q_pe=with_contiguous_rows(q), k_pe=k)
    return _flash.attend(qv, v, None, fields, _mla(names))


def _mla(names: Mapping[str, str]) -> dict[str, str]:
    """With `qv`, the library's first parts of Q and K are what FlashAttention calls the values."""
    k, v = names.get("k", "k"), names.get("v", "v")
    return {**names, "q": "qv", "q_pe": "q", "k": v, "k_pe": k}
