"""The first token of a long prompt in a new process: from a store, or by computing it again."""

import hashlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import kvcache as kv
from benchmarks import attach
from benchmarks.harness import MissingPeer, Table, duration, peer, times
from kvcache import engine
from kvcache.cli.generate import DEFAULT_MODEL


def store():
    peer("redis"), peer("transformers")
    if not shutil.which("redis-server"):
        raise MissingPeer("redis-server")
    from tests.integration.servers import Server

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
        with tempfile.TemporaryDirectory() as folder, Server() as server:
            for name, place in ("folder", folder), ("Redis", server.url):
                command = [sys.executable, "-m", __name__, runner, place]
                cold, *warm = (json.loads(subprocess.check_output(command)) for _ in range(4))
                seconds = statistics.median(run["seconds"] for run in warm)
                same = all(run["logits"] == cold["logits"] for run in warm)
                both = duration(cold["seconds"]), duration(seconds)
                ratio = times(cold["seconds"] / seconds)
                table.add(runner, name, *both, ratio, "yes" if same else "**no**")
    return table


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
