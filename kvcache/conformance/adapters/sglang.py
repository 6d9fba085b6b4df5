"""SGLang's radix caches, for full, sliding-window and Mamba models.

This adapter plays a scheduler without overlap, with one request in each batch. It also plays the
worker: it keeps the rows and states in the slots that SGLang names, so that a wrong or reused slot
shows.
"""

import contextlib
import hashlib
import importlib.metadata
from array import array
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require
from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.errors import UnsupportedError
from kvcache.layers import Attention, Layer, Recurrent

_PINNED = "1.0.1"

require("sglang", "sglang")
if (_version := importlib.metadata.version("sglang")).partition("+")[0] != _PINNED:
    raise UnsupportedError(f"the adapter drives the insides of SGLang {_PINNED}, not {_version}")
torch = require("torch", "sglang")
environ, runtime, sampling, speculation, shapes, requests, endings, batches, results = (
    require(f"sglang.srt.{name}", "sglang")
    for name in (
        *("environ", "runtime_context", "sampling.sampling_params", "speculative.spec_info"),
        *("configs.mamba_utils", "managers.req", "managers.req_types", "managers.schedule_batch"),
        "managers.scheduler_components.batch_result_processor",
    )
)
loras, padding = (
    require(f"sglang.srt.{name}", "sglang") for name in ("lora.lora_registry", "managers.mm_utils")
)
common, capacity, registry, storage, pools, window_pools, allocators, window_allocators = (
    require(f"sglang.srt.mem_cache.{name}", "sglang")
    for name in (
        *("common", "capacity", "registry", "static_kv_storage", "memory_pool"),
        *("swa_memory_pool", "allocator", "allocator.swa"),
    )
)

_DIM = 8
_SPAN = 7  # of the window, with the token that looks through it
_CHUNK = 4  # a Mamba kernel can give the state after each chunk of so many tokens
_CONTEXT = 4096
_FULL, _WINDOW, _MAMBA = (
    Attention(1, _DIM),
    Attention(1, _DIM, window=_SPAN),
    Recurrent({"state": (4,)}),
)


def both_trees(layers: list[Layer], page: int, *promises: str, **options: Any) -> list[Setup]:
    """A set-up for each of SGLang's two trees.

    `mamba` is its Mamba strategy. At `level` 3 it keeps the state after each chunk of a prompt.
    With `mixed_chunk`, decodes share a prefill's budget, so a chunk may end anywhere.
    SGLang may reuse nothing that comes before an image, so a set-up that promises reuse has none.
    """
    options = {"mamba": "no_buffer", "level": 2, "mixed_chunk": False} | options
    return [
        Setup(
            layers,
            96,
            block_size=page,
            checkpoint_interval=16 if options["mixed_chunk"] else 8,
            max_batch=10 if options["mixed_chunk"] else 16,
            vocabulary=endings.MM_PAD_SHIFT_VALUE,  # larger ids stand for media
            promises=promises,
            without=["media"] if promises else (),
            options=options | {"tree": tree},
        )
        for tree in ("rust", "python")
    ]


def request_pool(setup: Setup) -> Any:
    """Each request's table of token slots, and the Mamba states."""
    sizes = {"size": setup.sequences, "row_width": _CONTEXT}
    if _MAMBA not in setup.layers:
        return pools.ReqToTokenPool(**sizes, device="cpu", enable_memory_saver=False)
    shape = shapes.Mamba2StateShape.create_full_rank(
        tp_world_size=1, intermediate_size=1, state_size=4, conv_kernel=2
    )
    layers = [setup.layers.index(_MAMBA)]
    return pools.HybridReqToTokenPool(
        **sizes,
        # A request holds its state and a snapshot, and locks one more in the tree.
        mamba_size=3 * setup.sequences + setup.checkpoints,
        mamba_spec_state_size=0,
        device="cpu",
        enable_memory_saver=False,
        cache_params=shapes.Mamba2CacheParams(shape=shape, layers=layers),
        mamba_layer_ids=layers,
        enable_mamba_extra_buffer=setup.options["mamba"] == "extra_buffer",
        enable_overlap_schedule=False,
    )


def token_allocator(setup: Setup, size: int) -> Any:
    page, kind = setup.block_size, torch.float32
    if _WINDOW in setup.layers:
        small = size * 2 // 3 // page * page  # so that window rows are evicted before the others
        pool = window_pools.SWAKVPool(size, small, page, kind, 1, _DIM, [1], [0], "cpu")
        return window_allocators.SWATokenToKVPoolAllocator(
            size, small, page, kind, "cpu", pool, need_sort=False
        )
    pool = pools.MHATokenToKVPool(size, page, kind, 1, _DIM, 1, "cpu", enable_memory_saver=False)
    if page == 1:
        return allocators.TokenToKVPoolAllocator(size, kind, "cpu", pool, need_sort=False)
    return allocators.PagedTokenToKVPoolAllocator(size, page, kind, "cpu", pool, need_sort=False)


def spare_slots(tree: Any, layers: Sequence[Layer]) -> list[int]:
    """For each pool, how many slots are free or can be evicted."""
    allocator = tree.token_to_kv_pool_allocator
    windows = allocator.window_pool_names() if _WINDOW in layers else ()
    free = allocator.full_available_size() if windows else allocator.available_size()
    spare = [tree.req_to_token_pool.available_size(), free + tree.full_evictable_size()]
    spare += [tree.window_available_size(n) + tree.window_evictable_size(n) for n in windows]
    if _MAMBA in layers:
        spare.append(allocator.state.slots.available_size() + tree.mamba_evictable_size())
    return spare


def _image(prompt: list[int], start: int, stop: int, digest: str) -> Any:
    """SGLang writes over an image's tokens. A real digest settles them, so this one covers them."""
    item = endings.MultimodalDataItem(modality=endings.Modality.IMAGE, offsets=[(start, stop - 1)])
    item.set_identity(hashlib.sha256(repr((digest, prompt[start:stop])).encode()).digest())
    return item


class Sglang(Adapter):
    setups = (
        *both_trees([_FULL], 1, "room", "reuse"),
        *both_trees([_FULL], 4, "room", "block_reuse"),
        *both_trees([_FULL, _WINDOW], 1, "block_reuse"),
        *both_trees([_FULL, _WINDOW], 4, "block_reuse"),
        *both_trees([_FULL, _MAMBA], 1),
        *both_trees([_FULL, _MAMBA], 1, "block_reuse", level=3),
        *both_trees([_FULL, _MAMBA], 1, mamba="extra_buffer", level=3),
        *both_trees([_FULL, _MAMBA], 4, mamba="extra_buffer"),
        *both_trees([_FULL, _WINDOW, _MAMBA], 4, mamba="extra_buffer"),
        *both_trees([_FULL, _MAMBA], 4, mamba="extra_buffer", mixed_chunk=True),
        *both_trees([_FULL], 4),
    )
    engine = f"SGLang {_version}"
    empty_sequences = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.page = page = setup.block_size
        self.settings = contextlib.ExitStack()  # SGLang's are global, so `close` puts them back
        arguments = self.settings.enter_context(
            runtime.get_context().override_server_args(
                device="cpu",
                attention_backend="torch_native",
                page_size=page,
                disable_overlap_schedule=True,
                mamba_radix_cache_strategy=setup.options["mamba"],
                hybrid_cache_checkpoints_level=setup.options["level"],
                mamba_track_interval=setup.checkpoint_interval,
                _mamba_cache_chunk_size=max(_CHUNK, page),
            )
        )
        self.settings.enter_context(environ.envs.SGLANG_SWA_EVICTION_INTERVAL.override(2))
        self.model = SimpleNamespace(
            is_encoder_decoder=False,
            vocab_size=setup.vocabulary,
            token_id_vocab_size=setup.vocabulary,
            hf_text_config=SimpleNamespace(mamba_chunk_size=_CHUNK),
        )
        size = setup.capacity + 2 * page  # a prefill evicts for a page more than it may need
        self.pool, self.allocator = request_pool(setup), token_allocator(setup, size)
        if _MAMBA in setup.layers:
            self.allocator.state = self.pool.state
        window = _SPAN - 1 if _WINDOW in setup.layers else None
        storage.kv_storage_of(self.pool, self.allocator).bind_window_retention(window, None)
        params = registry.CacheInitParams(
            disable=False,
            req_to_token_pool=self.pool,
            token_to_kv_pool_allocator=self.allocator,
            page_size=page,
            enable_mamba_extra_buffer=setup.options["mamba"] == "extra_buffer",
            sliding_window_size=window,
            tree_core_backend=setup.options["tree"],
        )
        self.tree = registry.create_tree_cache(
            registry.TreeCacheBuildContext(
                server_args=arguments,
                params=params,
                is_hybrid_swa=_WINDOW in setup.layers,
                is_hybrid_ssm=_MAMBA in setup.layers,
                enable_hierarchical_cache=False,
                disable_radix_cache=False,
                tp_worker=None,
                model_config=self.model,
                tp_size=1,
                tp_rank=0,
                tp_group=None,
            )
        )
        # Of all its parts, it needs only the tree to note a Mamba snapshot.
        self.results = object.__new__(results.SchedulerBatchResultProcessor)
        object.__setattr__(self.results, "tree_cache", self.tree)
        self.rows = np.zeros((len(setup.layers), size + page, 2, 1, _DIM), np.float32)
        if _MAMBA in setup.layers:  # a view of SGLang's tensor, as it copies some states itself
            self.states = self.pool.mamba_pool.mamba_cache.temporal.numpy()[0, :, 0, 0]
        self.live: dict[int, Any] = {}
        self.batches: dict[int, Any] = {}
        self.loaded: dict[str, Any] = {}  # each load of a LoRA adapter gets an id of its own
        self.all_slots = spare_slots(self.tree, setup.layers)

    def begin(
        self,
        seq: int,
        prompt: list[int],
        salt: str | None = None,
        adapter: str | None = None,
        media: Any = (),
    ) -> int:
        if len(self.live) == self.setup.sequences:
            raise Refused("the request would wait for a running one to end")
        params = sampling.SamplingParams(max_new_tokens=_CONTEXT)
        lora = adapter and self.loaded.setdefault(adapter, loras.LoRARef(lora_name=adapter)).lora_id
        request = requests.Req(
            str(seq), "", array("q", prompt), params, lora_id=lora, cache_salt=salt
        )
        if media:
            images = endings.MultimodalInputs([_image(prompt, *each) for each in media])
            images.im_token_id = 0
            request.origin_input_ids = padding.pad_mm_tokens(request.origin_input_ids, images)
            by_page = list(self.setup.layers) == [_FULL]  # as for Qwen2.5-VL
            request.extend_image_inputs(images, cache_page_size=self.page * by_page)
        request.init_next_round_input(self.tree)
        # SGLang runs a request as soon as it is matched. The lock keeps the hit until our step.
        request.lock, self.live[seq] = self.tree.lock(request.last_node), request
        return int(request.prefix_len)

    def step(self, feed: Feed) -> None:
        """What is left of the prompt is one chunk of prefill, and each later token is a decode."""
        request, count = self.live[feed.seq], len(feed.tokens)
        stop, prompt = feed.start + count, len(request.origin_input_ids)
        prefill = max(min(stop, prompt) - feed.start, 0)
        snapshot_off_page = _MAMBA in self.setup.layers and feed.start % self.page
        if snapshot_off_page and prefill >= _CHUNK and not self.setup.options["mixed_chunk"]:
            raise Refused("SGLang's scheduler would have cut the last chunk at a page's edge")
        new = common.ceil_align(stop, self.page) - common.ceil_align(feed.start, self.page)
        if not capacity.check_decode_capacity(self.tree, self.allocator, num_tokens=new):
            raise Refused("no free slots")
        if prefill:
            self._prefill(feed.part(0, prefill))
        for index in range(prefill, count):
            self._decode(feed.part(index, index + 1))

    def release(self, seq: int) -> None:
        request = self.live.pop(seq)
        self.batches.pop(seq, None)
        finished = request.kv.kv_committed_len >= len(request.origin_input_ids)
        if finished:
            request.output_ids.append(0)  # the last token is sampled, but never computed
            request.finished_reason = endings.FINISH_MATCHED_TOKEN(0)
        else:
            request.finished_reason = endings.FINISH_ABORT()
        if not request.kv.holds_kv:  # it was matched, but never ran
            self.tree.unlock(request.lock)
        if request.kv.holds_kv or request.kv.holds_mamba:
            common.release_kv_cache(request, self.tree, checkpoint=finished)

    def reload_weights(self, adapter: str | None) -> None:
        """As `/unload_lora_adapter` and then `/load_lora_adapter` do, or else `/flush_cache`."""
        if self.live:
            raise Refused("SGLang waits until the requests have ended")
        if adapter:
            self.loaded.pop(adapter, None)
        else:
            self.tree.reset()
            self.pool.clear()
            self.allocator.clear()
            self.pool.reset_aux_cache_allocator()

    def read(self, seq: int, layer: int) -> tuple[Array, Array]:
        request = self.live[seq]
        if request.kv.holds_kv:
            slots = self.pool.req_to_token[request.kv.req_pool_idx, : request.kv.kv_committed_len]
        else:
            slots = self.tree.prefix_device_indices(request)
        seen = slots[1 - _SPAN :] if self.setup.layers[layer] == _WINDOW else slots
        rows = self.rows[layer, self._slots(layer, seen)]
        return rows[:, 0], rows[:, 1]

    def state(self, seq: int, layer: int) -> Mapping[str, Array] | None:
        """Until the first forward copies it, a hit's state is still in the tree's slot."""
        held = self.live[seq].kv
        slot = held.mamba_pool_idx if held.holds_kv else held.mamba_cow_src_index
        return {"state": self.states[int(slot)].copy()}

    def used(self) -> int:
        spare = spare_slots(self.tree, self.setup.layers)
        return sum(abs(a - b) for a, b in zip(self.all_slots, spare, strict=True))

    def audit(self) -> None:
        self.tree.sanity_check()

    def close(self) -> None:
        self.settings.close()

    def _prefill(self, feed: Feed) -> None:
        request = self.live[feed.seq]
        request.init_next_round_input()
        request.extend_end = feed.start + len(feed.tokens)
        plain = speculation.SpeculativeAlgorithm.NONE
        self.batches[feed.seq] = batch = batches.ScheduleBatch.init_new(
            [request], self.pool, self.allocator, self.tree, self.model, plain
        )
        batch.prepare_for_extend()
        snapshot = 0
        if batch.mamba_track_mask is not None and batch.mamba_track_mask[0]:
            # A length on a chunk's edge means the last state; any other, the edge before it.
            length = int(batch.mamba_track_seqlens[0]) - feed.start
            snapshot = length - length % _CHUNK if length % _CHUNK else len(feed.tokens)
        self._forward(batch, feed, snapshot)
        common.checkpoint_kv_cache(request, self.tree)

    def _decode(self, feed: Feed) -> None:
        request, batch = self.live[feed.seq], self.batches[feed.seq]
        request.output_ids.extend(feed.tokens)
        # SGLang pins its mask of snapshots, which torch cannot do without a GPU.
        with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
            batch.prepare_for_decode()
        self._forward(batch, feed, int(any(batch.mamba_track_mask_cpu or ())))
        self.results._handle_finish_state_updated_req(
            request, batch, None, 0, None, output_emitted=True
        )

    def _forward(self, batch: Any, feed: Feed, snapshot: int) -> None:
        """Do as the batch says, and keep the state after `snapshot` tokens, unless that is 0."""
        for layer in range(len(self.setup.layers)):
            if layer in feed.k:
                rows = np.stack([feed.k[layer], feed.v[layer]], axis=1)
                self.rows[layer, self._slots(layer, batch.out_cache_loc)] = rows
                continue
            states = self.pool.mamba_pool
            if batch.mamba_clear_indices is not None:
                states.clear_slots(batch.mamba_clear_indices)
            if batch.mamba_cow_src_indices is not None:
                states.copy_from(batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices)
            slot = int(self.pool.get_mamba_indices(batch.req_pool_indices))
            before = {"state": self.states[slot].copy()}
            self.states[slot] = feed.advance(layer, before)["state"]
            if snapshot:
                tracked = feed.part(0, snapshot).advance(layer, before)
                self.states[int(batch.mamba_track_indices[0])] = tracked["state"]

    def _slots(self, layer: int, slots: Any) -> Array:
        """Tables name the slots of full layers. Window layers have a pool of their own."""
        if self.setup.layers[layer] == _WINDOW:
            slots = self.allocator.translate_loc_from_full_to_swa(slots)
        return np.asarray(slots)
