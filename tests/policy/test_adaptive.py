import numpy as np
import pytest

import kvcache as kv
from kvcache.policy import lifetimes
from kvcache.policy.lifetimes import Lifetimes
from tests import workloads
from tests.replay.test_runs import replay
from tests.support import FULL, books, simulate, tokens


@pytest.mark.slow
@pytest.mark.parametrize("kind", workloads.KINDS)
def test_it_is_never_far_below_lru_and_never_above_the_optimum(kind):
    trace = replay(workloads.prompts(kind, 1500))
    for blocks in (500, 4000):
        lru, adaptive, optimal = (
            trace.run(policy, 512 * blocks).reused_tokens
            for policy in ("lru", "adaptive", "optimal")
        )
        assert 0.98 * lru <= adaptive <= optimal


@pytest.mark.slow
def test_a_real_cache_keeps_the_conversations_that_return():
    reused = {}
    for eviction in ("lru", "adaptive"):
        cache = kv.Cache([FULL], 16_000, eviction=eviction, tensors=False)
        for blocks in workloads.prompts("chats", 1500):
            prompt = np.repeat(blocks, 16)
            simulate(cache, prompt[:-8], prompt[-2:])
        cache.check()
        reused[eviction] = cache.stats().reused_tokens
    assert reused["adaptive"] > 1.3 * reused["lru"]


def test_its_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(lifetimes, "EPISODES", 64)
    cache = kv.Cache([FULL], 500, eviction="adaptive", tensors=False)
    for seed in range(300):
        simulate(cache, tokens(100, seed % 90))
    order = books(cache).prefixes.tree.policy
    assert 0 < len(order._ghosts) <= len(order._in_slot) == 64


def test_worth_is_the_rate_of_return_that_was_seen():
    learnt = Lifetimes(1, 2)
    for began in range(2000):
        learnt.end(learnt.begin(0, began), began + 100)  # always, and after 100
        learnt.begin(1, began)  # never
    learnt.learn(2100)
    assert learnt.worth(0, 0) == pytest.approx(1 / 100, rel=0.2)
    assert learnt.worth(0, 70) > 2 * learnt.worth(0, 0) > 100 * learnt.worth(1, 0)


def test_a_new_rate_of_return_takes_over_from_a_longer_past():
    def worth(past):
        learnt = Lifetimes(1, 1)
        for now in range(past + 3000):
            slot = learnt.begin(0, now)
            if now >= past:
                learnt.end(slot, now + 4)
            if now % 200 == 199:
                learnt.learn(now)
        return learnt.worth(0, 0)

    assert worth(past=6000) == pytest.approx(worth(past=0), rel=0.05)
