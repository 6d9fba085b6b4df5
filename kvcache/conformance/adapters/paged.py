"""The tensors of an engine that keeps its own, in pages and slots. They are NaN until written."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

import kvcache as kv
from kvcache._util.arrays import Array
from kvcache.conformance.adapter import Feed
from kvcache.layers import Layer, attention_layers, recurrent_layers, value_dim


class PagedArrays:
    """Owns `rows` and `states`: for each layer its arrays by name, with an entry a cell or slot."""

    def __init__(self, layers: Sequence[Layer], page_size: int) -> None:
        self._layers, self.page_size = layers, page_size
        self.rows: dict[int, dict[str, Array]] = {}
        self.states: dict[int, dict[str, Array]] = {}

    def add_pool(self, layers: Iterable[int], size: int, is_state: bool) -> None:
        for number in layers:
            if is_state:
                shapes = dict(recurrent_layers(self._layers)[number].shapes)
            else:
                layer = attention_layers(self._layers)[number]
                heads = layer.kv_heads
                shapes = {"k": (heads, layer.head_dim), "v": (heads, value_dim(layer))}
            arrays = {name: np.full((size, *shape), np.nan) for name, shape in shapes.items()}
            (self.states if is_state else self.rows)[number] = arrays

    def source(self, layer: int) -> int:
        """The layer that stores the rows which `layer` attends to."""
        return each.source if isinstance(each := self._layers[layer], kv.Shared) else layer

    def cells(self, first: int, pages: Sequence[int] | Array, start: int, stop: int) -> Array:
        """The cells of the tokens from `start` up to `stop`, given what `Sequence.pages` says."""
        numbers, offsets = np.divmod(np.arange(start, stop), self.page_size)
        assert start >= stop or numbers[0] >= first, f"token {start} has no page"
        cells: Array = np.asarray(pages, np.int64)[numbers - first] * self.page_size + offsets
        return cells

    def copy(self, layer: int, copies: Array) -> None:
        sources, targets = copies.T
        assert not set(sources) & set(targets), "a cell is in both columns of the copies"
        for array in self.rows[layer].values():
            array[targets] = array[sources]

    def write(self, layer: int, cells: Array, feeds: list[Feed]) -> None:
        for name, array in self.rows[layer].items():
            array[cells] = np.concatenate([getattr(feed, name)[layer] for feed in feeds])

    def attend(
        self, table_for: Callable[[int], kv.Table], feeds: list[Feed]
    ) -> list[dict[int, Array]]:
        """Write a pass's rows, and return each sequence's attention by layer."""
        tables = {layer: table_for(layer) for layer in feeds[0].q}
        for layer in self.rows:
            self.copy(layer, tables[layer].copies)
            self.write(layer, tables[layer].slots, feeds)
        return [
            {layer: self._attend(layer, tables[layer], at, q) for layer, q in feed.q.items()}
            for at, feed in enumerate(feeds)
        ]

    def state(self, layer: int, slot: int) -> dict[str, Array]:
        """A copy of a slot's arrays. Slot -1 has none, which stands for zeros."""
        return {name: array[slot].copy() for name, array in self.states[layer].items() if slot >= 0}

    def advance(self, layer: int, feed: Feed, source: int, target: int) -> dict[str, Array]:
        """Write to `target`, and return, the state that the feed makes of the one in `source`."""
        for name, new in feed.advance(layer, self.state(layer, source)).items():
            self.states[layer][name][target] = new
        return self.state(layer, target)

    def _attend(self, layer: int, table: kv.Table, at: int, queries: Array) -> Array:
        """The attention of the table's sequence number `at`."""
        rows, out = self.rows[self.source(layer)], []
        cells = self.cells(0, table.pages[at], 0, table.lengths[at])
        visible = table.visible.T[table.query_starts[at] : table.query_starts[at + 1]]
        for (first, stop), query in zip(visible, queries, strict=True):
            group = len(query) // rows["k"].shape[1]
            k, v = (rows[name][cells[first:stop]].repeat(group, axis=1) for name in "kv")
            weights = np.exp(np.einsum("hd,rhd->hr", query, k) / k.shape[-1] ** 0.5)
            out.append(np.einsum("hr,rhd->hd", weights, v) / weights.sum(axis=1)[:, None])
        return np.array(out)
