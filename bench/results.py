"""Gathers the JSON lines of peers.py and `fmha bench` into one row per shape."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

OURS = "fmha"
READ_ONLY = "read"
# A result further from fp32 than this is wrong, and its time does not count.
LARGEST_ERROR = 0.02


@dataclass(frozen=True)
class Row:
    """Every library's result on one shape."""

    shape: str
    microseconds: dict[str, float]
    failed: frozenset[str]

    @property
    def fastest_peer(self) -> str | None:
        """The fastest library other than ours."""
        peers = [name for name in self.microseconds if name not in (OURS, READ_ONLY)]
        return min(peers, key=self.microseconds.__getitem__, default=None)

    def speedup(self, name: str) -> float | None:
        """How many times as fast as the fastest peer `name` is, if both were timed.

        >>> times = {"fa3": 9.0, "xqa": 6.0, "read": 2.0, "fmha": 4.0}
        >>> Row("small", times, frozenset()).speedup("fmha")
        1.5
        """
        if self.fastest_peer is None or name not in self.microseconds:
            return None
        return self.microseconds[self.fastest_peer] / self.microseconds[name]


def read_rows(lines: Iterable[str]) -> list[Row]:
    """One row per shape, in order of appearance, with the median of repeated results.

    Lines that hold no result are skipped, since the peers log to the same output.
    """
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    failed: dict[str, set[str]] = defaultdict(set)
    for line in lines:
        if not line.startswith('{"shape"'):
            continue
        result = json.loads(line)
        shape, name = result["shape"], result["peer"]
        shape_times = times[shape]
        # Written so that an error of NaN fails too.
        if "failed" in result or not result.get("error", 0) <= LARGEST_ERROR:
            failed[shape].add(name)
        elif "us" in result:
            shape_times[name].append(result["us"])
    return [
        Row(
            shape,
            {name: statistics.median(repeats) for name, repeats in by_name.items()},
            frozenset(failed[shape] - by_name.keys()),
        )
        for shape, by_name in times.items()
    ]


def peers_in(rows: Iterable[Row]) -> list[str]:
    """The other libraries that appear in `rows`, by name."""
    names = {name for row in rows for name in (*row.microseconds, *row.failed)}
    return sorted(names - {OURS, READ_ONLY})
