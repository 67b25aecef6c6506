"""The shapes file, and the page table that every paged library is timed on."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

DEFAULT_FILE = Path(__file__).parent / "shapes.json"
PAGE = 16


@dataclass(frozen=True)
class DecodeShape:
    """One decode step. `lens` repeats until the batch is full."""

    name: str
    lens: list[int]
    batch: int
    heads: int
    kv_heads: int
    dim: int
    # These change the problem, and the peers are timed on the plain one alone.
    q_len: int = 1
    dtype: str = "bf16"
    window: list[int] | None = None
    softcap: float | None = None
    # These change only how fmha stores or splits the same problem.
    page: int = PAGE
    layout: str = "nhd"
    batch_invariant: bool = False

    @property
    def lengths(self) -> list[int]:
        """The key count of each sequence."""
        return list(itertools.islice(itertools.cycle(self.lens), self.batch))

    @property
    def cache_bytes(self) -> int:
        """The bytes of K and V that one call reads."""
        return sum(self.lengths) * self.kv_heads * self.dim * 4

    @property
    def is_plain(self) -> bool:
        """Whether this is one bf16 query token over all of its keys."""
        return (self.q_len, self.dtype, self.window, self.softcap) == (1, "bf16", None, None)


@dataclass(frozen=True)
class PrefillShape:
    """Self-attention over `batch` sequences of `len` tokens."""

    name: str
    batch: int
    len: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool

    @property
    def flops(self) -> float:
        """The arithmetic of the two matrix products, without the masked half."""
        return 4 * self.batch * self.heads * self.len**2 * self.dim / (2 if self.causal else 1)


def decode_shapes(file: Path) -> list[DecodeShape]:
    """The file's "decode" list."""
    return [DecodeShape(**shape) for shape in json.loads(file.read_text())["decode"]]


def prefill_shapes(file: Path) -> list[PrefillShape]:
    """The file's "prefill" list."""
    return [PrefillShape(**shape) for shape in json.loads(file.read_text())["prefill"]]


def shuffled_pages(count: int) -> list[int]:
    """The page ids below `count`, in the order that `fmha bench` also puts them in.

    A Fisher-Yates shuffle from the last entry down, drawing the top 31 bits of Knuth's MMIX
    generator, whose state starts at 1.

    >>> shuffled_pages(8)
    [7, 4, 3, 2, 5, 0, 1, 6]
    """
    pages = list(range(count))
    state = 1
    for last in range(count - 1, 0, -1):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        other = (state >> 33) % (last + 1)
        pages[last], pages[other] = pages[other], pages[last]
    return pages
