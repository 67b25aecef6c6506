"""Dense and packed attention, with the arguments of FlashAttention 2."""

from typing import Literal, overload

from torch import Tensor

from fmha import _compressed, _modes, _ops
from fmha._checks import check_axes, check_indices, check_tensor, unsupported
from fmha._compressed import CompressedCache
from fmha._launch import Call
from fmha._modes import Sage, sage_blocks

NAMES = {
    **_compressed.NAMES,
    **_modes.NAMES,
    "scale": "softmax_scale",
    "window_left": "window_size",
    "window_right": "window_size",
    "chunk": "attention_chunk",
    "page_table": "block_table",
    "max_q_len": "max_seqlen_q",
    "max_kv_len": "max_seqlen_k",
}
_VARLEN_NAMES = NAMES | {"kv_lens": "cu_seqlens_k"}


@overload
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sage: Sage = False,
    score_offsets: Tensor | None = None,
    skip_softmax: float = 0.0,
    skip_counts: Tensor | None = None,
    return_softmax_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sage: Sage = False,
    score_offsets: Tensor | None = None,
    skip_softmax: float = 0.0,
    skip_counts: Tensor | None = None,
    return_softmax_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sage: Sage = False,
    score_offsets: Tensor | None = None,
    skip_softmax: float = 0.0,
    skip_counts: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a batch of sequences of one length. The last query stands at the last key.

    Args:
        q: `[batch, queries, heads, dim]`. 8-bit queries give a bfloat16 output.
        k, v: `[batch, keys, kv_heads, dim]`, of q's type or float8_e4m3fn. V's rows may have
            another length. With int8 q, k is int8 and v is float8_e4m3fn.
        dropout_p, return_attn_probs: Refused unless left as they are.
        softmax_scale: The factor on `q.k`, by default `dim ** -0.5`.
        window_size: How many keys a query sees to its left and right. -1 is no bound.
        softcap: Caps scores at `softcap * tanh(score / softcap)`. 0 is no cap.
        alibi_slopes, sinks: float32 `[heads]` or `[batch, heads]`. A sink of 0 is a real one.
        deterministic: Results are so either way.
        attention_chunk: Keeps each query to its own chunk of this many keys. 0 is no chunks.
        q_descale, k_descale, v_descale: float32 factors on float8_e4m3fn tensors: one,
            `[kv_heads]`, or either expanded to `[batch, kv_heads]`. With int8 q, contiguous
            `[batch, heads or kv_heads, blocks]`.
        sage: Uses SageAttention, which quantises 16-bit input by itself, and which int8 q needs. A
            triple gives the tokens that share a scale in q, k and v, by default (1, 16, 128).
        score_offsets: With int8 q, what is added to each row's `q.k`. Shaped as the log-sum-exp.
        skip_softmax: Skips tiles whose weights are below `skip_softmax / keys` of the largest so
            far. 0 skips none.
        skip_counts: int32 `[2]`, to which the tiles skipped and the tiles seen are added.
        return_softmax_lse: Also returns the log-sum-exp, as float32 `[batch, heads, queries]`.
    """
    _refuse_training(dropout_p, return_attn_probs)
    check_tensor("v", v)
    left, right = sides(window_size)
    call = Call(
        q,
        k,
        v,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        scale=softmax_scale,
        causal=causal,
        window_left=left,
        window_right=right,
        chunk=attention_chunk,
        softcap=softcap,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        score_offsets=score_offsets,
        sage=sage is not False,
        sage_blocks=sage_blocks(sage),
        skip_softmax=skip_softmax,
        with_lse=return_softmax_lse,
    )
    out, lse = _ops.attention(call, NAMES, skip_counts)
    return out if lse is None else (out, lse)


@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    value_dim: int | None = None,
    indices: Tensor | None = None,
    compressed: CompressedCache | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sage: Sage = False,
    score_offsets: Tensor | None = None,
    skip_softmax: float = 0.0,
    skip_counts: Tensor | None = None,
    return_softmax_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    value_dim: int | None = None,
    indices: Tensor | None = None,
    compressed: CompressedCache | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sage: Sage = False,
    score_offsets: Tensor | None = None,
    skip_softmax: float = 0.0,
    skip_counts: Tensor | None = None,
    return_softmax_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    value_dim: int | None = None,
    indices: Tensor | None = None,
    compressed: CompressedCache | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sage: Sage = False,
    score_offsets: Tensor | None = None,
    skip_softmax: float = 0.0,
    skip_counts: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over sequences that lie end to end. Other arguments are `flash_attn_func`'s.

    Args:
        q: `[tokens, heads, dim]`. Output rows of no sequence are zero.
        k, v: `[tokens, kv_heads, dim]`, or with `block_table` `[pages, page_size, kv_heads, dim]`.
        cu_seqlens_q, cu_seqlens_k: int32 `[batch + 1]`, where each sequence starts.
        max_seqlen_q, max_seqlen_k: Hints of the longest sequence. A longer one is still right,
            except that with `sage` it gets NaN.
        block_table: int32 `[batch, pages]`.
        value_dim, indices, compressed: As in `flash_attn_with_kvcache`, with `v` None for values in
            the keys. Lists are `[tokens, count]`.
        return_softmax_lse: Also returns the log-sum-exp, as float32 `[heads, tokens]`.
    """
    _refuse_training(dropout_p, return_attn_probs)
    check_tensor("q", q)
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    check_indices("cu_seqlens_k", cu_seqlens_k, q, "batch + 1")
    if score_offsets is not None:
        check_axes("score_offsets", score_offsets, "heads", "tokens")
        score_offsets = score_offsets.t().contiguous()
    left, right = sides(window_size)
    entries, ratio, entry_table, entry_lists = _compressed.unpack(compressed)
    call = Call(
        q,
        k,
        v,
        kv_lens=None if block_table is None else cu_seqlens_k.diff(),
        page_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k if block_table is None else None,
        max_q_len=max_seqlen_q,
        max_kv_len=max_seqlen_k,
        indices=indices,
        compressed_k=entries,
        compress_ratio=ratio,
        compressed_page_table=entry_table,
        compressed_indices=entry_lists,
        value_dim=value_dim,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        scale=softmax_scale,
        causal=causal,
        window_left=left,
        window_right=right,
        chunk=attention_chunk,
        softcap=softcap,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        score_offsets=score_offsets,
        sage=sage is not False,
        sage_blocks=sage_blocks(sage),
        skip_softmax=skip_softmax,
        with_lse=return_softmax_lse,
    )
    out, lse = _ops.attention(call, _VARLEN_NAMES, skip_counts)
    return out if lse is None else (out, lse.t().contiguous())


def sides(window_size: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size}, but must be a pair (left, right)")
    return window_size


def _refuse_training(dropout_p: float, return_attn_probs: bool) -> None:
    if dropout_p != 0:
        raise unsupported("dropout_p", "fmha is for inference, so it must be 0")
    if return_attn_probs:
        raise unsupported("return_attn_probs", "return_softmax_lse gives the log-sum-exp")
