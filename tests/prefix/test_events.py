import contextlib
import hashlib
import struct
from random import Random

import pytest

import kvcache as kv
from tests.core.test_interruptions import interrupted_at
from tests.mirror import Mirror
from tests.support import FULL, MIXES, append, serve, simulate, slow, tokens

ADAPTERS = [None, None, "law", b"law", -7]


def new_cache(layers=(FULL,), capacity=64, **settings):
    return kv.Cache(layers, capacity, **{"tensors": False, "block_size": 4} | settings, events=True)


class Traffic:
    """Random calls, on few kinds of token so that prompts share and part often."""

    def __init__(self, cache, random):
        self.cache, self.random, self.live, self.seen = cache, random, {}, [([], None)]

    def some(self, most):
        return [self.random.randrange(3) for _ in range(self.random.randint(1, most))]

    def act(self):
        cache, random = self.cache, self.random
        if len(self.live) < 4 and (not self.live or random.random() < 0.2):
            old, adapter = random.choice(self.seen)
            prompt = old[: random.randint(0, len(old))] + self.some(14)
            adapter = adapter if random.random() < 0.8 else random.choice(ADAPTERS)
            self.live[seq := cache.begin(prompt, adapter=adapter)] = adapter
            self.seen.append((prompt, adapter))
            for piece in seq.chunks():
                self.add(seq, piece)
            return
        seq, chance = random.choice(list(self.live)), random.random()
        self.seen.append((seq.tokens.tolist(), self.live[seq]))
        if chance < 0.5:
            self.add(seq, self.some(random.choice([1, 1, 6])))
        elif chance < 0.7:
            seq.truncate(max(len(seq) - random.randrange(6), 0))
        elif chance < 0.76:
            self.live[seq.fork()] = self.live[seq]
        elif chance < 0.79:
            seq.truncate(len(seq))
            seq.remove(len(seq) // 2, len(seq) // 2 + 1)
        elif chance < 0.795:
            cache.clear()
        else:
            del self.live[seq]
            seq.release(keep=random.random() < 0.8)

    def add(self, seq, new):
        seq.reserve(len(new) + 2, states=(states := int(seq.next_checkpoint is not None)))
        self.cache.commit({seq: new}, states={seq: seq.slots()[1][0]} if states else None)


@pytest.mark.parametrize("mix", ["full", slow("window"), slow("full+state")])
@pytest.mark.parametrize(("block", "page"), [(1, 1), (4, 1), (3, 4)])
def test_a_mirror_knows_how_many_whole_blocks_peek_would_match(mix, block, page):
    random = Random(f"{mix} {block}")
    settings = {"tensors": "external", "page_size": page, "block_size": block, "max_batch": 8}
    cache = new_cache(MIXES[mix], 96, eviction=random.choice(["lru", "adaptive"]), **settings)
    traffic, mirror, hits = Traffic(cache, random), Mirror(block), 0
    for _ in range(300):
        with contextlib.suppress(kv.KVCacheError):
            traffic.act()
        if random.random() < 0.4:
            mirror.follow(cache)
            asked = traffic.seen[-3:] + random.choices(traffic.seen, k=3)
            known = [len(mirror.match(*each)) for each in asked]
            found = [cache.peek([*prompt, 9], adapter=name).matched for prompt, name in asked]
            assert known == [length // block for length in found]
            assert cache.take_events() == []
            hits += sum(known)
    assert hits > 100
    cache.check()


@pytest.mark.parametrize("every", [1, 7, 1000])
def test_a_mirror_follows_a_long_path_that_is_joined_up(every):
    cache, mirror = new_cache(capacity=4096, block_size=3), Mirror(3)
    seq = cache.begin()
    for turn in range(120):  # each rejected draft leaves a branch
        cache.step({seq: [turn, turn, turn, 999, 999, 999]}).commit()
        seq.truncate(len(seq) - 4)
        if not turn % every:
            mirror.follow(cache)
    mirror.follow(cache)
    assert mirror.match(seq.tokens.tolist()) == seq.digests()
    assert len(seq.digests()) == 80
    seq.release()
    simulate(cache, [1000] * 4096)
    mirror.follow(cache)
    assert len(mirror.keys) == 4096 // 3


def test_a_mirror_knows_the_blocks_of_a_live_sequence_whose_cached_twin_was_written_over():
    cache = new_cache(capacity=28, tensors="external", page_size=4)
    mirror, prompt = Mirror(4), tokens(13)

    def feed(seq, new):
        seq.reserve(len(new))
        cache.commit({seq: new})
        return seq

    feed(cache.begin(), prompt[:8]).release()
    again = feed(cache.begin(), prompt)  # the same prefix, in pages of its own
    parting = cache.begin([*prompt[:6], 1001, 1002, 1003])
    feed(parting, [1001, 1002, 1003])  # with no room for a copy of its second page
    assert cache.stats().evictions
    feed(again, [5])
    mirror.follow(cache)
    assert len(mirror.match(prompt)) == cache.peek(prompt).matched // 4 == 3
    cache.check()


def test_a_digest_is_the_hash_of_its_parent_and_its_tokens():
    cache = new_cache(block_size=2)
    cache.step({(seq := cache.begin()): [5, 6, 7, 8, 9]}).commit()
    first = hashlib.sha256(bytes(32) + struct.pack("<2I", 5, 6)).digest()
    second = hashlib.sha256(first + struct.pack("<2I", 7, 8)).digest()
    assert seq.digests() == [first, second]
    assert cache.take_events() == [kv.Stored([first, second], None, [5, 6, 7, 8], None)]


def test_each_identity_has_digests_of_its_own():
    cache, digests = new_cache(), []
    for identity in {}, {"salt": "a"}, {"adapter": "a"}, {"media": [(1, 2, "cat")]}:
        simulate(cache, [1, 2, 3, 4], **identity)
        (event,) = cache.take_events()
        assert event.adapter == identity.get("adapter")
        digests += event.digests
    assert len(set(digests)) == 4


def test_what_is_reserved_or_edited_has_no_digest():
    cache = new_cache()
    (seq := cache.begin()).reserve(20)
    cache.commit({seq: range(13)})
    assert len(seq.digests()) == 3
    seq.truncate(13)
    seq.remove(5, 6)
    assert len(seq.digests()) == 1


def test_events_that_nobody_takes_stay_within_the_caches_size():
    cache, mirror = new_cache(), Mirror(4)
    simulate(cache, tokens(64))
    mirror.follow(cache)
    for seed in range(1, 100):
        simulate(cache, tokens(32, seed))
    assert sum(len(event.digests) for event in cache.take_events()) == 16 + 16


def test_a_clear_is_one_event_and_live_sequences_report_nothing_after_it():
    cache = new_cache()
    cache.step({(seq := cache.begin()): tokens(8)}).commit()
    cache.take_events()
    cache.clear()
    cache.step({seq: tokens(8)}).commit()
    assert cache.take_events() == [kv.Cleared()]


@pytest.mark.parametrize("call", ["begin", "take_events"])
def test_a_mirror_ends_up_right_after_an_interruption_at_any_line(call):
    prompts = [tokens(30, seed) for seed in range(3)]
    for line in range(0, 10_000, 1 if call == "take_events" else 61):
        cache, mirror = new_cache(), Mirror(4)
        cache.step({(bystander := cache.begin()): [7] * 9}).commit()
        simulate(cache, prompts[0])
        mirror.follow(cache)
        simulate(cache, prompts[1])
        events = None
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(line, KeyboardInterrupt):
            events = cache.take_events() if call == "take_events" else simulate(cache, prompts[2])
        if events:
            break
        mirror.follow(cache)
        for prompt in *prompts, bystander.tokens.tolist():
            assert len(mirror.match(prompt)) == cache.peek([*prompt, 0]).matched // 4
    assert 20 < line < 9000  # the sweep began inside the call, and reached its end


def test_blocks_from_a_store_or_a_file_are_reported(tmp_path):
    prompt, stored = tokens(40), {"tensors": True, "model_id": "toy", "store": tmp_path}
    with new_cache(**stored) as cache:
        serve(cache, prompt)
    with new_cache(**stored) as cache:
        mirror, seq = Mirror(4), cache.begin([*prompt, 1])
        mirror.follow(cache)
        assert mirror.match(prompt) == append(cache, seq, [1]).digests()
        assert len(mirror.keys) == 10
        seq.save(tmp_path / "file")
        seq.release()
        cache.clear()
        with cache.load(tmp_path / "file"):
            mirror.follow(cache)
            assert len(mirror.match(prompt)) == cache.peek([*prompt, 1]).matched // 4 == 10


def test_events_must_be_asked_for():
    with pytest.raises(kv.InvalidInputError, match="events=True"):
        kv.Cache([FULL], 8).take_events()
    with pytest.raises(kv.InvalidInputError, match="events"):
        kv.Cache([FULL], 8, events="yes")
