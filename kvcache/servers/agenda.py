"""Which probes to run, at what sizes. The most telling come first, in case the budget runs out."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from kvcache.servers import probes
from kvcache.servers.client import SHORT_ANSWER, Client
from kvcache.servers.dialects import Reply

PROMPT_TOKENS, ANSWER_TOKENS = 2000, 1024
TELLING_PROMPT = 256  # tokens; a cache of whole blocks may rightly reuse nothing of a shorter one
_MARGIN = 48  # tokens, for a chat template and for an estimate that is a little off
# (prompt, answer): each ends, or its answer passes, just around a common block or checkpoint size.
_REPEATS = (43, 150), (230, 128), (17, 16), (64, 8), (129, 140), (257, 8), (500, 40), (1020, 16)


class Reuse(enum.Enum):
    REQUIRED = enum.auto()
    SHOWN = enum.auto()
    INCIDENTAL = enum.auto()
    """Shown if the server counts it, and not worth timing."""


class Probe(NamedTuple):
    name: str
    function: Callable[..., list[tuple[Reply, Reply]]]
    arguments: tuple[int, ...]
    size: int
    """About how many tokens the warm request's prompt has."""
    reuse: Reuse


class Sizes(NamedTuple):
    prompt: int
    answer: int
    context: int
    shortened_by: str | None


def choose_sizes(client: Client, prompt: int | None, answer: int | None) -> Sizes:
    """What the user did not set is cut to the budget, and everything to the server's context."""
    budget, cause = client.connection.budget, None
    prompt_rate, answer_rate = client.learn_tokens()
    affordable = min(budget.seconds / 50 / prompt_rate, budget.tokens / 60)
    if prompt is None:
        prompt = int(min(max(affordable, 1.25 * TELLING_PROMPT), PROMPT_TOKENS))
        cause = "the budget" if prompt < PROMPT_TOKENS else None
    if answer is None:
        answer = int(min(max(budget.seconds / 8 / answer_rate, 64), ANSWER_TOKENS))
        cause = "the budget" if answer < ANSWER_TOKENS else cause
    wanted = prompt + answer + 2 * _MARGIN
    context = client.find_context(wanted)
    if context < 0.97 * wanted:
        scale, cause = (context - _MARGIN) / (prompt + answer), "the server's context"
        prompt, answer = int(prompt * scale), max(int(answer * scale), 1)
    return Sizes(prompt, answer, context, cause)


def agenda(sizes: Sizes) -> list[Probe]:
    size, answer, quarter = sizes.prompt, sizes.answer, sizes.prompt // 4
    required = Reuse.REQUIRED if size >= TELLING_PROMPT else Reuse.SHOWN
    said = min(max(answer - 16, 1), size // 4, 150)
    repeats = [
        Probe(f"repeats of {p} + {a} tokens", probes.repeats, (p, a), p, Reuse.INCIDENTAL)
        for p, a in _REPEATS
        if p + max(a, SHORT_ANSWER) + 8 <= sizes.context
    ]
    share = max(sizes.context // 4, 32)  # slots may share one context
    return [
        Probe("resend after a short answer", probes.resend, (size, 8), size, required),
        Probe("next turn", probes.next_turn, (size, said), size + said + 16, required),
        Probe("resend after a long answer", probes.resend, (size, answer), size, required),
        *repeats,
        Probe("shared prefix", probes.parting, (size - quarter, quarter), size, Reuse.SHOWN),
        Probe("edit near the end", probes.parting, (size - 8, 8), size, Reuse.SHOWN),
        Probe("A, B, A", probes.return_after_another, (size,), size, Reuse.SHOWN),
        Probe("side by side", probes.side_by_side, (share,), share, Reuse.INCIDENTAL),
    ]
