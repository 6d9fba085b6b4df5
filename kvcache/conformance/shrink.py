"""Cut a failing script down to a few small operations that still fail."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kvcache.conformance.prompts import Image, fitted
from kvcache.conformance.runner import Operation, named_sequences
from kvcache.conformance.targets import IDENTITY

Script = list[Operation]
Simplification = Callable[[Script], Iterator[Script]]
Circumstance = Callable[[Script], Script]
"""It takes itself out of a script, and leaves alone one that does not have it."""
_SHORT = 30  # operations, below which trying each in turn is cheap


def shrink(
    script: Script,
    simplifications: Iterable[Simplification],
    failing: Callable[[Script], Script | None],
    is_spent: Callable[[], bool],
) -> Script:
    """`failing` runs a candidate, and if it still fails gives the operations that were run."""
    tried: set[str] = set()
    improved = True
    while improved:
        improved = False
        for candidates in simplifications:
            skip = 0
            while True:
                for number, candidate in enumerate(candidates(script)):
                    if is_spent():
                        return script
                    if number < skip or repr(candidate) in tried:
                        continue
                    tried.add(repr(candidate))
                    if (ran := failing(candidate)) and _size(ran) < _size(script):
                        script, skip, improved = ran, number, True
                        break
                else:
                    break
    return script


def _size(script: Script) -> tuple[int, int, int]:
    return len(script), sum(map(_count, script)), sum(map(_weight, script))


def _count(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + sum(map(_count, value)) if isinstance(value, list | tuple) else 1


def _weight(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_weight, value))
    return abs(value) if isinstance(value, int) else 0


def _without_a_sequence(script: Script) -> Iterator[Script]:
    """Without many at first, since a long history has hundreds."""
    names = list(dict.fromkeys(seq for operation in script for seq in named_sequences(operation)))
    size = 1 << len(names).bit_length()
    while size := size // 2:
        for start in range(0, len(names), size):
            gone = set(names[start : start + size])
            yield [each for each in script if gone.isdisjoint(named_sequences(each)[-1:])]
    for name in dict.fromkeys(operation[0] for operation in script):
        yield [operation for operation in script if operation[0] != name]


def without_a_stretch(script: Script) -> Iterator[Script]:
    size = 1 << len(script).bit_length()
    while size := size // 2:
        for start in range(0, len(script), size):
            yield script[:start] + script[start + size :]


def _with_fewer_tokens(script: Script) -> Iterator[Script]:
    """Shorten all prompts and steps alike, or else leave out one step."""
    for change in (lambda t: t[:2], lambda t: t[len(t) // 2 :], lambda t: t[1:] or t):
        yield _same_distances(script, [_with_tokens(each, change) for each in script])
    if any(name == "truncate" for name, *_ in script) and len(script) < _SHORT:
        for at, (name, *arguments) in enumerate(script):
            if name == "step":
                yield _same_distances(
                    script, [*script[:at], (name, arguments[0], []), *script[at + 1 :]]
                )


def _same_distances(old: Script, new: Script) -> Script:
    """`new`, with each truncation going back as far as it did before steps were shortened."""
    lost: collections.Counter[int] = collections.Counter()
    script = []
    for before, operation in zip(old, new, strict=True):
        if operation[0] == "step":
            lost[operation[1]] += len(before[2]) - len(operation[2])
        elif operation[0] == "fork":
            lost[operation[2]] = lost[operation[1]]
        elif operation[0] == "truncate":
            operation = *operation[:2], max(operation[2] - lost[operation[1]], 0)
        script.append(operation)
    return script


def _rewired(script: Script) -> Iterator[Script]:
    """Use the original in place of a copy, join two steps, or shorten every prompt alike."""
    saved = {operation[2]: operation[1] for operation in script if operation[0] == "save"}
    for at, (name, *arguments) in enumerate(script):
        before, after = script[:at], script[at + 1 :]
        if name == "fork":
            yield before + _renamed(after, {arguments[1]: arguments[0]})
        elif name == "restore":
            yield before + _renamed(after, {arguments[0]: saved[arguments[1]]})
        elif name == "step" and after and after[0][:2] == (name, arguments[0]):
            yield [*before, (name, arguments[0], arguments[1] + after[0][2]), *after[1:]]
        elif name == "begin" and arguments[1]:
            seq, prompt, _ = arguments
            yield [*before, (name, seq, [], {}), ("step", seq, prompt[:-1]), *after]
    for change in (
        lambda t: t[len(t) // 2 :],
        lambda t: t[1:],
        lambda t: t[:-1],
        lambda t: [0] * len(t),
    ):
        yield [
            _with_prompt(each, change(each[2])) if each[0] == "begin" else each for each in script
        ]
    yield [_with_tokens(each, lambda t: [0] * len(t)) for each in script]
    for option in IDENTITY[1:]:
        yield [_without_option(each, option) if each[0] == "begin" else each for each in script]
    for at in range(max((len(_images(each)) for each in script), default=0)):
        yield [_without_image(each, at) if len(_images(each)) > 1 else each for each in script]


def _put_off(script: Script) -> Iterator[Script]:
    """Give a sequence's tokens to its next step, where either of the two is in a batch."""
    for at, operation in enumerate(script):
        for seq, tokens in (old := _parts(operation)).items():
            to = next((n for n in range(at + 1, len(script)) if seq in _parts(script[n])), None)
            if to is not None and "batch" in (operation[0], script[to][0]):
                new, others = _parts(script[to]), {s: old[s] for s in old if s != seq}
                before = [*script[:at], *_stepping(others), *script[at + 1 : to]]
                yield [*before, *_stepping(new | {seq: tokens + new[seq]}), *script[to + 1 :]]


def _parts(operation: Operation) -> dict[int, list[int]]:
    """The tokens of a step or a batch, by sequence."""
    name, *arguments = operation
    return dict([arguments] if name == "step" else arguments[0] if name == "batch" else ())


def _stepping(parts: dict[int, list[int]]) -> Script:
    """A batch, a step or nothing."""
    if len(parts) > 1:
        return [("batch", list(parts.items()))]
    return [("step", *part) for part in parts.items()]


def _pooled(script: Script) -> Iterator[Script]:
    """Where only the amount of tokens matters, give one sequence's to another."""
    steps = [at for at, operation in enumerate(script) if operation[0] == "step"]
    begins = [operation for operation in script if operation[0] == "begin"]
    for (_, seq, *rest), at in itertools.product(begins, steps):
        if script[at][1] != seq:
            own = [each[2] for each in script if each[:2] == ("step", seq)]
            padded = [
                *script[:at],
                (*script[at][:2], sum([rest[0][:-1], *own], script[at][2])),
                *script[at + 1 :],
            ]
            yield [each for each in padded if named_sequences(each)[-1:] != [seq]]
    for first, second in itertools.combinations(steps, 2):
        for gains, loses in ((first, second), (second, first)):
            joined = (*script[gains][:2], script[gains][2] + script[loses][2])
            yield [joined if at == gains else each for at, each in enumerate(script) if at != loses]


def _simpler_everywhere(script: Script) -> Iterator[Script]:
    for at, operation in enumerate(script):
        for simpler in _simpler(operation):
            yield [*script[:at], simpler, *script[at + 1 :]]


def _simpler(operation: Operation) -> Iterator[Operation]:
    if not operation[1:]:
        return
    name, first, *rest = operation
    if name == "begin":
        yield from (_with_prompt(operation, prompt) for prompt in [[], *shorter(rest[0])])
        yield from (_without_option(operation, option) for option in rest[1])
    elif name == "step":
        yield from ((name, first, tokens) for tokens in shorter(rest[0]))
    elif name == "speculate":
        draft, accepted = rest
        yield "step", first, draft[:accepted]
        yield from ((name, first, t, min(accepted, len(t))) for t in shorter(draft))
    elif name in ("batch", "abort"):
        for at, (seq, tokens) in enumerate(first):
            yield "step", seq, tokens
            yield name, first[:at] + first[at + 1 :]
            yield from ((name, [*first[:at], (seq, t), *first[at + 1 :]]) for t in shorter(tokens))
    elif name in ("truncate", "remove", "shift", "divide"):
        for at, old in enumerate(rest):
            smaller = [] if old is None else [0, 1, int(old / 2), old - 1 if old > 0 else old + 1]
            for new in [None, *smaller] if at == 1 else smaller:
                numbers: list[Any] = [*rest[:at], new, *rest[at + 1 :]]
                ordered = len(numbers) < 2 or numbers[1] is None or numbers[0] <= numbers[1]
                if ordered and numbers[2:] != [0]:
                    yield name, first, *numbers
        if name != "truncate" and rest[1] is not None:
            yield name, first, rest[0] // 2, rest[0] // 2 + min(rest[1] - rest[0], 1), *rest[2:]


def shorter(tokens: list[int]) -> list[list[int]]:
    half = len(tokens) // 2
    return [
        tokens[:1],
        tokens[:half],
        tokens[: half + half // 2],
        tokens[:-1],
        tokens[1:],
        [0] * len(tokens),
    ]


def _with_prompt(begin: Operation, prompt: list[int]) -> Operation:
    return *begin[:2], prompt, fitted(begin[3], len(prompt))


def _with_tokens(operation: Operation, change: Callable[[list[int]], list[int]]) -> Operation:
    if operation[0] == "begin":
        return _with_prompt(operation, change(operation[2]))
    return (*operation[:2], change(operation[2])) if operation[0] == "step" else operation


def _without_option(begin: Operation, option: str) -> Operation:
    return *begin[:3], {name: value for name, value in begin[3].items() if name != option}


def _images(operation: Operation) -> list[Image]:
    return list(operation[3].get("media", ())) if operation[0] == "begin" else []


def _without_image(begin: Operation, at: int) -> Operation:
    images = _images(begin)
    return *begin[:3], begin[3] | {"media": images[:at] + images[at + 1 :]}


def _renamed(script: Script, names: dict[int, int]) -> Script:
    def renamed(name: str, *arguments: Any) -> Operation:
        if name in ("batch", "abort"):
            return name, [(names.get(seq, seq), tokens) for seq, tokens in arguments[0]]
        count = 2 if name == "fork" else 1
        return name, *(names.get(seq, seq) for seq in arguments[:count]), *arguments[count:]

    return [renamed(*operation) for operation in script]


def renumbered(script: Script) -> Script:
    order = dict.fromkeys(seq for operation in script for seq in named_sequences(operation))
    return _renamed(script, {seq: number for number, seq in enumerate(order)})


def _without_several_images(script: Script) -> Script:
    return [operation for operation in script if len(_images(operation)) < 2]


def _without_earlier_batches(script: Script) -> Script:
    """Each batch before the last operation becomes steps."""
    steps: Script = []
    for operation in script[:-1]:
        steps += [("step", *part) for part in _parts(operation).items()] or [operation]
    return steps + script[-1:]


CIRCUMSTANCES = (_without_several_images, _without_earlier_batches)
"""What tells apart two faults of a cache that need the same features.

To confuse a prompt's images with each other is not to misjudge one image. And a batch that leaves
the cache wrong is not one whose own results are wrong.
"""

SIMPLIFICATIONS = (
    _without_a_sequence,
    _with_fewer_tokens,
    without_a_stretch,
    _rewired,
    _put_off,
    _simpler_everywhere,
    _pooled,
)
"""Those for a cache's script."""
