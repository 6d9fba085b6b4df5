"""Put a transformers model on this cache, in one line. Importing this needs no torch."""

import contextlib
import re
import warnings
from typing import TYPE_CHECKING, Any

from kvcache._util import inputs
from kvcache._util.extras import require
from kvcache.cache import Cache
from kvcache.errors import UnsupportedError

if TYPE_CHECKING:
    from kvcache.calibration.calibration import Calibration

__all__ = ["attach", "calibrate"]

_OLDEST, _NEWEST = (5, 26), (5, 27)


def attach(
    model: Any,
    capacity: int = 32_768,
    *,
    check_weights: bool = True,
    reuse_with_hooks: bool = False,
    **cache_arguments: Any,
) -> "Attached":
    """Run `model` on `Cache(its layers, capacity, **cache_arguments)`.

    Use the result in a `with`, or call its `open()` and `close()`. In between, `generate` and
    `forward` attend on the cache's packed rows and reuse earlier prompts. Both take a `salt`,
    which keeps tenants apart.

    Args:
        check_weights: whether to read every weight for each new prompt, so that any change is
            seen. False says that they never change.
        reuse_with_hooks: whether a model with forward hooks or patched code runs on the cache too.
            True says that they treat all tokens alike, and always in the same way.
    """
    flags = {"check_weights": check_weights, "reuse_with_hooks": reuse_with_hooks}
    options = {name: inputs.flag(name, value) for name, value in flags.items()}
    return Attached(model, capacity, cache_arguments, options)


def calibrate(model: Any, ids: Any) -> "Calibration":
    """Learn a `Calibration` of `model` from token ids, [pieces, tokens], for `attach` or a `Cache`.

    Each piece is run as a text of its own, so it should begin as your prompts do. Four pieces of
    512 tokens are enough, and serve any length.
    """
    torch = require("torch", "hf")
    require("transformers", "hf")
    from kvcache.calibration import recorder
    from kvcache.calibration.calibration import Calibration
    from kvcache.hf import survey

    model = survey.language_model(model)
    longest = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    pieces = recorder.checked_pieces(ids, len(model.get_input_embeddings().weight), longest)

    def run(piece: Any) -> None:
        model(input_ids=torch.from_numpy(piece)[None], use_cache=False, logits_to_keep=1)

    options = {"check_weights": False, "reuse_with_hooks": True}
    with Attached(model, pieces.shape[1], recorder.SETTINGS, options, recorder.Recorder) as cache:
        assert isinstance(cache, recorder.Recorder)
        layers, samples = survey.with_still_keys(model, cache.layers), cache.samples(pieces, run)
        return Calibration.from_samples(layers, samples, weights=model.parameters())


class Attached(contextlib.ExitStack):
    """Made by `attach`. Nothing happens until it is entered or opened.

    `close()` puts the model back as it was, and closes the cache. Closing twice is harmless.
    """

    _was_opened = False

    def __init__(
        self,
        model: Any,
        capacity: int,
        settings: dict[str, Any],
        options: dict[str, bool],
        kind: type[Cache] = Cache,
    ) -> None:
        super().__init__()
        self._model, self._capacity, self._kind = model, capacity, kind
        self._settings, self._options = settings, options
        self._cache: Cache | None = None
        self._attachment: Any = None

    def open(self) -> Cache:
        """Attach the model, and give its cache. It stays attached until `close()`."""
        self._was_opened = True
        if self._cache is not None:
            return self._cache
        try:
            return self._attach()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Cache:  # type: ignore[override]
        return self.open()

    def _attach(self) -> Cache:
        require("torch", "hf")
        require("xxhash", "hf")
        is_tested = _check_version(require("transformers", "hf").__version__)
        from kvcache.hf import survey
        from kvcache.hf.attachment import Attachment
        from kvcache.hf.identity import Options

        model = survey.language_model(self._model)
        layers = survey.layers(model, always_try=not is_tested)
        settings = Attachment.cache_settings(model, self._settings)
        for _ in range(2):  # the second finishes the first, if a Ctrl-C cuts that short
            self.callback(self._detach)
        self._cache = self._kind(layers, self._capacity, **settings)
        self._attachment = Attachment(model, self._cache, self._settings, Options(**self._options))
        self._attachment.attach()
        return self._cache

    def _detach(self) -> None:
        if self._attachment is not None:
            self._attachment.detach()
        if self._cache is not None:
            self._cache.close()
        self._attachment = self._cache = None

    def __del__(self) -> None:
        if not self._was_opened:
            warnings.warn(
                "attach(model) did nothing; use `with attach(model) as cache:`, or call open() on "
                "what it returns",
                stacklevel=2,
            )


def _check_version(installed: str) -> bool:
    """Refuse one that is too old, and return whether it is a tested one."""
    version = tuple(map(int, re.findall(r"\d+", installed)[:2]))
    supported = "kvcache.hf supports transformers {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    if version < _OLDEST:
        raise UnsupportedError(f"{supported}, not {installed}; upgrade transformers")
    if version > _NEWEST:
        warnings.warn(f"{supported}, and is untested on {installed}", stacklevel=5)
    return version <= _NEWEST
