"""Serve a trace on the books of a real cache, for a model with windows or state.

In a trace of blocks each id stands for a block, so every length is divided by the block's size.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from kvcache._util.arrays import Array
from kvcache.core.layout import lay_out
from kvcache.core.manager import Manager
from kvcache.core.pools import Pool, PoolLayout
from kvcache.core.sequence_state import Prompt
from kvcache.core.settings import Settings
from kvcache.layers import Attention, Layer, Parallel, recurrent_layers
from kvcache.policy import default_policies
from kvcache.reuse import Reuse
from kvcache.stats import PoolKind


class ModelCache:
    """A cache of `capacity` units, each of `unit` tokens, that serves one request at a time."""

    def __init__(
        self, layers: Iterable[Layer], capacity: int, unit: int, checkpoints: int, eviction: str
    ) -> None:
        scaled, self._unit = tuple(_in_units(layer, unit) for layer in layers), unit
        settings = Settings(
            capacity,
            sequences=1,
            max_batch=-(-Settings.max_batch // unit),
            checkpoints=checkpoints,
            checkpoint_interval=-(-(Settings.checkpoint_interval or 1) // unit),
            rewind=Settings.rewind // unit,
            block_size=max(Settings.block_size // unit, 1),
            eviction=eviction,
            tensors=False,
        )
        layouts = lay_out(scaled, settings, quantised=())
        pools = [Pool(each if unit == 1 else _without_spare(each, checkpoints)) for each in layouts]
        self._states = int(bool(recurrent_layers(scaled)))
        policies = partial(default_policies, settings, bool(self._states), unit)
        self._books = Manager(pools, settings, policies)
        has_window = len(self._books.prefixes.bounded) > self._states
        # A pass for each block would be slow, and only a window has no room for a longer one.
        self._chunk = settings.max_batch if has_window or unit == 1 else capacity

    def serve(self, ids: Array, prompt_length: int) -> Reuse:
        """Compute a prompt and the reply that may follow it, which must fit."""
        books, ids = self._books, ids.astype(np.int64)
        prompt = ids[:prompt_length]
        # A resend computes its last token again, but not its last block. So add one that stands
        # for that token, and is never computed.
        sequence = books.begin(Prompt(prompt if self._unit == 1 else np.append(prompt, 0)), [])
        while (start := sequence.length) < len(ids):
            stop = sequence.chunk_end(start, self._chunk, bool(self._states))
            if start >= len(prompt):
                stop = min(start + self._chunk, len(ids))
            books.reserve(sequence, stop - start, self._states)
            states = {sequence: sequence.slots[0]} if self._states else {}
            books.commit({sequence: ids[start:stop]}, states)
        books.release(sequence, keep=True)
        return sequence.reuse


def _without_spare(pool: PoolLayout, checkpoints: int) -> PoolLayout:
    """A window keeps `rewind + 1` more tokens than the next one sees.

    In a trace of blocks that one would be a whole block, and flatter the cache. So take it off.
    """
    if pool.kind not in (PoolKind.WINDOW, PoolKind.CHUNK):
        return pool
    return replace(pool, rewind=pool.rewind - 1, size=pool.size - (1 + checkpoints))


def _in_units(layer: Layer, unit: int) -> Layer:
    if isinstance(layer, Parallel):
        return replace(layer, attention=_attention_in_units(layer.attention, unit))
    return _attention_in_units(layer, unit) if isinstance(layer, Attention) else layer


def _attention_in_units(layer: Attention, unit: int) -> Attention:
    """A window covers the unit that is computed, and all those that its first token sees."""
    window = layer.window and -(-(layer.window - 1) // unit) + 1
    return replace(layer, window=window, chunk=layer.chunk and -(-layer.chunk // unit))
