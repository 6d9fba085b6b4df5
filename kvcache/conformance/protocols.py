"""All that differs between testing a cache and testing a whole engine.

The search, the triage, the shrinking and the report are the same for both.
"""

import collections
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, TypeAlias

from kvcache.conformance import gaps, runner, scenarios, shrink, targets
from kvcache.conformance.adapter import Setup
from kvcache.conformance.caller import Caller
from kvcache.conformance.engine import Engine
from kvcache.conformance.schedulers import adapter as scheduler_adapter
from kvcache.conformance.schedulers import runner as scheduler_runner
from kvcache.conformance.schedulers import scenarios as scheduler_scenarios
from kvcache.conformance.schedulers import shrink as scheduler_shrink
from kvcache.conformance.shrink import Script
from kvcache.conformance.targets import Description
from kvcache.conformance.violation import Violation

AnyRunner: TypeAlias = runner.Runner | scheduler_runner.SchedulerRunner
Scenario: TypeAlias = Callable[[Any], None]
Tally: TypeAlias = collections.Counter[tuple[str, str]]


class Kind(NamedTuple):
    """Of example. It has so many `scenarios`, or fewer if those take more `operations`."""

    scenarios: int
    operations: int
    every: int = 1


ORDINARY = Kind(16, 100)
BARE = Kind(0, 100)  # for a scenario that the search names
ENLARGED = Kind(8, 150, every=12)
LONG_LIVED = Kind(120, 4000, every=40)


@dataclass(frozen=True)
class Protocol:
    runner: Callable[[Engine, Description, Setup], AnyRunner]
    caller: Callable[[Any, frozenset[str], Random], Any]
    scenarios: Callable[[frozenset[str]], Iterable[Scenario]]
    """Those that are of use to an adapter with these features."""
    plot: Callable[[Kind, frozenset[str], Random], Iterator[Scenario]]
    """The scenarios of one example, for an adapter with those features."""
    wind_down: Scenario
    basic_operations: tuple[str, ...]
    operations: tuple[str, ...]
    """Those that can be left out."""
    operation_cost: int
    """About how many of a cache's operations take as long as one of these."""
    ingredients: Callable[[Script], frozenset[str]]
    simplifications: Iterable[shrink.Simplification]
    circumstances: Iterable[shrink.Circumstance]
    renumbered: Callable[[Script], Script]
    gaps: Callable[[Description, frozenset[str], Tally], dict[str, list[str]]]


def protocol_of(description: Description) -> Protocol:
    return _SCHEDULERS if description.streams else _CACHES


def run_script(
    engine: Engine, description: Description, setup: Setup, script: Iterable[runner.Operation]
) -> tuple[Script, Violation | None]:
    """The operations that were run, and what went wrong if anything did."""
    example = protocol_of(description).runner(engine, description, setup)
    try:
        for operation in script:
            example.run(operation)
        example.finish()
    except Violation as violation:
        return example.trace, violation
    return example.trace, None


def _cache_plot(kind: Kind, features: frozenset[str], random: Random) -> Iterator[Scenario]:
    """A long life is thousands of allocations in one cache, which is never restarted."""
    if kind is ENLARGED:
        yield from (scenarios.distant_difference, scenarios.long_answer)
    weights = scenarios.weights_for(features)
    for each in random.choices(list(weights), list(weights.values()), k=kind.scenarios):
        if kind is LONG_LIVED:
            yield scenarios.churn
        if kind is not LONG_LIVED or each is not scenarios.restart:
            yield each


def _scheduler_plot(kind: Kind, features: frozenset[str], random: Random) -> Iterator[Scenario]:
    """Here a scenario is dozens of passes, so an example has a quarter as many."""
    yield scheduler_scenarios.warm_up
    weights = scheduler_scenarios.WEIGHTS
    yield from random.choices(list(weights), list(weights.values()), k=kind.scenarios // 4)


_CACHES = Protocol(
    runner=runner.Runner,
    caller=Caller,
    scenarios=scenarios.weights_for,
    plot=_cache_plot,
    wind_down=scenarios.wind_down,
    basic_operations=("begin", "step"),
    operations=targets.OPERATIONS,
    operation_cost=1,
    ingredients=runner.ingredients,
    simplifications=shrink.SIMPLIFICATIONS,
    circumstances=shrink.CIRCUMSTANCES,
    renumbered=shrink.renumbered,
    gaps=gaps.gaps,
)
_SCHEDULERS = Protocol(
    runner=scheduler_runner.SchedulerRunner,
    caller=scheduler_scenarios.Client,
    scenarios=lambda features: scheduler_scenarios.WEIGHTS,
    plot=_scheduler_plot,
    wind_down=scheduler_scenarios.wind_down,
    basic_operations=(*scheduler_runner.BASIC_OPERATIONS, "answer"),
    operations=scheduler_adapter.OPERATIONS,
    operation_cost=5,
    ingredients=scheduler_runner.ingredients,
    simplifications=scheduler_shrink.SIMPLIFICATIONS,
    circumstances=(),
    renumbered=scheduler_shrink.renumbered,
    gaps=scheduler_runner.gaps,
)
