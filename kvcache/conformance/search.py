"""A run of the oracle: examples in every set-up, steering round the faults that are known."""

import collections
import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable
from random import Random

from kvcache._util import inputs
from kvcache._util.extras import require
from kvcache.conformance import targets
from kvcache.conformance.adapter import PROMISES, Adapter, Setup
from kvcache.conformance.engine import Engine, IsolatedEngine
from kvcache.conformance.report import Report
from kvcache.conformance.runner import Operation, Runner, run_script
from kvcache.conformance.triage import BASIC, Triage
from kvcache.conformance.violation import RULES, Enough, Violation
from kvcache.errors import InvalidInputError

FEATURES = (*targets.IDENTITY, *targets.OPERATIONS)
_DEFAULT_SECONDS = 45
_SHRINK_SECONDS = 6
_MOST_DEATHS = 3  # of the engine in one set-up, before the others get its turns


def check(
    target: str | type[Adapter],
    *,
    seed: int = 0,
    examples: int | None = None,
    without: Iterable[str] = (),
    max_findings: int = 10,
    isolate: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Check a cache against the reference model.

    Args:
        target: an `Adapter` subclass, the name of a built-in one, or "module:name".
        examples: how many to run. By default the adapter says, and the run ends within a minute.
        without: operations, and arguments of `begin`, to leave out.
        isolate: run the cache in a child process, so that a crash or a hang is a finding. That
            needs a class which the child can import.
        progress: is told the examples done, and how many there will be.
    """
    require("hypothesis", "conformance")
    from kvcache.conformance.machine import explore

    left_out = frozenset([without] if isinstance(without, str) else without)
    if unknown := sorted(left_out - set(FEATURES)):
        raise InvalidInputError(f"cannot leave out {unknown[0]!r}; there are {', '.join(FEATURES)}")
    seed, max_findings = (
        inputs.integer("seed", seed, None),
        inputs.integer("max_findings", max_findings, 1),
    )
    wanted = None if examples is None else inputs.integer("examples", examples, 1)
    with contextlib.closing(_engine(target, isolate)) as engine:
        search = _Search(
            _name(target),
            engine,
            seed=seed,
            examples=wanted,
            left_out=left_out,
            max_findings=max_findings,
            progress=progress,
        )
        explore(search, seed)
        return search.report()


def replay(
    target: str | type[Adapter],
    setup: Setup,
    operations: Iterable[Operation],
    *,
    isolate: bool = True,
) -> None:
    """Run a finding's operations again, and raise `AssertionError` if the cache still fails."""
    with contextlib.closing(_engine(target, isolate)) as engine:
        _, wrong = run_script(engine, engine.describe(), setup, operations)
    if wrong:
        raise AssertionError(
            f"[{wrong.rule}] {wrong.message}\n  rule:     {RULES[wrong.rule]}\n"
            f"  expected: {wrong.expected}\n  actual:   {wrong.actual}"
        )


class _Search:
    """Hands out examples, and keeps count of how they went."""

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
        self._deadline = math.inf if examples else time.monotonic() + _DEFAULT_SECONDS
        self._name, self._engine, self._seed, self._progress = target, engine, seed, progress
        self._description, self._left_out = engine.describe(), left_out
        self._wanted, self._most_findings = examples or self._description.examples, max_findings
        shrinking = _SHRINK_SECONDS * (10 if examples else 1)
        self._triage = Triage(target, engine, self._description, seed, shrinking)
        self._findings = self._triage.findings
        self._random = Random(seed)
        self._turns: list[int] = []
        self._turn = 0  # the number of the present example's set-up
        self._avoided: dict[int, set[frozenset[str]]] = collections.defaultdict(set)
        self._deaths: collections.Counter[int] = collections.Counter()
        self._tally: collections.Counter[tuple[str, str]] = collections.Counter()
        self._done = self._hangs = 0
        self._cut_short: dict[str, list[str]] = {}

    def next(self) -> tuple[Runner, frozenset[str]]:
        if self._progress:
            self._progress(self._done, self._wanted)
        if self._done >= self._wanted:
            raise Enough
        for stop, why in (
            (
                len(self._findings) >= self._most_findings,
                "it had as many findings as were asked for",
            ),
            (time.monotonic() > self._deadline, "time ran out; give a number of examples"),
            (self._hangs > 1, "the engine kept hanging"),
        ):
            if stop:
                self._cut_short = {why: [f"{self._wanted - self._done:,} examples"]}
                raise Enough
        if not self._turns:  # each set-up gets its turn before any has a second
            every = range(len(self._description.setups))
            usable = [turn for turn in every if self._deaths[turn] < _MOST_DEATHS] or list(every)
            self._turns = self._random.sample(usable, len(usable))
        self._turn = self._turns.pop()
        setup = self._description.setups[self._turn]
        return Runner(self._engine, self._description, setup), self._features()

    def ended(self, runner: Runner, violation: Violation | None) -> None:
        self._done += bool(runner.trace)
        self._tally += runner.tally
        if violation is None:
            return
        self._hangs += violation.rule == "hang"
        self._deaths[self._turn] += not self._engine.alive
        self._avoided[self._turn] |= self._triage.record(runner.setup, runner.trace, violation)

    def _features(self) -> frozenset[str]:
        """A random subset, since one feature can hide another's fault.

        It seldom has all that a known fault needs, and never where that costs a restart.
        """
        random, share = self._random, self._random.choice([0.6, 0.9, 1.0])
        allowed = sorted(self._description.features - self._left_out)
        chosen = {f for f in allowed if random.random() < (0.9 if f in BASIC else share)}
        if "save" in chosen:
            chosen |= {"restore"} - self._left_out
        for needs in sorted(self._avoided[self._turn], key=sorted):
            if needs and needs <= chosen and (self._deaths[self._turn] or random.random() < 0.8):
                chosen.remove(random.choice(sorted(needs - {"restore"})))
        return frozenset(chosen)

    def report(self) -> Report:
        operations = {
            name: {outcome: self._tally[name, outcome] for outcome in ("done", "refused")}
            for name in ("begin", "step", *targets.OPERATIONS)
            if self._tally[name, "done"] + self._tally[name, "refused"]
        }
        gaps = [f"{', '.join(names)}: {why}" for why, names in self._gaps().items() if names]
        engine = self._description.engine
        return Report(self._name, engine, self._seed, self._done, operations, self._findings, gaps)

    def _gaps(self) -> dict[str, list[str]]:
        description, tally = self._description, self._tally
        used = description.features - self._left_out
        made = {promise for setup in description.setups for promise in setup.promises}
        possible = ("begin", "step", *filter(used.__contains__, targets.OPERATIONS))
        return {
            "the adapter has no such operation": [
                name for name in targets.OPERATIONS if name not in description.features
            ],
            "begin does not take it": [
                n for n in targets.IDENTITY if n not in description.features
            ],
            "the adapter does not show it": [
                *(name for name in targets.VIEWS if name not in {*description.views, "cold"}),
                *(name for name in ("attention", "logits") if not tally[name, "done"]),
            ],
            "left out": sorted(self._left_out),
            "never succeeded": [
                *(name for name in possible if not tally[name, "done"]),
                *(["prefix reuse"] if "prompt" in used and not tally["hit", "done"] else []),
            ],
            "not promised": [promise for promise in PROMISES if promise not in made],
            "the cache ran in the oracle's own process": (
                [] if isinstance(self._engine, IsolatedEngine) else ["hard crashes", "hangs"]
            ),
            **self._cut_short,
        }


def _name(target: str | type[Adapter]) -> str:
    return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"


def _engine(target: str | type[Adapter], isolate: bool) -> Engine:
    importable = isinstance(target, str)
    if not isinstance(target, str):
        module = sys.modules.get(targets.load(target).__module__)
        importable = getattr(module, target.__qualname__, None) is target
        importable &= target.__module__ != "__main__"
    return IsolatedEngine(_name(target)) if isolate and importable else Engine(target)
