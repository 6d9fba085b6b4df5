"""Find the values that a program fills into a prompt: times, counters and ids.

A text is a *skeleton* with values in its gaps. A value is known by its *label*: the words before
it, and how often those have come before.
"""

import collections
import functools
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

Label: TypeAlias = tuple[str, int]

_GAP = "\ue000"
_DAY = r"(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?"
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
# A word with a digit; a word of a date; or hexadecimal that happens to have no digit.
_WORD = rf"(?:(?=\w*\d)\w+|(?:{_DAY}|{_MONTH}|[AP]M|(?<=[=-])[a-f]{{3,}}|[a-f]{{8,}})\b)"
_VALUE = re.compile(rf"\b{_WORD}(?:(?:[-:./+]|,? (?:at )?){_WORD})*", re.ASCII)
_TIME = re.compile(
    rf"\d:\d\d|\d+[-/]\d\d?[-/]\d\d|\d\.\d\d?\.\d{{4}}|^{_DAY}\b|{_MONTH} \d|\d {_MONTH}"
    r"|^1\d{9}(\d{3})?(\.\d+)?$"
)
_RANDOM = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-|^[0-9a-f]{16,}$|^(req|msg|run|trace)_", re.I)
_OF_A_REQUEST = re.compile(
    r"\b(req|request|trace|nonce|session|conversation|counter|count|turn|call|run|seq|sequence|step"
    r"|message|header|cch|time|timestamp|date|now|today|remaining)\b"
)
_OF_A_USER = re.compile(
    r"\b(user|customer|client|account|tenant|member|patient|student|employee|org|name|company)s?\b"
)
_OF_THE_PAST = re.compile(r"\b(born|birth|birthday|dob|since|joined|created|expires|signed)\b")


class Value(NamedTuple):
    label: Label
    text: str
    start: int
    gap: int
    """Its place in the skeleton."""

    @property
    def is_volatile(self) -> bool:
        """Whether it looks like something that is new for each request or conversation."""
        if _TIME.search(self.text) and not self.text.isdigit():
            return not _OF_THE_PAST.search(self.label[0])
        if self.is_personal:
            return False
        return any(
            (
                _OF_A_REQUEST.search(self.label[0]),
                _RANDOM.search(self.text),
                _TIME.search(self.text),
            )
        )

    @property
    def is_personal(self) -> bool:
        """Whether the nearest word that tells says that it belongs to a user."""
        for word in reversed(self.label[0].split()):
            if _OF_A_USER.match(word) or _OF_THE_PAST.match(word):
                return True
            if _OF_A_REQUEST.match(word):
                return False
        return False


class Parsed(NamedTuple):
    skeleton: str
    values: dict[Label, Value]


@functools.lru_cache(256)
def parse(text: str) -> Parsed:
    values, lines = {}, []
    seen: collections.Counter[str] = collections.Counter()
    start = gap = 0
    for line in text.split("\n"):
        skeleton, found = _parse_line(line)
        for words, value, own_start, own_gap in found:
            label = words, seen[words]
            seen[words] += 1
            values[label] = Value(label, value, start + own_start, gap + own_gap)
        lines.append(skeleton)
        start, gap = start + len(line) + 1, gap + len(skeleton) + 1
    return Parsed("\n".join(lines), values)


@functools.lru_cache(8192)  # a system prompt with a new time in it has only one new line
def _parse_line(line: str) -> tuple[str, list[tuple[str, str, int, int]]]:
    found, removed, end = [], 0, 0
    for match in _VALUE.finditer(line):
        before = line[max(end, match.start() - 40) : match.start()].rpartition(". ")[2]
        words = " ".join(re.findall(r"[^\W\d_]+", before.lower())[-3:])
        found.append((words, match[0], match.start(), match.start() - removed))
        removed, end = removed + len(match[0]) - len(_GAP), match.end()
    return _VALUE.sub(_GAP, line) if found else line, found


def filled(text: str, values: Mapping[Label, str]) -> str:
    """The text with other values under these labels."""
    pieces, end = [], 0
    for label, value in parse(text).values.items():
        if label in values:
            pieces += [text[end : value.start], values[label]]
            end = value.start + len(value.text)
    return "".join(pieces) + text[end:]


@functools.lru_cache(256)
def steady(text: str) -> str:
    """The text without its volatile values."""
    return filled(text, {k: _GAP for k, each in parse(text).values.items() if each.is_volatile})


@functools.lru_cache(256)
def timeless(text: str) -> str:
    """The text without its times and dates."""
    return filled(text, {k: _GAP for k, v in parse(text).values.items() if _TIME.search(v.text)})


def offset_of(text: str, place: int) -> int:
    """Where the text has this place of its skeleton."""
    passed = (each for each in parse(text).values.values() if each.gap < place)
    return place + sum(len(each.text) - len(_GAP) for each in passed)
