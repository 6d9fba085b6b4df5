"""What vLLM 0.35 allocates on each GPU, with its defaults on an H100."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, attention_layers, recurrent_layers
from kvcache.models import shards, states
from kvcache.models.engine_types import VLLM_TYPES
from kvcache.models.fields import Architecture, Compressed
from kvcache.models.serving import Capacity, Deployment, calibration, ceil_div, pool, require_known
from kvcache.models.sizes import Plan, plan_of
from kvcache.models.vllm_groups import Group, Page, equal_groups, packed_groups
from kvcache.stats import PoolKind

_BLOCK_SIZE = 64
_STEPS_IN_FLIGHT = 2  # with asynchronous scheduling
_CHECKPOINT_STEP: dict[states.State | None, int] = {
    states.delta_rule: 64,
    states.kimi_delta_rule: 64,
    states.mamba2: 1,
    states.short_convolution: 1,
}
"""The kinds of state that a kernel can save in the middle of a prompt, and at which multiples."""


class Vllm:
    """Owns the `groups` of a model's layers, and the size of their blocks."""

    def __init__(self, model: Architecture, deployment: Deployment) -> None:
        require_known(model, "vLLM", VLLM_TYPES)
        self._model, self._deployment = shards.shard(model, deployment.gpus), deployment
        self._format = "fp8" if deployment.fp8 else "f16"
        self._checkpoint_step = _CHECKPOINT_STEP.get(shards.state_kind(model))
        if model.family == "deepseek_v4":
            self.block_size = self._checked_block_size(256, only=True)
            self.groups = packed_groups(list(self._deepseek_v4_pages()))
        else:
            self.block_size = self._checked_block_size(_BLOCK_SIZE, only=bool(model.indexers))
            self.groups = (packed_groups if model.compressed else equal_groups)(self._pages())
        self.block_bytes = max(sum(page.nbytes for page in group) for group in self.groups)

    @staticmethod
    def default_format(model: Architecture) -> str:
        """What `--kv-cache-dtype auto` means. Latent layers follow only ModelOpt's scales."""
        if model.family == "deepseek_v4":
            return "fp8"
        scales = calibration(model)
        is_latent = any(each.latent for each in attention_layers(model.layers).values())
        return scales.format if scales.format and (scales.by_modelopt or not is_latent) else "f16"

    def plan(self, context: int) -> Plan:
        """The blocks that vLLM sets aside for the requests of that length."""
        kinds: dict[object, list[Group]] = {}
        for group in self.groups:
            kinds.setdefault(group[0].policy, []).append(group)
        pools = []
        for groups in kinds.values():
            first, layers = groups[0][0], [page.layer for group in groups for page in group]
            blocks = self._deployment.requests * self._blocks(first, context)
            nbytes = len(groups) * blocks * self.block_bytes
            pools.append(pool(first.kind, layers, first.format, blocks * first.tokens, nbytes))
        return plan_of(pools)

    def capacity(self, room: int, context: int) -> Capacity:
        """One block is never handed out, though the figure that vLLM prints counts it."""
        blocks = max(room, 0) // self.block_bytes
        needed = sum(self._blocks(group[0], context) for group in self.groups)
        return Capacity(int(blocks / needed * context), max(blocks - 1, 0) // needed)

    def needed(self, context: int) -> int:
        """The least memory in which the requests run."""
        return self.plan(context).nbytes + self.block_bytes

    def _blocks(self, page: Page, context: int) -> int:
        """The most that one request holds at once in a group of such pages."""
        in_flight = _STEPS_IN_FLIGHT * self._deployment.max_batch
        if page.part == "tail":
            return 1
        if page.kind is PoolKind.RECURRENT:
            if self._model.family == "mamba2":  # for which prefix caching is off
                return 1 + self._deployment.draft_tokens
            # The state, the one before it, one for each draft, and one saved within a prompt.
            return 2 + self._deployment.draft_tokens + bool(self._checkpoint_step)
        if page.limit is None:
            return ceil_div(context, page.tokens)
        if page.kind is PoolKind.CHUNK:
            return ceil_div(min(page.limit + in_flight, context), page.tokens)
        return ceil_div(min(page.limit - 1 + in_flight, context), page.tokens) + 1

    def _checked_block_size(self, usual: int, only: bool) -> int:
        size = self._deployment.block_size or usual
        if size % 16 or (only and size != usual):
            wanted = f"{usual} for {self._model.family}" if only else "a multiple of 16"
            raise InvalidInputError(f"vLLM's block size must be {wanted}, not {size}")
        return size

    def _pages(self) -> list[Page]:
        """Beside states, this raises `block_size` until a page of rows is as large as a state."""
        model = self._model
        drafter = model.drafter if self._deployment.draft_tokens else ()
        layers = attention_layers((*model.stated_layers, *drafter))
        rows = [page for each in layers.items() for page in self._one_token(*each)]
        saved = list(self._states())
        if not rows and not saved:
            raise UnsupportedError("the model caches nothing")
        if rows and saved:
            unit = max(self.block_size, 128) if rows[0].latent else self.block_size
            unit = math.lcm(unit, self._checkpoint_step or 1)
            size = unit * ceil_div(max(page.nbytes for page in saved), unit * rows[0].nbytes)
            if model.family == "glm5_next_text" and model.compressed:
                # Its blocks must hold a multiple of 32 of the indexer's keys.
                size += -size % (32 * model.compressed[0].tokens)
            self.block_size = size
            saved = [replace(page, nbytes=size * rows[0].nbytes) for page in saved]
        size = self.block_size
        rows = [replace(page, tokens=size, nbytes=size * page.nbytes) for page in rows]
        drafting = range(len(model.layers), len(model.layers) + len(drafter))
        keys = [
            *model.compressed,
            *(replace(x, layer=n) for x in model.compressed[:1] for n in drafting),
        ]
        return rows + saved + [page for each in keys for page in self._indexer_pages(each)]

    def _indexer_pages(self, keys: Compressed) -> Iterator[Page]:
        """GLM's keys are in fp8, and Qwen's in 16 bits. A tail is far smaller than any block."""
        is_glm = self._model.family == "glm5_next_text"
        each = shards.scaled_bytes(keys.dim) if is_glm else 2 * keys.dim
        nbytes = self.block_size // keys.tokens * each
        yield Page(keys.layer, PoolKind.FULL, None, self.block_size, nbytes, self._format)
        nbytes = 2 * keys.tokens * keys.dim * (2 if is_glm else 1)
        yield Page(keys.layer, PoolKind.RECURRENT, None, 1, nbytes, "f16", part="tail")

    def _one_token(self, number: int, layer: Attention) -> Iterator[Page]:
        """Pages of one token: for the layer's rows, and for its indexer's keys if it has any."""
        model, fp8 = self._model, self._deployment.fp8
        is_drafter = number >= len(model.layers)
        indexer = (
            max(model.indexers.values(), default=0) if is_drafter else model.indexers.get(number, 0)
        )
        nbytes = shards.row_bytes(layer, fp8)
        if model.indexers or model.family == "glm5_next_text":
            nbytes = shards.sparse_row_bytes(layer, indexer, fp8)
        kind = PoolKind.WINDOW if layer.window else PoolKind.CHUNK if layer.chunk else PoolKind.FULL
        page = Page(
            number, kind, layer.window or layer.chunk, 1, nbytes, self._format, layer.latent
        )
        yield page
        if indexer:
            yield replace(page, nbytes=shards.scaled_bytes(indexer))

    def _states(self) -> Iterator[Page]:
        """A state has the weights' 16 bits, unless its family has a rule of its own."""
        model, drafts, size = self._model, self._deployment.draft_tokens, 2
        if shards.state_kind(model) is states.kimi_delta_rule:
            size = 4
        elif model.family == "nemotron_h":
            size = shards.dtype_size(model.state_dtypes.get("mamba_ssm_cache_dtype", "float32"), 2)
        elif model.family.startswith(("qwen3_5", "qwen4")):
            size = shards.dtype_size(model.state_dtypes.get("mamba_ssm_dtype"), 2)
        for number, layer in recurrent_layers(model.layers).items():
            if "conv" in layer.shapes:  # without one it is a tail, which `_indexer_pages` sizes
                nbytes = shards.state_bytes(layer, size, extra_columns=drafts)
                yield Page(number, PoolKind.RECURRENT, None, 1, nbytes, f"f{8 * size}")
            if "conv_1" in layer.shapes:
                channels, width = layer.shapes["conv_1"]
                nbytes = 2 * channels * (width + drafts)
                yield Page(number, PoolKind.RECURRENT, None, 1, nbytes, "f16", part="n-grams")

    def _deepseek_v4_pages(self) -> Iterator[Page]:
        """Rows have 448 values in fp8, 64 in bf16 and 8 bytes of scales. Tails are windows too."""
        model, row = self._model, 448 + 2 * 64 + 8
        layers = attention_layers(model.stated_layers)
        if not self._deployment.fp8:
            raise UnsupportedError("vLLM keeps deepseek_v4's rows in fp8; give --cache-type fp8")
        shapes = {(each.dim, each.tokens) for each in model.compressed if not each.is_indexer}
        if shapes - {(512, 4), (512, 128)} or layers[0].head_dim != 512:
            raise UnsupportedError(
                "vLLM runs deepseek_v4 only with rows of 512, for 4 or 128 tokens"
            )

        def aligned(nbytes: int) -> int:
            return ceil_div(nbytes, 576) * 576

        for number, layer in layers.items():
            yield Page(number, PoolKind.WINDOW, layer.window, 64, aligned(64 * row), "fp8")
        for each in model.compressed:
            nbytes = shards.scaled_bytes(each.dim) if each.is_indexer else row
            nbytes = aligned(self.block_size // each.tokens * nbytes)
            yield Page(each.layer, PoolKind.FULL, None, self.block_size, nbytes, "fp8")
            (waiting, width), tokens = each.tail, 4 if each.tokens == 4 else 8
            nbytes = aligned(tokens * width * 4)
            yield Page(each.layer, PoolKind.WINDOW, waiting, tokens, nbytes, "f32")
