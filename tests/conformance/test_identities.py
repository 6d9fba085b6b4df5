"""Faults in what sets prefixes apart: images, LoRA adapters, reloaded weights, kept logits."""

import collections
from dataclasses import replace

import numpy as np
import pytest

import kvcache as kv
from kvcache import conformance
from kvcache.conformance import Adapter, Setup
from tests.support import slow

BLOCK, SLOTS = 4, 3


class Hashed(Adapter):
    """Files each full block under all that came before it, and evicts nothing."""

    setups = (Setup([kv.Attention(1, 4)], 64, block_size=BLOCK, adapters=SLOTS),)
    enlarged_capacity = 0
    fault, reuses_all = None, False

    def __init__(self, setup):
        self.blocks, self.live = {}, {}
        self.versions = collections.Counter()
        self.slots = {}  # of the adapters that are loaded, the oldest first

    def scope(self, adapter):
        name = adapter
        if adapter and self.fault == "an adapter is known by its slot":
            if adapter not in self.slots:
                is_full = len(self.slots) == SLOTS
                oldest = next(iter(self.slots), None)
                self.slots[adapter] = self.slots.pop(oldest) if is_full else len(self.slots)
            name = self.slots[adapter]
        if adapter and self.fault == "new model weights spare the adapters":
            return name, self.versions[adapter]
        return name, self.versions[adapter], self.versions[None]

    def key(self, seq, stop):
        scope, tokens, media, _ = self.live[seq]
        images = [image for image in media if image[0] < stop]
        if self.fault == "an image's offset is left out":
            images = [(start // BLOCK, end - start, digest) for start, end, digest in images]
        elif self.fault == "only the first image counts":
            images = images[:1]
        elif self.fault == "only a block's last image counts":
            images = list({image[0] // BLOCK: image for image in images}.values())
        elif self.fault == "the images' order is left out":
            images = [image[:2] for image in images], sorted(image[2] for image in images)
        elif self.fault == "the last token is not compared" and stop == len(tokens):
            return repr((scope, tokens[: stop - 1], images, "and any token"))
        return repr((scope, tokens[:stop], images))

    def begin(self, seq, prompt, adapter=None, media=()):
        self.live[seq] = [self.scope(adapter), list(prompt), media, np.zeros((0, 2, 1, 4))]
        most = len(prompt) - (not self.reuses_all)
        stops = range(most - most % BLOCK, 0, -BLOCK)
        hit = next((stop for stop in stops if self.key(seq, stop) in self.blocks), 0)
        if hit:
            self.live[seq][3] = self.blocks[self.key(seq, hit)]
        return hit

    def step(self, feed):
        request = self.live[feed.seq]
        request[1][feed.start : feed.start + len(feed.tokens)] = feed.tokens
        request[3] = rows = np.concatenate([request[3], np.stack([feed.k[0], feed.v[0]], axis=1)])
        for stop in range(feed.start // BLOCK * BLOCK + BLOCK, len(rows) + 1, BLOCK):
            self.blocks[self.key(feed.seq, stop)] = rows[:stop]

    def reload_weights(self, adapter):
        if self.fault == "running requests fill a cleared cache":
            self.blocks.clear()
        elif self.fault != ("a reloaded adapter keeps its name" if adapter else "old weights stay"):
            self.versions[adapter] += 1

    def release(self, seq):
        del self.live[seq]

    def read(self, seq, layer):
        rows = self.live[seq][3]
        return rows[:, 0], rows[:, 1]


@pytest.fixture(autouse=True)
def no_shrinking(monkeypatch):
    monkeypatch.setattr(conformance.search, "_SHRINKING", 0)  # only finding is at stake


class ForgetsImagesInAnAnswer(Hashed):
    """A block that an answer completes is filed with the last of its images alone."""

    def step(self, feed):
        request = self.live[feed.seq]
        if feed.start + len(feed.tokens) > len(request[1]):
            edge = len(request[1]) // BLOCK * BLOCK
            *earlier, last = request[2] or [None]
            request[2] = [image for image in earlier if image[1] <= edge] + [last] * bool(last)
        super().step(feed)


def variant(**attributes):
    return type("Variant", (Hashed,), attributes)


@pytest.mark.parametrize("seed", [0, *(slow(n) for n in (1, 2))])
@pytest.mark.parametrize(
    "fault",
    [
        "an image's offset is left out",
        "only the first image counts",
        slow("only a block's last image counts"),
        slow("the images' order is left out"),
        "an adapter is known by its slot",
        "old weights stay",
        "a reloaded adapter keeps its name",
        "new model weights spare the adapters",
        "running requests fill a cleared cache",
    ],
)
def test_a_planted_fault_is_caught(fault, seed):
    (finding,) = conformance.check(variant(fault=fault), seed=seed, max_findings=1).findings
    assert finding.rule in ("hit", "rows")
    conformance.replay(Hashed, finding.setup, finding.operations, isolate=False)


@pytest.mark.parametrize("seed", [0, *(slow(n) for n in (1, 2))])
def test_a_few_examples_have_an_answer_that_completes_a_block_of_images(seed):
    faulty = type("Local", (ForgetsImagesInAnAnswer,), {})
    (finding,) = conformance.check(faulty, seed=seed, max_findings=1, examples=40).findings
    conformance.replay(Hashed, finding.setup, finding.operations, isolate=False)


def test_the_cache_passes_without_a_fault():
    report = conformance.check(variant(), examples=15)
    assert not report.findings, report
    assert report.operations["reload_weights"]["done"] > 3


def test_a_whole_prompt_may_be_reused_only_by_a_cache_that_keeps_its_logits():
    (finding,) = conformance.check(variant(reuses_all=True), max_findings=1).findings
    assert finding.rule == "hit"
    keeping = variant(reuses_all=True, keeps_logits=True)
    conformance.replay(keeping, finding.setup, finding.operations)
    assert not conformance.check(keeping, examples=10).findings


def test_a_hit_on_a_whole_prompt_must_match_its_last_token_too():
    faulty = variant(reuses_all=True, keeps_logits=True, fault="the last token is not compared")
    (finding,) = conformance.check(faulty, max_findings=1).findings
    assert finding.rule in ("hit", "rows")


def test_a_setup_is_spared_what_it_is_without():
    spared = replace(Hashed.setups[0], without=["media", "reload_weights"])
    for fault in ("only the first image counts", "old weights stay"):
        assert not conformance.check(variant(fault=fault, setups=[spared]), examples=6).findings
    with pytest.raises(kv.InvalidInputError, match="cannot leave out 'images'"):
        conformance.check(variant(setups=[replace(spared, without=["images"])]))
