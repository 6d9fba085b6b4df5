"""SmolLM2-135M-Instruct from the hub as a GGUF file, with its own tokenizer and chat template."""

import json
import re
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import safetensors

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download():
    patterns = ["*.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=patterns))


def write(path, weights):
    """`weights` is F16, Q8_0 or Q4_0."""
    folder = download()
    config = json.loads((folder / "config.json").read_bytes())
    settings = {
        "file_type": gguf.LlamaFileType[f"MOSTLY_{weights}"],
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "head_count": config["num_attention_heads"],
        "head_count_kv": config["num_key_value_heads"],
        "rope_freq_base": config["rope_theta"],
        "layer_norm_rms_eps": config["rms_norm_eps"],
        "bos_token_id": config["bos_token_id"],
        "eos_token_id": config["eos_token_id"],
    }
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (settings | _tokenizer(folder)).items():
        getattr(writer, f"add_{key}")(value)
    for name, values in _tensors(folder, config):
        kind = gguf.GGMLQuantizationType[_format(name, values, weights)]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tokenizer(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {each["content"] for each in tokenizer["added_tokens"]}
    kinds = (gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens)
    return {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": list(map(int, kinds)),
        "token_merges": tokenizer["model"]["merges"],
        "add_bos_token": False,
        "chat_template": json.loads((folder / "tokenizer_config.json").read_bytes())[
            "chat_template"
        ],
    }


def _tensors(folder, config):
    """Each tensor in float32, named and ordered as llama.cpp wants it."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in sorted(
        safetensors.deserialize((folder / "model.safetensors").read_bytes())
    ):
        raw = np.frombuffer(tensor["data"], np.uint8)
        values = gguf.dequantize(raw, gguf.GGMLQuantizationType.BF16).reshape(tensor["shape"])
        if re.search("[qk]_proj", name):
            # transformers rotates a head's two halves against each other, and llama.cpp neighbours.
            halves = values.reshape(-1, 2, head_size // 2, values.shape[-1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        yield names.get_name(name, try_suffixes=[".weight"]), values


def _format(name, values, weights):
    """Norms stay exact, and the embeddings, which are also the output layer, keep 8 bits."""
    if values.ndim == 1:
        return "F32"
    return "Q8_0" if (name, weights) == ("token_embd.weight", "Q4_0") else weights
