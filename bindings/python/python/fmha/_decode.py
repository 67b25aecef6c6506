"""Decode in the layouts of DeepSeek-V4 inference code, where V is transposed."""

from torch import Tensor

from fmha import _ops
from fmha._checks import check_axes
from fmha._launch import Call

_NAMES = {"prefix": "n_comp", "sinks": "attn_sink", "causal": "is_causal", "window_left": "swa_len"}


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    n_comp: int = 0,
    swa_len: int = 0,
    is_causal: bool = False,
    attn_sink: Tensor | None = None,
) -> Tensor:
    """Attends to `n_comp` compressed entries and to a window of the last `swa_len` tokens.

    Args:
        q: `[batch, heads, queries, dim]`, usually with one query. The last stands at the last key.
        k: `[batch, kv_heads, keys, dim]`.
        v: `[batch, kv_heads, dim, keys]`.
        scale: The factor on `q.k`.
        n_comp: How many keys at the start stay visible outside the window.
        swa_len: How many tokens the window holds, the query's own included. 0 means no window.
        is_causal: Hides the keys after each query.
        attn_sink: float32 `[batch, heads]` or `[heads]`. None means no sink. Zeros are a real
            sink, which takes as much weight as a key with a score of 0.

    Returns:
        `[batch, heads, queries, dim]`.
    """
    return _decode(q, k, v, scale, n_comp, swa_len, is_causal, attn_sink, with_lse=False)[0]


def decode_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    n_comp: int = 0,
    swa_len: int = 0,
    is_causal: bool = False,
    attn_sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`decode`, and the natural log-sum-exp as float32 `[batch, heads, queries]`."""
    out, lse = _decode(q, k, v, scale, n_comp, swa_len, is_causal, attn_sink, with_lse=True)
    assert lse is not None
    return out, lse


def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    n_comp: int,
    swa_len: int,
    is_causal: bool,
    attn_sink: Tensor | None,
    *,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    check_axes("q", q, "batch", "heads", "queries", "dim")
    check_axes("k", k, "batch", "kv_heads", "keys", "dim")
    check_axes("v", v, "batch", "kv_heads", "dim", "keys")
    if swa_len < 0:
        raise ValueError(f"swa_len is {swa_len}, but must be at least 0")
    call = Call(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.permute(0, 3, 1, 2),
        sinks=attn_sink,
        scale=scale,
        causal=is_causal,
        window_left=swa_len - 1,
        prefix=n_comp,
        with_lse=with_lse,
    )
    out, lse = _ops.attention(call, _NAMES)
    return out.transpose(1, 2), lse
