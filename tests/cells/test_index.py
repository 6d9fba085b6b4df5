import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import kvcache as kv
from kvcache.cells import CellArray, PositionIndex
from kvcache.cells.allocator import FreeList, ZoneAllocator
from tests.support import slow

STRIDES = st.lists(st.sampled_from([1, 1, 1, 0, 0, 2, 7]), max_size=12)


def token_at(entries, position):
    return next((token for at, token in reversed(entries) if at <= position), -1)


class IndexesAgainstLists(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.array = CellArray(48)
        self.pairs = [(PositionIndex(self.array), [])]
        self.fresh = itertools.count()

    def pick(self, data):
        return self.pairs[data.draw(st.integers(0, len(self.pairs) - 1))]

    @rule(data=st.data(), strides=STRIDES)
    def append(self, data, strides):
        index, entries = self.pick(data)
        positions = (np.cumsum(strides, dtype=int) + (entries[-1][0] if entries else 0)).tolist()
        new = [next(self.fresh) for _ in positions]
        if len(new) > self.array.free:
            with pytest.raises(kv.CacheFullError):
                index.append(new, positions)
        else:
            index.append(new, positions)
            entries += zip(positions, new, strict=True)

    @rule(data=st.data())
    def fork(self, data):
        index, entries = self.pick(data)
        self.pairs.append((index.fork(), list(entries)))

    @rule(data=st.data(), front=st.booleans())
    def shorten(self, data, front):
        index, entries = self.pick(data)
        at = data.draw(st.integers(0, len(entries)))
        (index.evict if front else index.truncate)(index.start + at)
        entries[:] = entries[at:] if front else entries[:at]

    @invariant()
    def agree(self):
        for index, entries in self.pairs:
            index.check()
            positions = [at for at, _ in entries]
            assert index.min_position == min(positions, default=-1)
            assert index.max_position == max(positions, default=-1)
            probes = range(-2, index.max_position + 3)
            expected = [token_at(entries, position) for position in probes]
            assert [index.token_at(position) for position in probes] == expected
            assert index.prev_tokens(probes.stop, len(probes)).tolist() == expected
        assert self.array.used == len({token for _, entries in self.pairs for _, token in entries})


@pytest.mark.parametrize("examples", [10, slow(100)])
def test_indexes_against_lists(examples):
    run_state_machine_as_test(IndexesAgainstLists, settings=settings(max_examples=examples))


def test_a_tie_goes_to_the_last_written_not_to_the_highest_cell():
    array = CellArray(2)
    blocker, index = PositionIndex(array), PositionIndex(array)
    blocker.append([0])
    index.append([11], [5])
    blocker.release()
    index.append([22], [5])
    assert index.cells.tolist() == [1, 0]
    assert index.token_at(5) == 22


def test_any_number_of_sequences_share_a_cell():
    array = CellArray(1)
    index = PositionIndex(array)
    index.append([7])
    forks = [index.fork() for _ in range(1000)]
    assert array.refs[0] == 1001
    for each in [index, *forks]:
        each.release()
    assert array.free == 1


def test_sequences_grown_in_turns_keep_long_runs_of_cells():
    array = CellArray(16_384)
    indexes = [PositionIndex(array) for _ in range(8)]
    for _, index in itertools.product(range(1000), indexes):
        index.append([0])
    assert all(np.count_nonzero(np.diff(index.cells) != 1) <= 4 for index in indexes)


def test_positions_that_go_back_are_refused():
    index = PositionIndex(CellArray(8))
    index.append([1], [5])
    with pytest.raises(kv.InvalidInputError, match="never decrease"):
        index.append([2], [4])
    assert len(index) == 1


@pytest.mark.parametrize("kind", [ZoneAllocator, FreeList])
@given(st.integers(1, 900), st.lists(st.tuples(st.booleans(), st.integers(1, 400)), max_size=30))
def test_every_free_cell_can_be_taken_however_fragmented(kind, size, operations):
    allocator, held, rng = kind(size), [], np.random.default_rng(0)
    for take, count in operations:
        if take:
            held += map(int, allocator.take(min(count, allocator.free), held[-1] if held else -1))
        else:
            rng.shuffle(held)
            allocator.give_back(np.array(held[:count], int))
            del held[:count]
        allocator.check(np.isin(range(size), held))
    assert sorted([*held, *allocator.take(size - len(held), -1)]) == list(range(size))
