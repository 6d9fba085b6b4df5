"""What a cache's settings cost on one model and one text: memory, accuracy and speed."""

import argparse
import inspect
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import kvcache as kv
from kvcache._util.arrays import Floats
from kvcache.engine.model import Model
from kvcache.engine.text import Tokenizer
from kvcache.tensors.formats.table import named

PIECES, PIECE_TOKENS = 4, 512
"""How much text a calibration is learnt from."""
CHARACTERS_A_TOKEN = 32  # far above any tokenizer's mean

_MOST_SCORED = 2048  # tokens, for each of which the exact distribution is kept
_DECODED = 16  # tokens that are timed one by one

Progress = Callable[[int], None] | None
"""Is told how many of the text's tokens have been run."""


class Setting(NamedTuple):
    k: str
    v: str
    exact_recent: int = 0
    calibrated: bool = False

    @classmethod
    def parse(cls, name: str) -> "Setting":
        """From `KEYS[/VALUES][+EXACT_RECENT][:calibrated]`."""
        pattern = r"(\w+)(?:/(\w+))?(?:\+(\d{1,9}))?(:calibrated)?"
        if not (found := re.fullmatch(pattern, name.strip().lower(), re.ASCII)):
            raise kv.InvalidInputError(
                f"{name!r} is not a setting such as q8_0, q8_0/tq4 or tq4+32:calibrated"
            )
        k, v = named(found[1]), named(found[2] or found[1])
        if k.exact and v.exact and (found[3] or found[4]):
            raise kv.InvalidInputError(f"{name!r} quantises nothing, so give its formats alone")
        return cls(k.name, v.name, int(found[3] or 0), bool(found[4]))

    def __str__(self) -> str:
        formats = self.k if self.k == self.v else f"{self.k}/{self.v}"
        recent = f"+{self.exact_recent}" if self.exact_recent else ""
        return formats + recent + ":calibrated" * self.calibrated

    @property
    def arguments(self) -> dict[str, Any]:
        """For `Cache` and `plan`, but for the calibration."""
        return {"k": self.k, "v": self.v, "exact_recent": self.exact_recent}

    def bits(self, model: Model, capacity: int) -> float:
        """All that such a cache allocates, for each value that one in f16 has room for."""
        ours, f16 = (kv.plan(model.layers, capacity, **each) for each in (self.arguments, {}))
        return 16 * ours.nbytes / f16.nbytes


@dataclass(frozen=True)
class Result:
    kl: float
    """The mean KL divergence of the next token's distribution from an f32 cache's, in nats."""
    top1: float
    """The share of tokens at which the likeliest next one is the same."""
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


class _Step(NamedTuple):
    seconds: float
    scored: slice
    """Which of the text's scored tokens it has."""
    log_probabilities: Floats


class Trial:
    """Scores tokens of a text's second half, where the context is long, against an f32 cache."""

    def __init__(self, model: Model, tokens: list[int]) -> None:
        self._model, self._tokens, half = model, tokens, len(tokens) // 2
        self._scored = np.arange(half, len(tokens), -(-half // _MOST_SCORED))

    def exact(self, progress: Progress = None) -> Floats:
        """The log-probabilities after each scored token, with an f32 cache."""
        exact = np.empty((len(self._scored), len(self._model.embedding)), np.float32)
        for step in self._run({"k": "f32", "v": "f32"}, progress):
            exact[step.scored] = step.log_probabilities
        return exact

    def measure(
        self,
        setting: Setting,
        exact: Floats,
        calibration: "kv.Calibration | None" = None,
        progress: Progress = None,
    ) -> Result:
        divergence, agreed, timed = 0.0, 0, []
        used = {"calibration": calibration if setting.calibrated else None}
        for step in self._run(setting.arguments | used, progress):
            ours, theirs = step.log_probabilities, exact[step.scored]
            divergence += float((np.exp(theirs) * (theirs - ours)).sum(dtype=float))
            agreed += int((ours.argmax(axis=1) == theirs.argmax(axis=1)).sum())
            timed.append(step.seconds)
        alone = _DECODED + 1  # a prompt's last token comes alone too
        prefill, decode = sum(timed[:-alone]), statistics.median(timed[-alone:])
        speeds = (len(self._tokens) - alone) / prefill, 1 / decode
        return Result(max(divergence, 0) / len(exact), agreed / len(exact), *speeds)

    def _run(self, settings: dict[str, Any], progress: Progress) -> Iterator[_Step]:
        model, tokens = self._model, self._tokens
        with kv.Cache(model.layers, len(tokens), prefix_caching=False, **settings) as cache:
            warm_up = tokens[: settings.get("exact_recent", 0) + 2 * _DECODED]
            with cache.begin(warm_up) as seq:  # so that no compiling is timed
                model.prefill(cache, seq)
            with cache.begin(tokens[:-_DECODED]) as seq:
                for chunk in [*seq.chunks(), *np.array(tokens[-_DECODED:])[:, None]]:
                    scored = slice(*self._scored.searchsorted([len(seq), len(seq) + len(chunk)]))
                    rows = self._scored[scored] - len(seq)
                    started = time.perf_counter()
                    # A decode step has its logits computed, whether or not they are scored.
                    logits = model.forward(
                        cache, {seq: chunk}, rows=rows if chunk[1:].size else None
                    )
                    seconds = time.perf_counter() - started
                    yield _Step(seconds, scored, _log_softmax(logits[: len(rows)]))
                    if progress:
                        progress(len(seq))


def default_text() -> str:
    """Prose that every Python has: its language reference, as `help()` shows it."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def default_calibration_text() -> str:
    """Text of another kind: the source of Python's argparse."""
    return inspect.getsource(argparse)


def calibration_pieces(tokenizer: Tokenizer, text: str, longest: int | None) -> list[list[int]]:
    """Pieces of one length from evenly spread places, each begun as the model's texts begin."""
    size, length = -(-len(text) // PIECES) or 1, min(PIECE_TOKENS, longest or PIECE_TOKENS)
    starts, most = range(0, len(text), size), min(size, length * CHARACTERS_A_TOKEN)
    pieces = [tokenizer.encode(text[start : start + most])[:length] for start in starts]
    return [piece[: min(map(len, pieces))] for piece in pieces]


def _log_softmax(logits: Floats) -> Floats:
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits
