"""What users do with a cache, as short random runs of operations.

Nothing here knows of any engine's faults. Sizes crowd around the edges of blocks, windows, chunks,
checkpoints and the capacity, and prompts are made of pieces of earlier sequences, from so few
distinct tokens that equal blocks turn up after different pasts.
"""

import itertools
from random import Random
from typing import Any

from kvcache.conformance.runner import Runner
from kvcache.conformance.targets import IDENTITY
from kvcache.layers import attention_layers

_Prompt = tuple[list[int], dict[str, Any]]
_IDENTITY = IDENTITY[1:]


class Scenarios:
    """Each public method is one thing that a user does, with the `features` that are allowed."""

    def __init__(self, runner: Runner, features: frozenset[str]) -> None:
        self._runner, self._features, self._setup = runner, features, runner.setup
        self._live = runner.live
        self._focus: int | None = None  # the sequence of a `chain`
        self._names = itertools.count()
        self._prompts: list[_Prompt] = []
        self._options: dict[int, dict[str, Any]] = {}
        setup = runner.setup
        reaches = [each.window or each.chunk for each in attention_layers(setup.layers).values()]
        self._units = [
            setup.block_size,
            setup.checkpoint_interval,
            *filter(None, [*reaches, setup.exact_recent]),
        ]

    def request(self, random: Random) -> None:
        """A prompt, maybe an answer, and maybe the end; maybe all of it again."""
        prompt = self._prompt(random)
        if random.random() < 0.5:
            self._send(random, *prompt, random.choice([None, 3 * max(self._units)]))
        self._send(random, *prompt)

    def lookalike(self, random: Random) -> None:
        """Two prompts that barely differ: in one token, or in one part of the identity."""
        tokens, options = self._prompt(random)
        if not tokens:
            return
        ways = ["token", *(name for name in _IDENTITY[:-1] if name in self._features)]
        way, other_tokens = random.choice(ways), list(tokens)
        first = {} if way == "token" else {way: self._identity(random, way, len(tokens), None)}
        if way == "token":
            at = random.randrange(len(tokens))
            other_tokens[at : at + 2] = reversed(tokens[at : at + 2])
            other_tokens[at] ^= random.random() < 0.5 and tokens[at] < 2
            second = {}
        elif way in ("salt", "adapter") and {"salt", "adapter"} <= self._features:
            options |= {"salt": None, "adapter": None}
            second = {random.choice(["salt", "adapter"]): random.choice([first[way], "y"])}
        else:
            second = {way: self._identity(random, way, len(tokens), first[way])}
        for prompt, identity in ((tokens, first), (other_tokens, second)):
            self._send(random, prompt, fitted(options | identity, len(tokens)))

    def echo(self, random: Random) -> None:
        """Change a sequence and go on; then someone sends just what it has become."""
        if "prompt" in self._features and (seq := self._any(random)) is not None:
            self._focus = seq
            random.choice([self.edit, self.edit, self.truncate])(random)
            self._focus = None
            self._grow(random, seq, random.choice([1, self._setup.block_size]))
            self._remember(seq, [0])
            self._send(random, *self._prompts[-1])

    def decode(self, random: Random) -> None:
        if (seq := self._any(random)) is not None:
            self._grow(random, seq, self._size(random, len(self._live[seq].rows)))

    def batch(self, random: Random) -> None:
        self._do("batch", self._parts(random))

    def abort(self, random: Random) -> None:
        """A step is abandoned, and someone may then send the tokens that it had."""
        parts = self._parts(random)
        if self._do("abort", parts) and "prompt" in self._features:
            seq, tokens = self._runner.trace[-1][1][0]
            self._remember(seq, [*tokens, 0])

    def fill(self, random: Random) -> None:
        """Ask for about all the room that is left."""
        if (seq := self._any(random)) is not None:
            held = len({id(row) for each in self._live.values() for row in each.rows})
            count = self._setup.capacity - held + random.choice([-8, -1, 0, 0, 1])
            self._grow(random, seq, count, random.choice([count, self._setup.max_batch]))

    def fork(self, random: Random) -> None:
        if "fork" in self._features and (seq := self._any(random)) is not None:
            self._make_way(random, seq)
            if self._do("fork", seq, new := next(self._names)):
                self._options[new] = self._options.get(seq, {})

    def truncate(self, random: Random) -> None:
        if (seq := self._any(random)) is None:
            return
        length = len(self._live[seq].rows)
        back = random.choice([1, self._setup.rewind, self._setup.rewind + 2, self._size(random)])
        wanted = random.choice([max(length - back, 0), self._cut(random, length)])
        if not self._do("truncate", seq, wanted) and self._runner.promises.nearest:
            self._do("truncate", *self._runner.promises.nearest)
        self._grow(random, seq, random.choice([0, 1]))

    def draft(self, random: Random) -> None:
        """Pin a length, go on, and come back."""
        if (seq := self._any(random)) is not None:
            length = len(self._live[seq].rows)
            self._do("checkpoint", seq)
            self._grow(random, seq, self._size(random))
            if random.random() < 0.3:
                self.request(random)
            self._do("truncate", seq, length)

    def edit(self, random: Random) -> None:
        """Drop, move or squeeze a range of positions; or drop one and close the gap."""
        if (seq := self._any(random)) is None:
            return
        end = self._live[seq].next_position
        start, stop = sorted(self._cut(random, end) for _ in range(2))
        upto, size = random.choice([stop, None, None]), self._size(random)
        how = random.choice(["remove", "shift", "divide", "close"])
        if how == "close":
            if self._do("remove", seq, start, stop) and start < stop:
                self._do("shift", seq, stop, None, start - stop)
        elif how == "remove":
            self._do(how, seq, start, random.choice([stop, upto]))
        elif how == "shift":
            self._do(how, seq, start, upto, random.choice([-1, 1, size, -size]))
        else:
            self._do(how, seq, random.choice([0, 0, start]), upto, random.choice([2, 3]))

    def save(self, random: Random) -> None:
        if "save" in self._features and (seq := self._any(random)) is not None:
            self._do("save", seq, f"saved {len(self._runner.saved)}")
            if random.random() < 0.5:
                self.restore(random)

    def restore(self, random: Random) -> None:
        if names := list(self._runner.saved):
            self._make_way(random)
            if self._do("restore", new := next(self._names), random.choice([*names, names[-1]])):
                self._grow(random, new, random.choice([0, 1]))

    def restart(self, random: Random) -> None:
        """The process ends, and the next is sent a recent prompt again."""
        if "restart" in self._features:
            recent = self._prompts[-1:]
            for seq in list(self._live):
                self._release(seq)
            if self._do("restart") and "prompt" in self._features and self._prompts:
                self._send(random, *random.choice([*recent, self._prompts[-1]]))

    def release(self, random: Random) -> None:
        if self._live:
            self._release(random.choice(list(self._live)))

    def chain(self, random: Random) -> None:
        """Several changes to one sequence with no step between, for caches that put work off."""
        if (seq := self._any(random)) is None:
            return
        self._focus = seq
        changes = [self.edit, self.edit, self.fork, self.truncate, self.save, self.abort]
        for change in random.sample(changes, 4):
            change(random)
        self._focus = None

    def wind_down(self) -> None:
        """Some faults show only in a later step, once all is released, or in what was saved."""
        for seq in list(self._live):
            self._do("step", seq, [0])
        for seq in list(self._live):
            self._release(seq)
        for name in list(self._runner.saved)[-6:]:
            if self._do("restore", new := next(self._names), name):
                self._do("step", new, [0])
                self._release(new)

    def _do(self, name: str, *arguments: Any) -> bool:
        return name in ("begin", "step", *self._features) and self._runner.run((name, *arguments))

    def _send(
        self, random: Random, prompt: list[int], options: dict[str, Any], answer: int | None = None
    ) -> None:
        if (seq := self._begin(random, prompt, options)) is None:
            return
        if random.random() < 0.9:
            self._prefill(random, seq)
            self._grow(random, seq, answer or random.choice([0, 1, self._size(random)]))
        if random.random() < 0.6:
            self._release(seq)

    def _size(self, random: Random, offset: int = 0) -> int:
        """A count of tokens that, from `offset`, ends at or beside an edge."""
        unit = random.choice(self._units)
        edge = unit * random.choice([1, 1, 1, 2, 3]) - offset % unit + random.choice([-1, 0, 0, 1])
        return max(1, min(random.choice([edge, edge, random.randint(1, 6)]), self._setup.capacity))

    def _cut(self, random: Random, length: int) -> int:
        """A place from 0 to `length`."""
        unit, anywhere = random.choice(self._units), random.randint(0, length)
        edge = anywhere // unit * unit + random.choice([-1, 0, 0, 1])
        return min(max(random.choice([anywhere, edge, edge, length - 1, length]), 0), length)

    def _tokens(self, random: Random, count: int) -> list[int]:
        largest = self._setup.vocabulary - 1
        alphabet = [0, 1, min(random.choice([2, 2, 256, 65_536, largest]), largest)]
        return random.choices(alphabet, [6, 3, 1], k=max(count, 0))

    def _any(self, random: Random) -> int | None:
        """A live sequence, often the one that was used last."""
        if self._focus in self._live:
            return self._focus
        if not self._live:
            prompt = self._prompt(random) if random.random() < 0.5 else ([], {})
            if (seq := self._begin(random, *prompt)) is None:
                return None
            self._prefill(random, seq)
            self._grow(random, seq, self._size(random))
        last = next(iter(self._runner.trace[-1][1:]), None)
        recent = isinstance(last, int) and last in self._live and random.random() < 0.5
        return last if recent else random.choice(list(self._live))

    def _parts(self, random: Random) -> list[tuple[int, list[int]]]:
        self._any(random)
        chosen = random.sample(list(self._live), min(len(self._live), random.randint(1, 3)))
        return [
            (seq, self._tokens(random, random.choice([1, self._size(random)]))) for seq in chosen
        ]

    def _grow(self, random: Random, seq: int, count: int, most: int | None = None) -> None:
        most = most or random.choice([1 + count // 4, self._setup.max_batch])
        while (
            count > 0
            and self._focus is None
            and self._do("step", seq, self._tokens(random, min(count, most)))
        ):
            count -= most

    def _prefill(self, random: Random, seq: int) -> None:
        """As a scheduler would, stopping where checkpoints may be due; or sometimes all at once."""
        model, interval = self._live[seq], self._setup.checkpoint_interval
        careful, wanted = random.random() < 0.85, self._options[seq].get("checkpoint_at", [])
        while left := len(model.prompt):
            at = len(model.rows)
            stops = [
                left - 1,
                interval - at % interval,
                self._setup.max_batch,
                *(n - at for n in wanted),
            ]
            count = min(n for n in stops if n > 0) if careful and left > 1 else left
            if not self._do("step", seq, [0] * count):
                return

    def _make_way(self, random: Random, spared: int | None = None) -> None:
        """Keep to about as many sequences as the cache was sized for."""
        while len(self._live) >= self._setup.sequences + (random.random() < 0.2):
            others = [seq for seq in self._live if seq != spared]
            if not others or not self._release(random.choice(others)):
                return

    def _begin(self, random: Random, prompt: list[int], options: dict[str, Any]) -> int | None:
        self._make_way(random)
        if len(self._live) > self._setup.sequences + 1:
            return None
        seq = next(self._names)
        self._options[seq] = options
        if prompt:
            self._prompts.append((prompt, options))
        return seq if self._do("begin", seq, prompt, options) else None

    def _release(self, seq: int) -> bool:
        self._remember(seq, [])
        return self._do("release", seq)

    def _remember(self, seq: int, more: list[int]) -> None:
        """Keep a sequence as it is now, and `more` tokens, as the stuff of later prompts."""
        model, options = self._live[seq], dict(self._options.get(seq, {}))
        if "positions" in self._features:
            plain = model.positions == list(range(len(model.rows)))
            options["positions"] = None if plain else model.positions
        self._prompts.append((model.tokens + more, fitted(options, len(model.rows) + len(more))))

    def _prompt(self, random: Random) -> _Prompt:
        """Some of an earlier prompt or sequence, a new ending, and maybe another identity."""
        if "prompt" not in self._features:
            return [], {}
        known = self._prompts[-6:] + [
            (s.tokens, self._options.get(n, {})) for n, s in self._live.items()
        ]
        base, old = random.choice(known) if known and random.random() < 0.85 else ([], {})
        tokens = base[: random.choice([len(base), self._cut(random, len(base))])][
            : self._setup.capacity * 2 // 3
        ]
        tokens += self._tokens(
            random, random.choice([not tokens, 1, self._size(random, len(tokens))])
        )
        options = fitted(old, len(tokens))
        for name in _IDENTITY:
            if name in self._features and random.random() < 0.15:
                options[name] = self._identity(random, name, len(tokens), options.get(name))
        return tokens, {name: value for name, value in options.items() if value}

    def _identity(self, random: Random, name: str, length: int, old: Any) -> Any:
        start = min(self._cut(random, length), length - 1)
        stop = min(start + self._size(random), length)
        if name == "media":
            start, stop = old[0][:2] if old else (start, stop)
            return [(start, stop, random.choice(["a", "b"]) + "0" * 31 + random.choice(["a", "b"]))]
        if name == "bidirectional":
            earlier = [span for span in old or () if span[1] <= start and random.random() < 0.7]
            return [*earlier, (start, stop)]
        if name == "positions":
            strides = [int(not start < index < stop) for index in range(length)]
            strides[stop % length] += random.choice([0, 2, self._size(random)])
            return [total - 1 for total in itertools.accumulate(strides)]
        return [start] if name == "checkpoint_at" else random.choice([None, "x", "x", "y"])


def fitted(options: dict[str, Any], length: int) -> dict[str, Any]:
    """A prompt's options, cut or extended to suit a prompt of `length` tokens."""
    new = dict(options) if length else {}
    for name in new.keys() & {"media", "bidirectional"}:
        new[name] = [item for item in new[name] or () if item[1] <= length]
    if old := new.get("positions"):
        new["positions"] = [*old, *range(old[-1] + 1, old[-1] + 1 + length)][:length]
    return {name: value for name, value in new.items() if value}
