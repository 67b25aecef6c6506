"""The command line that the timing scripts share. Only timing imports PyTorch."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import report
from results import EXACT, OURS, PEERS, Row, Run, describe_failure

if TYPE_CHECKING:
    from libraries import Libraries
    from timing import Race

# What a failure is put down to when it is no one library's, such as a lack of memory.
HARNESS = "the benchmark"


@dataclass(frozen=True)
class Case:
    """A shape that has no tensors yet."""

    shape: str
    kind: str
    set_up: Callable[["Libraries"], "Race"]
    about: str = ""


Named = TypeVar("Named", Case, Row)


def argument_parser(description: str | None, peers: Sequence[str]) -> argparse.ArgumentParser:
    """The options of a script that has calls for these peers."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--only",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        metavar="NAME,..",
        help="only the shapes with these names or kinds; * matches anything",
    )
    parser.add_argument(
        "--peers", nargs="*", choices=peers, metavar="PEER", help=f"some of {', '.join(peers)}"
    )
    parser.add_argument(
        "--beside",
        type=_build,
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="also time the build of fmha whose wheel is unpacked in DIR; may be repeated",
    )
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--json", type=Path, metavar="FILE", help="save the run, after each shape")
    files.add_argument("--load", type=Path, metavar="FILE", help="time nothing: show a saved run")
    parser.add_argument("--markdown", action="store_true", help="print the tables for the docs")
    return parser


def execute(
    parser: argparse.ArgumentParser,
    args: argparse.Namespace,
    cases: Sequence[Case],
    peers: Sequence[str],
    seed: int | None = None,
) -> Run:
    """Times `cases`, or loads a saved run, and prints it. `peers` is the default of `--peers`."""
    # With --markdown, standard output has the tables alone.
    log = partial(print, file=sys.stderr if args.markdown else sys.stdout, flush=True)
    try:
        if args.load:
            run = Run.load(args.load)
            run.rows = _select(run.rows, args.only)
            if not args.markdown:
                lines = (report.line(run, row, _width(run.rows)) for row in run.rows)
                log(report.heading(run), *lines, sep="\n")
        else:
            run = _time(args, _select(cases, args.only), peers, seed, log)
    except (OSError, ValueError) as failure:
        parser.error(str(failure))
    print(report.markdown(run) if args.markdown else f"\n{report.summary(run)}")
    return run


def exit_status(run: Run) -> int:
    """1 if fmha has no time for some shape. A peer's failure is only reported."""
    return int(any(OURS not in row.us for row in run.rows))


def _time(
    args: argparse.Namespace,
    cases: Sequence[Case],
    peers: Sequence[str],
    seed: int | None,
    log: Callable[[str], None],
) -> Run:
    beside = dict(args.beside)
    if len(beside) < len(args.beside):
        raise ValueError("--beside: two builds have the same name")

    try:
        from libraries import Libraries, card, driver
        from timing import measure, release_memory
    except ImportError as failure:
        raise ValueError(f"timing needs PyTorch: {failure}") from None

    libraries = Libraries(peers if args.peers is None else args.peers, beside)
    run = Run(card(), driver(), libraries.versions, libraries.missing, list(beside), seed)
    log(report.heading(run))
    for case in cases:
        row = Row(case.shape, case.kind, case.about)
        try:
            measure(row, partial(case.set_up, libraries))
        except Exception as failure:  # The other shapes still count.
            row.failed[HARNESS] = describe_failure(failure)
        run.rows.append(row)
        log(report.line(run, row, _width(cases)))
        if args.json:
            run.save(args.json)
        if not release_memory():
            log(f"A fault has made the GPU unusable, after {len(run.rows)} of {len(cases)} shapes.")
            break
    return run


def _build(text: str) -> tuple[str, Path]:
    match = re.fullmatch(r"([\w.+-]+)=(.+)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"`{text}` must be NAME=DIR")
    if match[1] in (OURS, EXACT, *PEERS):
        raise argparse.ArgumentTypeError(f"the name `{match[1]}` is taken")
    return match[1], Path(match[2]).expanduser()


def _select(shapes: Sequence[Named], patterns: Sequence[str]) -> list[Named]:
    def matches(shape: Named, pattern: str) -> bool:
        return fnmatchcase(shape.shape, pattern) or fnmatchcase(shape.kind, pattern)

    for pattern in patterns:
        if not any(matches(shape, pattern) for shape in shapes):
            kinds = ", ".join(dict.fromkeys(shape.kind for shape in shapes))
            raise ValueError(f"--only: `{pattern}` matches no shape, and no kind among {kinds}")
    return [x for x in shapes if not patterns or any(matches(x, pattern) for pattern in patterns)]


def _width(shapes: Sequence[Case | Row]) -> int:
    return max(len(shape.shape) for shape in shapes)
