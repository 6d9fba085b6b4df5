"""Tell one model's weights from another's, whichever engine has loaded them."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from kvcache._util import inputs
from kvcache.errors import InvalidInputError

_SAMPLES = 4093  # of each tensor


def fingerprint(weights: Iterable[Any]) -> str:
    """A digest of NumPy arrays or torch tensors, which takes milliseconds for any model.

    It ignores their names, their order and tied copies. It rounds as bfloat16 and float16 do, so
    a bfloat16 checkpoint has one fingerprint in either of those and in float32.
    """
    digests = set()
    for weight in weights if np.iterable(weights) else [None]:
        if not hasattr(weight, "reshape"):
            raise InvalidInputError("weights must be a list of the model's arrays or tensors")
        flat = weight.reshape(-1)
        bits = inputs.floats("weights", flat[:: len(flat) // _SAMPLES | 1]).view(np.uint32)
        bfloat16 = (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            digests.add(hashlib.sha256(bfloat16.astype("<f2").tobytes()).digest())
    if not digests:
        raise InvalidInputError("weights is empty; give the model's arrays or tensors")
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
