"""Which pools a model needs, how large each is, and which of them each layer uses."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from kvcache._util import inputs
from kvcache.core.pools import EVERYTHING, PREVIOUS_TOKEN, Pool, PoolLayout, Visibility
from kvcache.core.settings import Settings, TensorMode
from kvcache.errors import InvalidInputError
from kvcache.layers import Attention, Layer, Shared, attention_layers, recurrent_layers
from kvcache.stats import PoolKind


def lay_out(
    layers: tuple[Layer, ...], settings: Settings, quantised: Collection[int]
) -> tuple[PoolLayout, ...]:
    """The pools that the layers need, in this order: full, window or chunk, exact, recurrent.

    The exact pool has the last rows of the `quantised` layers again, for `exact_recent`.
    """
    rules = {number: _visibility(layer) for number, layer in attention_layers(layers).items()}
    has_full = EVERYTHING in rules.values()
    groups: dict[Visibility, list[int]] = {EVERYTHING: []} if has_full else {}
    for number, rule in rules.items():
        saves_nothing = has_full and _cells(rule, settings) >= _cells(EVERYTHING, settings)
        groups.setdefault(EVERYTHING if saves_nothing else rule, []).append(number)
    if settings.exact_recent and quantised:
        groups[Visibility(recent=settings.exact_recent)] = list(quantised)
    pools = [
        PoolLayout(
            _kind(rule),
            tuple(numbers),
            rule,
            _cells(rule, settings),
            settings.page_size,
            settings.rewind,
        )
        for rule, numbers in groups.items()
    ]
    if recurrent := tuple(recurrent_layers(layers)):
        slots = 2 * settings.sequences + settings.checkpoints  # a step keeps the old state too
        pools.append(PoolLayout(PoolKind.RECURRENT, recurrent, PREVIOUS_TOKEN, slots))
    largest = max((pool.size for pool in pools), default=0)
    if settings.mode is TensorMode.EXTERNAL and largest > inputs.MAX_ID:
        raise InvalidInputError(
            f"a pool would have {largest:,} cells, more than a table's int32 can number; "
            "lower capacity, sequences or page_size"
        )
    return tuple(pools)


def _visibility(layer: Attention) -> Visibility:
    return Visibility(layer.window, layer.chunk)


def _kind(rule: Visibility) -> PoolKind:
    return PoolKind.CHUNK if rule.chunk else PoolKind.WINDOW if rule.limit else PoolKind.FULL


def _cells(rule: Visibility, settings: Settings) -> int:
    """Enough whole pages that the promised sequences, checkpoints and batch always fit."""
    size = settings.page_size
    if rule.limit is None:
        return -(-settings.capacity // size) * size
    # Each holder's tokens may begin on the last cell of a page.
    held = 1 + -(-(rule.limit + settings.rewind - 1) // size)
    # In a step, each sequence may leave a page partly filled, and may copy one that it shares.
    stepped = (settings.max_batch + settings.sequences * (size - 1)) // size
    copied = settings.sequences if size > 1 else 0
    return ((settings.sequences + settings.checkpoints) * held + stepped + copied) * size


class AttentionBinding(NamedTuple):
    """Where an attention layer's keys and values are."""

    source: int
    """The layer that stores them: the layer itself, unless it is `Shared`."""
    layer: Attention
    visibility: Visibility
    """The layer's own mask. A window keeps it even when its rows are in the full pool."""
    pool: Pool
    exact: Pool | None
    """With `exact_recent`, the pool that has the last rows again, unquantised."""


class Bindings:
    """Each layer, bound once to its pools. Asking for what a layer lacks says what it has."""

    def __init__(self, layers: tuple[Layer, ...], pools: Iterable[Pool]) -> None:
        self._layers = layers
        self._states: dict[int, Pool] = {}
        rows: dict[int, Pool] = {}
        exact: dict[int, Pool] = {}
        for pool in pools:
            group = self._states if pool.is_state else exact if pool.visibility.recent else rows
            group.update(dict.fromkeys(pool.layout.layers, pool))
        self._attention: dict[int, AttentionBinding] = {}
        with_rows = attention_layers(layers)
        for number, layer in enumerate(layers):
            source = layer.source if isinstance(layer, Shared) else number
            if stored := with_rows.get(source):
                self._attention[number] = AttentionBinding(
                    source, stored, _visibility(stored), rows[source], exact.get(source)
                )

    def attention(self, layer: int) -> AttentionBinding:
        number = self._number(layer)
        if number not in self._attention:
            what = "is recurrent, and has only a state" if number in self._states else None
            raise InvalidInputError(
                f"layer {number} has no keys or values; it {what or 'caches nothing'}"
            )
        return self._attention[number]

    def state(self, layer: int) -> Pool:
        number = self._number(layer)
        if number not in self._states:
            raise InvalidInputError(f"layer {number} is not recurrent, so it has no state")
        return self._states[number]

    def visibilities(self) -> list[Visibility]:
        """Each mask that some layer has, once."""
        return list(dict.fromkeys(each.visibility for each in self._attention.values()))

    def _number(self, layer: int) -> int:
        return inputs.integer("layer", layer, 0, len(self._layers) - 1)
