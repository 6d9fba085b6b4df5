"""Tell new faults from known ones, and shrink the new into findings."""

import re

from kvcache.conformance import targets
from kvcache.conformance.adapter import Setup
from kvcache.conformance.engine import Engine
from kvcache.conformance.protocols import protocol_of, run_script
from kvcache.conformance.report import Finding
from kvcache.conformance.shrink import Circumstance, Script, shrink
from kvcache.conformance.violation import Violation

BASIC = frozenset({"prompt", "release"})
"""Features that nearly every example has, and that therefore say little about a fault."""

_FATAL = ("crash", "hang")
_SIMPLER_SETUPS = 8
_MOST_FALSE_LEADS = 2  # failures that are shrunk in vain for their circumstances, in a whole run
# Work is counted in operations and never in seconds, so that a slow machine finds the same.
_NEW_CACHE_COST = 4
_NEW_PROCESS_COST = 500


class Triage:
    def __init__(
        self,
        target: str,
        engine: Engine,
        description: targets.Description,
        seed: int,
        budget: int,
    ) -> None:
        """`budget` is the work for shrinking one finding. `spent` counts all work so far."""
        self._target, self._engine, self._description = target, engine, description
        self._seed, self._budget, self.spent = seed, budget, 0
        self._protocol = protocol_of(description)
        self._ingredients = self._protocol.ingredients
        self.findings: list[Finding] = []
        self._originals: list[tuple[Finding, Finding]] = []  # each shrunk failure, and as it was
        self._false_leads = 0

    def original(self, finding: Finding) -> Finding:
        """A finding as it was before it was shrunk."""
        return next(whole for shrunk, whole in self._originals if shrunk is finding)

    def record(self, setup: Setup, script: Script, violation: Violation) -> set[frozenset[str]]:
        """Note a failure. Return, for each fault that it showed, the features that that needs."""
        # A finding may take other operations to show in this set-up, and have been shrunk here too.
        here = [f for f, _ in self._originals if f.setup == setup and f not in self.findings]
        suspects = self.findings + here
        suspects.sort(key=lambda f: len(self._circumstances(f.operations)), reverse=True)
        known = next((f for f in suspects if self._explains(f, setup, script, violation)), None)
        if known is None or self._needs_more(known, setup, script):
            new, count = self._shrunk(setup, script, violation), len(self.findings)
            self._add(new)
            self._false_leads += known is not None and len(self.findings) <= count
            return {self._ingredients(new.operations)}
        needs = self._ingredients(known.operations)
        shown = {needs} if needs <= self._ingredients(script) else set()
        # If it still fails without something that the known fault needs, there is another.
        names = sorted(needs & set(self._protocol.operations))
        rests = [[operation for operation in script if operation[0] != name] for name in names]
        rests += [without(script) for without in self._circumstances(known.operations)]
        for rest in rests if self._engine.alive else ():
            ran, wrong = self._run(setup, rest)
            if wrong and rest != script:
                return shown | self.record(setup, ran, wrong)
        return shown

    def shorten(self, long: Finding, setup: Setup, script: Script, violation: Violation) -> None:
        """Put another failure of the same fault in the place of `long`, if it shrinks further."""
        others = (finding for finding in self.findings if finding is not long)
        if not any(self._explains(other, setup, script, violation) for other in others):
            new = self._shrunk(setup, script, violation)
            self.findings[self.findings.index(long)] = min(long, new, key=self._complexity)

    def _explains(self, known: Finding, setup: Setup, script: Script, violation: Violation) -> bool:
        """Whether a failure is probably a known fault again: it has all that that one needs.

        One fault can break several rules, so the rule counts only where little else is known.
        """
        if known.rule == violation.rule == "crash":
            if known.actual == violation.actual:
                return True
            if _origin(known.actual) != _origin(violation.actual):
                return False
        needs = self._ingredients(known.operations)
        rule_counts = needs <= BASIC or known.rule in _FATAL or violation.rule in _FATAL
        missing = (needs if rule_counts else needs - BASIC) - self._ingredients(script)
        if missing or (rule_counts and violation.rule != known.rule):
            return False
        if not set(self._circumstances(known.operations)) <= set(self._circumstances(script)):
            return False
        if setup == known.setup or known.rule == "hang":
            return True
        _, wrong = self._run(setup, known.operations)
        return wrong is not None and wrong.rule == known.rule

    def _needs_more(self, known: Finding, setup: Setup, script: Script) -> bool:
        """Whether a failure needs a circumstance that the known fault does not."""
        if known.rule in _FATAL or self._false_leads >= _MOST_FALSE_LEADS:
            return False
        extra = [c for c in self._circumstances(script) if c(known.operations) == known.operations]
        return any(self._run(setup, without(script))[1] is None for without in extra)

    def _circumstances(self, script: Script) -> list[Circumstance]:
        return [without for without in self._protocol.circumstances if without(script) != script]

    def _add(self, new: Finding) -> None:
        same = [old for old in self.findings if self._same(new, old)]
        self.findings[:] = [old for old in self.findings if old not in same]
        self.findings.append(min([*same, new], key=self._complexity))

    def _shrunk(self, setup: Setup, script: Script, violation: Violation) -> Finding:
        limit, patience = self.spent + self._budget, self._engine.timeout
        whole = self._finding(setup, script, violation)

        def is_spent() -> bool:
            return self.spent > limit

        def failing(where: Setup, candidate: Script) -> Script | None:
            ran, wrong = self._run(where, candidate)
            return ran if wrong and _is_like(wrong, violation) else None

        def shrunk_in(where: Setup, script: Script) -> Script:
            ways = self._protocol.simplifications
            small = shrink(script, ways, lambda candidate: failing(where, candidate), is_spent)
            return failing(where, self._protocol.renumbered(small)) or small

        if violation.rule == "hang":  # or shrinking would spend all its time waiting
            self._engine.timeout = min(patience, 0.25)
        small = shrunk_in(setup, script)
        setups = self._description.setups
        simpler = setups[: setups.index(setup) if setup in setups else None][:_SIMPLER_SETUPS]
        tried = (other for other in simpler if not is_spent() and failing(other, small))
        simplest = next(tried, setup)
        small = shrunk_in(simplest, small)
        self._engine.timeout = patience

        ran, wrong = self._run(simplest, small)
        shrunk = whole  # if the engine is not repeatable
        if wrong and _is_like(wrong, violation):
            shrunk = self._finding(simplest, ran, wrong)
        self._originals.append((shrunk, whole))
        return shrunk

    def _finding(self, setup: Setup, script: Script, violation: Violation) -> Finding:
        facts = violation.rule, violation.message, violation.expected, violation.actual
        return Finding(self._target, *facts, self._seed, setup, script)

    def _run(self, setup: Setup, script: Script) -> tuple[Script, Violation | None]:
        ran, wrong = run_script(self._engine, self._description, setup, script)
        self.spent += len(ran) * self._protocol.operation_cost
        self.spent += _NEW_CACHE_COST if self._engine.alive else _NEW_PROCESS_COST
        return ran, wrong

    def _same(self, a: Finding, b: Finding) -> bool:
        """Whether two shrunk findings tell one story: the same error, or rule and needs."""
        if a.rule == b.rule == "crash":
            one_line = _origin(a.actual) is not None and _origin(a.actual) == _origin(b.actual)
            return bool(a.actual == b.actual) or (one_line and a.setup == b.setup)
        if self._circumstances(a.operations) != self._circumstances(b.operations):
            return False
        ours, theirs = self._ingredients(a.operations), self._ingredients(b.operations)
        return a.rule == b.rule and (
            ours == theirs or ((ours < theirs or theirs < ours) and a.setup == b.setup)
        )

    def _complexity(self, finding: Finding) -> tuple[int, int]:
        return len(self._ingredients(finding.operations)), len(finding.operations)


def _is_like(a: Violation, b: Violation) -> bool:
    """Shrinking keeps this, or it would turn a rare error into one that is easier to cause."""
    return a.rule == b.rule and (a.rule != "crash" or _origin(a.actual) == _origin(b.actual))


def _origin(crash: str) -> tuple[str, ...] | None:
    """An error's type and line. Its message is left out, as it often has sizes that vary."""
    found = re.fullmatch(r"(\w+): .* \((.+:\d+)\)", crash, re.DOTALL)
    return found.groups() if found else None
