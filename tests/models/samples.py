"""The facts of some published models that bear on their caches, and a way to write GGUF files."""

import gguf
import numpy as np


def sized(kind, layers, heads, kv_heads, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **more,
    }


QWEN3_14B = sized("qwen3", 40, 40, 8, hidden_size=5120, max_position_embeddings=40_960)
LLAMA_8B = sized("llama", 32, 32, 8, hidden_size=4096, max_position_embeddings=131_072)
GPT_OSS_20B = sized("gpt_oss", 24, 64, 8)
DEEPSEEK_V3 = sized("deepseek_v3", 61, 128, 128, v_head_dim=128, qk_nope_head_dim=128)
QWEN35_35B = {
    "model_type": "qwen3_5_moe",
    "text_config": sized("qwen3_5_moe_text", 40, 16, 2, full_attention_interval=4),
}
GEMMA3_4B = {
    "model_type": "gemma3",
    "vision_config": {"num_attention_heads": 16},
    "text_config": {
        "hidden_size": 2560,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    },
}

GEMMA3_4B_GGUF = {
    "block_count": 34,
    "context_length": 131_072,
    "embedding_length": 2560,
    "attention.head_count": 8,
    "attention.head_count_kv": 4,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.sliding_window": 1024,
    "rope.freq_base": 1e6,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 8.0,
}


def write_gguf(path, architecture, fields, tensors=None, vocabulary=0, **split):
    writer = gguf.GGUFWriter(path, architecture, **split)
    if vocabulary:
        writer.add_token_list([f"token {n}" for n in range(vocabulary)])
        writer.add_token_types([1] * vocabulary)
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for name, value in fields.items():
        adders[type(value)](f"{architecture}.{name}", value)
    for name, tensor in (tensors or {"token_embd.weight": np.zeros((64, 64))}).items():
        writer.add_tensor(name, np.asarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
