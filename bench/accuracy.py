"""Measures the error of each mode against f64, and prints a JSON line for each input and mode.

`rms` is the norm of the error over that of the output, and `max` is the largest error over the
largest output. Both include the rounding of the input to e4m3, and the `kernel_` ones do not.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from accuracy_modes import Fmha, Tensors, exact, fa3, quantised
from results import Figures

FACTORS = [1, 10, 30, 100, 300, 1000, 3000]
# The standard deviation of the scores in each kind of generated input.
SPREADS = {"random": 1, "peaked": 6}
GENERATED_QUERIES = 512
JOBS = 8


@dataclass(frozen=True)
class Mode:
    """One way to compute attention."""

    name: str
    attend: Callable[[Tensors], Tensors]
    # Which of Q, K and V it is given in e4m3.
    e4m3: str = ""
    factor: float | None = None
    per_token: bool = False


def all_modes(args: argparse.Namespace) -> list[Mode]:
    """The modes that the command line asks for."""
    ours = partial(Fmha, args.fmha, args.device)
    return [
        Mode("bf16", ours()),
        Mode("cache", ours(), "kv"),
        Mode("token-cache", ours(), "kv", per_token=True),
        Mode("fp8", ours(), "qkv"),
        *([Mode("fa3", fa3, "qkv")] if args.fa3 else []),
        Mode("sage", ours(["--sage"])),
        *(Mode("skip", ours([f"--skip-softmax={x}"]), factor=x) for x in args.factors),
    ]


def generated() -> Iterator[tuple[str, Tensors]]:
    """Normal values in two heads, by name."""
    torch.manual_seed(0)
    for kind, dim, keys in itertools.product(SPREADS, (128, 256), (1024, 16384)):
        q = SPREADS[kind] * torch.randn(1, GENERATED_QUERIES, 2, dim)
        k, v = (torch.randn(1, keys, 2, dim).bfloat16() for _ in range(2))
        yield f"{kind}-d{dim}-{keys // 1024}k", {"q": q.bfloat16(), "k": k, "v": v}


def with_outliers() -> Tensors:
    """Normal values, but four channels of Q are near 150 and the same four of K near 400."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, tokens, 2, 128) for tokens in (GENERATED_QUERIES, 1024, 1024))
    q[..., :4] += 150
    k[..., :4] += 400
    return {"q": q.bfloat16(), "k": k.bfloat16(), "v": v.bfloat16()}


def last_tokens(tensors: Tensors, queries: int | None, keys: int | None) -> Tensors:
    """The last queries and keys. There are no more queries than keys, so that each sees some."""
    keys = min(keys or tensors["k"].shape[1], tensors["k"].shape[1])
    counts = {"q": min(queries or keys, keys), "k": keys, "v": keys}
    return {name: tensors[name][:, -count:].contiguous() for name, count in counts.items()}


def errors(out: Tensor, want: Tensor, prefix: str = "") -> Figures:
    """The two measures of error."""
    error = out.double() - want
    shares = {"rms": error.norm() / want.norm(), "max": error.abs().max() / want.abs().max()}
    return {prefix + key: round(float(share), 6) for key, share in shares.items()}


def measure(tensors: Tensors, want: Tensor, mode: Mode) -> Figures:
    """The figures of one mode, or why it failed."""
    figures: Figures = {"mode": mode.name}
    if mode.factor is not None:
        figures["factor"] = mode.factor
    given = quantised(tensors, mode.e4m3, mode.per_token)
    try:
        written = mode.attend(given)
    except Exception as failure:  # Libraries refuse input in many ways; the others still count.
        return {**figures, "failed": f"{type(failure).__name__}: {failure}"}
    if not written["out"].isfinite().all():
        return {**figures, "failed": "the output is not finite"}
    figures |= errors(written["out"], want)
    if mode.e4m3:
        figures |= errors(written["out"], exact(given), "kernel_")
    if "skip_counts" in written:
        skipped, seen = written["skip_counts"].tolist()
        figures["skipped"] = round(skipped / max(seen, 1), 4)
    return figures


def argument_parser() -> argparse.ArgumentParser:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="what activations.py wrote")
    parser.add_argument("--generated", action="store_true", help="also try input of no model")
    parser.add_argument("--fa3", action="store_true", help="also measure FlashAttention-3's FP8")
    parser.add_argument("--fmha", default="fmha", metavar="FILE", help="the binary (default: fmha)")
    parser.add_argument("--device", default="cuda", help="as for `fmha run` (default: cuda)")
    parser.add_argument(
        "--factors", type=float, nargs="*", default=FACTORS, metavar="X", help="of Skip-Softmax"
    )
    parser.add_argument("--queries", type=int, metavar="N", help="take only the last N queries")
    parser.add_argument("--keys", type=int, metavar="N", help="take only the last N keys")
    return parser


def main() -> None:
    """Runs the command line."""
    parser = argument_parser()
    args = parser.parse_args()
    if not args.files and not args.generated:
        parser.error("name a file, or give --generated")
    for option, count in (("--queries", args.queries), ("--keys", args.keys)):
        if count is not None and count < 1:
            parser.error(f"{option} is {count}, but must be at least 1")
    modes = all_modes(args)
    inputs = []
    for file in args.files:
        try:
            inputs.append((file.stem, "real", load_file(file), modes))
        except Exception as failure:  # safetensors has error types of its own.
            parser.error(f"{file}: {failure}")
        if inputs[-1][2].keys() != set("qkv"):
            parser.error(f"{file}: it must hold q, k and v, and nothing else")
    if args.generated:
        in_fp8 = [mode for mode in modes if mode.e4m3 == "qkv"]
        inputs += [(name, "generated", tensors, in_fp8) for name, tensors in generated()]
        in_sage = [mode for mode in modes if mode.name in ("bf16", "sage")]
        inputs.append(("outliers", "outliers", with_outliers(), in_sage))

    # Most of a run's time goes to starting its process.
    with ThreadPoolExecutor(JOBS) as pool:
        for name, kind, whole, its_modes in inputs:
            tensors = last_tokens(whole, args.queries, args.keys)
            for figures in pool.map(partial(measure, tensors, exact(tensors)), its_modes):
                print(json.dumps({"input": name, "kind": kind, **figures}), flush=True)


if __name__ == "__main__":
    main()
