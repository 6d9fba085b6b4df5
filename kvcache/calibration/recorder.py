"""Take samples for a calibration from any engine that runs on `Step.write` and `Step.attend`."""

import collections
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kvcache._util import inputs
from kvcache._util.arrays import Floats, Ints
from kvcache.cache import Cache
from kvcache.calibration.learning import FEWEST_TOKENS
from kvcache.errors import InvalidInputError
from kvcache.layers import Layer
from kvcache.step import Step

SETTINGS: dict[str, Any] = {"k": "f32", "v": "f32", "prefix_caching": False}

_Tape = dict[tuple[int, int], list[tuple[Floats, Floats, Floats]]]
"""Each step's q, k and v, by layer and by how many attended on that layer's rows before."""


class Recorder(Cache):
    """A cache that notes what its steps are given. Make it with `SETTINGS`."""

    def __init__(self, layers: Iterable[Layer], capacity: int, **settings: Any) -> None:
        super().__init__(layers, capacity, **settings)
        self._tape: _Tape = collections.defaultdict(list)
        self._new_step = partial(_RecordedStep, self._tape, self._gate, self._tensors)

    def samples(
        self, pieces: Ints, run: Callable[[Ints], object]
    ) -> Iterator[tuple[int, Floats, Floats, Floats]]:
        """`run` computes one piece on this cache, as a new sequence."""
        for piece in pieces:
            self._tape.clear()
            run(piece)
            for (layer, _), steps in self._tape.items():
                q, k, v = map(np.concatenate, zip(*steps, strict=True))
                if len(q) == len(piece):  # a layer that shares rows may skip some steps
                    yield layer, q, k, v


class _RecordedStep(Step):
    def __init__(self, tape: _Tape, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tape, self._attended = tape, collections.Counter[int]()
        self._rows: dict[int, tuple[Floats, Floats]] = {}

    def write(self, layer: int, k: ArrayLike, v: ArrayLike | None = None) -> None:
        super().write(layer, k, v)
        self._rows[layer] = inputs.floats("k", k).copy(), inputs.floats("v", v).copy()

    def attend(self, layer: int, q: ArrayLike, **options: Any) -> Floats:
        out, queries = super().attend(layer, q, **options), inputs.floats("q", q)
        source, scale = self._tensors.bindings.attention(layer).source, options.get("scale")
        queries = queries * (1 if scale is None else float(scale) * queries.shape[2] ** 0.5)
        self._tape[source, self._attended[source]].append((queries, *self._rows[source]))
        self._attended[source] += 1
        return out


def checked_pieces(ids: Any, vocabulary: int, longest: int | None) -> Ints:
    """[pieces, tokens]. A flat list is one piece."""
    given = inputs.numbers("ids", ids)
    if given.ndim not in (1, 2) or given.size < FEWEST_TOKENS or given.shape[-1] < 2:
        raise InvalidInputError(
            f"ids must be [pieces, tokens] with at least {FEWEST_TOKENS} tokens, such as four "
            f"pieces of 512, not shape {list(given.shape)}"
        )
    pieces = inputs.ids("ids", given.ravel()).reshape(-1, given.shape[-1])
    if pieces.max() >= vocabulary:
        raise InvalidInputError(
            f"token {pieces.max():,} is outside the model's vocabulary of {vocabulary:,}"
        )
    if longest and pieces.shape[1] > longest:
        raise InvalidInputError(
            f"a piece has {pieces.shape[1]:,} tokens, but the model takes at most {longest:,}"
        )
    return pieces
