"""Try a model on the cache before it is accepted.

A tolerance on logits cannot do that alone: in bfloat16 it has to be so wide that a model which
drops its recurrent state passes. So the trial also spoils what the cache hands back, and sees
whether a continuation notices. One that does not notice is not using it.
"""

import contextlib
from typing import Any

import numpy as np
import torch

from kvcache.cache import Cache
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.hf.attachment import Attachment
from kvcache.hf.cleanup import with_cleanup
from kvcache.hf.identity import Options
from kvcache.layers import Layer, attention_layers, recurrent_layers, value_dim
from kvcache.sequence import Sequence
from kvcache.step import Step

PROMPT = torch.arange(3, 15)[None]

_HALF = 6
_ROWS = "keys and values"
_NOISE = 30.0  # far above real rows and states, and far below float16's limit
_ROUNDING = 1e-5  # two runs of the same arithmetic are at least this close


def run(model: Any, layers: list[Layer], stock: Any) -> None:
    """`stock` is the logits after `PROMPT`, from transformers alone."""
    cache, spoiler = Cache(layers, 64, k="f32", v="f32"), _Spoiler(layers)
    attachment = Attachment(
        model, cache, {}, Options(reuse_with_hooks=True, is_trial=True), spoiler
    )

    def tried() -> Any:
        attachment.attach()
        return _try(model, cache, spoiler)

    def detach() -> None:
        attachment.detach()
        cache.close()

    logits = with_cleanup(tried, detach)
    if not _distance(logits, stock) <= max(1e-3, 16 * torch.finfo(model.dtype).eps):
        raise UnsupportedError("in a trial on the cache, its logits were not the stock ones")


def _try(model: Any, cache: Cache, spoiler: "_Spoiler") -> Any:
    """Refuse a model that does not use the cache as it should. Give its logits after `PROMPT`."""
    clean = {width: _continuation(model, cache, spoiler, width) for width in (_HALF, 1)}
    if (
        _distance(_continuation(model, cache, spoiler, _HALF, between=True), clean[_HALF])
        > _ROUNDING
    ):
        raise UnsupportedError("it keeps some of its past outside the cache")
    states = {name for layer in recurrent_layers(cache.layers).values() for name in layer.shapes}
    rows = [_ROWS] * bool(attention_layers(cache.layers))
    for spoiled in (*sorted(states), *rows):
        for width in clean if spoiled in states else [_HALF]:  # models branch on the width
            with contextlib.suppress(InvalidInputError):  # an overflow shows that it was used
                logits = _continuation(model, cache, spoiler, width, spoiled)
                if _distance(logits, clean[width]) <= _ROUNDING:
                    raise _ignored(spoiled, width)
    return clean[_HALF][-1]


class _Spoiler:
    """Before a step commits, puts noise in place of the rows or of the state that is `spoiled`."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers, self.spoiled = tuple(layers), ""

    def __call__(self, step: Step, batch: list[Sequence]) -> None:
        for number, rows in attention_layers(self.layers).items() if self.spoiled == _ROWS else ():
            shape = len(step.tokens), rows.kv_heads
            if rows.latent:
                step.write(number, _noise(*shape, rows.head_dim))
            else:  # keys of zeros, so that they all get some weight
                keys = np.zeros((*shape, rows.head_dim))
                step.write(number, keys, _noise(*shape, value_dim(rows)))
        for number, layer in recurrent_layers(self.layers).items():
            for seq in batch if self.spoiled in layer.shapes else ():
                step.state(number, seq)[self.spoiled] = _noise(*layer.shapes[self.spoiled])


def _continuation(
    model: Any,
    cache: Cache,
    spoiler: _Spoiler,
    width: int,
    spoiled: str = "",
    between: bool = False,
) -> Any:
    """The logits of `width` tokens after the prompt's first half, and maybe another prompt."""
    cache.clear()
    spoiler.spoiled = spoiled
    first = model(input_ids=PROMPT[:, :_HALF], use_cache=True)
    spoiler.spoiled = ""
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
