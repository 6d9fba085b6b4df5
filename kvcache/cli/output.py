"""Printing. Results go to standard output and progress to standard error. Nothing is markup."""

import contextlib
import io
import itertools
import json
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import kvcache as kv
from kvcache._util.memory import describe

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # and halves of emoji


def tolerate_any_text() -> None:
    """Where the terminal's encoding lacks a character, print its escape rather than fail."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def plain(text: str) -> str:
    """Text that cannot steer a terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def say(text: str = "", indent: str = "") -> None:
    """A paragraph, wrapped to the terminal."""
    width = min(shutil.get_terminal_size().columns, 100)
    wrapper = textwrap.TextWrapper(width, indent, indent, break_on_hyphens=False)
    print(wrapper.fill(plain(text)), flush=True)


def as_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Columns, of which the first `left` are words and the rest are figures."""
    lines = [
        header,
        *([f"{c:,}" if type(c) is int else plain(str(c)) for c in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in (header, ["-" * width for width in widths], *lines[1:]):
        cells = (
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        print(f"  {'  '.join(cells)}".rstrip(), flush=True)


def pool_line(pool: kv.PoolStats) -> str:
    unit = "slots" if pool.kind is kv.PoolKind.RECURRENT else "cells"
    return (
        f"{pool.kind} pool: {len(pool.layers)} layers, {pool.size:,} {unit} "
        f"in {' and '.join(pool.formats)}, {describe(pool.nbytes)} ({pool.nbytes:,} bytes)"
    )


@contextlib.contextmanager
def counter(label: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """As `progress`, with a function to call for each item that is done."""
    with progress(label, total) as advance:
        done = itertools.count(1)
        yield lambda: advance(next(done))


@contextlib.contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yield a function to tell how much is done, and if it has changed, of how much.

    A terminal gets a bar that leaves no trace. A log gets a line every ten seconds.
    """
    if not sys.stderr.isatty():
        due = time.monotonic() + 10

        def log(done: int, of: int | None = total) -> None:
            nonlocal due
            if time.monotonic() > due:
                due = time.monotonic() + 10
                note(f"{label}: {done:,}" + (f" of {of:,}" if of else ""))

        yield log
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(plain(label), total=total)
        yield lambda done, of=total: bar.update(task, completed=done, total=of)
