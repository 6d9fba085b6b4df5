import pytest

import kvcache as kv
from tests.support import FULL, MIXES, STATE, append, assert_cold, prefill, snapshot, tokens


def sizes(seq, size=None):
    return [len(piece) for piece in seq.chunks(size)]


def test_the_last_token_comes_alone():
    cache = kv.Cache([FULL], 64, max_batch=4, checkpoint_interval=3)
    assert sizes(cache.begin(range(10))) == [4, 4, 1, 1]
    assert sizes(cache.begin(range(10)), 100) == [9, 1]
    assert sizes(cache.begin([1])) == [1]
    assert sizes(cache.begin()) == []


def test_chunks_end_where_checkpoints_are_due():
    cache = kv.Cache([STATE], 64, checkpoint_interval=8)
    assert sizes(cache.begin(range(20), checkpoint_at=[3])) == [3, 5, 8, 3, 1]


def test_chunks_split_a_media_span_only_if_it_does_not_fit():
    seq = kv.Cache([STATE], 64, checkpoint_interval=8).begin(range(20), media=[(4, 10, b"x")])
    assert sizes(seq, 6) == [4, 6, 6, 3, 1]
    assert sizes(seq, 5) == [5, 3, 5, 3, 3, 1]


def test_chunks_go_on_from_the_present_length():
    cache = kv.Cache([FULL], 64)
    seq = cache.begin(range(10))
    pieces = seq.chunks(4)
    cache.step({seq: next(pieces)}).abort()
    append(cache, seq, next(pieces)[:2])
    assert next(pieces).tolist() == next(seq.chunks(4)).tolist() == [2, 3, 4, 5]


def test_a_step_may_run_past_the_end_of_the_prompt():
    cache = kv.Cache([FULL], 64)
    seq = append(cache, cache.begin([1, 2], positions=[4, 4]), [1, 2, 3])
    assert seq.positions.tolist() == [4, 4, 5]


@pytest.mark.parametrize("mix", MIXES)
def test_a_fork_takes_no_cell_and_then_goes_its_own_way(mix):
    cache = kv.Cache(MIXES[mix], 4096)
    parent = prefill(cache, cache.begin(tokens(30)))
    before = snapshot(cache, parent), cache.stats()
    fork = parent.fork()
    assert cache.stats() == before[1]
    assert_cold(cache, append(cache, fork, tokens(40, seed=1)))
    assert snapshot(cache, parent) == before[0]
    cache.check()


def test_truncating_forgets_the_rest_of_the_prompt():
    cache = kv.Cache([FULL], 64)
    seq = append(cache, cache.begin([1, 2, 3, 4], positions=[0, 5, 6, 9]), [1, 2, 3])
    seq.truncate(2)
    assert sizes(seq) == []
    assert_cold(cache, append(cache, seq, [7]))
    assert (seq.tokens.tolist(), seq.positions.tolist()) == ([1, 2, 7], [0, 5, 6])


@pytest.mark.parametrize("length", [-1, 4, 1.0])
def test_a_length_that_the_sequence_never_had_is_refused(length):
    cache = kv.Cache([FULL], 64)
    with pytest.raises(kv.InvalidInputError, match="length"):
        append(cache, cache.begin(), [1, 2, 3]).truncate(length)


def test_what_a_sequence_hands_out_is_its_callers_own():
    cache = kv.Cache([FULL, STATE], 64)
    prompt = [1, 2, 3]
    seq = cache.begin(prompt)
    prompt[0] = next(seq.chunks())[1] = 9
    state = prefill(cache, seq).state(1)["sum"]
    seq.tokens[0] = seq.positions[0] = seq.read(0)[0][0] = 9
    for _ in range(20):
        append(cache, seq, [4])
    assert (seq.tokens[:3].tolist(), state[1]) == ([1, 2, 3], 3)
    assert_cold(cache, seq)
