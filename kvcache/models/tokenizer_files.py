"""A model's tokenizer, chat templates and special tokens, from a folder or the hub."""

import os

from kvcache._util import files
from kvcache._util.extras import require
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.models.hub import ModelFiles


class TokenizerFiles:
    """`tokenizer` is the `tokenizers` package's. `templates` are by name, such as "default"."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        tokenizers, found = require("tokenizers", "engine"), ModelFiles(source)
        if not tokenizers.__version__.startswith("0."):
            raise UnsupportedError(
                f"tokenizers {tokenizers.__version__} has another API; pip install 'tokenizers<1'"
            )
        text = files.read_text(path := found.get("tokenizer.json"))
        try:
            self.tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise InvalidInputError(f"{path} is not a tokenizer: {error}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        saved, jinja = found.find("tokenizer_config.json"), found.find("chat_template.jinja")
        config = files.read_json(saved) if saved else {}
        self.special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and token
        }
        listed = files.read_text(jinja) if jinja else config.get("chat_template")
        if not isinstance(listed, list):
            listed = [{"name": "default", "template": listed}]
        named = {t.get("name"): t.get("template") for t in listed if isinstance(t, dict)}
        self.templates = {str(name): str(each) for name, each in named.items() if each}
