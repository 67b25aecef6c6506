"""The shapes of models.py, and the file that lists them."""

import itertools
import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

# The copies of a cache add up to this many bytes, so that none stays in L2.
ROTATED_BYTES = 200e6
MOST_COPIES = 48
FEWEST_CALLS = 8
# From this much `work` on, a call takes so long that L2 and a second copy make no difference.
HEAVY_WORK = 1e11
# A length that is drawn is at most this many times the given one.
LONGEST_DRAW = 6


@dataclass(frozen=True, kw_only=True)
class Shape:
    """One call in bf16. `lens` and `q_lens` repeat until `batch` is full."""

    name: str
    kind: str
    batch: int
    lens: Sequence[int]
    # By default every token is a query.
    q_lens: Sequence[int] | None = None
    # With this, lengths are drawn log-normally about `lens`.
    spread: float | None = None
    heads: int
    kv_heads: int
    dim: int
    value_dim: int | None = None
    # The tokens in a page of the cache. With none, K and V are dense, or packed if ragged.
    page: int | None = None
    causal: bool = True
    softcap: float = 0.0

    def __post_init__(self) -> None:
        sizes = [self.batch, self.heads, self.kv_heads, self.dim, *self.lens, *(self.q_lens or [])]
        if not self.lens or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(
                f"shape `{self.name}`: its sizes and lengths must be positive integers"
            )

    @cached_property
    def queries(self) -> list[int]:
        """The query count of each sequence."""
        return self._fill(self.q_lens) if self.q_lens else self._drawn_lens()

    @cached_property
    def keys(self) -> list[int]:
        """The key count of each sequence. A paged cache holds at least the new tokens."""
        lens = self._drawn_lens()
        return list(map(max, self.queries, lens)) if self.page else lens

    @property
    def is_even(self) -> bool:
        """Whether all sequences have the same counts."""
        return len(set(self.queries)) == len(set(self.keys)) == 1

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's K and V, counting V as wide as K."""
        return self.kv_heads * self.dim * 4

    @property
    def work(self) -> int:
        """The multiplications of Q by K, counting hidden pairs too."""
        pairs = sum(q * k for q, k in zip(self.queries, self.keys, strict=True))
        return pairs * self.heads * self.dim

    @property
    def copies(self) -> int:
        """How many caches the calls rotate over."""
        if self.work > HEAVY_WORK:
            return 1
        enough = math.ceil(ROTATED_BYTES / (sum(self.keys) * self.token_bytes))
        return min(MOST_COPIES, max(2, enough))

    @property
    def passes(self) -> int:
        """How often a turn goes through the copies."""
        return 2 if self.work > HEAVY_WORK else math.ceil(FEWEST_CALLS / self.copies)

    def describe(self) -> str:
        """The sizes, in words."""
        dims = f"{self.dim}/{self.value_dim}" if self.value_dim else self.dim
        words = [
            f"{self.batch} x {_span(self.queries)} over {_span(self.keys)}",
            f"{self.heads} heads on {self.kv_heads}",
            f"dim {dims}",
            f"page {self.page}" if self.page else "",
            f"softcap {self.softcap:g}" if self.softcap else "",
        ]
        return ", ".join(filter(None, words))

    def _fill(self, values: Sequence[int]) -> list[int]:
        return list(itertools.islice(itertools.cycle(values), self.batch))

    def _drawn_lens(self) -> list[int]:
        lens, draw = self._fill(self.lens), random.Random(1)
        return lens if self.spread is None else scatter(lens, self.spread, draw)


def scatter(lens: Sequence[int], spread: float, draw: random.Random) -> list[int]:
    """A length drawn log-normally about each of `lens`."""
    return [max(1, min(LONGEST_DRAW * n, int(n * draw.lognormvariate(0, spread)))) for n in lens]


def read_shapes(file: Path) -> list[Shape]:
    """The shapes of a JSON list, whose keys are the fields of `Shape`."""
    try:
        return [Shape(**entry) for entry in json.loads(file.read_text(encoding="utf-8-sig"))]
    except (TypeError, ValueError) as failure:
        raise ValueError(f"{file} is not a list of shapes: {failure}") from None


def _span(counts: Sequence[int]) -> str:
    low, high = min(counts), max(counts)
    return str(low) if low == high else f"{low}..{high} (mean {sum(counts) / len(counts):.0f})"
