"""What each layer of a model asks of the cache. Plain, immutable data."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import numpy as np

from kvcache._util import inputs
from kvcache._util.arrays import Array
from kvcache.errors import InvalidInputError, UnsupportedError


@dataclass(frozen=True)
class Rope:
    """How a layer's keys were rotated. The cache uses it only to move keys to new positions.

    The first `dims` values of a head are rotated (all by default, 0 for none). Value `i` pairs
    with `i + dims/2`, or with its neighbour if `interleaved`. `frequencies` gives each pair's
    radians a position, for scaled variants; it takes the place of `theta` and implies `dims`.
    """

    theta: float = 10000.0
    _: KW_ONLY
    dims: int | None = None
    interleaved: bool = False
    frequencies: Iterable[float] | None = None

    def __post_init__(self) -> None:
        _set(self, "theta", inputs.real("theta", self.theta, positive=True))
        _set(self, "interleaved", inputs.flag("interleaved", self.interleaved))
        if self.dims is not None:
            _set(self, "dims", inputs.integer("dims", self.dims))
            if self.dims % 2:
                raise InvalidInputError(f"RoPE rotates pairs: dims must be even, not {self.dims}")
        if self.frequencies is not None:
            listed = list(self.frequencies) if np.iterable(self.frequencies) else None
            if inputs.finite("frequencies", listed).ndim != 1 or listed is None:
                raise InvalidInputError("frequencies must be a flat list, one for each pair")
            if self.dims not in (None, 2 * len(listed)):
                raise InvalidInputError(
                    f"dims={self.dims} needs one frequency a pair, but there are {len(listed)}"
                )
            _set(self, "frequencies", tuple(map(float, listed)))
            _set(self, "dims", 2 * len(listed))


@dataclass(frozen=True)
class Attention:
    """A layer that stores a key and a value for each token.

    A query at position `q` sees the earlier keys at positions `k` with `q - k < window`, or with
    `k >= q // chunk * chunk`, or all of them. `k` and `v` override the cache's formats. A `latent`
    layer stores keys only: a value is its key's last `v_head_dim` numbers.
    """

    kv_heads: int
    head_dim: int
    _: KW_ONLY
    window: int | None = None
    chunk: int | None = None
    rope: Rope | None = None
    v_head_dim: int | None = None
    latent: bool = False
    k: str | None = None
    v: str | None = None

    def __post_init__(self) -> None:
        optional = [n for n in ("window", "chunk", "v_head_dim") if getattr(self, n) is not None]
        for name in ("kv_heads", "head_dim", *optional):
            _set(self, name, inputs.integer(name, getattr(self, name), 1, inputs.MAX_ID))
        _set(self, "latent", inputs.flag("latent", self.latent))
        if self.window and self.chunk:
            raise InvalidInputError("a layer has a window or a chunk, not both")
        if self.rope is not None and not isinstance(self.rope, Rope):
            raise InvalidInputError(f"rope must be a Rope or None, not {self.rope!r}")
        if rotated_dims(self) > self.head_dim or rotated_dims(self) % 2:
            raise InvalidInputError(
                f"RoPE cannot rotate {rotated_dims(self)} values of a head of {self.head_dim}; "
                "give Rope(dims=...) an even number no greater than the head size"
            )
        if self.latent and value_dim(self) > self.head_dim:
            raise InvalidInputError(
                f"a latent value is part of its key, so v_head_dim={self.v_head_dim} "
                f"cannot exceed head_dim={self.head_dim}"
            )
        if self.latent and self.v not in (None, self.k):
            raise InvalidInputError("a latent layer stores only keys: set k, and leave v out")


@dataclass(frozen=True)
class Recurrent:
    """A layer that keeps float32 arrays of fixed shapes, zero in a new sequence."""

    shapes: Mapping[str, tuple[int, ...]]

    def __post_init__(self) -> None:
        if not isinstance(self.shapes, Mapping) or not self.shapes:
            raise InvalidInputError('shapes must map names to shapes, as in {"state": (4, 64)}')
        shapes = {}
        for name, shape in self.shapes.items():
            if not isinstance(name, str):
                raise InvalidInputError(f"a state's name must be a string, not {name!r}")
            sizes = tuple(shape) if np.iterable(shape) else (shape,)
            inputs.integer(f"the number of axes of {name!r}", len(sizes), 0, 31)
            shapes[name] = tuple(inputs.integer(f"a size of {name!r}", n, 1) for n in sizes)
        _set(self, "shapes", shapes)

    def __hash__(self) -> int:
        return hash(frozenset(self.shapes.items()))


@dataclass(frozen=True)
class Parallel:
    """A layer with both attention and a recurrent state, as in Falcon-H1.

    It answers the calls of both kinds.
    """

    attention: Attention
    recurrent: Recurrent

    def __post_init__(self) -> None:
        if not (isinstance(self.attention, Attention) and isinstance(self.recurrent, Recurrent)):
            raise InvalidInputError(
                "Parallel takes an Attention and then a Recurrent, not "
                f"{self.attention!r} and {self.recurrent!r}"
            )


@dataclass(frozen=True)
class Shared:
    """A layer that attends on the rows of layer `source`, and stores nothing."""

    source: int

    def __post_init__(self) -> None:
        _set(self, "source", inputs.integer("source", self.source))


Layer: TypeAlias = Attention | Recurrent | Parallel | Shared | None


def attention_layers(layers: Iterable[Layer]) -> dict[int, Attention]:
    """By layer number, the attention of each layer that stores rows."""
    parts = (each.attention if isinstance(each, Parallel) else each for each in layers)
    return {number: part for number, part in enumerate(parts) if isinstance(part, Attention)}


def recurrent_layers(layers: Iterable[Layer]) -> dict[int, Recurrent]:
    """By layer number, the recurrent part of each layer that keeps a state."""
    parts = (each.recurrent if isinstance(each, Parallel) else each for each in layers)
    return {number: part for number, part in enumerate(parts) if isinstance(part, Recurrent)}


def value_dim(layer: Attention) -> int:
    """The size of one value."""
    return layer.v_head_dim or layer.head_dim


def rotated_dims(layer: Attention) -> int:
    """How many of a key's first values depend on its position."""
    if layer.rope is None:
        return 0
    return layer.head_dim if layer.rope.dims is None else layer.rope.dims


def rope_speeds(rope: Rope, dims: int) -> Array:
    """The radians a position of each pair among `dims` rotated values, in float64."""
    return np.array(rope.frequencies or rope.theta ** (-np.arange(0, dims, 2) / dims))


def require_movable(layers: Iterable[Layer]) -> None:
    """Refuse layers whose keys cannot be moved to other positions."""
    for number, layer in attention_layers(layers).items():
        if layer.rope is None:
            raise UnsupportedError(
                f"the keys of layer {number} cannot be moved, because it has no rope; "
                "give it the model's Rope, or Rope(dims=0) if its keys do not depend on position"
            )
        if layer.latent and rotated_dims(layer) + value_dim(layer) > layer.head_dim:
            raise UnsupportedError(
                f"moving the keys of latent layer {number} would rotate its values too; "
                f"its Rope needs dims of at most {layer.head_dim - value_dim(layer)}"
            )


def checked_layers(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    """The layers as a tuple, once each is of a known kind and each `Shared` has rows to share."""
    listed = tuple(layers) if np.iterable(layers) else ()
    if not listed:
        raise InvalidInputError("layers must be a list with one entry for each layer of the model")
    with_rows = attention_layers(listed)
    for number, layer in enumerate(listed):
        if not isinstance(layer, Attention | Recurrent | Parallel | Shared | None):
            raise InvalidInputError(
                f"layer {number} must be Attention, Recurrent, Parallel, Shared or None, "
                f"not {layer!r}"
            )
        if isinstance(layer, Shared) and layer.source not in with_rows:
            raise InvalidInputError(
                f"layer {number} shares layer {layer.source}, which is not an Attention layer"
            )
    return listed


_set = object.__setattr__  # how a frozen dataclass stores its normalised fields
