"""Mark a learner's file: first the drills, which are easy to read, then the oracle's search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from kvcache import conformance
from kvcache.conformance.violation import Violation
from kvcache.errors import InvalidInputError
from kvcache.exercises.program import Mistake, Program
from kvcache.exercises.run import Run, Unmet
from kvcache.exercises.steps import Step, Trial


@dataclass(frozen=True)
class Mark:
    """How one goal went. If it failed, `rule` is one of the oracle's, or "goal" for a drill's."""

    goal: str
    rule: str | None = None
    problem: str = ""
    picture: str = ""


def mark(step: Step, source: str, filename: str) -> Iterator[Mark]:
    """A mark for each goal, up to the first that fails."""
    try:
        for each in _marks(step, Program(source, filename)):
            yield each
            if each.rule:
                return
    except (Mistake, InvalidInputError) as error:  # the oracle raises this if a constructor fails
        yield Mark("The file loads, and its classes can be built", "crash", _cause(error))


def _cause(error: Exception) -> str:
    return str(error.__cause__ if isinstance(error.__cause__, Mistake) else error)


def _marks(step: Step, program: Program) -> Iterator[Mark]:
    for trial in step.trials:
        for drill in trial.drills:
            yield _judge(drill.__doc__ or "", Run(trial.engine, program, trial.setups[0]), drill)
        yield _search(trial, program)


def _judge(goal: str, run: Run, play: Callable[[Run], None]) -> Mark:
    try:
        play(run)
        run.finish()
    except (Violation, Unmet) as error:
        problem, picture = run.failure(error)
        return Mark(goal, getattr(error, "rule", "goal"), problem, str(picture))
    return Mark(goal)


def _search(trial: Trial, program: Program) -> Mark:
    settings = {"program": program, "setups": trial.setups, "examples": trial.examples}
    adapter = type("Exercise", (trial.engine,), settings)
    report = conformance.check(adapter, examples=trial.examples, max_findings=1, isolate=False)
    goal = f"The oracle finds no fault in {trial.examples} random runs"
    if not report.findings:
        return Mark(goal)
    finding = report.findings[0]
    run = Run(trial.engine, program, finding.setup)
    again = _judge(goal, run, partial(Run.play, operations=finding.operations))
    if again.rule:
        return again
    problem = (
        f"{finding.message}: {finding.actual}\nThe same calls passed on a new cache. Do your "
        "caches share anything, such as a global or a default argument?"
    )
    return Mark(goal, finding.rule, problem)
