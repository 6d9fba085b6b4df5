"""vLLM's prefix manager, with full, window and Mamba groups, drafts and unlike block sizes.

The manager has block tables but no tensors. This adapter plays its worker: it keeps the rows and
states in the blocks that the tables name, so that a wrong or reused block shows.
"""

import collections
import importlib.metadata
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require
from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.errors import UnsupportedError
from kvcache.layers import Attention, Layer, Recurrent

_PINNED = "0.35.0"

require("vllm", "vllm")
if (_version := importlib.metadata.version("vllm")).partition("+")[0] != _PINNED:
    raise UnsupportedError(f"the adapter drives the insides of vLLM {_PINNED}, not {_version}")
torch, sampling, hashing, lora, core, utils, managers, interface, requests = (
    require(name, "vllm")
    for name in (
        *("torch", "vllm.sampling_params", "vllm.utils.hashing", "vllm.lora.request"),
        *("vllm.v1.core.kv_cache_manager", "vllm.v1.core.kv_cache_utils"),
        *("vllm.v1.core.single_type_kv_cache_manager", "vllm.v1.kv_cache_interface"),
        "vllm.v1.request",
    )
)

_DIM = 8
_FULL, _WINDOW, _MAMBA = (
    Attention(1, _DIM),
    Attention(1, _DIM, window=7),
    Recurrent({"state": (4,)}),
)
_MIXES: list[list[Layer]] = [
    [_FULL],
    [_WINDOW],
    [_FULL, _WINDOW],
    [_FULL, _MAMBA],
    [_FULL, _WINDOW, _MAMBA],
]


def group(number: int, layer: Layer, block_size: int, drafts: int = 0) -> Any:
    if isinstance(layer, Attention):
        spec = interface.AttentionSpec(
            block_size=block_size, num_kv_heads=1, head_size=_DIM, dtype=torch.float32
        )
        manager = managers.SlidingWindowManager if layer.window else managers.FullAttentionManager
        params = {"sliding_window": layer.window} if layer.window else {}
    else:
        spec = interface.MambaSpec(block_size=block_size, shapes=((4,),), dtypes=(torch.float32,))
        manager = managers.MambaManager
        params = {"enable_prefix_caching": True, "num_speculative_blocks": drafts}
    config = interface.ManagerConfig(manager, manager.Params(**params))
    return interface.KVCacheGroup({f"layer {number}": spec}, config, block_size)


def _setup(
    layers: list[Any], *block_sizes: int, retention: int | None = None, drafts: int = 0
) -> Setup:
    """Each layer is a group. With one block size, they all have it."""
    sizes = block_sizes * (len(layers) // len(block_sizes))
    return Setup(
        layers,
        96,
        block_size=math.gcd(*sizes),
        checkpoint_interval=math.lcm(*sizes),
        rewind=drafts,
        promises=["block_reuse"] if layers == [_FULL] and not drafts else [],
        options={"retention_interval": retention, "block_sizes": sizes},
    )


class Vllm(Adapter):
    """`rewind` is the number of draft tokens that a step verifies."""

    setups: ClassVar[tuple[Setup, ...]] = (
        _setup([_FULL], 4, retention=0),
        *(_setup(mix, 4, retention=every) for mix in _MIXES[1:] for every in (None, 0, 8)),
        *(_setup(mix, 4, drafts=3) for mix in _MIXES),
        *(
            _setup(mix, *sizes, drafts=drafts)
            for mix, sizes in (
                ([_FULL, _WINDOW], (8, 4)),
                ([_FULL, _WINDOW], (4, 6)),
                ([_FULL, _MAMBA], (4, 8)),
                ([_FULL, _WINDOW, _MAMBA], (8, 4, 8)),
            )
            for drafts in (0, 3)
        ),
    )
    engine = f"vLLM {_version}"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.sizes = setup.options.get("block_sizes", [setup.block_size] * len(setup.layers))
        blocks = 1 + sum(setup.capacity // size for size in self.sizes)  # the first is null
        self.manager = self._new_manager(blocks)
        utils.init_none_hash(sha256 := hashing.get_hash_fn_by_name("sha256"))
        self.hasher = utils.get_request_block_hasher(setup.block_size, sha256)
        self.rows = np.zeros((blocks, max(self.sizes), 2, 1, _DIM), np.float32)
        self.live: dict[int, Any] = {}
        self.state_columns: dict[int, int] = {}  # where in its table a sequence's state is
        self.stalled: set[int] = set()
        self.lora_versions: collections.Counter[str] = collections.Counter()

    def _new_manager(self, blocks: int) -> Any:
        setup = self.setup
        groups = [
            group(number, layer, self.sizes[number], setup.rewind)
            for number, layer in enumerate(setup.layers)
        ]
        retention = setup.options["retention_interval"]
        config = interface.KVCacheConfig(
            blocks, [], groups, prefix_cache_retention_interval=retention
        )
        return core.KVCacheManager(config, 4096, math.lcm(*self.sizes), setup.block_size)

    def begin(
        self,
        seq: int,
        prompt: list[int],
        salt: str | None = None,
        adapter: str | None = None,
        media: Any = (),
    ) -> int:
        if not prompt:
            raise Refused("a request needs a prompt")
        features = [
            SimpleNamespace(  # a real digest settles the span's length
                identifier=f"{digest}/{stop - start}",
                mm_position=SimpleNamespace(offset=start, length=stop - start),
            )
            for start, stop, digest in media
        ]
        request = requests.Request(
            str(seq),
            prompt,
            sampling.SamplingParams(max_tokens=4096),
            None,
            mm_features=features,
            lora_request=adapter and lora.LoRARequest(adapter, 1, self._lora_path(adapter)),
            cache_salt=salt,
            block_hasher=self.hasher,
        )
        self.manager.new_step_starts()
        blocks, hit, request.shared_prefix_boundary = self.manager.get_computed_blocks(request)
        if hit and self.manager.allocate_slots(request, 0, hit, blocks) is None:
            raise Refused("no free blocks")
        self._copy_blocks()
        request.num_computed_tokens, self.live[seq] = hit, request
        return int(hit)

    def _lora_path(self, adapter: str) -> str:
        return f"{adapter}/{self.lora_versions[adapter]}"

    def reload_weights(self, adapter: str | None) -> None:
        """As `/v1/load_lora_adapter` does, or else `/reset_prefix_cache`."""
        if adapter:
            self.lora_versions[adapter] += 1
        elif self.live or not self.manager.reset_prefix_cache():
            raise Refused("requests are running")

    def step(self, feed: Feed) -> None:
        request, stop = self.live[feed.seq], feed.start + len(feed.tokens)
        size = self.sizes[-1]  # a Mamba group is the last
        in_one_block = feed.start // size == (stop - 1) // size
        aligned_prefill = feed.start % size == 0 and stop <= request.num_prompt_tokens
        if _MAMBA in self.setup.layers and not (in_one_block or aligned_prefill):
            raise Refused("vLLM's scheduler would cut this step at a block's edge")
        self._compute(feed, drafts=0, accepted=len(feed.tokens))

    def speculate(self, feed: Feed, accepted: int) -> None:
        """The first token was sampled by the step before. The others are drafts."""
        if (drafts := len(feed.tokens) - 1) > self.setup.rewind:
            raise Refused("more drafts than num_speculative_tokens")
        self._compute(feed, drafts, accepted)

    def _compute(self, feed: Feed, drafts: int, accepted: int) -> None:
        if feed.seq in self.stalled:
            raise Refused("vLLM would have preempted this request")
        request, count = self.live[feed.seq], len(feed.tokens)
        request.append_output_token_ids(
            feed.tokens[request.num_tokens - feed.start : count - drafts]
        )
        self.manager.new_step_starts()
        lookahead = self.setup.rewind  # slots for the drafter's own tokens
        if self.manager.allocate_slots(request, count, num_lookahead_tokens=lookahead) is None:
            self.stalled.add(feed.seq)
            raise Refused("no free blocks")
        self._copy_blocks()
        for number in range(len(self.setup.layers)):
            if number in feed.k:
                where = self._slots(feed.seq, number, feed.start, feed.start + count)
                self.rows[where] = np.stack([feed.k[number], feed.v[number]], axis=1)
            else:
                self._advance(feed, number, drafts, accepted)
        request.append_output_token_ids(feed.tokens[count - drafts : accepted])
        request.num_computed_tokens = feed.start + accepted
        if self.setup.rewind or _MAMBA in self.setup.layers:  # as its scheduler does
            self.manager.cache_blocks(request, request.num_computed_tokens)

    def _advance(self, feed: Feed, layer: int, drafts: int, accepted: int) -> None:
        """The state goes in the block of the step's last token, and each draft's in the next."""
        table, size = self._table(feed.seq, layer), self.sizes[layer]
        old, certain = self.state(feed.seq, layer), len(feed.tokens) - drafts
        first = (feed.start + len(feed.tokens) - 1) // size
        for draft in range(drafts + 1):
            state = feed.part(0, certain + draft).advance(layer, old)["state"]
            self.rows[table[first + draft]].flat[: len(state)] = state
        column = first + accepted - certain
        edge = (feed.start + accepted) // size * size
        if edge >= feed.start + certain:  # the worker files the state at an edge that was passed
            at_edge = first + edge - feed.start - certain
            self.rows[table[edge // size - 1]] = self.rows[table[at_edge]]
        self.state_columns[feed.seq] = column

    def _copy_blocks(self) -> None:
        """A hit that ends inside a block makes the manager ask for a copy."""
        copies, held = self.manager.take_kv_cache_block_copies()
        for each in copies:
            self.rows[each.dst_block_id] = self.rows[each.src_block_id]
        self.manager.block_pool.free_blocks(held)

    def release(self, seq: int) -> None:
        self.live[seq].status = requests.RequestStatus.FINISHED_STOPPED
        self.manager.free(self.live.pop(seq))

    def read(self, seq: int, layer: int) -> tuple[Array, Array]:
        stop = self.live[seq].num_computed_tokens
        window = getattr(self.setup.layers[layer], "window", None) or stop + 1
        rows = self.rows[self._slots(seq, layer, max(stop + 1 - window, 0), stop)]
        return rows[:, 0], rows[:, 1]

    def state(self, seq: int, layer: int) -> Mapping[str, Array] | None:
        if not (length := self.live[seq].num_computed_tokens):
            return None
        column = self.state_columns.get(seq, (length - 1) // self.sizes[layer])
        return {"state": self.rows[self._table(seq, layer)[column]].flat[:4]}

    def used(self) -> int:
        return int(len(self.rows) - 1 - self.manager.block_pool.get_num_free_blocks())

    def _table(self, seq: int, layer: int) -> Array:
        return np.array(self.manager.get_block_ids(str(seq))[layer], np.int64)

    def _slots(self, seq: int, layer: int, start: int, stop: int) -> tuple[Array, Array]:
        columns, offsets = np.divmod(np.arange(start, stop), self.sizes[layer])
        return self._table(seq, layer)[columns], offsets


class VllmSamePath(Vllm):
    """A LoRA adapter's new weights are loaded from where its old ones were."""

    setups = Vllm.setups[:1]
    examples = 40

    def _lora_path(self, adapter: str) -> str:
        return adapter
