"""The Hypothesis state machine, which chooses what happens next in each example."""

from collections.abc import Callable
from random import Random
from typing import Any, Protocol

import hypothesis
from hypothesis import stateful, strategies

from kvcache.conformance.runner import Runner
from kvcache.conformance.scenarios import Scenarios
from kvcache.conformance.violation import Enough, Violation

STEPS, ROUND = 20, 10
SCENARIOS = (
    *("request", "request", "request", "decode", "batch", "abort", "fill", "fork"),
    *(
        "truncate",
        "draft",
        "edit",
        "edit",
        "save",
        "restore",
        "restart",
        "release",
        "chain",
        "lookalike",
        "lookalike",
        "echo",
        "chain",
    ),
)


class Examples(Protocol):
    """Whoever hands out examples, and is told how each ended."""

    def next(self) -> tuple[Runner, frozenset[str]]:
        """A fresh cache and the features to use on it. Raises `Enough` to end the run."""

    def ended(self, runner: Runner, violation: Violation | None) -> None: ...


def explore(examples: Examples, seed: int) -> None:
    """Run examples until there has been enough.

    Hypothesis never sees a failure. It would stop at the first, and shrink it by running whole
    examples again, which is slow with a real engine; `shrink` works on the operations instead.
    Nor can it be stopped early, so it runs in rounds, and the rest of the last round is idle.
    """
    endings: list[BaseException] = []
    seeds = Random(seed)

    def guarded(action: Callable[[], None]) -> None:
        try:
            if not endings:
                action()
        except (Exception, KeyboardInterrupt) as error:  # ours or the set-up's: never a finding
            endings.append(error)

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.violation: Violation | None = None
            guarded(self.start)

        def start(self) -> None:
            self.runner, features = examples.next()
            self.scenarios = Scenarios(self.runner, features)

        def attempt(self, action: Callable[[], None]) -> None:
            def watched() -> None:
                try:
                    action()
                except Violation as violation:
                    self.violation = violation

            if not self.violation:
                guarded(watched)

        def teardown(self) -> None:
            self.attempt(lambda: self.runner.finish())
            self.attempt(lambda: self.scenarios.wind_down())
            self.attempt(lambda: self.runner.finish())
            guarded(lambda: examples.ended(self.runner, self.violation))

    for number, name in enumerate(SCENARIOS):
        setattr(Machine, f"{name}_{number}", _rule(name, number, seeds))
    settings = hypothesis.settings(
        max_examples=ROUND,
        stateful_step_count=STEPS,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    while not endings:
        seeded = hypothesis.seed(seeds.getrandbits(64))(Machine)
        stateful.run_state_machine_as_test(seeded, settings=settings)
    if not isinstance(endings[0], Enough):
        raise endings[0]


def _rule(name: str, number: int, stream: Random) -> Any:
    def rule(self: Any, seed: int) -> None:
        # Hypothesis likes to repeat its draws, so each is mixed with the run's own stream.
        random = Random(seed ^ stream.getrandbits(64))
        self.attempt(lambda: getattr(self.scenarios, name)(random))

    rule.__name__ = f"{name}_{number}"
    return stateful.rule(seed=strategies.integers(0, 255))(rule)
