"""The other tests that run every mix of layers have `Parallel` ones too."""

import pytest

import kvcache as kv
from tests.support import FULL, STATE, normal, prefill, tokens

BOTH = kv.Parallel(FULL, STATE)


def test_it_is_in_both_pools_and_takes_what_its_parts_take():
    plan = kv.plan([BOTH], 64)
    assert [(pool.kind, pool.layers) for pool in plan.pools] == [
        ("full", (0,)),
        ("recurrent", (0,)),
    ]
    assert plan.nbytes == kv.plan([FULL, STATE], 64).nbytes


@pytest.mark.parametrize("tensors", [True, "external"])
@pytest.mark.parametrize("half", [0, 1])
def test_a_step_needs_both_halves(tensors, half):
    cache = kv.Cache([BOTH], 64, tensors=tensors)
    step = cache.step({(seq := cache.begin()): [1]})
    own = lambda: step.write(0, *normal(2, 1, 1, 32)), lambda: step.state(0, seq)
    external = lambda: step.table(0), lambda: step.state_slots(0)
    (own if tensors is True else external)[half]()
    with pytest.raises(kv.InvalidInputError, match="the step was aborted"):
        step.commit()


def test_a_file_of_one_half_is_not_taken_for_both(tmp_path):
    cache = kv.Cache([FULL], 64, model_id="m")
    prefill(cache, cache.begin(tokens(5))).save(tmp_path / "saved")
    with pytest.raises(kv.InvalidInputError, match="kind 'attention'"):
        kv.Cache([BOTH], 64, model_id="m").load(tmp_path / "saved")


def test_its_parts_come_in_order():
    with pytest.raises(kv.InvalidInputError, match="an Attention and then a Recurrent"):
        kv.Parallel(STATE, FULL)
