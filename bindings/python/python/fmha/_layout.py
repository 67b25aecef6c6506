"""Brings tensors that the kernels cannot read in place into a form that they can."""

from typing import TypeVar

import torch
from torch import Tensor

ALIGNMENT = 8  # 16 bytes.
HALVES = (torch.bfloat16, torch.float16)

_T = TypeVar("_T")


def with_contiguous_rows(tensor: _T) -> _T:
    """Copies a tensor whose last axis has gaps. Anything else is left for the checks to name."""
    if isinstance(tensor, Tensor) and tensor.ndim > 0 and tensor.stride(-1) != 1:
        return tensor.contiguous()  # type: ignore[return-value]
    return tensor


def has_odd_width(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.ndim > 0 and tensor.shape[-1] % ALIGNMENT != 0


def padded(tensor: Tensor) -> Tensor:
    """A copy with zeros up to the next width that the kernels take."""
    return torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % ALIGNMENT)).contiguous()


def tokens_first(states: Tensor, batch: int, dtype: torch.dtype) -> Tensor:
    """From [batch or 1, heads, tokens, dim]. It is copied only if it cannot be read in place."""
    states = states.to(dtype)
    *strides, last = states.stride()
    if has_odd_width(states):
        states = padded(states)
    elif last != 1 or any(stride % ALIGNMENT for stride in strides) or _starts_oddly(states):
        states = states.clone(memory_format=torch.contiguous_format)
    if states.shape[0] != batch:
        states = states.expand(batch, -1, -1, -1)
    return states.transpose(1, 2)


def _starts_oddly(tensor: Tensor) -> bool:
    # A compiled graph cannot ask.
    return not torch.compiler.is_compiling() and tensor.storage_offset() % ALIGNMENT != 0


def as_bias(bias: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    return with_contiguous_rows(as_scores(bias if bias.dtype == dtype else bias.float(), keys))


def as_scores(tensor: Tensor, keys: int) -> Tensor:
    """Four axes with a column for each key, from whatever broadcasts to the scores."""
    if tensor.ndim < 4:
        tensor = tensor[(None,) * (4 - tensor.ndim)]
    return tensor.expand(-1, -1, -1, keys) if tensor.shape[3] == 1 else tensor
