"""This library's cache with `tensors="external"`. The adapter plays an engine with paged arrays.

It knows where a row is only from a step's tables, so it shows its attention and states there.
"""

import itertools
from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

import numpy as np

import kvcache as kv
from kvcache._util.arrays import Array
from kvcache.conformance.adapter import Feed, Setup
from kvcache.conformance.adapters.library import LibraryAdapter
from kvcache.conformance.adapters.own import MIXES, random_layers
from kvcache.layers import attention_layers, recurrent_layers, value_dim

PAGE_SIZES = (1, 4, 16)


def _setups() -> Iterator[Setup]:
    """Partly filled pages waste room, so a full pool promises it only with a page for each token.

    Half of the set-ups have that. The others are as tight as the oracle believes.
    """
    random = Random(0)
    for page_size, mix, tight in itertools.product(PAGE_SIZES, MIXES, (False, True)):
        capacity, promises = random.choice([24, 64, 64, 160]), ["rewind", "guards"]
        options = {"page_size": page_size, "eviction": random.choice(["lru", "lru", "adaptive"])}
        if page_size == 1 or "full" not in mix:
            promises += ["room", "reuse"]
        elif not tight:
            options["capacity"] = 2 * page_size * capacity
            # In a model with only full layers, `room` covers removals, which pages refuse.
            promises += ["reuse"] if mix == ("full",) else ["room", "reuse"]
        yield Setup(
            random_layers(mix, random),
            capacity,
            block_size=random.choice([3, page_size]),  # the oracle crowds lengths around it
            checkpoint_interval=random.choice([5, 8, 32]),
            sequences=random.choice([1, 2, 3]),
            max_batch=random.choice([4, 12]),
            checkpoints=random.choice([0, 1, 2, 2, 4]),
            rewind=random.choice([0, 1, 3]),
            tolerance=1e-5,
            promises=promises,
            options=options,
        )


class ExternalCache(LibraryAdapter):
    setups = tuple(_setups())
    examples = len(setups)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, tensors="external")
        self._page_size = setup.options.get("page_size", 1)
        layers = setup.layers
        self._rows: dict[int, dict[str, Array]] = {}
        self._states: dict[int, dict[str, Array]] = {}
        for pool in self.cache.stats().pools:
            for number in pool.layers:
                if pool.kind is kv.PoolKind.RECURRENT:
                    self._states[number] = _arrays(pool, recurrent_layers(layers)[number].shapes)
                else:
                    self._rows[number] = _arrays(pool, _shapes(attention_layers(layers)[number]))

    def compute(self, step: kv.Step, feeds: list[Feed]) -> list[dict[int, Any]]:
        for number in self._rows:
            self._write(number, step.table(number), feeds)
        outputs = {}  # by layer, and then by sequence
        for number in feeds[0].q:
            layer = self.setup.layers[number]
            rows = self._rows[layer.source if isinstance(layer, kv.Shared) else number]
            outputs[number] = self._attend(rows, step.table(number), [f.q[number] for f in feeds])
        for number in self._states:
            states = self._advance(number, *step.state_slots(number), feeds)
            is_parallel = number in outputs
            outputs[number] = (
                [*zip(outputs[number], states, strict=True)] if is_parallel else states
            )
        return [{number: each[at] for number, each in outputs.items()} for at in range(len(feeds))]

    def _write(self, number: int, table: kv.Table, feeds: list[Feed]) -> None:
        sources, targets = table.copies.T
        assert not set(sources) & set(targets), "a cell is in both columns of the copies"
        for name, array in self._rows[number].items():
            array[targets] = array[sources]
            array[table.slots] = np.concatenate([getattr(feed, name)[number] for feed in feeds])

    def _attend(self, rows: dict[str, Array], table: kv.Table, queries: list[Array]) -> list[Any]:
        outputs, size = [], self._page_size
        for pages, length, start, q in zip(
            table.pages, table.lengths, table.query_starts, queries, strict=False
        ):
            cells = (pages[:, None] * size + np.arange(size)).ravel()[:length]
            out = []
            for (first, stop), query in zip(table.visible.T[start:], q, strict=False):
                group = len(query) // rows["k"].shape[1]
                k, v = (rows[name][cells[first:stop]].repeat(group, axis=1) for name in "kv")
                weights = np.exp(np.einsum("hd,rhd->hr", query, k) / k.shape[-1] ** 0.5)
                out.append(np.einsum("hr,rhd->hd", weights, v) / weights.sum(axis=1)[:, None])
            outputs.append(np.array(out))
        return outputs

    def _advance(self, number: int, sources: Array, targets: Array, feeds: list[Feed]) -> list[Any]:
        arrays, states = self._states[number], []
        for feed, source, target in zip(feeds, sources, targets, strict=True):
            before = {name: array[source] for name, array in arrays.items() if source >= 0}
            states.append(feed.advance(number, before))
            for name, array in arrays.items():
                array[target] = states[-1][name]
        return states


def _shapes(layer: kv.Attention) -> dict[str, tuple[int, ...]]:
    return {"k": (layer.kv_heads, layer.head_dim), "v": (layer.kv_heads, value_dim(layer))}


def _arrays(pool: kv.PoolStats, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """Filled with NaN, which shows a row that nobody wrote."""
    return {name: np.full((pool.size, *shape), np.nan) for name, shape in shapes.items()}
