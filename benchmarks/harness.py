"""Timing, and the tables that benchmarks return."""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.integration import vllm_install

sys.path.append(str(vllm_install.FOLDER))  # last, so that it hides no installed package


class MissingPeer(Exception):
    """A benchmark needs something that is not installed."""


def peer(module: str):
    if module == "vllm":
        os.environ.update(vllm_install.SETTINGS)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPeer(error.name) from None


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def in_turns(*calls: Callable[[], object], seconds: float = 1.0, least: int = 5) -> list[float]:
    """Each call's median time."""
    return list(map(statistics.median, samples_in_turns(*calls, seconds=seconds, least=least)))


def samples_in_turns(*calls: Callable[[], object], seconds: float, least: int) -> list[list[float]]:
    """Each call's times. They take turns, so that a noisy moment hits them all."""
    repeats = []
    for call in calls:
        call()  # compiles, and touches memory
        repeats.append(max(1, int(2e-3 / _time(call, 1))))
    samples = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    while len(samples[0]) < least or time.perf_counter() < deadline:
        for call, count, own in zip(calls, repeats, samples, strict=True):
            own.append(_time(call, count))
    return samples


def _time(call: Callable[[], object], count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - started) / count


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:,.2f} {unit}"
    return f"{seconds * 1e6:,.1f} µs"


def times(ratio: float) -> str:
    return f"{ratio:,.2f}×"


@dataclass
class Table:
    title: str
    method: str
    header: list[str]
    rows: list[list[object]] = field(default_factory=list)
    draw: Callable[[object], None] | None = None
    """Draws a plot on matplotlib axes."""

    def add(self, *cells: object) -> None:
        self.rows.append([f"{cell:,}" if type(cell) is int else cell for cell in cells])

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        body = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
        return f"## {self.title}\n\n{self.method}\n\n{body}\n"
