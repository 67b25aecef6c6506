"""flash_attn_with_kvcache and append_to_cache."""

import pytest
import torch

import fmha
from plain import assert_batch_matches, ints, random


def gathered(pool, table):
    return pool[table].flatten(1, 2)


@pytest.mark.parametrize("splits", [0, 3])
def test_lengths_hide_the_rest_of_the_cache(splits):
    q, k, v = random(3, 1, 4, 64), random(3, 200, 2, 64), random(3, 200, 2, 64)
    lengths = [200, 0, 77]
    for b, length in enumerate(lengths):
        k[b, length:] = v[b, length:] = torch.nan
    out, lse = fmha.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=ints(lengths), num_splits=splits, return_softmax_lse=True
    )
    assert_batch_matches(out, lse, q, k, v, lengths)


@pytest.mark.parametrize("length", [None, 13])
@pytest.mark.parametrize("name", ["block_table", "page_table"])
def test_one_length_for_all_over_pages(name, length):
    q, k, v = random(2, 1, 4, 64), random(6, 7, 2, 64), random(6, 7, 2, 64)
    table = ints([[5, 0, 2, -1], [1, 4, 3, -1]])[:, :3]
    out = fmha.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, **{name: table})
    assert_batch_matches(out, None, q, gathered(k, table), gathered(v, table), [length] * 2)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("form", ["dense", "paged", "indexed"])
def test_append(form, tokens):
    shape, table, where = {
        "dense": ((2, 32), ints([[0], [1]]), dict),
        "paged": ((5, 16), ints([[4, 1], [0, 3]]), lambda: {"block_table": table}),
        "indexed": ((3, 32), ints([[2], [0]]), lambda: {"cache_batch_idx": ints([2, 0])}),
    }[form]
    pool = random(shape[0], 2, shape[1], 2, 64)  # K and V take turns in one storage.
    q, k, v = random(2, tokens, 8, 64).split([4, 2, 2], dim=2)
    before = [15, 0]
    wanted = pool.clone()
    for b, start in enumerate(before):
        for token in range(tokens):
            page, offset = divmod(start + token, shape[1])
            wanted[table[b, page], :, offset] = torch.stack([k[b, token], v[b, token]])

    lengths = ints(before)
    out = fmha.flash_attn_with_kvcache(
        q, *pool.unbind(1), k, v, cache_seqlens=lengths, causal=True, **where()
    )
    assert torch.equal(pool, wanted)
    assert lengths.tolist() == before
    keys, values = (gathered(x, table) for x in wanted.unbind(1))
    assert_batch_matches(out, None, q, keys, values, [n + tokens for n in before], causal=True)


@pytest.mark.parametrize(
    ("lengths", "table"),
    [([8, -1], None), ([8, 2], [[0], [-1]]), ([1, 1], [[2], [2**29]]), ([1, 1], [[-(2**29)], [9]])],
)
def test_a_token_with_no_room_writes_nothing_and_gives_nan(lengths, table):
    q, new, cache = random(2, 1, 4, 64), random(2, 1, 2, 64), random(2, 2, 8, 2, 64)
    before = cache.clone()
    out = fmha.flash_attn_with_kvcache(
        q, *cache, new, new, cache_seqlens=ints(lengths), block_table=table and ints(table)
    )
    assert torch.equal(cache, before) and out.isnan().all()


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_full_cache_is_refused_or_spoils_only_its_sequence(tokens):
    q, new, cache = random(2, tokens, 4, 64), random(2, tokens, 2, 64), random(2, 2, 64, 2, 64)
    before = cache.clone()
    with pytest.raises(ValueError, match=f"cache_seqlens is 64, .* k adds {tokens}"):
        fmha.flash_attn_with_kvcache(q, *cache, new, new, cache_seqlens=64)
    assert torch.equal(cache, before)

    out, lse = fmha.flash_attn_with_kvcache(
        q, *cache, new, new, cache_seqlens=ints([64, 5]), return_softmax_lse=True
    )
    assert out[0].isnan().all() and lse[0].isnan().all()
    assert_batch_matches(out[1:], lse[1:], q[1:], *cache[:, 1:], [5 + tokens])


def test_append_to_pages_with_heads_first():
    k_cache, v_cache = random(3, 2, 4, 64).transpose(1, 2), random(3, 2, 4, 32).transpose(1, 2)
    k, v = random(3, 2, 64), random(3, 2, 32)
    wanted_k, wanted_v = k_cache.clone(), v_cache.clone()
    for wanted, new in [(wanted_k, k), (wanted_v, v)]:
        wanted[2, 1], wanted[0, 3] = new[0], new[2]
    fmha.append_to_cache(k_cache, v_cache, k, v, ints([9, -1, 3]))
    assert torch.equal(k_cache, wanted_k) and torch.equal(v_cache, wanted_v)
