"""Switch a model to the cache's attention for one pass, so that nothing else finds it changed.

The choice of attention is in the configs, which several models may share. So there is one switch
for the whole process.
"""

import contextvars
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from kvcache.hf.cleanup import Turns, with_cleanup, within
from kvcache.hf.layer_view import IMPLEMENTATION, LayerView, current

_Result = TypeVar("_Result")

_switched: list[tuple[Any, str | None]] = []  # each config, and the attention that it had


def attending_on(view: LayerView, configs: Iterable[Any], work: Callable[[], _Result]) -> _Result:
    """Run `work` with no gradient, while the models of `configs` attend on `view`."""

    def switched() -> _Result:
        current.set(view)
        for config in configs:
            _switched.append((config, config._attn_implementation_internal))
            config._attn_implementation_internal = IMPLEMENTATION
        return within(torch.no_grad(), work)

    def in_turn() -> _Result:
        outer = len(_switched)  # a hook may run another attached model
        context = contextvars.copy_context()
        return with_cleanup(lambda: context.run(switched), lambda: _switch_back(outer))

    return _turns.run(in_turn)


def unswitched(work: Callable[[], _Result]) -> _Result:
    """Run `work` while no other thread has a config switched."""
    return _turns.run(work)


def _switch_back(keep: int = 0) -> None:
    while len(_switched) > keep:
        config, stock = _switched[-1]
        config._attn_implementation_internal = stock
        _switched.pop()


_turns = Turns(on_abandoned=_switch_back)
