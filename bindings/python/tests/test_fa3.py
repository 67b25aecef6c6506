"""FlashAttention 3's calls, as vLLM and SGLang make them."""

import pytest
import torch

import fmha
from fmha import fa3
from plain import (
    assert_batch_matches,
    assert_matches,
    attention,
    ints,
    random,
    rope_tables,
    rotated,
)

TABLE, LENGTHS, OFFSETS = ints([[3, 0], [1, 2]]), [13, 6], [0, 1, 5]


def assert_packed_matches(out, lse, q, k, v, **options):
    """For sequences with those queries, pages and lengths."""
    for b, length in enumerate(LENGTHS):
        own, keys = slice(*OFFSETS[b : b + 2]), [x[TABLE[b]].flatten(0, 1)[:length] for x in (k, v)]
        assert_matches(out[own], lse[:, own], q[own], *keys, **options)


@pytest.mark.parametrize("num_splits", [0, 1, 32])
def test_vllm(num_splits):
    q, (k, v), sinks = random(5, 4, 64), random(2, 4, 8, 2, 64), random(4)
    room, ones = random(7, 4, 64), torch.ones(1, device=q.device).expand(2, 2)
    metadata = fa3.get_scheduler_metadata(2, 4, 13, 4, 2, 64, ints(LENGTHS))
    out, lse = fa3.flash_attn_varlen_func(
        q=q, k=k, v=v, out=room[:5], cu_seqlens_q=ints(OFFSETS), max_seqlen_q=4,
        seqused_k=ints(LENGTHS), max_seqlen_k=13, softmax_scale=0.2, causal=True, alibi_slopes=None,
        window_size=[7, 0], block_table=TABLE, softcap=0, scheduler_metadata=metadata, fa_version=3,
        q_descale=ones, k_descale=ones, v_descale=ones, num_splits=num_splits, s_aux=sinks,
        return_softmax_lse=True, sm_margin=1,
    )  # fmt: skip
    assert out.data_ptr() == room.data_ptr() and lse.is_contiguous()
    assert_packed_matches(out, lse, q, k, v, softmax_scale=0.2, window_size=(7, 0), sinks=sinks)


def test_sglang_with_a_descale_for_each_sequence():
    q, pool = random(5, 4, 64), random(2, 4, 8, 2, 64, dtype=torch.float8_e4m3fn)
    descale = torch.tensor([[1.0, 0.5], [0.25, 2.0]], device=q.device)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q=q, k_cache=pool[0], v_cache=pool[1], page_table=TABLE, cache_seqlens=ints(LENGTHS),
        cu_seqlens_q=ints(OFFSETS), cu_seqlens_k_new=ints([0, 13, 19]), max_seqlen_q=4, causal=True,
        k_descale=descale, v_descale=descale, return_softmax_lse=True, sinks=None, ver=3,
    )  # fmt: skip
    scaled = pool.float() * descale[[0, 1, 1, 0]][:, None, :, None]
    assert_packed_matches(out, lse, q, *scaled, causal=True)


def test_packed_keys_with_some_of_them_used():
    q, k = random(5, 2, 64), random(30, 2, 64)
    out, lse = fa3.flash_attn_varlen_func(
        q,
        k,
        -k,
        ints(OFFSETS),
        ints([0, 20, 30]),
        4,
        20,
        None,
        ints(LENGTHS),
        return_attn_probs=True,
    )
    assert_matches(out[1:], lse[:, 1:], q[1:], k[20:26], -k[20:26])


def test_qv():
    q, k = random(5, 8, 576), random(4, 8, 1, 576)
    out, lse = fa3.flash_attn_varlen_func(
        q[..., 512:], k[..., 512:].contiguous(), k[..., :512], ints(OFFSETS), q_v=q[..., :512],
        seqused_k=ints(LENGTHS), block_table=TABLE, causal=True, return_softmax_lse=True,
    )  # fmt: skip
    assert_packed_matches(out, lse, q, k, k[..., :512], causal=True)


@pytest.mark.parametrize("shares_offsets", [True, False])
@pytest.mark.parametrize("is_latent", [False, True])
def test_a_packed_append_with_rotary(is_latent, shares_offsets):
    dim, first = (576, 512) if is_latent else (64, 0)
    q, new, cache = random(5, 4, dim), random(5, 1, dim), random(4, 8, 1, dim)
    (cos, sin), offsets, v_cache = rope_tables(30, 32), ints(OFFSETS), -cache
    if is_latent:
        tensors = [x[..., part] for x in (q, cache, new) for part in (slice(512, 576), slice(512))]
        tensors = (tensors[0], *tensors[2:], tensors[1])
    else:
        tensors = (q, cache, v_cache, new, -new, None)
    out, lse = fa3.flash_attn_with_kvcache(
        *tensors, cos, sin, ints([12, 2]), page_table=TABLE, cu_seqlens_q=offsets, causal=True,
        cu_seqlens_k_new=offsets if shares_offsets else offsets.clone(),
        rotary_seqlens=ints([20, 7]), return_softmax_lse=True,
    )  # fmt: skip
    positions = torch.tensor([20, 7, 8, 9, 10])
    written = cache.flatten(0, 1)[[4, 10, 11, 12, 13]]
    assert torch.equal(written, rotated(new, cos, sin, positions, True, first))
    values = cache[..., :512] if is_latent else v_cache
    turned = rotated(q, cos, sin, positions, True, first)
    assert_packed_matches(out, lse, turned, cache, values, causal=True)


def test_all_heads_along_one_axis():
    qkv = random(2, 7, 8, 64)
    out, lse = fa3.flash_attn_qkvpacked_func(qkv, None, True, num_heads_q=4, return_attn_probs=True)
    assert_batch_matches(out, lse, *qkv.split([4, 2, 2], dim=2), causal=True)


def test_every_merge_gives_the_whole():
    q, k = random(1, 3, 4, 64), random(1, 40, 2, 64)
    parts = [fmha.flash_attn_func(q, x, -x, return_softmax_lse=True) for x in k.chunk(20, dim=1)]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    wanted, wanted_lse = attention(q[0], k[0], -k[0])

    def check(out, lse):
        torch.testing.assert_close(out.double(), wanted, rtol=0, atol=0.02 * wanted.abs().max())
        torch.testing.assert_close(lse.double(), wanted_lse, rtol=0, atol=2e-3)

    for by_token in (lses.mT, lses.mT.contiguous()):
        out, lse = fa3.flash_attn_combine(outs.float(), by_token, out_dtype=torch.bfloat16)
        check(out[0], lse[0].T)
    (a, a_lse), (b, b_lse) = (
        fmha.merge_states(outs[half, 0], lses[half, 0]) for half in (slice(5), slice(5, None))
    )
    out, lse = fa3.merge_state_v2(a, a_lse.T.contiguous(), b, b_lse.T.contiguous())
    check(out, lse.T)
    lse = torch.empty_like(a_lse)
    fa3.merge_attn_states(a, a, a_lse, b, b_lse, lse)
    check(a, lse)


@pytest.mark.parametrize(("name", "value"), [("seqused_q", ints([1])), ("cp_world_size", 2)])
def test_what_would_change_the_result_is_refused(name, value):
    q, offsets = random(1, 2, 64), ints([0, 1])
    with pytest.raises(NotImplementedError, match=f"^{name} is not supported"):
        fa3.flash_attn_varlen_func(q, q, q, offsets, offsets, **{name: value})
