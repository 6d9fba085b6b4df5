"""A picture is lines of text, some of it shaded. The shades repeat what the text already says."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple, TypeAlias

WIDTH = 79

_COLUMN, _ROW, _MARGIN = 8.4, 20, 10  # in pixels


class Shade(Enum):
    NONE = ""
    OWNED = "#bbdefb"
    SHARED = "#ffcc80"
    RESERVED = "#e1bee7"
    CACHED = "#c8e6c9"
    EMPTY = "#eeeeee"


class Ink(NamedTuple):
    text: str
    shade: Shade = Shade.NONE


Line: TypeAlias = list[Ink]


class Picture:
    """Made by `Cache.picture`. `str` gives text of at most 80 columns, and `svg()` a drawing."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._lines = list(lines)

    def __str__(self) -> str:
        return "\n".join("".join(ink.text for ink in line).rstrip() for line in self._lines)

    __repr__ = __str__

    def svg(self) -> str:
        shapes = []
        for row, line in enumerate(self._lines):
            x, y = float(_MARGIN), _MARGIN + row * _ROW
            for text, shade in line:
                if shade.value:
                    box = f'x="{x + _COLUMN / 2:.1f}" y="{y}" width="{len(text) * _COLUMN - 1:.1f}"'
                    shapes.append(f'<rect {box} height="{_ROW - 1}" fill="{shade.value}"/>')
                if words := text.strip():
                    left = x + (len(text) - len(text.lstrip())) * _COLUMN
                    place = f'x="{left:.1f}" y="{y + 14}" textLength="{len(words) * _COLUMN:.1f}"'
                    shapes.append(f"<text {place}>{html.escape(words)}</text>")
                x += len(text) * _COLUMN
        columns = max(map(len, str(self).split("\n"))) + 1
        width, height = (
            round(columns * _COLUMN) + 2 * _MARGIN,
            len(self._lines) * _ROW + 2 * _MARGIN,
        )
        opening = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="14" '
            'xml:space="preserve"><rect width="100%" height="100%" fill="white"/>'
        )
        return "\n".join([opening, *shapes, "</svg>\n"])

    def _repr_svg_(self) -> str:
        return self.svg()


def words(text: str, indent: int = 0) -> list[Line]:
    first, rest = " " * indent, " " * (indent + 2)
    lines = textwrap.wrap(text, WIDTH, initial_indent=first, subsequent_indent=rest)
    return [[Ink(line)] for line in lines]


def grid(labels: Sequence[str], columns: Sequence[Sequence[Ink]]) -> list[Line]:
    """A row for each label, in as many bands as the columns need."""
    margin = max(map(len, labels)) + 3
    size = max((len(ink.text) for column in columns for ink in column), default=0) + 1
    across, lines = max((WIDTH - margin) // size, 1), list[Line]()
    for start in range(0, len(columns), across):
        lines += [[]] * bool(start)
        for row, label in enumerate(labels):
            inks = (column[row] for column in columns[start : start + across])
            padded = [Ink(text.rjust(size), shade) for text, shade in inks]
            lines.append([Ink(f"  {label}".ljust(margin)), *padded])
    return lines
