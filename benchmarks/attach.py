"""A transformers model on this cache, beside the same model on its stock `DynamicCache`."""

import copy
import ctypes
import gc
import statistics
import time
import unittest.mock

import numpy as np

import kvcache as kv
from benchmarks.harness import Table, duration, peer, times
from kvcache._util.memory import describe
from kvcache.cli.generate import DEFAULT_MODEL

LONG, SHORT = 4096, 128
PAIRS = 30


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def smollm():
    transformers = peer("transformers")
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(
        DEFAULT_MODEL, dtype=peer("torch").float32
    )


def prompt(length):
    return peer("torch").from_numpy(
        np.random.default_rng(length).integers(100, 49_000, (1, length))
    )


def generate(model, ids, count, **options):
    """The time to the first token, the times between the others, and the output."""
    clock, started = Clock(), time.perf_counter()
    sizes = {"min_new_tokens": count, "max_new_tokens": count}
    out = model.generate(ids, streamer=clock, return_dict_in_generate=True, **sizes, **options)
    return clock.times[1] - started, np.diff(clock.times[1:]).tolist(), out


def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return peer("psutil").Process().memory_info().rss


def attach():
    stock, ours = smollm(), smollm()
    table = Table(
        "transformers",
        "SmolLM2-135M-Instruct in float32 through `generate`, on all cores, beside stock SDPA with "
        f"`DynamicCache`. A token's time is from {PAIRS} pairs of short turns, and a first token's "
        "from 3 runs. Stock recomputes a resent prompt, and `attach` hashes all the weights for "
        "it. Memory is the fall in the resident size when the cache is freed.",
        ["work", "format", "stock", "attached", "ratio"],
    )
    for name in "f16", "q8_0":
        with kv.hf.attach(ours, k=name, v=name) as cache:
            for model in stock, ours:
                generate(model, prompt(600), 3)  # compiles, and touches the weights
            if name == "f16":
                _first_tokens(table, name, stock, ours, cache)
            for length in LONG, SHORT:
                _decode(table, name, stock, ours, prompt(length))
    _memory(table, stock, ours)
    table.rows.sort(key=lambda row: row[0])
    return table


def _first_tokens(table, name, stock, ours, cache):
    runs = []
    for _ in range(3):
        cache.clear()
        runs.append([generate(model, prompt(LONG), 1)[0] for model in (stock, ours, ours)])
    theirs, cold, warm = map(statistics.median, zip(*runs, strict=True))
    for work, own, ratio in (
        ("first token of 4,096, cold: time", cold, times(cold / theirs)),
        ("first token of 4,096, resent: speed", warm, times(theirs / warm)),
    ):
        table.add(work, name, duration(theirs), duration(own), ratio)


def _decode(table, name, stock, ours, ids):
    filled, theirs, own = generate(stock, ids[:, :-1], 1)[2].cache, [], []
    for _ in range(PAIRS):  # short turns, since a shared machine's speed drifts within seconds
        theirs.append(statistics.median(generate(stock, ids, 4, cache=copy.deepcopy(filled))[1]))
        own.append(statistics.median(generate(ours, ids, 4)[1]))
    slower = statistics.median(np.divide(own, theirs))
    theirs, own = statistics.median(theirs), statistics.median(own)
    if ids.shape[1] == LONG:
        work, ratio = "decode at 4,096: speed", times(1 / slower)
    else:
        work, ratio = "decode at 128: time", times(slower)
    table.add(work, name, duration(theirs), duration(own), ratio)


def _memory(table, stock, ours):
    held = generate(stock, prompt(LONG), 1)
    theirs = resident()
    del held
    theirs -= resident()
    with kv.hf.attach(ours, k="q8_0", v="q8_0") as cache:
        generate(ours, prompt(LONG), 1)
        own = resident()
    del cache
    own -= resident()
    ratio = times(own / theirs)
    table.add("memory after 4,096", "q8_0", describe(theirs), describe(own), ratio)


def cuts():
    torch, transformers = peer("torch"), peer("transformers")
    table = Table(
        "What checkpoints cost a prompt",
        "The first token of a cold chat of 2,000 tokens and five messages through `attach`, on "
        "all cores, over that with `checkpoints=0`, in 7 pairs of runs. The models have random "
        "weights, and 8 layers of the shapes of Qwen3.5-0.8B and Gemma 3 1B.",
        ["model", "passes", "with no checkpoints", "time", "ratio"],
    )
    common = {"num_hidden_layers": 8, "vocab_size": 49_152, "head_dim": 256, "eos_token_id": 2}
    sizes = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    for name, kind, shape, own in (
        ("hybrid", "qwen3_5_text", (1024, 3584, 8, 2), {"linear_num_value_heads": 16}),
        ("window", "gemma3_text", (1152, 6912, 4, 1), {"sliding_window": 512}),
    ):
        config = transformers.AutoConfig.for_model(
            kind, **common, **own, **dict(zip(sizes, shape, strict=True))
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        twin, ids = copy.deepcopy(model), prompt(2000)
        ids[0, [300, 900, 1400, 1800, 1994]] = 2  # the ends of five messages
        with kv.hf.attach(model) as cache, kv.hf.attach(twin, checkpoints=0) as bare:
            pairs = [(_cold(model, cache, ids), _cold(twin, bare, ids)) for _ in range(8)][1:]
        (_, passes), (_, fewest) = pairs[0]
        seconds = statistics.median(ours for (ours, _), _ in pairs)
        ratio = statistics.median(ours / plain for (ours, _), (plain, _) in pairs)
        table.add(name, passes, fewest, duration(seconds), times(ratio))
    return table


def _cold(model, cache, ids):
    """The time to the first token, and the passes through the model."""
    cache.clear()
    with unittest.mock.patch.object(cache, "step", wraps=cache.step) as step:
        return generate(model, ids, 1)[0], step.call_count
