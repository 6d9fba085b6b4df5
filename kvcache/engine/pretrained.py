"""Build a model from Llama-family weights in a folder or on the Hugging Face hub."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import kvcache as kv
from kvcache._util import files
from kvcache.engine.attention import SelfAttention
from kvcache.engine.config import Config, parse
from kvcache.engine.model import Block, Model
from kvcache.engine.parts import FeedForward, Linear, RMSNorm
from kvcache.engine.text import Tokenizer
from kvcache.engine.weights import Weights
from kvcache.models.hub import ModelFiles


def load(source: str | os.PathLike[str]) -> tuple[Model, Tokenizer]:
    """A Llama, SmolLM2, Mistral, Qwen2 or Qwen3 model in float32, and its tokenizer.

    The weights must be safetensors, and the RoPE default, linear or llama3.
    """
    return _load(source, lambda data: None)


def load_with_id(source: str | os.PathLike[str]) -> tuple[Model, Tokenizer, str]:
    """As `load`, with a `model_id`: the hash of the config and of every byte of the weights.

    The bytes that are hashed are those that were loaded, so the name is right even if the files
    are replaced meanwhile.
    """
    digest = hashlib.sha256()
    model, tokenizer = _load(source, lambda data: digest.update(hashlib.sha256(data).digest()))
    return model, tokenizer, f"kvcache.engine:{digest.hexdigest()}"


def _load(
    source: str | os.PathLike[str], on_read: Callable[[bytes], None]
) -> tuple[Model, Tokenizer]:
    found = ModelFiles(source)
    path = found.get("config.json")
    saved = files.read_bytes(path, files.LARGEST_DOCUMENT)
    raw = files.read_json(path)
    if files.read_bytes(path, files.LARGEST_DOCUMENT) != saved:
        raise kv.InvalidInputError(f"{path} changed while it was being read; try again")
    on_read(saved)
    config = parse(raw)  # first, so that no weights are downloaded for a model that cannot run
    tokenizer = Tokenizer(source)
    weights = Weights(_weight_files(found), on_read)

    embedding = weights.take("model.embed_tokens.weight", None, config.hidden)
    head = embedding
    if not config.tied or "lm_head.weight" in weights:
        head = weights.take("lm_head.weight", *embedding.shape)
    blocks = tuple(_block(weights, config, number) for number in range(len(config.layers)))
    norm = RMSNorm(weights.take("model.norm.weight", config.hidden), config.epsilon)
    weights.require_all_taken()

    generation = found.find("generation_config.json")
    stop = (files.read_json(generation) if generation else {}).get("eos_token_id")
    stop = raw.get("eos_token_id") if stop is None else stop
    stops = frozenset(t for t in (stop if isinstance(stop, list) else [stop]) if isinstance(t, int))
    limits = config.max_positions, config.idle_window
    return Model(embedding, blocks, norm, Linear(head), stops, *limits), tokenizer


def _weight_files(found: ModelFiles) -> list[Path]:
    if whole := found.find("model.safetensors", large=True):
        return [whole]
    if not (index := found.find("model.safetensors.index.json")):
        raise kv.InvalidInputError(
            f"{found.name} has no model.safetensors; the engine reads no other kind of weights"
        )
    shards = files.read_json(index).get("weight_map")
    names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise kv.InvalidInputError(f"{index} must map each tensor to a file beside it")
    return [found.get(name, large=True) for name in names]


def _block(weights: Weights, config: Config, number: int) -> Block:
    layer, hidden, prefix = config.layers[number], config.hidden, f"model.layers.{number}."

    def linear(name: str, out: int | None, into: int) -> Linear:
        weight, bias = weights.take(f"{prefix}{name}.weight", out, into), f"{prefix}{name}.bias"
        return Linear(weight, weights.take(bias, len(weight)) if bias in weights else None)

    def norm(name: str, size: int) -> RMSNorm:
        return RMSNorm(weights.take(f"{prefix}{name}.weight", size), config.epsilon)

    wide, narrow = config.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    head_norms = ("q_norm", "k_norm") if f"{prefix}self_attn.q_norm.weight" in weights else ()
    attention = SelfAttention(
        layer,
        linear("self_attn.q_proj", wide, hidden),
        linear("self_attn.k_proj", narrow, hidden),
        linear("self_attn.v_proj", narrow, hidden),
        linear("self_attn.o_proj", hidden, wide),
        *(norm(f"self_attn.{name}", layer.head_dim) for name in head_norms),
    )
    gate = linear("mlp.gate_proj", None, hidden)
    inner = len(gate.weight)
    feed_forward = FeedForward(
        gate, linear("mlp.up_proj", inner, hidden), linear("mlp.down_proj", hidden, inner)
    )
    before, after = norm("input_layernorm", hidden), norm("post_attention_layernorm", hidden)
    return Block(before, attention, after, feed_forward)
