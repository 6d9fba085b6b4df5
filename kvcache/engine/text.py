"""Text to tokens and back, with the model's chat template."""

import os
from collections.abc import Iterable, Iterator

import kvcache as kv
from kvcache._util import files
from kvcache._util.extras import require
from kvcache.engine import chat_template
from kvcache.models.hub import ModelFiles

_PLACEHOLDER = "\ue000the user's words\ue000"


class Tokenizer:
    """The tokenizer of a model in a folder or on the hub."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        tokenizers, found = require("tokenizers", "engine"), ModelFiles(source)
        if not tokenizers.__version__.startswith("0."):
            raise kv.UnsupportedError(
                f"tokenizers {tokenizers.__version__} has another API; pip install 'tokenizers<1'"
            )
        text = files.read_text(path := found.get("tokenizer.json"))
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise kv.InvalidInputError(f"{path} is not a tokenizer: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config, jinja = found.find("tokenizer_config.json"), found.find("chat_template.jinja")
        self._config = files.read_json(config) if config else {}
        template = files.read_text(jinja) if jinja else self._config.get("chat_template")
        if isinstance(template, list):
            named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
            template = named.get("default")
        self._template = template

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
        special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and token
        }
        return chat_template.render(self._template, special_tokens, message)
