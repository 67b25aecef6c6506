"""Allocates outputs, and hands real tensors to the native module on the right stream."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmha import _modes, _native
from fmha._checks import check_tensor, refuse_gradients, rename_argument


class Call(NamedTuple):
    """Everything that the kernels can be asked. The public functions each fill in a part."""

    q: Tensor  # [batch, tokens, heads, dim], with no batch axis if there is cu_seqlens_q
    k: Tensor  # [batch or pages, tokens, kv_heads, dim], with no first axis if cu_seqlens_k
    v: Tensor | None  # as k, but a dense one may have contiguous tokens; None if it is part of k
    kv_lens: Tensor | None = None
    page_table: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    bias: Tensor | None = None  # broadcasts to [batch, heads, queries, keys]
    mask: Tensor | None = None  # bool, likewise
    indices: Tensor | None = None  # as q, with a list of keys in place of [heads, dim]
    compressed_k: Tensor | None = None  # these four are the fields of a CompressedCache
    compress_ratio: int | None = None
    compressed_page_table: Tensor | None = None
    compressed_indices: Tensor | None = None
    q_scale: Tensor | None = None  # one, or one for each KV head; with int8 q, for each block
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    score_offsets: Tensor | None = None  # as the LSE
    value_dim: int | None = None  # with no v, how many of k's columns are the values
    max_q_len: int | None = None  # a hint of the longest packed sequence
    max_kv_len: int | None = None  # likewise for keys, or with no lengths the length itself
    scale: float | None = None
    causal: bool = False
    top_left: bool = False
    window_left: int = -1  # -1 is unbounded
    window_right: int = -1
    chunk: int = 0  # 0 is none, from here on
    prefix: int = 0
    softcap: float = 0.0
    splits: int = 0
    skip_softmax: float = 0.0
    sage: bool = False
    sage_blocks: list[int] | None = None  # with `sage`, if not the default
    with_lse: bool = False
    with_skip_counts: bool = False


# The output, the LSE, and the tiles that this call skipped and saw.
Outputs = tuple[Tensor, Tensor | None, Tensor | None]
_APPEND_NAMES = _modes.NAMES | {"k": "k_cache", "v": "v_cache", "new_k": "k", "new_v": "v"}


# The tests add an emulated GPU for the CPU.
gpus: dict[torch.device, _native.Gpu] = {}


def outputs(call: Call) -> Outputs:
    """Allocates them. The LSE is [batch, heads, tokens] or, if packed, [tokens, heads]."""
    q = call.q
    refuse_gradients(
        q=q,
        k=call.k,
        v=call.v,
        sinks=call.sinks,
        alibi_slopes=call.alibi_slopes,
        bias=call.bias,
        compressed_k=call.compressed_k,
    )
    # Slices, so that a tensor with too few axes reaches the check that names it.
    rows = q.shape[:-1]
    out = q.new_empty((*rows, *_value_axis(call)), dtype=_modes.output_type(q))
    skip_counts = q.new_zeros(2, dtype=torch.int32) if call.with_skip_counts else None
    if not call.with_lse:
        return out, None, skip_counts
    lse_shape = (rows[0], rows[2], rows[1]) if len(rows) == 3 else rows
    return out, q.new_empty(lse_shape, dtype=torch.float32), skip_counts


def _value_axis(call: Call) -> tuple[int, ...]:
    """The last axis of the output."""
    width = call.value_dim
    if call.v is not None:
        check_tensor("v", call.v)
        if width is not None:
            raise ValueError(f"value_dim is {width}, but must be None when values are given")
        return call.v.shape[-1:]
    if width is None or call.q.ndim == 0:
        return call.q.shape[-1:]
    if not isinstance(width, (int, torch.SymInt)):
        raise TypeError(f"value_dim is a {type(width).__name__}, but must be an int")
    if not 8 <= width <= call.q.shape[-1]:
        raise ValueError(f"value_dim is {width}, but must be from 8 to {call.q.shape[-1]}")
    return (width,)


def attention(call: Call) -> Outputs:
    gpu, stream = _queue("q", call.q)
    out, lse, skip_counts = outputs(call)
    if call.mask is not None:
        call = call._replace(mask=_pack(gpu, stream, call.mask, call.k.shape[1]))
    if isinstance(call.cu_seqlens_q, Tensor) and call.cu_seqlens_q.numel() == 1:
        out.zero_()  # Every row is padding, and no kernel runs.
        if lse is not None:
            lse.fill_(-math.inf)
    _native.attention(gpu, stream, call, out, lse, skip_counts)
    return out, lse, skip_counts


def append(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    gpu, stream = _queue("k_cache", k_cache)
    refuse_gradients(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    try:
        _native.append(gpu, stream, k_cache, v_cache, k, v, slots, (k_scale, v_scale))
    except (TypeError, ValueError) as error:
        rename_argument(error, _APPEND_NAMES)
        raise


def _queue(name: str, tensor: Tensor) -> tuple[_native.Gpu, int]:
    """The tensor's GPU, and the current stream there."""
    check_tensor(name, tensor)
    device = tensor.device
    gpu = gpus.get(device)
    if gpu is None:
        if device.type != "cuda":
            raise ValueError(f"{name} is on {device}, but must be on a CUDA device")
        gpu = gpus.setdefault(device, _native.Gpu.cuda(device))
    # What Triton and Inductor use: the public call builds a Stream, and takes far longer.
    return gpu, torch._C._cuda_getCurrentRawStream(device.index) if tensor.is_cuda else 0


def _pack(gpu: _native.Gpu, stream: int, mask: Tensor, keys: int) -> Tensor:
    if mask.ndim != 4 or mask.shape[3] != keys:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but must be [batch, heads, queries, {keys}]"
        )
    for axis in range(3):
        if mask.stride(axis) == 0 and mask.shape[axis] > 1:  # Pack an expanded axis only once.
            mask = mask.narrow(axis, 0, 1)
    words = mask.new_empty((*mask.shape[:3], (keys + 31) // 32), dtype=torch.int32)
    _native.pack_mask(gpu, stream, mask.contiguous().flatten(0, 2), words.flatten(0, 2))
    return words
