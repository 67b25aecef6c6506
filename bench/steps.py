"""Times RoPE, append and decode together, beside the best way that each peer does all three."""

import math
import sys
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from libraries import Libraries
from model_calls import keys_and_values, shuffled, starts
from runner import Case, argument_parser, execute, exit_status
from shapes import Shape, read_shapes
from timing import DEVICE, Call, Calls, Race, ints, randn

PEERS = ("fa3", "fa3-paged", "fa2-cache", "flashinfer")


class Step(NamedTuple):
    """A new token for each sequence, before RoPE, which pairs a column of each half."""

    q: Tensor
    k: Tensor
    v: Tensor
    # The tokens that each sequence has already.
    cached: Tensor
    cos: Tensor
    sin: Tensor


def race(shape: Shape, libraries: Libraries) -> Race:
    """Every call writes the same slots, so it can be repeated."""
    positions, pairs = (torch.arange(n, device=DEVICE) for n in (_room(shape), shape.dim // 2))
    angles = positions[:, None] * 10000 ** (-2 * pairs / shape.dim)
    step = Step(
        randn(shape.batch, 1, shape.heads, shape.dim),
        *keys_and_values(shape, shape.batch, 1),
        ints(shape.keys) - 1,
        angles.cos().bfloat16(),
        angles.sin().bfloat16(),
    )
    copies = [_calls(shape, step, libraries) for _ in range(shape.copies)]
    return Race(step.q, copies * shape.passes)


def _room(shape: Shape) -> int:
    assert shape.page
    return math.ceil(max(shape.keys) / shape.page) * shape.page


def _calls(shape: Shape, step: Step, libraries: Libraries) -> Calls:
    dense = keys_and_values(shape, shape.batch, _room(shape))
    pages = [x.view(-1, shape.page, *x.shape[2:]) for x in dense]
    order = torch.randperm(len(pages[0]), device=DEVICE)
    pools, table = [shuffled(x, order) for x in pages], order.int().view(shape.batch, -1)

    def fused(library: ModuleType, *caches: Tensor, **paging: Tensor) -> Tensor:
        rope = {"rotary_cos": step.cos, "rotary_sin": step.sin, "rotary_interleaved": False}
        return library.flash_attn_with_kvcache(
            step.q, *caches, step.k, step.v, cache_seqlens=step.cached, **rope, **paging
        )

    calls = libraries.ours(lambda fmha: fused(fmha, *pools, block_table=table))
    for name in ("fa3", "fa2-cache"):
        if peer := libraries.peers.get(name):
            calls[name] = partial(fused, peer, *dense)
    if paged := libraries.peers.get("fa3-paged"):
        calls["fa3-paged"] = partial(fused, paged, *pools, page_table=table)
    if flashinfer := libraries.peers.get("flashinfer"):
        calls["flashinfer"] = _lazily(partial(_flashinfer, flashinfer, shape, step, pools, table))
    return calls


def _lazily(make: "partial[Call]") -> Call:
    """Makes a call at its first use, so that a refusal counts against its library alone."""
    made = cache(make)
    return lambda: made()()


def _flashinfer(
    flashinfer: ModuleType, shape: Shape, step: Step, pools: list[Tensor], table: Tensor
) -> Call:
    """Three launches. Its plan is not timed, since a server makes one for all its layers."""
    assert shape.page
    counts = [math.ceil(keys / shape.page) for keys in shape.keys]
    pages = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
    offsets, last_lens = starts(counts), step.cached % shape.page + 1
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True)
    sizes = (shape.heads, shape.kv_heads, shape.dim, shape.page)
    decode.plan(offsets, pages, last_lens, *sizes, q_data_type=torch.bfloat16)
    angles, sequences = torch.cat([step.cos, step.sin], -1).float(), ints(range(shape.batch))

    def call() -> Tensor:
        q, k = flashinfer.apply_rope_with_cos_sin_cache(
            step.cached, step.q.flatten(1), step.k.flatten(1), shape.dim, angles
        )
        new = (k.view_as(step.v[:, 0]), step.v[:, 0], sequences, step.cached)
        flashinfer.append_paged_kv_cache(*new, tuple(pools), pages, offsets, last_lens)
        return decode.run(q.view_as(step.q[:, 0]), tuple(pools))

    return call


@cache
def _workspace() -> Tensor:
    return torch.zeros(1 << 30, device=DEVICE, dtype=torch.uint8)


def main() -> int:
    """Runs the command line."""
    parser = argument_parser(__doc__, PEERS)
    shapes = [x for x in read_shapes(Path(__file__).with_name("models.json")) if x.kind == "decode"]
    cases = [Case(x.name, "step", partial(race, x), x.describe()) for x in shapes]
    return exit_status(execute(parser, parser.parse_args(), cases, PEERS))


if __name__ == "__main__":
    sys.exit(main())
