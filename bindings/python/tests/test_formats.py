"""DeepSeek's rows, scales for each token, and lists of slots."""

import pytest
import torch

import fmha
from plain import DEVICE, assert_batch_matches, assert_matches, ints, random

SLOTS = torch.tensor([4, 5, 0, 1, 2], device=DEVICE)


def quantised(rows, block):
    """The e4m3, the powers of two and the values of [..., dim] in blocks of columns."""
    blocks = rows.float().unflatten(-1, (-1, block))
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).clamp_min(1e-4).log2().ceil().exp2()
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    values = (codes.float() * scales).flatten(-2).bfloat16()
    return codes.flatten(-2).view(torch.uint8), scales[..., 0], values


def v4_cache(new):
    """Three pages of two tokens, each padded to a multiple of 576 bytes, and the rows' values."""
    pages = torch.zeros(3, 3 * 576, dtype=torch.uint8, device=DEVICE)
    cache = pages[:, : 2 * 584].view(3, 2, 1, 584)
    fmha.append_to_cache(cache, None, new, None, SLOTS)
    codes, scales, values = quantised(new[:, 0, :448], 64)
    rows, footer = pages[:, :1152].reshape(6, 576)[SLOTS], pages[:, 1152:1168].reshape(6, 8)[SLOTS]
    assert torch.equal(rows, torch.cat([codes, new[:, 0, 448:].view(torch.uint8)], dim=1))
    assert torch.equal(footer[:, :7].float(), scales.log2() + 127)
    return cache, torch.cat([values[:, None], new[..., 448:]], dim=2)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
def test_rows_of_656_bytes(dtype):
    new, q = random(5, 1, 576), random(1, 2, 4, 576)
    cache = torch.zeros(3, 2, 1, 656, dtype=torch.uint8, device=DEVICE)
    fmha.append_to_cache(cache.view(dtype), None, new[..., :512], None, SLOTS, k_pe=new[..., 512:])
    codes, scales, values = quantised(new[..., :512], 128)
    wanted = torch.cat([codes, scales.view(torch.uint8), new[..., 512:].view(torch.uint8)], dim=2)
    assert torch.equal(cache.flatten(0, 1)[SLOTS], wanted)

    out = fmha.flash_attn_with_kvcache(
        q[..., :512], cache.view(dtype), None, cache_seqlens=5, block_table=ints([[2, 0, 1]]),
        q_pe=q[..., 512:], causal=True,
    )  # fmt: skip
    keys = torch.cat([values, new[..., 512:]], dim=2)
    assert_matches(out[0], None, q[0], keys, values, causal=True)


def test_two_pools_of_584_bytes_through_slots():
    (window, recent), (pool, entries) = v4_cache(random(5, 1, 512)), v4_cache(random(5, 1, 512))
    q, sinks = random(1, 4, 512), random(4, dtype=torch.float32)
    second = fmha.CompressedCache(pool, slot_indices=ints([[4, 5, 0]]), index_lens=ints([1]))
    out, lse = fmha.flash_attn_varlen_func(
        q, window, None, ints([0, 1]), None, 1, 0, slot_indices=ints([[1, -1, 2, 6, 0]]),
        index_lens=ints([4]), compressed=second, sinks=sinks, return_softmax_lse=True,
    )  # fmt: skip
    keys = torch.cat([recent[3:], entries[:1]])
    assert_matches(out, lse, q, keys, keys, sinks=sinks)


def test_two_caches_through_slots_with_a_length_for_each_sequence():
    new, q, latent, pe = (
        random(5, 1, 576),
        random(2, 1, 4, 576),
        random(3, 2, 1, 512),
        random(3, 2, 1, 64),
    )
    fmha.append_to_cache(latent, None, new, None, SLOTS, k_pe_cache=pe)
    lists = SLOTS.int().expand(2, 1, 5).contiguous()
    out = fmha.flash_attn_with_kvcache(
        q, latent, None, k_pe=pe, slot_indices=lists, index_lens=ints([5, 2])
    )
    keys = new.expand(2, -1, -1, -1)
    assert_batch_matches(out, None, q, keys, keys[..., :512], [5, 2])


def test_an_append_finds_a_scale_for_each_token():
    q, new = random(2, 3, 4, 64), random(2, 2, 3, 2, 64) * random(2, 2, 3, 2, 1)
    cache = torch.zeros(2, 2, 8, 2, 64, dtype=torch.float8_e4m3fn, device=DEVICE)
    scales = torch.full((2, 2, 8, 2), torch.nan, device=DEVICE)
    out = fmha.flash_attn_with_kvcache(
        q, *cache, *new, cache_seqlens=0, k_token_descale=scales[0], v_token_descale=scales[1]
    )
    wanted = new.float().abs().amax(-1).double() / 448
    assert torch.equal(scales[:, :, :3], wanted.float())
    values = (cache.float() * scales[..., None]).bfloat16()[:, :, :3]
    assert ((values - new).abs() <= 30 * wanted[..., None]).all()
    assert_batch_matches(out, None, q, *values)
