"""What a store saves a new process on a long prompt, and what it costs requests that share one."""

import hashlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import kvcache as kv
from benchmarks import attach
from benchmarks.harness import MissingPeer, Table, duration, peer, times
from kvcache import engine
from kvcache.cli.generate import DEFAULT_MODEL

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
        "The first token of a 4,096-token prompt on SmolLM2-135M-Instruct with an f16 cache. "
        "Each run is a new process, timed from the request, once the model is loaded and has "
        "answered another short prompt. One run computes and stores the prompt, and the figure "
        "beside it is the median of 3 that find it. The folder is in the system's page cache, and "
        "Redis is on loopback. The logits of 8 tokens are compared.",
        ["engine", "store", "computed", "stored", "sooner", "same bits"],
    )
    for runner in "kvcache.engine", "transformers":
        with tempfile.TemporaryDirectory() as folder, _redis_server() as server:
            for name, place in ("folder", folder), ("Redis", server.url):
                command = [sys.executable, "-m", __name__, runner, place]
                cold, *warm = (json.loads(subprocess.check_output(command)) for _ in range(4))
                seconds = statistics.median(run["seconds"] for run in warm)
                same = all(run["logits"] == cold["logits"] for run in warm)
                both = duration(cold["seconds"]), duration(seconds)
                ratio = times(cold["seconds"] / seconds)
                table.add(runner, name, *both, ratio, "yes" if same else "**no**")
    return table


def document(lengths=(32_000, 128_000), requests=100, runs=3, clock=time.perf_counter):
    table = Table(
        "Requests on a stored document",
        f"{requests} requests, each of a shared document and 32 tokens of its own, and then a "
        "`flush`. The models have two layers, with 2 heads of 64 in f16 and a window of 512, and "
        "nothing is computed, so this is the cache's cost alone. The document is in memory and in "
        f"the store. Each figure is for one request, and is the median of {runs} runs.",
        ["model", "document", "no store", "folder", "ratio", "Redis", "ratio"],
    )
    for length in lengths:
        for name, layers in MODELS.items():
            samples = []
            for _ in range(runs):
                with tempfile.TemporaryDirectory() as folder, _redis_server() as server:
                    places = None, folder, server.url
                    samples.append([_requests(layers, length, requests, p, clock) for p in places])
            bare, *stored = np.median(samples, axis=0)
            cells = (cell for each in stored for cell in (duration(each), times(each / bare)))
            table.add(name, f"{length:,}", duration(bare), *cells)
    return table


def _requests(layers, length, count, place, clock):
    """The seconds that each takes."""
    rng = np.random.default_rng(0)
    shared = rng.integers(50_000, size=length).tolist()
    prompts = [shared + rng.integers(50_000, size=32).tolist() for _ in range(count + 2)]
    with kv.Cache(layers, length + 64 * len(prompts), model_id="toy", store=place) as cache:

        def serve(some):
            for prompt in some:
                with cache.begin(prompt) as seq:
                    for chunk in seq.chunks():
                        with cache.step({seq: chunk}) as step:
                            for number, layer in enumerate(layers):
                                if isinstance(layer, kv.Attention):
                                    step.write(number, *np.ones((2, len(chunk), 2, 64), "f4"))
                                else:
                                    step.state(number, seq)["state"] += 1
            cache.flush()
            return seq.reuse

        serve(prompts[:2])  # the second leaves a checkpoint at the document's end
        started = clock()
        reuse = serve(prompts[2:])
        seconds = clock() - started
        assert reuse.length >= length
        assert not cache.stats().store_errors
    return seconds / count


def _redis_server():
    peer("redis")
    if not shutil.which("redis-server"):
        raise MissingPeer("redis-server")
    from tests.integration.servers import Server

    return Server()


def _with_transformers(place):
    model = attach.smollm()
    with kv.hf.attach(model, store=place):
        attach.generate(model, attach.prompt(20), 2)
        seconds, _, out = attach.generate(model, attach.prompt(4096), 8, output_logits=True)
    return seconds, [each.numpy() for each in out.logits]


def _with_the_engine(place):
    model, _ = engine.load(DEFAULT_MODEL)
    with kv.Cache(model.layers, 8192, model_id=DEFAULT_MODEL, store=place) as cache:
        with cache.begin(range(20)) as seq:
            model.prefill(cache, seq)
        prompt, started = (
            [100 + index * 7919 % 40_000 for index in range(4096)],
            time.perf_counter(),
        )
        with cache.begin(prompt) as seq:
            logits = [model.prefill(cache, seq)]
            seconds = time.perf_counter() - started
            for _ in range(7):
                logits.append(model.forward(cache, {seq: [logits[-1].argmax()]})[0])
    return seconds, logits


if __name__ == "__main__":
    run = _with_transformers if sys.argv[1] == "transformers" else _with_the_engine
    seconds, logits = run(sys.argv[2])
    digest = hashlib.sha256(b"".join(each.tobytes() for each in logits)).hexdigest()
    print(json.dumps({"seconds": seconds, "logits": digest}))
