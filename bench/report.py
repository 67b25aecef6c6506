"""Shows a run as plain lines, as Markdown, or as charts."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from results import EXACT, FA3, OURS, PEERS, Row, Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WORST_LISTED = 20
# Each chart, and the kinds of shape that it shows.
CHARTS = {"decode": ("decode", "draft"), "prefill": ("extend", "prompt", "encoder")}
BAR_COLOURS = ("#f0b98d", "#a9c7e8", "#b5d9a8")

# Rows of cells, the titles first.
Table = list[list[str]]


@dataclass(frozen=True)
class Comparison:
    """The speed of one build over that of the fastest of some libraries."""

    title: str
    name: str
    over: Collection[str]

    def ratios(self, rows: Sequence[Row]) -> list[tuple[float, Row]]:
        """The rows that have this ratio, the worst first."""
        pairs = ((row.ratio(self.name, self.over), row) for row in rows)
        return sorted(((x, row) for x, row in pairs if x is not None), key=lambda pair: pair[0])


OVER_PEERS = Comparison("over the fastest peer", OURS, PEERS)


def heading(run: Run) -> str:
    """The card, the driver and the versions, and the peers that are missing."""
    versions = ", ".join(f"{_title(name)} {version}" for name, version in run.versions.items())
    missing = (f"{_title(name)} is not timed: {why}." for name, why in run.missing.items())
    return "\n".join([f"{run.card}, driver {run.driver}; {versions}.", *missing])


def line(run: Run, row: Row, width: int) -> str:
    """One shape: each library's microseconds, and then the ratios."""
    times = [f"{name} {_time(row, name)}" for name in _names(run, [row])]
    ratios = [
        f"{ratio:.2f} over {row.fastest(over)}"
        for over in (PEERS, [EXACT], *([name] for name in run.beside))
        if (ratio := row.ratio(OURS, over)) is not None
    ]
    return f"{row.shape:{width}}  {'  '.join(times)}  | {', '.join(ratios) or 'no ratio'}"


def summary(run: Run) -> str:
    """What follows the lines: the means, the worst of random shapes, and the failures."""
    tables = [_means(run, comparison) for comparison in _comparisons(run, run.rows)]
    return _paragraphs(*map(_aligned, [*tables, _worst_beside_fa3(run)]), _failures(run))


def markdown(run: Run) -> str:
    """The means, and a table for each kind of shape."""
    tables = [_means(run, comparison) for comparison in _comparisons(run, run.rows)]
    parts = [heading(run), *map(markdown_table, [*tables, _worst_beside_fa3(run)])]
    parts.append("Times are microseconds per call, with the fastest peer's in bold.")
    parts += [markdown_table(_times(run, kind, rows)) for kind, rows in _by_kind(run.rows).items()]
    return _paragraphs(*parts, _failures(run))


def markdown_table(table: Table) -> str:
    """A table with names in its first column, and figures in the others."""
    if not table:
        return ""
    lines = [table[0], ["---", *["---:"] * (len(table[0]) - 1)], *table[1:]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def draw_charts(run: Run, folder: Path) -> None:
    """Draws the speed over the fastest peer, in each of `CHARTS` that the run has shapes for."""
    # Imported here so that the tables need nothing but Python.
    from matplotlib.figure import Figure

    for chart, kinds in CHARTS.items():
        bars = [(x, row) for row in run.rows if row.kind in kinds if (x := row.ratio(OURS, PEERS))]
        if not bars:
            continue
        figure = Figure(figsize=(10, 5), layout="constrained")
        axes = figure.subplots()
        for kind, colour in zip(kinds, BAR_COLOURS, strict=False):
            if own := {row.shape: ratio for ratio, row in bars if row.kind == kind}:
                drawn = axes.bar(list(own), list(own.values()), color=colour, label=kind)
                axes.bar_label(drawn, fmt="%.2f", label_type="center", fontsize="small")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.margins(x=0.01, y=0.1)
        axes.set_xticks(axes.get_xticks(), axes.get_xticklabels(), rotation=45, ha="right")
        axes.set_ylabel("speed, with the fastest peer as 1")
        axes.set_title(f"{chart.capitalize()} speed, {run.card}")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=len(kinds), frameon=False)
        save_chart(figure, folder / f"{chart}.svg")


def save_chart(figure: "Figure", file: Path) -> None:
    """Writes a chart with no date and fixed ids, so that the same results give the same file."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(file, metadata={"Date": None})


def _title(name: str) -> str:
    return PEERS.get(name, name)


def _names(run: Run, rows: Sequence[Row]) -> list[str]:
    """The libraries that ran or failed on any of `rows`."""
    names = (OURS, *run.beside, EXACT, *PEERS)
    return [name for name in names if any(name in row.us or name in row.failed for row in rows)]


def _time(row: Row, name: str) -> str:
    if name in row.us:
        return f"{row.us[name]:.1f}"
    return "failed" if name in row.failed else "-"


def _by_kind(rows: Sequence[Row]) -> dict[str, list[Row]]:
    kinds = dict.fromkeys(row.kind for row in rows)
    return {kind: [row for row in rows if row.kind == kind] for kind in kinds}


def _comparisons(run: Run, rows: Sequence[Row]) -> list[Comparison]:
    """Those that any of `rows` has a ratio for."""
    found = [OVER_PEERS, Comparison("over our bf16", OURS, [EXACT])]
    for name in run.beside:
        found.append(Comparison(f"over {name}", OURS, [name]))
        found.append(Comparison(f"{name} over the fastest peer", name, PEERS))
    return [comparison for comparison in found if comparison.ratios(rows)]


def _means(run: Run, comparison: Comparison) -> Table:
    """The geometric mean and the worst, for each kind and for all."""
    table = [["kind", "shapes", f"mean {comparison.title}", "worst", "on"]]
    for kind, rows in [*_by_kind(run.rows).items(), ("all", run.rows)]:
        if ratios := comparison.ratios(rows):
            count = str(len(rows)) if len(ratios) == len(rows) else f"{len(ratios)} of {len(rows)}"
            mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
            worst, row = ratios[0]
            table.append([kind, count, f"{mean:.3f}", f"{worst:.3f}", row.shape])
    return table


def _worst_beside_fa3(run: Run) -> Table:
    ratios = Comparison("over FA3", OURS, FA3).ratios(run.rows)
    if run.seed is None or not ratios:
        return []
    table = [[f"the worst of seed {run.seed}", "over FA3", OURS, "FA3", "sizes"]]
    for ratio, row in ratios[:WORST_LISTED]:
        theirs = _time(row, row.fastest(FA3) or "")
        table.append([row.shape, f"{ratio:.2f}", _time(row, OURS), theirs, row.about])
    return table


def _times(run: Run, kind: str, rows: Sequence[Row]) -> Table:
    names = _names(run, rows)
    comparisons = [x for x in _comparisons(run, rows) if x.name == OURS]

    def cells(row: Row) -> Iterator[str]:
        for name in names:
            yield f"**{_time(row, name)}**" if name == row.fastest(PEERS) else _time(row, name)
        for comparison in comparisons:
            ratio = row.ratio(OURS, comparison.over)
            yield "-" if ratio is None else f"{ratio:.2f}"

    titles = [kind, *map(_title, names), *(comparison.title for comparison in comparisons)]
    return [titles, *([row.shape, *cells(row)] for row in rows)]


def _failures(run: Run) -> str:
    return "\n".join(
        f"- {_title(name)} failed on {row.shape}: {why}"
        for row in run.rows
        for name, why in row.failed.items()
    )


def _aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
