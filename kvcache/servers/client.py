"""What a probe uses: fresh text of a given size in tokens, and a way to ask the server."""

import random
import secrets
import string
import time
from collections.abc import Sequence

from kvcache.errors import InvalidInputError
from kvcache.servers.connection import BadReply, Connection
from kvcache.servers.dialects import Reply
from kvcache.servers.discovery import Server

SHORT_ANSWER = 12
WORDS = (
    "river stone window garden paper winter market bridge candle forest letter island mirror "
    "engine harbor basket silver pocket valley ladder button circle dinner yellow simple gentle "
    "narrow bright hollow quiet carry follow open build count paint listen travel under beside"
)
_MOST_TRIES = 12
_ECHO = 40  # characters
_SHORTEST = 96  # tokens; a context that is any smaller leaves nothing to probe


class Client:
    """Owns what has been learnt of the server's tokenizer, context and speed."""

    def __init__(self, connection: Connection, server: Server, seed: int) -> None:
        self.connection, self.server = connection, server
        self._random = random.Random(seed)
        self.characters_per_token, self.overhead = 3.0, 0.0
        self.has_logprobs = True
        self._prompt_rate = self._answer_rate = 0.0  # seconds a token

    def text(self, tokens: int) -> str:
        """It begins with letters that no seed decides, so no earlier run has left it cached.

        Without logprobs it ends as it began. A model then copies on with confidence, so that
        rounding seldom changes its words and a wrong cache does.
        """
        length = max(round((tokens - self.overhead) * self.characters_per_token), 6)
        start = "".join(secrets.choice(string.ascii_letters) for _ in range(6))
        words = " " + " ".join(self._random.choices(WORDS.split(), k=length // 5 + 1))
        echo = "" if self.has_logprobs or length < 4 * _ECHO else words[:_ECHO].rpartition(" ")[0]
        body = (start + words)[: length - len(echo)]
        return (body[:-1] + "s" if body.endswith(" ") else body) + echo

    def ask(self, *turns: str, tokens: int = SHORT_ANSWER, cold: bool = False) -> Reply:
        fields = self.server.fields
        if cold:
            if "cache_prompt" not in self.server.dialect.cold or self.server.dialect.is_chat:
                self._ask(fields, [self.text(0)], 1)  # a server with one slot then forgets the rest
            fields = fields | {
                name: secrets.token_hex(16) if isinstance(value, str) else value
                for name, value in self.server.cold_fields.items()
            }
        return self._ask(fields, turns, tokens)

    def size_of(self, reply: Reply, turns: Sequence[str]) -> int:
        return reply.prompt_tokens or self._estimate(turns)

    def learn_tokens(self) -> tuple[float, float]:
        """Learn how long a token is. Returns the seconds that one takes, in a prompt and answer."""
        small = self.text(0)
        first = self.ask(small, tokens=1)
        self._smallest = small, first
        for size in (20, _SHORTEST - 16):  # the first is safe with any tokenizer
            second = self.ask(large := self.text(size), tokens=1)
            self._learn_sizes(large, second)
        answered = self.ask(self.text(0), tokens=SHORT_ANSWER)
        self.has_logprobs = any(each.logprobs for each in answered.choices)
        # What any request takes, over the network for one, says nothing about a token.
        least = 0.9 * min(first.seconds, second.seconds, answered.seconds)
        return (
            (second.seconds - least) / self.size_of(second, [large]),
            (answered.seconds - least) / (answered.answer_tokens or SHORT_ANSWER),
        )

    def find_context(self, wanted: int) -> int:
        """How many tokens the context holds, up to about `wanted`."""
        size, refusal = wanted, ""
        for _ in range(_MOST_TRIES):
            prompt = self.text(size)
            try:
                reply = self.ask(prompt, tokens=1)
            except BadReply as error:
                size, refusal = size * 2 // 3, f": {error}"
                if size < _SHORTEST:
                    break
                continue
            if (counted := self.size_of(reply, [prompt])) >= 0.97 * size:
                self._learn_sizes(prompt, reply)
                return counted
            # Tokens are longer than we thought, or else the prompt was cut in silence.
            half = prompt[: len(prompt) * counted // size // 2]
            self._learn_sizes(half, self.ask(half, tokens=1))
            if _SHORTEST <= counted < 0.97 * self._estimate([prompt]):
                return counted
        why = refusal or ": it counts fewer, so it cuts prompts in silence or its counts are wrong"
        raise InvalidInputError(f"the server takes no prompt of even {_SHORTEST} tokens{why}")

    def _learn_sizes(self, large: str, second: Reply) -> None:
        small, first = self._smallest
        if first.prompt_tokens and (second.prompt_tokens or 0) > first.prompt_tokens:
            more = (second.prompt_tokens or 0) - first.prompt_tokens
            self.characters_per_token = min(max((len(large) - len(small)) / more, 0.25), 16)
            self.overhead = first.prompt_tokens - len(small) / self.characters_per_token

    def _estimate(self, turns: Sequence[str]) -> int:
        return round(sum(map(len, turns)) / self.characters_per_token + self.overhead)

    def _ask(self, fields: dict[str, object], turns: Sequence[str], tokens: int) -> Reply:
        server, size = self.server, self._estimate(turns)
        expected = size * self._prompt_rate + tokens * self._answer_rate
        body, started = server.dialect.body(fields, turns, tokens), time.perf_counter()
        reply = server.dialect.reply(
            self.connection.post(server.path, body, size + tokens, expected)
        )
        reply.seconds = time.perf_counter() - started
        reply.prompt_tokens = reply.prompt_tokens or None
        # Both are overestimates, and serve only to give a slow server the time that it needs.
        self._prompt_rate = max(reply.seconds / max(size, 32), self._prompt_rate / 2)
        self._answer_rate = reply.seconds / max(reply.answer_tokens or tokens, 4)
        return reply
