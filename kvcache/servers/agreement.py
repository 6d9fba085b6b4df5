"""Tell a wrong warm answer from one that differs by rounding.

A healthy warm run sums in another order than a cold one, and quantised weights magnify that. How
much is rounding comes from `Controls` alone, never from the runs that are judged.
"""

import enum
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvcache.servers.dialects import Choice, Reply

_UNLIKELY = -6.0  # a logprob below this is mostly rounding
_LIKELY = -1.0
_STRETCH = 8  # the fewest tokens over which gaps are averaged
_LEAST_GAP, _MOST_GAP = 0.12, 0.5
_HEADROOM = 2.5  # times the median gap of the controls
_LEAST_RATE, _MOST_RATE = 0.04, 0.12  # at which rounding changes a greedy token
_CHANCE = 1e-4
_BROKEN_GAP = 10.0  # stands for the gap of an answer that has no logprob to compare


class Verdict(enum.StrEnum):
    SAME = "same"
    WRONG = "wrong"
    UNSURE = "unsure"


class Difference(NamedTuple):
    """How a warm reply differs from its reference."""

    reference: Reply
    warm: Reply
    gap: float | None
    """The mean difference of their logprobs in the worst stretch, if they have any."""
    tokens: float
    """How many were compared, up to and with the first that differs."""
    parted: bool


@dataclass
class Controls:
    """Differences between runs that reused nothing, so that a faulty cache cannot touch them."""

    repeated: list[Difference] = field(default_factory=list)
    """A prompt of one letter, again. They differ if the server never repeats itself."""
    split: list[Difference] = field(default_factory=list)
    """The same tokens, once decoded one by one and once prefilled. This is rounding itself."""
    restarted: list[Difference] = field(default_factory=list)
    """The same text with one of its first letters changed. This is rounding, and more."""


def compare(reference: Reply, warm: Reply, characters_per_token: float) -> Difference:
    gaps, sharpest = [], 0.0
    for one, other in zip(reference.choices, warm.choices, strict=False):
        if shifts := _shifts(one, other, _UNLIKELY):
            gaps.append(statistics.fmean(shifts))
        sharpest = max([sharpest, *_shifts(one, other, _LIKELY)])
        if one.token != other.token:
            break
    # The worst stretch of a long answer is larger by chance, so stretches grow with the answer.
    stretch = max(_STRETCH, len(gaps) // 2)
    starts = range(max(len(gaps) - stretch, 0) + 1) if gaps else ()
    worst = max((statistics.fmean(gaps[at : at + stretch]) for at in starts), default=None)
    if worst is not None:
        worst = max(worst, sharpest / _STRETCH)  # one wrong word in a long, right recital
    # An answer that was cut off inside a character ends in a replacement for it.
    texts = [reply.text.rstrip("\ufffd") for reply in (reference, warm)]
    agrees = [one == other for one, other in zip(*texts, strict=False)]
    parted = False in agrees
    same = agrees.index(False) if parted else len(agrees)
    return Difference(reference, warm, worst, same / characters_per_token + parted, parted)


def compare_warm(reference: Reply, warm: Reply, characters_per_token: float) -> Difference:
    """As `compare`, but a warm answer that ends early, or whose logprobs are NaN, differs too."""
    difference = compare(reference, warm, characters_per_token)
    # A server's count may be a little off, so the answer must fall short by half.
    expected = min(reference.answer_tokens or 0, warm.tokens_asked)
    has_ended = warm.answer_tokens is not None and 2 * warm.answer_tokens < expected
    has_ended = has_ended and len(warm.text) < len(reference.text)
    if has_ended and not difference.parted:
        difference = difference._replace(tokens=difference.tokens + 1, parted=True)
    is_nan = warm.choices and not warm.choices[0].logprobs
    is_broken = is_nan or (has_ended and not warm.text)
    has_logprobs = reference.choices and reference.choices[0].logprobs
    if is_broken and has_logprobs and difference.parted and difference.gap is None:
        return difference._replace(gap=_BROKEN_GAP)
    return difference


def _shifts(one: Choice, other: Choice, least: float) -> list[float]:
    """How far the logprob of each token moved, of those that reach `least` in either."""
    gaps = []
    for token in one.logprobs.keys() | other.logprobs.keys():
        known = [each.logprobs[token] for each in (one, other) if token in each.logprobs]
        if max(known) < least:
            continue
        if len(known) == 2:
            gaps.append(abs(known[0] - known[1]))
        elif listed := (other if token in one.logprobs else one).logprobs:
            gaps.append(max(known[0] - min(listed.values()), 0))  # it is below all those listed
    return gaps


class ByLogprobs:
    """Wrong is a gap beyond the `limit` in three trials. Up to `ordinary`, it is rounding."""

    method, most_trials = "logprobs", 8

    def __init__(self, controls: Controls) -> None:
        least = max(_LEAST_GAP, 3 * median_gap(controls.repeated))
        bound = median_gap(controls.restarted)
        if controls.split:
            rounding = min(median_gap(controls.split), bound)
            self.ordinary = self.limit = max(least, _HEADROOM * rounding)
        else:  # all that we have is a bound, which is far too high if the first letters matter
            self.limit = max(least, min(_HEADROOM * bound, _MOST_GAP))
            self.ordinary = max(least, self.limit / 2)

    def badness(self, difference: Difference) -> float:
        return difference.gap or 0

    def verdict(self, trials: Sequence[Difference]) -> Verdict:
        gaps = list(map(self.badness, trials))
        if sum(gap > self.limit for gap in gaps) >= 3:
            return Verdict.WRONG
        # Rounding passes its usual size now and then, but not by far.
        is_rare = 4 * sum(gap > self.ordinary for gap in gaps) <= len(gaps)
        return Verdict.SAME if is_rare and max(gaps) < 3 * self.limit else Verdict.UNSURE

    def can_tell(self, planted: Sequence[Difference], warm: Sequence[Difference]) -> bool:
        """Whether each planted fault stands out from the warm runs."""
        enough = min(3 * max(map(self.badness, warm)) + 1e-3, self.ordinary)
        is_apart = median_gap(planted) > 2 * median_gap(warm)
        return is_apart and min(map(self.badness, planted)) > enough

    def evidence(self, trials: Sequence[Difference]) -> str:
        beyond = [each for each in trials if self.badness(each) > self.limit]
        if median_gap(beyond) == _BROKEN_GAP:
            broken = sum(each.gap == _BROKEN_GAP for each in trials)
            return f"In {broken} of {len(trials)} trials it was empty, or its logprobs were NaN."
        return (
            f"In {len(beyond)} of {len(trials)} trials its logprobs were about "
            f"{median_gap(beyond):.2f} from the cold ones, where rounding explains up to "
            f"{self.limit:.2f}."
        )


class ByText:
    """Rounding changes a token now and then. Wrong is answers that part far sooner than that."""

    method, most_trials = "text", 12

    def __init__(self, controls: Controls) -> None:
        least, bound = max(_LEAST_RATE, 2 * _rate(controls.repeated)), _rate(controls.restarted)
        if controls.split:
            self._ordinary = self._limit = max(least, 2 * min(_rate(controls.split), bound))
        else:
            self._ordinary, self._limit = least, max(least, min(2 * bound, _MOST_RATE))

    def badness(self, difference: Difference) -> float:
        return 1 / difference.tokens if difference.parted else 0

    def verdict(self, trials: Sequence[Difference]) -> Verdict:
        parted, tokens = sum(each.parted for each in trials), sum(each.tokens for each in trials)
        if _poisson_tail(parted, self._limit * tokens) < _CHANCE:
            return Verdict.WRONG
        # One long agreement clears nothing, since a small fault may change no word.
        is_ordinary = len(trials) >= 3 and parted <= 1.5 * self._ordinary * tokens
        return Verdict.SAME if not parted or is_ordinary else Verdict.UNSURE

    def can_tell(self, planted: Sequence[Difference], warm: Sequence[Difference]) -> bool:
        """Whether each planted fault changed the text, and far sooner than warm runs do."""
        return all(each.parted for each in planted) and _rate(planted) > 5 * _rate(warm)

    def evidence(self, trials: Sequence[Difference]) -> str:
        places = [each.tokens for each in trials if each.parted]
        return (
            f"In {len(places)} of {len(trials)} trials it left the cold answer, typically at token "
            f"{statistics.median(places):.0f}, which is far sooner than rounding explains."
        )


def median_gap(differences: Sequence[Difference]) -> float:
    return statistics.median([each.gap for each in differences if each.gap is not None] or [0])


def _rate(differences: Sequence[Difference]) -> float:
    return sum(each.parted for each in differences) / max(sum(e.tokens for e in differences), 1)


def _poisson_tail(count: int, mean: float) -> float:
    """The chance of at least `count` events."""
    return 1 - sum(math.exp(-mean) * mean**k / math.factorial(k) for k in range(count))
