"""Stand in for a model's `generate` and `forward`, and put them back."""

import contextvars
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from kvcache._util import inputs
from kvcache._util.inputs import Label
from kvcache.cache import Cache
from kvcache.calibration.fingerprint import fingerprint
from kvcache.core.settings import Settings
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.hf import call, outputs, stored_names, switch
from kvcache.hf.batch import Batch
from kvcache.hf.cleanup import Turns, with_cleanup
from kvcache.hf.identity import Identity, Name, Options
from kvcache.hf.limits import limits
from kvcache.hf.older_rows import OlderRows
from kvcache.hf.passes import BeforeCommit, Passes
from kvcache.hf.patches import Patch

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_CONTINUOUS_BATCHING = (
    "generate_batch",
    "init_continuous_batching",
    "continuous_batching_context_manager",
)
_MADE_UNDER_HOOKS = "_made_under_hooks"  # marks a stock cache, so that its text can go on

# It holds for every attached model that a `generate` calls, such as one that drafts.
_salt: contextvars.ContextVar[Label | None] = contextvars.ContextVar("salt", default=None)


@dataclass(frozen=True)
class _Generation:
    """A call of `generate` that is under way."""

    checkpoint_at: list[int] | None
    is_stock: bool
    """Whether it runs without the cache."""


class Attachment:
    """Calls from several threads take turns. `detach` is harmless at any time, and to repeat."""

    def __init__(
        self,
        model: Any,
        cache: Cache,
        settings: Mapping[str, Any],
        options: Options,
        before_commit: BeforeCommit | None = None,
    ) -> None:
        """`settings` are those that the caller gave, before `cache_settings` added to them."""
        self._settings = Settings(cache.capacity, **settings)
        if self._settings.tensors is not True:
            raise InvalidInputError(
                f"a model needs its keys and values; leave tensors={self._settings.tensors!r} out"
            )
        self._model, self._cache, self._options = model, cache, options
        self._require_calibrated_weights()
        self._last_name: Name | None = None
        self._stand_ins = {
            "generate": self._generate,
            "forward": torch.compiler.disable(self._forward),
            "_prepare_cache_for_generation": self._prepare_cache,
        }
        for name in filter(functools.partial(hasattr, model), _CONTINUOUS_BATCHING):
            self._stand_ins[name] = functools.partial(_refuse, name)
        self._stock = {name: getattr(model, name) for name in self._stand_ins}
        self._replaced = {name: vars(model).get(name) for name in self._stand_ins}
        self._identity = Identity(
            model,
            model.forward,
            options,
            has_store=self._settings.store is not None,
            has_own_id=self._settings.model_id is not None,
            on_spoiled=functools.partial(Cache.clear, cache),
        )
        self._older_rows = OlderRows(model, model.forward, cache, dict(settings))
        self._passes = Passes(model, model.forward, cache, self._older_rows, before_commit)
        self._turns = Turns(on_abandoned=self._forget_generation)
        self._live: list[Batch] = []
        self._generation: _Generation | None = None

    @staticmethod
    def is_on(model: Any) -> bool:
        return "_prepare_cache_for_generation" in vars(model)

    @staticmethod
    def cache_settings(model: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
        """With a `model_id`, if a store needs one."""
        if settings.get("store") is not None and settings.get("model_id") is None:
            return {**settings, "model_id": stored_names.model_id(model)}
        return dict(settings)

    def attach(self) -> None:
        for name, method in self._stand_ins.items():  # transformers reads the signatures
            vars(self._model)[name] = functools.wraps(self._stock[name])(functools.partial(method))
        vars(self._cache)["clear"] = self._clear

    def detach(self) -> None:
        self._turns.run(self._detach)

    def confirm(self) -> None:
        """A batch calls this before its rows are kept. It clears the cache if they are wrong."""
        try:
            self._identity.confirm()
        except UnsupportedError:  # the model has become one that cannot be named
            Cache.clear(self._cache)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("an attached model cannot be copied; do that outside attach()")

    def _detach(self) -> None:
        for name, before in self._replaced.items():
            vars(self._model).pop(name, None)
            if before is not None:
                vars(self._model)[name] = before
        vars(self._cache).pop("clear", None)
        self._park_all_but([])
        self._older_rows.close()

    def _clear(self) -> None:
        """The last plain call's sequences are still live, and must not go on from their rows."""

        def clear() -> None:
            Cache.clear(self._cache)
            self._park_all_but([])

        self._turns.run(clear)

    def _forget_generation(self) -> None:
        """In a forked process. The other thread's batches are parked by the next call."""
        self._generation = None

    # `generate`

    def _generate(self, *arguments: Any, **options: Any) -> Any:
        if options.get("cache_implementation") == "paged":
            raise _other_cache("cache_implementation='paged'")
        return self._in_turn(lambda: self._generate_in_turn(arguments, options), options)

    def _generate_in_turn(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if (due := options.pop("checkpoint_at", None)) is not None:
            due = inputs.lengths("checkpoint_at", due)
        outer = self._generation  # a model may draft for itself
        is_stock = self._runs_stock(self._identity.patches(), options)
        if not is_stock:
            call.hide_images(self._model, options)
            if (given := self._given_batch(options)) is not None:
                ids = arguments[0] if arguments else options.get("input_ids", options.get("inputs"))
                mask = options.get("attention_mask")
                if ids is not None and (mask is None or mask.shape == ids.shape):
                    given.reset()  # the whole text is here, and what matches will be reused
        if outer is None:
            self._park_all_but([])
        spared = self._live.copy()

        def generate() -> Any:
            self._generation = _Generation(due, is_stock)
            return self._stock["generate"](*arguments, **options)

        def finish() -> None:
            self._generation = outer
            self._park_all_but(spared)

        return with_cleanup(generate, finish)

    def _prepare_cache(self, config: Any, model_kwargs: dict[str, Any], *more: Any) -> None:
        if self._generation and self._generation.is_stock:
            self._stock["_prepare_cache_for_generation"](config, model_kwargs, *more)
            return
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
            model_kwargs["cache"] = self._new_batch(config.prefill_chunk_size)
        config.prefill_chunk_size = None  # only a prompt that arrives whole can be matched

    # `forward`

    def _forward(self, *positional: Any, **arguments: Any) -> Any:
        arguments.update(zip(self._passes.parameters, positional, strict=False))
        return self._in_turn(lambda: self._forward_in_turn(arguments), arguments)

    def _forward_in_turn(self, arguments: dict[str, Any]) -> Any:
        generation = self._generation
        on_trust = generation is not None and _given_cache(arguments) in self._live
        patches = [] if on_trust else self._identity.patches()
        if self._runs_stock(patches, arguments):
            return self._stock_forward(arguments)
        given = self._given_batch(arguments)
        call.reveal_images(arguments)
        call.require_understood(self._model, arguments)
        kept = given is not None or self._setting(arguments, "use_cache")
        batch = self._new_batch() if given is None else given
        if on_trust:
            self._identity.trust()
        else:
            self._wake(batch, patches, call.is_one_token(arguments))

        def extend() -> dict[str, Any]:
            hidden = self._setting(arguments, "output_hidden_states")
            batch.checkpoint_at = generation.checkpoint_at if generation else None
            return outputs.extend(batch, self._passes, arguments, hidden)

        spared = [each for each in self._live if kept or each is not batch]
        fields = with_cleanup(extend, lambda: self._park_all_but(spared))
        if (labels := arguments.get("labels")) is not None:
            logits = fields["logits"]
            fields["loss"] = self._model.loss_function(logits, labels, logits.shape[-1])
        out = self._passes.output_type(**fields, cache=batch if kept else None)
        return out if self._setting(arguments, "return_dict") else out.to_tuple()

    def _wake(self, batch: Batch, patches: list[Patch], is_one_token: bool) -> None:
        """Outside `generate` only the last batch stays live, and the model may have changed."""
        call.require_runnable(self._model)
        if self._generation is None:
            self._park_all_but([batch])
        in_a_loop = is_one_token and batch.is_decoding and batch.is_running
        name = self._identity.name(patches, full=not in_a_loop)
        if name != self._last_name:
            self._require_calibrated_weights()
            self._last_name = name
        if (name, _salt.get()) != (batch.name, batch.salt):
            batch.park()
            self._passes.read_model()
        batch.name, batch.salt, batch.is_decoding = name, _salt.get(), is_one_token
        if batch not in self._live:
            self._live.append(batch)

    def _require_calibrated_weights(self) -> None:
        if calibration := self._cache.calibration:
            calibration.require_weights(fingerprint(self._model.parameters()), self._cache.model_id)

    # Calls that run without the cache

    def _runs_stock(self, patches: list[Patch], arguments: dict[str, Any]) -> bool:
        given = _given_cache(arguments)
        if self._generation and self._generation.is_stock and not isinstance(given, Batch):
            return True
        if not patches or self._options.reuse_with_hooks:
            return hasattr(given, _MADE_UNDER_HOOKS)
        cause = f"the model has {patches[0].place}, which may need to see each call whole"
        advice = "if it treats all tokens alike, attach with reuse_with_hooks=True"
        if isinstance(given, Batch):
            raise UnsupportedError(f"{cause}; send the whole text without cache=, or, {advice}")
        warnings.warn(
            f"{cause}, so it runs as in stock transformers, without this cache and its formats; "
            + advice,
            stacklevel=2,
        )
        return True

    def _stock_forward(self, arguments: dict[str, Any]) -> Any:
        out = switch.unswitched(lambda: self._stock["forward"](**arguments))
        for each in out.values() if isinstance(out, Mapping) else out:
            if hasattr(each, "get_seq_length"):
                setattr(each, _MADE_UNDER_HOOKS, True)
        return out

    # Both

    def _in_turn(self, work: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        """Run a call under its salt: the one given, or else its cache's, or an outer call's."""
        if (salt := arguments.pop("salt", None)) is None:
            salt = getattr(_given_cache(arguments), "salt", None)
        context = contextvars.copy_context()
        if salt is not None:
            context.run(_salt.set, inputs.label("salt", salt))
        return self._turns.run(lambda: context.run(work))

    def _new_batch(self, piece: int | None = None) -> Batch:
        config = self._model.config.get_text_config(decoder=True)
        allowed = limits(config, self._cache.layers, self._settings)
        return Batch(self, replace(allowed, piece=min(piece or allowed.piece, allowed.piece)))

    def _given_batch(self, arguments: dict[str, Any]) -> Batch | None:
        """The caller's cache, which is left in `arguments` under its present name."""
        batch = _given_cache(arguments)
        for name in _CACHE_NAMES:
            arguments.pop(name, None)
        if batch is None:
            return None
        if not isinstance(batch, Batch):
            raise _other_cache(f"the {type(batch).__name__} that was passed as cache=")
        if batch.owner is not self:
            raise InvalidInputError("cache= comes from another attach(); send the whole text again")
        arguments["cache"] = batch
        return batch

    def _setting(self, arguments: dict[str, Any], name: str) -> bool:
        if (given := arguments.get(name)) is None:
            given = getattr(self._model.config.get_text_config(decoder=True), name, True)
        return bool(given)

    def _park_all_but(self, spared: list[Batch]) -> None:
        for batch in [each for each in self._live if each not in spared]:
            batch.park()
            self._live.remove(batch)


def _given_cache(arguments: Mapping[str, Any]) -> Any:
    return next((each for name in _CACHE_NAMES if (each := arguments.get(name)) is not None), None)


def _refuse(name: str, *arguments: Any, **options: Any) -> NoReturn:
    raise UnsupportedError(
        f"{name} runs on transformers' own paged cache; give generate() a padded batch, or call "
        "this outside attach()"
    )


def _other_cache(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} would replace the attached cache; leave it out")
