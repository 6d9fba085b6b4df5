"""One prompt's bookkeeping, beside vLLM's prefix manager."""

import itertools
import random

import kvcache as kv
from benchmarks.harness import Table, duration, in_turns, peer, times

LENGTH, CAPACITY, BLOCK = 10_000, 200_000, 16
FULL = kv.Attention(1, 8)


def _ours():
    cache = kv.Cache([FULL], CAPACITY, block_size=BLOCK, tensors=False)

    def serve(prompt):
        with cache.begin(prompt) as seq:
            for chunk in seq.chunks(LENGTH):
                cache.step({seq: chunk}).commit()
        return seq.reuse.length

    return serve


class Vllm:
    """vLLM's manager with a group for each layer, driven as its scheduler drives it."""

    def __init__(self, capacity, layers=(FULL,), block=BLOCK, retention=0):
        peer("vllm")
        from kvcache.conformance.adapters import vllm as v

        groups = [v.group(number, layer, block) for number, layer in enumerate(layers)]
        config = v.interface.KVCacheConfig(
            capacity // block + 1, [], groups, prefix_cache_retention_interval=retention
        )
        self._manager = v.core.KVCacheManager(config, 1 << 17, block, block)
        self._piece = max(block, 512)
        v.utils.init_none_hash(sha256 := v.hashing.get_hash_fn_by_name("sha256"))
        hasher, names = v.utils.get_request_block_hasher(block, sha256), itertools.count()
        sampling = v.sampling.SamplingParams(max_tokens=1 << 16)
        self._request = lambda prompt: v.requests.Request(
            str(next(names)), prompt, sampling, None, block_hasher=hasher
        )

    def admit(self, prompt):
        """A request whose prompt is computed, and how much of that was a hit."""
        request = self._request(prompt)
        self._manager.new_step_starts()
        blocks, hit, _ = self._manager.get_computed_blocks(request)
        assert self._manager.allocate_slots(request, len(prompt) - hit, hit, blocks)
        request.num_computed_tokens = len(prompt)
        return request, hit

    def serve(self, prompt):
        request, hit = self.admit(prompt)
        self._manager.free(request)
        return hit

    def converse(self, prompt, answer):
        """A whole request. Steps end on block edges, where states can be cached."""
        request, manager = self._request(prompt), self._manager
        manager.new_step_starts()
        blocks, hit, request.shared_prefix_boundary = manager.get_computed_blocks(request)
        done, found, total = hit, (hit, blocks), len(prompt) + len(answer)
        while done < total:
            end = len(prompt) if done < len(prompt) else total
            stop = min((done // self._piece + 1) * self._piece, end)
            request.append_output_token_ids(
                answer[request.num_tokens - len(prompt) : max(stop - len(prompt), 0)]
            )
            assert manager.allocate_slots(request, stop - done, *found) is not None
            request.num_computed_tokens, done, found = stop, stop, ()
            manager.new_step_starts()
        manager.free(request)
        return hit

    def decode(self, requests):
        self._manager.new_step_starts()
        for request in requests:
            request.append_output_token_ids(7)
            assert self._manager.allocate_slots(request, 1) is not None
            request.num_computed_tokens += 1


def prefixes() -> Table:
    table = Table(
        "A prompt's bookkeeping",
        "Hash, look up, allocate and free a Python list of 10,000 tokens, in a full pool of "
        "200,000, beside vLLM's `KVCacheManager` with SHA-256. kvcache hashes only as far as a "
        "place where cached prompts part, so the third row is the one in which it hashes "
        "nearly all.",
        ["prompt", "kvcache", "as fast as vLLM"],
    )
    tokens = random.Random(0).choices(range(100_000), k=LENGTH)
    for name, changed, hit in (
        ("cold", 0, 0),
        ("warm", None, 9984),
        ("warm but for its last 16 tokens", 9984, 9984),
    ):
        calls = []
        for serve in (_ours(), Vllm(CAPACITY).serve):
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
        ours, theirs = in_turns(*calls, seconds=2, least=20)
        table.add(name, duration(ours), times(theirs / ours))
    return table
