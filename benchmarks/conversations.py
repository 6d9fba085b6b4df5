"""Reuse on chat and agent traffic, beside vLLM's prefix manager with the same memory."""

import itertools
from typing import NamedTuple

import kvcache as kv
from benchmarks.harness import Table
from benchmarks.prefixes import Vllm
from tests import conversations as traffic

CAPACITY, REQUESTS, SEEDS = 262_144, 300, (101, 102)
FULL = kv.Attention(1, 8)


class Model(NamedTuple):
    """`others` stand beside each full layer. vLLM pads a block of rows to the size of a state."""

    other: kv.Attention | kv.Recurrent
    others: int
    block: int


MODELS = {
    "hybrid": Model(kv.Recurrent({"state": (4,)}), others=3, block=544),
    "window": Model(kv.Attention(1, 8, window=1024), others=5, block=16),
}


def _theirs(model, bounded_pool, requests, retention):
    rows = bounded_pool.size * (model.block if bounded_pool.kind == "recurrent" else 1)
    layers = [FULL, *[model.other] * model.others]
    vllm = Vllm(CAPACITY + model.others * rows, layers, model.block, retention)
    return sum(itertools.starmap(vllm.converse, requests))


def conversations() -> Table:
    table = Table(
        "Reuse on conversations",
        f"Six users, and {len(SEEDS)} runs of {REQUESTS} synthetic requests of each kind in "
        "`tests/conversations.py`. Each cell is the share reused of what an unlimited cache with "
        f"full attention reuses. kvcache has its default settings and a capacity of {CAPACITY:,}, "
        "and vLLM's `KVCacheManager` has the same bytes. The hybrid model has three recurrent "
        "layers for each full one, with states as large as 544 rows, and the window model five "
        "windows of 1,024. vLLM's two figures are with its default retention, and keeping every "
        "block.",
        ["traffic", *(f"{m}: {c}" for m in MODELS for c in ("kvcache", "vLLM"))],
    )
    for name, mix in traffic.KINDS.items():
        totals, possible = [0] * 6, 0
        for seed in SEEDS:
            requests, reused = traffic.requests(mix, REQUESTS, seed), []
            possible += traffic.run(kv.Cache([FULL], 1 << 23, tensors=False), requests)[0]
            for model in MODELS.values():
                cache = kv.Cache([FULL, model.other], CAPACITY, tensors=False)
                reused.append(traffic.run(cache, requests)[0])
                pool = cache.stats().pools[1]
                reused += [_theirs(model, pool, requests, retention) for retention in (0, None)]
            totals = [total + more for total, more in zip(totals, reused, strict=True)]
        shares = [f"{total / possible:.1%}" for total in totals]
        table.add(name, shares[0], ", ".join(shares[1:3]), shares[3], ", ".join(shares[4:]))
    return table
