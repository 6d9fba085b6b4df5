"""Put a transformers model on this cache, in one line. Importing this needs no torch."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

from kvcache.cache import Cache
from kvcache.errors import UnsupportedError
from kvcache.extras import require

__all__ = ["attach"]

_OLDEST, _NEWEST = (5, 24), (5, 27)


@contextlib.contextmanager
def attach(model: Any, capacity: int = 32_768, **cache_arguments: Any) -> Iterator[Cache]:
    """Run `model` on `Cache(its layers, capacity, **cache_arguments)`, and yield that cache.

    Inside the `with`, `generate` and `forward` attend on the cache's packed rows and reuse earlier
    prompts. On leaving it the model is as it was, and the cache is closed.
    """
    require("torch", "transformers")
    _check_version(require("transformers", "transformers").__version__)
    from kvcache.hf import survey
    from kvcache.hf.attachment import Attachment

    model = survey.language_model(model)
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
