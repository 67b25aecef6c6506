"""To a model that reads it, fmha's mask is eager attention's."""

import pytest
import torch
from transformers import masking_utils

from fmha.transformers._attention import attention
from fmha.transformers._mask import make_mask
from plain import DEVICE, assert_matches, ints, random

PADDED = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]], dtype=torch.bool, device=DEVICE)
BIDIRECTIONAL = {"mask_function": masking_utils.bidirectional_mask_function}
CASES = {
    "prompt": {},
    "static prompt": {"q_length": 4},
    "one query": {"q_length": 1, "q_offset": 5},
    "last queries": {"q_length": 3, "q_offset": 3},
    "padded": {"attention_mask": PADDED},
    "one padded query": {"q_length": 1, "q_offset": 5, "attention_mask": PADDED},
    "window": {
        "mask_function": masking_utils.sliding_window_causal_mask_function(2),
        "local_size": 2,
    },
    "bidirectional": BIDIRECTIONAL,
    "padded bidirectional": BIDIRECTIONAL | {"attention_mask": PADDED},
    "bidirectional window": {
        "mask_function": masking_utils.sliding_window_bidirectional_mask_function(1),
        "local_size": 1,
    },
    "padded window over a cache": {
        "mask_function": masking_utils.sliding_window_causal_mask_function(3),
        "attention_mask": torch.cat([PADDED, PADDED[:, 2:]], dim=1)[:, :8],
        **{"q_length": 2, "q_offset": 6, "kv_offset": 3},
    },
    "queries past the keys": {"q_length": 4, "q_offset": 4},
    "chunks": {"mask_function": masking_utils.chunked_causal_mask_function(4, ints([0, 1]))},
}
COMMON = {"batch_size": 2, "q_length": 6, "kv_length": 6, "dtype": torch.bfloat16, "device": DEVICE}


@pytest.mark.parametrize("case", CASES)
def test_it_reads_as_the_eager_mask(case):
    arguments = COMMON | CASES[case]
    ours, eager = make_mask(**arguments), masking_utils.eager_mask(**arguments)
    assert (ours.shape, ours.dtype, ours.device) == (eager.shape, eager.dtype, eager.device)
    assert torch.equal(torch.cat([ours, ours]), torch.cat([eager, eager]))


@pytest.mark.parametrize("case", CASES)
def test_attention_hides_what_the_eager_mask_does(case):
    arguments = COMMON | CASES[case]
    q, k = random(2, 2, arguments["q_length"], 64), random(2, 2, 6, 64)
    out, _ = attention(None, q, k, -k, make_mask(**arguments))
    bias = torch.where(masking_utils.eager_mask(**arguments) < 0, -torch.inf, 0)
    for b, (q_b, k_b) in enumerate(zip(q.transpose(1, 2), k.transpose(1, 2), strict=True)):
        assert_matches(out[b], None, q_b, k_b, -k_b, bias=bias[b])


def test_it_is_none_where_the_eager_mask_is():
    arguments = COMMON | BIDIRECTIONAL | {"allow_is_bidirectional_skip": True}
    assert masking_utils.eager_mask(**arguments) is None
    assert make_mask(**arguments) is None


@pytest.mark.parametrize("case", ["prompt", "padded"])
def test_moving_it_does_not_write_it_out(case):
    mask = make_mask(**COMMON | CASES[case])
    assert mask.contiguous().to(DEVICE, non_blocking=False) is mask
    moved = mask.to("meta")
    assert (moved.device.type, moved.shape) == ("meta", mask.shape)
    assert mask.written is None and moved.written is None


def test_a_change_in_place_counts():
    mask = make_mask(**COMMON | {"batch_size": 1})
    mask[..., :3] = 0
    q, k = random(2, 1, 2, 6, 64)
    out, _ = attention(None, q, k, -k, mask)
    bias = torch.full((6, 6), -torch.inf, device=DEVICE).triu(1)
    bias[:, :3] = 0
    q, k = q[0].transpose(0, 1), k[0].transpose(0, 1)
    assert_matches(out[0], None, q, k, -k, bias=bias)


def test_a_causal_mask_of_another_shape_is_refused():
    q, k = random(2, 2, 3, 64), random(2, 2, 6, 64)
    with pytest.raises(ValueError, match=r"^attention_mask has shape \[2, 1, 6, 6\]"):
        attention(None, q, k, k, make_mask(**COMMON))
