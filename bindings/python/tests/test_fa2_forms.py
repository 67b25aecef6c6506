"""The other forms that FlashAttention 2 takes its arguments in."""

import pytest
import torch

import fmha
from fmha import _native
from plain import assert_batch_matches, assert_matches, ints, random, rope_tables, rotated


def test_packed_calls_are_the_plain_ones():
    qkv, offsets = random(2, 9, 3, 2, 64), ints([0, 4, 18])
    q, k, v = qkv.unbind(2)
    wanted = fmha.flash_attn_func(q, k, v, causal=True)
    assert torch.equal(fmha.flash_attn_qkvpacked_func(qkv, 0.0, None, True), wanted)
    assert torch.equal(fmha.flash_attn_kvpacked_func(q, qkv[:, :, 1:], causal=True), wanted)

    flat, lengths = qkv.flatten(0, 1), (offsets, offsets, 14, 14)
    wanted = fmha.flash_attn_varlen_func(*flat.unbind(1), *lengths)
    assert torch.equal(fmha.flash_attn_varlen_qkvpacked_func(flat, offsets, 14), wanted)
    assert torch.equal(
        fmha.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], *lengths), wanted
    )


@pytest.mark.parametrize("dim", [59, 64, 100])
def test_any_head_dim_with_attention_probabilities(dim):
    q, k, v = random(2, 5, 4, dim), random(2, 20, 2, dim), random(2, 20, 2, dim)
    out, lse, probabilities = fmha.flash_attn_func(q, k, v, return_attn_probs=True)
    assert_batch_matches(out, lse, q, k, v)
    assert probabilities.numel() == 0
    out, lse, _ = fmha.flash_attn_varlen_func(
        q[0], k[0], v[0], ints([0, 5]), ints([0, 20]), 5, 20, return_attn_probs=True
    )
    assert_matches(out, lse, q[0], k[0], v[0])


@pytest.mark.parametrize("window", [torch.tensor([3, 1]), [3, 1], tuple(torch.tensor([3, 1]))])
def test_a_window_in_any_form(window):
    q, k = random(2, 1, 9, 2, 64)
    wanted = fmha.flash_attn_func(q, k, -k, window_size=(3, 1))
    assert torch.equal(fmha.flash_attn_func(q, k, -k, window_size=window), wanted)


def test_gaps_in_a_last_axis_and_spare_rows_of_a_cache():
    q, k = random(2, 1, 4, 128)[..., ::2], random(5, 20, 2, 64)
    lengths, slopes = ints([7, 0, 20, 0])[::2], torch.rand(4, device=q.device)
    arguments = (None, None, None, None, lengths, None, None, None, None, False, (-2, -2), 0.0)
    out, lse = fmha.flash_attn_with_kvcache(
        q, k, -k, *arguments, True, slopes.expand(2, 4), 0, True
    )
    assert_batch_matches(out, lse, q, k, -k, [7, 20], alibi_slopes=slopes)


@pytest.mark.parametrize(
    ("queries", "new", "causal", "dim"),
    [(1, 1, False, 64), (3, 3, True, 64), (3, 3, False, 64), (4, 2, True, 64), (2, 2, True, 59)],
)
@pytest.mark.parametrize("form", ["dense", "padded", "paged"])
def test_rotary(form, queries, new, causal, dim):
    interleaved, starts, pads = form != "padded", [11, 5], [2, 4] if form == "padded" else [0, 0]
    q, k, v = random(2, queries, 4, dim), random(2, new, 2, dim), random(2, new, 2, dim)
    cache, (cos, sin), before = random(2, 2, 16, 2, dim), rope_tables(16, 16), q.clone()
    wanted = cache.clone()
    where = {"dense": {}, "padded": {"cache_leftpad": ints(pads)}}
    where["paged"] = {"block_table": ints([[0, 1], [2, 3]])}
    given = cache.view(2, 4, 8, 2, dim) if form == "paged" else cache
    out = fmha.flash_attn_with_kvcache(
        q, *given, k, v, cos, sin, ints(starts), causal=causal, rotary_interleaved=interleaved,
        **where[form],
    )  # fmt: skip
    assert torch.equal(q, before)
    for b, (start, pad) in enumerate(zip(starts, pads, strict=True)):
        turned = rotated(k[b], cos, sin, start + torch.arange(new), interleaved)
        wanted[:, b, start : start + new] = torch.stack([turned, v[b]])
        turned = rotated(q[b], cos, sin, start + causal * torch.arange(queries), interleaved)
        assert_matches(out[b], None, turned, *cache[:, b, pad : start + new], causal=causal)
    assert torch.equal(cache, wanted)


def test_a_decode_step_is_two_launches_and_no_operator(monkeypatch):
    q, new, cache = random(2, 1, 4, 64), random(2, 1, 2, 64), random(2, 2, 16, 2, 64).unbind()
    tables, lengths, launches = rope_tables(16, 16), ints([3, 9]), []
    for name in ("append", "attention"):
        monkeypatch.setattr(_native, name, lambda *_, name=name: launches.append(name))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fmha.flash_attn_with_kvcache(q, *cache, new, new, *tables, lengths)
    views = {
        "flatten",
        "view_as",
        "empty_like",
        "view",
        "reshape",
        "new_empty",
        "empty",
        "_reshape_alias",
    }
    assert launches == ["append", "attention"]
    assert {event.name.removeprefix("aten::") for event in profile.events()} <= views
