"""Put a transformers model on this cache, in one line. Importing this needs no torch."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

from kvcache._util.extras import require
from kvcache.cache import Cache
from kvcache.errors import UnsupportedError

__all__ = ["attach"]

_OLDEST, _NEWEST = (5, 26), (5, 27)


@contextlib.contextmanager
def attach(model: Any, capacity: int = 32_768, **cache_arguments: Any) -> Iterator[Cache]:
    """Run `model` on `Cache(its layers, capacity, **cache_arguments)`, and yield that cache.

    Inside the `with`, `generate` and `forward` attend on the cache's packed rows and reuse earlier
    prompts. On leaving it the model is as it was, and the cache is closed. With a `store` and no
    `model_id`, the weights are hashed for one.
    """
    require("torch", "hf")
    _check_version(require("transformers", "hf").__version__)
    from kvcache.hf import identity, survey
    from kvcache.hf.attachment import Attachment

    model = survey.language_model(model)
    if cache_arguments.get("store") is not None and cache_arguments.get("model_id") is None:
        cache_arguments["model_id"] = identity.model_id(model)
    with (
        Cache(survey.layers(model), capacity, **cache_arguments) as cache,
        Attachment(model, cache, cache_arguments),
    ):
        yield cache


def _check_version(installed: str) -> None:
    version = tuple(map(int, re.findall(r"\d+", installed)[:2]))
    supported = "kvcache.hf supports transformers {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    if version < _OLDEST:
        raise UnsupportedError(f"{supported}, not {installed}; upgrade transformers")
    if version > _NEWEST:
        warnings.warn(f"{supported}, and is untested on {installed}", stacklevel=4)
