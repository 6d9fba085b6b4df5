"""Replays, against a cache of single blocks written the slow way."""

import math

import numpy as np
import pytest

import kvcache as kv
from kvcache.replay.runs import Replay
from kvcache.replay.trace import Request, Trace
from tests import conversations, workloads
from tests.support import FULL, MIXES, STATE, chunk, simulate, window


def replay(prompts, unit=512, layers=None, checkpoints=8):
    requests = [Request(np.array(ids), unit * len(ids) - unit // 2) for ids in prompts]
    return Replay(Trace(requests, unit), layers, checkpoints, lambda: None)


def slowly(prompts, room, knows_the_future):
    """Evict one block at a time. Of two that are as good, the deeper goes."""
    worth, reused = {}, 0
    for now, ids in enumerate(prompts):
        hit = next((at for at, block in enumerate(ids) if block not in worth), len(ids))
        reused += min(512 * hit, 512 * len(ids) - 257)
        for depth, block in enumerate(ids[:room]):
            uses = (-at for at in range(now + 1, len(prompts)) if block in prompts[at][:room])
            worth[block] = next(uses, -math.inf) if knows_the_future else now, -depth
        for block in sorted(worth.keys() - ids, key=worth.get)[: max(len(worth) - room, 0)]:
            del worth[block]
    return reused


@pytest.mark.parametrize("kind", ["agents", "documents", "recent"])
@pytest.mark.parametrize("room", [20, 150, 10**6])
@pytest.mark.parametrize("policy", ["lru", "optimal"])
def test_hits_are_those_of_the_slow_cache(kind, room, policy):
    prompts = workloads.prompts(kind, 150)
    run = replay(prompts).run(policy, 512 * room)
    assert run.reused_tokens == slowly(prompts, room, policy == "optimal")
    assert run.reused_tokens + sum(run.misses.values()) == run.prompt_tokens


def test_each_miss_has_its_reason():
    run = replay([[1, 2], [3, 4], [1, 2], [1, 2]]).run("lru", 3 * 512)
    assert run.misses == {"new": 2 * 768, "evicted": 255, "window": 0, "state": 0, "last_token": 2}


@pytest.mark.parametrize(
    ("layers", "reason"), [(MIXES["full+state"], "state"), ([window(600)], "window")]
)
def test_a_model_resumes_a_next_turn_and_a_resend_but_not_just_anywhere(layers, reason):
    first = list(range(1, 12))
    prompts = [first, [*first[:10], 20, 21], [*first[:10], 20, 21], [*first[:7], 30, 31]]
    run = replay(prompts, layers=layers).run("lru", None)
    assert run.reused_tokens == 10 * 512 + (12 * 512 - 257) + 4 * 512  # a periodic checkpoint
    assert run.misses[reason] == 3 * 512


def test_a_trace_of_tokens_gives_what_a_cache_gives():
    prompts, cache = workloads.prompts("recent", 200), kv.Cache([FULL], 400, tensors=False)
    expected = sum(simulate(cache, prompt).length for prompt in prompts)
    assert replay(prompts, 1).run("lru", 400).reused_tokens == expected > 0


@pytest.mark.parametrize("other", [STATE, window(1024), chunk(2048)])
@pytest.mark.parametrize(("checkpoints", "capacity"), [(0, 10**6), (4, 10**6), (12, 60_000)])
def test_with_a_model_too_it_gives_what_a_cache_gives(other, checkpoints, capacity):
    traffic = conversations.requests(conversations.KINDS["all at once"], 80)
    prompts, layers = [prompt for prompt, _ in traffic], [FULL, other]
    cache = kv.Cache(layers, capacity, tensors=False, sequences=1, checkpoints=checkpoints)
    expected = sum(simulate(cache, prompt).length for prompt in prompts)
    run = replay(prompts, 1, layers, checkpoints).run("lru", capacity)
    assert run.reused_tokens == expected
