"""Lets an f32 model call fmha, so that a fault of the adapter is not lost among roundings.

Plain PyTorch answers each f32 call. The kernel, if there is one, must then match plain PyTorch on
the same call in bf16. A rounding thus never reaches a model's choice of experts or keys.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

from fmha import _launch
from fmha._launch import Call, Outputs
from fmha._layout import HALVES
from fmha.transformers import _attention

_MODELLED = {"q", "k", "v", "sinks", "bias", "mask", "max_kv_len", "scale", "softcap"}
_MODELLED |= {"causal", "top_left", "window_left", "window_right", "with_lse"}
_BF16_SHARE = 0.01  # The bound of docs/semantics.md.


@contextmanager
def intercepted(has_kernel: bool) -> Iterator[list[torch.Size]]:
    """Yields a list that gains the shape of each call's queries."""
    kernel, calls = _launch.attention, []

    def attention(call: Call, out: None) -> Outputs:
        calls.append(call.q.shape)
        if not has_kernel:
            return _plain(call)
        if call.q.dtype != torch.float32:
            return kernel(call)
        assert call.v is not None
        q, k, v = (states.bfloat16() for states in (call.q, call.k, call.v))
        rounded = call._replace(q=q, k=k, v=v)
        bound = _BF16_SHARE * v.abs().max().item()
        torch.testing.assert_close(kernel(rounded)[0], _plain(rounded)[0], rtol=0, atol=bound)
        return _plain(call)

    with (
        mock.patch.object(_launch, "attention", attention),
        mock.patch.object(_attention, "HALVES", (*HALVES, torch.float32)),
    ):
        yield calls


def _plain(call: Call) -> Outputs:
    _check(call)
    assert call.v is not None
    group = call.q.shape[2] // call.k.shape[2]
    q = call.q.float().transpose(1, 2)
    k, v = (x.float().transpose(1, 2).repeat_interleave(group, dim=1) for x in (call.k, call.v))
    with torch.autocast(q.device.type, enabled=False):
        scores = q @ k.mT * (q.shape[3] ** -0.5 if call.scale is None else call.scale)
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        if call.bias is not None:
            scores += call.bias
        scores.masked_fill_(~_visible(call), -torch.inf)
        sinks = q.new_full((1,), -torch.inf) if call.sinks is None else call.sinks.float()
        sinks = sinks[:, None, None].expand(*scores.shape[:3], 1)
        with_sinks = torch.cat([scores, sinks], dim=3)
        weights = with_sinks.softmax(3)[..., :-1]
        sees_nothing = (scores == -torch.inf).all(3, keepdim=True)
        out = weights.masked_fill(sees_nothing, 0) @ v
    lse = with_sinks.logsumexp(3) if call.with_lse else None
    return out.transpose(1, 2).to(call.q.dtype).contiguous(), lse, None


def _visible(call: Call) -> Tensor:
    queries, keys = call.q.shape[1], call.k.shape[1]
    length = keys if call.max_kv_len is None else min(call.max_kv_len, keys)
    visible = (torch.arange(keys, device=call.q.device) < length).expand(queries, keys)
    diagonal, right = (
        0 if call.top_left else length - queries,
        0 if call.causal else call.window_right,
    )
    if right >= 0:
        visible = visible.tril(diagonal + right)
    if call.window_left >= 0:
        visible = visible.triu(diagonal - call.window_left)
    return visible if call.mask is None else visible & call.mask


def _check(call: Call) -> None:
    """Refuses what the native module would, and what `_plain` would overlook."""
    for name, default in Call._field_defaults.items():
        assert name in _MODELLED or getattr(call, name) == default, f"{name} is not modelled"
    q, k, v = call.q, call.k, call.v
    assert v is not None
    assert q.dtype == k.dtype == v.dtype, "the types differ"
    assert len(q) == len(k) and k.shape[:3] == v.shape[:3], "the shapes differ"
    assert q.shape[3] <= 576 and v.shape[3] <= 512, "a head is too wide"
    for states in (q, k, v):
        steps = (states.stride(axis) for axis in range(3) if states.shape[axis] > 1)
        extents = (states.shape[3], states.storage_offset(), *steps)
        assert states.stride(3) == 1 and all(each % 8 == 0 for each in extents), "misaligned"
    for scores in (call.bias, call.mask):
        assert scores is None or (scores.ndim, scores.shape[-1]) == (4, k.shape[1]), "bad mask"
    assert call.bias is None or call.bias.dtype in (torch.float32, q.dtype), "bad bias"
