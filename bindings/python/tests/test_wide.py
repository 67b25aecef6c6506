"""Wide heads, values in keys, lists of keys and the compressed pool."""

from dataclasses import replace

import pytest
import torch

import fmha
from plain import DEVICE, assert_batch_matches, assert_matches, ints, needs_gpu, random

WINDOW, RATIO, PAGE = 8, 4, 4
LISTS = [[[9, 2, 2, -1], [0, 5, 1000, 3]], [[1, 0, 4, 7], [-1, 2, 6, 1]]]


def paged(dense):
    """The same rows in shuffled pages, and their table."""
    pages = dense.flatten(0, 1).unflatten(0, (-1, PAGE))
    order = torch.randperm(len(pages)).to(DEVICE)
    return pages[order], order.argsort().int().view(len(dense), -1)


def listed(candidates, lists, b, i):
    return list(candidates) if lists is None else [j for j in lists[b][i] if j in candidates]


def assert_layer_matches(out, lse, q, k, lengths, entries, entry_lists, sinks):
    """Gathers each query's window and complete entries, and attends to just those."""
    for b, length in enumerate(lengths):
        for i in range(q.shape[1]):
            end = length - q.shape[1] + i + 1
            chosen = listed(range(end // RATIO), entry_lists, b, i)
            rows = torch.cat([k[b, max(end - WINDOW, 0) : end], entries[b, chosen]])
            assert_matches(
                out[b, i, None], lse[b, :, i, None], q[b, i, None], rows, rows, sinks=sinks
            )


def layer(q, k, lengths, pool, sinks):
    options = {"window_size": (WINDOW - 1, 0), "sinks": sinks, "return_softmax_lse": True}
    return fmha.flash_attn_with_kvcache(
        q, k, None, cache_seqlens=lengths, compressed=pool, **options
    )


def layer_inputs(dim):
    q, k, entries = random(2, 2, 4, dim), random(2, 48, 1, dim), random(2, 12, 1, dim)
    return q, k, entries, random(4, dtype=torch.float32)


def test_prefill_at_512():
    q, k, v = random(1, 20, 4, 512), random(1, 70, 1, 512), random(1, 70, 1, 512)
    out, lse = fmha.flash_attn_func(q, k, v, causal=True, return_softmax_lse=True)
    assert_batch_matches(out, lse, q, k, v, causal=True)


def test_decode_at_512_with_a_transposed_v():
    q, k, v = random(1, 4, 1, 512), random(1, 1, 37, 512), random(1, 1, 512, 37)
    out = fmha.decode(q, k, v, 512**-0.5)
    q, k, out = (x.transpose(1, 2) for x in (q, k, out))
    assert_batch_matches(out, None, q, k, v.permute(0, 3, 1, 2))


@pytest.mark.parametrize(("dim", "value_dim"), [(576, 512), (64, None)])
def test_values_in_keys_are_appended_and_read(dim, value_dim):
    q, k, new = random(2, 1, 4, dim), random(2, 24, 1, dim), random(2, 1, 1, dim)
    cache, table = paged(k)
    out = fmha.flash_attn_with_kvcache(
        q, cache, None, new, cache_seqlens=ints([23, 6]), block_table=table, value_dim=value_dim
    )
    k[[0, 1], [23, 6]] = new[:, 0]
    assert torch.equal(cache[table].flatten(1, 2), k)
    assert_batch_matches(out, None, q, k, k[..., :value_dim], [24, 7])


def test_lists_choose_keys():
    q, k, v = random(2, 2, 4, 64), random(2, 12, 2, 64), random(2, 12, 2, 64)
    lengths = [10, 7]
    out = fmha.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=ints(lengths), indices=ints(LISTS), causal=True
    )
    for b, length in enumerate(lengths):
        for i in range(2):
            keys = listed(range(length - 1 + i), LISTS, b, i)
            assert_matches(out[b, i, None], None, q[b, i, None], k[b, keys], v[b, keys])


@pytest.mark.parametrize(("is_paged", "lists"), [(False, None), (True, LISTS)])
def test_a_window_a_pool_and_a_sink_share_one_softmax(is_paged, lists):
    q, k, entries, sinks = layer_inputs(512)
    stored, table = paged(entries) if is_paged else (entries, None)
    pool = fmha.CompressedCache(stored, RATIO, table, lists and ints(lists))
    results = layer(q, k, ints([48, 19]), pool, sinks)
    assert_layer_matches(*results, q, k, [48, 19], entries, lists, sinks)


def test_packed_queries_have_packed_lists():
    q, k, entries, _ = layer_inputs(64)
    key_lists, lists = ints(LISTS).flip(0), ints(LISTS)
    pool = fmha.CompressedCache(entries, RATIO, indices=lists)
    wanted = fmha.flash_attn_with_kvcache(q, k, None, indices=key_lists, compressed=pool)
    q, k, key_lists, lists = (x.flatten(0, 1) for x in (q, k, key_lists, lists))
    offsets, pool = (ints([0, 2, 4]), ints([0, 48, 96])), replace(pool, indices=lists)
    out = fmha.flash_attn_varlen_func(
        q, k, None, *offsets, 2, 48, indices=key_lists, compressed=pool
    )
    assert torch.equal(out, wanted.flatten(0, 1))


@needs_gpu
def test_a_replay_reads_the_lengths_and_lists_of_the_moment():
    q, k, entries, sinks = layer_inputs(512)
    lengths, graph = ints([2, 2]), torch.cuda.CUDAGraph()
    pool = fmha.CompressedCache(entries, RATIO, indices=ints(LISTS).zero_())
    with torch.cuda.graph(graph):
        results = layer(q, k, lengths, pool, sinks)
    for now, lists in [([48, 19], LISTS), ([5, 44], LISTS[::-1])]:
        lengths.copy_(ints(now))
        pool.indices.copy_(ints(lists))
        graph.replay()
        assert_layer_matches(*results, q, k, now, entries, lists, sinks)
