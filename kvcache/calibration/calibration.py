"""A calibration as users hold it: made from samples, saved, loaded, and matched to a model."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kvcache._util import inputs
from kvcache._util.arrays import Array, Floats, read_only
from kvcache.calibration import description
from kvcache.calibration.fingerprint import fingerprint
from kvcache.calibration.learning import Learner
from kvcache.errors import CorruptDataError, InvalidInputError, KVCacheError, UnsupportedError
from kvcache.layers import Attention, Layer, Shared, checked_layers, value_dim
from kvcache.storage import disk
from kvcache.storage.record import Record
from kvcache.tensors.calibrated import Learnt
from kvcache.tensors.formats.code_search import DIRECTIONS

_KIND, _METHOD = "calibration", 1
_LARGEST_SCALE, _LARGEST_DIRECTION = 1e3, 1e4  # far above any that is learnt


class Calibration:
    """Made by `from_samples`, `kvcache.hf.calibrate` or `load`. It never changes.

    Give it to a `Cache` with any quantised format. Two are equal if they store rows alike.
    """

    def __init__(self, saved: Record) -> None:
        if not isinstance(saved, Record):
            raise InvalidInputError("use Calibration.from_samples or Calibration.load")
        self._saved = saved

    @classmethod
    def from_samples(
        cls,
        layers: Iterable[Layer],
        samples: Iterable[tuple[int, ArrayLike, ArrayLike, ArrayLike]],
        *,
        model_id: str | None = None,
        weights: Iterable[Any] | None = None,
    ) -> "Calibration":
        """Learn from `(layer, q, k, v)`, each one text's from position 0 on, and unquantised.

        The arrays are as `Step.write` and `Step.attend` take them, with the default `scale`. Every
        attention layer needs some. A few texts of 512 tokens are enough.

        Args:
            model_id: a `Cache` with another `model_id` then refuses the calibration.
            weights: the model's arrays or tensors, by which `attach` and the engine know it.
        """
        layers = checked_layers(layers)
        if not isinstance(model_id, str | None):
            raise InvalidInputError(f"model_id must be a string, not {model_id!r:.100}")
        fields = {"method": _METHOD, "layers": description.describe(layers), "model_id": model_id}
        fields["weights"] = None if weights is None else fingerprint(weights)
        description.require_known_ropes(layers)
        attention = description.calibratable(layers)
        learners = {number: Learner(number, layer) for number, layer in attention.items()}
        for sample in samples if np.iterable(samples) else [samples]:
            number, arrays = _checked_sample(sample, layers, attention)
            with np.errstate(over="raise", invalid="raise"):
                try:
                    learners[number].add(*arrays)
                except FloatingPointError:
                    raise InvalidInputError(
                        f"attention on a sample of layer {number} overflows float32"
                    ) from None
        tensors = {
            f"{number}.{name}": read_only(array)
            for number, learner in learners.items()
            for name, array in learner.finish()._asdict().items()
        }
        return cls(Record(_KIND, fields, tensors))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """What `save` wrote. The file holds arrays and JSON, and no code."""
        file = disk.path_from("the calibration", path)
        try:
            saved = disk.load(file, _KIND)
            _require_well_formed(saved)
        except KVCacheError as error:
            raise type(error)(f"{file} {error}") from None
        return cls(saved)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which appears whole or not at all."""
        disk.save(disk.path_from("the calibration", path), self._saved)

    @property
    def model_id(self) -> str | None:
        model_id: str | None = self._saved.fields["model_id"]
        return model_id

    @cached_property
    def digest(self) -> str:
        """Its name in saved sequences and stores."""
        digest = hashlib.sha256(str(_METHOD).encode())
        for name, array in sorted(self._saved.tensors.items()):
            digest.update(name.encode() + array.tobytes())
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calibration) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Calibration {self.digest[:12]} of {len(self._saved.fields['layers'])} layers>"

    # For the cache and the engines

    def for_layers(self, layers: tuple[Layer, ...], model_id: str | None) -> Mapping[int, Learnt]:
        """By layer number, unless it is for other layers or for a model of another name."""
        description.require_same(self._saved.fields["layers"], layers)
        if self.model_id and model_id and self.model_id != model_id:
            raise InvalidInputError(
                f"the calibration is for model_id {self.model_id!r:.200}, and this cache has "
                f"{model_id!r:.200}; calibrate this model"
            )
        numbers = description.calibratable(layers)
        return MappingProxyType({n: _layer(self._saved.tensors, n) for n in numbers})

    def require_weights(self, ours: str, model_id: str | None) -> None:
        """`ours` is the running model's `fingerprint`, and `model_id` what its cache was given."""
        theirs = self._saved.fields["weights"]
        if theirs is None and not (model_id and model_id == self.model_id):
            raise InvalidInputError(
                "the calibration does not say which model it is for; give from_samples the "
                "model's weights, or give it and the cache one model_id"
            )
        if theirs not in (None, ours):
            raise InvalidInputError(
                "the calibration is for a model with other weights; calibrate this model"
            )


def _layer(tensors: Mapping[str, Array], number: int) -> Learnt:
    return Learnt._make(tensors[f"{number}.{name}"] for name in Learnt._fields)


def _checked_sample(
    sample: Any, layers: tuple[Layer, ...], attention: Mapping[int, Attention]
) -> tuple[int, list[Floats]]:
    if not isinstance(sample, tuple | list) or len(sample) != 4:
        raise InvalidInputError("samples must be a list of (layer, q, k, v)")
    number = inputs.integer("a sample's layer", sample[0], 0, len(layers) - 1)
    if isinstance(sharer := layers[number], Shared):
        number = sharer.source
    if (layer := attention.get(number)) is None:
        raise InvalidInputError(f"layer {number} has no keys or values, so it takes no samples")
    names = (f"{name} of layer {number}" for name in "qkv")
    q, k, v = map(inputs.finite, names, sample[1:])
    (tokens, heads, _), kv_heads = q.shape if q.ndim == 3 else (0, 0, 0), layer.kv_heads
    shapes = (heads, layer.head_dim), (kv_heads, layer.head_dim), (kv_heads, value_dim(layer))
    fit = all(x.shape == (tokens, *shape) for x, shape in zip((q, k, v), shapes, strict=True))
    if not (fit and tokens and heads) or heads % kv_heads:
        raise InvalidInputError(
            f"a sample of layer {number} needs q [tokens, a multiple of {kv_heads} heads, "
            f"{layer.head_dim}], k [tokens, {kv_heads}, {layer.head_dim}] and v [tokens, "
            f"{kv_heads}, {value_dim(layer)}], not {', '.join(str([*x.shape]) for x in (q, k, v))}"
        )
    return number, [q, k, v]


def _require_well_formed(saved: Record) -> None:
    """The kernels check no bounds. An error's message is the rest of a sentence about the file."""
    fields = saved.fields
    if type(method := fields.get("method")) is int and method > _METHOD:
        raise UnsupportedError("is a newer kind of calibration; upgrade kvcache")
    try:
        if method != _METHOD or not isinstance(fields["layers"], list):
            raise ValueError("it does not describe its layers")
        if not all(isinstance(fields[name], str | None) for name in ("model_id", "weights")):
            raise ValueError("it does not name its model")
        for number, layer in enumerate(fields["layers"]):
            if layer["kind"] in ("Attention", "Parallel"):
                np.array(layer["frequencies"]) + 0.0  # they must be numbers
                if not _is_sound(_layer(saved.tensors, number), layer):
                    raise ValueError(f"the arrays of layer {number} are not a calibration's")
    except KeyError as error:
        raise CorruptDataError(f"is malformed: it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise CorruptDataError(f"is malformed: {error}") from None


def _is_sound(learnt: Learnt, layer: Mapping[str, Any]) -> bool:
    heads, dim, order = layer["kv_heads"], layer["head_dim"], learnt.pair_order
    shapes = [(heads, dim)] * 3 + [(heads, layer["v_head_dim"])] * 3 + [(heads, DIRECTIONS, dim)]
    scales = np.append(learnt.key_scale, learnt.value_scale)
    return bool(
        [each.shape for each in learnt] == [*shapes, (heads, (dim + 1) // 2)]
        and all(each.dtype == np.float32 and np.isfinite(each).all() for each in learnt[:-1])
        and ((scales > 1 / _LARGEST_SCALE) & (scales < _LARGEST_SCALE)).all()
        and (abs(learnt.directions) < _LARGEST_DIRECTION).all()
        and order.dtype == np.int64
        and (np.sort(order) == np.arange(order.shape[1])).all()
    )
