from dataclasses import replace

import pytest

import kvcache as kv
from kvcache import engine
from kvcache.layers import attention_layers
from kvcache.models.families import FAMILIES
from kvcache.models.sources import any_architecture
from tests.models.samples import sized, write_gguf

PHI_MOE = sized("phimoe", 32, 32, 8, sliding_window=131_072, max_position_embeddings=131_072)
PHI_MOE_GGUF = {
    "block_count": 32,
    "embedding_length": 4096,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
    "context_length": 131_072,
}


def windows(source):
    return {layer.window for layer in attention_layers(kv.layers_from_config(source)).values()}


@pytest.mark.parametrize("window", [131_072, 262_144])
@pytest.mark.parametrize("kind", ["phimoe", "phi3", "llama", "unlisted"])
def test_a_window_as_long_as_the_context_is_no_window(tmp_path, kind, window):
    config = PHI_MOE | {"model_type": kind, "hidden_size": 4096, "sliding_window": window}
    file = write_gguf(tmp_path / "a", kind, PHI_MOE_GGUF | {"attention.sliding_window": window})
    for source in (config, file):
        assert windows(source) == {None}
        assert kv.plan(kv.layers_from_config(source), 32_768).nbytes == 4 << 30


@pytest.mark.slow
def test_no_family_has_a_pool_for_such_a_window():
    without_defaults = {"deepseek_v41_text", "nanbeige", "nemotron-nas"}
    for name in sorted(FAMILIES.keys() - without_defaults - {"moshi"}):  # which streams
        sizes = ["max_position_embeddings", "sliding_window"]
        sizes += ["attention_chunk_size"] * (name == "llama4_text")
        layers = any_architecture({"model_type": name} | dict.fromkeys(sizes, 1 << 20)).layers
        assert all(pool.size < 1 << 20 for pool in kv.plan(layers, 32_768).pools), name


def test_so_it_is_for_attention_beside_a_state_and_for_one_window_of_two():
    config = {"model_type": "inkling_text", "num_hidden_layers": 2, "max_position_embeddings": 512}
    assert windows(config) == {None}
    own = {"per_layer_config": {"1": {"sliding_window": 1024}}}
    assert windows(PHI_MOE | own) == {None, 1024}


def test_a_window_that_can_hide_something_stays(tmp_path):
    assert windows(PHI_MOE | {"sliding_window": 131_071}) == {131_071}
    assert windows(PHI_MOE | {"rope_scaling": {"rope_type": "yarn", "factor": 4}}) == {131_072}
    assert windows({"model_type": "moshi", "max_position_embeddings": 3000}) == {3000}
    scaled = {"attention.sliding_window": 131_072, "rope.scaling.factor": 2.0}
    assert windows(write_gguf(tmp_path / "a", "phi3", PHI_MOE_GGUF | scaled)) == {131_072}


def test_the_engine_refuses_to_go_where_the_window_would_apply():
    model = replace(engine.tiny_model(["full"]), idle_window=8)
    cache = kv.Cache(model.layers, 64)
    seq = cache.begin()
    model.forward(cache, {seq: range(8)})
    with pytest.raises(kv.UnsupportedError, match="position 8 is beyond the model's context"):
        model.forward(cache, {seq: [1]})
    assert len(seq) == 8
