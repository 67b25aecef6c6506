"""Keys sharded over processes, which talk through gloo and share one device."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from fmha import _launch, _native, distributed
from plain import DEVICE, attention, ints, random


def assert_close(found, wanted):
    """Each part is rounded to 16 bits before the merge, so the bound is twice a single call's."""
    (out, lse), (exact, exact_lse) = found, wanted
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=0.02 * exact.abs().max().item())
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=2e-3)


def check_decode(rank, ranks, wrap):
    """The first rank has no key, and the newest is not the last."""
    q, k, sinks = random(1, 3, 4, 64), random(1, 9 * ranks, 2, 64), random(4, dtype=torch.float32)
    cache, length = torch.stack([k, -k])[:, :, 9 * rank :][:, :, :9].clone(), min(6, 6 * rank)
    new = random(1, 3, 2, 64)
    out, lse = wrap(distributed.flash_attn_with_kvcache)(
        q, cache[0].clone(), cache[1].clone(), new, -new, cache_seqlens=ints([length]),
        newest_rank=1, causal=True, sinks=sinks, return_softmax_lse=True,
    )  # fmt: skip
    keys = torch.cat([*(k[0, 9 * other :][:6] for other in range(1, ranks)), new[0]])
    assert_close((out[0], lse[0]), attention(q[0], keys, -keys, causal=True, sinks=sinks))


def check_prompt(rank, ranks, wrap, causal, zigzag):
    q, k, sinks = random(2, 6 * ranks, 4, 64), random(2, 6 * ranks, 2, 64), random(4)
    chunks = torch.arange(6 * ranks, device=DEVICE).view(2 * ranks, 3)
    own = chunks[[rank, -1 - rank] if zigzag else [2 * rank, 2 * rank + 1]].flatten()
    out, lse = wrap(distributed.flash_attn_func)(
        q[:, own], k[:, own], -k[:, own], causal=causal, zigzag=zigzag, sinks=sinks, softcap=5.0,
        return_softmax_lse=True,
    )  # fmt: skip
    for b in range(2):
        exact, exact_lse = attention(q[b], k[b], -k[b], causal=causal, sinks=sinks, softcap=5.0)
        assert_close((out[b], lse[b]), (exact[own], exact_lse[:, own]))


def run(rank, ranks, store):
    if DEVICE.type == "cpu":
        _launch.gpus[DEVICE] = _native.Gpu.emulated()
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    check_decode(rank, ranks, lambda call: call)
    for causal, zigzag in [(False, False), (True, False), (True, True)]:
        check_prompt(rank, ranks, lambda call: call, causal, zigzag)
    if ranks == 2:
        compiled = torch.compile(backend="aot_eager", fullgraph=True)
        # PyTorch 2.11 crashes in any compiled all-gather of CUDA tensors over gloo.
        if DEVICE.type == "cpu":
            check_decode(rank, ranks, compiled)
        check_prompt(rank, ranks, compiled, causal=True, zigzag=True)
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_rank_gets_the_whole_result(ranks, tmp_path):
    torch.multiprocessing.spawn(run, (ranks, tmp_path / "store"), nprocs=ranks)


def test_what_goes_by_position_is_refused():
    q = random(1, 2, 2, 64)
    with pytest.raises(NotImplementedError, match=r"^window_size is not supported"):
        distributed.flash_attn_func(q, q, q, window_size=(1, 0))
