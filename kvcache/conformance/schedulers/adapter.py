"""What the oracle needs from a scheduler under test."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from kvcache.conformance.adapter import Setup
from kvcache.conformance.schedulers.oracle import Oracle

OPTIONS = ("salt", "adapter", "media", "priority", "stop_token")
OPERATIONS = ("cancel", "delay", "fail", "reload_weights")
VIEWS = ("used", "audit")


class SchedulerAdapter:
    """Subclass this for a whole engine. `submit` and `tick` are needed.

    The engine's own scheduler decides everything. Where it would use its model or its device, the
    adapter calls the `oracle`. A new adapter is made for each example.

    In a finding's script, `("delay", stream, ticks)` makes a stream's work take so long unless it
    is waited for, `("fail", stream)` makes its next work fail, and `("drain",)` ticks until all
    requests have ended.
    """

    setups: ClassVar[Sequence[Setup]] = ()
    """The ways to build the engine, the simplest first."""
    streams: ClassVar[Sequence[str]] = ("compute",)
    """The names of the queues that work is launched on."""
    may_fail: ClassVar[Sequence[str]] = ()
    """The streams on which the engine is meant to survive a failure."""
    not_driven: ClassVar[Sequence[str]] = ()
    """Parts of the engine that the adapter replaces or leaves out, for the report."""
    examples: ClassVar[int] = 600
    """How many examples a run has by default."""
    timeout: ClassVar[float] = 30.0
    """The seconds after which a run of ticks counts as a hang."""
    engine: ClassVar[str] = ""
    """The engine's name and version, for the report."""

    def __init__(self, setup: Setup, oracle: Oracle) -> None:
        self.setup, self.oracle = setup, oracle

    submit: Callable[..., None]
    """`submit(request, prompt, max_tokens)` queues a request, or raises `Refused`.

    Requests are numbers that are never used twice. With its answer, a request has at most 2/3 of
    `capacity` tokens. Also name any of `OPTIONS` that the engine knows, each with a default.
    A `priority` of 0 is the most urgent, and `stop_token` is always 3.
    """

    def tick(self) -> None:
        """One turn of the engine's loop. It is called on an idle engine too."""
        raise NotImplementedError

    def cancel(self, request: int) -> None:
        """The client of an unfinished request has gone."""
        raise NotImplementedError

    def reload_weights(self, adapter: str | None) -> None:
        """Do what the engine does when a LoRA adapter, or with None the model, gets new weights.

        Work that is launched after this returns has them. Requests that came earlier may go on
        with old rows, and no later one may read those. It may raise `Refused`.
        """
        raise NotImplementedError

    def used(self) -> int:
        """What requests hold, of any kind. It must come to 0 once all have ended."""
        raise NotImplementedError

    def audit(self) -> None:
        """The idle engine's own check of its invariants, which raises on a breach."""
        raise NotImplementedError

    def close(self) -> None:
        """The example is over."""
