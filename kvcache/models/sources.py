"""The one place that turns a model, however it is named, into layers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvcache._util import files
from kvcache.errors import InvalidInputError, KVCacheError, UnsupportedError
from kvcache.layers import Layer
from kvcache.models import gguf_file
from kvcache.models.config import from_config
from kvcache.models.fields import Architecture
from kvcache.models.gguf_layers import from_gguf
from kvcache.models.hub import ModelFiles

_LARGEST_CONFIG = 64 << 20


def layers_from_config(source: Any) -> list[Layer]:
    """What to build a model's cache from. It needs no torch, and reads no weights.

    `source` is a `config.json`, a folder, a hub name, a dict, a transformers config or a GGUF file.
    A setting that may change the cache and is not understood is refused by name.
    """
    return list(architecture(source).layers)


def architecture(source: Any) -> Architecture:
    """A model whose `layers` are all that it keeps."""
    if (model := any_architecture(source)).compressed:
        raise UnsupportedError(
            f"{model.family} compresses several tokens into one row, and a layer of the cache has "
            "one for each. `kvcache plan` sizes it, and docs/engine.md shows how an engine keeps "
            "such rows"
        )
    return model


def any_architecture(source: Any) -> Architecture:
    """For sizing: it may have `compressed` rows too."""
    if isinstance(source, Mapping):
        return from_config(source)
    if callable(getattr(source, "to_dict", None)):
        return from_config(source.to_dict())
    path = _file(source)
    if files.read_bytes(path, 64).startswith(gguf_file.MAGIC):  # Ollama's blobs have no extension
        return from_gguf(gguf_file.read(path))
    if path.suffix.lower() == ".gguf" or path.stat().st_size > _LARGEST_CONFIG:
        raise InvalidInputError(f"{path} is neither a config.json nor a GGUF file, or is cut short")
    config = files.read_json(path, _LARGEST_CONFIG)
    try:
        return from_config(config)
    except KVCacheError as error:
        raise type(error)(f"{source}: {error}") from None


def _file(source: Any) -> Path:
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        if os.path.isfile(path):
            return path
        if os.path.isdir(path) and not (path / "config.json").exists():
            found = [each for each in sorted(path.glob("*.gguf")) if "mmproj" not in each.name]
            firsts = [each for each in found if "-of-" not in each.name or "00001-of-" in each.name]
            if len(firsts) > 1:
                raise InvalidInputError(f"{path} has {len(firsts)} GGUF models; name one of them")
            if firsts:
                return firsts[0]
        if path.suffix.lower() in (".json", ".gguf") and not os.path.isdir(path):
            raise InvalidInputError(f"there is no file {path}")
    return ModelFiles(source, extra="plan").get("config.json")
