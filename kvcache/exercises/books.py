"""Read a learner's books, and check that they make sense before an engine acts on them."""

import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

from kvcache.conformance import Setup
from kvcache.exercises.board import Board
from kvcache.exercises.program import Mistake, Program


class Books:
    """Calls a learner's cache, checks the form of its answers, and notes them on the board."""

    def __init__(self, program: Program, board: Board, setup: Setup) -> None:
        self.program, self.board = program, board
        self.window: int | None = getattr(setup.layers[0], "window", None)
        board.page_size = setup.block_size
        board.pages = setup.options.get("pages", setup.capacity // setup.block_size)
        board.state_slots = setup.options.get("slots", 0)
        name, sizes = "Cache", {"pages": board.pages, "page_size": board.page_size}
        if self.window:
            name, sizes["window"] = "WindowCache", self.window
        if board.state_slots:
            name, sizes["slots"] = "HybridCache", board.state_slots
        board.calls.append(f"{name}({', '.join(f'{key}={n}' for key, n in sizes.items())})")
        self.cache = program.build(name, *sizes.values())

    def table(self, seq: str) -> dict[int, int]:
        given = self.program.call(self.cache, "table", seq)
        if not isinstance(given, Mapping | list | tuple):
            raise Mistake(f"table({seq!r}) must return a dict or a list of pages, not {given!r}.")
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        table = {
            whole_number(number, 2**31, f"A key of {seq}'s table"): self._page(
                page, f"{seq}'s table"
            )
            for number, page in pairs
            if page is not None
        }
        self.board.tables[seq] = table
        return table

    def cells(self, seq: str, length: int, count: int) -> list[int]:
        """The cells that a pass needs at once, to add `count` tokens to a sequence of this length.

        Those that it only reads come first.
        """
        table, size = self.table(seq), self.board.page_size
        start = max(length + 1 - self.window, 0) if self.window else 0
        tokens: dict[int, int] = {}  # by cell
        for index in range(start, length + count):
            if index // size not in table:
                sees = f" With a window of {self.window}, its token {length} still sees that one."
                raise Mistake(
                    f"{seq} needs a cell for its token {index}, but its table has no entry "
                    f"{index // size}.{sees if self.window and index < length else ''}"
                )
            cell = table[index // size] * size + index % size
            if cell in tokens:
                raise Mistake(
                    f"{seq}'s tokens {tokens[cell]} and {index} are in the same cell: its table "
                    f"lists page {cell // size} twice."
                )
            tokens[cell] = index
        return list(tokens)

    def copies(self, given: Any) -> list[tuple[int, int]]:
        is_list = isinstance(given, list | tuple)
        if not (is_list and all(isinstance(c, list | tuple) and len(c) == 2 for c in given)):
            raise Mistake(f"reserve must return a list of (from, to) pages, or []; not {given!r}.")
        return [(self._page(old, "a copy"), self._page(new, "a copy")) for old, new in given]

    def _page(self, page: Any, place: str) -> int:
        return whole_number(page, self.board.pages, f"A page in {place}")


def whole_number(value: Any, limit: int, what: str) -> int:
    if not (isinstance(value, int | numbers.Integral) and 0 <= int(value) < limit):
        bounds = f"from 0 to {limit - 1}" if limit < 2**31 else "that is not negative"
        raise Mistake(f"{what} must be a whole number {bounds}, not {reprlib.repr(value)}.")
    return int(value)
