"""One recurrent layer's states, addressed by slot."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from kvcache._util import inputs, memory
from kvcache._util.arrays import Floats
from kvcache.errors import InvalidInputError
from kvcache.layers import Recurrent


class StateSlots:
    """Owns a layer's states. `arrays` has each named part as float32 [slots, *its shape]."""

    def __init__(self, layer: Recurrent, size: int) -> None:
        self.arrays: dict[str, Floats] = {
            name: memory.zeros(size * math.prod(shape) * 4).view(np.float32).reshape(size, *shape)
            for name, shape in layer.shapes.items()
        }

    def read(self, slot: int) -> dict[str, Floats]:
        """Views of a slot; for -1, the zeros that a new sequence has."""
        if slot < 0:
            return {n: np.broadcast_to(np.float32(0), a.shape[1:]) for n, a in self.arrays.items()}
        return {name: array[slot, ...] for name, array in self.arrays.items()}

    def carry_over(self, source: int, target: int) -> "State":
        """Copy a state into a step's new slot, where the model may change it."""
        views = self.read(target)
        for name, array in self.read(source).items():
            views[name][...] = array
        return State(views)


class State(Mapping[str, Floats]):
    """Named, writable arrays. `state[name] = x` copies `x` in, as `state[name][...] = x` does."""

    def __init__(self, arrays: dict[str, Floats]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Floats:
        if name not in self._arrays:
            raise _UnknownName(f"there is no state {name!r}; the layer has {list(self._arrays)}")
        return self._arrays[name]

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        array, new = self[name], inputs.floats(f"state {name!r}", values)
        if not array.flags.writeable:
            raise InvalidInputError("the step has ended, so its state can no longer be changed")
        if new.shape != array.shape:
            raise InvalidInputError(f"state {name!r} has shape {array.shape}, not {new.shape}")
        array[...] = new

    def freeze(self) -> None:
        """The step has ended, and others may now share the slot."""
        for array in self._arrays.values():
            array.flags.writeable = False

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"<State { ({name: array.shape for name, array in self._arrays.items()}) }>"


class _UnknownName(InvalidInputError, KeyError):
    """A `KeyError` too, since `in` and `get` rely on that."""
