"""Allocates outputs, and hands real tensors to the native module on the right stream."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmha import _native
from fmha._checks import check_tensor, refuse_gradients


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
    index_lens: Tensor | None = None
    slots: bool = False  # whether the lists name slots, and not positions
    compressed_k: Tensor | None = None  # these six are what a CompressedCache says
    compress_ratio: int | None = None
    compressed_page_table: Tensor | None = None
    compressed_indices: Tensor | None = None
    compressed_index_lens: Tensor | None = None
    compressed_slots: bool = False
    q_pe: Tensor | None = None  # the last columns of q, if they are apart
    k_pe: Tensor | None = None
    left_padding: Tensor | None = None
    q_scale: Tensor | None = None  # up to [batch, kv_heads]; with int8 q, one for each block
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    k_token_scales: Tensor | None = None  # as k, without its last axis
    v_token_scales: Tensor | None = None
    score_offsets: Tensor | None = None  # as the LSE
    value_dim: int | None = None  # with no v, how many of k's columns are the values
    max_q_len: int | None = None  # a hint of the longest packed sequence
    max_kv_len: int | None = None  # likewise for keys, or with no lengths the length itself
    scale: float | None = None
    causal: bool = False
    top_left: bool = False
    window_left: int = -1  # below 0 is unbounded
    window_right: int = -1
    chunk: int = 0  # 0 is none, from here on
    prefix: int = 0
    softcap: float = 0.0
    splits: int = 0
    appended_keys: int = 0  # the keys that kv_lens leaves out
    sm_margin: int = 0
    skip_softmax: float = 0.0
    batch_invariant: bool = False
    sage: bool = False
    sage_blocks: list[int] | None = None  # with `sage`, if not the default
    with_lse: bool = False
    with_skip_counts: bool = False


class Write(NamedTuple):
    """Everything that the kernel which appends can be asked."""

    k: Tensor  # the caches, as in a Call
    v: Tensor | None
    new_k: Tensor  # [tokens, kv_heads, dim]
    new_v: Tensor | None
    slots: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    k_token_scales: Tensor | None = None
    v_token_scales: Tensor | None = None
    k_pe: Tensor | None = None
    new_k_pe: Tensor | None = None
    kv_lens: Tensor | None = None  # in place of slots; before the append, unless it is packed
    page_table: Tensor | None = None
    left_padding: Tensor | None = None
    cu_seqlens_q: Tensor | None = None  # the offsets of packed new tokens
    q: Tensor | None = None  # [tokens, heads, dim], where new_q goes as it is rotated
    new_q: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None  # if they are not the tokens' places in their sequences
    interleaved: bool = False
    first_column: int = 0


WRITTEN = ("k", "v", "k_pe", "k_token_scales", "v_token_scales", "q")
LATENT_DIM = 512
_DEEPSEEK_ROW_BYTES = (584, 656)

# The output, the LSE, and the tiles that this call skipped and saw.
Outputs = tuple[Tensor, Tensor | None, Tensor | None]

# The tests add an emulated GPU for the CPU.
gpus: dict[torch.device, _native.Gpu] = {}


def outputs(call: Call, out: Tensor | None = None) -> Outputs:
    """Allocates those not given. The LSE is [batch, heads, tokens], or packed [heads, tokens]."""
    q = call.q
    refuse_gradients(
        q=q,
        k=call.k,
        v=call.v,
        sinks=call.sinks,
        alibi_slopes=call.alibi_slopes,
        bias=call.bias,
        compressed_k=call.compressed_k,
        q_pe=call.q_pe,
        k_pe=call.k_pe,
        out=out,
    )
    # Slices, so that a tensor with too few axes reaches the check that names it.
    rows = q.shape[:-1]
    if out is None:
        dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
        out = q.new_empty((*rows, *_value_axis(call)), dtype=dtype)
    elif isinstance(out, Tensor) and out.shape[-1:] != _value_axis(call):
        raise ValueError(f"out has shape {list(out.shape)}, but must end in {_value_axis(call)[0]}")
    skip_counts = q.new_zeros(2, dtype=torch.int32) if call.with_skip_counts else None
    if not call.with_lse:
        return out, None, skip_counts
    lse_shape = (*rows[:-2], *rows[-1:], *rows[-2:-1])
    return out, q.new_empty(lse_shape, dtype=torch.float32), skip_counts


def _value_axis(call: Call) -> tuple[int, ...]:
    """The last axis of the output."""
    width = call.value_dim
    if call.v is not None:
        check_tensor("v", call.v)
        if width is not None:
            raise ValueError(f"value_dim is {width}, but must be None when values are given")
        return call.v.shape[-1:]
    check_tensor("k", call.k)
    is_latent = call.q_pe is not None or call.k_pe is not None or has_deepseek_rows(call.k)
    if width is None and is_latent:
        return (LATENT_DIM,)
    if width is None or call.q.ndim == 0:
        return call.q.shape[-1:]
    if not isinstance(width, (int, torch.SymInt)):
        raise TypeError(f"value_dim is a {type(width).__name__}, but must be an int")
    if not 8 <= width <= call.q.shape[-1]:
        raise ValueError(f"value_dim is {width}, but must be from 8 to {call.q.shape[-1]}")
    return (width,)


def has_deepseek_rows(cache: Tensor) -> bool:
    return cache.dtype.itemsize == 1 and cache.ndim > 0 and cache.shape[-1] in _DEEPSEEK_ROW_BYTES


def attention(call: Call, out: Tensor | None = None) -> Outputs:
    gpu, stream = _queue("q", call.q)
    out, lse, skip_counts = outputs(call, out)
    if call.mask is not None:
        call = call._replace(mask=_pack(gpu, stream, call.mask, call.k.shape[1]))
    if isinstance(call.cu_seqlens_q, Tensor) and call.cu_seqlens_q.numel() == 1:
        out.zero_()  # Every row is padding, and no kernel runs.
        if lse is not None:
            lse.fill_(-math.inf)
    _native.attention(gpu, stream, call, out, lse, skip_counts)
    return out, lse, skip_counts


def append(write: Write) -> None:
    gpu, stream = _queue("k", write.k)
    refuse_written_gradients(write)
    _native.append(gpu, stream, write)


def refuse_written_gradients(write: Write) -> None:
    refuse_gradients(k=write.k, v=write.v, new_k=write.new_k, new_v=write.new_v, new_q=write.new_q)


def merge(
    outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor | None, by_head: bool
) -> None:
    gpu, stream = _queue("out", out)
    _native.merge(gpu, stream, outs, lses, out, lse, by_head)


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
