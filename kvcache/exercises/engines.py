"""The engines that a learner's code runs under, each an adapter for the oracle.

They own the tensors and do just what the learner's books say, so a cache cannot find room or rows
that it was not given. They check only that an answer makes sense. The oracle judges the rest.
"""

import contextlib
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from kvcache._util.arrays import Array
from kvcache.conformance import Adapter, Chunk, Feed, Oracle, Refused, SchedulerAdapter, Setup
from kvcache.conformance.schedulers.streams import Task
from kvcache.exercises.board import Board, letter
from kvcache.exercises.program import Mistake, Program
from kvcache.spec import CacheFullError

DIM = 4
_SHORT = reprlib.Repr()
_SHORT.maxlist = 40


class Books:
    """Calls a learner's cache, checks the form of its answers, and notes them on the board."""

    def __init__(self, program: Program, board: Board, setup: Setup, name: str, *more: int) -> None:
        self.program, self.board = program, board
        board.page_size = setup.block_size
        board.pages = setup.options.get("pages", setup.capacity // setup.block_size)
        self.cache = program.build(name, board.pages, board.page_size, *more)

    def table(self, seq: str) -> dict[int, int]:
        given = self.program.call(self.cache, "table", seq)
        if not isinstance(given, Mapping | list | tuple):
            raise Mistake(f"table({seq!r}) must return a dict or a list of pages, not {given!r}.")
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        table = {
            _index(number, 2**31, f"A key of {seq}'s table"): self._page(page, f"{seq}'s table")
            for number, page in pairs
            if page is not None
        }
        self.board.tables[seq] = table
        return table

    def cells(self, seq: str, start: int, stop: int) -> list[int]:
        """Where the tokens from `start` up to `stop` are. A pass needs all of them at once."""
        table, size = self.table(seq), self.board.page_size
        tokens: dict[int, int] = {}  # by cell
        for index in range(start, stop):
            if index // size not in table:
                raise Mistake(
                    f"{seq} needs a cell for its token {index}, but its table has no entry "
                    f"{index // size}."
                )
            cell = table[index // size] * size + index % size
            if cell in tokens:
                raise Mistake(f"{seq}'s tokens {tokens[cell]} and {index} are in the same cell.")
            tokens[cell] = index
        return list(tokens)

    def copies(self, given: Any) -> list[tuple[int, int]]:
        is_list = isinstance(given, list | tuple)
        if not (is_list and all(isinstance(c, list | tuple) and len(c) == 2 for c in given)):
            raise Mistake(f"reserve must return a list of (from, to) pages, or []; not {given!r}.")
        return [(self._page(old, "a copy"), self._page(new, "a copy")) for old, new in given]

    def _page(self, page: Any, place: str) -> int:
        return _index(page, self.board.pages, f"A page in {place}")


class _Logged:
    """`marking` makes a subclass for each program, with a `shown` board if it wants a picture."""

    program: ClassVar[Program]
    shown: ClassVar[Board | None] = None
    board: Board

    def _call(self, owner: Any, method: str, *arguments: Any) -> Any:
        calls = self.board.calls
        calls.append(f"{method}({', '.join(map(_describe, arguments))})")
        try:
            result = self.program.call(owner, method, *arguments, may_refuse=method == "reserve")
            calls[-1] += f" -> {_describe(result)}" * (result is not None)
            return result
        except CacheFullError as error:
            calls[-1] += " raised CacheFullError"
            raise Refused(f"CacheFullError: {error}".rstrip(": ")) from None
        finally:
            self._note_printed()

    def _note_printed(self) -> None:
        self.board.calls += [f"printed: {line}" for line in self.program.printed]
        self.program.printed.clear()


class AttentionEngine(_Logged, Adapter):
    """Step 1, where the learner keeps the rows. Two query heads share one head of keys."""

    enlarged_capacity = 0

    def __init__(self, setup: Setup) -> None:
        self.board = self.shown or Board()
        self._cache = self.program.build("Cache", DIM)

    def begin(self, seq: int) -> None:
        self._call(self._cache, "begin", letter(seq))

    def step(self, feed: Feed) -> dict[int, Array]:
        seq, heads = letter(feed.seq), []
        self._call(self._cache, "append", seq, feed.k[0][:, 0], feed.v[0][:, 0])
        for q in feed.q[0].swapaxes(0, 1):
            result = self._call(self._cache, "attend", seq, q.copy())
            try:
                heads.append(np.array(result, float))
            except (TypeError, ValueError):
                heads.append(np.zeros(0))
            if heads[-1].shape != q.shape:
                shape = list(q.shape)
                raise Mistake(f"attend must return an array of {shape}, not {_describe(result)}.")
        return {0: np.stack(heads, axis=1)}

    def release(self, seq: int) -> None:
        self._call(self._cache, "release", letter(seq))


class PagedEngine(_Logged, Adapter):
    """One attention layer, which may have a window."""

    enlarged_capacity = 0

    def __init__(self, setup: Setup) -> None:
        self.setup, self.board = setup, self.shown or Board()
        self._window: int | None = getattr(setup.layers[0], "window", None)
        self._books = Books(self.program, self.board, setup, *self._class())
        self._rows = np.full((self.board.pages * setup.block_size, 2, 1, DIM), np.nan)
        self._lengths: dict[int, int] = {}

    def begin(
        self, seq: int, prompt: list[int], salt: str | None = None, adapter: str | None = None
    ) -> int:
        cache, name = self._books.cache, letter(seq)
        self._call(cache, "begin", name)
        hit = self._call(cache, "reuse", name, prompt, salt, adapter) if prompt else 0
        self._lengths[seq] = _index(hit, 2**31, "The length that reuse returns")
        self._books.table(name)
        return self._lengths[seq]

    def step(self, feed: Feed) -> None:
        books, seq, count = self._books, letter(feed.seq), len(feed.tokens)
        if self._window and count > self.setup.max_batch:
            raise Refused("a window's pool is sized for chunks of max_batch")
        for source, target in books.copies(self._call(books.cache, "reserve", seq, count)):
            self._rows[self.board.cells(target)] = self._rows[self.board.cells(source)]
            self.board.copy(source, target)
        cells = books.cells(seq, self._first_visible(feed.start), feed.start + count)[-count:]
        self._rows[cells] = np.stack([feed.k[0], feed.v[0]], axis=1)
        self.board.write(seq, feed.start, cells)
        self._run_other_layers(feed)
        self._call(books.cache, "commit", seq, list(feed.tokens))
        self._lengths[feed.seq] += count
        for other in list(self.board.tables) if self.shown else ():  # a fault may have changed it
            books.table(other)

    def fork(self, seq: int, new: int) -> None:
        self._call(self._books.cache, "fork", letter(seq), letter(new))
        self._lengths[new] = self._lengths[seq]

    def release(self, seq: int) -> None:
        self._call(self._books.cache, "release", letter(seq))
        self.board.tables.pop(letter(seq), None)
        self.board.slots.pop(letter(seq), None)

    def read(self, seq: int, layer: int) -> tuple[Array, Array]:
        length = self._lengths[seq]
        rows = self._rows[self._books.cells(letter(seq), self._first_visible(length), length)]
        return rows[:, 0], rows[:, 1]

    def _class(self) -> tuple[Any, ...]:
        """The name of the learner's class, and its arguments after the pages and their size."""
        return ("WindowCache", self._window) if self._window else ("Cache",)

    def _run_other_layers(self, feed: Feed) -> None:
        pass

    def _first_visible(self, index: int) -> int:
        return max(index + 1 - self._window, 0) if self._window else 0


class HybridEngine(PagedEngine):
    """An attention layer, and then a recurrent one."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._states: dict[int, Mapping[str, Array]] = {}  # by slot

    def state(self, seq: int, layer: int) -> Mapping[str, Array] | None:
        source, _ = self._slots(letter(seq))
        if source is None:
            self.board.slots.pop(letter(seq), None)
            return None
        self.board.slots[letter(seq)] = source
        return self._states.get(source, {"memory": np.full(2, np.nan)})

    def _class(self) -> tuple[Any, ...]:
        return "HybridCache", self.setup.options["slots"]

    def _run_other_layers(self, feed: Feed) -> None:
        seq = letter(feed.seq)
        if (target := self._slots(seq)[1]) is None:
            raise Mistake(f"After reserve, slots({seq!r}) must give a slot to write to.")
        self._states[target] = feed.advance(1, self.state(feed.seq, 1))
        self.board.states[target] = f"{seq}{feed.start + len(feed.tokens) - 1}"

    def _slots(self, seq: str) -> list[int | None]:
        given = self.program.call(self._books.cache, "slots", seq)
        if not (isinstance(given, list | tuple) and len(given) == 2):
            raise Mistake(f"slots must return (source, target), not {given!r}.")
        size = self.setup.options["slots"]
        return [None if slot is None else _index(slot, size, "A slot") for slot in given]


class SerialEngine(_Logged, SchedulerAdapter):
    """Runs a learner's scheduler, and waits for each pass before it schedules the next."""

    overlaps = False

    def __init__(self, setup: Setup, oracle: Oracle) -> None:
        self.oracle, self.board = oracle, self.shown or Board()
        self._books = Books(self.program, self.board, setup, "Cache")
        self._watch_releases()
        self._scheduler = self.program.build("Scheduler", self._books.cache, setup.max_batch)
        self._numbers: dict[str, int] = {}  # the oracle's, by name
        self._left: dict[str, int] = {}  # tokens to come
        self._cancelled: set[str] = set()
        self._released: set[str] = set()  # since `schedule` was last called
        self._passes: dict[str, tuple[list[Any], Task]] = {}  # by stream

    def submit(self, request: int, prompt: list[int], max_tokens: int) -> None:
        seq = letter(request)
        self._numbers[seq], self._left[seq] = request, max_tokens
        self._call(self._scheduler, "submit", seq, prompt, max_tokens)

    def cancel(self, request: int) -> None:
        self._cancelled.add(letter(request))
        self._call(self._scheduler, "cancel", letter(request))

    def tick(self) -> None:
        self._collect()
        if idle := [stream for stream in self.streams if stream not in self._passes]:
            self._launch(idle[0])
        if not self.overlaps:
            self.oracle.synchronize()
            self._collect()
        self._note_printed()

    def _launch(self, stream: str) -> None:
        self._released.clear()
        batch = self.program.call(self._scheduler, "schedule")
        if not isinstance(batch, list):
            raise Mistake(f"schedule must return a list of chunks, not {batch!r}.")
        if not batch:
            return
        chunks, copies, places = [], [], []
        for each in batch:
            cells = self._cells(each)
            chunks.append(Chunk(self._numbers[each.seq], each.start, list(each.tokens), {0: cells}))
            copies += self._books.copies(each.copies)
            pages = dict.fromkeys(cell // self.board.page_size for cell in cells[each.start :])
            places.append(f"{_span(each)} in pages {list(pages)}")
        self.board.calls.append(f"schedule() -> {', '.join(places)}")
        self.board.largest_batch = max(self.board.largest_batch, len(batch))

        def run() -> list[int]:
            for source, target in copies:
                self.oracle.copy(self.board.cells(source), self.board.cells(target))
                self.board.copy(source, target)
            for chunk in chunks:
                cells: Any = chunk.cells[0][chunk.start :]
                self.board.write(letter(chunk.request), chunk.start, cells)
            if self.overlaps:
                self.board.calls.append(f"  the device writes {', '.join(map(_span, batch))}")
            return [sample.tokens[0] for sample in self.oracle.forward(chunks)]

        self._passes[stream] = batch, self.oracle.launch(run, stream)

    def _cells(self, chunk: Any) -> list[int]:
        """Those that a chunk reads, ending with those that it writes."""
        if getattr(chunk, "seq", None) not in self._numbers or not chunk.tokens:
            raise Mistake(f"A chunk needs a request and some tokens, unlike {chunk!r}.")
        if chunk.seq in self._cancelled:
            raise Mistake(f"schedule gave a chunk for {chunk.seq}, whose client has gone.")
        try:
            return self._books.cells(chunk.seq, 0, chunk.start + len(chunk.tokens))
        except Mistake:
            if chunk.seq in self._released:
                raise Mistake(
                    f"schedule gave a chunk for {chunk.seq}, and also preempted it."
                ) from None
            raise

    def _collect(self) -> None:
        for stream, (batch, task) in list(self._passes.items()):
            if not task.done():
                continue
            del self._passes[stream]
            if self.overlaps:
                self.board.calls.append(f"finish({', '.join(map(_span, batch))})")
            for chunk, sampled in zip(batch, task.result(), strict=True):
                token = self.program.call(self._scheduler, "finish", chunk, sampled)
                if token is not None:
                    self._left[chunk.seq] -= 1
                    tokens = [_index(token, 2**63, "The token that finish returns")]
                    self.oracle.reply(self._numbers[chunk.seq], tokens, not self._left[chunk.seq])

    def _watch_releases(self) -> None:
        """The scheduler calls the cache itself, and the picture needs to know who lost pages."""
        cache = self._books.cache

        def noted(seq: str) -> Any:
            self.board.calls.append(f"  cache.release({seq!r})")
            self.board.tables.pop(seq, None)
            self._released.add(seq)
            return type(cache).release(cache, seq)

        with contextlib.suppress(AttributeError):  # a class with __slots__ gets a poorer picture
            cache.release = noted


class OverlappedEngine(SerialEngine):
    """Keeps a pass in flight on each of two streams. Either may finish first."""

    streams = ("stream 1", "stream 2")
    overlaps = True


def _index(value: Any, limit: int, what: str) -> int:
    if not (isinstance(value, int | numbers.Integral) and 0 <= int(value) < limit):
        bounds = f"from 0 to {limit - 1}" if limit < 2**31 else "that is not negative"
        raise Mistake(f"{what} must be a whole number {bounds}, not {_SHORT.repr(value)}.")
    return int(value)


def _span(chunk: Any) -> str:
    last = chunk.start + len(chunk.tokens) - 1
    return f"{chunk.seq}{chunk.start}" + (f"-{last}" if last > chunk.start else "")


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<array of {list(value.shape)}>"
    if isinstance(value, list) and len(value) > 4 and type(first := value[0]) is int:
        if value == list(range(first, first + len(value))):
            return f"[{first}, {first + 1}, ..., {value[-1]}]"
        if value == [first] * len(value):
            return f"[{first}] * {len(value)}"
    return _SHORT.repr(value)
