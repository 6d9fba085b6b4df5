"""Find the lines that matter in a log, however it was captured.

A line is recognised wherever it starts, so timestamps and prefixes do not matter, and by any white
space, since PowerShell wraps long ones.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TextIO

NUMBER = r"\d{1,12}(?:[.,]\d{1,6})?"
COUNT = r"\d{1,12}"
REST = r"[^\n]{0,2000}"

_BLOCK, _LONGEST_EVENT = 1 << 16, 4096  # in characters
_COLOUR = re.compile(r"(?:\x1b|\\u001b|#033)\[[0-9;?]*[A-Za-z]")


class Line(NamedTuple):
    words: str
    """Each such line has one of them. Looking for a word is far quicker than for a pattern."""
    pattern: str


class Events:
    def __init__(self, lines: Mapping[str, Line]) -> None:
        self._lines = [
            (name, line.words.split(), re.compile(line.pattern.replace(" ", r"\s+")))
            for name, line in lines.items()
        ]
        self._words = {word for _, words, _ in self._lines for word in words}

    def read(self, text: TextIO) -> Iterator[tuple[str, re.Match[str]]]:
        """Each line's name and match, in order. Where two overlap, the earlier one counts."""
        rest = ""
        while (block := text.read(_BLOCK)) or rest:
            clean = _COLOUR.sub("", rest + block).replace("\r", "\n").replace('\\"', '"')
            # An event may begin in the end of a block, so that is read again with the next.
            limit, done = max(len(clean) - _LONGEST_EVENT, 0) if block else len(clean), 0
            for name, event in sorted(self._find(clean), key=lambda each: each[1].start()):
                if done <= event.start() < limit:
                    done = event.end()
                    yield name, event
            rest = clean[max(done, limit) :]

    def _find(self, text: str) -> Iterator[tuple[str, re.Match[str]]]:
        present = {word for word in self._words if word in text}
        for name, words, pattern in self._lines:
            if not present.isdisjoint(words):
                yield from ((name, event) for event in pattern.finditer(text))
