"""`reserve` and `commit`, and the calls around them. The oracle and the spec check the rows too."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest

import kvcache as kv
from kvcache.prefix.policy import trivial_policies
from tests.in_flight import Flight
from tests.support import FULL, MIXES, STATE, books, serve, simulate, slow, tokens, window


def external(layers=(FULL,), capacity=4096, page_size=4, **settings):
    return kv.Cache(layers, capacity, tensors="external", page_size=page_size, **settings)


def filled(cache, seq, new):
    seq.reserve(len(new))
    cache.commit({seq: new})
    return seq


def test_a_reservation_never_shrinks_and_a_commit_names_its_first_cells():
    cache = external()
    seq = cache.begin()
    (copies,) = seq.reserve(6)
    seq.reserve(2)
    assert (copies.shape, seq.reserved, len(seq)) == ((0, 2), 6, 0)
    assert (seq.pages(0)[0], seq.pages(0)[1].tolist()) == (0, [0, 1])
    assert cache.table(0, {seq: range(3, 6)}).slots.tolist() == [3, 4, 5]
    assert cache.peek([5, 6, 7]).matched == 0
    cache.commit({seq: [5, 6]})
    assert (seq.reserved, seq.tokens.tolist(), cache.peek([5, 6, 7, 8]).length) == (4, [5, 6], 2)
    assert cache.stats().pools[0].used == 8
    seq.truncate(2)
    assert (seq.reserved, cache.stats().pools[0].used) == (0, 4)
    assert len(seq.reserve(1)[0]) == 0  # it may still write in its own page


def test_a_table_of_reserved_cells_is_the_one_that_a_step_gives():
    cache = external([window(5), FULL], rewind=0)
    a, b = filled(cache, cache.begin(), tokens(14)), cache.begin([1, 2], positions=[7, 7])
    a.reserve(9), b.reserve(5)
    planned = [cache.table(layer, {a: range(14, 17), b: range(4)}) for layer in (0, 1)]
    step = cache.step({a: [1] * 3, b: [1, 2, 3, 4]})
    for layer, table in enumerate(planned):
        np.testing.assert_equal(vars(table), vars(step.table(layer)))
    step.abort()
    assert (a.reserved, b.reserved) == (9, 5)
    cache.check()


def test_a_fork_shares_nothing_that_is_reserved():
    cache = external([FULL, STATE])
    seq = cache.begin()
    seq.reserve(12, states=3)
    cache.commit({seq: tokens(5)}, states={seq: (slot := seq.slots()[1][1])})
    fork = seq.fork()
    assert (fork.reserved, fork.pages(0)[1].tolist()) == (0, [0, 1])
    assert (fork.slots()[0], len(fork.slots()[1]), len(seq.slots()[1])) == (slot, 0, 2)
    assert fork.reserve(1)[0].tolist() == [[4, 12]]
    assert [len(each) for each in fork.reserve(2)] == [0, 0]


@pytest.mark.parametrize("end", [lambda seq: seq.release(), lambda seq: seq.truncate(len(seq))])
def test_a_copy_that_the_engine_may_not_have_made_is_never_offered(end):
    cache = external(capacity=32)
    filled(cache, cache.begin(), tokens(3)).release()
    seq = cache.begin([*tokens(3), 7])
    copies = seq.reserve(1)[0]
    cache.commit({seq: []})
    end(seq)
    assert cache.begin([*tokens(3), 8]).pages(0)[1].tolist() == [copies[0, 0] // 4]


@pytest.mark.parametrize("hits", [(3, 3), (3, 2), (2, 3), (3, 0), (0, 3)])
def test_hits_on_one_page_can_reserve_what_would_fit_cold(hits):
    flight = Flight(external(capacity=512, page_size=256))
    flight.serve(tokens(5))
    live = [flight.cache.begin([*tokens(hit), 1000 + at]) for at, hit in enumerate(hits)]
    for seq in live:
        flight.reserve(seq, 1)
    for at, seq in enumerate(live):
        flight.run(seq, [1000 + at])
    flight.cache.check()


def test_a_prompt_that_hit_inside_a_page_can_reserve_all_of_the_pool_bit_by_bit():
    flight = Flight(external(capacity=64, page_size=16))
    flight.serve(tokens(5))
    seq = flight.cache.begin(tokens(3) + [1000] * 61)
    for count in (1, 20, 61):
        flight.reserve(seq, count)
    assert len(flight.run(seq, [1000] * 61)) == 64


def test_chunks_go_on_after_the_pass_in_flight():
    cache = external()
    seq, pieces = cache.begin(range(13)), []
    for piece in seq.chunks(4):
        seq.reserve(piece[-1] + 1 - len(seq))
        cache.commit({seq: pieces[-1] if pieces else []})
        pieces.append(piece.tolist())
    assert pieces == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12]]


def test_a_truncation_finds_the_window_of_an_answer_that_nobody_has_looked_up():
    cache = external([window(4), FULL], rewind=0, checkpoints=0)
    long, short = (filled(cache, cache.begin(), tokens(count)) for count in (40, 20))
    long.truncate(20)
    assert long.pages(0)[1].tolist() == short.pages(0)[1].tolist()


@pytest.mark.parametrize("layer", [window(16), STATE])
def test_admits_does_not_count_what_a_live_sequence_holds_already(layer):
    flight = Flight(external([layer], 64, 1, sequences=1, checkpoints=0, rewind=0, max_batch=4))
    seq = flight.cache.begin(tokens(20))
    for piece in seq.chunks():
        flight.run(seq, piece)
    assert [flight.cache.admits(tokens(20) + [1] * count) for count in (1, 30)] == [True, False]


def test_a_sequence_with_no_state_is_refused_what_needs_one_until_it_gets_one():
    cache = external([FULL, STATE])
    seq = cache.begin()
    seq.reserve(8, states=1)
    cache.commit({seq: tokens(8)})
    for call in (seq.fork, seq.checkpoint, lambda: cache.step({seq: [1]})):
        with pytest.raises(kv.InvalidInputError, match="no state at its length of 8"):
            call()
    with pytest.raises(kv.RewindError):
        seq.truncate(8)
    assert cache.peek([*tokens(8), 0]) == kv.Reuse(0, 8, "state")
    cache.commit({seq: []}, states={seq: seq.slots()[1][0]})
    assert cache.peek([*tokens(8), 0]).length == 8
    filled(cache, seq.fork(), [1, 2]).release()
    assert cache.peek([*tokens(8), 1, 2, 3]) == kv.Reuse(8, 10, "state")


def test_the_last_state_stays_of_use_when_later_commits_bring_none():
    cache = external([FULL, window(4), STATE])
    seq = cache.begin()
    seq.reserve(40, states=1)
    cache.commit({seq: tokens(7)}, states={seq: seq.slots()[1][0]})
    cache.commit({seq: tokens(40)[7:]})
    assert cache.peek([*tokens(7), 1000, 1001]).length == 7
    seq.release()
    assert cache.peek(tokens(41)) == kv.Reuse(7, 40, "state")


def test_next_checkpoint_names_each_length_that_chunks_end_at_and_skips_spans():
    cache = external([FULL, STATE], checkpoint_interval=16)
    seq, wanted = cache.begin(tokens(60), checkpoint_at=[5], bidirectional=[(30, 40)]), []
    while (length := seq.next_checkpoint) < 60:
        seq.reserve(length - len(seq), states=1)
        cache.commit({seq: tokens(60)[len(seq) : length]}, states={seq: seq.slots()[1][0]})
        wanted.append(length)
    assert (wanted, cache.stats().checkpoints) == ([5, 16, 48, 59], 4)


@pytest.mark.parametrize("settings", [{"layers": [window(8), FULL]}, {"checkpoints": 0}])
def test_no_state_is_asked_for_that_would_not_be_kept(settings):
    assert external(**{"layers": [STATE]} | settings).begin(tokens(60)).next_checkpoint is None


def test_a_window_takes_the_checkpoints_that_one_commit_crosses():
    cache = external([window(8), FULL], checkpoint_interval=100)
    filled(cache, cache.begin(tokens(330), checkpoint_at=[42]), tokens(330)).release()
    for length in (42, 100, 200, 300, 329):
        assert cache.peek([*tokens(length), 1000]).length == length


@pytest.mark.parametrize("mix", MIXES)
def test_reuse_at_most_limits_a_hit_and_catching_up(mix):
    cache = kv.Cache(MIXES[mix], 4096, tensors=False, checkpoint_interval=20)
    waiting = cache.begin(tokens(100), reuse_at_most=40)
    simulate(cache, tokens(100))
    assert cache.peek(tokens(100), reuse_at_most=40) == kv.Reuse(40, 99, "limited")
    assert (waiting.catch_up(), waiting.catch_up()) == (40, 0)
    assert "reuse_at_most" in str(waiting.reuse)
    lengths = [simulate(cache, tokens(100), reuse_at_most=n).length for n in (0, 50, 50, 500)]
    assert (lengths[0], lengths[1] <= 50, *lengths[2:]) == (0, True, 50, 99)


def test_reuse_at_most_holds_in_a_store_and_in_a_file(tmp_path):
    for _ in range(2):
        with kv.Cache([FULL], 256, model_id="toy", store=tmp_path / "store") as cache:
            with cache.begin(tokens(100), reuse_at_most=48) as seq:
                seq.save(tmp_path / "file")
            serve(cache, tokens(100))
            loaded = cache.load(tmp_path / "file")
            loaded.catch_up()
    assert (len(seq), seq.reuse.from_store, len(loaded)) == (48, 48, 48)


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_a_prompt_that_is_admitted_can_be_computed(mix, page_size):
    random, sizes = Random(0), {"sequences": 1, "checkpoints": 1, "rewind": 1, "max_batch": 8}
    flight, live, answers = Flight(external(MIXES[mix], 160, page_size, **sizes)), [], set()
    cache = flight.cache
    assert cache.admits(tokens(160))
    for number in range(40):
        prompt = tokens(random.randrange(40)) + tokens(random.randrange(1, 60), seed=number + 1)
        before = cache.stats()
        answers.add(is_admitted := cache.admits(prompt))
        assert cache.stats() == before
        live.append(seq := cache.begin(prompt))
        try:
            for piece in seq.chunks():
                flight.run(seq, piece)
            assert is_admitted or mix != "full"  # a window's answer errs on the safe side
        except kv.CacheFullError:
            assert not is_admitted
            while live:
                live.pop().release()
    assert answers == {True, False}


MISUSE = [
    (lambda c, s: s.reserve(-1), "at least 0"),
    (lambda c, s: s.reserve(True), "must be an integer"),
    (lambda c, s: s.reserve(1, states=1.0), "must be an integer"),
    (lambda c, s: s.reserve(5000), "capacity"),
    (lambda c, s: s.reserve(40, states=100), "slots"),
    (lambda c, s: c.commit([s]), "mapping"),
    (lambda c, s: c.commit({s: tokens(30)[10:19]}), "9 tokens .* 8 are reserved"),
    (lambda c, s: c.commit({s: [1000]}), "token 10 of the prompt"),
    (lambda c, s: c.commit({s: tokens(30)[10:15]}), "bidirectional"),
    (lambda c, s: c.commit({s: [-1]}), "from 0 to"),
    (lambda c, s: c.commit({s: tokens(30)[10:11], c.begin(): [1]}), "0 are reserved"),
    (lambda c, s: c.commit({s: []}, states={s: s.slots()[0]}), "not reserved"),
    (lambda c, s: c.commit({}, states={s: s.slots()[1][0]}), "must be in the commit"),
    (lambda c, s: c.commit({s: []}, states=[0]), "mapping"),
    (lambda c, s: c.commit({external().begin(): []}), "another cache"),
    (lambda c, s: c.table(0, {s: range(10, 19)}), "goes past"),
    (lambda c, s: c.table(0, {s: range(10, 15)}), "splits"),
    (lambda c, s: c.table(0, {s: range(10, 10)}), "at least one index"),
    (lambda c, s: c.table(0, {s: range(10, 14, 2)}), r"range\(start, stop\)"),
    (lambda c, s: c.table(0, {s: 3}), r"range\(start, stop\)"),
    (lambda c, s: c.table(0, {}), "at least one sequence"),
    (lambda c, s: c.table(1, {s: range(2)}), "has let go"),
    (lambda c, s: c.table(2, {s: range(10, 11)}), "is recurrent"),
    (lambda c, s: s.pages(2), "is recurrent"),
    (lambda c, s: c.peek([1], reuse_at_most=-1), "reuse_at_most"),
]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(("call", "message"), MISUSE)
def test_misuse_is_refused_and_changes_nothing(call, message):
    cache = external([FULL, window(2), STATE], rewind=0)
    seq = cache.begin(tokens(30), bidirectional=[(14, 16)])
    seq.reserve(18, states=2)
    cache.commit({seq: tokens(30)[:10]}, states={seq: seq.slots()[1][0]})

    def seen():
        return len(seq), seq.reserved, seq.pages(0), seq.pages(1), seq.slots(), cache.stats()

    before = seen()
    with pytest.raises(kv.KVCacheError, match=message):
        call(cache, seq)
    np.testing.assert_equal(seen(), before)
    cache.check()


CALLS = [
    lambda c, s: s.reserve(1),
    lambda c, s: s.pages(0),
    lambda c, s: s.slots(),
    lambda c, s: c.table(0, {s: range(1)}),
    lambda c, s: c.commit({s: []}),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_cache_with_its_own_tensors_and_a_released_sequence_refuse(call):
    cache = kv.Cache([FULL, STATE], 8)
    with pytest.raises(kv.UnsupportedError, match='tensors="external"'):
        call(cache, cache.begin())
    cache = kv.Cache([FULL, STATE], 8, tensors=False)
    with cache.begin() as seq:
        seq.reserve(4)
        call(cache, seq)
    with pytest.raises(kv.InvalidInputError, match="released"):
        call(cache, seq)
    assert (seq.reserved, cache.stats().pools[0].used) == (0, 0)


def test_what_a_model_lacks_cannot_be_reserved_and_reserved_cells_cannot_be_edited():
    cache = external(page_size=1)
    seq = filled(cache, cache.begin(), tokens(5))
    seq.reserve(1)
    for call, message in [
        (lambda: seq.reserve(1, states=1), "no layer is recurrent"),
        (seq.slots, "no layer is recurrent"),
        (lambda: seq.remove(1, 2), "reserved cells"),
    ]:
        with pytest.raises(kv.InvalidInputError, match=message):
            call()


def test_only_other_sequences_reserve_and_commit_during_a_step():
    cache = kv.Cache([FULL], 64, tensors=False)
    seq, other = cache.begin(), cache.begin()
    seq.reserve(4)
    with cache.step({seq: [1, 2]}):
        filled(cache, other, [3])
        for call in (lambda: seq.reserve(1), lambda: cache.commit({seq: [1]})):
            with pytest.raises(kv.InvalidInputError, match="in the open step"):
                call()
    assert (len(seq), seq.reserved, len(other)) == (2, 2, 1)


def test_cells_that_were_reserved_before_a_clear_are_never_offered():
    cache = external()
    seq = cache.begin()
    seq.reserve(4)
    cache.clear()
    cache.commit({seq: [1, 2, 3]})
    assert cache.peek([1, 2, 3]).matched == 0


def test_a_picture_shows_what_is_reserved():
    cache = external([FULL, STATE], 12)
    seq = cache.begin()
    seq.reserve(6, states=1)
    cache.commit({seq: [1, 2]})
    picture = " ".join(str(cache.picture()).split())
    assert "held by A A A A a a a a . . . ." in picture
    assert "2 tokens, cells reserved for 4 more, reserved slots 0" in picture


@pytest.mark.parametrize(
    "spoil",
    [
        lambda seq, table: setattr(table, "is_writer", True),
        lambda seq, table: setattr(seq, "reserved_to", 9),
        lambda seq, table: setattr(seq, "writable_to", 8),
        lambda seq, table: setattr(seq, "slots", (0,)),
    ],
)
def test_check_audits_reservations(spoil):
    flight = Flight(external([FULL, STATE]))
    parent = flight.run(flight.cache.begin(), [1, 2])
    fork = parent.fork()
    spoil(fork._state, fork._state.index.tables[books(flight.cache).pools[0]])
    with pytest.raises(kv.CorruptDataError):
        flight.cache.check()


def churn(flight, random, operations):
    """Anything at all, with cells reserved ahead, and every row that a pass reads checked."""
    cache, live, past = flight.cache, [], [[]]

    def some():
        return random.choices(range(3), k=random.randint(1, 5))

    for _ in range(operations):
        if not live or (len(live) < 3 and random.random() < 0.3):
            live.append(cache.begin([*random.choice(past[-6:])[: random.randrange(50)], *some()]))
        seq, chance = random.choice(live), random.random()
        with contextlib.suppress(kv.CacheFullError, kv.RewindError):
            if chance < 0.15:
                flight.reserve(seq, random.randrange(9))
            elif chance < 0.6:
                flight.run(seq, next(seq.chunks(random.randint(1, 8)), some()))
            elif chance < 0.68:
                seq.catch_up()
            elif chance < 0.76:
                seq.truncate(max(len(seq) - random.randrange(4), 0))
            elif chance < 0.8:
                seq.checkpoint()
            elif chance < 0.86 and len(live) < 4:
                live.append(seq.fork())
            else:
                past.append(seq.tokens.tolist())
                live.remove(seq)
                seq.release(keep=chance < 0.96)
        cache.check()
    for seq in live:
        seq.release()


SMALL = {"sequences": 2, "checkpoints": 2, "rewind": 2, "max_batch": 8, "checkpoint_interval": 6}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("page_size", "operations"), [(4, 80), slow(1, 1500), slow(16, 1500)])
def test_the_mechanism_runs_with_trivial_policies(mix, page_size, operations, monkeypatch):
    monkeypatch.setattr("kvcache.cache.default_policies", lambda *_, **__: trivial_policies())
    flight = Flight(external(MIXES[mix], 96, page_size, **SMALL))
    churn(flight, Random(mix), operations)
    flight.serve(tokens(20))
    assert flight.serve([*tokens(20), 1]).length == 20
    assert not any(pool.used for pool in flight.cache.stats().pools)


@pytest.mark.parametrize("mix", ["full", "everything"])
@pytest.mark.parametrize("operations", [30, slow(400)])
def test_four_threads_have_work_in_flight(mix, operations):
    flight = Flight(external(MIXES[mix], 400, **SMALL | {"sequences": 8}))
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda seed: churn(flight, Random(seed), operations), range(4)))
    finally:
        sys.setswitchinterval(before)
    assert not any(pool.used for pool in flight.cache.stats().pools)
