"""Attention in plain PyTorch, and the inputs and comparisons that the tests share."""

import pytest
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
needs_hopper = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def attention(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    sinks=None,
    attention_chunk=0,
    prefix=0,
    bias=0,
):
    """One sequence, [tokens, heads, dim], in f64. The LSE is [heads, queries]."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(group, dim=1) for x in (k, v))
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + bias
    key = torch.arange(len(k), device=q.device)
    position = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * (position - key).abs()

    left, right = window_size
    hidden = (key > position) & causal
    hidden |= (key < position - left) & (left >= 0) & (key >= prefix)
    hidden |= (key > position + right) & (right >= 0)
    if attention_chunk:
        hidden |= key // attention_chunk != position // attention_chunk
    scores = scores.masked_fill(hidden, -torch.inf)

    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double()[:, None])
    weights = (scores - lse[..., None]).exp().nan_to_num()
    return torch.einsum("hqk,khd->qhd", weights, v), lse


def assert_matches(out, lse, q, k, v, **options):
    """Holds one sequence's results to the bounds of docs/semantics.md."""
    wanted, wanted_lse = attention(q, k, v, **options)
    assert out.dtype == q.dtype
    share = 0.01 if q.dtype == torch.bfloat16 else 0.003
    largest = wanted.abs().max().item() if wanted.numel() else 0
    torch.testing.assert_close(out.double(), wanted, rtol=0, atol=share * largest)
    if lse is not None:
        assert lse.dtype == torch.float32
        rtol = 1e-3 if options.get("softcap") else 1e-5
        torch.testing.assert_close(lse.double(), wanted_lse, rtol=rtol, atol=2e-3)


def assert_batch_matches(out, lse, q, k, v, lengths=None, **options):
    for b in range(len(q)):
        keys = slice(None if lengths is None else lengths[b])
        row_lse = None if lse is None else lse[b]
        assert_matches(out[b], row_lse, q[b], k[b][keys], v[b][keys], **options)


def rotated(rows, cos, sin, positions, interleaved, first=0):
    """RoPE on [tokens, heads, dim], from column `first` on."""
    c, s = (table[positions].float()[:, None] for table in (cos, sin))
    pairs, out = cos.shape[1], rows.float().clone()
    columns = torch.arange(first, first + 2 * pairs, device=rows.device)
    x_at, y_at = (columns[::2], columns[1::2]) if interleaved else columns.chunk(2)
    x, y = out[..., x_at], out[..., y_at]
    out[..., x_at], out[..., y_at] = x * c - y * s, x * s + y * c
    return out.to(rows.dtype)


def rope_tables(positions, pairs):
    angles = random(positions, pairs, dtype=torch.float32)
    return angles.cos().bfloat16(), angles.sin().bfloat16()
