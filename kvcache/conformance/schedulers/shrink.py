"""The ways to make a scheduler's script simpler, for `kvcache.conformance.shrink`."""

import itertools
from collections.abc import Iterator

from kvcache.conformance.prompts import fitted
from kvcache.conformance.runner import Operation
from kvcache.conformance.schedulers.adapter import OPERATIONS, OPTIONS
from kvcache.conformance.shrink import Script, shorter, without_a_stretch


def renumbered(script: Script) -> Script:
    numbers = [operation[1] for operation in script if operation[0] == "submit"]
    return [
        (name, numbers.index(rest[0]), *rest[1:]) if name in ("submit", "cancel") else (name, *rest)
        for name, *rest in script
    ]


def _without_a_feature(script: Script) -> Iterator[Script]:
    for name in OPERATIONS:
        yield [operation for operation in script if operation[0] != name]
    for name in OPTIONS:
        yield [_without(each, name) if each[0] == "submit" else each for each in script]


def _after_a_drain(script: Script) -> Iterator[Script]:
    """An idle engine has forgotten much, but the streams are as slow as they were."""
    for at in reversed(range(len(script) - 1)):
        if script[at] == ("drain",):
            yield [each for each in script[:at] if each[0] == "delay"] + script[at + 1 :]


def _joined_ticks(script: Script) -> Iterator[Script]:
    for at, (first, second) in enumerate(itertools.pairwise(script)):
        if first[0] == second[0] == "tick":
            yield [*script[:at], ("tick", first[1] + second[1]), *script[at + 2 :]]


def _simpler_everywhere(script: Script) -> Iterator[Script]:
    """All prompts alike first, so that those that started alike still do."""
    for change in (lambda t: t[len(t) // 2 :], lambda t: t[1:], lambda t: [0] * len(t)):
        yield [_with(e, change(e[2]), e[3]) if e[0] == "submit" else e for e in script]
    for at, operation in enumerate(script):
        for simpler in _simpler(operation):
            yield [*script[:at], simpler, *script[at + 1 :]]


def _simpler(operation: Operation) -> Iterator[Operation]:
    if operation[0] == "submit":
        _, number, prompt, answer, _ = operation
        yield from (_with(operation, prompt, tokens) for tokens in shorter(answer))
        own = [number % 100 + 10] * len(prompt)  # easy to read, and still unlike other prompts
        yield from (_with(operation, tokens, answer) for tokens in [*shorter(prompt), own])
        yield from (_without(operation, name) for name in operation[4])
    elif operation[0] in ("tick", "delay"):
        *head, count = operation
        yield from ((*head, fewer) for fewer in (1, count // 2, count - 1) if fewer > 0)


def _with(submit: Operation, prompt: list[int], answer: list[int]) -> Operation:
    return *submit[:2], prompt, answer, fitted(submit[4], len(prompt))


def _without(submit: Operation, option: str) -> Operation:
    return *submit[:4], {name: value for name, value in submit[4].items() if name != option}


SIMPLIFICATIONS = (
    _after_a_drain,
    _without_a_feature,
    without_a_stretch,
    _joined_ticks,
    _simpler_everywhere,
)
