import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcache as kv
from kvcache.models.llama_cpp import plan_llama_cpp
from kvcache.models.sources import architecture
from kvcache.tensors.formats.table import FORMATS
from tests.models import samples
from tests.support import FULL

FORMAT, SMALL = st.sampled_from(list(FORMATS)), st.integers(1, 40)
ATTENTION = st.builds(
    lambda rule, **more: kv.Attention(**rule, **more),
    st.one_of(st.just({}), *(st.fixed_dictionaries({name: SMALL}) for name in ("window", "chunk"))),
    kv_heads=st.integers(1, 3),
    head_dim=st.sampled_from([64, 96]),
    v_head_dim=st.sampled_from([None, 32]),
    latent=st.booleans(),
    k=st.none() | FORMAT,
)
RECURRENT = st.builds(
    kv.Recurrent, st.dictionaries(st.sampled_from("ab"), st.tuples(SMALL, SMALL), min_size=1)
)
COUNTS = dict.fromkeys(["checkpoints", "rewind", "exact_recent"], st.integers(0, 9))
SETTINGS = st.fixed_dictionaries(
    {}, optional={"k": FORMAT, "v": FORMAT, "sequences": SMALL, "max_batch": SMALL} | COUNTS
)


@given(
    st.lists(ATTENTION | RECURRENT | st.none(), min_size=1, max_size=5),
    st.integers(1, 3000),
    SETTINGS,
)
def test_the_plan_is_what_the_cache_allocates(layers, capacity, settings):
    plan, cache = kv.plan(layers, capacity, **settings), kv.Cache(layers, capacity, **settings)
    assert (plan.nbytes, plan.pools) == (cache.stats().nbytes, cache.stats().pools)
    tensors = cache._tensors
    rows = [each for layers in tensors.rows.values() for each in layers.values()]
    slots = [each for layers in tensors.states.values() for each in layers.values()]
    arrays = [each._keys for each in rows] + [each._values for each in rows if each.format.v]
    arrays += [array for each in slots for array in each.arrays.values()]
    assert plan.nbytes == sum(array.nbytes for array in arrays)


def test_a_plan_may_be_larger_than_the_machine():
    assert kv.plan([FULL], 10**15).nbytes == 128 * 10**15


def test_an_unknown_setting_is_refused():
    with pytest.raises(kv.InvalidInputError, match="'kv_type'"):
        kv.plan([FULL], 8, kv_type="q8_0")


@pytest.mark.parametrize(
    ("config", "context", "name", "mebibytes"),
    [
        (samples.QWEN3_14B, 40_960, "f16", [6400]),
        (samples.LLAMA_8B, 131_072, "f16", [16_384]),
        (samples.GEMMA3_4B, 131_072, "f16", [2560, 174]),
        (samples.GPT_OSS_20B, 32_768, "f16", [768, 18]),
        (samples.QWEN35_35B, 32_768, "f16", [640, 62.81]),
        (samples.QWEN35_35B, 262_144, "q8_0", [2720, 62.81]),
        (samples.DEEPSEEK_V3, 32_768, "f16", [2196]),
    ],
)
def test_the_sizes_that_llama_cpp_logs(config, context, name, mebibytes):
    plan = plan_llama_cpp(architecture(config), context, k=name, v=name, sequences=1)
    assert [round(pool.nbytes / 2**20, 2) for pool in plan.pools] == mebibytes
