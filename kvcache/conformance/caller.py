"""The oracle as a caller of the cache: it begins, feeds and releases sequences as a server does."""

import itertools
from random import Random
from typing import Any

from kvcache.conformance.prompts import Prompt, Prompts, fitted
from kvcache.conformance.runner import Runner


class Caller:
    """It uses only the `features` that it is given. While there is a `focus`, nothing grows."""

    def __init__(self, runner: Runner, features: frozenset[str], random: Random) -> None:
        features -= set(runner.setup.without)
        self.runner, self.features, self.random = runner, features, random
        self.setup, self.live = runner.setup, runner.live
        self.prompts = Prompts(runner.setup, features, random)
        self.focus: int | None = None
        description = runner.description
        self._needs_prompts = "prompt" in description.features and not description.empty_sequences
        self._names = itertools.count()
        self._options: dict[int, dict[str, Any]] = {}

    def do(self, name: str, *arguments: Any) -> bool:
        """Run an operation, and say whether the cache accepted it."""
        if name not in ("begin", "step", *self.features):
            return False
        if name in ("truncate", "remove", "shift", "divide", "release"):
            self.remember(arguments[0])
        return self.runner.run((name, *arguments))

    def remember(self, seq: int, *more: int) -> None:
        if seq in self.live:
            self.prompts.remember(self.live[seq], self._options.get(seq, {}), list(more))

    def prompt(self) -> Prompt:
        if self._needs_prompts and "prompt" not in self.features:
            return self.prompts.stranger(self.prompts.size())  # so that nothing is reused
        live = [(model.tokens, self._options.get(seq, {})) for seq, model in self.live.items()]
        return self.prompts.related(live)

    def some_sequence(self) -> int | None:
        """A live sequence, often the one that was used last."""
        if self.focus in self.live:
            return self.focus
        if not self.live:
            empty = self.runner.description.empty_sequences and self.prompts.chance(0.5)
            if (seq := self.begin(*(([], {}) if empty else self.prompt()))) is None:
                return None
            self.prefill(seq)
            self.grow(seq, self.prompts.size())
        last = next(iter(self.runner.trace[-1][1:]), None)
        recent = isinstance(last, int) and last in self.live and self.prompts.chance(0.5)
        return last if recent else self.random.choice(list(self.live))

    def begin(
        self, tokens: list[int], options: dict[str, Any], spared: int | None = None
    ) -> int | None:
        self.make_way(spared)
        if len(self.live) > self.setup.sequences + 1:
            return None
        if tokens:
            self.prompts.sent.append((tokens, options))
        return self._begin(tokens, options)

    def fork(self, seq: int) -> int | None:
        self.make_way(seq)
        self._options[new := next(self._names)] = self._options.get(seq, {})
        return new if self.do("fork", seq, new) else None

    def restore(self, name: str) -> int | None:
        return new if self.do("restore", new := next(self._names), name) else None

    def send(self, tokens: list[int], options: dict[str, Any], answer: int | None = None) -> None:
        """A request, which may be left unfinished, and may be left live."""
        if (seq := self.begin(tokens, options)) is None:
            return
        if self.prompts.chance(0.9):
            self.prefill(seq)
            self.grow(seq, answer or self.random.choice([0, 1, self.prompts.size()]))
        if self.prompts.chance(0.6):
            self.do("release", seq)

    def ask(self, tokens: list[int], options: dict[str, Any]) -> None:
        """See what the cache has of some tokens, and leave it as nearly as it was as can be."""
        if "prompt" not in self.features or len(self.live) > self.setup.sequences + 1:
            return
        if (seq := self._begin([*tokens, 0], fitted(options, len(tokens) + 1))) is None:
            return
        if self.live[seq].rows and not self.runner.shows_all:
            self.do("step", seq, [0])  # only its result can tell whether the hit was right
        if "release" in self.features:
            self.runner.run(("release", seq))

    def prefill(self, seq: int) -> None:
        """As a scheduler would, stopping where checkpoints may be due; or sometimes all at once."""
        model, setup = self.live[seq], self.setup
        careful, total = self.prompts.chance(0.85), len(model.rows) + len(model.prompt)
        marks = [total - 1, *self._options[seq].get("checkpoint_at", [])]
        if self.prompts.chance(0.3):  # other requests have used up the step's budget
            marks.append(self.random.randint(0, total))
        if "block_reuse" in setup.promises:
            marks.append((total - 1) // setup.block_size * setup.block_size)
        if len(model.prompt) > 4 * setup.max_batch:
            self.hurry(seq, len(model.prompt) - 2 * setup.max_batch)
        while left := len(model.prompt):
            at, interval = len(model.rows), setup.checkpoint_interval
            stops = [interval - at % interval, setup.max_batch, *(mark - at for mark in marks)]
            count = min(n for n in stops if n > 0) if careful and left > 1 else left
            if not self.do("step", seq, [0] * count):
                return

    def prefill_together(self, seqs: list[int]) -> None:
        """In batches, until their prompts are done or a batch is refused."""
        while left := {seq: count for seq in seqs if (count := len(self.live[seq].prompt))}:
            parts = [(seq, [0] * min(count, self.setup.max_batch)) for seq, count in left.items()]
            if not self.do("batch", parts):
                return

    def hurry(self, seq: int, count: int) -> None:
        """Add `count` tokens in one step if the cache takes that, or else in whole batches."""
        model, setup = self.live[seq], self.setup
        stop = len(model.rows) + count
        for size in sorted({count, count - stop % setup.checkpoint_interval}, reverse=True):
            if size > 0 and self.do("step", seq, self.prompts.tokens(size)):
                break
        self.grow(seq, stop - len(model.rows), setup.max_batch)

    def grow(self, seq: int, count: int, most: int | None = None) -> None:
        """Add `count` tokens, in steps of at `most` so many."""
        most = most or self.random.choice([1 + count // 4, self.setup.max_batch])
        while count > 0 and self.focus is None:
            if self.do("step", seq, self.prompts.tokens(min(count, most))):
                count -= most
            elif min(count, most) > self.setup.max_batch:
                most = self.setup.max_batch
            else:
                return

    def make_way(self, spared: int | None = None) -> None:
        """Keep to about as many sequences as the cache was sized for."""
        while len(self.live) >= self.setup.sequences + self.prompts.chance(0.2):
            others = [seq for seq in self.live if seq != spared]
            if not others or not self.do("release", self.random.choice(others)):
                return

    def _begin(self, tokens: list[int], options: dict[str, Any]) -> int | None:
        self._options[seq := next(self._names)] = options
        return seq if self.do("begin", seq, tokens, options) else None
