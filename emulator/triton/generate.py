"""Compiles `programs.py` for Blackwell, which needs no GPU, and writes the PTX to `ptx/`."""

import gzip
import re
from dataclasses import dataclass
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

import programs

OUTPUT = Path(__file__).parent / "ptx"
BLACKWELL = GPUTarget("cuda", 100, 32)
# That of the kernels for `sm100`.
PTX_VERSION = 88
DEBUG_DIRECTIVE = re.compile(r"\.(loc|file)\b|\$L__(tmp|func_begin|func_end)\d+:")


@dataclass(frozen=True)
class Variant:
    function: triton.JITFunction
    element: str
    constants: dict[str, int | str]
    ctas: int = 1


def dot(element: str, m: int, n: int, k: int) -> Variant:
    return Variant(programs.dot, element, {"m": m, "n": n, "k": k})


def rescaled(
    element: str,
    n: int,
    k: int,
    *,
    a_store: str,
    b_k_major: bool,
    width: int,
    swizzle: int = 128,
    m: int = 64,
) -> Variant:
    layouts: dict[str, int | str] = {"a_store": a_store, "b_k_major": b_k_major, "swizzle": swizzle}
    return Variant(programs.rescaled, element, {"m": m, "n": n, "k": k, "width": width, **layouts})


def tall(element: str, n: int, k: int, *, a_store: str) -> Variant:
    """Prefill's products: QK with A in shared memory, and else PV."""
    return rescaled(element, n, k, a_store=a_store, b_k_major=not a_store, width=64, m=128)


def paired(element: str, n: int, k: int, *, b_k_major: bool) -> Variant:
    """The products of MLA on a pair of CTAs: QK with B K-major, and else PV."""
    constants: dict[str, int | str] = {"m": 128, "n": n, "k": k, "b_k_major": b_k_major}
    return Variant(programs.rescaled_by_pair, element, constants, ctas=2)


# A name says where A is, how B lies, N, and M unless it is 64.
VARIANTS = {
    "dot_m64": dot("bf16", 64, 64, 64),
    "dot_m128": dot("fp16", 128, 128, 64),
    "shared_k_n64": rescaled("bf16", 64, 128, a_store="", b_k_major=True, width=64),
    "shared_k_n128": rescaled("fp16", 128, 128, a_store="", b_k_major=True, width=128),
    "shared_k_swizzle64": rescaled(
        "fp16", 32, 64, a_store="", b_k_major=True, width=32, swizzle=64
    ),
    "shared_mn_swizzle32": rescaled(
        "bf16", 32, 64, a_store="", b_k_major=False, width=32, swizzle=32
    ),
    "tensor_mn_n64": rescaled("bf16", 64, 128, a_store="16x128b", b_k_major=False, width=16),
    "tensor_mn_n128": rescaled("fp16", 128, 64, a_store="16x128b", b_k_major=False, width=32),
    "tensor_mn_n256": rescaled("bf16", 256, 32, a_store="16x128b", b_k_major=False, width=128),
    "tensor_mn_k16": rescaled("bf16", 128, 16, a_store="16x128b", b_k_major=False, width=64),
    "tensor_k_n64": rescaled("fp16", 64, 128, a_store="16x256b", b_k_major=True, width=32),
    "tensor_k_n128": rescaled("bf16", 128, 64, a_store="16x128b", b_k_major=True, width=64),
    "tensor_k_n256": rescaled("fp16", 256, 64, a_store="16x128b", b_k_major=True, width=64),
    "shared_k_n64_m128": tall("fp16", 64, 128, a_store=""),
    "shared_k_n128_m128": tall("bf16", 128, 128, a_store=""),
    "tensor_mn_n64_m128": tall("bf16", 64, 128, a_store="16x128b"),
    "tensor_mn_n128_m128": tall("fp16", 128, 128, a_store="16x128b"),
    "tensor_mn_n256_m128": tall("bf16", 256, 64, a_store="16x128b"),
    "shared_k_n64_m128_pair": paired("bf16", 64, 128, b_k_major=True),
    "shared_mn_n256_m128_pair": paired("fp16", 256, 64, b_k_major=False),
}


def compile_to_ptx(variant: Variant) -> str:
    source = GluonASTSource if variant.function.is_gluon() else ASTSource
    pointers = {"a": f"*{variant.element}", "b": f"*{variant.element}", "out": "*fp32"}
    signature = pointers | dict.fromkeys(variant.constants, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    kernel = triton.compile(
        source(variant.function, signature, variant.constants, aligned),
        target=BLACKWELL,
        options={"num_ctas": variant.ctas, "ptx_version": PTX_VERSION},
    )
    return str(kernel.asm["ptx"])


def strip(ptx: str) -> str:
    """Drops comments and debug information, which hold paths."""
    code, _, _ = ptx.partition(".section")
    lines = (line.partition("//")[0].strip() for line in code.splitlines())
    return "".join(f"{line}\n" for line in lines if line and not DEBUG_DIRECTIVE.match(line))


def main() -> None:
    for stale in OUTPUT.glob("*.ptx.gz"):
        stale.unlink()
    for name, variant in VARIANTS.items():
        text = strip(compile_to_ptx(variant))
        (OUTPUT / f"{name}.ptx.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
