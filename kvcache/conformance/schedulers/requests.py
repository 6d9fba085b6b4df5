"""A request as its client knows it: the whole right answer, and how much of that has come."""

from typing import Any

from kvcache.conformance.reference import Row, new_sequence
from kvcache.conformance.violation import Violation

STOP_TOKEN = 3  # no answer has it but as its end
_ROOM_AFTER_STOP = 8


class Request:
    """`tokens` and `rows` go on past the answer's end, since a scheduler may run ahead."""

    def __init__(
        self, number: int, prompt: list[int], answer: list[int], options: dict[str, Any]
    ) -> None:
        stops = "stop_token" in options
        self.number, self.prompt_length = number, len(prompt)
        self.answer = [*answer, options["stop_token"]] if stops else answer
        self.max_tokens = len(self.answer) + _ROOM_AFTER_STOP * stops
        identity = {name: options[name] for name in ("salt", "adapter", "media") if name in options}
        self._sequence = new_sequence(prompt, **identity)
        self.tokens = prompt + self.answer
        self.rows: list[Row] = []
        self.oldest_weights = 0
        """The count of reloads at the last one that concerned it and came before it."""
        self.computed = 0
        self.received = 0
        self.faults: dict[int, Violation | None] = {}
        """By index: why the token that was last sampled there is wrong, if it is."""
        self.is_cancelled = self.is_finished = False

    def extend(self, length: int) -> None:
        """See that there are at least so many `tokens` and `rows`."""
        if len(self.rows) < length:
            self.tokens += [0] * (length + 16 - len(self.tokens))
            self.rows = self._sequence.compute(self.tokens)

    def receive(self, tokens: list[int], is_finished: bool, is_error: bool) -> None:
        """Raise unless this is how the answer goes on."""
        name = f"request {self.number}"
        if self.is_finished:
            raise Violation("answer", f"{name} had a reply after its last", "none", tokens)
        for token in tokens:
            if self.received == len(self.answer):
                raise Violation("answer", f"{name} went on past its end", "no more tokens", token)
            if token != (right := self.answer[self.received]):
                what = f"token {self.received} of {name}'s answer is wrong"
                if cause := self.faults.get(self.prompt_length + self.received):
                    message = f"{what}, because {cause.message}"
                    raise Violation(cause.rule, message, cause.expected, cause.actual)
                raise Violation("answer", f"{what}: it is not what was sampled", right, token)
            self.received += 1
        self.is_finished = is_finished or is_error
        if is_finished and not is_error and self.received < len(self.answer):
            raise Violation("answer", f"{name} ended early", len(self.answer), self.received)
