"""vLLM 0.35's `Scheduler` and `AsyncScheduler` on a kvcache, in place of vLLM's own manager.

vLLM's `allocate_slots` is `reserve`. The commit comes as soon as a pass has been planned in full,
for those of its tokens that are known. Their rows do not exist yet, but the pass is now sure to
run, and the worker runs passes in order, so they will exist before a later pass reads them.

Nothing is committed while a pass is being planned. vLLM may yet take a request out of it, a window
would free pages that this pass still needs, and a copy of a page would run before its rows exist.
"""

import ast
import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from vllm.distributed.kv_events import MEDIUM_GPU, AllBlocksCleared, BlockRemoved, BlockStored
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, KVCacheBlockCopy, maybe_convert_block_hash
from vllm.v1.core.sched.prefix_lm_scheduler import PrefixLMScheduler
from vllm.v1.kv_cache_interface import ManagerConfig

import kvcache as kv

NULL_BLOCK = 0  # stands in a block table for the pages that have left a window
NEIGHBOURS = 8  # waiting requests that a new prompt is compared with, to place its checkpoints


def adapt(scheduler_class, cache, page_size):
    """A subclass of a vLLM scheduler that keeps its books in `cache`.

    The cache has external tensors, pages of `page_size`, and a layer for each of vLLM's KV cache
    groups. The worker needs `blocks_needed(cache, page_size)` blocks.
    """

    class Scheduler(scheduler_class):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            check_features(self)
            check_layout(self.kv_cache_config, cache, page_size)
            self.kv_cache_manager = Manager(self, cache, page_size)

        def add_request(self, request):
            check_request(request)
            super().add_request(request)

        def schedule(self, *args, **kwargs):
            output = super().schedule(*args, **kwargs)
            self.kv_cache_manager.commit(map(self.requests.get, output.num_scheduled_tokens))
            return output

        def _handle_blocked_waiting_request(self, request):
            """False makes vLLM skip a waiting request for this pass."""
            is_ready = super()._handle_blocked_waiting_request(request)
            return is_ready and not self.kv_cache_manager.should_wait(request)

    return Scheduler


def blocks_needed(cache, page_size):
    """The number of blocks that the worker's tensors must have."""
    return 1 + sum(pool.size // page_size for pool in pools_by_layer(cache))


def pools_by_layer(cache):
    pools = {layer: pool for pool in cache.stats().pools for layer in pool.layers}
    return [pools[layer] for layer in range(len(cache.layers))]


class Prompt:
    """All that a request's rows depend on, as the arguments of `begin`.

    An EAGLE drafter's row `i` depends on token `i + 1` too. With a `shift` of 1, cell `i` is named
    by that token, and the first token goes in the salt. So equal names still mean equal rows.
    """

    def __init__(self, request, shift):
        lora, items = request.lora_request, defaultdict(list)
        for item in request.mm_features:  # a video and its sound may start at the same token
            where = item.mm_position
            items[where.offset - shift].append((item.identifier, where.length))
        self.tokens = np.array(request.all_token_ids[shift:], np.int64)
        self.identity = {
            "salt": repr((request.cache_salt, request.all_token_ids[:shift], items.pop(-1, None))),
            "adapter": lora and repr((lora.lora_int_id, lora.lora_name, lora.lora_path)),
            # To mark an item's first token sets all the later ones apart too.
            "media": [(start, start + 1, repr(item)) for start, item in items.items()],
        }

    def shared_with(self, other):
        """The length of the prefix for which two prompts have the same rows."""
        ours, theirs = self.identity, other.identity
        if (ours["salt"], ours["adapter"]) != (theirs["salt"], theirs["adapter"]):
            return 0
        length = min(len(self.tokens), len(other.tokens))
        unlike_tokens = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        unlike_media = (start for start, _, _ in set(ours["media"]) ^ set(theirs["media"]))
        return int(min([length, *unlike_tokens[:1], *unlike_media]))


@dataclass
class Running:
    prompt: Prompt
    seq: kv.Sequence
    blocks: int
    """How long the request's block tables are. The worker can only append to them."""


class Manager(KVCacheManager):
    """Answers the scheduler from the cache. vLLM's own block pool stays empty."""

    def __init__(self, scheduler, cache, page_size):
        vars(self).update(vars(scheduler.kv_cache_manager))  # its settings and counters
        self.cache, self.page_size, self.waiting = cache, page_size, scheduler.waiting
        self.shift = scheduler.num_hash_lookahead_tokens
        self.enable_caching &= cache.peek().reason != "disabled"
        self.running, self.copies, self.new_block_ids = {}, [], []
        # vLLM's groups share their tensors, so each group gets a range of block ids to itself.
        pools, pool_of = cache.stats().pools, pools_by_layer(cache)
        self.pool_numbers = [pools.index(pool) for pool in pool_of]
        sizes = [pool.size // page_size for pool in pool_of[:-1]]
        self.first_blocks = list(itertools.accumulate(sizes, initial=NULL_BLOCK + 1))
        self.event_groups = event_groups(cache) if scheduler.enable_kv_cache_events else []

    # Finding a prefix

    def get_computed_blocks(self, request, max_cache_hit_length=None):
        """Only looks. vLLM may not admit the request, so `allocate_slots` takes the hit."""
        prompt, limit = Prompt(request, self.shift), self.hit_limit(request, max_cache_hit_length)
        reuse = self.cache.peek(prompt.tokens, **prompt.identity, reuse_at_most=limit)
        return self.empty_kv_cache_blocks, reuse.length, 0

    def hit_limit(self, request, bound=None):
        """Prompt logprobs, for one, need their tokens computed."""
        return request.get_max_cache_hit_length(bound) if self.enable_caching else 0

    def should_wait(self, request):
        """Whether a running prompt is about to commit a page or more that this one could reuse."""
        prefilling = [r for r in self.running.values() if len(r.seq) < len(r.prompt.tokens)]
        if not prefilling:
            return False
        prompt, limit = Prompt(request, self.shift), self.hit_limit(request)
        shares = ((min(prompt.shared_with(r.prompt), limit), len(r.seq)) for r in prefilling)
        coming = max((shared for shared, committed in shares if shared > committed), default=0)
        return coming > 0 and coming >= self.get_num_cached_tokens(request) + self.page_size

    # A request's life

    def allocate_slots(
        self, request, num_new_tokens, num_new_computed_tokens=0, num_lookahead_tokens=0, **_
    ):
        """The blocks to append to the request's tables, or None if there is no room."""
        stop = request.num_computed_tokens + num_new_computed_tokens + num_new_tokens
        stop = min(stop + num_lookahead_tokens, self.max_model_len)
        running = self.running.get(request.request_id)
        try:
            if running:
                self.reserve(running.seq, stop)
            else:
                running = self.admit(request, num_new_computed_tokens, stop)
        except kv.CacheFullError:
            if not self.running:  # nothing will ever make room, and vLLM would ask for ever
                raise
            return None
        start, running.blocks = running.blocks, max(running.blocks, self.pages_for(stop))
        if start == running.blocks:
            return self.empty_kv_cache_blocks
        new = self.blocks(running.seq, start)
        self.new_block_ids += itertools.chain(*new.get_block_ids())
        return new

    def admit(self, request, hit, stop):
        prompt = Prompt(request, self.shift)
        with_lookahead = np.pad(prompt.tokens, (0, max(stop - len(prompt.tokens), 0)))
        if not self.cache.admits(with_lookahead, **prompt.identity, reuse_at_most=hit):
            raise kv.CacheFullError(
                f"request {request.request_id} of {request.num_tokens:,} tokens does not fit in "
                "the cache; raise its capacity, or lower max_model_len"
            )
        # A window can be resumed only at a checkpoint. Ask for one where the next prompts part.
        others = itertools.islice((r for r in self.waiting if r is not request), NEIGHBOURS)
        shared = {prompt.shared_with(Prompt(other, self.shift)) for other in others}
        checkpoints = {length for length in shared if length >= hit + self.page_size}
        seq = self.cache.begin(
            prompt.tokens, **prompt.identity, reuse_at_most=hit, checkpoint_at=checkpoints
        )
        try:
            self.reserve(seq, stop)
        except kv.CacheFullError:
            seq.release(keep=False)
            raise
        running = self.running[request.request_id] = Running(prompt, seq, self.pages_for(hit))
        return running

    def reserve(self, seq, stop):
        """A hit that ends inside a page goes on in a copy of that page."""
        copies = seq.reserve(stop - len(seq))
        for first_block, pool in zip(self.first_blocks, self.pool_numbers, strict=True):
            if len(copies[pool]):
                blocks = first_block + copies[pool][0] // self.page_size
                self.copies.append(KVCacheBlockCopy(*blocks.tolist()))

    def commit(self, requests):
        """Name the cells that a planned pass writes, but for drafts and tokens not yet sampled."""
        batch = {}
        for request in requests:
            seq = self.running[request.request_id].seq
            known = request.all_token_ids
            batch[seq] = known[len(seq) + self.shift : request.num_computed_tokens + self.shift]
        self.cache.commit(batch)

    def cache_blocks(self, request, num_computed_tokens):
        """The next `commit` covers the tokens that have just been sampled."""

    def free(self, request):
        """`num_computed_tokens` leaves out a pass that is still being planned, as it must."""
        if request.request_id in self.running:
            self.commit([request])
            self.running.pop(request.request_id).seq.release()

    def reset_prefix_cache(self):
        """Like vLLM's own, it refuses while requests are running."""
        if self.running:
            return False
        self.cache.clear()
        return super().reset_prefix_cache()

    # What the worker is told

    def get_blocks(self, request_id):
        return self.blocks(self.running[request_id].seq, 0)

    def blocks(self, seq, start):
        """Each group's block table, from column `start` on."""
        tables = []
        for layer, first_block in enumerate(self.first_blocks):
            first, pages = seq.pages(layer)
            held = (first_block + pages[max(start - first, 0) :]).tolist()
            tables.append([KVCacheBlock(block) for block in [NULL_BLOCK] * (first - start) + held])
        return KVCacheBlocks(tuple(tables))

    def pages_for(self, tokens):
        return -(-tokens // self.page_size)

    def take_kv_cache_block_copies(self):
        copies, self.copies = self.copies, []
        return copies, []

    def take_new_block_ids(self):
        """Some models' workers zero these."""
        ids, self.new_block_ids = self.new_block_ids, []
        return ids

    # What a router is told

    def take_events(self):
        if not self.event_groups:
            return []
        return [ours for event in self.cache.take_events() for ours in self.translate(event)]

    def translate(self, event):
        """vLLM reports a block once for each group that has it."""
        if isinstance(event, kv.Cleared):
            return [AllBlocksCleared()]
        hashes = list(map(maybe_convert_block_hash, event.digests))
        if isinstance(event, kv.Removed):
            return [BlockRemoved(hashes, MEDIUM_GPU, group) for group in self.event_groups]
        lora_id, lora_name, _ = ast.literal_eval(event.adapter or "None, None, None")
        return [
            BlockStored(
                block_hashes=hashes,
                parent_block_hash=event.parent and maybe_convert_block_hash(event.parent),
                token_ids=event.tokens,
                block_size=len(event.tokens) // len(hashes),
                lora_id=lora_id,
                medium=MEDIUM_GPU,
                lora_name=lora_name,
                extra_keys=lora_name and [(lora_name,)] * len(hashes),
                group_idx=group,
                kv_cache_spec_kind=self.kv_cache_event_metadata[group][0],
            )
            for group in self.event_groups
        ]

    # Figures for vLLM's metrics and heuristics

    @property
    def usage(self):
        return max(pool.used / pool.size for pool in self.cache.stats().pools)

    def get_num_cached_tokens(self, request):
        return self.get_computed_blocks(request)[1]

    def extend_cached_prefix(self, request, num_tokens):
        return max(num_tokens, self.get_num_cached_tokens(request))

    def estimate_cached_tokens(self, request):
        running = self.running.get(request.request_id)
        return len(running.seq) if running else 0


# What the glue refuses


def refuse(features):
    if found := [name for name, is_used in features.items() if is_used]:
        raise kv.UnsupportedError(f"the kvcache glue cannot serve {' or '.join(found)}")


def check_features(scheduler):
    config, groups = scheduler.vllm_config, scheduler.kv_cache_config.kv_cache_groups
    specs = [spec for group in groups for spec in group.distinct_specs]
    drafter_reads = max(scheduler.num_hash_lookahead_tokens, scheduler.num_prefill_lookahead)
    events = scheduler.enable_kv_cache_events
    refuse(
        {
            "Mamba layers": scheduler.has_mamba_layers,
            "compressed rows": any(getattr(spec, "tokens_per_state", 1) != 1 for spec in specs),
            "a diffusion model": config.model_config.is_diffusion,
            "a prefix LM": isinstance(scheduler, PrefixLMScheduler),
            "a drafter that reads more than one token ahead": drafter_reads > 1,
            "a KV connector": scheduler.connector is not None,
            "auxiliary outputs": scheduler.aux_output_connector is not None,
            "KV cache events with an EAGLE drafter": events and scheduler.num_hash_lookahead_tokens,
            "decode context parallelism": scheduler.dcp_world_size > 1,
            "fault tolerance": config.parallel_config.enable_fault_tolerance,
            "a watermark of free blocks": config.scheduler_config.watermark,
        }
    )


def event_groups(cache):
    """The groups of full attention. Only they have a row for each token that is cached."""
    groups = [n for n, layer in enumerate(cache.layers) if not (layer.window or layer.chunk)]
    refuse({"KV cache events with no group of full attention": not groups})
    try:
        cache.take_events()
    except kv.InvalidInputError:
        refuse({"KV cache events from a cache without events=True": True})
    return groups


def check_request(request):
    lora = request.lora_request
    refuse(
        {
            "prompt embeddings": request.prompt_embeds is not None,
            "streaming input": request.resumable,
            "a LoRA adapter that is reloaded in place": lora and lora.load_inplace,
        }
    )


def check_layout(config, cache, page_size):
    """The cache must have the layers and the pages that vLLM's worker will assume."""
    theirs = [(group.manager_config, group.block_size) for group in config.kv_cache_groups]
    ours = [(manager_config(layer), page_size) for layer in cache.layers]
    if ours != theirs:
        raise kv.UnsupportedError(
            "the cache needs a full, window or chunk layer like each of vLLM's KV cache groups, "
            f"and their block size: it has {ours}, and vLLM {theirs}"
        )
    if cache.page_size != page_size:
        raise kv.InvalidInputError(f"the cache's page_size is not {page_size}")
    needed = blocks_needed(cache, page_size)
    if config.kv_cache_tensors and config.num_blocks < needed:
        raise kv.InvalidInputError(
            f"the cache has {needed:,} blocks, but the worker only {config.num_blocks:,}"
        )


def manager_config(layer):
    """How vLLM describes a layer of the cache."""
    if not isinstance(layer, kv.Attention):
        return None
    if layer.window:
        manager, params = managers.SlidingWindowManager, {"sliding_window": layer.window}
    elif layer.chunk:
        manager = managers.ChunkedLocalAttentionManager
        params = {"attention_chunk_size": layer.chunk}
    else:
        manager, params = managers.FullAttentionManager, {}
    return ManagerConfig(manager, manager.Params(**params))
