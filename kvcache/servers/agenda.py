"""Which probes there are, and their sizes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvcache.servers import probes
from kvcache.servers.client import SHORT_ANSWER, Client
from kvcache.servers.dialects import Reply

PROMPT_TOKENS, ANSWER_TOKENS = 2000, 1024
_LEAST_PROMPT = 320
_SHORT_PROMPT, _SHORT_RECITAL = 200, 128
_LONG_RECITALS_ANSWER = 64
_TURN = 24  # tokens of the answer that a next turn follows
# (prompt, answer): each ends, or its answer passes, just around a common block or checkpoint size.
_REPEATS = (43, 150), (230, 128), (17, 16), (64, 8), (129, 140), (257, 8), (500, 40), (1020, 16)


class Probe(NamedTuple):
    name: str
    function: Callable[..., list[tuple[Reply | None, Reply]]]
    arguments: tuple[Any, ...]
    """The first is about how many tokens of text the prompt has."""
    is_raw: bool = False

    def raw(self) -> "Probe":
        """The same without the chat template."""
        return self._replace(name=f"{self.name}, raw", is_raw=True)


class Agenda:
    """Owns the sizes of the long `prompt` and the long `answer`, and makes probes of them.

    What the user did not set is cut to the budget, and everything to the server's context.
    """

    def __init__(self, client: Client, prompt: int | None, answer: int | None) -> None:
        self._client, budget = client, client.connection.budget
        self.shortened_by: str | None = None
        client.learn_tokens()
        if prompt is None:
            affordable = min(budget.seconds / 50 / client.prompt_rate, budget.tokens / 60)
            prompt = int(min(max(affordable, _LEAST_PROMPT), PROMPT_TOKENS))
            self.shortened_by = "the budget" if prompt < PROMPT_TOKENS else None
        tokens_in_budget = budget.seconds / client.answer_rate
        if answer is None:
            answer = int(min(max(tokens_in_budget / 8, 64), ANSWER_TOKENS))
            self.shortened_by = "the budget" if answer < ANSWER_TOKENS else self.shortened_by
        self.prompt, self.answer = prompt, answer
        wanted = prompt + max(answer, self._room_for_a_turn(prompt)) + 48
        self.context = client.find_context(wanted)
        self.is_context_known = self.context < wanted
        if self.is_context_known:
            scale, self.shortened_by = 0.9 * self.context / wanted, "the server's context"
            self.prompt, self.answer = int(prompt * scale), max(int(answer * scale), 1)
            self.prompt = max(min(self.prompt, self._longest_prompt()), 16)
        self._recital = int(min(max(tokens_in_budget / 40, 32), _SHORT_RECITAL, self.context / 4))

    def lengthen(self, prompt: int) -> bool:
        """Make the prompt this long, or as the context allows. Returns whether it has grown."""
        if not self.is_context_known:
            wanted = int(1.05 * prompt) + max(self.answer, self._room_for_a_turn(prompt))
            self.context = max(self._client.find_context(wanted), self.context)
            self.is_context_known = self.context < wanted
        prompt = min(prompt, self._longest_prompt())
        if prompt < 1.05 * self.prompt:
            return False
        self.prompt = prompt
        return True

    def resend(self) -> Probe:
        return Probe("resend after a short answer", probes.resend, (self.prompt, 8))

    def short_resend(self) -> Probe:
        """The shorter a prompt, the more each of its words moves the answer."""
        size = min(self.prompt, _SHORT_PROMPT)
        return Probe("resend of a short prompt", probes.resend, (size, SHORT_ANSWER))

    def shuffle(self) -> Probe:
        return Probe("shuffle", probes.shuffle, (min(self.prompt, _SHORT_RECITAL),))

    def resend_often(self) -> Probe:
        """It differs from `resend` in nothing else: a window can survive a shorter answer."""
        return Probe("resend, the sixth time", probes.resend_often, (*self.resend().arguments, 6))

    def long_answer(self) -> Probe:
        answer = min(self.answer, max(int(0.97 * self.context) - self.prompt, 1))
        return Probe("resend after a long answer", probes.resend, (self.prompt, answer))

    def next_turn(self, without: str | None = None) -> Probe:
        parts = [each for each in self.parts() if each != without]
        name = f"next turn with no {without}" if without else "next turn"
        return Probe(name, probes.next_turn, (self.prompt, _TURN, parts))

    def continuation(self, size: int | None = None) -> Probe:
        """A prompt, its answer and more, with as little of a template as the server allows."""
        server = self._client.server
        probe = Probe("continuation", probes.next_turn, (size or self.prompt, _TURN, []))
        return probe.raw() if server.raw not in (None, server.main) else probe

    def parts(self) -> list[str]:
        """Those of a chat that the server takes, if they are small beside the prompt."""
        parts = self._client.server.main.parts
        return [name for name, tokens in parts.items() if tokens <= self.prompt / 2]

    def recital(self, is_long: bool = False) -> Probe:
        if is_long:
            return Probe("long recital", probes.recital, (self.prompt, _LONG_RECITALS_ANSWER))
        return Probe("recital", probes.recital, (self._recital, self._recital + 4))

    def shared_prefix(self) -> Probe:
        quarter = self.prompt // 4
        return Probe("shared prefix", probes.parting, (self.prompt - quarter, quarter))

    def edit(self) -> Probe:
        return Probe("edit near the end", probes.parting, (self.prompt - 8, 8))

    def return_after_another(self) -> Probe:
        return Probe("A, B, A", probes.return_after_another, (self.prompt,))

    def lost_middle(self) -> Probe:
        return Probe("a prompt that loses its middle", probes.lost_middle, (self.prompt,))

    def pushed_out(self, others: int) -> Probe:
        return Probe(f"return after {others} others", probes.pushed_out, (self.prompt, others))

    def side_by_side(self) -> Probe:
        size = max(min(self.context // 4, self.prompt), 32)  # slots may share one context
        return Probe("side by side", probes.side_by_side, (size,))

    def repeats(self) -> list[Probe]:
        overhead = round(self._client.overhead)
        return [
            Probe(f"repeats of {p} + {a} tokens", probes.repeats, (max(p - overhead, 0), a))
            for p, a in _REPEATS
            if p + max(a, SHORT_ANSWER) + 8 <= self.context
        ]

    def _room_for_a_turn(self, prompt: int) -> int:
        parts = self._client.server.main.parts.values()
        return sum(each for each in parts if each <= prompt / 2) + prompt // 12 + 4 * _TURN

    def _longest_prompt(self) -> int:
        return self.context - self._room_for_a_turn(self.context)
