"""A tiny Llama in a folder, as the hub would have it."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
TURN = 256
MESSAGE = "é <b> & 'c'"
TEMPLATES = [  # each with what transformers makes of MESSAGE
    ("{% if tools is not none or documents is not none %}tools{% else %}none{% endif %}", "none"),
    ("{{ messages[0] | tojson }}", f'{{"role": "user", "content": "{MESSAGE}"}}'),
    ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
    ("a {% generation %}{{ messages[0].content }}{% endgeneration %}", f"a {MESSAGE}"),
]


def write_tokenizer(folder):
    """One token a byte, and a special one."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|turn|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{{ messages[0].content }}{{ bos_token }}"
    config = {"bos_token": {"content": "<|turn|>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_model(folder, extra=None, **changes):
    shapes = {"model.embed_tokens": (257, 64), "model.norm": (64,)}
    for layer in range(2):
        shapes |= {
            f"model.layers.{layer}.{name}": shape
            for names, shape in [
                (["input_layernorm", "post_attention_layernorm"], (64,)),
                (["self_attn.k_proj", "self_attn.v_proj"], (32, 64)),
                (["self_attn.q_proj", "self_attn.o_proj"], (64, 64)),
                (["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], (64, 64)),
            ]
            for name in names
        }
    rng = np.random.default_rng(0)
    weights = {f"{n}.weight": rng.normal(0, 0.5, s).astype(np.float16) for n, s in shapes.items()}
    save_file(weights | (extra or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    write_tokenizer(folder)
    return folder
