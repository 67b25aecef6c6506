"""FlashAttention 2's calls for Q, K and V in one tensor. Each reads its views in place.

Arguments after those named are those of `flash_attn_func`, or of `flash_attn_varlen_func` from
`dropout_p` on.
"""

from typing import Any

from torch import Tensor

from fmha._checks import check_axes
from fmha._flash import flash_attn_func, flash_attn_varlen_func


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` of `qkv`, `[batch, tokens, 3, heads, dim]`."""
    q, k, v = _parts("qkv", qkv, 3, "batch", "tokens")
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` of `q` and `kv`, `[batch, keys, 2, kv_heads, dim]`."""
    k, v = _parts("kv", kv, 2, "batch", "keys")
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` of `qkv`, `[tokens, 3, heads, dim]`."""
    q, k, v = _parts("qkv", qkv, 3, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` of `q` and `kv`, `[tokens, 2, kv_heads, dim]`."""
    k, v = _parts("kv", kv, 2, "tokens")
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def _parts(name: str, tensor: Tensor, count: int, *outer: str) -> tuple[Tensor, ...]:
    check_axes(name, tensor, *outer, str(count), "heads", "dim")
    if tensor.shape[-3] != count:
        raise ValueError(f"{name} has {tensor.shape[-3]} parts, but must have {count}")
    return tensor.unbind(-3)
