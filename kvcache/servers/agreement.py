"""Tell a wrong warm answer from one that differs by rounding.

Two cold runs agree exactly, while a healthy warm run sums in another order and does not. So repeats
cannot calibrate the tolerance, and it rests on measurements, which docs/server.md gives.
"""

import enum
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kvcache.servers.dialects import Choice, Reply

_UNLIKELY = -6.0  # a logprob below this is mostly rounding
_STRETCH = 8  # the fewest tokens over which gaps are averaged
_LEAST_GAP, _MOST_GAP = 0.12, 0.25
_LEAST_RATE, _MOST_RATE = 0.04, 0.12  # at which rounding changes a greedy token
_CHANCE = 1e-4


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


def compare(reference: Reply, warm: Reply, characters_per_token: float) -> Difference:
    gaps = []
    for one, other in zip(reference.choices, warm.choices, strict=False):
        if (gap := _gap(one, other)) is not None:
            gaps.append(gap)
        if one.token != other.token:
            break
    # The worst stretch of a long answer is larger by chance, so stretches grow with the answer.
    stretch = max(_STRETCH, len(gaps) // 2)
    starts = range(max(len(gaps) - stretch, 0) + 1) if gaps else ()
    worst = max((statistics.fmean(gaps[at : at + stretch]) for at in starts), default=None)
    # An answer that was cut off inside a character ends in a replacement for it.
    texts = [reply.text.rstrip("\ufffd") for reply in (reference, warm)]
    agrees = [one == other for one, other in zip(*texts, strict=False)]
    parted = False in agrees
    same = agrees.index(False) if parted else len(agrees)
    return Difference(reference, warm, worst, same / characters_per_token + parted, parted)


def _gap(one: Choice, other: Choice) -> float | None:
    gaps = []
    for token in one.logprobs.keys() | other.logprobs.keys():
        known = [each.logprobs[token] for each in (one, other) if token in each.logprobs]
        if max(known) < _UNLIKELY:
            continue
        if len(known) == 2:
            gaps.append(abs(known[0] - known[1]))
        elif listed := (other if token in one.logprobs else one).logprobs:
            gaps.append(max(known[0] - min(listed.values()), 0))  # it is below all those listed
    return statistics.fmean(gaps) if gaps else None


class ByLogprobs:
    """Wrong is a gap beyond the `tolerance` in most of several trials."""

    most_trials = 5

    def __init__(self, controls: Sequence[Difference], probes: Sequence[Difference]) -> None:
        """A quantised cache rounds coarsely in every probe, which raises the tolerance.

        A usual gap above `_MOST_GAP` is no rounding, but a fault that shows in most probes.
        """
        self.usual, noise = _median_gap(probes), _median_gap(controls)
        most = _MOST_GAP if self.usual > _MOST_GAP else max(_MOST_GAP, 2 * self.usual)
        self.tolerance = max(min(3 * self.usual, most), _LEAST_GAP, 3 * noise)
        self.doubt = None
        if max(self.usual, noise) > _LEAST_GAP / 2:
            self.doubt = (
                f"small faults in warm output: logprobs usually differ by "
                f"{max(self.usual, noise):.2f} here, as they do with a 4-bit cache or a server "
                f"that is not repeatable, so only a gap above {self.tolerance:.2f} counts"
            )

    def badness(self, difference: Difference) -> float:
        return difference.gap or 0

    def verdict(self, trials: Sequence[Difference]) -> Verdict:
        beyond = sum(self.badness(each) > self.tolerance for each in trials)
        if beyond >= 3:
            return Verdict.WRONG
        return Verdict.SAME if not beyond or len(trials) - beyond >= 3 else Verdict.UNSURE

    def evidence(self, trials: Sequence[Difference]) -> str:
        return (
            f"In {len(trials)} trials its logprobs were typically {_median_gap(trials):.2f} from "
            f"the cold ones, where rounding explains up to {self.tolerance:.2f}."
        )


class ByText:
    """Rounding changes a token now and then. Wrong is answers that part far sooner than that."""

    most_trials = 12

    def __init__(self, controls: Sequence[Difference], probes: Sequence[Difference]) -> None:
        self._rate = max(min(2 * _rate(probes), _MOST_RATE), _LEAST_RATE, 2 * _rate(controls))
        self.doubt = "small faults in warm output: the server gives no logprobs, only text"
        if self._rate > 2 * _MOST_RATE:
            self.doubt = "warm output: the server gives no logprobs, and its answers do not repeat"

    def badness(self, difference: Difference) -> float:
        return 1 / difference.tokens if difference.parted else 0

    def verdict(self, trials: Sequence[Difference]) -> Verdict:
        parted = sum(each.parted for each in trials)
        expected = self._rate * sum(each.tokens for each in trials)
        if _poisson_tail(parted, expected) < _CHANCE:
            return Verdict.WRONG
        # One long agreement clears nothing, since a small fault may change no word.
        is_ordinary = len(trials) >= 3 and parted <= 1.5 * expected
        return Verdict.SAME if not parted or is_ordinary else Verdict.UNSURE

    def evidence(self, trials: Sequence[Difference]) -> str:
        places = [each.tokens for each in trials if each.parted]
        return (
            f"In {len(places)} of {len(trials)} trials it left the cold answer, typically at token "
            f"{statistics.median(places):.0f}, which is far sooner than rounding explains."
        )


def _median_gap(differences: Sequence[Difference]) -> float:
    return statistics.median([each.gap for each in differences if each.gap is not None] or [0])


def _rate(differences: Sequence[Difference]) -> float:
    return sum(each.parted for each in differences) / max(sum(e.tokens for e in differences), 1)


def _poisson_tail(count: int, mean: float) -> float:
    """The chance of at least `count` events."""
    return 1 - sum(math.exp(-mean) * mean**k / math.factorial(k) for k in range(count))
