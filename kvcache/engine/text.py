"""Text to tokens and back, with the model's chat template."""

import os
from collections.abc import Iterable, Iterator

import kvcache as kv
from kvcache._util.extras import require
from kvcache.models.chat_template import ChatTemplate
from kvcache.models.tokenizer_files import TokenizerFiles

_PLACEHOLDER = "\ue000the user's words\ue000"


class Tokenizer:
    """The tokenizer of a model in a folder or on the hub."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        found = TokenizerFiles(source)
        self._tokenizer, self._special_tokens = found.tokenizer, found.special_tokens
        self._template = found.templates.get("default")

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    def encode(self, text: str) -> list[int]:
        """The text as it stands. A special token's name in it becomes that token."""
        return self._ids(text, add_special_tokens=True)

    def chat(self, message: str) -> list[int]:
        """A user's turn, ready for the answer. A special token's name in it stays text."""
        if self._ids(message) == self._ids(message, literal=True):
            return self._ids(self._render(message))
        before, _, after = self._render(_PLACEHOLDER).partition(_PLACEHOLDER)
        return self._ids(before) + self._ids(message, literal=True) + self._ids(after)

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """`decode`, a piece at a time. A character split between tokens waits for its end."""
        stream = require("tokenizers.decoders", "engine").DecodeStream(skip_special_tokens=True)
        waiting: list[int] = []
        for token in tokens:
            waiting.append(token)
            if (piece := stream.step(self._tokenizer, token)) is not None:
                waiting = []
                yield piece
        yield self.decode(waiting)  # a character that was never finished

    def _ids(
        self, text: str, *, add_special_tokens: bool = False, literal: bool = False
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise kv.InvalidInputError(
                f"the text is not valid Unicode at character {error.start}"
            ) from None
        self._tokenizer.encode_special_tokens = literal
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _render(self, message: str) -> str:
        if not self._template:
            raise kv.UnsupportedError("the model has no chat template; use encode()")
        turn = {"role": "user", "content": message}
        return ChatTemplate(self._template).render([turn], None, self._special_tokens)
