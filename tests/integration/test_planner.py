import json
import subprocess
import sys

import numpy as np
import pytest

import kvcache as kv
from kvcache.cli import main
from kvcache.cli.generate import DEFAULT_MODEL
from kvcache.conformance.adapters.tiny_gguf import TinyModel
from tests.support import rotated

pytestmark = pytest.mark.integration

TINY = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 6}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
WINDOW = {"sliding_window": 8, "head_dim": 32}
QWEN = WINDOW | {"use_sliding_window": True}
LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 12, "mamba_n_groups": 2}
PER_LAYER = {
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
}
PER_LAYER |= WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 3}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OPTIONS = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    "llama4_text": LOCAL_EXPERTS
    | {"attention_chunk_size": 8, "intermediate_size_mlp": 32, "head_dim": 16},
    "mistral": WINDOW,
    "ministral": WINDOW,
    "ministral3": {},
    "mixtral": LOCAL_EXPERTS,
    "qwen2": QWEN | {"max_window_layers": 2},
    "qwen2_moe": QWEN | EXPERTS | {"max_window_layers": 4, "shared_expert_intermediate_size": 16},
    "qwen3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    },
    "qwen3_moe": QWEN | EXPERTS,
    "qwen3_next": LINEAR | EXPERTS,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | EXPERTS,
    "gemma": {},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3n_text": PER_LAYER,
    "gemma4_text": PER_LAYER
    | {"global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": WINDOW | LOCAL_EXPERTS,
    "phi": {},
    "phi3": {"sliding_window": 8, "partial_rotary_factor": 0.75},
    "gpt2": {"num_key_value_heads": 4},
    "bamba": MAMBA | {"attn_layer_indices": [1, 4]},
    "granitemoehybrid": MAMBA | LOCAL_EXPERTS | {"layer_types": ["mamba", "attention"] * 3},
    "nemotron_h": {
        "hybrid_override_pattern": "M*-M*M",
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
    },
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 12},
}


@pytest.mark.parametrize("family", OPTIONS)
def test_the_layers_are_what_a_tiny_model_caches(family, tmp_path):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **TINY | OPTIONS[family])
    config.save_pretrained(tmp_path)
    layers = kv.layers_from_config(config)
    assert layers == kv.layers_from_config(tmp_path)
    if family not in ("granitemoehybrid", "mamba2"):  # from the few fields that were given, too
        assert layers == kv.layers_from_config({"model_type": family} | TINY | OPTIONS[family])

    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    caches = [transformers.DynamicCache(config=config) for _ in range(2)]
    with torch.no_grad():
        for cache, start in zip(caches, (0, 40), strict=True):
            model(
                torch.arange(1, 21)[None],
                position_ids=torch.arange(start, start + 20)[None],
                cache=cache,
            )
    for number, layer in enumerate(layers):
        theirs, later = (cache.layers[number] for cache in caches)
        if isinstance(layer, kv.Recurrent):
            found = {
                "conv": theirs.conv_states[0].shape[1:],
                "state": theirs.recurrent_states[0].shape[1:],
            }
            assert layer.shapes == found
        elif isinstance(layer, kv.Attention):
            rows = (layer.window or layer.chunk or 21) - 1
            assert (
                theirs.keys.shape
                == theirs.values.shape
                == (1, layer.kv_heads, rows, layer.head_dim)
            )
            if layer.rope:  # the same text 40 positions on has the same keys, turned
                keys, moved = (each.keys[0].transpose(0, 1).numpy() for each in (theirs, later))
                np.testing.assert_allclose(
                    rotated(keys, [40] * rows, layer.rope), moved, atol=2e-3 * np.abs(keys).max()
                )
        else:
            assert getattr(theirs, "keys", None) is None


def test_a_hub_name_is_planned():
    assert kv.layers_from_config(DEFAULT_MODEL) == [kv.Attention(3, 64, rope=kv.Rope(1e5))] * 30


LOAD = """
import sys, llama_cpp as ll
model = ll.llama_model_load_from_file(sys.argv[1].encode(), ll.llama_model_default_params())
for kind, context, sequences in ((1, 100_000, 1), (8, 70_000, 3)):
    params = ll.llama_context_default_params()
    params.n_ctx, params.n_seq_max = context, sequences
    params.kv_unified, params.swa_full = True, False
    params.type_k = params.type_v = kind
    assert ll.llama_init_from_model(model, params)
"""


@pytest.mark.parametrize("window", [None, 1000])
def test_the_real_llama_cpp_logs_what_was_planned(window, tmp_path, capsys):
    TinyModel(4, window, deep=True).write(model := tmp_path / "model.gguf")
    with (log := tmp_path / "log").open("w") as file:
        subprocess.run([sys.executable, "-c", LOAD, model], stderr=file, check=True)

    def plan(*arguments):
        return main(["plan", "--json", *map(str, arguments)]), json.loads(capsys.readouterr().out)

    status, logged = plan("--log", log, "--cache-type", "q8_0")
    assert (status, len(logged["findings"])) == (1, 2)
    for load, (name, context, sequences) in zip(
        logged["loads"], [("f16", 100_000, 1), ("q8_0", 70_000, 3)], strict=True
    ):
        options = "--context", context, "--sequences", sequences, "--cache-type", name
        _, planned = plan(model, "--engine", "llama.cpp", *options)
        assert (load["k"], load["v"], list(load["devices"])) == ([name], [name], ["CPU"])
        assert [(p["kind"], p["cells"]) for p in load["pools"]] == [
            (p["kind"], p["size"]) for p in planned["pools"]
        ]
        assert load["total_bytes"] == pytest.approx(planned["total_bytes"], abs=0.011 * 2**20)
