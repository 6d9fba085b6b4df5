"""Try a model on the cache before it is accepted.

A tolerance on logits cannot do that alone: in bfloat16 it has to be so wide that a model which
drops its recurrent state passes. So the trial also spoils what the cache hands back, and sees
whether a continuation notices. One that does not notice is not using it.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from kvcache.cache import Cache
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.hf.attachment import Attachment
from kvcache.layers import Layer, attention_layers, recurrent_layers, value_dim
from kvcache.step import Step

PROMPT = torch.arange(3, 15)[None]

_HALF = 6
_ROWS = "keys and values"
_NOISE = 30.0  # far above real rows and states, and far below float16's limit
_ROUNDING = 1e-5  # two runs of the same arithmetic are at least this close


def run(model: Any, layers: list[Layer], stock: Any) -> None:
    """`stock` is the logits after `PROMPT`, from transformers alone."""
    cache = _SpoilingCache(layers, 64, k="f32", v="f32")
    with cache, Attachment(model, cache, {}), warnings.catch_warnings(action="ignore"):
        clean = {width: _continuation(model, cache, width) for width in (_HALF, 1)}
        if _distance(_continuation(model, cache, _HALF, between=True), clean[_HALF]) > _ROUNDING:
            raise UnsupportedError("it keeps some of its past outside the cache")
        states = {name for layer in recurrent_layers(layers).values() for name in layer.shapes}
        rows = [_ROWS] * bool(attention_layers(layers))
        for spoiled in (*sorted(states), *rows):
            for width in clean if spoiled in states else [_HALF]:  # models branch on the width
                with contextlib.suppress(InvalidInputError):  # an overflow shows that it was used
                    logits = _continuation(model, cache, width, spoiled)
                    if _distance(logits, clean[width]) <= _ROUNDING:
                        raise _ignored(spoiled, width)
    if not _distance(clean[_HALF][-1], stock) <= max(1e-3, 16 * torch.finfo(model.dtype).eps):
        raise UnsupportedError("in a trial on the cache, its logits were not the stock ones")


class _SpoilingCache(Cache):
    """Before a step commits, puts noise in place of the rows or of the state that is `spoiled`."""

    spoiled = ""

    @contextlib.contextmanager
    def step(self, batch: Mapping[Any, Any]) -> Iterator[Step]:  # type: ignore[override]
        with super().step(batch) as step:
            yield step
            for number, rows in (
                attention_layers(self.layers).items() if self.spoiled == _ROWS else ()
            ):
                shape = len(step.tokens), rows.kv_heads
                if rows.latent:
                    step.write(number, _noise(*shape, rows.head_dim))
                else:  # keys of zeros, so that they all get some weight
                    step.write(
                        number, np.zeros((*shape, rows.head_dim)), _noise(*shape, value_dim(rows))
                    )
            for number, layer in recurrent_layers(self.layers).items():
                for seq in batch if self.spoiled in layer.shapes else ():
                    step.state(number, seq)[self.spoiled] = _noise(*layer.shapes[self.spoiled])


def _continuation(
    model: Any, cache: _SpoilingCache, width: int, spoiled: str = "", between: bool = False
) -> Any:
    """The logits of `width` tokens after the prompt's first half, and maybe another prompt."""
    cache.clear()
    cache.spoiled = spoiled
    first = model(input_ids=PROMPT[:, :_HALF], use_cache=True)
    cache.spoiled = ""
    if between:
        model(input_ids=PROMPT + 1)
    return model(input_ids=PROMPT[:, _HALF : _HALF + width], cache=first.cache).logits[0]


def _distance(logits: Any, expected: Any) -> float:
    return float((logits.float() - expected.float()).norm() / expected.float().norm())


def _noise(*shape: int) -> Any:
    return np.random.default_rng(0).uniform(-_NOISE, _NOISE, shape)


def _ignored(what: str, width: int) -> UnsupportedError:
    what = what if what == _ROWS else {"conv": "convolution state"}.get(what, "recurrent state")
    return UnsupportedError(
        f"when it goes on by {'several tokens' if width > 1 else 'one token'}, transformers "
        f"ignores the {what} that it had, so a second turn would get wrong logits"
    )
