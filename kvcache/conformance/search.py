"""A run of the oracle: examples in every set-up, steering round the faults that are known."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable
from random import Random
from typing import Any

from kvcache._util import inputs
from kvcache._util.extras import require
from kvcache.conformance import targets
from kvcache.conformance.adapter import Setup
from kvcache.conformance.confirm import confirmed
from kvcache.conformance.engine import Engine, IsolatedEngine, engine_for
from kvcache.conformance.protocols import (
    BARE,
    ENLARGED,
    LONG_LIVED,
    ORDINARY,
    AnyRunner,
    Kind,
    Scenario,
    protocol_of,
    run_script,
)
from kvcache.conformance.report import Finding, Report
from kvcache.conformance.runner import Operation
from kvcache.conformance.triage import BASIC, Triage
from kvcache.conformance.violation import Violation
from kvcache.errors import InvalidInputError

_SHRINKING = 100  # operations to shrink a finding with, for each example of a default run
_MOST_SHRINKING = 6  # times as many, for all the findings of a default run
_MOST_DEATHS = 3  # of the engine in one set-up, before the others get its turns
_READABLE = 10  # operations in a finding
_SECOND_LOOKS = 30  # ordinary examples, in search of a readable form of a finding


def check(
    target: targets.Target,
    *,
    seed: int = 0,
    examples: int | None = None,
    without: Iterable[str] = (),
    max_findings: int = 10,
    isolate: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Check a cache, or a whole engine, against the reference model.

    Args:
        target: a subclass of `Adapter` or `SchedulerAdapter`,
            the name of a built-in one, or "module:name".
        examples: how many to run. By default the adapter says.
        without: operations, and arguments of `begin` or `submit`, to leave out.
        isolate: run the cache in a child process, so that a crash or a hang is a finding. That
            needs a class which the child can import.
        progress: is told the examples done, and how many there will be.
    """
    left_out = targets.left_out(without)
    seed, max_findings = (
        inputs.integer("seed", seed, None),
        inputs.integer("max_findings", max_findings, 1),
    )
    wanted = None if examples is None else inputs.integer("examples", examples, 1)
    with contextlib.closing(engine_for(target, isolate)) as engine:
        search = _Search(
            targets.name_of(target),
            engine,
            seed=seed,
            examples=wanted,
            left_out=left_out,
            max_findings=max_findings,
            progress=progress,
        )
        return search.run(can_confirm=isinstance(engine_for(target, True), IsolatedEngine))


def state_machine(target: targets.Target, *, without: Iterable[str] = ()) -> type[Any]:
    """The same scenarios as a Hypothesis `RuleBasedStateMachine`, which runs in this process.

    `TestMyCache = state_machine(MyAdapter).TestCase` is a whole test. Hypothesis draws the
    operations, shrinks a failure, and replays it from its database.
    """
    require("hypothesis", "conformance")
    from kvcache.conformance import machine

    return machine.build(target, without)


def replay(
    target: targets.Target,
    setup: Setup,
    operations: Iterable[Operation],
    *,
    isolate: bool = True,
) -> None:
    """Run a finding's operations again, and raise `AssertionError` if the cache still fails."""
    with contextlib.closing(engine_for(target, isolate)) as engine:
        _, wrong = run_script(engine, engine.describe(), setup, operations)
    if wrong:
        raise AssertionError(wrong.explanation)


class _Search:
    """Runs examples, and keeps count of how they went."""

    def __init__(
        self,
        target: str,
        engine: Engine,
        *,
        seed: int,
        examples: int | None,
        left_out: frozenset[str],
        max_findings: int,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self._name, self._engine, self._seed, self._progress = target, engine, seed, progress
        self._description, self._left_out = engine.describe(), left_out
        self._allowed = self._description.features - left_out
        self._protocol = protocol_of(self._description)
        self._wanted, self._most_findings = examples or self._description.examples, max_findings
        # An adapter of a slow engine has few examples, and so gets little shrinking.
        shrinking = _SHRINKING * self._description.examples * (4 if examples else 1)
        self._most_shrinking = None if examples else _MOST_SHRINKING * shrinking
        self._triage = Triage(target, engine, self._description, seed, shrinking)
        self._findings = self._triage.findings
        self._random = Random(seed)
        self._turns: dict[Kind, list[int]] = collections.defaultdict(list)
        self._turn = 0  # the number of the present example's set-up
        self._avoided: dict[int, set[frozenset[str]]] = collections.defaultdict(set)
        self._deaths: collections.Counter[int] = collections.Counter()
        self._tally: collections.Counter[tuple[str, str]] = collections.Counter()
        self._steered: collections.Counter[str] = collections.Counter()  # examples, by feature
        self._uses: dict[Scenario, set[str]] = collections.defaultdict(set)  # features, so far
        self._done = self._hangs = self._cut_short = self._short = self._short_failed = 0
        self._enlarges = self._description.enlarged_capacity > 0

    def run(self, can_confirm: bool) -> Report:
        while not (stopped := self._reason_to_stop()) and self._done < self._wanted:
            if self._progress:
                self._progress(self._done, self._wanted)
            self._example()
            self._done += 1
        self._try_scenarios_alone()
        if self._progress:
            self._progress(self._done, self._wanted)
        self._engine.close()  # a second engine may not fit beside it
        if can_confirm:
            self._findings[:] = [confirmed(f, self._triage.original(f)) for f in self._findings]
        return self._report(stopped)

    def _reason_to_stop(self) -> str | None:
        if len(self._findings) >= self._most_findings:
            return "it had as many findings as were asked for"
        if self._most_shrinking and self._triage.spent > self._most_shrinking:
            return "the findings took too much shrinking; give a number of examples"
        return "the engine kept hanging" if self._hangs > 1 else None

    def _example(self) -> None:
        kind = next(
            kind
            for kind in (LONG_LIVED, *[ENLARGED] * self._enlarges, ORDINARY)
            if self._done % kind.every == kind.every // 2
        )
        runner = self._start(kind)
        if violation := self._play(runner, kind, self._features(kind)):
            self._cut_short += 1
            known = list(self._findings)
            self._avoided[self._turn] |= self._triage.record(runner.setup, runner.trace, violation)
            for finding in [each for each in self._findings if each not in known]:
                if kind is not ORDINARY and len(finding.operations) > _READABLE:
                    self._look_again(finding)

    def _try_scenarios_alone(self) -> None:
        """Give what was steered round short examples, in which a known fault can hide little."""
        trials = [
            (turn, scenario, (needs | BASIC) & self._allowed)
            for turn, faults in self._avoided.items()
            for needs in sorted(faults, key=sorted)
            for scenario, used in self._uses.items()
            if needs - BASIC and needs - BASIC <= used
        ]
        self._random.shuffle(trials)
        for turn, scenario, features in itertools.islice(
            itertools.cycle(trials), self._wanted // 2
        ):
            if self._reason_to_stop() or self._deaths[turn]:
                continue
            self._turn, setup = turn, self._description.setups[turn]
            runner = self._protocol.runner(self._engine, self._description, setup)
            self._short += 1
            if violation := self._play(runner, BARE, features, scenario):
                self._short_failed += 1
                self._triage.record(setup, runner.trace, violation)

    def _play(
        self, runner: AnyRunner, kind: Kind, features: frozenset[str], *more: Scenario
    ) -> Violation | None:
        caller = self._protocol.caller(runner, features, self._random)
        plot = self._protocol.plot(kind, self._description.features, self._random)
        try:
            for scenario in itertools.chain(plot, more):
                if (start := len(runner.trace)) < kind.operations:
                    try:
                        scenario(caller)
                    finally:
                        self._uses[scenario] |= self._protocol.ingredients(runner.trace[start:])
            self._protocol.wind_down(caller)
        except Violation as violation:
            self._hangs += violation.rule == "hang"
            self._deaths[self._turn] += not self._engine.alive
            return violation
        finally:
            self._tally += runner.tally
        return None

    def _look_again(self, long: Finding) -> None:
        """Seek a large example's fault in ordinary ones, with only the features that it used.

        Few faults need the size, but a long prompt and the steps that match it are hard to shrink.
        """
        setup, features = (
            self._description.setups[self._turn],
            self._protocol.ingredients(long.operations) & self._allowed,
        )
        for _ in range(_SECOND_LOOKS):
            if not self._engine.alive:
                return
            runner = self._protocol.runner(self._engine, self._description, setup)
            violation = self._play(runner, ORDINARY, features)
            if violation and violation.rule == long.rule:
                self._triage.shorten(long, setup, runner.trace, violation)
                return

    def _start(self, kind: Kind) -> AnyRunner:
        """A new cache. In each kind of example, every set-up gets a turn before any has two."""
        if not (turns := self._turns[kind]):
            every = range(len(self._description.setups))
            usable = [turn for turn in every if self._deaths[turn] < _MOST_DEATHS] or list(every)
            turns += self._random.sample(usable, len(usable))
        self._turn = turns.pop()
        setup = self._description.setups[self._turn]
        if kind is ENLARGED:
            try:
                return self._protocol.runner(
                    self._engine, self._description, self._description.enlarged(setup)
                )
            except InvalidInputError:  # this cache cannot be built so large
                self._enlarges = False
        return self._protocol.runner(self._engine, self._description, setup)

    def _features(self, kind: Kind) -> frozenset[str]:
        """A random subset, since one feature can hide another's fault.

        It seldom has all that a known fault needs, and never where that costs a restart.
        """
        random, share = self._random, self._random.choice([0.6, 0.9, 1.0])
        allowed = sorted(self._allowed)
        chosen = {f for f in allowed if random.random() < (0.9 if f in BASIC else share)}
        if kind is not ORDINARY:  # these are too few to waste
            chosen |= BASIC.intersection(allowed)
        if "save" in chosen:
            chosen |= {"restore"} - self._left_out
        for needs in sorted(self._avoided[self._turn], key=sorted):
            if needs and needs <= chosen and (self._deaths[self._turn] or random.random() < 0.8):
                chosen.remove(avoided := random.choice(sorted(needs - {"restore"})))
                self._steered[avoided] += 1
        return frozenset(chosen)

    def _lost_to_findings(self) -> dict[str, list[str]]:
        """What may hide another fault. Like `gaps`, it lists for each reason what was missed."""

        def with_counts(name: str, examples: int) -> str:
            done = f" ({self._tally[name, 'done']:,} done in all)" * (
                name in self._protocol.operations
            )
            return f"{name} in {examples:,} of {self._done:,} examples{done}"

        dropped = sum(deaths >= _MOST_DEATHS for deaths in self._deaths.values())
        setups = len(self._description.setups)
        return {
            "steered round, to avoid a finding": [
                with_counts(*each) for each in sorted(self._steered.items())
            ],
            "cut short by a finding": [
                f"the rest of {count:,} of {total:,} {name}"
                for count, total, name in (
                    (self._cut_short, self._done, "examples"),
                    (self._short_failed, self._short, "further short ones"),
                )
                if count
            ],
            f"given no more examples once the engine had died {_MOST_DEATHS} times in each": (
                [f"{dropped} of {setups} set-ups"] if dropped and setups > 1 else []
            ),
        }

    def _report(self, stopped: str | None) -> Report:
        operations = {
            name: {outcome: self._tally[name, outcome] for outcome in ("done", "refused")}
            for name in (*self._protocol.basic_operations, *self._protocol.operations)
            if self._tally[name, "done"] + self._tally[name, "refused"]
        }
        missed = self._protocol.gaps(self._description, self._left_out, self._tally)
        missed |= self._lost_to_findings()
        if not isinstance(self._engine, IsolatedEngine):
            missed["the cache ran in the oracle's own process"] = ["hard crashes", "hangs"]
        if stopped and self._done < self._wanted:
            missed[stopped] = [f"{self._wanted - self._done:,} examples"]
        lines = [f"{', '.join(names)}: {why}" for why, names in missed.items() if names]
        engine = self._description.engine
        return Report(self._name, engine, self._seed, self._done, operations, self._findings, lines)
