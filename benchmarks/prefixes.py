"""One prompt's bookkeeping, beside vLLM's prefix manager."""

import itertools
import random

import kvcache as kv
from benchmarks.harness import Table, against, duration, in_turns, peer

LENGTH, CAPACITY, BLOCK = 10_000, 200_000, 16


def _ours():
    cache = kv.Cache([kv.Attention(1, 8)], CAPACITY, block_size=BLOCK, tensors=False)

    def serve(prompt):
        with cache.begin(prompt) as seq:
            for chunk in seq.chunks(LENGTH):
                cache.step({seq: chunk}).commit()
        return seq.reuse.length

    return serve


def _vllm():
    peer("vllm")
    from kvcache.conformance.adapters import vllm as v

    groups = [v.group(0, kv.Attention(1, 8), BLOCK)]
    config = v.interface.KVCacheConfig(
        CAPACITY // BLOCK + 1, [], groups, prefix_cache_retention_interval=0
    )
    manager = v.core.KVCacheManager(config, 2 * LENGTH, BLOCK, BLOCK)
    v.utils.init_none_hash(sha256 := v.hashing.get_hash_fn_by_name("sha256"))
    hasher, names = v.utils.get_request_block_hasher(BLOCK, sha256), itertools.count()
    sampling = v.sampling.SamplingParams(max_tokens=1)

    def serve(prompt):
        request = v.requests.Request(str(next(names)), prompt, sampling, None, block_hasher=hasher)
        manager.new_step_starts()
        blocks, hit, _ = manager.get_computed_blocks(request)
        assert manager.allocate_slots(request, len(prompt) - hit, hit, blocks)
        request.num_computed_tokens = len(prompt)
        manager.free(request)
        return hit

    return serve


def prefixes() -> Table:
    table = Table(
        "A prompt's bookkeeping",
        "Hash, look up, allocate and free a Python list of 10,000 tokens, in a full pool of "
        "200,000, beside vLLM's `KVCacheManager` with SHA-256. kvcache hashes only as far as the "
        "last place where cached prompts part, so the third row is the one in which it hashes "
        "nearly all.",
        ["prompt", "kvcache", "vLLM", "ratio", "target"],
    )
    tokens = random.Random(0).choices(range(100_000), k=LENGTH)
    for name, changed, hit in (
        ("cold", 0, 0),
        ("warm", None, 9984),
        ("warm but for its last 16 tokens", 9984, 9984),
    ):
        calls = []
        for serve in (_ours(), _vllm()):
            fresh = itertools.count(100_000)
            for _ in range(CAPACITY // LENGTH + 2):
                serve([next(fresh), *tokens[1:]])

            def request(serve=serve, fresh=fresh, prompt=list(tokens), changed=changed):  # noqa: B006
                if changed is not None:
                    prompt[changed] = next(fresh)
                return serve(prompt)

            request()
            assert request() // BLOCK * BLOCK == hit
            calls.append(request)
        ours, theirs = in_turns(*calls, seconds=2)
        table.add(name, duration(ours), duration(theirs), *against(theirs / ours, 2.5))
    return table
