"""Times other attention libraries on the benchmark shapes, and prints one JSON line per result.

Each call is captured in a CUDA graph and replayed. Decode rotates over enough copies of the cache
that none is still in L2. Each result is compared with fp32 before it is timed.
"""

import argparse
import itertools
import json
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from libraries import PEERS, decoder, prefiller
from measure import error, microseconds
from shapes import DEFAULT_FILE, DecodeShape, PrefillShape, decode_shapes, prefill_shapes

ROTATED_BYTES = 400e6
CALLS_PER_GRAPH = 8

Figures = dict[str, float]
Shape = TypeVar("Shape", DecodeShape, PrefillShape)


def randn(*shape: int) -> Tensor:
    """Normal bf16 values on the GPU."""
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def time_decode(peer: str, shape: DecodeShape, timed: bool) -> Figures:
    """Runs `peer` on a decode shape, and measures it if `timed`."""
    lengths = shape.lengths
    library = decoder(peer, shape)
    q = randn(shape.batch, 1, shape.heads, shape.dim)
    cache = partial(randn, shape.batch, max(lengths), shape.kv_heads, shape.dim)
    copies = max(2, math.ceil(ROTATED_BYTES / shape.cache_bytes)) if timed else 1
    caches = [(cache(), cache()) for _ in range(copies)]

    out = library.attend(q, *caches[0])[-1].view(shape.heads, -1)
    keys, values = (library.last_sequence(x)[: lengths[-1]] for x in caches[0])
    wrong = error(out, q[-1, 0], keys, values)
    if not timed:
        return {}
    calls = [partial(library.attend, q, k, v) for k, v in caches]
    us = microseconds(calls * math.ceil(CALLS_PER_GRAPH / len(calls)))
    bandwidth = shape.cache_bytes / us / 1e6
    return {"us": round(us, 2), "TB/s": round(bandwidth, 3), "error": round(wrong, 4)}


def time_prefill(peer: str, shape: PrefillShape, timed: bool) -> Figures:
    """Runs `peer` on a prefill shape, and measures it if `timed`."""
    q, k, v = (
        randn(shape.batch, shape.len, heads, shape.dim)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    )
    attend = partial(prefiller(peer, shape.causal), q, k, v)
    wrong = error(attend()[-1, -1], q[-1, -1], k[-1], v[-1])
    if not timed:
        return {}
    us = microseconds([attend] * 3, repeats=7)
    return {"us": round(us, 1), "TFLOP/s": round(shape.flops / us / 1e6), "error": round(wrong, 4)}


def print_results(
    time: Callable[[str, Shape, bool], Figures],
    shapes: Sequence[Shape],
    peers: Sequence[str],
    timed: bool,
) -> None:
    """Prints a line for every peer on every shape."""
    for shape, peer in itertools.product(shapes, peers):
        line: dict[str, object] = {"shape": shape.name, "peer": peer}
        try:
            line.update(time(peer, shape, timed))
        except Exception as failure:  # Peers refuse shapes in many ways; the others still count.
            line["failed"] = repr(failure)[:120]
        print(json.dumps(line), flush=True)
        torch.cuda.empty_cache()


def main() -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", choices=["decode", "prefill"])
    parser.add_argument("peers", nargs="+", choices=PEERS)
    parser.add_argument(
        "--shapes",
        type=Path,
        default=os.environ.get("SHAPES", DEFAULT_FILE),
        help="the shapes file (default: $SHAPES, or shapes.json beside this script)",
    )
    parser.add_argument(
        "--compile-only",
        action="store_true",
        help="call each peer once, untimed, so that several can compile side by side",
    )
    args = parser.parse_args()
    timed = not args.compile_only
    if args.phase == "decode":
        print_results(time_decode, decode_shapes(args.shapes), args.peers, timed)
    else:
        print_results(time_prefill, prefill_shapes(args.shapes), args.peers, timed)


if __name__ == "__main__":
    main()
