"""scaled_dot_product_attention, against PyTorch's own in f64."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as theirs

from fmha import scaled_dot_product_attention as ours
from plain import DEVICE, random


def assert_agrees(q, k, v, attn_mask=None, **options):
    out = ours(q, k, v, attn_mask, **options)
    is_bias = attn_mask is not None and attn_mask.dtype != torch.bool
    mask = attn_mask.double() if is_bias else attn_mask
    wanted = theirs(q.double(), k.double(), v.double(), mask, **options)
    assert out.dtype == q.dtype
    torch.testing.assert_close(out.double(), wanted, rtol=0, atol=0.01 * wanted.abs().max().item())


@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ((), ()),
        ((3,), (3,)),
        ((2, 3), (2, 3)),
        ((2, 3), (1, 1)),
        ((1, 1), (2, 3)),
        ((2, 3, 2), (3, 2)),
    ],
)
def test_leading_axes_broadcast(queries, keys):
    assert_agrees(random(*queries, 5, 64), random(*keys, 9, 64), random(*keys, 9, 32))


@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
def test_causal_counts_from_the_first_key(queries, keys):
    q, k = random(2, 4, queries, 64), random(2, 2, keys, 64)
    assert_agrees(q, k, -k, is_causal=True, scale=0.3, enable_gqa=True)


@pytest.mark.parametrize(
    "shape", [(5, 9), (3, 1, 9), (2, 1, 1, 1, 9), (2, 3, 5, 1), (2, 2, 3, 5, 9)]
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
def test_masks_broadcast(shape, dtype):
    q, k, mask = random(2, 2, 3, 5, 64), random(2, 2, 3, 9, 64), random(*shape)
    assert_agrees(q, k, -k, mask > -0.5 if dtype == torch.bool else mask.to(dtype))


def test_any_width_and_any_view():
    q, k, v = random(2, 7, 3, 3, 20).permute(2, 0, 3, 1, 4)
    assert_agrees(q, k, v)
    q = random(1, 2, 5, 72)[..., 3:67]
    assert_agrees(q, random(1, 2, 64, 9).mT, random(1, 2, 9, 1))


def test_autocast():
    q = random(1, 2, 5, 64, dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = ours(q, q, q)
    assert torch.equal(out, ours(*[q.bfloat16()] * 3))


def test_refusals():
    q, k = random(1, 4, 5, 64), random(1, 2, 5, 64)
    with pytest.raises(ValueError, match=r"^key has 2 heads and query 4"):
        ours(q, k, k)
    with pytest.raises(TypeError, match=r"^query has type torch\.float32"):
        ours(q.float(), q, q)
    with pytest.raises(ValueError, match=r"^attn_mask has shape"):
        ours(q, q, q, random(5, 4) > 0)
    with pytest.raises(NotImplementedError, match=r"^dropout_p"):
        ours(q, q, q, dropout_p=0.1)
