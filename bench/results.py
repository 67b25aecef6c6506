"""The figures of a run, and the file that saves them."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

OURS = "fmha"
# fmha's exact attention in bf16, beside an approximate mode or an FP8 cache. It is not a peer.
EXACT = "bf16"
# Each call of another library, and its title in tables.
PEERS = {
    "cudnn": "cuDNN",
    "fa2": "FA2",
    "fa2-cache": "FA2 cache",
    "fa3": "FA3",
    "fa3-even": "FA3 even",
    "fa3-paged": "FA3 paged",
    "flashinfer": "FlashInfer",
    "flashmla": "FlashMLA",
    "fmha_v2": "fmha_v2",
}
FA3 = ("fa3", "fa3-even", "fa3-paged")
LONGEST_FAILURE = 200

# One JSON line of accuracy.py.
Figures = dict[str, Any]


def describe_failure(failure: Exception) -> str:
    """An exception in one line."""
    return " ".join(f"{type(failure).__name__}: {failure}".split())[:LONGEST_FAILURE]


@dataclass
class Row:
    """Every library's result on one shape. One that is not asked to run the shape has none."""

    shape: str
    kind: str
    # The shape's sizes, in words.
    about: str = ""
    us: dict[str, float] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    # The share of its tiles that Skip-Softmax skipped, if it was counted.
    skipped: float | None = None

    def fastest(self, names: Collection[str]) -> str | None:
        """The fastest of these libraries, if any was timed."""
        return min((x for x in self.us if x in names), key=self.us.__getitem__, default=None)

    def ratio(self, name: str, over: Collection[str]) -> float | None:
        """How many times as fast `name` is as the fastest of `over`, if both were timed.

        >>> row = Row("s", "decode", us={"fmha": 4.0, "fa2": 8.0, "fa3": 6.0})
        >>> row.ratio("fmha", PEERS), row.ratio("fmha", ["fa2"]), row.ratio("fmha", ["cudnn"])
        (1.5, 2.0, None)
        """
        other = self.fastest(over)
        if other is None or min(self.us[other], self.us.get(name, 0)) <= 0:
            return None
        return self.us[other] / self.us[name]


@dataclass
class Run:
    """One run on one card."""

    card: str
    driver: str
    # Of PyTorch and of each library.
    versions: dict[str, str]
    # The peers that could not be loaded, and why.
    missing: dict[str, str]
    # The names of the other builds of fmha.
    beside: list[str]
    # What the shapes were drawn from, if they are random.
    seed: int | None = None
    rows: list[Row] = field(default_factory=list)

    def save(self, file: Path) -> None:
        """Writes JSON."""
        file.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, file: Path) -> "Run":
        """Reads what `save` wrote, or raises OSError or ValueError."""
        try:
            saved = json.loads(file.read_text(encoding="utf-8-sig"))
            return cls(**{**saved, "rows": [Row(**row) for row in saved["rows"]]})
        except (KeyError, TypeError, ValueError) as failure:
            raise ValueError(f"{file} is not a saved run: {describe_failure(failure)}") from None
