"""How a call is checked and timed."""

import math
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def microseconds(calls: Sequence[Callable[[], object]], repeats: int = 15) -> float:
    """The median time of one call, when all of `calls` are replayed as one CUDA graph."""
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times: list[float] = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay keeps the GPU busy while the host queues the timed one.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times)


def error(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    """The largest error of one query token against fp32, as a share of its largest output.

    `out` and `q` are [H, D]; `k` and `v` are [N, Hkv, D].
    """
    group = q.shape[0] // k.shape[1]
    q = q.float().view(k.shape[1], group, -1)
    weights = (torch.einsum("kgd,nkd->kgn", q, k.float()) / math.sqrt(q.shape[-1])).softmax(-1)
    want = torch.einsum("kgn,nkd->kgd", weights, v.float()).flatten(0, 1)
    return float(((out.float() - want).abs().max() / want.abs().max()).item())
