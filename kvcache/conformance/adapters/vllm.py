"""vLLM's prefix manager, with full, window and Mamba groups.

The manager has block tables but no tensors. This adapter plays its worker: it keeps the rows and
states in the blocks that the tables name, so that a wrong or reused block shows.
"""

import importlib.metadata
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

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


def group(number: int, layer: Layer, block_size: int) -> Any:
    if isinstance(layer, Attention):
        spec = interface.AttentionSpec(
            block_size=block_size, num_kv_heads=1, head_size=_DIM, dtype=torch.float32
        )
        manager = managers.SlidingWindowManager if layer.window else managers.FullAttentionManager
        params = {"sliding_window": layer.window} if layer.window else {}
    else:
        spec = interface.MambaSpec(block_size=block_size, shapes=((4,),), dtypes=(torch.float32,))
        manager, params = managers.MambaManager, {"enable_prefix_caching": True}
    config = interface.ManagerConfig(manager, manager.Params(**params))
    return interface.KVCacheGroup({f"layer {number}": spec}, config, block_size)


class Vllm(Adapter):
    setups = tuple(
        Setup(layers, 96, checkpoint_interval=4, options={"retention_interval": retention})
        for layers in _MIXES
        for retention in ([0] if layers == [_FULL] else [None, 0, 8])
    )
    engine = f"vLLM {_version}"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.size = size = setup.block_size
        blocks = setup.capacity // size * len(setup.layers) + 1  # the first is the null block
        groups = [group(number, layer, size) for number, layer in enumerate(setup.layers)]
        retention = setup.options["retention_interval"]
        config = interface.KVCacheConfig(
            blocks, [], groups, prefix_cache_retention_interval=retention
        )
        self.manager = core.KVCacheManager(config, 4096, size, size)
        utils.init_none_hash(sha256 := hashing.get_hash_fn_by_name("sha256"))
        self.hasher = utils.get_request_block_hasher(size, sha256)
        self.rows = np.zeros((blocks, size, 2, 1, _DIM), np.float32)
        self.live: dict[int, Any] = {}
        self.stalled: set[int] = set()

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
            lora_request=adapter and lora.LoRARequest(adapter, 1, adapter),
            cache_salt=salt,
            block_hasher=self.hasher,
        )
        self.manager.new_step_starts()
        blocks, hit, request.shared_prefix_boundary = self.manager.get_computed_blocks(request)
        if hit and self.manager.allocate_slots(request, 0, hit, blocks) is None:
            raise Refused("no free blocks")
        request.num_computed_tokens, self.live[seq] = hit, request
        return int(hit)

    def step(self, feed: Feed) -> None:
        request, stop = self.live[feed.seq], feed.start + len(feed.tokens)
        in_one_block = feed.start // self.size == (stop - 1) // self.size
        aligned_prefill = feed.start % self.size == 0 and stop <= request.num_prompt_tokens
        if _MAMBA in self.setup.layers and not (in_one_block or aligned_prefill):
            raise Refused("vLLM's scheduler would cut this step at a block's edge")
        if feed.seq in self.stalled:
            raise Refused("vLLM would have preempted this request")
        request.append_output_token_ids(feed.tokens[request.num_tokens - feed.start :])
        self.manager.new_step_starts()
        if self.manager.allocate_slots(request, len(feed.tokens)) is None:
            self.stalled.add(feed.seq)
            raise Refused("no free blocks")
        for number in range(len(self.setup.layers)):
            where = self._slots(feed.seq, number, feed.start, stop)
            if number in feed.k:
                self.rows[where] = np.stack([feed.k[number], feed.v[number]], axis=1)
            else:
                state = feed.advance(number, self.state(feed.seq, number))["state"]
                self.rows[where[0][-1]].flat[: len(state)] = state
        request.num_computed_tokens = stop

    def release(self, seq: int) -> None:
        self.live[seq].status = requests.RequestStatus.FINISHED_STOPPED
        self.manager.free(self.live.pop(seq))

    def read(self, seq: int, layer: int) -> tuple[Array, Array]:
        stop = self.live[seq].num_computed_tokens
        window = getattr(self.setup.layers[layer], "window", None) or stop + 1
        rows = self.rows[self._slots(seq, layer, max(stop + 1 - window, 0), stop)]
        return rows[:, 0], rows[:, 1]

    def state(self, seq: int, layer: int) -> Mapping[str, Array] | None:
        """A state lives in the block of the last token that it has taken in."""
        if not (length := self.live[seq].num_computed_tokens):
            return None
        return {"state": self.rows[self._slots(seq, layer, length - 1, length)[0][0]].flat[:4]}

    def used(self) -> int:
        return int(len(self.rows) - 1 - self.manager.block_pool.get_num_free_blocks())

    def _slots(self, seq: int, layer: int, start: int, stop: int) -> tuple[Array, Array]:
        table = np.array(self.manager.get_block_ids(str(seq))[layer], np.int64)
        return table[np.arange(start, stop) // self.size], np.arange(start, stop) % self.size
