"""Faults that show only after a long history, in a long sequence, or far from a prompt's end."""

import hashlib

import pytest

from kvcache import conformance
from tests.conformance.block_manager import BlockManager
from tests.conformance.mutants import Paged
from tests.support import slow


class CounterWraps(BlockManager):
    """After 2,048 allocations, one in 64 leaves the evicted block's hash behind."""

    allocations = 0

    def allocate(self):
        self.allocations += 1
        if self.allocations > 2048 and self.allocations % 64 == 0:
            self.hash_of.pop(next(iter(self.free)), None)
        return super().allocate()


class HashesOnlyTheTail(BlockManager):
    def next_hash(self, request, tokens):
        past = request.tokens[: len(request.hashes) * self.size]
        return repr((request.scope, len(past), past[-100:], tokens))


class ShortHash(BlockManager):
    def next_hash(self, request, tokens):
        return hashlib.sha256(super().next_hash(request, tokens)).digest()[:1]


class NarrowTokens(BlockManager):
    def next_hash(self, request, tokens):
        return super().next_hash(request, [token % 2**16 for token in tokens])


class LosesARowAsItGrows(BlockManager):
    def append(self, name, tokens, rows):
        start = len(self.requests[name].tokens)
        super().append(name, tokens, rows)
        if start == 256:
            self.rows[self.requests[name].table[255 // self.size], -1] = 0


class OverwrittenBlockKeepsItsHash(BlockManager):
    def forget(self, block):
        if self.references[block] == 0:
            super().forget(block)


class StopsCachingAfterAnEviction(BlockManager):
    evicted = False

    def allocate(self):
        self.evicted |= next(iter(self.free)) in self.hash_of
        return super().allocate()

    def publish(self, request):
        if not self.evicted:
            super().publish(request)


@pytest.mark.parametrize("seed", [0, *(slow(n) for n in (1, 2))])
@pytest.mark.parametrize(
    "manager",
    [
        slow(CounterWraps),
        HashesOnlyTheTail,
        ShortHash,
        NarrowTokens,
        LosesARowAsItGrows,
        OverwrittenBlockKeepsItsHash,
        StopsCachingAfterAnEviction,
    ],
)
def test_it_is_caught(manager, seed, monkeypatch):
    monkeypatch.setattr(conformance.search, "_SHRINKING", 0)
    faulty = type("Faulty", (Paged,), {"manager": manager})
    (finding,) = conformance.check(faulty, seed=seed, max_findings=1, examples=200).findings
    conformance.replay(Paged, finding.setup, finding.operations, isolate=False)
