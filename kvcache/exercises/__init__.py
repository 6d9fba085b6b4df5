"""The guide's exercises: a starter for each step, and broken caches to mend. The oracle marks them.

`kvcache exercise` is the way in. The lessons use `watch` to draw the finished cache at work.
"""

import textwrap
from dataclasses import dataclass

from kvcache.exercises import sources
from kvcache.exercises.broken import FAULTS, Fault
from kvcache.exercises.program import Program
from kvcache.exercises.run import Run
from kvcache.exercises.steps import STEPS, TRIALS, Step


@dataclass(frozen=True)
class Exercise:
    """To write step `number`, or with a `fault` to mend its solution."""

    number: int
    fault: Fault | None = None

    @property
    def step(self) -> Step:
        return STEPS[self.number - 1]

    @property
    def name(self) -> str:
        return (self.fault or self.step).name

    @property
    def summary(self) -> str:
        return self.fault.symptom if self.fault else self.step.task

    @property
    def filename(self) -> str:
        return f"{'mend' if self.fault else f'step{self.number}'}_{self.name.replace('-', '_')}.py"

    def solution(self) -> str:
        return sources.cut(sources.joined(self.step.modules), self.number, solved=True)

    def starter(self) -> str:
        if self.fault:
            code = self.solution()
            for right, wrong in self.fault.edits.items():
                code = code.replace(right, wrong)
            about = (
                f"This is step {self.number} with one fault. Find it and mend it. "
                f"{self.fault.engine} has had a fault of this kind: {self.fault.link}"
            )
        else:
            code = sources.cut(sources.joined(self.step.modules), self.number, solved=False)
            about = (
                f"This is step {self.number}. Read `kvcache explain {self.name}`, and then write "
                "each TODO. Change anything else that you like: only what the engine calls is "
                "marked. What you print is shown beside the calls of a failure."
            )
        about = textwrap.fill(about, 96, break_on_hyphens=False, break_long_words=False)
        command = f"    kvcache exercise check {self.name}"
        return f'"""{self.summary}.\n\n{about}\n\n{command}\n"""\n\n{code}'


_ALL = [
    *(Exercise(number) for number in range(1, len(STEPS) + 1)),
    *(Exercise(fault.step, fault) for fault in FAULTS),
]
EXERCISES = {exercise.name: exercise for exercise in _ALL}


def watch(name: str) -> Run:
    """A run of the solution to a step, or of the scheduler in `preemption`."""
    trial = TRIALS[name]
    exercise = next(each for each in _ALL if trial in each.step.trials)
    return Run(trial.engine, Program(exercise.solution(), exercise.filename), trial.setups[0])
