"""An adapter as a Hypothesis state machine, with a rule for each scenario."""

from collections.abc import Iterable
from random import Random
from typing import Any

import hypothesis
from hypothesis import stateful, strategies

from kvcache.conformance import targets
from kvcache.conformance.engine import Engine
from kvcache.conformance.protocols import Scenario, protocol_of
from kvcache.conformance.report import script
from kvcache.conformance.violation import Violation


def build(target: targets.Target, without: Iterable[str]) -> type[Any]:
    adapter = targets.load(target)
    description = targets.describe(adapter)
    protocol = protocol_of(description)
    features = description.features - targets.left_out(without)

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self._engine = Engine(target)
            self._caller: Any
            self._between_scenarios = False

        @stateful.initialize(
            setup=strategies.integers(0, len(description.setups) - 1),
            enlarged=strategies.sampled_from([False] * 7 + [description.enlarged_capacity > 0]),
            random=strategies.randoms(),
        )
        def start(self, setup: int, enlarged: bool, random: Random) -> None:
            chosen = description.setups[setup]
            chosen = description.enlarged(chosen) if enlarged else chosen
            runner = protocol.runner(self._engine, description, chosen)
            self._caller = protocol.caller(runner, features, random)
            self._between_scenarios = True

        def play(self, scenario: Scenario) -> None:
            self._between_scenarios = False
            try:
                scenario(self._caller)
            except Violation as violation:
                runner = self._caller.runner
                hypothesis.note(script(targets.name_of(target), runner.setup, runner.trace))
                raise AssertionError(violation.explanation) from None
            self._between_scenarios = True

        def teardown(self) -> None:
            try:
                if self._between_scenarios:  # and so neither failed nor cut short by Hypothesis
                    self.play(protocol.wind_down)
            finally:
                self._engine.close()

    rules = {scenario.__name__: _rule(scenario) for scenario in protocol.scenarios(features)}
    # Hypothesis files a machine's failures in its database under the machine's name.
    return type(
        f"{adapter.__name__}Machine", (Machine,), rules | {"__module__": adapter.__module__}
    )


def _rule(scenario: Scenario) -> Any:
    def rule(self: Any) -> None:
        self.play(scenario)

    rule.__name__ = scenario.__name__
    return stateful.rule()(rule)
