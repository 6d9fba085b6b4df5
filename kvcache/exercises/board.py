"""What the engine has seen of a learner's cache, and a picture of it."""

import string
from dataclasses import dataclass, field

from kvcache._util.arrays import Array
from kvcache.pictures.canvas import Ink, Line, Shade, grid, words

_MOST_COLUMNS = 12


def letter(number: int) -> str:
    """The name of the oracle's sequence: A to Z, and then AA, AB and so on."""
    return (letter(number // 26 - 1) if number >= 26 else "") + string.ascii_uppercase[number % 26]


@dataclass
class Board:
    """A row or a state is labelled by who computed it: "A4" is for A's token at index 4."""

    pages: int = 0
    page_size: int = 1
    state_slots: int = 0
    calls: list[str] = field(default_factory=list)
    rows: dict[int, str] = field(default_factory=dict)  # by cell
    tables: dict[str, dict[int, int]] = field(default_factory=dict)
    states: dict[int, str] = field(default_factory=dict)  # by slot
    slots: dict[str, int] = field(default_factory=dict)
    # Of a scheduler
    largest_batch: int = 0
    first_computed: dict[str, int] = field(default_factory=dict)  # each request's, by index
    is_idle: bool = False  # the last `schedule` gave no chunk
    # Of step 1
    given: dict[str, list[tuple[Array, Array]]] = field(default_factory=dict)  # keys and values
    attended: dict[int, tuple[Array, Array]] = field(default_factory=dict)  # last query and result

    def holders(self, page: int) -> list[str]:
        return [seq for seq, table in self.tables.items() if page in table.values()]

    def cells(self, page: int) -> range:
        return range(page * self.page_size, (page + 1) * self.page_size)

    def write(self, seq: str, start: int, cells: list[int]) -> None:
        self.rows.update({cell: f"{seq}{index}" for index, cell in enumerate(cells, start)})

    def copy(self, source: int, target: int) -> None:
        for old, new in zip(self.cells(source), self.cells(target), strict=True):
            self.rows[new] = self.rows.get(old, ".")

    def draw(self) -> list[Line]:
        """A column for each page, then the block tables, and then a column for each slot."""
        held = {page for table in self.tables.values() for page in table.values()}
        written = {cell // self.page_size for cell in self.rows}
        if not held | written:
            return []
        columns = []
        for page in range(self.pages) if self.pages <= _MOST_COLUMNS else sorted(held | written):
            contents = [self.rows.get(cell, ".") for cell in self.cells(page)]
            columns.append(_column(page, contents, self.holders(page)))
        lines = grid(["page", "rows", *[""] * (self.page_size - 1), "held by"], columns)
        for seq, table in self.tables.items():
            pages = (str(table.get(number, "-")) for number in range(max(table, default=-1) + 1))
            lines += words(f"{seq}'s table: [{', '.join(pages)}]", 2)
        if self.states:
            columns = [
                _column(slot, [label], [seq for seq, own in self.slots.items() if own == slot])
                for slot, label in sorted(self.states.items())
            ]
            lines += [[], *grid(["slot", "state after", "held by"], columns)]
        return lines


def _column(number: int, contents: list[str], holders: list[str]) -> list[Ink]:
    shade = Shade.SHARED if len(holders) > 1 else Shade.OWNED if holders else Shade.EMPTY
    inks = [Ink(text.rjust(3), shade) for text in contents]
    return [Ink(str(number)), *inks, Ink(",".join(holders) or "-")]
