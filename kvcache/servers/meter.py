"""Measure how much of a prompt a server reused: by its own count, or else by the time it took."""

import statistics

from kvcache.servers.client import Client
from kvcache.servers.dialects import Reply
from kvcache.servers.discovery import LLAMA_SERVER

COUNT, PREFILL_TIME, CLOCK = "the server's count", "the server's prefill time", "the clock"
_SAMPLES = 3
_LEAST_SAVING = 0.004  # seconds; a scheduler's whim can cost as much


class Meter:
    """Owns the `method` that suits this server, which is None if none does, and its baselines.

    Noise only ever adds time, so each baseline is the least of several samples.
    """

    def __init__(self, client: Client, size: int) -> None:
        self._size, self._empty, self._cold = size, 0.0, 0.0
        prompt = client.text(size)
        fresh = client.ask(prompt, tokens=1)
        self.method: str | None = COUNT
        if not _is_count_true(client, prompt, fresh):
            self.method = CLOCK if fresh.prefill_seconds is None else PREFILL_TIME
            self._take_baselines(client, fresh)
        self.can_run_cold = False
        """Whether a request can be made to miss the cache."""
        if self.method:
            client.ask(prompt := client.text(size), tokens=1)
            share = self.share(client.ask(prompt, tokens=1, cold=True), size)
            self.can_run_cold = share is not None and share < 0.5

    def share(self, reply: Reply, size: int) -> float | None:
        """The part of a prompt of `size` tokens that was reused. For `CLOCK`, ask for one token."""
        if self.method == COUNT:
            return None if reply.cached_tokens is None else min(reply.cached_tokens / size, 1)
        if self.method is None:
            return None
        whole = (self._cold - self._empty) * size / self._size
        return min(max(1 - (self._seconds(reply) - self._empty) / whole, 0), 1)

    def _seconds(self, reply: Reply) -> float:
        return reply.seconds if self.method == CLOCK else reply.prefill_seconds or reply.seconds

    def _take_baselines(self, client: Client, fresh: Reply) -> None:
        empty, cold = [], [self._seconds(fresh)]
        for _ in range(_SAMPLES):
            empty.append(self._seconds(client.ask(client.text(0), tokens=1)))
            cold.append(self._seconds(client.ask(client.text(self._size), tokens=1)))
        self._empty, self._cold = min(empty), min(cold)
        noise = statistics.median(empty) - self._empty
        # A long prompt also takes longer to send and to tokenize, which no cache saves.
        if self._cold - self._empty < max(_LEAST_SAVING, 4 * noise, self._empty / 2):
            self.method = None


def _is_count_true(client: Client, prompt: str, fresh: Reply) -> bool:
    """Some servers always say 0. A count is believed once it has told a hit from a miss."""
    if fresh.cached_tokens is None:
        return False
    if client.server.name == LLAMA_SERVER:
        return True
    quarter = client.size_of(fresh, [prompt]) / 4
    follow_ups = [prompt, fresh.text, client.text(8)], [prompt]
    return fresh.cached_tokens < quarter and any(
        (client.ask(*turns, tokens=1).cached_tokens or 0) > quarter for turns in follow_ups
    )
