"""Stand in for a model's `generate` and `forward`, and put them back."""

import functools
import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch

from kvcache._util import inputs
from kvcache.cache import Cache
from kvcache.core.settings import Settings
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.hf import call, outputs
from kvcache.hf.batch import Batch
from kvcache.hf.identity import Identity
from kvcache.hf.limits import limits
from kvcache.hf.passes import Passes

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_CONTINUOUS_BATCHING = (
    "generate_batch",
    "init_continuous_batching",
    "continuous_batching_context_manager",
)


class Attachment:
    """`settings` are those that `cache` was made with. Calls from several threads take turns."""

    def __init__(self, model: Any, cache: Cache, settings: Mapping[str, Any]) -> None:
        checked = Settings(cache.capacity, **settings)
        if checked.tensors is not True:
            raise InvalidInputError(
                f"a model needs its keys and values; leave tensors={checked.tensors!r} out"
            )
        self._model, self._cache, self._stock_generate = model, cache, model.generate
        self._passes, self._identity = Passes(model, model.forward, cache), Identity(model)
        self._config = model.config.get_text_config(decoder=True)
        self._limits = limits(self._config, cache.layers, checked)
        self._turn = threading.RLock()
        self._live: list[Batch] = []
        self._generating = 0

    @staticmethod
    def is_on(model: Any) -> bool:
        return "_prepare_cache_for_generation" in vars(model)

    def __enter__(self) -> Self:
        stand_ins = {
            "generate": self._generate,
            "forward": torch.compiler.disable(self._forward),
            "_prepare_cache_for_generation": self._prepare_cache,
        }
        for name in filter(functools.partial(hasattr, self._model), _CONTINUOUS_BATCHING):
            stand_ins[name] = functools.partial(_refuse, name)
        own = vars(self._model)
        self._replaced = {name: own.get(name) for name in stand_ins}
        for name, method in stand_ins.items():  # transformers reads the signatures
            own[name] = functools.wraps(getattr(self._model, name))(functools.partial(method))
        vars(self._cache)["clear"] = self._clear
        return self

    def __exit__(self, *exception: object) -> None:
        with self._turn:
            for name, before in self._replaced.items():
                vars(self._model).pop(name, None)
                if before is not None:
                    vars(self._model)[name] = before
            del vars(self._cache)["clear"]
            self._park_all_but([])

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("an attached model cannot be copied; do that outside attach()")

    def _clear(self) -> None:
        """The last plain call's sequences are still live, and their rows must go too."""
        with self._turn:
            self._park_all_but([])
            Cache.clear(self._cache)

    def _generate(self, *arguments: Any, **options: Any) -> Any:
        if options.get("cache_implementation") == "paged":
            raise _other_cache("cache_implementation='paged'")
        if (due := options.pop("checkpoint_at", None)) is not None:
            due = inputs.lengths("checkpoint_at", due)
        call.hide_images(self._model, options)
        with self._turn:
            if (given := self._given_batch(options)) is not None:
                ids = arguments[0] if arguments else options.get("input_ids", options.get("inputs"))
                mask = options.get("attention_mask")
                if ids is not None and (mask is None or mask.shape == ids.shape):
                    given.reset()  # the whole text is here, and what matches will be reused
            if not self._generating:
                self._park_all_but([])
            outer = self._live.copy()  # a model may draft for itself
            outer_due, self._passes.checkpoint_at = self._passes.checkpoint_at, due
            self._generating += 1
            try:
                return self._stock_generate(*arguments, **options)
            finally:
                self._generating -= 1
                self._passes.checkpoint_at = outer_due
                self._park_all_but(outer)

    def _prepare_cache(self, config: Any, model_kwargs: dict[str, Any], *more: Any) -> None:
        if config.cache_implementation not in (None, "dynamic"):
            raise _other_cache(f"cache_implementation={config.cache_implementation!r}")
        if config.assistant_early_exit is not None:
            raise UnsupportedError("assistant_early_exit skips layers, and a step needs them all")
        if config.output_hidden_states or "logits_to_keep" not in self._passes.parameters:
            warnings.warn(
                "prefix reuse is off for this call, since every prompt token's output is asked for",
                stacklevel=2,
            )
        if config.use_cache and model_kwargs.get("cache") is None:
            piece = min(config.prefill_chunk_size or self._limits.piece, self._limits.piece)
            model_kwargs["cache"] = Batch(self, replace(self._limits, piece=piece))
        config.prefill_chunk_size = None  # only a prompt that arrives whole can be matched

    def _forward(self, *positional: Any, **arguments: Any) -> Any:
        arguments.update(zip(self._passes.parameters, positional, strict=False))
        with self._turn:
            batch = self._given_batch(arguments)
            call.reveal_images(arguments)
            call.require_understood(self._model, arguments)
            kept = batch is not None or self._setting(arguments, "use_cache")
            batch = Batch(self, self._limits) if batch is None else batch
            self._wake(batch)
            try:
                hidden = self._setting(arguments, "output_hidden_states")
                fields = outputs.extend(batch, self._passes, arguments, hidden)
            finally:
                if not kept:
                    self._park_all_but([each for each in self._live if each is not batch])
        if (labels := arguments.get("labels")) is not None:
            logits = fields["logits"]
            fields["loss"] = self._model.loss_function(logits, labels, logits.shape[-1])
        out = self._passes.output_type(**fields, cache=batch if kept else None)
        return out if self._setting(arguments, "return_dict") else out.to_tuple()

    def _wake(self, batch: Batch) -> None:
        """Outside `generate` only the last batch stays live, and the model may have changed."""
        if self._generating and batch in self._live:
            return
        if not self._generating:
            self._park_all_but([batch])
        call.require_runnable(self._model)
        if (adapter := self._identity.adapter()) != batch.adapter:
            batch.park()
        batch.adapter, self._passes.dtype = adapter, self._model.dtype
        if batch not in self._live:
            self._live.append(batch)

    def _given_batch(self, arguments: dict[str, Any]) -> Batch | None:
        """The caller's cache, which is left in `arguments` under its present name."""
        given = [each for name in _CACHE_NAMES if (each := arguments.pop(name, None)) is not None]
        if not given:
            return None
        if not isinstance(batch := given[0], Batch):
            raise _other_cache(f"the {type(batch).__name__} that was passed as cache=")
        if batch.owner is not self:
            raise InvalidInputError("cache= comes from another attach(); send the whole text again")
        arguments["cache"] = batch
        return batch

    def _setting(self, arguments: dict[str, Any], name: str) -> bool:
        given = arguments.get(name)
        return bool(getattr(self._config, name, True) if given is None else given)

    def _park_all_but(self, spared: list[Batch]) -> None:
        for batch in [each for each in self._live if each not in spared]:
            self._live.remove(batch)
            batch.park()


def _refuse(name: str, *arguments: Any, **options: Any) -> NoReturn:
    raise UnsupportedError(
        f"{name} runs on transformers' own paged cache; give generate() a padded batch, or call "
        "this outside attach()"
    )


def _other_cache(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} would replace the attached cache; leave it out")
