"""What SGLang 1.0 allocates on each GPU, with its defaults on an H100.

It splits its memory among pools by fixed ratios before any request comes, so a plan is the pools
of the least memory in which the requests run.
"""

import bisect
from typing import NamedTuple

from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Recurrent, Shared, attention_layers, recurrent_layers
from kvcache.models import shards, states
from kvcache.models.engine_types import SGLANG_TYPES
from kvcache.models.fields import Architecture
from kvcache.models.serving import Capacity, Deployment, calibration, ceil_div, pool, require_known
from kvcache.models.sizes import Plan, plan_of
from kvcache.stats import PoolKind

_WITHOUT_WINDOW_POOL = ("exaone_moe", "gemma3_text", "lfm3")
_MOST_BYTES = 2**62
MOST_DRAFTING = 48
"""The default of `--max-running-requests` with drafts."""


class Pools(NamedTuple):
    cells: int
    window_cells: int
    slots: int
    draft_bytes: int
    """Where the states after drafts wait to be accepted."""


class Sglang:
    """Owns the bytes that a cell or slot takes in each layer, by pool."""

    def __init__(self, model: Architecture, deployment: Deployment) -> None:
        require_known(model, "SGLang", SGLANG_TYPES)
        self._model = model = shards.shard(model, deployment.gpus)
        self._deployment = deployment
        self._is_glm = model.family == "glm5_next_text"
        self._compressed = {each.layer: each for each in model.compressed}
        fixed = 64 if model.indexers or model.compressed else None
        if self._is_glm and model.compressed:  # a page holds 64 of the indexer's keys
            fixed = 64 * model.compressed[0].tokens
        self.block_size = deployment.block_size or fixed or 1
        if fixed not in (None, self.block_size):
            raise InvalidInputError(f"SGLang's page size must be {fixed} for {model.family}")

        layers = self._row_layers()
        limits = {n: limit for n, each in layers.items() if (limit := each.window or each.chunk)}
        if len(limits) == len(layers) or model.family in _WITHOUT_WINDOW_POOL:
            limits = {}
        self._window = max(limits.values(), default=0)
        self._full = {n: self._row_bytes(n, each) for n, each in layers.items() if n not in limits}
        self._windows = {n: self._row_bytes(n, layers[n]) for n in limits}
        if not self._full:
            raise UnsupportedError("cannot tell how SGLang sizes a model with no attention")

        self._state_size = shards.dtype_size(model.state_dtypes.get("mamba_ssm_dtype"), 4)
        self._states = {
            n: x for n, x in recurrent_layers(model.layers).items() if "conv" in x.shapes
        }
        self._slot = sum(shards.state_bytes(x, self._state_size) for x in self._states.values())
        # A running request has three slots, and up to two more for the checkpoints that it leaves.
        self._slots_each = 3 if model.family.startswith("lfm2") else 4 if self._is_glm else 5
        self.state_ratio = 0.25 if self._is_glm else 0.9
        """`--mamba-full-memory-ratio`: the states' bytes for each byte of rows."""
        self._most_drafting = max(deployment.requests, MOST_DRAFTING)
        self.window_ratio = 0.8
        """`--swa-full-tokens-ratio`: the window pool's cells for each cell of the full pool."""

    @staticmethod
    def default_format(model: Architecture) -> str:
        """What `--kv-cache-dtype auto` means."""
        scales = calibration(model)
        return "fp8" if scales.format == "fp8" and not scales.per_head else "f16"

    def plan(self, context: int) -> Plan:
        pools = self.pools(self.needed(context))
        rows, found = "fp8" if self._deployment.fp8 else "f16", []
        for kind, layers, cells in (
            (PoolKind.FULL, self._full, pools.cells),
            (PoolKind.WINDOW, self._windows, pools.window_cells),
        ):
            if layers:
                found.append(pool(kind, [*layers], rows, cells, cells * sum(layers.values())))
        if self._states:
            nbytes = (pools.slots + 1) * self._slot + pools.draft_bytes
            has_state = any("state" in each.shapes for each in self._states.values())
            name = f"f{8 * self._state_size}" if has_state else "f16"
            found.append(pool(PoolKind.RECURRENT, [*self._states], name, pools.slots + 1, nbytes))
        return plan_of(found)

    def capacity(self, room: int, context: int) -> Capacity:
        pools = self.pools(max(room, 0))
        limits = [pools.cells // self._paged(context)]
        if self._windows:
            least = self._window + self.block_size  # SGLang starts only with a larger window pool
            held = self._paged(min(context, least))
            limits.append(pools.window_cells // held if pools.window_cells > least else 0)
        if self._states:
            limits.append(pools.slots // self._slots_each)
        if self._deployment.draft_tokens:
            limits.append(self._most_drafting)
        return Capacity(pools.cells, min(limits))

    def needed(self, context: int) -> int:
        """The least memory in which the requests run."""
        rooms, requests = range(_MOST_BYTES), self._deployment.requests
        return bisect.bisect_left(rooms, requests, key=lambda x: self.capacity(x, context).requests)

    def pools(self, room: int) -> Pools:
        slots, draft_bytes = self._slots(room) if self._states else (0, 0)
        room -= (slots + 1) * self._slot + draft_bytes
        cell = sum(self._full.values()) + self.window_ratio * sum(self._windows.values())
        cells = max(int(room // cell), 0) // self.block_size * self.block_size
        window_cells = int(cells * self.window_ratio) // self.block_size * self.block_size
        return Pools(cells, window_cells if self._windows else 0, slots, draft_bytes)

    def _slots(self, room: int) -> tuple[int, int]:
        """The slots, besides one for padding, and the bytes for drafts' states."""
        share = room * self.state_ratio / (1 + self.state_ratio)
        slot, each = self._slot, self._slots_each
        if not self._deployment.draft_tokens:
            return max(int(share // slot) - 1, 0), 0
        # Each running request, and one for padding, has a state for each token that is checked:
        # the drafts and the last accepted token.
        checked = self._deployment.draft_tokens + 1
        share -= slot * (1 + checked)
        slots = max(int(share // (slot * (1 + checked / each))), 0)
        running, drafted = min(slots // each, self._most_drafting), slot * checked
        if shards.state_kind(self._model) is states.delta_rule:
            # It keeps each draft's update and not its state, and runs more requests with the rest.
            drafted = sum(_update_bytes(layer, checked) for layer in self._states.values())
            freed = (running + 1) * (slot * checked - drafted)
            more = min(self._most_drafting - running, freed // (each * slot + drafted))
            slots = max(slots, each * (running + more))
            running = min(slots // each, self._most_drafting)
        return slots, (running + 1) * drafted

    def _row_layers(self) -> dict[int, Attention]:
        """A layer that shares another's rows is given rows of its own all the same."""
        layers = self._model.stated_layers
        own = [layers[each.source] if isinstance(each, Shared) else each for each in layers]
        return attention_layers(
            (*own, *(self._model.drafter if self._deployment.draft_tokens else ()))
        )

    def _row_bytes(self, number: int, layer: Attention) -> int:
        model, fp8 = self._model, self._deployment.fp8
        if number >= len(model.layers):  # an MTP layer has an indexer if any layer has
            number = min([*model.indexers, *self._compressed], default=number)
        key = self._compressed.get(number)
        if self._is_glm:
            shared = ceil_div(shards.scaled_bytes(key.dim), key.tokens) if key else 0
            return shards.sparse_row_bytes(layer, 0, fp8) + shared
        if not model.indexers:
            return shards.row_bytes(layer, fp8) + (2 * key.dim // key.tokens if key else 0)
        indexer = model.indexers.get(number, 0)
        return shards.sparse_row_bytes(layer, indexer, fp8) + shards.scaled_bytes(indexer)

    def _paged(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size) * self.block_size


def _update_bytes(layer: Recurrent, tokens: int) -> int:
    """A delta rule's key, value and decay for each token in float32, and its convolution."""
    (channels, width), (heads, key_dim, dim) = layer.shapes["conv"], layer.shapes["state"]
    return 2 * channels * (tokens + width - 2) + 4 * heads * (key_dim + dim + 1) * tokens
