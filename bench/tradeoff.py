"""Joins the errors of accuracy.py and the speeds of modes.py into Markdown tables and a chart."""

import argparse
import itertools
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from report import markdown_table, save_chart
from results import EXACT, OURS, Figures, Row, Run

# Each mode's title, and the shape of modes.py and the library that give its speed.
MODES = {
    "bf16": ("bf16", "tradeoff-fp8", EXACT),
    "cache": ("e4m3 cache", "tradeoff-cache", OURS),
    "token-cache": ("e4m3 cache, a scale for each token", "tradeoff-token-cache", OURS),
    "fp8": ("FP8", "tradeoff-fp8", OURS),
    "fa3": ("FA3's FP8", "tradeoff-fp8", "fa3"),
    "sage": ("Sage", "tradeoff-sage", OURS),
}
SKIP_SHAPES = [f"tradeoff-skip-{percent}" for percent in (0, 25, 50, 75)]
KERNEL_ERRORS = list(itertools.product(("kernel_rms", "kernel_max"), ("fp8", "fa3")))


@dataclass(frozen=True)
class Point:
    """One mode, or one factor of Skip-Softmax, over all layers."""

    title: str
    layers: list[Figures]
    speedup: float | None
    factor: float | None = None

    def mean(self, key: str) -> float:
        """The mean of a figure over the layers."""
        return statistics.fmean(layer[key] for layer in self.layers)

    def worst(self, key: str) -> float:
        """The largest of a figure over the layers."""
        return float(max(layer[key] for layer in self.layers))

    def cells(self) -> list[str]:
        """Its row of the table."""
        return [
            self.title,
            *(f"{x:.2%}" for x in (self.mean("rms"), self.worst("rms"), self.worst("max"))),
            "-" if self.factor is None else f"{self.mean('skipped'):.0%}",
            "-" if self.speedup is None else f"{self.speedup:.2f}",
        ]


def interpolate(curve: list[tuple[float, float]], share: float) -> float:
    """The time at a share of skipped tiles, between the sorted pairs of the two that were measured.

    >>> [interpolate([(0, 1.0), (0.5, 0.5)], share) for share in (0, 0.25, 0.9)]
    [1.0, 0.75, 0.5]
    """
    for (low, at_low), (high, at_high) in itertools.pairwise(curve):
        if low <= share < high:
            return at_low + (at_high - at_low) * (share - low) / (high - low)
    return curve[0 if share < curve[0][0] else -1][1]


def skipping_speedup(rows: dict[str, Row], layers: list[Figures]) -> float | None:
    """The speed-up at the layers' mean share of skipped tiles."""
    timed = [rows[shape] for shape in SKIP_SHAPES if shape in rows]
    pairs = [(row.skipped, row.ratio(OURS, [EXACT])) for row in timed]
    curve = sorted(
        (share, 1 / speedup) for share, speedup in pairs if share is not None and speedup
    )
    if len(curve) < 2:
        return None
    return 1 / interpolate(curve, statistics.fmean(layer["skipped"] for layer in layers))


def points_of(errors: list[Figures], rows: dict[str, Row]) -> list[Point]:
    """A point for each mode and factor that was measured on real activations."""
    grouped = defaultdict(list)
    for line in errors:
        if line["kind"] == "real":
            grouped[line["mode"], line.get("factor")].append(line)
    points = []
    for (mode, factor), layers in grouped.items():
        if factor is None:
            title, shape, library = MODES[mode]
            speedup = rows[shape].ratio(library, [EXACT]) if shape in rows else None
        else:
            title, speedup = f"Skip-Softmax at {factor:g}", skipping_speedup(rows, layers)
        points.append(Point(title, layers, speedup, factor))
    return points


def fp8_table(errors: list[Figures]) -> str:
    """Our FP8 kernel's own error beside FA3's, on each input."""
    lines = {(line["input"], line["mode"]): line for line in errors}
    rows = []
    for name in dict.fromkeys(name for name, mode in lines if mode == "fp8"):
        found = (lines.get((name, mode), {}).get(key) for key, mode in KERNEL_ERRORS)
        rows.append([name, *("-" if x is None else f"{x:.2%}" for x in found)])
    return markdown_table([["input", "fmha RMS", "FA3 RMS", "fmha largest", "FA3 largest"], *rows])


def draw_chart(points: list[Point], file: Path) -> None:
    """Draws error against speed. The factors of Skip-Softmax lie on a line."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    placed = [(x, (x.speedup, 100 * x.mean("rms"))) for x in points if x.speedup is not None]
    modes = [(point, place) for point, place in placed if point.factor is None]
    factors = [(point, place) for point, place in placed if point.factor is not None]
    for (point, place), marker in zip(modes, itertools.cycle("osD^vP")):
        axes.scatter(*place, marker=marker, label=point.title, zorder=3)
    if factors:
        speeds, sizes = zip(*(place for _, place in factors), strict=True)
        axes.plot(speeds, sizes, ".-", color="grey", label="Skip-Softmax, by factor")
    for point, place in factors:
        axes.annotate(f"{point.factor:g}", place, xytext=(5, -9), textcoords="offset points")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set_xlabel("prefill speed at dim 128 and 16k tokens, with bf16 as 1")
    axes.set_ylabel("RMS error on real activations")
    axes.set_title("Error beside speed")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    save_chart(figure, file)


def main() -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("errors", type=Path, help="what accuracy.py printed")
    parser.add_argument("speeds", type=Path, nargs="?", help="what `modes.py --json` saved")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw a chart")
    args = parser.parse_args()
    try:
        lines = args.errors.read_text(encoding="utf-8-sig").splitlines()
        rows = {row.shape: row for row in Run.load(args.speeds).rows} if args.speeds else {}
        measured = [json.loads(line) for line in lines if line.startswith('{"input"')]
    except (OSError, ValueError) as failure:
        parser.error(f"cannot read the results: {failure}")
    if not measured:
        parser.error(f"{args.errors} holds no results of accuracy.py")

    errors = [line for line in measured if "failed" not in line]
    points = points_of(errors, rows)
    titles = ["mode", "RMS error", "in the worst layer", "largest error", "skipped", "speed"]
    print(markdown_table([titles, *(point.cells() for point in points)]))
    print(f"\n{fp8_table(errors)}")
    for line in measured:
        if "failed" in line:
            print(f"\nLeft out: {line['mode']} on {line['input']}: {line['failed']}")
    if args.chart:
        draw_chart(points, args.chart)


if __name__ == "__main__":
    main()
