"""The shapes file, and the page table that every paged library is timed on."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

DEFAULT_FILE = Path(__file__).parent / "shapes.json"
PAGE = 16
DOCUMENTS = 4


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

    def speed(self, microseconds: float) -> dict[str, float]:
        """The rate of a call that takes this long, by its unit."""
        return {"TB/s": round(self.cache_bytes / microseconds / 1e6, 3)}


@dataclass(frozen=True)
class PrefillShape:
    """Self-attention over `batch` sequences of `len` tokens, or a mixed step.

    A mixed step has `repeats[i]` sequences with `q_lens[i]` queries and `lens[i]` keys.
    """

    name: str
    heads: int
    kv_heads: int
    dim: int
    batch: int = 0
    len: int = 0
    q_lens: Sequence[int] = ()
    lens: Sequence[int] = ()
    repeats: Sequence[int] = ()
    value_dim: int | None = None
    dtype: str = "bf16"
    causal: bool | None = None
    window: Sequence[int] | None = None
    softcap: float | None = None
    alibi: bool = False
    bias: str | None = None
    mask: str | None = None
    # This changes only how fmha stores the same problem.
    page: int | None = None

    def __post_init__(self) -> None:
        if self.is_mixed == bool(self.batch or self.len) or not self.sequences:
            raise ValueError(f"shape `{self.name}`: give either batch and len, or q_lens and lens")
        if self.mask not in (None, "random", "documents"):
            raise ValueError(f"shape `{self.name}`: mask must be random or documents")

    @property
    def is_mixed(self) -> bool:
        """Whether the queries are packed, with a count for each sequence."""
        return bool(self.q_lens)

    @property
    def is_causal(self) -> bool:
        """Whether queries see no later key, which is the default in a mixed step."""
        return self.is_mixed if self.causal is None else self.causal

    @property
    def v_dim(self) -> int:
        """The length of a row of V."""
        return self.value_dim or self.dim

    @property
    def document_len(self) -> int:
        """The tokens in each document of the "documents" mask."""
        return -(-self.len // DOCUMENTS)

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How far a query sees to its left and to its right. None is unbounded."""
        left, right = self.window or (-1, -1)
        right = 0 if self.is_causal else right
        return (None if left < 0 else left, None if right < 0 else right)

    @property
    def alibi_slopes(self) -> list[float]:
        """The standard slopes. Heads past a power of two take every other one of the next."""
        power = 1 << (self.heads.bit_length() - 1)
        steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * power, 2)]
        return [2 ** (-4 * step / power) for step in steps[: self.heads]]

    @cached_property
    def sequences(self) -> list[tuple[int, int]]:
        """The query and key counts of each sequence."""
        if not self.is_mixed:
            return [(self.len, self.len)] * self.batch
        runs = zip(self.q_lens, self.lens, self.repeats or [1] * len(self.lens), strict=True)
        return [(q_len, keys) for q_len, keys, times in runs for _ in range(times)]

    @cached_property
    def flops(self) -> float:
        """The arithmetic of the two matrix products, over the visible pairs of a query and a key.

        >>> pairs = lambda **keys: int(PrefillShape("s", 1, 1, 1, **keys).flops / 4)
        >>> pairs(batch=2, len=8), pairs(batch=1, len=8, causal=True)
        (128, 36)
        >>> pairs(batch=1, len=8, window=[1, 2]), pairs(batch=1, len=8, mask="random")
        (28, 32)
        >>> pairs(batch=1, len=8, mask="documents", causal=True)
        12
        >>> pairs(q_lens=[3, 1], lens=[5, 9], repeats=[1, 2])
        30
        """
        pairs = sum(
            times * self._visible_keys(position, keys)
            for (q_len, keys), times in Counter(self.sequences).items()
            for position in range(keys - q_len, keys)
        )
        return 2 * pairs * self.heads * (self.dim + self.v_dim)

    def speed(self, microseconds: float) -> dict[str, float]:
        """The rate of a call that takes this long, by its unit."""
        return {"TFLOP/s": round(self.flops / microseconds / 1e6, 1)}

    def _visible_keys(self, position: int, keys: int) -> float:
        left, right = self.reach
        start = 0 if left is None else max(0, position - left)
        end = keys if right is None else min(keys, position + right + 1)
        if self.mask == "documents":
            first = position - position % self.document_len
            start, end = max(start, first), min(end, first + self.document_len)
        return max(0, end - start) / (2 if self.mask == "random" else 1)


Shape = DecodeShape | PrefillShape


def read_shapes(file: Path, phase: str, only: Sequence[str]) -> list[Shape]:
    """A phase's shapes in `file`. Names in `only` select some, in their order."""
    kind = DecodeShape if phase == "decode" else PrefillShape
    try:
        entries = json.loads(file.read_text(encoding="utf-8-sig"))[phase]
        shapes = {entry["name"]: kind(**entry) for entry in entries}
    except KeyError as key:
        raise ValueError(f"{file}: the key {key} is missing") from None
    except (TypeError, ValueError) as failure:
        raise ValueError(f"{file}: {failure}") from None
    for name in only:
        if name not in shapes:
            raise ValueError(f"--only: there is no shape `{name}` among {', '.join(shapes)}")
    return [shapes[name] for name in only or shapes]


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
