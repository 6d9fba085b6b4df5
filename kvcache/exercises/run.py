"""Play chosen operations through the oracle, and draw what happens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from kvcache.conformance import Setup
from kvcache.conformance.engine import Engine
from kvcache.conformance.protocols import protocol_of
from kvcache.conformance.runner import Operation
from kvcache.conformance.violation import Violation
from kvcache.exercises import failures
from kvcache.exercises.board import Board
from kvcache.exercises.program import Program
from kvcache.pictures.canvas import Line, Picture, words

_MOST_CALLS = 30
_MOST_DRAWINGS = 2


class Unmet(Exception):
    """Nothing was wrong, but the cache did not do what the step is about."""


@dataclass
class _Frame:
    """One operation: the calls that it made, and the pages afterwards."""

    calls: list[str]
    drawing: list[Line]


class Run:
    """One cache under the oracle. Sequences are named "A" to "Z".

    Each method raises `Violation` if the oracle objects, and `Unmet` if the cache refuses.
    """

    def __init__(self, adapter: type[Any], program: Program, setup: Setup) -> None:
        self.board, self.setup = Board(), setup
        self._frames: list[_Frame] = []
        program.printed.clear()
        settings = {"program": program, "shown": self.board, "setups": [setup]}
        engine = Engine(type(adapter.__name__, (adapter,), settings))
        description = engine.describe()
        self.runner: Any = protocol_of(description).runner(engine, description, setup)

    def do(self, *operation: Any) -> bool:
        """Run one of the oracle's operations, and say whether the cache accepted it."""
        try:
            return bool(self.runner.run(operation))
        finally:
            self._end_frame()

    def play(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            self.do(*operation)

    def finish(self) -> None:
        """Let every request end, and take a last look at every sequence."""
        try:
            self.runner.finish()
        finally:
            self._end_frame()

    # For a cache

    def begin(self, seq: str, prompt: Iterable[int] = (), reuses: int = 0, **identity: str) -> None:
        self.do("begin", _number(seq), list(prompt), identity)
        if (hit := len(self.runner.live[_number(seq)].rows)) < reuses:
            raise Unmet(f"{seq} reused {hit} tokens, and could have reused {reuses}.")

    def step(self, seq: str, tokens: Iterable[int]) -> None:
        if not self.offer(seq, tokens := list(tokens)):
            length = len(self.runner.live[_number(seq)].rows)
            raise Unmet(failures.refusal(self.board, seq, length, len(tokens)))

    def offer(self, seq: str, tokens: Iterable[int]) -> bool:
        """A step that the cache may refuse."""
        return self.do("step", _number(seq), list(tokens))

    def prefill(self, seq: str, prompt: Iterable[int], reuses: int = 0, **identity: str) -> None:
        """Begin with a prompt, and compute what was not reused, in chunks."""
        self.begin(seq, prompt, reuses, **identity)
        while left := self.runner.live[_number(seq)].prompt:
            self.step(seq, [given.token for given in left[: self.setup.max_batch]])

    def request(self, seq: str, prompt: Iterable[int], reuses: int = 0, **identity: str) -> None:
        self.prefill(seq, prompt, reuses, **identity)
        self.release(seq)

    def fork(self, seq: str, new: str) -> None:
        self.do("fork", _number(seq), _number(new))

    def release(self, seq: str) -> None:
        self.do("release", _number(seq))

    # For a scheduler

    def submit(self, seq: str, prompt: Iterable[int], answer: int) -> None:
        self.do("submit", _number(seq), list(prompt), list(range(100, 100 + answer)), {})

    def tick(self, count: int = 1) -> None:
        self.do("tick", count)

    def cancel(self, seq: str) -> None:
        self.do("cancel", _number(seq))

    def delay(self, stream: int, ticks: int) -> None:
        """From now on, a pass on this stream takes so many ticks."""
        self.do("delay", f"stream {stream}", ticks)

    # Pictures

    def picture(self, drawings: int = 1) -> Picture:
        """The calls since the last picture, and the pages after the last few that changed them."""
        frames, self._frames = self._frames, []
        previous = [[], *(frame.drawing for frame in frames)]
        changed = [at for at, frame in enumerate(frames) if frame.drawing != previous[at]]
        drawn = {*changed[:-1], len(frames) - 1} if frames else set()
        drawn = set(sorted(drawn)[-drawings:])
        lines: list[Line] = []
        calls: list[str] = []
        for at, frame in enumerate(frames):
            calls += frame.calls
            if at in drawn:
                for call in _abridged(calls):
                    lines += words(call)
                lines += [[], *frame.drawing, []] if frame.drawing else [[]]
                calls = []
        return Picture(lines[:-1])

    def failure(self, error: Violation | Unmet) -> tuple[str, Picture]:
        """What went wrong, in words, and the operations that led to it."""
        problem = str(error)
        if isinstance(error, Violation):
            problem = failures.explain(error, self.board, self.runner)
        return problem, self.picture(_MOST_DRAWINGS)

    def _end_frame(self) -> None:
        frame = _Frame(self.board.calls, self.board.draw())
        self.board.calls = []
        if frame.calls:
            self._frames.append(frame)
        elif self._frames:
            self._frames[-1] = replace(self._frames[-1], drawing=frame.drawing)


def _number(seq: str) -> int:
    return ord(seq) - ord("A")


def _abridged(calls: list[str]) -> list[str]:
    if len(calls) <= _MOST_CALLS:
        return calls
    first, last = _MOST_CALLS // 3, _MOST_CALLS * 2 // 3
    return [*calls[:first], f".. {len(calls) - first - last:,} more lines ..", *calls[-last:]]
