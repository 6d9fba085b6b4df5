"""The order of a model's layers where its config does not list them, and which of them rotate."""

import reprlib
from collections.abc import Callable

from kvcache.errors import UnsupportedError
from kvcache.models.fields import Fields
from kvcache.models.patterns import CHUNKED, FULL, HYBRID, INDEXED, LINEAR, NOTHING, SLIDING

Order = Callable[[Fields, int], list[str]]
"""From a config and its count of layers, the kind of each layer."""

Rotation = Callable[[Fields, list[str]], list[bool]]
"""From a config and those kinds, whether each layer applies RoPE."""


def cycle(*kinds: str) -> Order:
    return lambda fields, count: [kinds[number % len(kinds)] for number in range(count)]


def where(is_full: Callable[[int, int], object], others: str = SLIDING, full: str = FULL) -> Order:
    """`is_full` is given a layer's number and the count."""
    return lambda fields, count: [full if is_full(n, count) else others for n in range(count)]


def period(size: int, *names: str, others: str = SLIDING, full: str = FULL, at: int = -1) -> Order:
    """One layer in `size` is full, by default the last. A field of these `names` may give it."""

    def order(fields: Fields, count: int) -> list[str]:
        given = fields.get(*names)
        length = len(given) if isinstance(given, str) else 0  # EXAONE spells it "LLLG"
        length = length or (fields.size(*names) if given else size)
        if others == SLIDING and not fields.span("sliding_window"):
            return [full] * count
        return [full if number % length == at % length else others for number in range(count)]

    return order


def indices(name: str, listed: str, others: str, fallback: Order) -> Order:
    """The field `name` has the numbers of the layers of one kind."""

    def order(fields: Fields, count: int) -> list[str]:
        if (numbers := fields.listed(name)) is None:
            return fallback(fields, count)
        return [listed if number in numbers else others for number in range(count)]

    return order


def one_window(fields: Fields, count: int) -> list[str]:
    used = fields.flag("use_sliding_window", True)
    return [SLIDING if fields.span("sliding_window") and used else FULL] * count


def qwen(slides: Callable[[int, int], bool], by_default: bool = False) -> Order:
    """Qwen's configs give a window whether or not it is used."""

    def order(fields: Fields, count: int) -> list[str]:
        window = fields.span("sliding_window")
        edge = fields.size("max_window_layers", default=28, least=0)
        used = fields.flag("use_sliding_window", by_default) and window
        return [SLIDING if used and slides(number, edge) else FULL for number in range(count)]

    return order


def no_rope_layers(fields: Fields, kinds: list[str]) -> list[bool]:
    """That field has, despite its name, a 1 for each layer that does rotate."""
    every = fields.size("no_rope_layer_interval", default=4)
    listed = fields.listed("no_rope_layers", count=len(kinds))
    return [bool(each) for each in listed or ((n + 1) % every for n in range(len(kinds)))]


def only_windows(fields: Fields, kinds: list[str]) -> list[bool]:
    return [kind == SLIDING for kind in kinds]


def windows_if_any(fields: Fields, kinds: list[str]) -> list[bool]:
    return [kind == SLIDING or not fields.span("sliding_window") for kind in kinds]


def unless_alibi(fields: Fields, kinds: list[str]) -> list[bool]:
    return [not fields.flag("alibi")] * len(kinds)


def if_asked(fields: Fields, kinds: list[str]) -> list[bool]:
    return [fields.get("position_embedding_type") == "rope"] * len(kinds)


# The orders that only one family has


def llama4(fields: Fields, count: int) -> list[str]:
    chunked = fields.span("attention_chunk_size")
    return [CHUNKED if chunked and own else FULL for own in no_rope_layers(fields, [FULL] * count)]


def smollm3(fields: Fields, count: int) -> list[str]:
    fields.get("max_window_layers")
    used = fields.flag("use_sliding_window") & bool(fields.span("sliding_window"))
    return [SLIDING if used and not own else FULL for own in no_rope_layers(fields, [FULL] * count)]


def nemotron_h(fields: Fields, count: int) -> list[str]:
    kinds = {"M": LINEAR, "*": FULL, "-": NOTHING, "E": NOTHING}
    letters = fields.get("hybrid_override_pattern", default="ME*-")
    if not isinstance(letters, str) or set(letters) - set(kinds):
        raise UnsupportedError(f"hybrid_override_pattern={reprlib.repr(letters)} is not understood")
    return [kinds[letter] for letter in letters]


def jamba(fields: Fields, count: int) -> list[str]:
    every, at = fields.size("attn_layer_period"), fields.size("attn_layer_offset", least=0)
    return [FULL if number % every == at else LINEAR for number in range(count)]


def zamba(fields: Fields, count: int) -> list[str]:
    rest = (HYBRID if kind == FULL else kind for kind in jamba(fields, count - 3))
    return [LINEAR, LINEAR, HYBRID, *rest]


def kimi_linear(fields: Fields, count: int) -> list[str]:
    """Its config counts layers from 1."""
    full = Fields(fields.mapping("linear_attn_config")).listed("full_attn_layers")
    return [FULL if n + 1 in (full or range(5, count + 1, 4)) else LINEAR for n in range(count)]


def mimo(fields: Fields, count: int) -> list[str]:
    slides = fields.listed("hybrid_layer_pattern", count=count)
    return [
        SLIDING if each else FULL for each in slides or (n and (n + 1) % 6 for n in range(count))
    ]


def minimax(fields: Fields, count: int) -> list[str]:
    full = fields.listed("attn_type_list", count=count)
    return [FULL if each else LINEAR for each in full or ((n + 1) % 2 for n in range(count))]


def minimax_m3(fields: Fields, count: int) -> list[str]:
    sparse = Fields(fields.mapping("sparse_attention_config"))
    indexed = sparse.listed("sparse_attention_freq", count=count) or [0] * count
    keys_only = sparse.listed("sparse_disable_index_value", count=count) or indexed
    if keys_only != indexed or sparse.size("sparse_index_dim", default=128) != 128:
        raise UnsupportedError("sparse_attention_config has an indexer that is not understood")
    return [INDEXED if each else FULL for each in indexed]


def cohere2_moe(fields: Fields, count: int) -> list[str]:
    """The dense layers come first, and have a period of their own."""
    dense = min(fields.size("first_k_dense_replace", default=0, least=0), count)
    first = period(1, "prefix_dense_sliding_window_pattern")(fields, dense)
    return first + period(4, "sliding_window_pattern")(fields, count - dense)


def gpt_neo(fields: Fields, count: int) -> list[str]:
    listed = fields.listed("attention_layers", count=count) or cycle("global", "local")(
        fields, count
    )
    return [SLIDING if each == "local" else FULL for each in listed]


def recurrent_gemma(fields: Fields, count: int) -> list[str]:
    blocks = fields.listed("block_types") or ["recurrent", "recurrent", "attention"]
    return cycle(*(LINEAR if each == "recurrent" else SLIDING for each in blocks))(fields, count)


def longcat(fields: Fields, count: int) -> list[str]:
    """Each of its layers attends twice."""
    return [FULL] * 2 * fields.size("num_layers")


def hrm(fields: Fields, count: int) -> list[str]:
    """Two stacks run in cycles, and each run keeps its own rows."""
    runs = fields.size("H_cycles", default=2) * (fields.size("L_cycles", default=3) + 1)
    return [FULL] * (count if fields.get("num_layers_per_stack") else min(count * runs, 1 << 20))


def lfm3(fields: Fields, count: int) -> list[str]:
    return [LINEAR, *cycle(LINEAR, FULL, LINEAR, SLIDING)(fields, count - 1)]
