"""What a store saves a new process on a long prompt, and what it costs requests that share one."""

import contextlib
import hashlib
import json
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import kvcache as kv
from benchmarks import attach
from benchmarks.harness import MissingPeer, Table, duration, peer, times

TORCH_ENGINE = Path(__file__).parent.parent / "docs" / "torch_engine.py"
FULL, WINDOW = kv.Attention(2, 64), kv.Attention(2, 64, window=512)
MODELS = {
    "full": [FULL, FULL],
    "window": [WINDOW, FULL],
    "hybrid": [kv.Recurrent({"state": (64, 64)}), FULL],
}


def store():
    peer("transformers")
    table = Table(
        "A store",
        "The first token of a 4,096-token prompt on SmolLM2-135M-Instruct through `attach`, each "
        "time in a new process that has answered one short prompt. One run computes and stores "
        "the prompt, and 3 find it. The folder is in the system's page cache, and Redis is on "
        "loopback. The logits of 8 tokens are compared.",
        ["store", "computed", "stored", "sooner", "same bits"],
    )
    with tempfile.TemporaryDirectory() as folder, _redis_server() as server:
        for name, place in ("folder", folder), ("Redis", server.url):
            command = [sys.executable, "-m", __name__, place]
            cold, *warm = (json.loads(subprocess.check_output(command)) for _ in range(4))
            seconds = statistics.median(run["seconds"] for run in warm)
            same = all(run["logits"] == cold["logits"] for run in warm)
            both = duration(cold["seconds"]), duration(seconds)
            table.add(name, *both, times(cold["seconds"] / seconds), "yes" if same else "**no**")
    return table


def document(length=32_000, requests=100, runs=7, clock=time.perf_counter):
    table = Table(
        "Requests on a stored document",
        f"{requests} requests, each of a shared document of {length:,} tokens and 32 of its own, "
        "and then a `flush`. The models have two layers, and nothing is computed, so this is the "
        "cache's cost alone. The document is in memory and in the store. The time is for one "
        f"request with no store, and the ratios are over that, in {runs} runs.",
        ["model", "no store", "folder", "Redis"],
    )
    for name, layers in MODELS.items():
        samples = []
        for _ in range(runs):
            with tempfile.TemporaryDirectory() as folder, _redis_server() as server:
                places = None, folder, server.url
                samples.append([_requests(layers, length, requests, p, clock) for p in places])
        bare, *stored = np.median(samples, axis=0)
        table.add(name, duration(bare), *(times(each / bare) for each in stored))
    return table


def _requests(layers, length, count, place, clock):
    """The seconds that each takes."""
    rng = np.random.default_rng(0)
    shared = rng.integers(50_000, size=length).tolist()
    prompts = [shared + rng.integers(50_000, size=32).tolist() for _ in range(count + 2)]
    with kv.Cache(layers, length + 64 * len(prompts), model_id="toy", store=place) as cache:

        def serve(some):
            reuses = [_compute(cache, prompt) for prompt in some]
            cache.flush()
            return reuses[-1]

        serve(prompts[:2])  # the second leaves a checkpoint at the document's end
        started = clock()
        reuse = serve(prompts[2:])
        seconds = clock() - started
        assert reuse.length >= length
        assert not cache.stats().store_errors
    return seconds / count


def transfer(runs=21, clock=time.perf_counter):
    table = Table(
        "A store through a transfer",
        "`begin` of a 4,096-token prompt from a folder, with the cache's own tensors, and the time "
        "over that with an engine's: NumPy arrays, or those of `docs/torch_engine.py` on the CPU. "
        "The layers are SmolLM2-135M's, and then the same with every second one a window of 512 "
        "or LFM2's convolution.",
        ["model", "own tensors", "NumPy", "PyTorch"],
    )
    full, prompt = kv.Attention(3, 64), np.random.default_rng(0).integers(50_000, size=4096)
    others = full, kv.Attention(3, 64, window=512), kv.Recurrent({"conv": (576, 3)})
    for name, other in zip(MODELS, others, strict=True):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            new = partial(kv.Cache, [other, full] * 15, 16_384, model_id="toy", store=folder)
            caches = new(), _NumPyEngine(new).cache, _torch_cache(new)
            for cache in caches:
                stack.enter_context(cache)
            _compute(caches[0], prompt)
            caches[0].flush()
            samples = [[_begin(each, prompt, clock) for each in caches] for _ in range(runs + 2)]
        own, *engines = np.median(samples[2:], axis=0)
        table.add(name, duration(own), *(times(each / own) for each in engines))
    return table


def _begin(cache, prompt, clock):
    cache.clear()
    started = clock()
    seq = cache.begin(prompt)
    seconds = clock() - started
    assert seq.reuse.from_store == len(prompt) - 1
    seq.release(keep=False)
    return seconds


class _NumPyEngine:
    def __init__(self, new_cache):
        self.cache = cache = new_cache(tensors="external", page_size=16, transfer=self)
        self.arrays = {}
        for pool in cache.stats().pools:
            shape = (pool.size, 576, 3) if pool.kind == "recurrent" else (2, pool.size, 3, 64)
            self.arrays |= {number: np.zeros(shape, np.float16) for number in pool.layers}

    def read(self, layer, cells):
        return tuple(self.arrays[layer].view(np.uint8)[:, cells])

    def write(self, layer, cells, k, v):
        keys, values = self.arrays[layer].view(np.uint8)
        keys[cells], values[cells] = k, v

    def read_state(self, layer, slot):
        return {"conv": self.arrays[layer][slot].astype(np.float32)}

    def write_state(self, layer, slot, state):
        self.arrays[layer][slot] = state["conv"]


def _torch_cache(new_cache):
    """The worked engine's tensors and transfer, without any weights."""
    torch, worked = peer("torch"), runpy.run_path(str(TORCH_ENGINE))
    parts = SimpleNamespace(newest_pass=None)
    cache = new_cache(tensors="external", page_size=16, transfer=worked["Transfer"](parts))
    config = SimpleNamespace(model_type="llama")
    model = SimpleNamespace(config=config, dtype=torch.float16, device="cpu")
    parts.worker = SimpleNamespace(model=worked["PagedModel"](model, cache))
    return cache


def _compute(cache, prompt):
    """A request that writes every layer, and does no arithmetic."""
    with cache.begin(prompt) as seq:
        for chunk in seq.chunks():
            with cache.step({seq: chunk}) as step:
                for number, layer in enumerate(cache.layers):
                    if isinstance(layer, kv.Attention):
                        shape = 2, len(chunk), layer.kv_heads, layer.head_dim
                        step.write(number, *np.ones(shape, "f4"))
                    else:
                        for state in step.state(number, seq).values():
                            state += 1
    return seq.reuse


def _redis_server():
    peer("redis")
    if not shutil.which("redis-server"):
        raise MissingPeer("redis-server")
    from tests.integration.servers import Server

    return Server()


def _first_token(place):
    model = attach.smollm()
    with kv.hf.attach(model, store=place):
        attach.generate(model, attach.prompt(20), 2)
        seconds, _, out = attach.generate(model, attach.prompt(4096), 8, output_logits=True)
    return seconds, [each.numpy() for each in out.logits]


if __name__ == "__main__":
    seconds, logits = _first_token(sys.argv[1])
    digest = hashlib.sha256(b"".join(each.tobytes() for each in logits)).hexdigest()
    print(json.dumps({"seconds": seconds, "logits": digest}))
