"""A router that knows its replicas' caches from their events alone."""

import gzip
import json

import kvcache as kv
from benchmarks.harness import Table
from benchmarks.traces import mooncake
from tests.mirror import Mirror

REPLICAS, BLOCK = 8, 512
MOST_AHEAD = 16  # requests that one replica may have had beyond the idlest


def routing(sizes=(500, 2000, 8000)) -> Table:
    table = Table(
        "Routing by events",
        f"The share of prompt tokens reused when the [Mooncake trace](#eviction) is spread over "
        f"{REPLICAS} caches with LRU. The router mirrors each from its events, and picks the "
        f"longest match among those that are at most {MOST_AHEAD} requests ahead of the idlest.",
        [f"blocks of {BLOCK} in each", "by events", "round-robin"],
    )
    path = mooncake()
    with (gzip.open if path.endswith(".gz") else open)(path, "rt") as lines:
        requests = [json.loads(line) for line in lines]
    for size in sizes:
        routed, in_turn = (_hit_rate(requests, size, by_events) for by_events in (True, False))
        table.add(size, f"{routed:.1%}", f"{in_turn:.1%}")
    return table


def _hit_rate(requests, size, by_events):
    """Each block of the trace is one token here, and one more stands for the prompt's last."""
    settings = {"tensors": False, "block_size": 1, "events": by_events}
    caches = [kv.Cache([kv.Attention(1, 8)], size, **settings) for _ in range(REPLICAS)]
    mirrors, served, reused = [Mirror(1) for _ in caches], [0] * REPLICAS, 0
    for request in requests:
        blocks = request["hash_ids"][:size]
        allowed = [n for n in range(REPLICAS) if served[n] <= min(served) + MOST_AHEAD]
        chosen = max(allowed, key=lambda n: (len(mirrors[n].match(blocks)), -served[n]))
        served[chosen] += 1
        with caches[chosen].begin([*blocks, 0]) as seq:
            reused += min(len(seq) * BLOCK, request["input_length"] - 1)
            if rest := blocks[len(seq) :]:
                caches[chosen].step({seq: rest}).commit()
        if by_events:  # else the mirrors stay empty, and the idlest is chosen
            mirrors[chosen].follow(caches[chosen])
    return reused / sum(request["input_length"] for request in requests)
