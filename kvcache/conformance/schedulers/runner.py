"""Send operations to a `Host`, and raise what it finds.

An operation that does not apply is skipped, so any part of a script is a script.
"""

import collections

from kvcache.conformance.adapter import Refused, Setup
from kvcache.conformance.engine import Engine
from kvcache.conformance.runner import Operation
from kvcache.conformance.schedulers.adapter import OPERATIONS, OPTIONS, VIEWS
from kvcache.conformance.schedulers.host import Outcome
from kvcache.conformance.targets import Description
from kvcache.conformance.violation import Violation

BASIC_OPERATIONS = ("submit", "tick", "drain")
_EVENTS = (
    *("an answer", "prefix reuse", "a request that goes back (as after a preemption)"),
    *("a cancel with work in flight", "an accepted draft", "a rejected draft"),
)


class SchedulerRunner:
    """One example. `trace` has the operations so far, and `tally` counts them and their effects."""

    def __init__(self, engine: Engine, description: Description, setup: Setup) -> None:
        engine.open(setup)
        self.setup, self.description, self._engine = setup, description, engine
        self.live: list[int] = []
        self.busy: list[str] = []
        self.trace: list[Operation] = []
        self.tally: collections.Counter[tuple[str, str]] = collections.Counter()
        self._features = description.features - set(setup.without)
        self._submitted: set[int] = set()

    def run(self, operation: Operation) -> bool:
        """Do one operation. Return whether the engine accepted it."""
        if not self._applies(operation):
            return False
        name, *arguments = operation
        self.trace.append(operation)
        if name == "submit":
            self._submitted.add(arguments[0])
        try:
            outcome: Outcome = self._engine.call(name, *arguments)
        except Refused as refusal:
            if name not in ("submit", "reload_weights"):
                what = f"{name} raised an error"
                raise Violation("crash", what, "no error", str(refusal)) from None
            self.tally[name, "refused"] += 1
            return False
        self.live, self.busy = outcome.live, outcome.busy
        self.tally[name, "done"] += 1
        for event, count in outcome.events.items():
            self.tally[event, "happened"] = count
        self.tally["answer", "done"] = outcome.events["an answer"]
        self.tally["answer", "refused"] = outcome.events["an error"]
        if outcome.problem:
            raise outcome.problem
        if name == "drain" and "audit" in self.description.views:
            self._engine.call("audit")
        return True

    def finish(self) -> None:
        if self.trace[-1:] != [("drain",)]:
            self.run(("drain",))

    def _applies(self, operation: Operation) -> bool:
        name, *arguments = operation
        if not ingredients([operation]) <= self._features:
            return False
        if name == "submit":
            return arguments[0] not in self._submitted and bool(arguments[1] and arguments[2])
        return name != "cancel" or arguments[0] in self.live


def ingredients(script: list[Operation]) -> frozenset[str]:
    """The features that a script uses, besides submitting and ticking."""
    options = (option for name, *rest in script if name == "submit" for option in rest[-1])
    return frozenset({*(name for name, *_ in script), *options}.difference(BASIC_OPERATIONS))


def gaps(
    description: Description, left_out: frozenset[str], tally: collections.Counter[tuple[str, str]]
) -> dict[str, list[str]]:
    """For each reason, what it kept from being checked."""
    used = description.features - left_out
    events = [
        *_EVENTS,
        *(f"work on {stream!r}" for stream in description.streams),
        *(f"a failure on {stream!r}" for stream in description.may_fail if "fail" in used),
    ]
    promised = any("room" in setup.promises for setup in description.setups)
    return {
        "the adapter has no such operation": [
            name for name in OPERATIONS if name not in description.features
        ],
        "submit does not take it": [name for name in OPTIONS if name not in description.features],
        "the adapter does not show it": [name for name in VIEWS if name not in description.views],
        "the adapter does not drive it": list(description.not_driven),
        "left out": sorted(left_out),
        "never succeeded": [n for n in OPERATIONS if n in used and not tally[n, "done"]],
        "never happened": [event for event in events if not tally[event, "happened"]],
        "not promised": [] if promised else ["room"],
    }
