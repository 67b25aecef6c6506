"""Times the host's part of an eager decode call, beside FlashAttention-3's if it is installed.

Calls are queued in short bursts on a tiny problem, so that the host never waits for the GPU.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import fmha

BURST, ROUNDS = 100, 30
Run = Callable[[], object]


def microseconds(runs: dict[str, Run]) -> dict[str, float]:
    """The median time of a call. Runs take turns, so that drift affects them all alike."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(BURST):
                run()
            samples[name].append((time.perf_counter() - start) / BURST * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q, new, k, v = (random(4, n, h, 128) for n, h in [(1, 32), (1, 8), (256, 8), (256, 8)])
    angles = random(256, 64)
    lengths = torch.full((4,), 200, dtype=torch.int32, device="cuda")
    table = torch.arange(64, dtype=torch.int32, device="cuda").view(4, 16)
    pools = (k.view(64, 16, 8, 128), v.view(64, 16, 8, 128))
    transposed = (q.transpose(1, 2), k.transpose(1, 2), v.permute(0, 2, 3, 1).contiguous())

    ours = partial(fmha.flash_attn_with_kvcache, cache_seqlens=lengths)
    runs: dict[str, Run] = {
        "fmha dense": partial(ours, q, k, v),
        "fmha paged": partial(ours, q, *pools, block_table=table),
        "fmha dense, appending": partial(ours, q, k, v, new, new),
        "fmha paged, appending": partial(ours, q, *pools, new, new, block_table=table),
        "fmha dense, with RoPE": partial(ours, q, k, v, new, new, angles, angles),
        "fmha append_to_cache": partial(
            fmha.append_to_cache, *pools, new[:, 0], new[:, 0], table[0, :4]
        ),
        "fmha decode": partial(fmha.decode, *transposed, 0.1),
    }
    try:
        from fa3_fwd_interface import flash_attn_with_kvcache

        theirs = partial(flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths)
        appending = partial(theirs, new, new)
        turning = partial(appending, rotary_cos=angles, rotary_sin=angles)
        for name, run in [
            ("dense", theirs),
            ("dense, appending", appending),
            ("dense, with RoPE", turning),
        ]:
            run()  # A build may lack a feature.
            runs[f"FA3 {name}"] = run
    except (ImportError, RuntimeError) as error:
        print(f"FA3: {error}")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: host time of a call")
    for name, cost in microseconds(runs).items():
        print(f"{name:24}{cost:6.1f} us")


if __name__ == "__main__":
    main()
