"""The decode calls, whose V is transposed."""

import pytest
import torch

import fmha
from plain import assert_matches, random


def inputs(queries, keys):
    return random(2, 4, queries, 64), random(2, 2, keys, 64), random(2, 2, 64, keys)


@pytest.mark.parametrize(
    ("queries", "keys", "n_comp", "swa_len", "is_causal", "has_sink"),
    [
        (1, 1, 0, 0, False, False),
        (1, 131, 5, 0, True, False),
        (1, 131, 5, 9, False, True),
        (1, 131, 0, 1, False, False),
        (3, 20, 2, 4, True, True),
        (3, 20, 0, 0, False, False),
    ],
)
def test_against_plain(queries, keys, n_comp, swa_len, is_causal, has_sink):
    q, k, v = inputs(queries, keys)
    sink = random(2, 4, dtype=torch.float32) if has_sink else None
    arguments = (q, k, v, 0.2, n_comp, swa_len, is_causal, sink)
    out, lse = fmha.decode_with_lse(*arguments)
    assert torch.equal(fmha.decode(*arguments), out)
    for b in range(2):
        assert_matches(
            out[b].transpose(0, 1),
            lse[b],
            q[b].transpose(0, 1),
            k[b].transpose(0, 1),
            v[b].permute(2, 0, 1),
            softmax_scale=0.2,
            causal=is_causal,
            window_size=(swa_len - 1, -1),
            prefix=n_comp,
            sinks=sink[b] if has_sink else None,
        )


def test_zeros_are_a_sink_and_none_is_not():
    q, k, v = inputs(1, 1)
    q, v = torch.zeros_like(q), torch.ones_like(v)
    assert (fmha.decode(q, k, v, 1.0) == 1).all()
    assert (fmha.decode(q, k, v, 1.0, attn_sink=q.new_zeros(2, 4).float()) == 0.5).all()


@pytest.mark.parametrize("keys", [1, 13])
def test_the_start_of_a_longer_cache(keys):
    q, k, v = inputs(1, 40)
    k, v = k[:, :, :keys], v[..., :keys]
    out = fmha.decode(q, k, v, 0.125)
    assert out.is_contiguous()
    q, k, out = (x[1].transpose(0, 1) for x in (q, k, out))
    assert_matches(out, None, q, k, v[1].permute(2, 0, 1))
