"""Synthetic traffic of several kinds, as lists of block ids."""

import heapq
import itertools
import json
from random import Random


class Traffic:
    def __init__(self, seed=0):
        self.random, self._ids = Random(seed), itertools.count(1)

    def new(self, mean):
        return [next(self._ids) for _ in range(1 + int(self.random.expovariate(1 / mean)))]

    def chats(self, gap=200, loyal=0.8):
        """Most people ask once. Whoever has come back is likely to come back again."""
        waiting, random = [], self.random
        for now in itertools.count():
            past = heapq.heappop(waiting)[1] if waiting and waiting[0][0] <= now else None
            prompt = past + self.new(2) if past else [0, *self.new(12)]
            if random.random() < (loyal if past else 0.25):
                heapq.heappush(waiting, (now + gap * random.lognormvariate(0, 0.8), prompt[:-1]))
            yield prompt

    def agents(self):
        return self.chats(gap=10, loyal=0.95)

    def documents(self):
        """Questions on documents whose popularity follows Zipf's law."""
        shelf = [self.new(20) for _ in range(1000)]
        weights = list(itertools.accumulate(1 / rank for rank in range(1, 1001)))
        while True:
            yield self.random.choices(shelf, cum_weights=weights)[0] + self.new(1)

    def recent(self):
        """Any part of a recent prompt comes again: the traffic that suits LRU best."""
        seen = [self.new(15)]
        while True:
            base = seen[-min(1 + int(self.random.expovariate(1 / 60)), len(seen))]
            kept = base[: self.random.randint(0, len(base))] if self.random.random() < 0.7 else []
            seen.append(kept + self.new(10))
            yield seen[-1]

    def loop(self):
        return itertools.cycle([self.new(15) for _ in range(300)])

    def changing(self):
        for phase in itertools.cycle([self.chats, self.agents, self.documents, self.recent]):
            yield from itertools.islice(phase(), 1000)


KINDS = ("chats", "agents", "documents", "recent", "loop", "changing")


def prompts(kind, count, seed=0):
    return list(itertools.islice(getattr(Traffic(seed), kind)(), count))


def write(path, requests):
    """As Mooncake has them, with each last block half full."""
    lines = ({"input_length": 512 * len(ids) - 256, "hash_ids": ids} for ids in requests)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
