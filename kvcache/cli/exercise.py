"""Build a cache step by step, or mend a broken one, and have the oracle mark it."""

import argparse
import dataclasses
import io
from pathlib import Path

from kvcache._util import files
from kvcache.cli import output
from kvcache.errors import InvalidInputError
from kvcache.exercises import EXERCISES, Exercise
from kvcache.exercises.marking import Mark, mark
from kvcache.exercises.steps import STEPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=list(_ACTIONS),
        help="write a starter file, mark it, or print a solution (default: list the exercises)",
    )
    parser.add_argument(
        "name", nargs="?", metavar="NAME", help="an exercise, its starter file, or a step's number"
    )
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="(default: such as step2_pages.py)"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.action is None:
        return _list(arguments.json)
    given = Path(arguments.name or "")
    if exercise := next((e for e in EXERCISES.values() if e.filename == given.name), None):
        path = arguments.file or given
    else:
        exercise = _exercise(arguments.name or "")
        path = arguments.file or Path(exercise.filename)
    return _ACTIONS[arguments.action](exercise, path, arguments.json)


def _exercise(given: str) -> Exercise:
    numbered = {str(number): EXERCISES[step.name] for number, step in enumerate(STEPS, 1)}
    if found := (EXERCISES | numbered).get(given.lower()):
        return found
    problem = f"unknown exercise {given!r}" if given else "the exercise is missing"
    raise InvalidInputError(f"{problem}; give 1 to {len(STEPS)}, or one of {', '.join(EXERCISES)}")


def _list(as_json: bool) -> int:
    if as_json:
        output.as_json({"exercises": {name: each.summary for name, each in EXERCISES.items()}})
        return 0
    steps = [(e.number, e.name, e.summary) for e in EXERCISES.values() if not e.fault]
    output.table(["step", "name", "to build"], steps, left=3)
    output.say()
    broken = [(e.number, e.name, e.summary) for e in EXERCISES.values() if e.fault]
    output.table(["after", "name", "to mend"], broken, left=3)
    output.say()
    output.say(f"Begin with: kvcache explain {STEPS[0].name}")
    return 0


def _start(exercise: Exercise, path: Path, as_json: bool) -> int:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(exercise.starter())
    except FileExistsError:
        raise InvalidInputError(
            f"{path} exists, and was left as it is; for a fresh starter give another FILE"
        ) from None
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror}") from None
    if as_json:
        output.as_json({"exercise": exercise.name, "file": str(path)})
        return 0
    todo = "Find its fault" if exercise.fault else "Write each TODO in it"
    other_file = f" {path}" * (path != Path(exercise.filename))
    print(output.plain(f"Wrote {path}. {todo}. To mark it:"))
    print(output.plain(f"  kvcache exercise check {exercise.name}{other_file}"))
    return 0


def _check(exercise: Exercise, path: Path, as_json: bool) -> int:
    if not path.exists():
        raise InvalidInputError(
            f"there is no {path}; `kvcache exercise start {exercise.name}` writes a starter"
        )
    source = io.StringIO(files.read_text(path), newline=None).read()  # with any line endings
    marks = []
    for each in mark(exercise.step, source, str(path)):
        marks.append(each)
        if not as_json:
            _show(each)
    passed = not marks[-1].rule
    if as_json:
        goals = [dataclasses.asdict(each) for each in marks]
        output.as_json({"exercise": exercise.name, "passed": passed, "goals": goals})
    elif passed:
        print(f"\nPassed. {_onward(exercise)}")
    return 0 if passed else 1


def _show(result: Mark) -> None:
    print(f"{'FAILED' if result.rule else 'ok':7}{result.goal}", flush=True)
    if result.picture:
        print(f"\n{output.plain(result.picture)}")
    if result.problem:
        print()
    for line in result.problem.splitlines():
        if line.startswith(" "):  # a line of code
            print(output.plain(line))
        else:
            output.say(line)


def _onward(exercise: Exercise) -> str:
    broken = [e.name for e in EXERCISES.values() if e.fault and e.number == exercise.number]
    heading = "Next:"
    if fault := exercise.fault:
        broken = broken[broken.index(fault.name) + 1 :]
        heading = f"Read how {fault.engine} met it:\n  {fault.link}\nNext:"
    later = STEPS[exercise.number :]
    commands = [f"kvcache exercise start {name}  (a broken cache to mend)" for name in broken]
    commands.append(f"kvcache explain {later[0].name if later else 'spec'}")
    return "\n  ".join([heading, *commands])


def _solution(exercise: Exercise, path: Path, as_json: bool) -> int:
    if as_json:
        output.as_json({"exercise": exercise.name, "solution": exercise.solution()})
    else:
        print(exercise.solution(), end="")
    return 0


_ACTIONS = {"start": _start, "check": _check, "solution": _solution}
