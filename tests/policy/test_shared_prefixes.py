"""Many requests share a prefix, on a model whose window has moved on from it in most of them."""

import pytest

import kvcache as kv
from tests.support import FULL, tokens, window

SHARED = tokens(500, 1)


def branch(number, count):
    return [*SHARED, 2000 + number, *tokens(count - 1, number)]


def make_cache(page_size):
    layers = [FULL, window(64)]
    return kv.Cache(layers, 1 << 17, sequences=256, page_size=page_size, tensors="external")


def by_step(cache, seq, piece):
    step = cache.step({seq: piece})
    for layer in (0, 1):
        step.table(layer)
    step.commit()


def by_commit(cache, seq, piece):
    seq.reserve(len(piece))
    cache.commit({seq: piece})


def compute(cache, seq, prompt, chunk=512, run=by_commit):
    for start in range(len(seq), len(prompt), chunk):
        run(cache, seq, prompt[start : start + chunk])


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("are_live", [False, True])
@pytest.mark.parametrize("made_by", ["prompt", "no prompt", "fork"])
@pytest.mark.parametrize(("branches", "short_at"), [(40, 0), (40, 20), (100, 50)])
def test_many_long_branches_do_not_hide_a_short_one(
    branches, short_at, made_by, are_live, page_size
):
    cache, live = make_cache(page_size), []
    if made_by == "fork":
        compute(cache, trunk := cache.begin(), SHARED)
    for number in range(branches + 1):
        prompt = branch(number, 8 if number == short_at else 300)
        if made_by == "fork":
            seq = trunk.fork()
        else:
            seq = cache.begin(prompt) if made_by == "prompt" else cache.begin()
        compute(cache, seq, prompt)
        if are_live and number != short_at:
            live.append(seq)
        else:
            seq.release()
    if made_by == "fork":
        trunk.release(keep=False)
    assert cache.stats().checkpoint_evictions == 0
    assert cache.peek(branch(branches + 1, 300)).length == 500
    cache.check()


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("run", [by_step, by_commit])
@pytest.mark.parametrize("chunk", [7, 128, 333, 512])
def test_the_third_request_hits_however_a_scheduler_cuts_its_chunks(chunk, run, page_size):
    cache, reused = make_cache(page_size), []
    for number in range(4):
        with cache.begin(prompt := branch(number, 300)) as seq:
            compute(cache, seq, prompt, chunk, run)
        reused.append(seq.reuse.length)
    assert reused[2:] == [500, 500]
