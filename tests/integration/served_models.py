"""Tiny models with random weights, for real servers to load."""

import json
import shutil
import string

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests.integration import real_weights

WIDTH = 64


def write(path, architecture, window=32):
    """A GGUF file in which a token is a character.

    It is a `llama`, or a `gemma3` with five window layers and a full one.
    """
    rng, is_gemma = np.random.default_rng(7), architecture == "gemma3"
    kinds = {"<unk>": "UNKNOWN", "<s>": "CONTROL", "</s>": "CONTROL"}
    kinds |= {f"<0x{byte:02X}>": "BYTE" for byte in range(256)}
    kinds |= dict.fromkeys("▁" + string.printable[:94], "NORMAL")
    depth = 6 if is_gemma else 2
    settings = {
        "file_type": 0,
        "vocab_size": len(kinds),
        "context_length": 32768,
        "block_count": depth,
        "head_count": 2,
        "head_count_kv": 1,
        "rope_freq_base": 1e4,
        "layer_norm_rms_eps": 1e-6,
        "tokenizer_model": "llama",
        "token_list": list(kinds),
        "token_types": [int(gguf.TokenType[kind]) for kind in kinds.values()],
        "token_scores": [0.0] * len(kinds),
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
        "add_space_prefix": False,
        "chat_template": "{% for each in messages %}#{{ each.content }}{% endfor %}#",
    } | ({"sliding_window": window} if is_gemma else {})
    lengths = "embedding_length feed_forward_length key_length value_length rope_dimension_count"
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (settings | dict.fromkeys(lengths.split(), WIDTH)).items():
        getattr(writer, f"add_{key}")(value)

    def add(name, *shape, scale=1):
        values = rng.normal(0, shape[-1] ** -0.5, shape) if shape[1:] else np.ones(shape)
        writer.add_tensor(f"{name}.weight", (values * scale).astype(np.float32))

    add("token_embd", len(kinds), WIDTH)
    add("output_norm", WIDTH)
    # Only letters and digits can win, so that an answer never ends early and is valid text.
    add("output", len(kinds), WIDTH, scale=np.array([[3 * each.isalnum()] for each in kinds]))
    gemmas = " post_attention_norm post_ffw_norm attn_q_norm attn_k_norm" * is_gemma
    for layer in range(depth):
        add(f"blk.{layer}.attn_q", 2 * WIDTH, WIDTH)
        add(f"blk.{layer}.attn_output", WIDTH, 2 * WIDTH)
        for name in ("attn_k", "attn_v", "ffn_gate", "ffn_up", "ffn_down"):
            add(f"blk.{layer}.{name}", WIDTH, WIDTH)
        for name in f"attn_norm ffn_norm{gemmas}".split():
            add(f"blk.{layer}.{name}", WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_folder(folder):
    """A Llama as the hub would have it, with SmolLM2's tokenizer and chat template."""
    real, rng = real_weights.download(), np.random.default_rng(7)
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(real / name, folder / name)
    config = json.loads((real / "config.json").read_bytes()) | {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_hidden_layers": 2,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))

    def matrix(rows, scale=1):
        return rng.normal(0, scale * WIDTH**-0.5, (rows, WIDTH))

    weights = {
        "model.embed_tokens": matrix(config["vocab_size"]),
        "model.norm": np.ones(WIDTH),
        "lm_head": matrix(config["vocab_size"], scale=3),
    }
    for layer in ("model.layers.0", "model.layers.1"):
        weights |= {f"{layer}.self_attn.{name}_proj": matrix(WIDTH) for name in "qkvo"}
        weights |= {f"{layer}.mlp.{name}_proj": matrix(WIDTH) for name in ("gate", "up", "down")}
        for name in ("input", "post_attention"):
            weights[f"{layer}.{name}_layernorm"] = np.ones(WIDTH)
    tensors = {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
