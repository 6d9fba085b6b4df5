import json
import struct

import numpy as np
import pytest

import kvcache as kv
from tests.models import samples
from tests.models.samples import GEMMA3_4B, GEMMA3_4B_GGUF, LLAMA_8B, QWEN3_14B, sized, write_gguf


def test_a_nested_config_gets_its_types_defaults():
    layers = kv.layers_from_config(GEMMA3_4B)
    assert layers[0] == kv.Attention(4, 256, window=1024, rope=kv.Rope(1e4))
    assert [number for number, layer in enumerate(layers) if not layer.window] == [
        5,
        11,
        17,
        23,
        29,
    ]
    assert layers[5].rope.frequencies[:2] == pytest.approx([1 / 8, 1e6 ** (-1 / 128) / 8])


def test_a_window_that_is_not_used_is_not_a_window():
    config = QWEN3_14B | {
        "sliding_window": 4096,
        "use_sliding_window": False,
        "max_window_layers": 2,
    }
    assert set(kv.layers_from_config(config)) == {kv.Attention(8, 128, rope=kv.Rope())}


def test_latent_attention_keeps_576_values():
    rope = kv.Rope(dims=64, interleaved=True)
    assert set(kv.layers_from_config(samples.DEEPSEEK_V3)) == {
        kv.Attention(1, 576, v_head_dim=512, latent=True, rope=rope)
    }


def test_a_pattern_of_letters_gives_state_attention_and_nothing():
    config = sized("nemotron_h", 4, 32, 2, hybrid_override_pattern="M*E-", mamba_num_heads=64)
    state = kv.Recurrent({"conv": (6144, 4), "state": (64, 64, 128)})
    assert kv.layers_from_config(config) == [
        state,
        kv.Attention(2, 128, rope=kv.Rope(dims=0)),
        None,
        None,
    ]


def test_shared_layers_attend_on_the_last_of_their_kind():
    layers = kv.layers_from_config({"model_type": "gemma3n_text"})
    assert layers[20:25] == [kv.Shared(18)] * 4 + [kv.Shared(19)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sliding_window": 4096}, "sliding_window=4096"),
        ({"kv_lora_rank": 512}, "kv_lora_rank"),
        ({"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"index_head_dim": 128}, "index_head_dim"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"layer_types": ["sparse_attention"] * 32}, "sparse_attention"),
        ({"layer_types": ["full_attention"]}, "each of 32 layers"),
        ({"rope_scaling": {"rope_type": "novel"}}, "novel"),
        ({"rope_scaling": 8}, "must be an object"),
        ({"model_type": "deepseek_v4"}, "deepseek_v4 compresses several tokens"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": None, "tokenizer_class": "x"}, "a tokenizer's config"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"head_dim": 10**12}, "head_dim"),
        ({"num_key_value_heads": "8"}, "num_key_value_heads"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(changes, message):
    with pytest.raises(kv.KVCacheError, match=message):
        kv.layers_from_config(LLAMA_8B | changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_or_its_folder_reads_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_bytes(json.dumps(GEMMA3_4B, indent=1).replace("\n", "\r\n").encode(encoding))
    for source in (path, str(path), tmp_path):
        assert kv.layers_from_config(source) == kv.layers_from_config(GEMMA3_4B)


def test_a_gguf_blob_gives_what_the_config_does(tmp_path):
    blob = write_gguf(tmp_path / "sha256-0123", "gemma3", GEMMA3_4B_GGUF, vocabulary=10_000)
    assert kv.layers_from_config(blob) == kv.layers_from_config(GEMMA3_4B)


def test_a_hybrid_gguf_gives_what_the_config_does(tmp_path):
    fields = {
        "block_count": 40,
        "embedding_length": 2048,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
    }
    fields |= {
        f"attention.{n}": v
        for n, v in {
            "head_count": 16,
            "head_count_kv": 2,
            "key_length": 256,
            "value_length": 256,
        }.items()
    }
    fields |= {
        f"ssm.{n}": v
        for n, v in {
            "conv_kernel": 4,
            "state_size": 128,
            "group_count": 16,
            "time_step_rank": 32,
            "inner_size": 4096,
        }.items()
    }
    write_gguf(tmp_path / "a.gguf", "qwen35moe", fields)
    assert kv.layers_from_config(tmp_path) == kv.layers_from_config(samples.QWEN35_35B)


def test_a_llama_ggufs_rope_is_interleaved_and_scaled_by_its_factors(tmp_path):
    fields = {
        "block_count": 1,
        "embedding_length": 4,
        "attention.head_count": 1,
        "rope.freq_base": 100.0,
    }
    path = write_gguf(tmp_path / "a.gguf", "llama", fields, {"rope_freqs.weight": np.array([1, 4])})
    (layer,) = kv.layers_from_config(path)
    assert (layer.rope.interleaved, layer.rope.frequencies) == (True, pytest.approx((1, 0.025)))


def test_a_gguf_cut_anywhere_is_refused(tmp_path):
    whole = write_gguf(tmp_path / "a.gguf", "gemma3", GEMMA3_4B_GGUF, vocabulary=5000).read_bytes()
    for length in [*range(4, 200, 7), *range(200, len(whole), 4001), len(whole) - 1]:
        (tmp_path / "cut").write_bytes(whole[:length])
        with pytest.raises(kv.CorruptDataError, match="truncated"):
            kv.layers_from_config(tmp_path / "cut")


@pytest.mark.parametrize("item", [4, 8], ids=["integers", "strings"])
def test_a_gguf_that_claims_an_absurd_list_is_refused(tmp_path, item):
    header = b"GGUF" + struct.pack("<IQQQ", 3, 0, 2, 1) + b"a" + struct.pack("<IIQ", 9, item, 2**60)
    (tmp_path / "a").write_bytes(header + bytes(1000))
    with pytest.raises(kv.CorruptDataError):
        kv.layers_from_config(tmp_path / "a")


def test_an_unknown_gguf_field_is_refused_by_name(tmp_path):
    path = write_gguf(tmp_path / "a", "gemma3", GEMMA3_4B_GGUF | {"attention.indexer.top_k": 4})
    with pytest.raises(kv.UnsupportedError, match=r"attention\.indexer"):
        kv.layers_from_config(path)


def test_a_rope_that_the_file_does_not_give_is_not_guessed(tmp_path):
    fields = {name: value for name, value in GEMMA3_4B_GGUF.items() if "rope" not in name}
    assert kv.layers_from_config(write_gguf(tmp_path / "a", "gemma3", fields))[5].rope is None


def test_other_spellings_that_publishers_use(tmp_path):
    nemotron = sized(
        "nemotron_h", 1, 32, 2, hybrid_override_pattern="M", mamba_num_groups=2, mamba_state_dim=16
    )
    assert kv.layers_from_config(nemotron)[0].shapes["conv"] == (128 * 64 + 2 * 2 * 16, 4)
    bamba = {"model_type": "bamba", "attn_layer_indices": [0], "attn_rotary_emb": 64}
    assert kv.layers_from_config(bamba)[0].rope.dims == 64
    fields = GEMMA3_4B_GGUF | {"attention.shared_kv_layers": 4.0}
    assert kv.layers_from_config(write_gguf(tmp_path / "a", "gemma3n", fields))[-1] == kv.Shared(28)
