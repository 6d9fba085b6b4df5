"""A pretend model and its memory. Each cell remembers which row or state it holds.

A wrong read is not yet a fault, since a scheduler may run a pass only to throw its result away.
It spoils what the pass writes and samples from there on, as it would in a real model. The fault is
reported, with its first cause, when a spoilt token reaches a client.
"""

import collections
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, TypeAlias

from kvcache.conformance.adapter import Setup
from kvcache.conformance.reference import visible
from kvcache.conformance.schedulers.requests import Request
from kvcache.conformance.violation import Violation
from kvcache.layers import attention_layers, recurrent_layers

Cell: TypeAlias = Hashable
"""Any name for the place of one row or one state. All layers and devices share one set of names.

So layers with tensors of their own put the layer in the name. An adapter may also store serial
numbers in the engine's real tensors, and give what it reads back as the cells. The engine's own
copies then need no `Oracle.copy`.
"""
Key: TypeAlias = tuple[str, int, int, int | None]
"""The rule ("rows" or "state"), the layer, the fingerprint, and for a drafter the next token."""


@dataclass(frozen=True)
class Chunk:
    """One request's part of a pass: `tokens` from index `start` on, and then any `drafts`."""

    request: int
    start: int
    tokens: Sequence[int]
    cells: Mapping[int, Sequence[Cell]] = field(default_factory=dict)
    """By attention layer, where the rows are read. The last are those of the tokens and drafts.

    Rows that have left a window may be left out.
    """
    _: KW_ONLY
    drafts: Sequence[int] = ()
    parents: Sequence[int] | None = None
    """For a tree: the earlier draft that each draft follows, or -1. By default it is a chain.

    The engine moves the accepted rows into place with `Oracle.copy`.
    """
    writes: Mapping[int, Sequence[Cell]] = field(default_factory=dict)
    """By layer, where the tokens' and drafts' rows are written, if not at the end of `cells`."""
    states: Mapping[int, tuple[Cell | None, Mapping[int, Cell]]] = field(default_factory=dict)
    """By recurrent layer: where its state is read, or None for zeros; and where states are written.

    Each of those is keyed by the count of tokens and drafts, up to the one that it follows.
    """


class Sample(NamedTuple):
    tokens: list[int]
    """The drafts that were accepted, and one token more. Inside a prompt it is of no use."""
    accepted: list[int]
    """Which of the chunk's drafts those were."""


class Content(NamedTuple):
    """What a cell holds. It is the right thing to read if its `key` is the one that is wanted."""

    key: Key | None
    origin: str
    weights: int = 0
    """The oldest weights that had a part in it, as a count of reloads."""
    fault: Violation | None = None


ZEROS = Content(None, "zeros")
GARBAGE = Content(None, "what a failed pass or transfer left")
UNWRITTEN = Content(None, "nothing: no pass or transfer has written it yet")


class Work:
    """A chunk while it is computed. Its tokens and drafts are numbered together, from 0."""

    def __init__(self, chunk: Chunk, request: Request, weights: int) -> None:
        self.chunk, self.request, self.weights = chunk, request, weights
        known, fed = len(chunk.tokens), [*chunk.tokens, *chunk.drafts]
        self.count = len(fed)
        request.extend(chunk.start + self.count + 1)
        self.path = list(range(known))
        """The tokens and the accepted drafts. `path[n]` has the index `start + n`."""
        parents = range(-1, len(chunk.drafts) - 1) if chunk.parents is None else chunk.parents
        for number, (draft, parent) in enumerate(zip(chunk.drafts, parents, strict=True), known):
            if known + parent == self.path[-1] and draft == request.tokens[self.stop]:
                self.path.append(number)
        self.spoilt_from = self.stop
        self.fault: Violation | None = None
        for index, token in enumerate(chunk.tokens, chunk.start):
            if token != (right := request.tokens[index]):
                what = f"a pass was given a wrong token {index} for request {request.number}"
                self.spoil(index, Violation("answer", what, right, token))

    @property
    def stop(self) -> int:
        return self.chunk.start + len(self.path)

    def spoil(self, index: int, fault: Violation) -> None:
        if (index := max(index, self.chunk.start)) < self.spoilt_from:
            self.spoilt_from, self.fault = index, fault

    def fault_at(self, index: int) -> Violation | None:
        return self.fault if index >= self.spoilt_from else None

    def sample(self) -> Sample:
        request, known = self.request, len(self.chunk.tokens)
        tokens = []
        for index in range(self.chunk.start + known, self.stop + 1):
            request.faults[index] = fault = self.fault_at(index - 1)
            is_right = not fault and index >= request.prompt_length
            tokens.append(request.tokens[index] if is_right else int(not request.tokens[index]))
        return Sample(tokens, [number - known for number in self.path[known:]])


class Pass:
    """One forward pass. As in a real layer, every request writes its rows before any reads."""

    def __init__(
        self,
        setup: Setup,
        memory: dict[Cell, Content],
        drafter: Collection[int],
        reads_first: Collection[int],
    ) -> None:
        self._memory, self._sinks = memory, setup.sinks
        self._drafter, self._reads_first = drafter, reads_first
        self._attention = attention_layers(setup.layers)
        self._recurrent = recurrent_layers(setup.layers)

    def run(self, batch: list[Work], fails: bool) -> None:
        for work in batch:
            self._read_states(work)
            for layer in self._reads_first:
                self._read_rows(work, layer, work.chunk.start)
        before = None
        # One request may read what another writes, so go round until nothing more is spoilt.
        while before != (now := [(work.spoilt_from, work.weights) for work in batch]):
            before = now
            for work in batch:
                for cell, content in self._written(work):
                    self._memory[cell] = GARBAGE if fails else content
            for work in batch:
                for layer in self._attention:
                    if layer not in self._reads_first:
                        self._read_rows(work, layer, work.stop)

    def _key(self, rule: str, layer: int, request: Request, index: int) -> Key:
        following = request.tokens[index + 1] if layer in self._drafter else None
        return rule, layer, request.rows[index].fingerprint, following

    def _written(self, work: Work) -> Iterator[tuple[Cell, Content]]:
        chunk, request = work.chunk, work.request
        indices = {number: index for index, number in enumerate(work.path, chunk.start)}

        def content(rule: str, layer: int, number: int) -> Content:
            if (index := indices.get(number)) is None:
                return Content(None, f"a rejected draft of request {request.number}")
            key, origin = self._key(rule, layer, request, index), _name(rule, layer, request, index)
            return Content(key, origin, work.weights, work.fault_at(index))

        for layer in self._attention:
            cells = chunk.writes.get(layer, chunk.cells[layer][-work.count :])
            for number, cell in enumerate(cells):
                yield cell, content("rows", layer, number)
        for layer in self._recurrent:
            for count, cell in chunk.states[layer][1].items():
                yield cell, content("state", layer, count - 1)

    def _read_states(self, work: Work) -> None:
        for layer in self._recurrent:
            cell = work.chunk.states[layer][0]
            content = ZEROS if cell is None else self._memory.get(cell, UNWRITTEN)
            if work.chunk.start:
                self._check(work, "state", layer, work.chunk.start - 1, cell, content)
            elif content is not ZEROS:
                what = f"request {work.request.number} began from the state in cell {cell!r}"
                work.spoil(0, Violation("state", what, "zeros", content.origin))

    def _read_rows(self, work: Work, layer: int, stop: int) -> None:
        start, cells, rows = work.chunk.start, work.chunk.cells[layer], work.request.rows
        past = visible(self._attention[layer], rows[:start], start, self._sinks)
        first = start + work.count - len(cells)  # the index of the row in `cells[0]`
        rest = range(start, stop)
        indices = [row.position for row in past]
        places = indices + [start + number for number in work.path[: len(rest)]]
        if places and places[0] < first:
            what = f"request {work.request.number} had too few cells in layer {layer}"
            work.spoil(start, Violation("rows", what, len(cells) + first - places[0], len(cells)))
            return
        tokens, is_drafter = work.request.tokens, layer in self._drafter
        for index, place in zip([*indices, *rest], places, strict=True):
            content = self._memory.get(cell := cells[place - first], UNWRITTEN)
            # Nearly all the oracle's time goes here, so the usual case makes no call.
            key = "rows", layer, rows[index].fingerprint, tokens[index + 1] if is_drafter else None
            if content.key != key or content.fault or content.weights < work.weights:
                self._check(work, "rows", layer, index, cell, content)

    def _check(
        self, work: Work, rule: str, layer: int, index: int, cell: Cell, content: Content
    ) -> None:
        request, key = work.request, self._key(rule, layer, work.request, index)
        if content.key != key:
            drafts_otherwise = content.key and content.key[:-1] == key[:-1]
            actual = content.origin + ", drafted before another token" * bool(drafts_otherwise)
        elif content.weights < request.oldest_weights:
            actual = f"{content.origin}, which weights from before a reload had a part in"
        else:
            if content.weights < work.weights:
                work.weights = content.weights
            if content.fault:
                work.spoil(index, content.fault)
            return
        what = f"request {request.number} read the wrong thing in cell {cell!r}"
        work.spoil(index, Violation(rule, what, _name(rule, layer, request, index), actual))


def count(work: Work, tally: collections.Counter[str]) -> None:
    """Note what a chunk shows of the scheduler, so that the report can say what never happened."""
    chunk, request = work.chunk, work.request
    accepted = len(work.path) - len(chunk.tokens)
    tally["prefix reuse"] += chunk.start > request.computed
    tally["a request that goes back (as after a preemption)"] += chunk.start < request.computed
    tally["a pass for a request that has ended"] += request.is_cancelled or request.is_finished
    tally["an accepted draft"] += accepted
    tally["a rejected draft"] += len(chunk.drafts) - accepted
    request.computed = work.stop


def _name(rule: str, layer: int, request: Request, index: int) -> str:
    kind = "row for" if rule == "rows" else "state after"
    return f"layer {layer}'s {kind} token {index} of request {request.number}"
