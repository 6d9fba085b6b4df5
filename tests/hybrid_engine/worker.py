"""A hybrid model of fingerprints, run cold and by a worker that has never heard of the cache.

Each row and state is a hash of all that its token read, and so of its whole prefix. One wrong row
or state therefore changes every later token.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

VOCABULARY, STOP = 96, 0
GARBAGE = 0xBAD


def fingerprint(*numbers):
    return hash(tuple(map(int, numbers))) % 2**40


def first_seen(index, window):
    return max(index - window + 1, 0) if window else 0


class ColdModel:
    """One sequence, in plain lists. `windows` has each attention layer's window, or None."""

    def __init__(self, windows):
        self.windows, self.rows, self.state = windows, [[] for _ in windows], 0

    def feed(self, token):
        """Return the token that follows."""
        x = self.state = fingerprint(self.state, token)
        for window, rows in zip(self.windows, self.rows, strict=True):
            rows.append(x)
            x = fingerprint(x, sum(rows[first_seen(len(rows) - 1, window) :]))
        return x % VOCABULARY


def cold_answer(windows, prompt, max_tokens):
    model = ColdModel(windows)
    answer = [model.feed(token) for token in prompt][-1:]
    while answer[-1] != STOP and len(answer) < max_tokens:
        answer.append(model.feed(answer[-1]))
    return answer


@dataclass(eq=False)
class Stream:
    """What the worker knows of a request. The scheduler makes one, and never looks at it again."""

    tokens: list[int]
    computed: int
    slot: int
    """Where the state after the computed tokens is; -1 for zeros."""
    end: int
    """The most tokens that it may have."""
    guesses: list[int]
    """The drafter's guess at the token of each index."""
    block_tables: dict[int, dict[int, int]] = field(default_factory=dict)
    has_ended: bool = False


class Job(NamedTuple):
    stream: Stream
    count: int
    """The tokens to compute that are no drafts."""
    new_pages: list[dict[int, int]]
    """For each attention layer, the entries to append to its block table."""
    copies: list[np.ndarray]
    slots: list[int]
    """For the state after the last token that is no draft, and after each draft."""
    snapshot: tuple[int, int] | None
    """A length, and a slot to copy the state at that length into if the pass gets there."""


class Result(NamedTuple):
    computed: list[int]
    """The tokens whose rows are now right."""
    sampled: list[int]
    slot: int
    """Where the state after them is, until the stream's next job writes over it."""


class Worker:
    def __init__(self, windows, cells, slots, page_size, lookahead):
        self.windows, self.page_size, self.lookahead = windows, page_size, lookahead
        self.rows = [np.full(size, GARBAGE) for size in cells]
        self.states = np.full(slots, GARBAGE)
        self.counts = Counter()

    def run(self, jobs):
        for job in jobs:
            for layer, rows in enumerate(self.rows):
                table = job.stream.block_tables.setdefault(layer, {})
                for number, page in job.new_pages[layer].items():
                    assert not table or number == next(reversed(table)) + 1
                    table[number] = page
                rows[job.copies[layer][:, 1]] = rows[job.copies[layer][:, 0]]
                self.counts["copied cells"] += len(job.copies[layer])
        # A batch's kernels run in no set order. This one is not the order of the plan.
        return [self.compute(job) for job in reversed(jobs)][::-1]

    def compute(self, job):
        stream, start = job.stream, job.stream.computed
        if stream.has_ended:  # the scheduler did not know yet
            return Result([], [], stream.slot)
        known = stream.tokens[start : start + job.count]
        stop = start + len(known)
        is_sampling = stop == len(stream.tokens)
        drafts = stream.guesses[stop : min(stop + len(job.slots), stream.end) - 1] * is_sampling
        cells = self.cells(stream, stop + len(drafts) + self.lookahead)
        state, chosen = self.states[stream.slot] if stream.slot >= 0 else 0, []
        for index, token in enumerate(known + drafts, start):
            x = state = fingerprint(state, token)
            self.counts["updates in place"] += index == stop - 1 and stream.slot in job.slots
            self.states[job.slots[max(index + 1 - stop, 0)]] = state
            for window, rows, own in zip(self.windows, self.rows, cells, strict=True):
                rows[own[index]] = x
                x = fingerprint(x, rows[own[first_seen(index, window) : index + 1]].sum())
            chosen.append(x % VOCABULARY)
        for rows, own in zip(self.rows, cells, strict=True):  # as a drafter's own rows would
            rows[own[stop + len(drafts) :]] = GARBAGE
            self.counts["lookahead cells"] += len(own[stop + len(drafts) :])
        sampled = verified(drafts, chosen[len(known) - 1 :]) if is_sampling else []
        accepted = sampled[:-1]
        stream.tokens += sampled
        stream.computed, stream.slot = stop + len(accepted), job.slots[len(accepted)]
        stream.has_ended = STOP in sampled or len(stream.tokens) == stream.end
        if job.snapshot and stop <= job.snapshot[0] <= stream.computed:
            self.states[job.snapshot[1]] = self.states[job.slots[job.snapshot[0] - stop]]
        self.counts["computed tokens"] += len(known) + len(drafts)
        self.counts["accepted drafts"] += len(accepted)
        self.counts["rejected drafts"] += len(drafts) - len(accepted)
        return Result(known + accepted, sampled, stream.slot)

    def cells(self, stream, stop):
        """For each attention layer, the cell of each index below `stop`."""
        size, indices, cells = self.page_size, np.arange(stop), []
        for table in stream.block_tables.values():
            never_held = [2**30] * min(table)  # reading one of these is an IndexError
            pages = np.array([*never_held, *table.values()])
            cells.append(pages[indices // size] * size + indices % size)
        return cells


def verified(drafts, chosen):
    """The drafts that the model chose too, and its next token."""
    count = 0
    while count < len(drafts) and STOP != chosen[count] == drafts[count]:
        count += 1
    return chosen[: count + 1]
