"""Layers that keep one row for several tokens, beside their ordinary rows.

Tokens wait in a *tail* until there are enough of them for a row. A tail cannot be rewound, so it is
described as a recurrent state, with the shape that transformers gives it.
"""

from collections.abc import Callable
from dataclasses import replace

from kvcache._util import inputs
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, Parallel, Recurrent, attention_layers
from kvcache.models.fields import Compressed, Fields

Compression = Callable[[Fields, list[Layer], list[bool]], tuple[list[Layer], list[Compressed]]]
"""From a config, its layers and which have an indexer: the layers with tails, and their rows."""

SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"


def deepseek_v4(
    fields: Fields, layers: list[Layer], indexers: list[bool]
) -> tuple[list[Layer], list[Compressed]]:
    """Each layer has a window. Most also compress all tokens: by 128, or by 4 with an indexer."""
    rates = Fields(fields.mapping("compress_rates"))
    sparse = fields.size("compress_rate_csa", default=rates.size(SPARSE, default=4))
    heavy = fields.size("compress_rate_hca", default=rates.size(HEAVY, default=128))
    ratios = _ratios(fields, len(layers), (0, 4, 128))
    usual = [SPARSE if n > 2 and n % 2 else HEAVY for n in range(len(layers))]
    by_ratio = [{4: SPARSE, 128: HEAVY}.get(ratio) for ratio in ratios]
    dim, key, rows = fields.size("head_dim"), fields.size("index_head_dim"), []
    for number, kind in enumerate(
        (fields.listed("layer_types") or by_ratio or usual)[: len(layers)]
    ):
        # A waiting token has a value and a gate. A sparse row overlaps the group before it, so two
        # groups wait, and each token has a value and a gate for both of its rows.
        if kind == SPARSE:
            rows.append(Compressed(number, False, dim, sparse, (2 * sparse, 4 * dim)))
            rows.append(Compressed(number, True, key, sparse, (2 * sparse, 4 * key)))
        elif kind == HEAVY:
            rows.append(Compressed(number, False, dim, heavy, (heavy, 2 * dim)))
    return _with_tails(_keys_as_values(layers), rows), rows


def deepseek_v41(
    fields: Fields, layers: list[Layer], indexers: list[bool]
) -> tuple[list[Layer], list[Compressed]]:
    """Only source layers keep compressed rows. If the config names none, each keeps its own."""
    if not (ratios := _ratios(fields, len(layers), (0, 1, 2))):
        raise InvalidInputError("the model's settings have no compress_ratios")
    sources = fields.listed("kv_source_layer_ids") or range(len(layers))
    indexing = fields.listed("index_source_layer_ids") or sources
    dim, key, rows = fields.size("head_dim"), fields.size("index_head_dim"), []
    for number, ratio in enumerate(ratios):
        if ratio and number in sources:
            rows.append(
                Compressed(number, False, dim, ratio, (ratio, 2 * dim) if ratio > 1 else ())
            )
            if number in indexing:  # its keys are made from the compressed rows, so none waits
                rows.append(Compressed(number, True, key, ratio, ()))
    return _with_tails(_keys_as_values(layers), rows), rows


def glm5_next(
    fields: Fields, layers: list[Layer], indexers: list[bool]
) -> tuple[list[Layer], list[Compressed]]:
    """An indexer's key is a gated mean of several tokens' keys."""
    dim, tokens = fields.size("index_head_dim"), fields.size("index_kpool")
    numbers = (number for number in attention_layers(layers) if indexers[number])
    rows = [Compressed(number, True, dim, tokens, (tokens, 2 * dim)) for number in numbers]
    return _with_tails(layers, rows), rows


def qwen4(
    fields: Fields, layers: list[Layer], indexers: list[bool]
) -> tuple[list[Layer], list[Compressed]]:
    """An indexer's key is a mean of several tokens' keys, which wait with their RoPE's angles."""
    layers = _with_ngram_states(fields, layers)
    if fields.get("indexer_head_dim") is None:
        return layers, []
    if fields.size("indexer_kv_heads", default=1) != 1:
        raise UnsupportedError("indexer_kv_heads is understood only if it is 1")
    dim, tokens = fields.size("indexer_head_dim"), fields.size("indexer_compress_ratio")
    rope = Fields(fields.mapping("rope_parameters", "rope_scaling"))
    share = rope.number(
        "partial_rotary_factor", default=fields.get("partial_rotary_factor", default=1)
    )
    tail = tokens, dim + 2 * int(fields.size("head_dim") * min(share, 1))
    rows = [Compressed(number, True, dim, tokens, tail) for number in attention_layers(layers)]
    return _with_tails(layers, rows), rows


def _with_ngram_states(fields: Fields, layers: list[Layer]) -> list[Layer]:
    """A Qwen layer that embeds n-grams keeps one more convolution's inputs, and the last ids."""
    order, width = (
        fields.size("ngram_size", default=3),
        fields.size("ple_conv_kernel_size", default=4),
    )
    channels = fields.size("hc_count", default=4) * fields.size("hidden_size")
    added = {"conv_1": (channels, (width - 1) * order), "conv_2": (order - 1,)}
    layers = list(layers)
    for counted_from_one in fields.listed("ple_layer_ids") or ():
        number = inputs.integer("ple_layer_ids", counted_from_one, 1, len(layers)) - 1
        if not isinstance(layer := layers[number], Recurrent):
            raise InvalidInputError(f"ple_layer_ids has {number + 1}, which is no linear layer")
        layers[number] = Recurrent({**layer.shapes, **added})
    return layers


def _ratios(fields: Fields, count: int, known: tuple[int, ...]) -> list[int]:
    """The list may go on with the layers of a drafter."""
    ratios = (fields.listed("compress_ratios") or [])[:count]
    if 0 < len(ratios) < count:
        raise InvalidInputError(f"compress_ratios must have an entry for each of {count} layers")
    for ratio in ratios:
        if inputs.integer("compress_ratios", ratio) not in known:
            raise UnsupportedError(f"compress_ratios has {ratio}; only {known} are understood")
    return ratios


def _keys_as_values(layers: list[Layer]) -> list[Layer]:
    return [replace(each, latent=True) if isinstance(each, Attention) else each for each in layers]


def _with_tails(layers: list[Layer], rows: list[Compressed]) -> list[Layer]:
    tails: dict[int, dict[str, tuple[int, ...]]] = {}
    for each in rows:
        if each.tail:
            tails.setdefault(each.layer, {})["indexer_tail" if each.is_indexer else "tail"] = (
                each.tail
            )
    return [
        Parallel(layer, Recurrent(tails[n]))
        if n in tails and isinstance(layer, Attention)
        else layer
        for n, layer in enumerate(layers)
    ]
