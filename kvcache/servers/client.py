"""What a probe uses: fresh text of a given size in tokens, and a way to ask the server."""

import secrets

from kvcache.errors import InvalidInputError
from kvcache.servers.connection import BadReply, Connection
from kvcache.servers.dialects import Reply, build_body
from kvcache.servers.discovery import Server
from kvcache.servers.words import Writer

SHORT_ANSWER = 12
_MOST_TRIES = 12
_SHORTEST = 96  # tokens; a context that is any smaller leaves nothing to probe
_WORD = 6.0  # characters. Most tokenizers have one token for each of our words


class Client:
    """Owns what has been learnt of the server's tokenizer, context and speed."""

    def __init__(self, connection: Connection, server: Server, seed: int) -> None:
        self.connection, self.server = connection, server
        self.text = Writer(seed, characters_per_token=3.0)
        self.overhead = 0.0
        """The tokens that the template adds to a prompt."""
        self.displaces = False
        """Whether a cold request follows another prompt, so that a server's one slot forgets."""
        self.prompt_rate = self.answer_rate = 0.0
        """Seconds a token."""
        self.server_errors = 0
        """Those since the last answer."""
        self._slowest_prompt_rate = self._slowest_answer_rate = 0.0

    def ask(
        self,
        *turns: str,
        tokens: int = SHORT_ANSWER,
        cold: bool = False,
        raw: bool = False,
        **parts: str,
    ) -> Reply:
        endpoint = (raw and self.server.raw) or self.server.main
        if cold and self.displaces:
            self.ask(self.text(0), tokens=1, raw=raw)
        fields = {
            name: secrets.token_hex(16) if isinstance(value, str) else value
            for name, value in (endpoint.cold_fields if cold else {}).items()
        }
        size = self._estimate(*turns, *parts.values())
        expected = size * self._slowest_prompt_rate + tokens * self._slowest_answer_rate
        body = build_body(endpoint.form(fields), turns, tokens, **parts)
        try:
            found, seconds = self.connection.post(endpoint.path, body, size + tokens, expected)
        except BadReply as error:
            self.server_errors += error.status >= 500
            raise
        self.server_errors = 0
        reply = endpoint.dialect.reply(found)
        reply.seconds, reply.size = seconds, reply.prompt_tokens or max(size, 1)
        reply.turns, reply.tokens_asked = turns, tokens
        # Both are overestimates, and serve only to give a slow server the time that it needs.
        self._slowest_prompt_rate = max(seconds / max(size, 32), self._slowest_prompt_rate / 2)
        self._slowest_answer_rate = seconds / max(reply.answer_tokens or tokens, 4)
        return reply

    def learn_tokens(self) -> None:
        """Learn how long a token is, and how long one takes in a prompt and in an answer."""
        self._smallest = first = self.ask(self.text(0), tokens=1)
        if not first.prompt_tokens:
            self.text.characters_per_token = _WORD
        for size in (20, _SHORTEST - 16):  # the first is safe with any tokenizer
            self._learn_sizes(second := self.ask(self.text(size), tokens=1))
        answered = self.ask(self.text(0), tokens=SHORT_ANSWER)
        # What any request takes, over the network for one, says nothing about a token.
        self._least = 0.95 * min(first.seconds, second.seconds, answered.seconds)
        self.prompt_rate = (second.seconds - self._least) / second.size
        self.answer_rate = (answered.seconds - self._least) / (answered.answer_tokens or 1)

    def find_context(self, wanted: int) -> int:
        """How many tokens of text the context holds, up to about `wanted`."""
        size, taken, refused, refusal = wanted, 0, 0, ""
        for _ in range(_MOST_TRIES):
            try:
                held = self._held_of(size)
            except BadReply as error:
                if error.is_passing:
                    raise
                refused, refusal = size, f": {error}"
            else:
                if held and (held < size or not refused):
                    return held
                taken = max(taken, held)
            if refused:
                size = (taken + refused) // 2
                if size < _SHORTEST - self.overhead or refused < 1.1 * taken:
                    break
        if taken:
            return taken
        why = refusal or ": it counts fewer, so it cuts prompts in silence or its counts are wrong"
        raise InvalidInputError(f"the server takes no prompt of even {_SHORTEST} tokens{why}")

    def _held_of(self, size: int) -> int:
        """How much of a text of `size` tokens was taken in, or 0 if that must be tried again."""
        reply = self.ask(prompt := self.text(size), tokens=1)
        if (counted := round(reply.size - self.overhead)) >= 0.97 * size:
            self._learn_sizes(reply)
            self.prompt_rate = max(reply.seconds - self._least, 0) / reply.size
            return size
        # Tokens are longer than we thought, or else the prompt was cut in silence.
        half = self.text(max(counted, 0) // 2)
        self._learn_sizes(self.ask(half, tokens=1))
        return counted if _SHORTEST <= reply.size < 0.97 * self._estimate(prompt) else 0

    def _learn_sizes(self, large: Reply) -> None:
        small = self._smallest
        if small.prompt_tokens and large.size > small.size:
            characters = (len(large.turns[0]) - len(small.turns[0])) / (large.size - small.size)
            self.text.characters_per_token = characters = min(max(characters, 0.25), 16)
            self.overhead = max(small.size - len(small.turns[0]) / characters, 0)

    def _estimate(self, *texts: str) -> int:
        return round(sum(map(len, texts)) / self.text.characters_per_token + self.overhead)
