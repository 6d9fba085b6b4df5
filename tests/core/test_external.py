"""An engine with its own tensors. The oracle checks the rows; these tests check the interface."""

import pickle
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcache as kv
from tests.paged import PagedEngine
from tests.support import FULL, MIXES, STATE, chunk, tokens, window


def external(layers=(FULL,), capacity=64, page_size=4, **settings):
    return kv.Cache(layers, capacity, tensors="external", page_size=page_size, **settings)


def test_a_table_says_where_each_row_is():
    engine = PagedEngine(external())
    a, b = engine.cache.begin(), engine.cache.begin()
    engine.step({a: range(5)})
    with engine.cache.step({b: [1, 2], a: [3, 4, 5, 6]}) as step:
        table = step.table(0)
    assert isinstance(table, kv.Table)
    assert table.pages.tolist() == [[2, 0, 0], [0, 1, 3]]
    assert table.slots.tolist() == [8, 9, 5, 6, 7, 12]
    assert (table.query_starts.tolist(), table.lengths.tolist()) == ([0, 2, 6], [2, 9])
    assert table.visible.tolist() == [[0] * 6, [1, 2, 6, 7, 8, 9]]
    assert table.copies.shape == (0, 2)
    for array in vars(table).values():
        assert (array.dtype, array.flags.writeable) == (np.int32, False)
        assert array.flags.c_contiguous


def test_a_windows_rows_count_from_its_first_page():
    engine = PagedEngine(external([window(3)], rewind=0))
    engine.step({(seq := engine.cache.begin()): range(10)})
    with engine.cache.step({seq: [1, 2]}) as step:
        table = step.table(0)
    assert (table.pages.tolist(), table.lengths.tolist()) == ([[1, 2]], [8])  # from token 4 on
    assert table.visible.tolist() == [[4, 5], [7, 8]]


def test_layers_with_one_pool_and_mask_share_a_table():
    cache = external([FULL, window(8), FULL, kv.Shared(1), STATE, STATE])
    assert [pool.kind for pool in cache.stats().pools] == ["full", "recurrent"]
    with cache.step({cache.begin(): range(12)}) as step:
        assert step.table(0) is step.table(2) is not step.table(1) is step.table(3)
        assert step.table(1).visible[0].tolist() == [0] * 8 + [1, 2, 3, 4]
        assert step.state_slots(4) is step.state_slots(5)


def test_a_state_is_read_from_one_slot_and_written_to_another():
    cache = external([STATE])
    seq = cache.begin()
    with cache.step({seq: [1, 2]}) as step:
        source, (first,) = step.state_slots(0)
    assert (source.tolist(), source.dtype) == ([-1], np.int32)
    with cache.step({seq: [3], seq.fork(): [4]}) as step:
        source, target = step.state_slots(0)
    assert source.tolist() == [first, first]
    assert len({first, *target}) == 3


@pytest.mark.parametrize("how", ["hit", "fork", "truncate"])
@pytest.mark.parametrize(("page_size", "length"), [(4, 6), (4, 8), (16, 7), (1, 6)])
def test_going_on_from_inside_a_shared_page_copies_it_once(how, page_size, length):
    engine = PagedEngine(external(page_size=page_size))
    seq = engine.prefill(engine.cache.begin(tokens(length if how == "fork" else 10)))
    if how == "truncate":
        seq.truncate(length)
    else:
        seq = seq.fork() if how == "fork" else engine.cache.begin([*tokens(length), 1000])
    assert len(seq) == length
    copied = []
    for _ in range(2):
        engine.step({seq: [1000]})
        copied.append(len(engine.tables[0].copies))
    assert copied == [length % page_size, 0]


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_a_resend_and_the_next_turn_are_reused_to_the_token(mix, page_size):
    engine = PagedEngine(external(MIXES[mix], 4096, page_size))
    prompt, answer = tokens(43), tokens(50, seed=1)
    lengths = [engine.serve(each, answer).length for each in (prompt, prompt, prompt + answer * 2)]
    assert lengths == [0, 42, 93]


@pytest.mark.parametrize("mix", MIXES)
def test_an_abort_undoes_everything_though_the_engine_copied_and_wrote(mix):
    engine = PagedEngine(external(MIXES[mix], 4096))
    parent = engine.prefill(engine.cache.begin(tokens(10)))
    fork, before = parent.fork(), engine.cache.stats()
    engine.step({parent: [1] * 7, fork: [2] * 7}, abort=True)
    assert engine.cache.stats() == before
    engine.step({fork: [3], parent: [4]})
    engine.cache.check()


def test_a_sequence_that_begins_during_a_step_gets_no_page_of_that_step():
    engine = PagedEngine(external([window(8), FULL], 4096))
    fork = engine.prefill(engine.cache.begin(tokens(10))).fork()
    step = engine.cache.step({fork: [1]})
    late = engine.cache.begin([*tokens(10), 2])
    step.abort()
    assert len(late) == 10
    engine.prefill(late)


@pytest.mark.parametrize("layers", [[FULL], [FULL, STATE]])
def test_cached_rows_give_way_when_there_is_no_page_to_copy_into(layers):
    engine = PagedEngine(external(layers, 32, page_size=16))
    assert [engine.serve(tokens(32)).length for _ in range(3)] == [0, 31, 31]


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize("how", ["drafts", "beams"])
def test_pages_left_by_drafts_and_dead_beams_are_evicted_before_an_older_prompt(how, eviction):
    engine = PagedEngine(external(capacity=1536, page_size=32, eviction=eviction))
    engine.serve(tokens(500))
    beams, random = [engine.cache.begin()], Random(0)
    for turn in range(100):
        if how == "beams":
            beams, dead = [random.choice(beams).fork() for _ in range(4)], beams
            for seq in dead:
                seq.release(keep=False)
            engine.step({seq: [1000 + 4 * turn + n] for n, seq in enumerate(beams)})
        else:
            engine.step({beams[0]: [7, 8, 9]})
            beams[0].truncate(len(beams[0]) - 1)
    engine.cache.check()
    assert engine.cache.peek(tokens(500)).length == 499
    assert engine.cache.peek([*beams[0].tokens, 0]).length == len(beams[0])


@given(
    st.sampled_from([window, chunk]),
    *(st.integers(1, most) for most in (20, 9, 3, 12)),
    st.integers(0, 5),
    st.randoms(use_true_random=True),
)
def test_the_promised_sequences_pins_and_batch_always_fit(
    kind, size, page_size, count, max_batch, rewind, random
):
    settings = {"sequences": count, "checkpoints": count, "max_batch": max_batch, "rewind": rewind}
    cache = external([kind(size)], 8, page_size, **settings)
    live = [cache.begin(salt=number) for number in range(count)]
    for _ in range(40):
        batch = {}
        for seq in random.choices(live, k=max_batch):
            batch[seq] = [*batch.get(seq, []), 0]
        with cache.step(batch) as step:
            step.table(0)
        seq = random.choice(live)
        seq.checkpoint()
        if rewind and len(seq) and random.random() < 0.5:
            seq.truncate(len(seq) - (seq in batch))
    cache.check()


@pytest.mark.parametrize("page_size", [1, 3, 16, 256])
def test_pools_are_whole_pages_and_the_plan_agrees(page_size):
    settings = {"tensors": "external", "page_size": page_size}
    pools = kv.Cache(MIXES["everything"], 100_001, **settings).stats().pools
    assert pools == kv.plan(MIXES["everything"], 100_001, **settings).pools
    assert [pool.size % page_size for pool in pools[:-1]] == [0] * 4
    assert (0 <= pools[0].size - 100_001 < page_size, pools[-1].size) == (True, 16)


def test_it_takes_no_memory_for_tensors_that_it_does_not_own():
    assert external([kv.Attention(8, 128)] * 80, 10**8, 16).stats().nbytes > 2**44


@pytest.mark.parametrize(
    ("fetch", "missing"),
    [((), r"table\(1\)"), ((1, 2), r"table\(0\).*window"), ((0, 1), r"state_slots\(2\)")],
)
def test_a_commit_needs_every_pools_table(fetch, missing):
    cache = external([window(8), FULL, STATE], 4096)
    seq = cache.begin()
    with pytest.raises(kv.InvalidInputError, match=missing), cache.step({seq: [1]}) as step:
        for layer in fetch:
            step.state_slots(layer) if layer == 2 else step.table(layer)
    assert (len(seq), [pool.used for pool in cache.stats().pools]) == (0, [0, 0, 0])


ROW = np.ones((1, 1, 32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c, step, idle, s: step.write(0, ROW, ROW), kv.UnsupportedError, "write needs"),
        (lambda c, step, idle, s: step.attend(0, ROW), kv.UnsupportedError, "attend needs"),
        (lambda c, step, idle, s: step.read(0, s), kv.UnsupportedError, "read needs"),
        (lambda c, step, idle, s: step.state(1, s), kv.UnsupportedError, "state needs"),
        (lambda c, step, idle, s: idle.read(0), kv.UnsupportedError, "read needs"),
        (lambda c, step, idle, s: idle.state(1), kv.UnsupportedError, "state needs"),
        (lambda c, step, idle, s: idle.shift(0, None, 1), kv.UnsupportedError, "shift needs"),
        (lambda c, step, idle, s: idle.divide(0, None, 2), kv.UnsupportedError, "divide needs"),
        (lambda c, step, idle, s: idle.remove(0, 1), kv.UnsupportedError, "hole in a page"),
        (lambda c, step, idle, s: idle.save("file"), kv.UnsupportedError, "save needs"),
        (lambda c, step, idle, s: c.load("file"), kv.UnsupportedError, "load needs"),
        (lambda c, step, idle, s: step.table(1), kv.InvalidInputError, "is recurrent"),
        (lambda c, step, idle, s: step.table(2), kv.InvalidInputError, "caches nothing"),
        (lambda c, step, idle, s: step.table(3), kv.InvalidInputError, "at most 2"),
        (lambda c, step, idle, s: step.state_slots(0), kv.InvalidInputError, "not recurrent"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(call, error, message):
    engine = PagedEngine(external([FULL, STATE, None], model_id="model"))
    cache = engine.cache
    idle, seq = engine.prefill(cache.begin(tokens(6))), cache.begin()
    step, before = cache.step({seq: [1]}), cache.stats()
    with pytest.raises(error, match=message):
        call(cache, step, idle, seq)
    assert cache.stats() == before
    step.abort()
    with pytest.raises(kv.InvalidInputError, match="has ended"):
        step.table(0)
    engine.step({idle: [1], seq: [1]})


def test_tokens_can_be_removed_from_pages_of_one_cell():
    cache = external(page_size=1)
    with cache.step({(seq := cache.begin()): range(6)}) as step:
        cells = step.table(0).slots.tolist()
    seq.remove(1, 3)
    with cache.step({seq: [6]}) as step:
        assert step.table(0).pages[0, :-1].tolist() == cells[:1] + cells[3:]
        assert step.positions.tolist() == [6]


@pytest.mark.parametrize("tensors", [True, False])
@pytest.mark.parametrize(("call", "layer"), [("table", 0), ("state_slots", 1)])
def test_the_other_modes_have_no_tables(tensors, call, layer):
    cache = kv.Cache([FULL, STATE], 8, tensors=tensors)
    with pytest.raises(kv.UnsupportedError, match='tensors="external"'):
        getattr(cache.step({cache.begin(): [1]}), call)(layer)


@pytest.mark.parametrize("make", [kv.Cache, kv.plan])
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"page_size": 0}, kv.InvalidInputError, "page_size must be at least 1"),
        ({"page_size": 1.5}, kv.InvalidInputError, "page_size must be an integer"),
        ({"page_size": True}, kv.InvalidInputError, "page_size must be an integer"),
        ({"page_size": 16, "tensors": True}, kv.InvalidInputError, "external"),
        ({"page_size": 16, "tensors": False}, kv.InvalidInputError, "external"),
        ({"tensors": "paged"}, kv.InvalidInputError, 'or "external"'),
        ({"capacity": 2**31}, kv.InvalidInputError, "int32"),
        ({"store": "folder", "model_id": "model"}, kv.UnsupportedError, "a store needs"),
        ({"exact_recent": 4, "k": "q8_0"}, kv.UnsupportedError, "exact_recent needs"),
    ],
)
def test_bad_settings_are_refused(make, settings, error, message):
    with pytest.raises(error, match=message):
        make([FULL], **{"capacity": 64, "tensors": "external"} | settings)


def test_a_refusal_counts_whole_pages_and_survives_pickling():
    engine = PagedEngine(external(capacity=16))
    engine.step({(seq := engine.cache.begin()): range(9)})
    with pytest.raises(kv.CacheFullError, match="pages of 4") as refusal:
        engine.cache.step({seq: range(8)})
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.pool, error.needed, error.available) == (kv.PoolKind.FULL, 8, 4)


@pytest.mark.parametrize("lengths", [(3, 3), (3, 5), (5, 3)])
def test_prompts_that_fit_cold_fit_when_they_hit_the_same_page(lengths):
    engine = PagedEngine(external(capacity=512, page_size=256))
    engine.serve(tokens(6))
    live = [engine.cache.begin([*tokens(n), 1000 + at]) for at, n in enumerate(lengths)]
    assert tuple(map(len, live)) == lengths
    for abort in (True, False, False):
        engine.step({seq: next(seq.chunks(), [7]) for seq in live}, abort)
        engine.cache.check()
