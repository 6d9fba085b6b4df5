"""A `rope` is right, or there is none."""

import numpy as np
import pytest

import kvcache as kv
from kvcache.models.sources import architecture
from tests.models.samples import GEMMA3_4B_GGUF, LLAMA_8B, write_gguf

SMALL = {
    "block_count": 1,
    "embedding_length": 4,
    "attention.head_count": 1,
    "rope.freq_base": 100.0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def rope(source):
    return kv.layers_from_config(source)[0].rope


def write_parts(folder, names):
    """Part 1 has no tensors, as `llama-gguf-split --no-tensor-first-split` makes it."""
    split = {"split_max_tensors": 1, "small_first_shard": True}
    write_gguf(folder / "a.gguf", "llama", SMALL, {name: [1, 4] for name in names}, **split)
    return sorted(folder.iterdir())


def test_a_split_gguf_has_its_factors_in_any_part(tmp_path):
    parts = write_parts(tmp_path, ["output.weight", "rope_freqs.weight"])
    assert len(parts) == 3
    assert rope(parts[0]).frequencies == rope(tmp_path).frequencies == pytest.approx((1, 0.025))
    assert architecture(tmp_path).weight_bytes == sum(part.stat().st_size for part in parts)


def test_a_split_gguf_may_need_no_factors(tmp_path):
    assert rope(write_parts(tmp_path, ["output.weight"])[0]) == kv.Rope(100, interleaved=True)


@pytest.mark.parametrize("fault", ["missing", "cut short", "renamed"])
def test_a_split_gguf_that_lacks_a_part_has_no_rope_and_no_size(tmp_path, fault):
    first, _, last = write_parts(tmp_path, ["output.weight", "rope_freqs.weight"])
    if fault == "missing":
        last.unlink()
    elif fault == "cut short":
        last.write_bytes(last.read_bytes()[:50])
    else:
        first = first.rename(tmp_path / "sha256-0123")
    assert (rope(first), architecture(first).weight_bytes) == (None, None)


@pytest.mark.parametrize(
    ("kind", "fields", "tensors"),
    [
        ("llama", {}, {"rope_factors_long.weight": np.ones(2)}),
        ("qwen2", {"rope.partial_rotary_factor": 0.5}, None),
        ("gemma2", {"rope.freq_base_swa": 10.0}, None),
    ],
)
def test_a_gguf_that_does_not_settle_its_speeds_has_no_rope(tmp_path, kind, fields, tensors):
    assert rope(write_gguf(tmp_path / "a", kind, SMALL))
    assert rope(write_gguf(tmp_path / "b", kind, SMALL | fields, tensors)) is None


def test_gemma_4_without_its_factors_has_a_rope_only_in_its_windows(tmp_path):
    layers = kv.layers_from_config(write_gguf(tmp_path / "a", "gemma4", GEMMA3_4B_GGUF))
    assert (layers[0].rope, layers[5].rope) == (kv.Rope(1e4), None)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": YARN},
        {"rope_scaling": YARN, "original_max_position_embeddings": 2048},
        {"partial_rotary_factor": 0.5},
        {"model_type": "phi", "head_dim": 42},
    ],
    ids=["two scalings", "two trained contexts", "a share that is ignored", "an odd share"],
)
def test_a_config_that_engines_read_differently_has_no_rope(changes):
    assert rope(LLAMA_8B | changes) is None


def test_a_config_may_repeat_itself():
    twice = {"rope_parameters": YARN, "original_max_position_embeddings": 512}
    once = LLAMA_8B | {"rope_scaling": YARN}
    assert rope(once | twice) == rope(once) is not None


def test_a_types_own_base_and_scaling_hold_where_its_config_is_silent():
    assert rope({"model_type": "apertus", "rope_scaling": YARN}).theta == 12e6
    assert rope({"model_type": "gpt_oss", "rope_scaling": None}).frequencies
    assert rope({"model_type": "gpt_neox", "rope_theta": 777.0}).theta == 1e4
