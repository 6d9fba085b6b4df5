"""The model, the device and the clients, as an engine under test sees them."""

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from random import Random
from typing import Any

from kvcache.conformance.adapter import Setup
from kvcache.conformance.schedulers import model
from kvcache.conformance.schedulers.model import Cell, Chunk, Content, Pass, Sample, Work
from kvcache.conformance.schedulers.requests import Request
from kvcache.conformance.schedulers.streams import Streams, Task
from kvcache.conformance.violation import Violation
from kvcache.errors import InvalidInputError
from kvcache.layers import attention_layers, recurrent_layers

_RIGHT_DRAFTS = 0.7  # the chance that a draft is right, if the one before it is


class Oracle:
    """An adapter calls the methods. The attributes are for the `Host`.

    `forward`, `copy` and `zero` act at once. To leave the moment to the oracle, call them in work
    that is given to `launch`.
    """

    def __init__(self, setup: Setup, streams: Iterable[str]) -> None:
        self.tally: collections.Counter[str] = collections.Counter()
        self.streams = Streams(streams, self.tally)
        self.requests: dict[int, Request] = {}
        self.may_refuse = "room" not in setup.promises
        self.problem: Violation | InvalidInputError | None = None
        """The first fault, or misuse by the adapter. It is kept, since engines catch errors."""
        self._setup = setup
        self._layers = {
            "cells": set(attention_layers(setup.layers)),
            "states": set(recurrent_layers(setup.layers)),
        }
        self._memory: dict[Cell, Content] = {}

    def launch(
        self, work: Callable[[], Any], stream: str = "compute", after: Iterable[Task | str] = ()
    ) -> Task:
        """Queue a pass or a transfer. It runs after what its stream has, and what is in `after`.

        A stream's name in `after` stands for all the work that it has now.
        """
        self._queue(stream)
        earlier = [[each] if isinstance(each, Task) else self._queue(each) for each in after]
        return self.streams.launch(work, stream, [tasks[-1] for tasks in earlier if tasks])

    def synchronize(self) -> None:
        """Wait for all the work that was launched."""
        self.streams.synchronize()

    def forward(
        self,
        chunks: Iterable[Chunk],
        *,
        drafter: Collection[int] = (),
        reads_first: Collection[int] = (),
    ) -> list[Sample]:
        """Run a pass, and sample for each chunk.

        Args:
            drafter: the layers whose row `i` depends on token `i + 1` too, as an EAGLE drafter's.
            reads_first: the layers that read their past before they write, as a ring buffer must,
                and do not read back what they have just computed.
        """
        task = self.streams.current
        weights = task.weights if task else self.streams.weights
        batch = [Work(self._checked(c), self._request(c.request), weights) for c in chunks]
        Pass(self._setup, self._memory, drafter, reads_first).run(batch, self._is_failing)
        for work in batch:
            model.count(work, self.tally)
        return [work.sample() for work in batch]

    def draft(self, request: int, start: int, shape: int | Sequence[int]) -> list[int]:
        """Guess a request's tokens from index `start` on. Some guesses are right.

        `shape` is the length of a chain, or a tree's `parents` as in a `Chunk`.
        """
        parents = list(range(-1, shape - 1) if isinstance(shape, int) else shape)
        if not parents:
            return []
        (known := self._request(request)).extend(start + len(parents))
        random, right, last = Random(known.rows[start - 1].fingerprint), set(), -1
        while (children := [n for n, parent in enumerate(parents) if parent == last]) and (
            random.random() < _RIGHT_DRAFTS
        ):
            right.add(last := random.choice(children))
        indices: list[int] = []
        for parent in parents:
            indices.append(start if parent < 0 else indices[parent] + 1)
        tokens = (known.tokens[index] for index in indices)
        return [token if n in right else int(not token) for n, token in enumerate(tokens)]

    def copy(self, sources: Iterable[Cell], targets: Iterable[Cell]) -> None:
        """All the sources are read before any target is written."""
        contents = [self._memory.get(cell, model.UNWRITTEN) for cell in sources]
        for cell, content in zip(targets, contents, strict=True):
            self._memory[cell] = model.GARBAGE if self._is_failing else content

    def zero(self, cells: Iterable[Cell]) -> None:
        """Also for what nobody should read later, such as a drafter's rows for its own guesses."""
        self._memory.update(
            dict.fromkeys(cells, model.GARBAGE if self._is_failing else model.ZEROS)
        )

    def reply(
        self, request: int, tokens: Iterable[int], finished: bool = False, error: str | None = None
    ) -> None:
        """Send a client its new tokens. An `error` ends the request. A cancelled one hears none."""
        if (known := self._request(request)).is_cancelled:
            return
        received = known.received
        try:
            known.receive([int(token) for token in tokens], finished, error is not None)
            if error is not None and not self.may_refuse:
                raise Violation("room", f"request {request} was given up", "an answer", error)
        except Violation as violation:
            self.problem = self.problem or violation
        self.tally["progress"] += known.received - received + known.is_finished
        self.tally["an answer" if error is None else "an error"] += known.is_finished

    @property
    def _is_failing(self) -> bool:
        return bool(self.streams.current and self.streams.current.failed)

    def _checked(self, chunk: Chunk) -> Chunk:
        for name, wanted in self._layers.items():
            if set(getattr(chunk, name)) != wanted:
                raise self._misuse(f"a Chunk's {name} must be a dict of layers {sorted(wanted)}")
        if any(not -1 <= parent < n for n, parent in enumerate(chunk.parents or ())):
            raise self._misuse("each of a Chunk's parents must be an earlier draft, or -1")
        if chunk.start < 0 or not len(chunk.tokens):  # this can be the scheduler's fault
            raise ValueError(f"request {chunk.request} has no tokens to compute at {chunk.start}")
        return chunk

    def _request(self, number: int) -> Request:
        if number not in self.requests:
            raise self._misuse(f"{number!r} is not a number that `submit` was given")
        return self.requests[number]

    def _queue(self, stream: str) -> collections.deque[Task]:
        if stream not in self.streams.queues:
            raise self._misuse(f"{stream!r} is not one of the adapter's `streams`")
        return self.streams.queues[stream]

    def _misuse(self, message: str) -> InvalidInputError:
        error = InvalidInputError(f"the adapter misused the oracle: {message}")
        self.problem = self.problem or error
        return error
