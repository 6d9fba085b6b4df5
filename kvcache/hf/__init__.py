"""Put a transformers model on this cache, in one line. Importing this needs no torch."""

import contextlib
import re
import warnings
from typing import Any

from kvcache._util.extras import require
from kvcache.cache import Cache
from kvcache.errors import UnsupportedError

__all__ = ["attach"]

_OLDEST, _NEWEST = (5, 26), (5, 27)


def attach(model: Any, capacity: int = 32_768, **cache_arguments: Any) -> "Attached":
    """Run `model` on `Cache(its layers, capacity, **cache_arguments)`.

    Use the result in a `with`, or call its `open()` and `close()`. In between, `generate` and
    `forward` attend on the cache's packed rows and reuse earlier prompts. With a `store` and no
    `model_id`, the weights are hashed for one.
    """
    return Attached(model, capacity, cache_arguments)


class Attached(contextlib.ContextDecorator):
    """Made by `attach`. Nothing happens until it is entered or opened."""

    def __init__(self, model: Any, capacity: int, settings: dict[str, Any]) -> None:
        self._was_opened = False
        self._model, self._capacity, self._settings = model, capacity, settings
        self._cache: Cache | None = None
        self._undo = contextlib.ExitStack()

    def open(self) -> Cache:
        """Attach the model, and give its cache. It stays attached until `close()`."""
        self._was_opened = True
        if self._cache is None:
            require("torch", "hf")
            _check_version(require("transformers", "hf").__version__)
            from kvcache.hf import identity, survey
            from kvcache.hf.attachment import Attachment

            model, settings = survey.language_model(self._model), dict(self._settings)
            if settings.get("store") is not None and settings.get("model_id") is None:
                settings["model_id"] = identity.model_id(model)
            with contextlib.ExitStack() as stack:
                cache = stack.enter_context(Cache(survey.layers(model), self._capacity, **settings))
                stack.enter_context(Attachment(model, cache, settings))
                self._cache, self._undo = cache, stack.pop_all()
        return self._cache

    def close(self) -> None:
        """Put the model back as it was, and close the cache. Closing twice is harmless."""
        self._cache = None
        self._undo.close()

    def __enter__(self) -> Cache:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if not self._was_opened:
            warnings.warn(
                "attach(model) did nothing; use `with attach(model) as cache:`, or call open() on "
                "what it returns",
                stacklevel=2,
            )


def _check_version(installed: str) -> None:
    version = tuple(map(int, re.findall(r"\d+", installed)[:2]))
    supported = "kvcache.hf supports transformers {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    if version < _OLDEST:
        raise UnsupportedError(f"{supported}, not {installed}; upgrade transformers")
    if version > _NEWEST:
        warnings.warn(f"{supported}, and is untested on {installed}", stacklevel=4)
