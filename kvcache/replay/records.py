"""Split a stream of text into a trace's records, holding only one in memory at a time.

A record is a JSON value or a line of bare numbers. JSON values may stand one on a line, run
together as `cat` leaves them, be spread over lines, or be the items of one large array. A file
of plain prompts has one on each line.
"""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any, TextIO

from kvcache._util.memory import describe
from kvcache.errors import InvalidInputError

LONGEST_RECORD = 16 << 20  # characters: over 2 million token ids

_BLOCK = 1 << 20
_GAP = re.compile(r"[\s,\ufeff]*")
_ARRAY = re.compile(r"\[\s*(?=[\[{])")
_NUMBERS = re.compile(r"\d[\d, \t]*+(?=\n|\Z)", re.ASCII)
_WORDS = re.compile(r'(?![\s\ufeff\[]*[{"])[\s\ufeff]*+.*?[^\W\d]')  # a letter, and no JSON
_WITH_WHOLE_FLOATS_AS_INTS = json.JSONDecoder(  # a data frame writes 512 as 512.0
    parse_float=lambda text: int(float(text)) if float(text).is_integer() else float(text)
)


class Records:
    """`line` is the number of the line on which the latest record, or a bad one, began."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._at = text, "", 0
        self._json = _WITH_WHOLE_FLOATS_AS_INTS
        self.line = 1

    def keep_floats(self) -> Any:
        """Leave 1.0 a float from now on, as a template shows it. Reads the latest record again."""
        self._json = json.JSONDecoder()
        return self._record()[0]

    def starts_with_words(self) -> bool:
        """Whether the first line is neither JSON nor numbers. Ask before reading a record."""
        self._read_more()
        return bool(_WORDS.match(self._buffer))

    def lines(self) -> Iterator[str]:
        """The lines that are not blank, in place of records."""
        while self._at < len(self._buffer) or self._read_more():
            end = self._buffer.find("\n", self._at) + 1
            if not end and self._read_more():
                continue
            end = end or len(self._buffer)
            if (line := self._buffer[self._at : end].strip("\ufeff\n")).strip():
                yield line
            self._go_to(end)

    def __iter__(self) -> Iterator[Any]:
        in_array = False
        while self._skip_gap():
            if len(self._buffer) - self._at < _BLOCK // 2:
                self._read_more()
            if not in_array and (opening := _ARRAY.match(self._buffer, self._at)):
                in_array, end = True, opening.end()
            elif in_array and self._buffer[self._at] == "]":
                in_array, end = False, self._at + 1
            else:
                record, end = self._record()
                yield record
            self._go_to(end)
        if in_array:
            raise InvalidInputError("the JSON array is cut short")

    def _skip_gap(self) -> bool:
        """Go to the next record. False at the end of the text."""
        skipped = 0
        while skipped <= LONGEST_RECORD:
            gap = _GAP.match(self._buffer, self._at)
            assert gap
            self._go_to(gap.end())
            if self._at < len(self._buffer):
                return True
            if not self._read_more():
                return False
            skipped += gap.end() - gap.start()
        raise InvalidInputError(f"it follows over {describe(LONGEST_RECORD)} of blanks, the limit")

    def _record(self) -> tuple[Any, int]:
        """The next record and its end. What seems broken may only be cut off by the buffer."""
        while True:
            buffer, at = self._buffer, self._at
            numbers = _NUMBERS.match(buffer, at)
            if numbers and numbers.end() == len(buffer) and self._read_more():
                continue
            try:
                if numbers:
                    return list(map(int, numbers[0].replace(",", " ").split())), numbers.end()
                return self._json.raw_decode(buffer, at)
            except (ValueError, RecursionError) as error:
                near_the_end = getattr(error, "pos", 0) > len(buffer) - 16
                if not ((near_the_end or "Unterminated" in str(error)) and self._read_more()):
                    raise _unreadable(buffer[at : at + 100].partition("\n")[0], error) from None

    def _read_more(self) -> bool:
        """Double what is left in the buffer. False, with nothing changed, at the end."""
        left = len(self._buffer) - self._at
        more = self._text.read(min(max(left, _BLOCK), max(LONGEST_RECORD - left, 1)))
        if more and left >= LONGEST_RECORD:
            raise InvalidInputError(f"it is longer than the limit of {describe(LONGEST_RECORD)}")
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _go_to(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end


def _unreadable(start: str, error: Exception) -> InvalidInputError:
    message = f"{reprlib.repr(start)} is neither a JSON object nor a list of token ids"
    if isinstance(error, json.JSONDecodeError):
        message += f" ({error.msg.removesuffix(' at').removesuffix(' starting')})"
    if _WORDS.match(start):
        message += ". A file with a plain prompt on each line must be named *.txt"
    return InvalidInputError(message)
