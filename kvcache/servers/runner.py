"""Run probes, and keep what each has shown. The evidence is weighed elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvcache.servers.agenda import Probe
from kvcache.servers.agreement import Difference, compare_warm
from kvcache.servers.client import SHORT_ANSWER, Client
from kvcache.servers.connection import BadReply, OverBudget, Unreachable
from kvcache.servers.dialects import Reply
from kvcache.servers.meter import Meter, Try

_ATTEMPTS = 3
_MOST_SERVER_ERRORS = 6  # with no answer between them


@dataclass
class Run:
    """A probe, and what it has shown so far. Each try and each trial has a new prompt."""

    probe: Probe
    meter: Meter
    tries: list[Try] = field(default_factory=list)
    trials: list[list[Difference]] = field(default_factory=list)
    """Of each trial, how its warm replies differed from its cold ones."""

    @property
    def hits(self) -> int:
        return sum(map(self.meter.is_hit, self.tries))

    @property
    def misses(self) -> int:
        return sum(map(self.meter.is_miss, self.tries))

    @property
    def tally(self) -> str:
        return f"{self.hits} of {self.hits + self.misses} tries"

    @property
    def typical(self) -> tuple[int, int | None]:
        """The prompt's tokens and the reused ones, in the median try."""
        known = [each for each in self.tries if self.meter.share(each) is not None]
        if not known:
            return self.tries[0].reply.size, None
        median = sorted(known, key=lambda each: self.meter.share(each) or 0)[(len(known) - 1) // 2]
        reply, share = median.reply, self.meter.share(median) or 0
        if self.meter.is_counted:
            return reply.size, min(reply.cached_tokens or 0, reply.size)
        return reply.size, min(round(round(share, 1) * reply.size), reply.size)


class Runner:
    """Owns the `runs`, and knows what could not be done."""

    def __init__(self, client: Client) -> None:
        self.client, self.meter = client, Meter(client)
        self.runs: dict[str, Run] = {}
        self.can_run_cold = False
        """Whether a request for a cached prompt was seen to miss when it was told to."""
        self.failure: Exception | None = None
        """What ended the examination early."""
        self.obstacles: dict[str, str] = {}
        """Why each step that did not end did not."""

    def run_of(self, probe: Probe) -> Run:
        return self.runs.setdefault(probe.name, Run(probe, self.meter))

    def attempt(self, name: str, step: Callable[[], object]) -> None:
        """A step goes on from what the runs hold, so after an error it can be called again."""
        cause = self.failure
        for _ in range(_ATTEMPTS):
            if self.failure:
                break
            try:
                step()
                self.obstacles.pop(name, None)
                return
            except BadReply as error:
                cause = error
                if self.client.server_errors >= _MOST_SERVER_ERRORS:  # a proxy answers for it
                    cause = self.failure = Unreachable(f"the server has stopped working: {error}")
            except (OverBudget, Unreachable) as error:
                cause = self.failure = error
        self.obstacles[name] = str(cause)

    def measure(self, run: Run) -> None:
        """One more try at reuse, with the shortest answers and no cold run."""
        warm = self._call(run.probe, default_tokens=1, with_cold=False)[0][1]
        run.tries.append(self.meter.observe(warm, run.probe.is_raw))

    def compare(self, run: Run) -> None:
        """One more trial of the output. It is a try at reuse too, where that takes no baseline."""
        pairs = self._call(run.probe, SHORT_ANSWER, with_cold=self.can_run_cold)
        run.tries.append(Try(pairs[0][1]))
        characters = self.client.text.characters_per_token
        if trial := [compare_warm(cold, warm, characters) for cold, warm in pairs if cold]:
            run.trials.append(trial)

    def learn_to_run_cold(self, size: int) -> None:
        """Ask the server to ignore its cache, or else displace the prompt, and see if it misses."""
        client = self.client
        for displaces in (False, True) if client.server.main.cold_fields else (True,):
            client.displaces = displaces
            client.ask(prompt := client.text(size), tokens=1)
            tries = (self.meter.observe(client.ask(prompt, tokens=1, cold=True)) for _ in range(2))
            if all(map(self.meter.is_miss, tries)):
                self.can_run_cold = True
                return
        client.displaces = False

    def _call(
        self, probe: Probe, default_tokens: int, with_cold: bool
    ) -> list[tuple[Reply | None, Reply]]:
        def ask(*turns: str, tokens: int = default_tokens, **more: Any) -> Reply | None:
            if more.get("cold") and not with_cold:
                return None
            return self.client.ask(*turns, tokens=tokens, raw=probe.is_raw, **more)

        return probe.function(ask, self.client.text, *probe.arguments)
