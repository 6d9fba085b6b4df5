"""Find the lines that matter in a log, however it was captured.

A line is recognised wherever it starts, so timestamps and prefixes do not matter, and by any white
space, since PowerShell wraps long ones. A space in a pattern stands for any white space.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TextIO, TypeVar

NUMBER = r"\d{1,12}(?:[.,]\d{1,6})?"
COUNT = r"\d{1,12}"
REST = r"[^\n]{0,2000}"

Event = re.Match[str]
_Method = TypeVar("_Method", bound=Callable[[Any, Event], None])

_BLOCK, _LONGEST_EVENT, _LONGEST_PREFIX = 1 << 16, 4096, 256  # in characters
_COLOUR = re.compile(r"(?:\x1b|\\u001b|#033)\[[0-9;?]*[A-Za-z]")
_DOCKER_LINE_END = '\\n","stream"'


class Line(NamedTuple):
    words: list[str]
    """Each such line has one of them. Looking for a word is far quicker than for a pattern."""
    pattern: str
    method: Callable[[Any, Event], None]


class Lines(list[Line]):
    """The lines that one reader understands. As a decorator, it gives a method its line."""

    def __call__(self, words: str, pattern: str) -> Callable[[_Method], _Method]:
        def register(method: _Method) -> _Method:
            self.append(Line(words.split(), pattern.replace(" ", r"\s+"), method))
            return method

        return register


class Events:
    def __init__(self, readers: Iterable[tuple[object, Lines]]) -> None:
        self._lines = [(reader, line) for reader, lines in readers for line in lines]
        self._words = {word for _, line in self._lines for word in line.words}

    def read(self, text: TextIO) -> Iterator[None]:
        """Give each line to its method, in order, and yield after each block of the text.

        Where two matches overlap, the earlier one counts.
        """
        rest, done = "", 0
        while True:
            block = text.read(_BLOCK) + text.readline(_LONGEST_EVENT)  # so as to split no colour
            clean = rest + _clean(block)
            # An event may begin in the end of a block, so that is read again with the next.
            limit = max(len(clean) - _LONGEST_EVENT, 0) if block else len(clean)
            for event, reader, line in sorted(self._find(clean), key=lambda e: e[0].start()):
                if done <= event.start() < limit:
                    done = event.end()
                    line.method(reader, event)
            yield
            if not block:
                return
            kept = max(limit - _LONGEST_PREFIX, 0)
            rest, done = clean[kept:], max(done, limit) - kept

    def _find(self, text: str) -> Iterator[tuple[Event, object, Line]]:
        vocabulary = " ".join(set(text.split()))  # a log repeats itself, so this is far shorter
        present = {word for word in self._words if word in vocabulary}
        for reader, line in self._lines:
            if not present.isdisjoint(line.words):
                yield from ((event, reader, line) for event in re.finditer(line.pattern, text))


def prefix(event: Event) -> str:
    """What stands before an event in its line, such as the name of the process that wrote it."""
    start = event.start()
    return event.string[max(start - _LONGEST_PREFIX, 0) : start].rpartition("\n")[2]


def number(text: str) -> float:
    """llama.cpp prints a decimal comma in some locales."""
    return float(text.replace(",", "."))


def _clean(text: str) -> str:
    text = _COLOUR.sub("", text).replace("\r", "\n")
    return text.replace(_DOCKER_LINE_END, "\n").replace('\\"', '"')
