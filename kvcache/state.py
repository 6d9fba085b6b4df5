"""One sequence's recurrent state in one layer, while a step may change it."""

from collections.abc import Iterator, Mapping

from numpy.typing import ArrayLike

from kvcache._util import inputs
from kvcache._util.arrays import Floats
from kvcache.errors import InvalidInputError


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

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"<State { ({name: array.shape for name, array in self._arrays.items()}) }>"


class _UnknownName(InvalidInputError, KeyError):
    """A `KeyError` too, since `in` and `get` rely on that."""
