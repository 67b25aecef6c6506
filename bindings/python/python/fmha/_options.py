"""The options that fmha adds to each of FlashAttention's calls, and how they make a `Call`."""

from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor

from fmha import _compressed
from fmha._compressed import CompressedCache

Window = tuple[int, int] | list[int] | Tensor | None


class Options(TypedDict, total=False):
    """The keywords that every attention call takes, beside those of its signature.

    Attributes:
        return_softmax_lse: Also returns the log-sum-exp, as float32 `[batch, heads, queries]`, or
            for packed queries `[heads, tokens]`.
        out: Where to write the output. It overlaps no input.
        sinks: `[heads]` or `[batch, heads]`, in float32 or the output's type. A sink of 0 is a
            real one.
        attention_chunk: Keeps each query to its own chunk of this many keys. 0 is no chunks.
        batch_invariant: Makes a sequence's bits independent of the rest of the batch.
        sm_margin: How many multiprocessors to leave to other streams.
        value_dim: With no tensor of values, how many leading columns of a key are its value. By
            default all, or 512 with `q_pe`, `k_pe` or DeepSeek's rows.
        q_pe, k_pe: The last 64 of MLA's 576 columns, which the queries or the keys then lack.
        indices: The only keys that each query may read, as positions in its sequence: contiguous
            int32 `[batch, queries, count]`, or packed `[tokens, count]`. A duplicate counts twice,
            and -1 is no key.
        slot_indices: The same as slots, `page * page_size + offset`, with no lengths or table.
        index_lens: How many of each list's first entries count: int32 `[batch]` or
            `[batch, queries]`, or packed `[tokens]`.
        compressed: A second pool for the same softmax. The values must be in the keys.
        q_descale, k_descale, v_descale: float32 factors on float8_e4m3fn tensors: one,
            `[kv_heads]` or `[batch, kv_heads]`. With int8 q, contiguous
            `[batch, heads or kv_heads, blocks]`.
        k_token_descale, v_token_descale: In their place, one for each row of the cache: contiguous
            float32, shaped as it is without its last axis. An append writes them.
        sage: Uses SageAttention, which quantises 16-bit input by itself, and which int8 q needs. A
            triple gives the tokens that share a scale in q, k and v, by default (1, 16, 128).
        score_offsets: With int8 q, what is added to each row's `q.k`. Shaped as the log-sum-exp.
        skip_softmax: Skips tiles whose weights are below `skip_softmax / keys` of the largest so
            far. 0 skips none.
        skip_counts: int32 `[2]`, to which the tiles skipped and the tiles seen are added.
    """

    return_softmax_lse: bool
    out: Tensor | None
    sinks: Tensor | None
    attention_chunk: int
    batch_invariant: bool
    sm_margin: int
    value_dim: int | None
    q_pe: Tensor | None
    k_pe: Tensor | None
    indices: Tensor | None
    slot_indices: Tensor | None
    index_lens: Tensor | None
    compressed: CompressedCache | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    k_token_descale: Tensor | None
    v_token_descale: Tensor | None
    sage: bool | tuple[int, int, int]
    score_offsets: Tensor | None
    skip_softmax: float
    skip_counts: Tensor | None


_KNOWN = frozenset(Options.__annotations__)
# The field of a `Call` for each option that has another name there.
_FIELDS = {
    "return_softmax_lse": "with_lse",
    "attention_chunk": "chunk",
    "q_descale": "q_scale",
    "k_descale": "k_scale",
    "v_descale": "v_scale",
    "k_token_descale": "k_token_scales",
    "v_token_descale": "v_token_scales",
}
NAMES = {
    **{field: option for option, field in _FIELDS.items()},
    **_compressed.NAMES,
    "sage_blocks": "sage",
    "scale": "softmax_scale",
    "window": "window_size",
    "window_left": "window_size",
    "window_right": "window_size",
    "page_table": "block_table",
    "max_q_len": "max_seqlen_q",
    "max_kv_len": "max_seqlen_k",
    "splits": "num_splits",
}


def fields(
    options: Mapping[str, Any],
    scale: float | None,
    causal: bool,
    window: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The fields of a `Call` that these set, with `out` and `skip_counts` if they are given."""
    left, right = _sides(window)
    result: dict[str, Any] = {
        "scale": scale,
        "causal": causal,
        "window_left": left,
        "window_right": right,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes.contiguous()
        if isinstance(alibi_slopes, Tensor)
        else alibi_slopes,
    }
    for name, value in options.items():
        if name not in _KNOWN:
            raise TypeError(f"{name} is not an argument of this call")
        if value is None:
            continue
        if name == "compressed":
            result.update(_compressed.fields(value))
        elif name == "sage" and not isinstance(value, bool):
            result.update(sage=True, sage_blocks=_sage_blocks(value))
        elif name == "slot_indices":
            if options.get("indices") is not None:
                raise ValueError("indices is given, but must be None beside slot_indices")
            result.update(indices=value, slots=True)
        else:
            result[_FIELDS.get(name, name)] = value
    return result


def _sides(window: Window) -> tuple[int, int]:
    if window is None:
        return -1, -1
    if isinstance(window, Tensor):
        window = window.tolist()
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size is {window}, but must be a pair (left, right)")
    return window[0], window[1]


def _sage_blocks(sage: object) -> list[int]:
    if not isinstance(sage, (tuple, list)) or len(sage) != 3:
        raise TypeError(f"sage is {sage}, but must be a bool or three block sizes (q, k, v)")
    return list(sage)
