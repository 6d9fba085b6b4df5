"""Look for distinct faults: run examples, shrink what fails, and steer round what is known."""

import collections
import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable
from random import Random

from kvcache import inputs
from kvcache.conformance import targets
from kvcache.conformance.adapter import PROMISES, Adapter, Setup
from kvcache.conformance.engine import Engine, IsolatedEngine
from kvcache.conformance.report import Finding, Report
from kvcache.conformance.runner import Operation, Runner, ingredients
from kvcache.conformance.shrink import shrink
from kvcache.conformance.violation import RULES, Enough, Violation
from kvcache.errors import InvalidInputError
from kvcache.extras import require

FEATURES = (*targets.IDENTITY, *targets.OPERATIONS)
_DEFAULT_SECONDS = 45
_SHRINK_SECONDS = 6
_MOST_DEATHS = 3  # of the engine in one set-up, before the others get its turns
_BASIC = frozenset({"prompt", "release"})
_FATAL = ("crash", "hang")


def check(
    target: str | type[Adapter],
    *,
    seed: int = 0,
    examples: int | None = None,
    without: Iterable[str] = (),
    max_findings: int = 10,
    timeout: float = 10.0,
    isolate: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Check a cache against the reference model.

    Args:
        target: an `Adapter` subclass, the name of a built-in one, or "module:name".
        examples: how many to run. By default the adapter says, and the run ends within a minute.
        without: operations, and arguments of `begin`, to leave out.
        timeout: the seconds after which a call counts as a hang.
        isolate: run the cache in a child process, so that a crash or a hang is a finding. That
            needs a class which the child can import.
        progress: is told the examples done, and how many there will be.
    """
    started = time.monotonic()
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
    with contextlib.closing(_engine(target, isolate, timeout)) as engine:
        search = _Search(_name(target), engine, seed, left_out, progress)
        search.limit(wanted, max_findings, math.inf if wanted else started + _DEFAULT_SECONDS)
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
    with contextlib.closing(_engine(target, isolate, Engine.timeout)) as engine:
        _, wrong = _run(engine, engine.describe(), setup, operations)
    if wrong:
        raise AssertionError(
            f"[{wrong.rule}] {wrong.message}\n  rule:     {RULES[wrong.rule]}\n"
            f"  expected: {wrong.expected}\n  actual:   {wrong.actual}"
        )


class _Search:
    def __init__(
        self,
        name: str,
        engine: Engine,
        seed: int,
        left_out: frozenset[str],
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self._name, self._engine, self._seed, self._progress = name, engine, seed, progress
        self._description, self._left_out = engine.describe(), left_out
        self._random = Random(seed)
        self._turns: list[int] = []
        self._turn = 0  # the number of the present example's set-up
        self._avoided: dict[int, set[frozenset[str]]] = collections.defaultdict(set)
        self._deaths: collections.Counter[int] = collections.Counter()
        self._findings: list[Finding] = []
        self._tally: collections.Counter[tuple[str, str]] = collections.Counter()
        self._done = self._hangs = 0
        self._cut_short = ""

    def limit(self, examples: int | None, findings: int, deadline: float) -> None:
        self._wanted = examples or self._description.examples
        self._most_findings, self._deadline = findings, deadline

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
                self._cut_short = f"{self._wanted - self._done:,} examples: {why}"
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
        if (news := self._unexplained(runner.setup, runner.trace, violation)) is None:
            return
        new = self._shrunk(runner.setup, *news)
        self._avoided[self._turn].add(ingredients(new.operations))
        for at, old in enumerate(self._findings):
            if _same(new, old):
                self._findings[at] = min(old, new, key=_complexity)
                return
        self._findings.append(new)

    def _unexplained(
        self, setup: Setup, script: list[Operation], violation: Violation
    ) -> tuple[list[Operation], Violation] | None:
        """The failure, unless it goes away without a feature that some known fault needs."""
        for known in self._findings:
            needs = ingredients(known.operations)
            same_error = (
                known.rule == violation.rule == "crash" and known.actual == violation.actual
            )
            if same_error or (
                _explains(known, violation.rule, script) and self._recurs(known, setup)
            ):
                if needs <= ingredients(script):
                    self._avoided[self._turn].add(needs)
                for name in sorted(needs & set(targets.OPERATIONS)) if self._engine.alive else ():
                    rest = [operation for operation in script if operation[0] != name]
                    ran, wrong = _run(self._engine, self._description, setup, rest)
                    if wrong and len(rest) < len(script):
                        return self._unexplained(setup, ran, wrong)
                return None
        return script, violation

    def _recurs(self, known: Finding, setup: Setup) -> bool:
        """Whether a known fault is there in this set-up too."""
        if setup is known.setup or known.rule == "hang":
            return True
        _, wrong = _run(self._engine, self._description, setup, known.operations)
        return wrong is not None and wrong.rule == known.rule

    def _features(self) -> frozenset[str]:
        """A random subset, since one feature can hide another's fault.

        It seldom has all that a known fault needs, and never where that costs a restart.
        """
        random, share = self._random, self._random.choice([0.6, 0.9, 1.0])
        allowed = sorted(self._description.features - self._left_out)
        chosen = {f for f in allowed if random.random() < (0.9 if f in _BASIC else share)}
        if "save" in chosen:
            chosen |= {"restore"} - self._left_out
        for needs in sorted(self._avoided[self._turn], key=sorted):
            if needs and needs <= chosen and (self._deaths[self._turn] or random.random() < 0.8):
                chosen.remove(random.choice(sorted(needs - {"restore"})))
        return frozenset(chosen)

    def _shrunk(self, setup: Setup, script: list[Operation], violation: Violation) -> Finding:
        deadline = time.monotonic() + _SHRINK_SECONDS
        best, patience = (setup, script, violation), self._engine.timeout

        def failing(
            candidate: list[Operation], other: Setup | None = None
        ) -> list[Operation] | None:
            if time.monotonic() > deadline:
                return None
            ran, wrong = _run(self._engine, self._description, other or setup, candidate)
            return ran if wrong and wrong.rule == violation.rule else None

        if violation.rule == "hang":  # or shrinking would spend all its time waiting
            self._engine.timeout = min(patience, 0.25)
        script = shrink(script, failing)
        simpler = self._description.setups[: min(self._description.setups.index(setup), 8)]
        setup = next((other for other in simpler if failing(script, other)), setup)
        script = shrink(script, failing)
        self._engine.timeout = patience
        ran, wrong = _run(self._engine, self._description, setup, script)
        if wrong and wrong.rule == violation.rule:
            best = setup, ran, wrong
        setup, script, wrong = best
        return Finding(
            self._name,
            wrong.rule,
            wrong.message,
            wrong.expected,
            wrong.actual,
            self._seed,
            setup,
            script,
        )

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
        count, _, why = self._cut_short.partition(": ")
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
            why: [count] if count else [],
        }


def _explains(known: Finding, rule: str, script: list[Operation]) -> bool:
    """Whether a failure is probably a known fault again: it has all that the known one needs.

    One fault can break several rules, so the rule counts only where little else tells them apart.
    """
    needs = ingredients(known.operations)
    common = needs <= _BASIC or known.rule in _FATAL or rule in _FATAL
    return needs <= ingredients(script) and (rule == known.rule or not common)


def _same(a: Finding, b: Finding) -> bool:
    """Whether two shrunk findings tell one story: the same error, or rule and basic features."""
    if a.rule == b.rule == "crash":
        return bool(a.actual == b.actual)
    ours, theirs = ingredients(a.operations), ingredients(b.operations)
    return a.rule == b.rule and (ours == theirs or (ours < theirs and a.setup is b.setup))


def _complexity(finding: Finding) -> tuple[int, int]:
    return len(ingredients(finding.operations)), len(finding.operations)


def _run(
    engine: Engine, description: targets.Description, setup: Setup, script: Iterable[Operation]
) -> tuple[list[Operation], Violation | None]:
    runner = Runner(engine, description, setup)
    try:
        for operation in script:
            runner.run(operation)
        runner.finish()
    except Violation as violation:
        return runner.trace, violation
    return runner.trace, None


def _name(target: str | type[Adapter]) -> str:
    return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"


def _engine(target: str | type[Adapter], isolate: bool, timeout: float) -> Engine:
    timeout = inputs.real("timeout", timeout, positive=True)
    importable = isinstance(target, str)
    if not isinstance(target, str):
        module = sys.modules.get(targets.load(target).__module__)
        importable = getattr(module, target.__qualname__, None) is target
        importable &= target.__module__ != "__main__"
    engine = IsolatedEngine(_name(target)) if isolate and importable else Engine(target)
    engine.timeout = timeout
    return engine
