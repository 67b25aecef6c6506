"""Turns the JSON lines of peers.py and `fmha bench` into a Markdown table and an SVG chart."""

import argparse
import fileinput
import statistics
from pathlib import Path

from results import OURS, READ_ONLY, Row, peers_in, read_rows

TITLES = {
    "cudnn": "cuDNN",
    "fa2": "FA2",
    "fa3": "FA3",
    "flashinfer": "FlashInfer",
    "xqa": "XQA",
    READ_ONLY: "read only",
}


def title(name: str) -> str:
    """A library's name as its makers write it."""
    return TITLES.get(name, name)


def time_cell(row: Row, name: str) -> str:
    """A library's microseconds, in bold if it is the fastest peer."""
    if name not in row.microseconds:
        return "failed" if name in row.failed else "-"
    us = row.microseconds[name]
    text = f"{us:.1f}" if us < 100 else f"{us:.0f}"
    return f"**{text}**" if name == row.fastest_peer else text


def table(rows: list[Row]) -> str:
    """Microseconds per call, and our speed as a multiple of the fastest peer's."""
    names = [*peers_in(rows), READ_ONLY, OURS]
    lines = [["shape", *map(title, names), "speed-up"], ["---", *["---:"] * (len(names) + 1)]]
    for row in rows:
        speedup = row.speedup(OURS)
        cells = [time_cell(row, name) for name in names]
        lines.append([row.shape, *cells, "-" if speedup is None else f"{speedup:.2f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(rows: list[Row]) -> str:
    """The geometric mean and the worst of our speed-ups."""
    speedups = {row.shape: ratio for row in rows if (ratio := row.speedup(OURS)) is not None}
    if not speedups:
        return "Microseconds per call. No shape has a time for both fmha and a peer."
    worst = min(speedups, key=speedups.__getitem__)
    return (
        "Microseconds per call; the speed-up is over the fastest peer, in bold.\n"
        f"Over {len(speedups)} of {len(rows)} shapes its geometric mean is "
        f"{statistics.geometric_mean(speedups.values()):.3f}, "
        f"and the worst is {speedups[worst]:.3f} ({worst})."
    )


def draw_chart(rows: list[Row], heading: str, file: Path) -> None:
    """Draws every library's speed as a multiple of the fastest peer's: ours as bars."""
    # Imported here so that the table needs nothing but Python.
    import matplotlib
    from matplotlib.figure import Figure

    def series(name: str) -> tuple[list[int], list[float]]:
        speedups = {at: ratio for at, row in enumerate(rows) if (ratio := row.speedup(name))}
        return list(speedups), list(speedups.values())

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    bars = axes.bar(*series(OURS), width=0.7, color="#f0b98d", label=OURS)
    axes.bar_label(bars, fmt="%.2f", padding=2)
    for name, marker in zip(peers_in(rows), "osD^vP*X", strict=False):
        axes.scatter(*series(name), s=22, marker=marker, label=title(name), zorder=3)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), [row.shape for row in rows])
    axes.set_ylabel("speed, with the fastest peer as 1")
    axes.set_title(heading)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=8, frameon=False)
    # With no date and fixed ids, the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(file, metadata={"Date": None})


def main() -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="results of one run on one card (default: stdin)")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw a chart")
    parser.add_argument("--title", default="Decode speed", help="the chart's heading")
    args = parser.parse_args()
    try:
        with fileinput.input(args.files) as lines:
            rows = read_rows(lines)
    except (OSError, ValueError) as failure:
        parser.error(f"cannot read the results: {failure}")
    if not rows:
        parser.error("the input holds no results")
    print(f"{table(rows)}\n\n{summary(rows)}")
    if args.chart:
        draw_chart(rows, args.title, args.chart)


if __name__ == "__main__":
    main()
