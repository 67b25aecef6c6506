"""Dense and packed attention, with the arguments of FlashAttention 2."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from fmha import _ops, _options
from fmha._checks import check_indices, check_tensor, unsupported
from fmha._launch import Call
from fmha._layout import has_odd_width, padded, with_contiguous_rows
from fmha._options import NAMES, Options, Window

_VARLEN_NAMES = NAMES | {"kv_lens": "cu_seqlens_k"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Attention over a batch of sequences of one length. The last query stands at the last key.

    Args:
        q: `[batch, queries, heads, dim]`. 8-bit queries give a bfloat16 output.
        k, v: `[batch, keys, kv_heads, dim]`, of q's type or float8_e4m3fn. V's rows may have
            another length, and with None the values are in the keys. With int8 q, k is int8 and v
            is float8_e4m3fn.
        dropout_p: Refused unless it is 0.
        softmax_scale: The factor on `q.k`, by default `dim ** -0.5`.
        window_size: How many keys a query sees to its left and right. -1 is no bound.
        softcap: Caps scores at `softcap * tanh(score / softcap)`. 0 is no cap.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`.
        deterministic: Results are so either way.
        return_attn_probs: Also returns the log-sum-exp and, as FlashAttention does without
            dropout, an empty tensor.
        options: See `Options`.
    """
    fields = _options.fields(options, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend_as_in_training(q, k, v, fields, NAMES, dropout_p, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """Attention over sequences that lie end to end. Other arguments are `flash_attn_func`'s.

    Args:
        q: `[tokens, heads, dim]`. Output rows of no sequence are zero.
        k, v: `[tokens, kv_heads, dim]`, or with `block_table` `[pages, page_size, kv_heads, dim]`.
        cu_seqlens_q, cu_seqlens_k: int32 `[batch + 1]`, where each sequence starts. With
            `slot_indices`, the second is None.
        max_seqlen_q, max_seqlen_k: Hints of the longest sequence. A longer one is still right,
            except that with `sage` it gets NaN.
        block_table: int32 `[batch, pages]`.
    """
    check_tensor("q", q)
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    fields = _options.fields(options, softmax_scale, causal, window_size, softcap, alibi_slopes)
    fields.update(cu_seqlens_q=cu_seqlens_q, max_q_len=max_seqlen_q, max_kv_len=max_seqlen_k)
    if "slots" not in fields or cu_seqlens_k is not None:
        fields.update(packed_keys(q, cu_seqlens_k, block_table))
    return _attend_as_in_training(q, k, v, fields, _VARLEN_NAMES, dropout_p, return_attn_probs)


def packed_keys(q: Tensor, offsets: Any, table: Tensor | None) -> dict[str, Any]:
    """The fields of a `Call` for keys with these offsets. A paged cache takes lengths."""
    check_indices("cu_seqlens_k", offsets, q, "batch + 1")
    if table is None:
        return {"cu_seqlens_k": offsets}
    return {"kv_lens": offsets.diff(), "page_table": with_contiguous_rows(table)}


def attend(
    q: Tensor, k: Tensor, v: Tensor | None, fields: dict[str, Any], names: Mapping[str, str]
) -> Any:
    """The output, with the log-sum-exp if `fields` ask for it. They are used up."""
    if has_odd_width(q) or has_odd_width(v):
        return _attend_padded(q, k, v, fields, names)
    out, skip_counts = fields.pop("out", None), fields.pop("skip_counts", None)
    call = Call(with_contiguous_rows(q), k, v, **fields)
    out, lse = _ops.attention(call, names, skip_counts, out)
    return out if lse is None else (out, lse)


def _attend_padded(
    q: Tensor, k: Tensor, v: Tensor | None, fields: dict[str, Any], names: Mapping[str, str]
) -> Any:
    """Heads of any width are padded with zeros, in copies."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(names.get(name, name), tensor)
    assert v is not None
    if k.shape[-1:] != q.shape[-1:]:
        raise ValueError(f"{names.get('k', 'k')} must be as wide as q, which has {q.shape[-1]}")
    if fields["scale"] is None:
        fields["scale"] = q.shape[-1] ** -0.5
    given = fields.pop("out", None)
    result = attend(padded(q), padded(k), padded(v), fields, names)
    out, *lse = result if isinstance(result, tuple) else (result,)
    out = out[..., : v.shape[-1]]
    if given is not None:
        if given.shape != out.shape:
            raise ValueError(f"out has shape {list(given.shape)}, but must have {list(out.shape)}")
        out = given.copy_(out)
    return (out, *lse) if lse else out


def _attend_as_in_training(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    fields: dict[str, Any],
    names: Mapping[str, str],
    dropout_p: float,
    return_attn_probs: bool,
) -> Any:
    refuse_dropout(dropout_p)
    k, v = with_contiguous_rows(k), with_contiguous_rows(v)
    if not return_attn_probs:
        return attend(q, k, v, fields, names)
    out, lse = attend(q, k, v, fields | {"with_lse": True}, names)
    return out, lse, out.new_empty(0)


def refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise unsupported("dropout_p", "fmha is for inference, so it must be 0")
