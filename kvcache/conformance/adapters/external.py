"""This library's cache with `tensors="external"`. The adapter plays an engine with paged arrays.

It knows where a row is only from a pass's tables, so it shows its attention and states there. A
pass is a step, or a reservation and some commits. Which of them depends on the pass's tokens alone,
so that a finding's script does the same again.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import kvcache as kv
from kvcache.conformance.adapter import Feed, Setup
from kvcache.conformance.adapters.library import LibraryAdapter
from kvcache.conformance.adapters.own import MIXES, random_layers
from kvcache.conformance.adapters.paged import PagedArrays
from kvcache.conformance.adapters.scheduling import Admission, Reservations

PAGE_SIZES = (1, 4, 16)


def paged_setups() -> Iterator[Setup]:
    """Partly filled pages waste room, so a full pool promises it only with a page for each token.

    Half of the set-ups have that. The others are as tight as the oracle believes.
    """
    random = Random(0)
    for page_size, mix, tight in itertools.product(PAGE_SIZES, MIXES, (False, True)):
        capacity, promises = random.choice([24, 64, 64, 160]), ["rewind", "guards"]
        options = {"page_size": page_size, "eviction": random.choice(["lru", "lru", "adaptive"])}
        if page_size == 1 or "full" not in mix:
            promises += ["room", "reuse"]
        elif not tight:
            options["capacity"] = 2 * page_size * capacity
            # In a model with only full layers, `room` covers removals, which pages refuse.
            promises += ["reuse"] if mix == ("full",) else ["room", "reuse"]
        yield Setup(
            random_layers(mix, random),
            capacity,
            block_size=random.choice([3, page_size]),  # the oracle crowds lengths around it
            checkpoint_interval=random.choice([5, 8, 32]),
            sequences=random.choice([1, 2, 3]),
            max_batch=random.choice([4, 12]),
            checkpoints=random.choice([0, 1, 2, 2, 4]),
            rewind=random.choice([0, 1, 3]),
            tolerance=1e-5,
            promises=promises,
            options=options,
        )


def _setups() -> Iterator[Setup]:
    """Each set-up, and then the same under an engine that reserves more than it commits.

    The oracle does not know of the room that this takes, so it is promised neither room nor reuse.
    """
    for setup in paged_setups():
        yield setup
        options = {**setup.options, "lookahead": True}
        yield replace(setup, promises=["rewind", "guards"], options=options)


class ExternalCache(LibraryAdapter):
    setups = tuple(_setups())
    examples = len(setups)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, tensors="external")
        page_size, pools = setup.options.get("page_size", 1), self.cache.stats().pools
        self._looks_ahead = setup.options.get("lookahead", False)
        self._arrays = PagedArrays(setup.layers, page_size)
        for pool in pools:
            self._arrays.add_pool(pool.layers, pool.size, pool.kind is kv.PoolKind.RECURRENT)
        self._reservations = Reservations(self.cache, self._arrays)
        self._admission = Admission(self.cache, setup.max_batch, page_size)
        self._in_place: dict[int, int] = {}  # the slot of each state that is not handed over yet

    def limit_reuse(self, seq: int, prompt: list[int], identity: dict[str, Any]) -> int | None:
        random = Random(str(prompt))
        limit = random.randint(0, len(prompt))
        whole = self.cache.peek(prompt, **identity)
        for most in (limit, whole.length, whole.matched):
            hit = self.cache.peek(prompt, **identity, reuse_at_most=most).length
            is_right = hit <= most and (most < whole.length or hit >= whole.length)
            assert is_right, f"reuse_at_most={most} made a hit of {whole.length} one of {hit}"
        chosen = limit if self._looks_ahead and random.random() < 0.2 else None
        self._admission.ask(seq, prompt, {**identity, "reuse_at_most": chosen}, not self.live)
        return chosen

    # Passes

    def batch(self, feeds: list[Feed], abort: bool = False) -> list[dict[int, Any]]:
        random = Random(str([(feed.start, feed.tokens) for feed in feeds]))
        with self._admission.checking(feeds, abort):
            if random.random() < 0.6 and (self._looks_ahead or self._is_exact(feeds, abort)):
                results = self._reserve_and_commit(feeds, abort, random)
            else:
                self._hand_over(*(feed.seq for feed in feeds))
                results = self._step(feeds, abort)
        for feed in feeds if self._looks_ahead else ():
            self._look_ahead(feed.seq, random)
        return results

    def compute(self, step: kv.Step, feeds: list[Feed]) -> list[dict[int, Any]]:
        results = self._arrays.attend(step.table, feeds)
        for layer in self._arrays.states:
            for feed, result, *slots in zip(feeds, results, *step.state_slots(layer), strict=True):
                _add_state(result, layer, self._arrays.advance(layer, feed, *slots))
        return results

    def speculate(self, feed: Feed, accepted: int) -> dict[int, Any]:
        """Write every draft, with a slot for each one's state if there is room, and commit some."""
        seq, count = self.live[feed.seq], len(feed.tokens)
        self._admission.forget()
        self._hand_over(feed.seq)
        try:
            self._reserve(feed.seq, count, states=count)
        except kv.CacheFullError:
            self._reserve(feed.seq, count, states=1)
        (result,) = self._attend([feed])
        states = {}
        if self._arrays.states:
            source, slots = seq.slots()
            for layer in self._arrays.states:
                _add_state(result, layer, self._arrays.advance(layer, feed, source, slots[0]))
            for stop in range(1, count + 1) if len(slots) >= count else [accepted]:
                slot = self._advance(feed.part(0, stop), source, slots[(stop - 1) % len(slots)])
                if stop == accepted:
                    states = {seq: slot}
        self._reservations.commit({seq: feed.tokens[:accepted]}, states)
        if self._looks_ahead:
            self._reservations.spoil(seq)
        else:
            self.truncate(feed.seq, len(seq))
        return result

    def _step(self, feeds: list[Feed], abort: bool) -> list[dict[int, Any]]:
        """A step uses reserved cells first, and one that is aborted leaves them reserved."""
        before = [self.live[feed.seq].reserved for feed in feeds]
        results = super().batch(feeds, abort)
        for feed, reserved in zip(feeds, before, strict=True):
            left = reserved if abort else max(reserved - len(feed.tokens), 0)
            self._reservations.check(self.live[feed.seq], left)
        return results

    def _is_exact(self, feeds: list[Feed], abort: bool) -> bool:
        """Whether reserving for this pass would leave nothing reserved after it."""
        if abort or len(feeds) == 1:
            return not abort
        self._hand_over(*(feed.seq for feed in feeds))
        return self.cache.fits({self.live[feed.seq]: len(feed.tokens) for feed in feeds})

    def _reserve_and_commit(
        self, feeds: list[Feed], abort: bool, random: Random
    ) -> list[dict[int, Any]]:
        if abort:  # a state that is updated in place cannot be taken back
            self._hand_over(*(feed.seq for feed in feeds))
        for feed in feeds:
            self._reserve(feed.seq, len(feed.tokens), states=1)
        results = self._attend(feeds)
        if abort:
            return results
        tokens, states = {}, {}
        for feed, result in zip(feeds, results, strict=True):
            seq = self.live[feed.seq]
            rest = self._commit_pieces(feed, random)
            tokens[seq] = rest.tokens
            if self._arrays.states:
                slot = self._advance_in_place(rest)
                for layer in self._arrays.states:
                    _add_state(result, layer, self._arrays.state(layer, slot))
                if seq.next_checkpoint == rest.start + len(rest.tokens) or random.random() < 0.3:
                    states[seq] = self._in_place.pop(feed.seq)
        self._reservations.commit(tokens, states)
        return results

    def _commit_pieces(self, feed: Feed, random: Random) -> Feed:
        """Commit up to each `next_checkpoint`, and to some other places. Return the last piece."""
        seq = self.live[feed.seq]
        while True:
            size, wanted = random.randint(1, 2 * len(feed.tokens)), seq.next_checkpoint
            size = len(next(seq.chunks(size), range(size)))  # a chunk splits no span
            if wanted is not None:
                assert wanted > len(seq), f"next_checkpoint is {wanted} at a length of {len(seq)}"
                size = min(size, wanted - len(seq))
            if size >= len(feed.tokens):
                return feed
            piece, feed, states = feed.part(0, size), feed.part(size, len(feed.tokens)), {}
            if self._arrays.states:
                self._advance_in_place(piece)
                if feed.start == wanted and len(seq.slots()[1]) > 1:  # another slot can go on
                    states[seq] = self._in_place.pop(feed.seq)
            self._reservations.commit({seq: piece.tokens}, states)

    def _look_ahead(self, seq: int, random: Random) -> None:
        """Reserve what may never be used, and fill all that is reserved with garbage."""
        if random.random() < 0.5:
            self._admission.forget()
            with contextlib.suppress(kv.CacheFullError):
                self._reserve(seq, random.choice([0, 1, 3, 5, 17]), states=random.randint(0, 2))
        for number, each in self.live.items():
            self._reservations.spoil(each, spared_slot=self._in_place.get(number))

    def _reserve(self, seq: int, count: int, states: int) -> None:
        self._reservations.reserve(self.live[seq], count, states if self._arrays.states else 0)

    def _attend(self, feeds: list[Feed]) -> list[dict[int, Any]]:
        ranges = {self.live[f.seq]: range(f.start, f.start + len(f.tokens)) for f in feeds}
        return self._arrays.attend(lambda layer: self.cache.table(layer, ranges), feeds)

    def _advance(self, feed: Feed, source: int, target: int) -> int:
        for layer in self._arrays.states:
            self._arrays.advance(layer, feed, source, target)
        return int(target)

    def _advance_in_place(self, feed: Feed) -> int:
        source, reserved = self.live[feed.seq].slots()
        slot = self._in_place.get(feed.seq)
        source, target = (source, reserved[0]) if slot is None else (slot, slot)
        self._in_place[feed.seq] = self._advance(feed, source, target)
        return self._in_place[feed.seq]

    def _hand_over(self, *numbers: int) -> None:
        """Give the cache the states that were updated in place, since it is about to need them."""
        states = {self.live[n]: self._in_place.pop(n) for n in numbers if n in self._in_place}
        if states:
            self._reservations.commit({seq: [] for seq in states}, states)

    # The rest

    def fork(self, seq: int, new: int) -> None:
        self._admission.forget()
        self._hand_over(seq)
        super().fork(seq, new)
        self._reservations.start_afresh(self.live[new])
        if self._looks_ahead:
            self._look_ahead(new, Random(len(self.live[new])))

    def truncate(self, seq: int, length: int) -> None:
        self._admission.forget()
        self._hand_over(seq)
        super().truncate(seq, length)
        self._reservations.start_afresh(self.live[seq])

    def remove(self, seq: int, start: int, stop: int | None) -> None:
        self._admission.forget()
        super().remove(seq, start, stop)
        self._reservations.forget(self.live[seq])

    def checkpoint(self, seq: int) -> None:
        self._admission.forget()
        self._hand_over(seq)
        super().checkpoint(seq)

    def reload_weights(self, adapter: str | None) -> None:
        self._admission.forget()
        super().reload_weights(adapter)

    def release(self, seq: int) -> None:
        """Half of the sequences end without handing their last state over."""
        self._admission.forget()
        if len(self.live[seq]) % 2:
            self._hand_over(seq)
        self._in_place.pop(seq, None)
        self._reservations.forget(self.live[seq])
        super().release(seq)


def _add_state(result: dict[int, Any], layer: int, state: Any) -> None:
    """A `Parallel` layer has its attention in the result already."""
    result[layer] = (result[layer], state) if layer in result else state
