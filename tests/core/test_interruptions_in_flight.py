"""An exception at any line of a call on work in flight leaves no wrong row and no lost cell."""

import collections
import contextlib
import itertools
from random import Random

import pytest

import kvcache as kv
from tests.core.test_interruptions import ERRORS, SIZES, interrupted_at, tracing
from tests.in_flight import Flight
from tests.support import FULL, STATE, slow, tokens, window

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

PROMPT = tokens(22)


class Scene:
    """A full cache. One sequence has hit inside a page; another has a copy and cells reserved."""

    def __init__(self):
        cache = kv.Cache([FULL, window(4), STATE], 96, tensors="external", page_size=4, **SIZES)
        self.cache, self.flight = cache, Flight(cache)
        for prompt in (tokens(60, seed=1), PROMPT):
            self.flight.serve(prompt)
        self.seq, self.bystander = cache.begin([*PROMPT, 1, 2]), cache.begin([*PROMPT, 3])
        self.unpublished = self.flight.run(cache.begin(), [4, 5, 6])
        self.flight.reserve(self.bystander, 3)


def reserved(scene, call):
    scene.flight.reserve(scene.seq, 8)
    return call


CALLS = {
    "reserve": lambda s: lambda: s.flight.reserve(s.seq, 14),
    "commit": lambda s: reserved(s, lambda: s.flight.run(s.seq, [1, 2, 3, 4, 5])),
    "truncate": lambda s: reserved(s, lambda: s.seq.truncate(21)),
    "release": lambda s: reserved(s, s.seq.release),
    "look": lambda s: lambda: (s.cache.peek([4, 5, 6, 7]), s.cache.admits(PROMPT)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("most", [6, slow(10_000)])
def test_an_interruption_at_any_line(call, most):
    times, counter, random = collections.defaultdict(list), itertools.count(), Random(0)
    function = CALLS[call](Scene())
    with tracing(lambda at: times[at.f_code.co_filename, at.f_lineno].append(next(counter))):
        function()
    for line in random.sample(sorted(times), min(most, len(times))):
        scene, error = Scene(), random.choice(ERRORS)
        function, flight = CALLS[call](scene), scene.flight
        with contextlib.suppress(error), interrupted_at(random.choice(times[line]), error):
            function()
        scene.cache.check()
        try:
            flight.run(scene.seq, next(scene.seq.chunks(), [9]))
        except kv.InvalidInputError as refusal:
            assert "interrupted" in str(refusal) or call == "release"
        assert scene.bystander.reserved == 3
        flight.run(scene.bystander, [3])
        flight.run(scene.unpublished, [7])
        for seq in (scene.seq, scene.bystander, scene.unpublished):
            seq.release()
        for prompt in ([*PROMPT, 1, 2, 3, 4, 5, 6], [*PROMPT, 3, 0], tokens(96, seed=2)):
            flight.serve(prompt)
        assert not any(pool.used for pool in scene.cache.stats().pools)
