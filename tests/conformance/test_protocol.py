"""Caches that have no empty sequence, keep sink tokens, verify drafts, or reuse whole blocks."""

from dataclasses import replace

import numpy as np
import pytest

import kvcache as kv
from kvcache import conformance
from kvcache.conformance import Adapter, Setup
from tests.conformance.adapters import DiesWhenClosed
from tests.conformance.mutants import Paged


def rules(adapter, examples=12, **attributes):
    adapter = type("Variant", (adapter,), attributes)
    report = conformance.check(adapter, examples=examples, max_findings=1)
    return [finding.rule for finding in report.findings]


class NeverEmpty(Paged):
    empty_sequences = False

    def begin(self, seq, prompt):
        assert prompt
        return super().begin(seq, prompt)

    def read(self, seq, layer):
        assert self.cache.requests[seq].tokens
        return super().read(seq, layer)


def test_a_cache_with_no_empty_sequence_is_never_shown_one():
    assert rules(NeverEmpty) == []
    assert rules(NeverEmpty, empty_sequences=True) == ["crash"]


def test_a_cache_that_needs_prompts_is_still_stepped_when_reuse_is_left_out():
    report = conformance.check(type("Local", (NeverEmpty,), {}), examples=2, without=["prompt"])
    assert report.operations["step"]["done"] > 10
    assert not report.findings, report


class CrashesTwice(Adapter):
    """Both errors need the same operations, and one has a size in its message."""

    setups = (Setup([kv.Attention(1, 4)]),)
    enlarged_capacity = 0

    def begin(self, seq):
        pass

    def step(self, feed):
        if len(feed.tokens) % 2:
            raise ValueError(f"cannot pad {len(feed.tokens)} tokens")
        raise IndexError("an even count")


def test_errors_are_told_apart_by_where_they_are_raised():
    report = conformance.check(type("Local", (CrashesTwice,), {}), examples=15)
    kinds = sorted(finding.actual.partition(":")[0] for finding in report.findings)
    assert kinds == ["IndexError", "ValueError"]


class BatchesLikeWithLike(Adapter):
    setups = (Setup([kv.Attention(1, 4)]),)
    empty_sequences = False

    def begin(self, seq, prompt):
        return 0

    def step(self, feed):
        pass

    def batch(self, feeds):
        assert len({feed.start > 0 for feed in feeds}) == 1


def test_a_new_request_joins_a_batch_of_running_ones():
    assert rules(BatchesLikeWithLike, examples=5) == ["crash"]


class Streaming(Adapter):
    """A window of 4 behind 2 sinks, and a state, with drafts."""

    setups = (Setup([kv.Attention(1, 4, window=4), kv.Recurrent({"sum": (2,)})], sinks=2),)
    sinks, surplus = 2, 0

    def __init__(self, setup):
        self.rows, self.states = {}, {}

    def begin(self, seq):
        self.rows[seq], self.states[seq] = np.zeros((0, 2, 1, 4)), None

    def step(self, feed):
        self.speculate(feed, len(feed.tokens))

    def speculate(self, feed, accepted):
        kept = feed.part(0, accepted)
        rows = np.concatenate([self.rows[feed.seq], np.stack([kept.k[0], kept.v[0]], axis=1)])
        self.rows[feed.seq] = np.concatenate([rows[: self.sinks], rows[self.sinks :][-3:]])
        taken_in = feed.part(0, accepted + self.surplus)
        self.states[feed.seq] = taken_in.advance(1, self.states[feed.seq])

    def read(self, seq, layer):
        return self.rows[seq][:, 0], self.rows[seq][:, 1]

    def state(self, seq, layer):
        return self.states[seq]


@pytest.mark.parametrize(
    ("fault", "found"), [({}, []), ({"sinks": 1}, ["rows"]), ({"surplus": 1}, ["state"])]
)
def test_sinks_and_partly_rejected_drafts_are_checked(fault, found):
    assert rules(Streaming, **fault) == found


def test_a_cache_of_blocks_is_held_to_whole_blocks_and_no_more():
    def one_block_less(self, seq, prompt):
        return Paged.begin(self, seq, prompt[: max(len(prompt) - self.cache.size, 0)])

    assert rules(Paged, begin=one_block_less) == ["reuse"]
    assert rules(Paged, setups=[replace(Paged.setups[0], promises=["reuse"])]) == ["reuse"]


def test_a_run_says_when_it_saw_no_eviction_no_hit_and_no_long_sequence():
    def gaps(**attributes):
        report = conformance.check(type("Variant", (Paged,), attributes), examples=8)
        return {gap.partition(":")[0] for gap in report.not_checked}

    unseen = {"eviction", "prefix reuse", "lengths above 256"}
    assert gaps() & unseen == set()
    assert unseen <= gaps(
        begin=lambda self, seq, prompt: Paged.begin(self, seq, []),
        setups=[replace(Paged.setups[0], promises=[])],
        enlarged_capacity=0,
    )


def test_a_cache_that_cannot_be_enlarged_is_still_checked():
    def small_only(self, setup):
        assert setup.capacity == 64
        Paged.__init__(self, setup)

    assert rules(Paged, __init__=small_only) == []


@pytest.mark.slow
def test_a_run_goes_on_after_a_cache_whose_teardown_aborts():
    assert conformance.check(DiesWhenClosed, examples=2).examples == 2
