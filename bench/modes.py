"""Times the approximate modes beside FlashAttention-3, TensorRT-LLM's fmha_v2 and fmha's bf16."""

import sys
from collections.abc import Iterator
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

from libraries import Libraries
from results import EXACT, OURS
from runner import Case, argument_parser, execute, exit_status
from timing import DEVICE, E4M3, Call, Calls, Race, ints, randn

PEERS = ("fa3", "fmha_v2")
TYPES = {"bf16": torch.bfloat16, "e4m3": E4M3}
# A prompt's tokens, and its heads times their dim.
TOKENS, WIDTH = 16384, 2048
# Libraries round their weights to 8 bits in different ways.
ROUGH = 0.15
# This skips the keys that `_make_faint` makes faint, and no others.
SKIP_FACTOR = 1.0


def prompt(dim: int, dtype: str, libraries: Libraries) -> Race:
    """A causal prompt whose Q, K and V all have one type."""
    qkv = _qkv(dim)
    given = qkv.to(TYPES[dtype])
    calls = libraries.ours(partial(_attend, given, causal=True))
    if fa3 := libraries.peers.get("fa3"):
        calls["fa3"] = partial(_attend, given, fa3, causal=True)
    if flashinfer := libraries.peers.get("fmha_v2"):
        calls["fmha_v2"] = _fmha_v2(given, flashinfer)
    tolerance = Race.tolerance if dtype == "bf16" else ROUGH
    return Race(qkv, [calls] * 2, tolerance, graphs=False)


def sage(dim: int, libraries: Libraries) -> Race:
    """A causal prompt. The time includes quantising it."""
    qkv = _qkv(dim)
    calls = libraries.ours(partial(_attend, qkv, causal=True, sage=True))
    return Race(qkv, [calls | _exact(qkv, libraries, causal=True)] * 2, ROUGH, graphs=False)


def skip(quarters: int, libraries: Libraries) -> Race:
    """A causal prompt in which so many quarters of the keys can be skipped."""
    qkv = _qkv(128)
    _make_faint(qkv[:, 0], qkv[:, 1], quarters)
    calls = libraries.ours(partial(_attend, qkv, causal=True, skip_softmax=SKIP_FACTOR))
    if flashinfer := libraries.peers.get("fmha_v2"):
        calls["fmha_v2"] = _fmha_v2(
            qkv, flashinfer, skip_softmax_threshold_scale_factor=SKIP_FACTOR
        )
    return Race(qkv, [calls] * 2, graphs=False)


def skip_decode(quarters: int, libraries: Libraries) -> Race:
    """A decode step, likewise."""
    q, k, v = randn(32, 1, 32, 128), randn(32, TOKENS, 8, 128), randn(32, TOKENS, 8, 128)
    _make_faint(q, k, quarters)

    def attend(factor: float, fmha: ModuleType) -> Tensor:
        return fmha.flash_attn_with_kvcache(q, k, v, skip_softmax=factor)

    calls = libraries.ours(partial(attend, SKIP_FACTOR))
    calls[EXACT] = partial(attend, 0.0, libraries.builds[OURS])
    return Race(q, [calls] * 2)


# These are for tradeoff.py: each mode beside bf16 on the same values, with no mask.


def tradeoff_cache(per_token: bool, libraries: Libraries) -> Race:
    """K and V in e4m3, perhaps with a scale of 1 for each token."""
    rounded = _qkv(128).to(E4M3)
    qkv = rounded.bfloat16()
    q, k, v = qkv[None, :, 0], rounded[None, :, 1], rounded[None, :, 2]
    ones = k.new_ones(k.shape[:-1], dtype=torch.float32)
    scales = {"k_token_descale": ones, "v_token_descale": ones} if per_token else {}
    calls = libraries.ours(lambda fmha: fmha.flash_attn_func(q, k, v, **scales))
    return Race(qkv, [calls | _exact(qkv, libraries)] * 2)


def tradeoff_fp8(libraries: Libraries) -> Race:
    """Q, K and V in e4m3."""
    rounded = _qkv(128).to(E4M3)
    calls = libraries.ours(partial(_attend, rounded))
    if fa3 := libraries.peers.get("fa3"):
        calls["fa3"] = partial(_attend, rounded, fa3)
    return Race(rounded, [calls | _exact(rounded.bfloat16(), libraries)] * 2, ROUGH)


def tradeoff_sage(libraries: Libraries) -> Race:
    """SageAttention."""
    qkv = _qkv(128)
    calls = libraries.ours(partial(_attend, qkv, sage=True))
    return Race(qkv, [calls | _exact(qkv, libraries)] * 2, ROUGH)


def tradeoff_skip(quarters: int, libraries: Libraries) -> Race:
    """Skip-Softmax, with the share of tiles that the kernel says it skips."""
    qkv, counts = _qkv(128), ints([0, 0])
    _make_faint(qkv[:, 0], qkv[:, 1], quarters)
    attend = partial(_attend, qkv, skip_softmax=SKIP_FACTOR)
    attend(libraries.builds[OURS], skip_counts=counts)
    skipped, seen = counts.tolist()
    calls = libraries.ours(attend) | _exact(qkv, libraries)
    return Race(qkv, [calls] * 2, skipped=skipped / seen)


def _qkv(dim: int) -> Tensor:
    return randn(TOKENS, 3, WIDTH // dim, dim)


def _attend(qkv: Tensor, library: ModuleType, **options: object) -> Tensor:
    return library.flash_attn_func(*qkv[None].unbind(2), **options)


def _exact(qkv: Tensor, libraries: Libraries, causal: bool = False) -> Calls:
    return {EXACT: partial(_attend, qkv, libraries.builds[OURS], causal=causal)}


def _fmha_v2(qkv: Tensor, flashinfer: ModuleType, **options: object) -> Call:
    """Causal attention. The first call for each type compiles, which takes minutes."""
    ends, scale = ints([0, TOKENS]), qkv.shape[-1] ** -0.5
    sizes = (ints([TOKENS]), TOKENS, TOKENS, scale, 1.0, 1, ends, ends)
    arguments = (qkv, "PACKED_QKV", _fmha_v2_workspace(), *sizes)
    return lambda: flashinfer.prefill.trtllm_fmha_v2_prefill(
        *arguments, out_dtype=torch.bfloat16, **options
    )


@cache
def _fmha_v2_workspace() -> Tensor:
    return torch.zeros(256 << 20, device=DEVICE, dtype=torch.uint8)


def _make_faint(q: Tensor, k: Tensor, quarters: int) -> None:
    """Makes so many quarters of the keys, in runs of 256, score 24 below the others."""
    q[..., 0], k[..., 0] = 16, 0
    faint = (3 - torch.arange(k.shape[-3], device=DEVICE) // 256 % 4) < quarters
    k[..., faint, :, 0] = -1.5 * q.shape[-1] ** 0.5


def cases() -> Iterator[Case]:
    """Every shape."""
    for dim in (128, 256):
        yield Case(f"bf16-d{dim}", "exact", partial(prompt, dim, "bf16"))
        yield Case(f"fp8-d{dim}", "fp8", partial(prompt, dim, "e4m3"))
        yield Case(f"sage-d{dim}", "sage", partial(sage, dim))
    for quarters in (0, 2, 3):
        yield Case(f"skip-{25 * quarters}", "skip", partial(skip, quarters))
    for quarters in (0, 3):
        yield Case(f"skip-{25 * quarters}-decode", "skip-decode", partial(skip_decode, quarters))
    yield Case("tradeoff-cache", "tradeoff", partial(tradeoff_cache, False))
    yield Case("tradeoff-token-cache", "tradeoff", partial(tradeoff_cache, True))
    yield Case("tradeoff-fp8", "tradeoff", tradeoff_fp8)
    yield Case("tradeoff-sage", "tradeoff", tradeoff_sage)
    for quarters in range(4):
        yield Case(f"tradeoff-skip-{25 * quarters}", "tradeoff", partial(tradeoff_skip, quarters))


def main() -> int:
    """Runs the command line."""
    parser = argument_parser(__doc__, PEERS)
    parser.add_argument(
        "--compile",
        choices=TYPES,
        help="only compile fmha_v2 for this type, so that both types can compile side by side",
    )
    args = parser.parse_args()
    if not args.compile:
        return exit_status(execute(parser, args, list(cases()), PEERS))
    try:
        import flashinfer
    except ImportError as failure:
        parser.error(f"--compile needs FlashInfer: {failure}")
    _fmha_v2(_qkv(128).to(TYPES[args.compile]), flashinfer)()
    return 0


if __name__ == "__main__":
    sys.exit(main())
