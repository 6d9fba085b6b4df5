"""A model's tokenizer and chat template: from a folder or the hub, or from a GGUF file."""

import contextlib
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcache._util import files
from kvcache._util.extras import require
from kvcache.errors import InvalidInputError
from kvcache.models import gguf_file
from kvcache.models.tokenizer_files import TokenizerFiles


@dataclass(frozen=True)
class Vocabulary:
    encode: Callable[[str], list[int]]
    """It adds no token. A special token's name in the text becomes that token."""
    tokens: list[str]
    added: dict[str, bool]
    """The tokens that are taken out of a text first, and whether each is special and leaves the
    text before it alone."""
    start: list[int]
    """What a server puts before a plain prompt."""
    starts_chats: bool
    """Whether it also does so before a chat whose template has not."""
    templates: dict[str, str]
    special_tokens: dict[str, Any]


def load(model: str) -> Vocabulary:
    """`model` is named as for `layers_from_config`, which has accepted it."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path) and not (path / "config.json").exists():
        path = min(each for each in path.glob("*.gguf") if "mmproj" not in each.name)
    if os.path.isfile(path) and files.read_bytes(path, 4) == gguf_file.MAGIC:
        return _from_gguf(path)
    folder = path.parent if os.path.isfile(path) else path
    is_stray = os.path.isfile(path) and path.name != "config.json"
    if is_stray or (os.path.isdir(folder) and not (folder / "tokenizer.json").exists()):
        raise InvalidInputError(
            f"these requests are text, and {model} comes with no tokenizer.json; give the model's "
            "hub name, whole folder or GGUF file, or leave out --model to compare characters"
        )
    return _from_files(TokenizerFiles(folder if os.path.isdir(folder) else model))


def _from_files(found: TokenizerFiles) -> Vocabulary:
    tokenizer = found.tokenizer

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    added = {
        each.content: each.special and not (each.lstrip or each.single_word or each.normalized)
        for each in tokenizer.get_added_tokens_decoder().values()
    }
    sample = tokenizer.encode("a")
    start = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
    tokens = list(tokenizer.get_vocab())
    return Vocabulary(encode, tokens, added, start, False, found.templates, found.special_tokens)


def _from_gguf(path: Path) -> Vocabulary:
    """llama.cpp's own tokenizer, which is the one that serves the file. No weights are read."""
    llama = require("llama_cpp", "llama-cpp")
    parameters = llama.llama_model_default_params()
    parameters.vocab_only = True
    with contextlib.redirect_stderr(io.StringIO()):  # its log goes through Python's
        model = llama.llama_model_load_from_file(os.fsencode(path), parameters)
    vocab = model and llama.llama_model_get_vocab(model)
    if not vocab or llama.llama_vocab_type(vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
        raise InvalidInputError(
            f"llama.cpp cannot read a tokenizer from {path}; give the model's hub name or folder"
        )

    def encode(text: str) -> list[int]:
        data = text.encode()
        ids = (llama.llama_token * (3 * len(data) + 8))()  # a space may become three bytes
        count = llama.llama_tokenize(vocab, data, len(data), ids, len(ids), False, True)
        return list(ids[:count])

    tokens, added = [], {}
    control, strips = llama.LLAMA_TOKEN_ATTR_CONTROL, llama.LLAMA_TOKEN_ATTR_LSTRIP
    for each in range(llama.llama_vocab_n_tokens(vocab)):
        tokens.append(llama.llama_vocab_get_text(vocab, each).decode(errors="replace"))
        kind = llama.llama_vocab_get_attr(vocab, each)
        if kind & (control | llama.LLAMA_TOKEN_ATTR_USER_DEFINED):
            added[tokens[-1]] = kind & (control | strips) == control
    names = {"default": None, "tool_use": b"tool_use"}
    templates = {name: llama.llama_model_chat_template(model, key) for name, key in names.items()}
    named = {"bos_token": llama.llama_vocab_bos(vocab), "eos_token": llama.llama_vocab_eos(vocab)}
    return Vocabulary(
        encode,
        tokens,
        added,
        [named["bos_token"]] if llama.llama_vocab_get_add_bos(vocab) else [],
        True,
        {name: each.decode(errors="replace") for name, each in templates.items() if each},
        {name: tokens[each] for name, each in named.items() if each >= 0},
    )
