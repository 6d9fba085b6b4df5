"""100,000 mixed requests through a small cache that is often full."""

import collections
import random

import numpy as np

import kvcache as kv
from benchmarks.harness import Table, peer

REQUESTS, MOST_LIVE = 100_000, 6
ROPE = kv.Rope()
ATTENTION = [kv.Attention(1, 32, rope=ROPE), kv.Attention(1, 32, window=16, rope=ROPE)]
HYBRID = [*ATTENTION, kv.Recurrent({"state": (8, 8)})]


class Server:
    """New chats, next turns, resends, forks, drafts, edits and aborts, a few at a time."""

    def __init__(self) -> None:
        self.cache = kv.Cache(
            HYBRID,
            512,
            k="q8_0",
            sequences=MOST_LIVE + 2,  # and a new request, and its fork
            checkpoints=MOST_LIVE + 2,
            checkpoint_interval=32,
            max_batch=48,
            rewind=4,
        )
        self.random = random.Random(0)
        self.recent = collections.deque([[n] * 24 for n in range(3)], maxlen=12)
        self.live = collections.deque()
        self.refusals = 0

    def request(self) -> None:
        choose = self.random
        base = choose.choice(self.recent)
        prompt = base[: choose.choice([0, 24, len(base), len(base)])][:150]
        prompt += choose.choices(range(50_000), k=choose.choice([0, 3, 40]))
        seq = self.cache.begin(prompt, salt=choose.choice([None, None, None, "tenant"]))
        self.live.append(seq)
        try:
            for chunk in seq.chunks():
                self._step({seq: chunk})
            if choose.random() < 0.1:
                self.live.append(seq.fork())
            self._step({each: [choose.randrange(9)] for each in self.live}, choose.random() < 0.05)
            self._meddle(seq)
        except (kv.CacheFullError, kv.RewindError, kv.UnsupportedError):
            self.refusals += 1
            self.live.pop().release(keep=False)
        self.recent.append(seq.tokens.tolist())
        while len(self.live) > choose.randint(2, MOST_LIVE):
            self.live.popleft().release()

    def _meddle(self, seq) -> None:
        chance = self.random.random()
        if chance < 0.1:
            seq.checkpoint()
            self._step({seq: [1, 2, 3, 4]})
            seq.truncate(len(seq) - self.random.choice([2, 4]))
        elif chance < 0.15:
            seq.remove(2, 6)
            seq.shift(6, None, -4)

    def _step(self, batch, abort=False) -> None:
        with self.cache.step(batch) as step:
            rows = np.ones((len(step.tokens), 1, 32), np.float32)
            for number, layer in enumerate(self.cache.layers):
                if isinstance(layer, kv.Attention):
                    step.write(number, rows, rows)
                else:
                    for seq in batch:
                        step.state(number, seq)["state"][...] += 1
            if abort:
                step.abort()


def soak() -> Table:
    psutil = peer("psutil")
    table = Table(
        "Soak",
        f"{REQUESTS:,} requests on full, window and recurrent layers in 512 cells: new chats, next "
        "turns, resends, forks, drafts, edits and aborts, with a `check()` after every 1,000. Some "
        "ask for more room than there is, or for an edit or a rewind that a state cannot follow. "
        "Memory is the resident size.",
        ["refused", "tokens reused", "cells in use at the end", "growth after the first 10,000"],
    )
    server, resident = Server(), []
    for _ in range(REQUESTS // 1000):
        for _ in range(1000):
            server.request()
        server.cache.check()
        resident.append(psutil.Process().memory_info().rss / 2**20)
    for seq in server.live:
        seq.release()
    server.cache.check()
    stats, growth = server.cache.stats(), f"{resident[-1] - resident[9]:+.2f} MiB"
    table.add(server.refusals, stats.reused_tokens, sum(pool.used for pool in stats.pools), growth)
    return table
