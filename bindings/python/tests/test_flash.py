"""flash_attn_func and flash_attn_varlen_func against plain PyTorch."""

from itertools import pairwise

import pytest
import torch

import fmha
from plain import assert_batch_matches, assert_matches, ints, needs_gpu, random

OPTIONS = {
    "plain": dict,
    "causal": lambda: {"causal": True, "softmax_scale": 0.3},
    "window": lambda: {"window_size": (9, 2)},
    "chunk": lambda: {"attention_chunk": 16},
    "softcap": lambda: {"softcap": 1.5},
    "alibi": lambda: {"alibi_slopes": random(4, dtype=torch.float32).abs()},
    "sinks": lambda: {"sinks": random(4, dtype=torch.float32) + 3},
}


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("name", OPTIONS)
def test_option(name, queries):
    q, k, v = random(2, queries, 4, 64), random(2, 70, 2, 64), random(2, 70, 2, 64)
    options = OPTIONS[name]()
    out, lse = fmha.flash_attn_func(q, k, v, **options, return_softmax_lse=True)
    assert_batch_matches(out, lse, q, k, v, **options)


def test_views_of_stacked_f16_with_narrower_values():
    q, k, v = random(2, 5, 3, 2, 64, dtype=torch.float16).unbind(2)
    v = v[..., 8:40]
    assert_batch_matches(fmha.flash_attn_func(q, k, v), None, q, k, v)


def test_sinks_for_each_sequence():
    q, k, sinks = random(2, 1, 4, 64), random(2, 9, 2, 64), random(2, 4, dtype=torch.float32) + 2
    out = fmha.flash_attn_func(q, k, k, sinks=sinks)
    for b in range(2):
        assert_matches(out[b], None, q[b], k[b], k[b], sinks=sinks[b])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 1, 4), (2, 0, 4), (2, 1, 0)])
def test_empty(batch, queries, keys):
    q, k = random(batch, queries, 4, 64), random(batch, keys, 2, 64)
    out, lse = fmha.flash_attn_func(q, k, k, return_softmax_lse=True)
    assert torch.equal(out, torch.zeros_like(q))
    assert lse.shape == (batch, 4, queries) and (lse == -torch.inf).all()


def test_varlen():
    q_starts, k_starts = [0, 1, 1, 41], [0, 30, 35, 90]
    q, k, v = random(41, 4, 64), random(90, 2, 64), random(90, 2, 64)
    out, lse = fmha.flash_attn_varlen_func(
        q, k, v, ints(q_starts), ints(k_starts), 64, 128, causal=True, return_softmax_lse=True
    )
    for rows, keys in zip(pairwise(q_starts), pairwise(k_starts), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        assert_matches(out[rows], lse[:, rows], q[rows], k[keys], v[keys], causal=True)


@pytest.mark.parametrize("bounds", [(100, 99), (100, 4), (99, 100), (0, 0)])
def test_varlen_bounds_are_hints(bounds):
    q, k, v, starts = random(100, 4, 64), random(100, 2, 64), random(100, 2, 64), ints([0, 100])
    out = fmha.flash_attn_varlen_func(q, k, v, starts, starts, *bounds, causal=True)
    assert_matches(out, None, q, k, v, causal=True)


@pytest.mark.parametrize("starts", [[0, 100, 150], [0]])
def test_varlen_padding_is_zero(starts, monkeypatch):
    q, k = random(256, 4, 64), random(256, 2, 64)
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **kw: new_empty(*a, **kw).fill_(7))
    out, lse = fmha.flash_attn_varlen_func(
        q, k, k, ints(starts), ints(starts), 100, 100, return_softmax_lse=True
    )
    assert (out[starts[-1] :] == 0).all() and (lse[:, starts[-1] :] == -torch.inf).all()
    for rows in (slice(*pair) for pair in pairwise(starts)):
        assert_matches(out[rows], lse[:, rows], q[rows], k[rows], k[rows])


def test_varlen_over_pages():
    q, k, v = random(7, 4, 64), random(5, 16, 2, 64), random(5, 16, 2, 64)
    table = ints([[4, 1], [0, 3]])
    out = fmha.flash_attn_varlen_func(
        q, k, v, ints([0, 2, 7]), ints([0, 20, 29]), 5, 20, causal=True, block_table=table
    )
    for rows, pages, length in [(slice(2), table[0], 20), (slice(2, 7), table[1], 9)]:
        keys, values = (x[pages].flatten(0, 1)[:length] for x in (k, v))
        assert_matches(out[rows], None, q[rows], keys, values, causal=True)


@needs_gpu
@pytest.mark.parametrize(("queries", "keys"), [(1, 20_000), (1500, 1500)])
def test_long(queries, keys):
    q, k, v = random(2, queries, 8, 128), random(2, keys, 2, 128), random(2, keys, 2, 128)
    out, lse = fmha.flash_attn_func(q, k, v, causal=True, return_softmax_lse=True)
    assert_batch_matches(out, lse, q, k, v, causal=True)
