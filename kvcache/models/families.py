"""What each type of model means when its config leaves something out, and how it orders its layers.

The defaults are those of transformers' config classes.
"""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvcache.errors import UnsupportedError
from kvcache.layers import Recurrent
from kvcache.models import patterns
from kvcache.models.fields import Fields
from kvcache.models.patterns import CHUNKED, FULL, LINEAR, NOTHING, SLIDING, every

Pattern = Callable[[Fields, int], list[str]]


def _all(kind: str) -> Pattern:
    return lambda fields, count: [kind] * count


def _period(others: str, default: int, *names: str) -> Pattern:
    return lambda fields, count: every(
        fields.size(*names, default=default) if names else default, others, count
    )


def _one_window(fields: Fields, count: int) -> list[str]:
    return [SLIDING if fields.span("sliding_window") else FULL] * count


def _qwen(slides: Callable[[int, int], bool]) -> Pattern:
    """Qwen's configs give a window whether or not it is used."""

    def pattern(fields: Fields, count: int) -> list[str]:
        window, edge = (
            fields.span("sliding_window"),
            fields.size("max_window_layers", default=28, least=0),
        )
        used = fields.flag("use_sliding_window") and window
        return [SLIDING if used and slides(number, edge) else FULL for number in range(count)]

    return pattern


def rotating_layers(fields: Fields, count: int) -> list[bool]:
    """Llama 4's `no_rope_layers` has, despite its name, a 1 for each layer that does rotate."""
    period = fields.size("no_rope_layer_interval", default=4)
    listed = fields.listed("no_rope_layers", count=count)
    return [bool(each) for each in listed or ((n + 1) % period for n in range(count))]


def _llama4(fields: Fields, count: int) -> list[str]:
    chunked = fields.span("attention_chunk_size")
    return [CHUNKED if chunked and rotates else FULL for rotates in rotating_layers(fields, count)]


def _bamba(fields: Fields, count: int) -> list[str]:
    attending = fields.listed("attn_layer_indices") or []
    return [FULL if number in attending else LINEAR for number in range(count)]


def _nemotron(fields: Fields, count: int) -> list[str]:
    kinds = {"M": LINEAR, "*": FULL, "-": NOTHING, "E": NOTHING}
    letters = fields.get("hybrid_override_pattern", default="ME*-")
    if not isinstance(letters, str) or set(letters) - set(kinds):
        raise UnsupportedError(f"hybrid_override_pattern={reprlib.repr(letters)} is not understood")
    return [kinds[letter] for letter in letters]


def _delta_rule(fields: Fields) -> Recurrent:
    sizes = {"num_key_heads": 16, "key_head_dim": 128, "num_value_heads": 32, "value_head_dim": 128}
    sizes["conv_kernel_dim"] = 4
    return patterns.delta_rule(*(fields.size(f"linear_{n}", default=d) for n, d in sizes.items()))


def _mamba2(
    fields: Fields, dim_names: tuple[str, ...] = ("mamba_d_head", "mamba_head_dim")
) -> Recurrent:
    heads = fields.size("mamba_n_heads", "mamba_num_heads", "num_heads", default=128)
    dim = fields.get(*dim_names, default="auto")
    inner = fields.size("mamba_expand", "expand", default=2) * fields.size("hidden_size")
    fields.get("chunk_size")  # of its scan, which keeps nothing
    return patterns.mamba2(
        heads,
        inner // heads if dim == "auto" else fields.size(*dim_names),
        fields.size("mamba_n_groups", "mamba_num_groups", "n_groups"),
        fields.size("mamba_d_state", "ssm_state_size", "mamba_state_dim", "state_size"),
        fields.size("mamba_d_conv", "conv_kernel", default=4),
    )


@dataclass(frozen=True)
class Family:
    sizes: tuple[int, int, int, int | None, int | None]
    """Layers, hidden size, heads, KV heads and head size; None where it follows from the others."""
    pattern: Pattern = field(default=_all(FULL))
    defaults: Mapping[str, Any] = field(default_factory=dict)
    recurrent: Callable[[Fields], Recurrent] | None = None
    positions: str = "rope"
    """Or "interleaved", "learned" (keys cannot be moved) or "none" (they need not be)."""


def _window(size: int, theta: float = 1e4, **more: Any) -> dict[str, Any]:
    return {"sliding_window": size, "rope_theta": theta, **more}


_LATER = _qwen(lambda number, edge: number >= edge)
_GEMMA = ("sliding_window_pattern", "_sliding_window_pattern")
_GEMMA_3 = {"rope_local_base_freq": 1e4, "max_position_embeddings": 131_072}
_GEMMA_4: dict[str, Any] = {
    "global_head_dim": 512,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_GPT_OSS = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_QWEN_NEXT = (
    _period(LINEAR, 4, "full_attention_interval"),
    {"partial_rotary_factor": 0.25},
    _delta_rule,
)
_MINISTRAL_3 = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_MAMBA = {"mamba_n_groups": 1, "mamba_d_state": 256}
_NEMOTRON = {"n_groups": 8, "ssm_state_size": 128, "mamba_head_dim": 64}

FAMILIES = {
    "llama": Family((32, 4096, 32, None, None)),
    "llama4_text": Family(
        (48, 5120, 40, 8, 128),
        _llama4,
        {"attention_chunk_size": 8192, "rope_theta": 5e5},
        positions="interleaved",
    ),
    "mistral": Family((32, 4096, 32, 8, None), _one_window, _window(4096)),
    "ministral": Family((32, 4096, 32, 8, None), _one_window, _window(4096)),
    "ministral3": Family((34, 4096, 32, 8, 128), _one_window, {"rope_parameters": _MINISTRAL_3}),
    "mixtral": Family((32, 4096, 32, 8, None), _one_window, {"rope_theta": 1e6}),
    "qwen2": Family((32, 4096, 32, 32, None), _LATER, _window(4096)),
    "qwen2_moe": Family(
        (24, 2048, 16, 16, None), _qwen(lambda n, edge: n % 2 == 0 and n < edge), _window(4096)
    ),
    "qwen3": Family((32, 4096, 32, 32, 128), _LATER, _window(4096)),
    "qwen3_moe": Family((24, 2048, 32, 4, None), _qwen(lambda n, edge: True), _window(4096)),
    "qwen3_next": Family((48, 2048, 16, 2, 256), *_QWEN_NEXT),
    "qwen3_5_text": Family((32, 4096, 16, 4, 256), *_QWEN_NEXT),
    "qwen3_5_moe_text": Family((40, 2048, 16, 2, 256), *_QWEN_NEXT),
    "gemma": Family((28, 3072, 16, 16, 256)),
    "gemma2": Family((26, 2304, 8, 4, 256), _period(SLIDING, 2), _window(4096)),
    "gemma3_text": Family(
        (26, 2304, 8, 4, 256), _period(SLIDING, 6, *_GEMMA), _window(4096, 1e6, **_GEMMA_3)
    ),
    "gemma3n_text": Family(
        (35, 2048, 8, 2, 256),
        _period(SLIDING, 5),
        _window(512, 1e6, rope_local_base_freq=1e4, num_kv_shared_layers=15),
    ),
    "gemma4_text": Family(
        (30, 2304, 8, 4, 256), _period(SLIDING, 6), _window(512, num_kv_shared_layers=0, **_GEMMA_4)
    ),
    "gpt_oss": Family(
        (36, 2880, 64, 8, 64), _period(SLIDING, 2), _window(128, 1.5e5, rope_scaling=_GPT_OSS)
    ),
    "phi": Family((24, 2048, 32, None, None), defaults={"partial_rotary_factor": 0.5}),
    "phi3": Family((32, 3072, 32, None, None), _one_window),
    "gpt2": Family((12, 768, 12, None, None), positions="learned"),
    "deepseek_v2": Family((32, 4096, 32, None, None), defaults=_LATENT, positions="interleaved"),
    "deepseek_v3": Family((61, 7168, 128, 128, None), defaults=_LATENT, positions="interleaved"),
    "bamba": Family(
        (32, 4096, 32, 8, None), _bamba, _MAMBA | {"partial_rotary_factor": 0.5}, _mamba2
    ),
    "granitemoehybrid": Family((32, 4096, 32, None, None), _all(LINEAR), _MAMBA, _mamba2, "none"),
    "nemotron_h": Family((4, 4096, 32, 8, 128), _nemotron, _NEMOTRON, _mamba2, "none"),
    "mamba2": Family(
        (64, 4096, 1, None, 64),
        _all(LINEAR),
        {"n_groups": 8, "state_size": 128},
        lambda fields: _mamba2(fields, ("head_dim",)),
    ),
}
