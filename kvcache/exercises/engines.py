"""The engines that a learner's code runs under, each an adapter for the oracle.

They own the tensors and do just what the learner's books say, so a cache cannot find room or rows
that it was not given. They check only that an answer makes sense. The oracle judges the rest.
"""

import contextlib
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from kvcache._util.arrays import Array
from kvcache.conformance import Adapter, Chunk, Feed, Oracle, Refused, SchedulerAdapter, Setup
from kvcache.conformance.schedulers.streams import Task
from kvcache.exercises.board import Board, letter
from kvcache.exercises.books import Books, whole_number
from kvcache.exercises.program import Mistake, Program
from kvcache.spec import CacheFullError

DIM = 4
_SHORT = reprlib.Repr()
_SHORT.maxlist = 40


class _Logged:
    """`marking` makes a subclass for each program, with a `shown` board if it wants a picture."""

    program: ClassVar[Program]
    shown: ClassVar[Board | None] = None
    board: Board

    def _call(self, owner: Any, method: str, *arguments: Any, **labelled: Any) -> Any:
        """The `labelled` arguments are shown with their names, and passed by position too."""
        calls = self.board.calls
        shown = [*map(_describe, arguments), *(f"{k}={v!r}" for k, v in labelled.items())]
        calls.append(f"{method}({', '.join(shown)})")
        arguments += tuple(labelled.values())
        try:
            result = self.program.call(owner, method, *arguments, may_refuse=method == "reserve")
            calls[-1] += f" -> {_describe(result)}" * (result is not None)
            return result
        except CacheFullError as error:
            calls[-1] += f" raised CacheFullError: {error}".rstrip(": ")
            raise Refused(str(error)) from None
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
        self.board.calls.append(f"Cache(dim={DIM})")
        self._cache = self.program.build("Cache", DIM)

    def begin(self, seq: int) -> None:
        self._call(self._cache, "begin", letter(seq))

    def step(self, feed: Feed) -> dict[int, Array]:
        seq, heads = letter(feed.seq), []
        k, v = feed.k[0][:, 0], feed.v[0][:, 0]
        self.board.given.setdefault(seq, []).extend(zip(k, v, strict=True))
        self._call(self._cache, "append", seq, k.copy(), v.copy())
        for q in feed.q[0].swapaxes(0, 1):
            result = self._call(self._cache, "attend", seq, q.copy())
            try:
                heads.append(np.array(result, float))
            except (TypeError, ValueError):
                heads.append(np.zeros(0))
            if heads[-1].shape != q.shape:
                shape = list(q.shape)
                raise Mistake(f"attend must return an array of {shape}, not {_describe(result)}.")
            self.board.attended = dict(enumerate(zip(q, heads[-1], strict=True), feed.start))
        return {0: np.stack(heads, axis=1)}

    def release(self, seq: int) -> None:
        self._call(self._cache, "release", letter(seq))


class PagedEngine(_Logged, Adapter):
    """One attention layer, which may have a window."""

    enlarged_capacity = 0

    def __init__(self, setup: Setup) -> None:
        self.setup, self.board = setup, self.shown or Board()
        self._books = Books(self.program, self.board, setup)
        self._rows = np.full((self.board.pages * setup.block_size, 2, 1, DIM), np.nan)
        self._lengths: dict[int, int] = {}

    def begin(
        self, seq: int, prompt: list[int], salt: str | None = None, adapter: str | None = None
    ) -> int:
        cache, name = self._books.cache, letter(seq)
        self._call(cache, "begin", name)
        hit = self._call(cache, "reuse", name, prompt, salt=salt, lora=adapter) if prompt else 0
        self._lengths[seq] = whole_number(hit, 2**31, "The length that reuse returns")
        self._books.table(name)
        if prompt and (length := self.program.call(cache, "length", name)) != hit:
            raise Mistake(f"reuse returned {hit}, but length({name!r}) is {length}.")
        return self._lengths[seq]

    def step(self, feed: Feed) -> None:
        books, seq, count = self._books, letter(feed.seq), len(feed.tokens)
        if books.window and count > self.setup.max_batch:
            raise Refused("a window's pool is sized for chunks of max_batch")
        for source, target in books.copies(self._call(books.cache, "reserve", seq, count)):
            self._rows[self.board.cells(target)] = self._rows[self.board.cells(source)]
            self.board.copy(source, target)
        cells = books.cells(seq, feed.start, count)[-count:]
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
        rows = self._rows[self._books.cells(letter(seq), self._lengths[seq], 0)]
        return rows[:, 0], rows[:, 1]

    def _run_other_layers(self, feed: Feed) -> None:
        pass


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

    def _run_other_layers(self, feed: Feed) -> None:
        seq = letter(feed.seq)
        if (target := self._slots(seq)[1]) is None:
            raise Mistake(f"After reserve, slots({seq!r}) must give a slot to write to.")
        for other, slot in self.board.slots.items():
            if slot == target and other != seq:
                raise Mistake(f"{seq} is to write to slot {slot}, which still has {other}'s state.")
        self._states[target] = feed.advance(1, self.state(feed.seq, 1))
        self.board.states[target] = f"{seq}{feed.start + len(feed.tokens) - 1}"

    def _slots(self, seq: str) -> list[int | None]:
        given = self.program.call(self._books.cache, "slots", seq)
        if not (isinstance(given, list | tuple) and len(given) == 2):
            raise Mistake(f"slots must return (source, target), not {given!r}.")
        size = self.board.state_slots
        return [None if slot is None else whole_number(slot, size, "A slot") for slot in given]


class SerialEngine(_Logged, SchedulerAdapter):
    """Runs a learner's scheduler, and waits for each pass before it schedules the next."""

    overlaps = False

    def __init__(self, setup: Setup, oracle: Oracle) -> None:
        self.oracle, self.board = oracle, self.shown or Board()
        self._books = Books(self.program, self.board, setup)
        self._watch_releases()
        self._chunk_size = setup.max_batch
        self.board.calls.append(f"Scheduler(cache, chunk_size={setup.max_batch})")
        self._scheduler = self.program.build("Scheduler", self._books.cache, setup.max_batch)
        self._numbers: dict[str, int] = {}  # the oracle's, by name
        self._left: dict[str, int] = {}  # tokens to come
        self._cancelled: set[str] = set()
        self._released: set[str] = set()  # since `schedule` was last called
        self._in_flight: set[str] = set()  # those with a chunk that is not finished
        self._released_in_flight: set[str] = set()
        self._passes: dict[str, tuple[list[Any], Task]] = {}  # by stream

    def submit(self, request: int, prompt: list[int], max_tokens: int) -> None:
        seq = letter(request)
        self._numbers[seq], self._left[seq] = request, max_tokens
        self._call(self._scheduler, "submit", seq, prompt, max_tokens=max_tokens)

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
        self.board.is_idle = not batch
        if not batch:
            return
        chunks, copies, places = [], [], []
        for each in batch:
            cells = self._cells(each)
            self._in_flight.add(each.seq)
            self.board.first_computed.setdefault(each.seq, each.start)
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
        if not all(hasattr(chunk, name) for name in ("seq", "start", "tokens", "copies")):
            raise Mistake(f"A chunk has .seq, .start, .tokens and .copies, unlike {chunk!r}.")
        if chunk.seq not in self._numbers or not chunk.tokens:
            raise Mistake(f"A chunk needs a request's name and some tokens, unlike {chunk!r}.")
        if len(chunk.tokens) > self._chunk_size:
            raise Mistake(f"schedule gave {_span(chunk)}, which is longer than chunk_size.")
        if chunk.seq in self._in_flight:
            raise Mistake(f"schedule gave {_span(chunk)}, but {chunk.seq} has a chunk in flight.")
        if chunk.seq in self._cancelled:
            raise Mistake(f"schedule gave a chunk for {chunk.seq}, whose client has gone.")
        try:
            return self._books.cells(chunk.seq, chunk.start, len(chunk.tokens))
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
                if (token := self._finish(chunk, sampled)) is not None:
                    self._left[chunk.seq] -= 1
                    tokens = [whole_number(token, 2**63, "The token that finish returns")]
                    self.oracle.reply(self._numbers[chunk.seq], tokens, not self._left[chunk.seq])

    def _finish(self, chunk: Any, sampled: int) -> Any:
        self._in_flight.remove(chunk.seq)
        was_released = chunk.seq in self._released_in_flight
        self._released_in_flight.discard(chunk.seq)
        try:
            return self.program.call(self._scheduler, "finish", chunk, sampled)
        except Mistake as error:
            if was_released:  # no fault in itself, if its pages are held in some other way
                cause = f"{chunk.seq} was released while {_span(chunk)} was in flight."
                raise Mistake(f"{cause}\n{error}") from None
            raise

    def _watch_releases(self) -> None:
        """The scheduler calls the cache itself, and the picture needs to know who lost pages."""
        cache = self._books.cache

        def noted(seq: str) -> Any:
            self.board.calls.append(f"  cache.release({seq!r})")
            self.board.tables.pop(seq, None)
            self._released.add(seq)
            self._released_in_flight |= {seq} & self._in_flight
            return type(cache).release(cache, seq)

        with contextlib.suppress(AttributeError):  # a class with __slots__ gets a poorer picture
            cache.release = noted


class OverlappedEngine(SerialEngine):
    """Keeps a pass in flight on each of two streams. Either may finish first."""

    streams = ("stream 1", "stream 2")
    overlaps = True


def _span(chunk: Any) -> str:
    last = chunk.start + len(chunk.tokens) - 1
    return f"{chunk.seq}{chunk.start}" + (f"-{last}" if last > chunk.start else "")


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<array of {list(value.shape)}>"
    if isinstance(value, list) and len(value) > 4 and type(first := value[0]) is int:
        if value == list(range(first, first + len(value))):
            return f"[{first}, {first + 1}, ..., {value[-1]}]"
        if len(value) > 6 and value[:-1] == list(range(first, first + len(value) - 1)):
            return f"[{first}, {first + 1}, ..., {value[-2]}, {value[-1]}]"
        if value == [first] * len(value):
            return f"[{first}] * {len(value)}"
    return _SHORT.repr(value)
