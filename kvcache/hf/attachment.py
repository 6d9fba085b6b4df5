"""Stand in for a model's `generate` and `forward`, and put them back."""

import functools
import math
import threading
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import torch

from kvcache.cache import Cache
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.hf import call
from kvcache.hf.batch import Batch, Row
from kvcache.hf.identity import Identity
from kvcache.hf.passes import Outputs, Passes
from kvcache.layers import Attention, Layer, Recurrent
from kvcache.settings import Settings

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Attachment:
    """`settings` are those that `cache` was made with. Calls from several threads take turns."""

    def __init__(self, model: Any, cache: Cache, settings: Mapping[str, Any]) -> None:
        if not settings.get("tensors", True):
            raise InvalidInputError("a model needs its keys and values; leave tensors=False out")
        self._model, self._stock_generate = model, model.generate
        self._passes, self._identity = Passes(model, model.forward, cache), Identity(model)
        self._piece = int(settings.get("max_batch", Settings.max_batch))
        self._gaps = not any(map(_forgets, cache.layers))
        self._rewind = math.inf if self._gaps else settings.get("rewind", Settings.rewind)
        if any(isinstance(layer, Recurrent) for layer in cache.layers):
            self._rewind = 0
        self._longest = _steady_length(model.config.get_text_config(decoder=True))
        self._turn = threading.RLock()
        self._live: list[Batch] = []
        self._generating = 0

    @staticmethod
    def is_on(model: Any) -> bool:
        return "_prepare_cache_for_generation" in vars(model)

    def __enter__(self) -> Self:
        stand_ins = {
            "generate": self._generate,
            "forward": self._forward,
            "_prepare_cache_for_generation": self._prepare_cache,
        }
        own = vars(self._model)
        self._replaced = {name: own.get(name) for name in stand_ins}
        for name, method in stand_ins.items():  # transformers reads the signatures
            own[name] = functools.wraps(getattr(self._model, name))(functools.partial(method))
        return self

    def __exit__(self, *exception: object) -> None:
        with self._turn:
            for name, before in self._replaced.items():
                vars(self._model).pop(name, None)
                if before is not None:
                    vars(self._model)[name] = before
            self._park_all_but([])

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("an attached model cannot be copied; do that outside attach()")

    def _generate(self, *arguments: Any, **options: Any) -> Any:
        if options.get("cache_implementation") == "paged":
            raise _other_cache("cache_implementation='paged'")
        with self._turn:
            if (given := self._given_batch(options)) is not None:
                ids = arguments[0] if arguments else options.get("input_ids", options.get("inputs"))
                mask = options.get("attention_mask")
                if ids is not None and (mask is None or mask.shape == ids.shape):
                    given.reset()  # the whole text is here, and what matches will be reused
            if not self._generating:
                self._park_all_but([])
            outer = self._live.copy()  # a model may draft for itself
            self._generating += 1
            try:
                return self._stock_generate(*arguments, **options)
            finally:
                self._generating -= 1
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
            piece = min(config.prefill_chunk_size or self._piece, self._piece)
            model_kwargs["cache"] = Batch(self, piece, self._rewind)
        config.prefill_chunk_size = None  # only a prompt that arrives whole can be matched

    def _forward(self, *positional: Any, **arguments: Any) -> Any:
        arguments.update(zip(self._passes.parameters, positional, strict=False))
        with self._turn:
            batch = self._given_batch(arguments)
            call.require_understood(self._model, arguments)
            kept = batch is not None or self._setting(arguments, "use_cache")
            batch = Batch(self, self._piece, self._rewind) if batch is None else batch
            self._wake(batch)
            try:
                fields = self._extend(batch, arguments)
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

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _extend(self, batch: Batch, arguments: dict[str, Any]) -> dict[str, Any]:
        hidden, keep = (
            self._setting(arguments, "output_hidden_states"),
            arguments.get("logits_to_keep"),
        )
        picked = keep if isinstance(keep, torch.Tensor) else slice(-(keep or 0), None)
        keep = 0 if hidden or isinstance(keep, torch.Tensor) else keep or 0
        lines = call.lines(arguments, batch.width, keep, self._gaps)
        rows = batch.rows if batch.width else [Row() for _ in lines]
        self._check(rows, lines)
        batch.rows, before = rows, [len(row.tokens) for row in rows]
        for row, line in zip(rows, lines, strict=True):
            row.origin = row.origin if row.tokens else line.position
            row.tokens += line.tokens
        wanted = {row: line.wanted for row, line in zip(rows, lines, strict=True) if line.wanted}
        try:
            results = self._passes.run(batch, wanted, hidden)
        except BaseException:
            batch.park()
            for row, length in zip(rows, before, strict=True):
                row.keep(length)
            raise
        width = arguments["input_ids"].shape[1]
        batch.width += width
        logits, *states = _padded([results.get(row, []) for row in rows], lines, width, keep)
        return {"logits": logits[:, picked], "hidden_states": tuple(states) or None}

    def _check(self, rows: list[Row], lines: list[call.Line]) -> None:
        if len(rows) != len(lines):
            raise InvalidInputError(f"the cache has {len(rows)} rows, and input_ids {len(lines)}")
        if not any(line.tokens for line in lines):
            raise InvalidInputError("the attention_mask hides every token")
        for row, line in zip(rows, lines, strict=True):
            if row.tokens and line.tokens and line.position != row.origin + len(row.tokens):
                raise UnsupportedError("position_ids must rise by one from each token to the next")
            if line.position + len(line.tokens) > self._longest:
                raise UnsupportedError(
                    f"past {self._longest:,} tokens this model's RoPE changes with the length of "
                    "the text, so cached keys would not be a cold run's"
                )

    def _given_batch(self, arguments: dict[str, Any]) -> Batch | None:
        """The caller's cache, which is left in `arguments` under its present name."""
        given = [each for name in _CACHE_NAMES if (each := arguments.pop(name, None)) is not None]
        if not given:
            return None
        if not isinstance(batch := given[0], Batch) or batch.owner is not self:
            raise _other_cache(f"the {type(batch).__name__} that was passed as cache=")
        arguments["cache"] = batch
        return batch

    def _setting(self, arguments: dict[str, Any], name: str) -> bool:
        given, config = arguments.get(name), self._model.config.get_text_config(decoder=True)
        return bool(getattr(config, name, True) if given is None else given)

    def _park_all_but(self, spared: list[Batch]) -> None:
        for batch in [each for each in self._live if each not in spared]:
            self._live.remove(batch)
            batch.park()


def _other_cache(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} would replace the attached cache; leave it out")


def _forgets(layer: Layer) -> bool:
    if isinstance(layer, Attention):
        return bool(layer.window or layer.chunk)
    return isinstance(layer, Recurrent)


def _steady_length(config: Any) -> float:
    """Up to which length a key does not depend on how long the text is."""
    ropes = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for rope in [ropes, *(each for each in ropes.values() if isinstance(each, Mapping))]:
        if rope.get("rope_type") == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            lengths.append(config.max_position_embeddings)
    return min(lengths)


def _padded(results: list[list[Outputs]], lines: list[call.Line], width: int, keep: int) -> Outputs:
    """Each output as [rows, the last `keep` columns, …], with zeros where there was padding."""
    first = width - min(keep or width, width)
    sample = next(pieces[0] for pieces in results if pieces)
    outputs = [each.new_zeros(len(lines), width - first, *each.shape[1:]) for each in sample]
    for at, (pieces, line) in enumerate(zip(results, lines, strict=True)):
        columns = line.columns[len(line.columns) - line.wanted :] - first
        for output, parts in zip(outputs, zip(*pieces, strict=True), strict=False):
            output[at, columns] = torch.cat(parts)
    return outputs
