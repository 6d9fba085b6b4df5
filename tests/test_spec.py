"""`kvcache.spec` by itself, and beside the real cache under the same random scheduler."""

import collections
import contextlib
import doctest
import itertools
from dataclasses import dataclass
from random import Random

import pytest

import kvcache as kv
from kvcache import spec
from kvcache.conformance.adapters.own import MIXES
from tests.support import slow

FULL = kv.CacheFullError, spec.CacheFullError
REWIND = kv.RewindError, spec.RewindError


class Engine:
    """Drives either cache. What it writes as a token's row or state is that token's prefix."""

    def __init__(self, cache, layers, pools, page_size):
        """`layers` maps what `pages` takes to the layer's rule, and `pools` lists those keys."""
        self.cache, self.layers, self.pools, self.size = cache, layers, pools, page_size
        self.rows, self.states = collections.defaultdict(dict), {-1: None}

    def reserve(self, seq, count, states):
        """Whatever is not committed holds garbage."""
        for keys, copies in zip(self.pools, seq.reserve(count, states=states), strict=True):
            for key, (source, target) in itertools.product(keys, copies):
                self.rows[key][target] = self.rows[key].get(source)
        self.write(seq, ["garbage"] * seq.reserved)
        self.states.update(dict.fromkeys(seq.slots()[1] if states else (), "garbage"))

    def write(self, seq, rows):
        for key in self.layers:
            cells = self.cells(seq, key, len(seq), len(seq) + len(rows))
            self.rows[key].update(zip(cells, rows, strict=True))

    def read(self, seq, key):
        """The rows that the next token sees."""
        cells = self.cells(seq, key, first_seen(self.layers[key], len(seq)), len(seq))
        return [self.rows[key].get(cell) for cell in cells]

    def cells(self, seq, key, start, stop):
        first, pages = seq.pages(key)
        table = dict(enumerate(pages, first))
        return [table[i // self.size] * self.size + i % self.size for i in range(start, stop)]


def first_seen(layer, index):
    if layer.window:
        return max(index - layer.window + 1, 0)
    return index // layer.chunk * layer.chunk if layer.chunk else 0


def engines(mix, page_size, is_ample, random):
    rules = [{kind: random.choice([1, 4, 7])} if kind != "full" else {} for kind in mix]
    layers = [kv.Attention(1, 8, **rule) for rule in rules if "recurrent" not in rule]
    recurrent = [kv.Recurrent({"state": (1,)})] if "recurrent" in mix else []
    rewind = random.choice([0, 3])
    if is_ample:
        sizes = {"capacity": 2**16, "checkpoints": 1000, "checkpoint_interval": 1}
    else:
        sizes = {"capacity": 32 + 3 * page_size, "checkpoints": 2, "checkpoint_interval": 5}
        sizes |= {"sequences": 2, "max_batch": 8}
    real = kv.Cache(
        layers + recurrent, tensors="external", page_size=page_size, rewind=rewind, **sizes
    )
    stats = real.stats().pools
    size = {number: min(pool.size, 1000 * page_size) for pool in stats for number in pool.layers}
    pools = {
        spec.Pool(size[number], page_size, layer.window, layer.chunk, rewind): layer
        for number, layer in enumerate(layers)
    }
    slow_cache = spec.Cache([*pools, *(spec.StatePool(size[len(layers)]) for _ in recurrent)])
    return (
        Engine(real, dict(enumerate(layers)), [pool.layers for pool in stats], page_size),
        Engine(slow_cache, pools, [[pool] for pool in slow_cache.pools], page_size),
    )


@dataclass(eq=False)
class Request:
    """One sequence in each cache, and what a cold run says of them."""

    seqs: list
    salt: str
    tokens: list
    prompt_left: list
    state_at: int

    def prefix(self, length):
        return (self.salt, *self.tokens[:length]) if length else None


class Scheduler:
    """Does the same to both caches. With ample room they must answer alike, too."""

    def __init__(self, mix, page_size, is_ample, seed):
        self.random = Random(str((mix, page_size, seed)))
        self.engines = engines(mix, page_size, is_ample, self.random)
        self.is_ample, self.has_state = is_ample, "recurrent" in mix
        self.live, self.texts, self.seen = [], [[]], collections.Counter()

    def run(self, operations):
        choices = [self.reserve, self.commit, self.fork, self.truncate, self.pin, self.release]
        for _ in range(operations):
            if not self.live or (len(self.live) < 4 and self.random.random() < 0.15):
                self.begin()
            else:
                (operation,) = self.random.choices(choices, [3, 10, 1, 2, 1, 2])
                operation(self.random.choice(self.live))
            for request in self.live:
                self.verify(request)
        self.engines[0].cache.check()
        for request in list(self.live):
            self.release(request)
        real, slow_cache = (engine.cache for engine in self.engines)
        assert not any(pool.used for pool in real.stats().pools)
        assert not any(slow_cache.used(pool) for pool in slow_cache.pools)
        return self.seen

    def verify(self, request):
        length = len(request.tokens)
        for engine, seq in self.sides(request):
            assert len(seq) == length
            for key, layer in engine.layers.items():
                cold = [request.prefix(i + 1) for i in range(first_seen(layer, length), length)]
                assert engine.read(seq, key) == cold
            if self.has_state:
                assert engine.states[seq.slots()[0]] == request.prefix(request.state_at)
        if self.is_ample:
            assert len({seq.reserved for seq in request.seqs}) == 1

    def sides(self, request):
        return zip(self.engines, request.seqs, strict=True)

    def tokens(self, count):
        return self.random.choices([1, 2], [4, 1], k=count)

    def begin(self):
        text, salt = self.random.choice(self.texts), self.random.choice("aaaab")
        cut = self.random.choice([len(text), self.random.randint(0, len(text))])
        prompt = text[:cut] + self.tokens(self.random.choice([0, 1, 9]))
        most = self.random.choice([None, None, None, self.random.randint(0, len(prompt))])
        while True:  # where they evicted differently, go down to a length that both have
            seqs = [e.cache.begin(prompt, salt=salt, reuse_at_most=most) for e in self.engines]
            if len(seqs[0]) == len(seqs[1]):
                break
            assert not self.is_ample, f"the hits are {len(seqs[0])} and {len(seqs[1])}"
            most = min(map(len, seqs))
            for seq in seqs:
                seq.release()
        hit = len(seqs[0])
        self.seen["hit"] += hit > 0
        self.live.append(Request(seqs, salt, prompt[:hit], prompt[hit:], hit))

    def reserve(self, request):
        count, states = self.random.choice([0, 1, 2, 5, 9, 20]), self.random.choice([1, 1, 2])
        for engine, seq in self.sides(request):
            try:
                engine.reserve(seq, count, states * self.has_state)
            except FULL:
                assert not self.is_ample
                self.seen["full"] += 1

    def commit(self, request):
        """Often only a part of what is reserved, and often with no state."""
        if self.random.random() < 0.7:
            self.reserve(request)
        reserved = min(seq.reserved for seq in request.seqs)
        count = self.random.choice([reserved, self.random.randint(0, reserved)])
        start, tokens = len(request.tokens), (request.prompt_left + self.tokens(count))[:count]
        request.tokens, request.prompt_left = request.tokens + tokens, request.prompt_left[count:]
        with_state = self.has_state and request.tokens and self.random.random() < 0.7
        with_state = with_state and all(len(seq.slots()[1]) for seq in request.seqs)
        for engine, seq in self.sides(request):
            engine.write(seq, [request.prefix(start + i + 1) for i in range(count)])
            states = {seq: seq.slots()[1][-1]} if with_state else {}
            engine.states.update(dict.fromkeys(states.values(), request.prefix(start + count)))
            engine.cache.commit({seq: tokens}, states=states)
        if with_state:
            request.state_at = start + count
        self.texts.append(request.tokens)

    def has_its_state(self, request, call):
        if self.has_state and request.state_at != len(request.tokens):
            for seq in request.seqs:
                with pytest.raises(ValueError, match="no state at its length"):
                    getattr(seq, call)()
            return False
        return True

    def fork(self, request):
        if len(self.live) < 5 and self.has_its_state(request, "fork"):
            twins = [seq.fork() for seq in request.seqs]
            self.live.append(Request(**{**vars(request), "seqs": twins}))
            self.seen["fork"] += 1

    def pin(self, request):
        for seq in request.seqs if self.has_its_state(request, "checkpoint") else ():
            with contextlib.suppress(kv.CacheFullError):  # only the real cache limits pins
                seq.checkpoint()

    def truncate(self, request):
        back = self.random.choice([0, 1, 3, self.random.randint(0, len(request.tokens))])
        length, reached = max(len(request.tokens) - back, 0), []
        for seq in request.seqs:
            try:
                seq.truncate(length)
                reached.append(length)
            except REWIND as error:
                reached.append(error.nearest)
        assert reached[0] == reached[1] or not self.is_ample
        if reached == [length, length]:
            request.tokens, request.prompt_left = request.tokens[:length], []
            request.state_at = length
            self.seen["truncate"] += 1
        elif length in reached:
            self.release(request)

    def release(self, request):
        self.live.remove(request)
        for seq in request.seqs:
            seq.release()


@pytest.mark.parametrize("is_ample", [True, False], ids=["ample", "tight"])
@pytest.mark.parametrize("page_size", [1, 4, 16])
@pytest.mark.parametrize(("seeds", "operations"), [(1, 40), slow(2, 200)])
def test_both_caches_give_cold_rows_and_with_ample_room_the_same_reuse(
    seeds, operations, page_size, is_ample
):
    seen = collections.Counter()
    for mix, seed in itertools.product(MIXES, range(seeds)):
        seen += Scheduler(mix, page_size, is_ample, seed).run(operations)
    assert seen.keys() == {"hit", "fork", "truncate"} | (set() if is_ample else {"full"})


def test_its_example_runs():
    failed, attempted = doctest.testmod(spec)
    assert attempted and not failed


def compute(cache, prompt):
    seq = cache.begin(prompt)
    seq.reserve(len(prompt) - len(seq))
    cache.commit({seq: prompt[len(seq) :]})
    seq.release()


def test_eviction_takes_the_tail_of_the_least_recently_used_prefix():
    cache = spec.Cache([spec.Pool(8)])
    for prompt in ([1, 2, 3, 4], [5, 6, 7, 8], [9, 9]):
        compute(cache, prompt)
    assert [len(cache.begin(prompt)) for prompt in ([1, 2, 3, 4, 0], [5, 6, 7, 8, 0])] == [2, 4]


def test_a_refusal_changes_nothing():
    cache = spec.Cache([full := spec.Pool(4), spec.StatePool(1)])
    compute(cache, [1, 2, 3])
    seq, names = cache.begin(), dict(full.names)
    with pytest.raises(spec.CacheFullError):
        seq.reserve(4, states=2)
    with pytest.raises(ValueError, match="reserved cells"):
        cache.commit({seq: [1]})
    with pytest.raises(ValueError, match="reserved slot"):
        cache.commit({seq: []}, states={seq: 0})
    with pytest.raises(ValueError, match="from 0 to 0"):
        seq.truncate(1)
    assert (full.names, cache.used(full), seq.reserved, len(seq)) == (names, set(), 0, 0)
