"""A model's settings, read with their types checked, and with none that matters left unread."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvcache._util import inputs
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, attention_layers
from kvcache.models.idle_windows import shortest_idle, without_windows

MAX_LAYERS = 4096
_MAX_SIZE = 1 << 20

_MATTERS = re.compile(
    "window|chunk|kv|key_value|key_length|value_length|latent|layer_type|block_type|pattern|"
    "interval|shar|mamba|ssm|linear|conv|rope|rotary|head|cross_att|bidirectional|encoder_decoder|"
    "index|sparse|compress|attn_layer|alibi|multi_query|local_att|global|per_layer_config|"
    "state_size|recurrent|block_configs|use_cla|use_mla"
)
_LOOPS = re.compile("loop|recurs|recurrence|unroll|(^|_)(ut_step|passes|repeats|cycles)")
"""How often layers run. It is harmless only if it is 1."""
_MATTERS_IF_UNKNOWN = re.compile(
    "attn|attention|layer|state|cycle|cache|hybrid|sink|block|mla|group|swa|causal|memory|lru|"
    "recur|repeat|repetitions|(^|_)(halt|ponder)"
)
"""More that is harmless in the types that we know, and may not be in another."""
_LOOPS_IF_UNKNOWN = re.compile("(^|_)(iter|step|pass|round|run|time|depth|exit|thought)")
"""Common words. In an unknown type they may count passes, if the value is in `_PASSES`."""
_PASSES = range(2, 129)
_HARMLESS = re.compile(
    "expert|moe|mtp|_bias$|lm_head|pruned|token_index|ignore_index|feed_forward|sparse_step|"
    "sparsity|shared_inter|mamba_(chunk|dt|hidden|norm|rms|ssm)|mamba_kernels|use_mambapy|"
    r"dt_b_c|dropout|pdrop|\.js_config|yarn_(log|attn|ext)|attn_factor|finetuned|mlp_layer_types|"
    "mrope|rope.dimension_sections|clip_qkv|clamp_kqv|embedding_sharing|swiglu|activation|"
    "quantization|quant_|compressor|compression_config|unsloth"
)
_HARMLESS_IF_UNKNOWN = re.compile(
    "norm|_eps|use_cache|^output_|nextn|mlp_only|dense|attn_implementation|^(n|topk)_group$|"
    "multiplier|softcap|scal(e|ar)$|beam_groups|block_count|no_repeat_ngram|sinkhorn|"
    "token_id|repeat_(penalty|last_n)|multiple_of|(warmup|accumulation|logging)_steps|"
    "(resampler|vision|visual|audio|scale)_depth"
)
POSITION_FIELDS = re.compile("rope|rotary")


@dataclass(frozen=True)
class Compressed:
    """Rows of `dim` values that a layer keeps beside its own, one for each so many `tokens`."""

    layer: int
    is_indexer: bool
    dim: int
    tokens: int
    tail: tuple[int, ...]
    """The shape of what waits for the next row; empty if nothing does."""


@dataclass(frozen=True)
class Architecture:
    """What a config or a GGUF file says of a model."""

    family: str
    stated_layers: tuple[Layer, ...]
    """With every window that the file gives them."""
    context: int | None
    """The context that it was trained for."""
    reach: int | None
    """The longest text that it is meant for, if that is bounded. Scaled RoPE may extend it."""
    weight_bytes: int | None = None
    assumed: bool = False
    """Whether the type is unknown, so that its layers follow from its fields alone."""
    compressed: tuple[Compressed, ...] = ()
    """What the model keeps besides `layers`."""
    mtp_layers: int = 0
    """How many layers it has for drafting tokens (MTP). They are not among `layers`."""
    heads: int | None = None
    """Its query heads. Only a config gives this and the rest, which serving engines need."""
    indexers: Mapping[int, int] = field(default_factory=dict)
    """By layer, how many values of its keys are an indexer's key."""
    state_dtypes: Mapping[str, Any] = field(default_factory=dict)
    """The config's fields that name a type for recurrent states."""
    quantization: Mapping[str, Any] = field(default_factory=dict)
    """Its `quantization_config`, which may choose the format of a serving engine's rows."""

    @property
    def drafter(self) -> tuple[Attention, ...]:
        """The MTP layers, which are like the others. Empty where windows leave it open which."""
        kinds = set(attention_layers(self.layers).values())
        if not kinds or any(each.window or each.chunk for each in kinds):
            return ()
        return (max(kinds, key=lambda each: each.kv_heads * each.head_dim),) * self.mtp_layers

    @property
    def idle_window(self) -> int | None:
        """The shortest window that `layers` leave out. They are exact up to that many tokens."""
        return shortest_idle(self.stated_layers, self.reach)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Without the windows that hide nothing within the model's `reach`."""
        if not (idle := self.idle_window):
            return self.stated_layers
        return tuple(without_windows(layer, idle) for layer in self.stated_layers)


class Fields:
    """`values` over `defaults`. A null stands for the absence of a thing, not for its default."""

    def __init__(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> None:
        self._given = values
        self._values = {**(defaults or {}), **values}
        self._read: set[str] = set()

    def with_values(self, own: Mapping[str, Any]) -> "Fields":
        """The same settings with some replaced. What is read there counts as read here."""
        other = Fields({**self._given, **own}, self._values)
        other._read = self._read
        return other

    def skip(self, pattern: re.Pattern[str]) -> None:
        """Take the fields that match as understood."""
        self._read.update(name for name in self._given if pattern.search(str(name)))

    def get(self, *names: str, default: Any = None) -> Any:
        """The value under the first of the names that has one."""
        self._read.update(names)
        order = sorted(names, key=lambda name: name not in self._given)
        return next((self._values[n] for n in order if self._values.get(n) is not None), default)

    def size(self, *names: str, default: int | None = None, least: int = 1) -> int:
        if (value := self.get(*names, default=default)) is None:
            raise InvalidInputError(f"the model's settings have no {names[0]}")
        return inputs.integer(names[0], value, least, _MAX_SIZE)

    def span(self, *names: str) -> int | None:
        """A count of tokens, where null and 0 both mean none."""
        value = self.get(*names)
        return None if value is None else inputs.integer(names[0], value, 0, inputs.MAX_ID) or None

    def number(self, *names: str, default: float | None = None) -> float:
        return inputs.real(names[0], self.get(*names, default=default), positive=True)

    def flag(self, name: str, default: bool = False) -> bool:
        return inputs.flag(name, self.get(name, default=default))

    def listed(self, *names: str, count: int | None = None) -> list[Any] | None:
        """A list, which if it is not empty must have `count` entries."""
        value = self.get(*names, default=[])
        if not isinstance(value, list | tuple) or (value and count not in (None, len(value))):
            wanted = (
                "a list" if count is None else f"a list with one entry for each of {count} layers"
            )
            raise InvalidInputError(f"{names[0]} must be {wanted}, not {reprlib.repr(value)}")
        return list(value) or None

    def mapping(self, *names: str) -> dict[str, Any]:
        if not isinstance(value := self.get(*names, default={}), Mapping):
            raise InvalidInputError(f"{names[0]} must be an object, not {reprlib.repr(value)}")
        return dict(value)

    def skip_if_at_least(self, name: str, least: int | None) -> None:
        """Take the field as understood if it is a count of at least that much."""
        if least and type(value := self._given.get(name)) is int and value >= least:
            self._read.add(name)

    def require_understood(self, family: str, assumed: bool = False) -> None:
        """Refuse a field that was not read and may bear on the cache, more so if `assumed`."""
        for name, value in self._given.items():
            if name not in self._read and _may_matter(str(name), value, assumed):
                raise UnsupportedError(
                    f"{name}={reprlib.repr(value)} may change the cache, and is not understood for "
                    f"{family}{', which is not a known type' * assumed}; describe the layers "
                    "yourself with Attention and Recurrent"
                )


def _may_matter(name: str, value: object, assumed: bool) -> bool:
    if value in (None, False, [], {}) or _HARMLESS.search(name):
        return False
    if _MATTERS.search(name) or (_LOOPS.search(name) and value != 1):
        return True
    if not assumed or _HARMLESS_IF_UNKNOWN.search(name):
        return False
    counts = value if isinstance(value, list) else [value]
    may_loop = _LOOPS_IF_UNKNOWN.search(name) and any(each in _PASSES for each in counts)
    return bool(may_loop or _MATTERS_IF_UNKNOWN.search(name))
