"""Eviction on a public trace and on synthetic ones, and how long a replay takes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import MissingPeer, Table, duration, peer, times
from tests import workloads

POLICIES = ("lru", "adaptive", "optimal")
REPLAY = [sys.executable, "-m", "kvcache", "replay"]


def mooncake():
    if "MOONCAKE_TRACE" not in os.environ:
        raise MissingPeer("a trace, named by MOONCAKE_TRACE,")
    return os.environ["MOONCAKE_TRACE"]


def _hit_rates(trace, sizes):
    options = [f"--capacity={512 * blocks}" for blocks in sizes]
    options += [f"--eviction={policy}" for policy in POLICIES]
    runs = json.loads(subprocess.check_output([*REPLAY, trace, "--json", *options]))["runs"]
    rates = [run["hit_rate"] for run in runs]
    return {blocks: rates[3 * at : 3 * at + 3] for at, blocks in enumerate(sizes)}


def _hybrid(folder):
    (config := Path(folder, "config.json")).write_text('{"model_type": "qwen3_5_text"}')
    return f"--model={config}"


def checkpoints():
    table = Table(
        "Checkpoints on a public trace",
        "The share of prompt tokens that a hybrid model reuses on the [Mooncake trace](#eviction), "
        "with unlimited capacity. The time is one run of `kvcache replay`, over one with no "
        "`--model`.",
        ["`--checkpoints`", "reused", "time", "ratio"],
    )
    plain = [*REPLAY, mooncake(), "--json"]
    with tempfile.TemporaryDirectory() as folder:
        for count in (8, 64, 256, 1024):
            command = [*plain, _hybrid(folder), f"--checkpoints={count}"]
            started = time.perf_counter()
            (run,) = json.loads(subprocess.check_output(command))["runs"]
            ours, without = time.perf_counter() - started, measured(plain)[0]
            table.add(count, f"{run['hit_rate']:.1%}", duration(ours), times(ours / without))
    return table


def eviction():
    table = Table(
        "Eviction",
        "The share of prompt tokens reused on Moonshot AI's Mooncake conversation trace (FAST '25 "
        "release, Apache-2.0; 12,031 requests), by capacity in blocks of 512 tokens. Set "
        "`MOONCAKE_TRACE` to its path. An unlimited cache reuses 37.4%.",
        ["blocks", "LRU", "adaptive", "offline optimum"],
    )
    rates = _hit_rates(mooncake(), [1000 * 4**power for power in range(4)])
    for blocks, own in rates.items():
        table.add(blocks, *(f"{rate:.1%}" for rate in own))

    def draw(axes):
        for policy, marker, own in zip(
            POLICIES, "os^", zip(*rates.values(), strict=True), strict=True
        ):
            axes.plot(list(rates), [100 * rate for rate in own], marker=marker, label=policy)
        axes.set(xscale="log", xlabel="capacity, blocks of 512 tokens", ylim=(0, None))
        axes.set(ylabel="prompt tokens reused, %")
        axes.legend()

    table.draw = draw
    return table


def traffic():
    table = Table(
        "Eviction on other traffic",
        "The same for 1,000 blocks, on 4,000 synthetic requests of each kind in "
        "`tests/workloads.py`.",
        ["traffic", "LRU", "adaptive", "offline optimum"],
    )
    with tempfile.TemporaryDirectory() as folder:
        for kind in workloads.KINDS:
            trace = workloads.write(Path(folder, kind), workloads.prompts(kind, 4000))
            table.add(kind, *(f"{rate:.1%}" for rate in _hit_rates(trace, [1000])[1000]))
    return table


def measured(command):
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    peak, watched = 0, peer("psutil").Process(process.pid)
    while process.poll() is None:
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - started, peak


def replay():
    peer("kvcache_sim")
    trace = mooncake()
    table = Table(
        "Replay",
        "Whole commands on the Mooncake trace, beside the Python back end of `kvcache-simulator` "
        "with LRU at 4,000 blocks. The median of 5 runs in turns, and the peak resident size.",
        ["kvcache replay", "memory", "time", "over the simulator's"],
    )
    theirs = [sys.executable, "-m", "kvcache_sim", "run", "--trace", trace, "--block-size=512"]
    theirs += ["--backend=python", "--jobs=1", "--policies=lru"]
    theirs += ["--model=cohere-command-r-v01", "--budgets-gib=2500"]  # which is 4,000 blocks
    ours = {"unlimited": []}
    ours |= {f"{p}, 4,000 blocks": [f"--eviction={p}", "--capacity=2000k"] for p in POLICIES[:2]}
    commands = [theirs, *([*REPLAY, trace, *options] for options in ours.values())]
    rounds = [[measured(command) for command in commands] for _ in range(5)]
    (peers, _), *own = (
        (statistics.median(seconds for seconds, _ in runs), max(peak for _, peak in runs))
        for runs in zip(*rounds, strict=True)
    )
    for name, (seconds, peak) in zip(ours, own, strict=True):
        table.add(name, f"{peak >> 20} MiB", duration(seconds), times(seconds / peers))
    return table
