"""What a scheduler relies on besides right rows, which the oracle's rules do not cover.

A breach is an `AssertionError`, and so a finding.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import kvcache as kv
from kvcache.conformance.adapter import Feed
from kvcache.conformance.adapters.paged import PagedArrays


class Reservations:
    """Reserves and commits, and holds `reserved`, `pages` and `slots` to what those calls did.

    It owns the block tables of an engine that can only append to them.
    """

    def __init__(self, cache: kv.Cache, arrays: PagedArrays) -> None:
        self._cache, self._arrays = cache, arrays
        self._tables: dict[kv.Sequence, dict[int, dict[int, int]]] = {}  # by layer, then by number

    def reserve(self, seq: kv.Sequence, count: int, states: int) -> None:
        reserved, slots, stats = seq.reserved, self._slots(seq), self._cache.stats()
        try:
            copies = seq.reserve(count, states=states)
        except kv.CacheFullError:
            unchanged = (self._slots(seq), self._cache.stats()) == (slots, stats)
            assert unchanged, "a reservation that was refused changed the cache"
            self.check(seq, reserved)
            raise
        for pool, cells in zip(stats.pools, copies, strict=True):
            for layer in pool.layers if len(cells) else ():
                self._arrays.copy(layer, cells)
        self._tables.setdefault(seq, {})
        self.check(seq, max(reserved, count))
        now = self._slots(seq)
        assert now >= slots and len(now) == max(len(slots), states), f"the slots are {now}"

    def commit(
        self, batch: Mapping[kv.Sequence, list[int]], states: Mapping[kv.Sequence, int]
    ) -> None:
        before = {seq: (seq.reserved, self._slots(seq)) for seq in batch}
        self._cache.commit(batch, states=states)
        for seq, (reserved, slots) in before.items():
            self.check(seq, reserved - len(batch[seq]))
            assert self._slots(seq) == slots - {states.get(seq)}, "a commit changed other slots"
            assert seq not in states or seq.slots()[0] == states[seq], "a state was not taken over"

    def check(self, seq: kv.Sequence, reserved: int) -> None:
        """So much must be reserved, and pages may only have come at the end or left the start."""
        assert seq.reserved == reserved, f"{seq.reserved} tokens are reserved, not {reserved}"
        for layer in self._arrays.rows if seq in self._tables else ():
            first, pages = seq.pages(layer)
            old, new = self._tables[seq].get(layer, {}), dict(enumerate(pages.tolist(), first))
            is_kept = all(new.get(number) == old[number] for number in old if number >= first)
            assert is_kept and first >= min(old, default=0), f"the pages {old} became {new}"
            self._tables[seq][layer] = new

    def spoil(self, seq: kv.Sequence, spared_slot: int | None = None) -> None:
        """Fill what is reserved with NaN, which shows if anybody else has those cells or slots."""
        for layer, arrays in self._arrays.rows.items():
            cells = self._arrays.cells(*seq.pages(layer), len(seq), len(seq) + seq.reserved)
            for array in arrays.values():
                array[cells] = np.nan
        for arrays in self._arrays.states.values():
            for array in arrays.values():
                array[list(self._slots(seq) - {spared_slot})] = np.nan

    def start_afresh(self, seq: kv.Sequence) -> None:
        """A fork, or a sequence that was truncated, has nothing reserved."""
        self.forget(seq)
        assert not seq.reserved and not self._slots(seq), "something is still reserved"

    def forget(self, seq: kv.Sequence) -> None:
        self._tables.pop(seq, None)

    def _slots(self, seq: kv.Sequence) -> set[int]:
        return set(seq.slots()[1].tolist()) if self._arrays.states else set()


class _Answer(NamedTuple):
    seq: int
    prompt_length: int
    is_admitted: bool


class Admission:
    """Holds `admits` to how the prompt then fares, for as long as nothing else happens."""

    def __init__(self, cache: kv.Cache, max_batch: int, page_size: int) -> None:
        self._cache, self._max_batch = cache, max_batch
        kinds = [pool.kind for pool in cache.stats().pools]
        # With pages or windows it must allow for the worst chunks, and so may be too cautious.
        self._is_exact = page_size == 1 and kinds == [kv.PoolKind.FULL]
        self._answer: _Answer | None = None

    def ask(self, seq: int, prompt: list[int], identity: dict[str, Any], is_alone: bool) -> None:
        before = self._cache.stats()
        self._answer = _Answer(seq, len(prompt), self._cache.admits(prompt, **identity))
        assert self._cache.stats() == before, "admits changed the cache"
        is_plain = not (identity["positions"] or identity["bidirectional"])
        if is_alone and is_plain and len(prompt) <= self._cache.capacity:
            assert self._answer.is_admitted, "a cache with no live sequence did not admit a prompt"

    def forget(self) -> None:
        self._answer = None

    @contextlib.contextmanager
    def checking(self, feeds: list[Feed], abort: bool) -> Iterator[None]:
        """Around a pass. The answer stands if that is the next chunk of the prompt."""
        answer, self._answer, count = self._answer, None, len(feeds[0].tokens)
        stop = feeds[0].start + count
        is_next = answer and [feed.seq for feed in feeds] == [answer.seq] and not abort
        if not (answer and is_next and count <= self._max_batch and stop <= answer.prompt_length):
            yield
            return
        try:
            yield
        except kv.CacheFullError:
            assert not answer.is_admitted, "a prompt that was admitted ran out of room"
            raise
        if stop == answer.prompt_length and self._is_exact:
            assert answer.is_admitted, "a prompt that was not admitted had room"
        self._answer = answer
