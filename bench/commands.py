"""Drives `fmha bench --paced`, which times one round for each shape name that it reads."""

import contextlib
import json
import re
import select
import shlex
import subprocess
import time

from results import OURS, Figures

# How long a command gets to end by itself once its input is closed.
EXIT_SECONDS = 2


class CommandError(Exception):
    """A command gave no time for a shape."""


def split_label(text: str) -> tuple[str, list[str]]:
    """The label and the words of `[LABEL=]COMMAND`.

    >>> split_label("env X=1 fmha"), split_label("old='my bin/fmha'")
    (('fmha', ['env', 'X=1', 'fmha']), ('old', ['my bin/fmha']))
    """
    labelled = re.fullmatch(r"([\w.+-]+)=(.*)", text, re.DOTALL)
    label, command = (labelled[1], labelled[2]) if labelled else (OURS, text)
    words = shlex.split(command)
    if not words:
        raise ValueError("the command is empty")
    return label, words


class Command:
    """A process that is started on demand, and so again after any failure."""

    def __init__(self, words: list[str], timeout: float) -> None:
        self._words = words
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, shape: str) -> None:
        """Starts a round, without waiting for it."""
        if self._process is None:
            # With no buffer on this side, `select` knows whether there is more to read.
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._words, stdin=pipe, stdout=pipe, bufsize=0)
        assert self._process.stdin is not None
        # A process that has ended is reported when its answer is read.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{shape}\n".encode())

    def answer(self) -> Figures:
        """Waits for the figures of the round that was asked for."""
        try:
            figures: Figures = json.loads(self._read_result())
            if "failed" in figures:
                raise CommandError(figures["failed"])
        except (CommandError, ValueError):
            # A fault in a kernel breaks the process's CUDA context for good.
            self.stop()
            raise
        return {key: value for key, value in figures.items() if key not in ("shape", "peer")}

    def time_round(self, shape: str) -> Figures:
        """Times one round of `shape`."""
        self.ask(shape)
        return self.answer()

    def stop(self) -> None:
        """Ends the process, if there is one."""
        process, self._process = self._process, None
        if process is not None:
            with process:
                try:
                    process.communicate(timeout=EXIT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()

    def _read_result(self) -> bytes:
        """The next line that is a result. A profiler round the command may print others."""
        process, deadline = self._process, time.monotonic() + self._timeout
        assert process is not None and process.stdout is not None
        while select.select([process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
            line = process.stdout.readline()
            if not line:
                raise CommandError("the command ended without an answer")
            if line.startswith(b'{"shape"'):
                return line
        process.kill()
        raise CommandError(f"no answer in {self._timeout:g} s")
