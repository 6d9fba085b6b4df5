"""Two faults that need the same features are both reported."""

import pytest

from kvcache import conformance
from kvcache.conformance import shrink
from tests.conformance.test_identities import ForgetsImagesInAnAnswer, Hashed


class SpoilsTwinBlocks(Hashed):
    """A block that two requests compute in one batch is filed as zeros."""

    def batch(self, feeds):
        computed = []
        for feed in feeds:
            before = dict(self.blocks)
            self.step(feed)
            computed += [key for key, rows in self.blocks.items() if rows is not before.get(key)]
        self.blocks |= {key: 0 * self.blocks[key] for key in computed if computed.count(key) > 1}


class LosesTheRowsOfAThirdRequest(Hashed):
    def batch(self, feeds):
        for feed in feeds:
            self.step(feed)
        self.lose(feeds[2:])

    def lose(self, feeds):
        for feed in feeds:
            self.live[feed.seq][3] = 0 * self.live[feed.seq][3]


class TwoFaultsInBatches(SpoilsTwinBlocks, LosesTheRowsOfAThirdRequest):
    def batch(self, feeds):
        super().batch(feeds)
        self.lose(feeds[2:])


class LosesShortSequences(Hashed):
    """As a ring might that is taken out of a batch before it has filled."""

    def batch(self, feeds):
        for feed in feeds:
            self.step(feed)
        LosesTheRowsOfAThirdRequest.lose(self, [feed for feed in feeds if 0 < feed.start < 4])


class BatchesOnlyShortSequences(LosesShortSequences):
    def batch(self, feeds):
        assert all(0 < feed.start < 4 for feed in feeds)
        super().batch(feeds)


def fails(adapter, finding):
    try:
        conformance.replay(adapter, finding.setup, finding.operations, isolate=False)
    except AssertionError:
        return True
    return False


def shown_alone(adapters, report):
    """For each finding, whether each of the adapters has it."""
    return {tuple(fails(each, finding) for each in adapters) for finding in report.findings}


@pytest.mark.slow
def test_a_moved_image_and_a_forgotten_one_do_not_hide_each_other():
    moved = {"fault": "an image's offset is left out"}
    both = type("Local", (ForgetsImagesInAnAnswer,), moved)
    report = conformance.check(both, examples=59, without=["adapter", "reload_weights"])
    alone = ForgetsImagesInAnAnswer, type("Moved", (Hashed,), moved)
    assert shown_alone(alone, report) >= {(True, False), (False, True)}


@pytest.mark.slow
def test_a_wrong_batch_and_one_that_spoils_the_cache_do_not_hide_each_other():
    both = type("Local", (TwoFaultsInBatches,), {})
    report = conformance.check(both, examples=59, without=["adapter", "media", "reload_weights"])
    alone = SpoilsTwinBlocks, LosesTheRowsOfAThirdRequest
    assert shown_alone(alone, report) >= {(True, False), (False, True)}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_crash_in_most_batches_does_not_hide_a_fault_in_short_ones(seed):
    both = type("Local", (BatchesOnlyShortSequences,), {})
    report = conformance.check(
        both, seed=seed, examples=59, without=["adapter", "media", "reload_weights"]
    )
    assert shown_alone([LosesShortSequences], report) == {(True,), (False,)}


def test_a_batch_that_only_prepares_a_later_one_is_shrunk_away():
    def failing(script):
        """The fault needs the last batch, and two tokens in each of its sequences."""
        steps = [[rest] if name == "step" else rest[0] for name, *rest in script]
        counts = [sum(len(t) for step in steps for s, t in step if s == seq) for seq in (0, 1)]
        return script if counts == [2, 2] and len(steps[-1]) == 2 else None

    script = [("batch", [(0, [0]), (1, [0])])] * 2
    small = shrink.shrink(script, shrink.SIMPLIFICATIONS, failing, lambda: False)
    assert small == [("batch", [(0, [0, 0]), (1, [0, 0])])]
