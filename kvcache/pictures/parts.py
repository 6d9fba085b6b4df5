"""The parts of a picture, by name."""

from collections.abc import Sequence

from kvcache.core.manager import Manager
from kvcache.errors import InvalidInputError
from kvcache.pictures import cells, prefixes, sequences
from kvcache.pictures.canvas import Line, Picture

_PARTS = {
    "cells": cells.cells,
    "sequences": sequences.sequences,
    "checkpoints": prefixes.checkpoints,
    "tree": prefixes.tree,
    "mask": sequences.mask,
}


def draw(manager: Manager, parts: Sequence[str]) -> Picture:
    lines: list[Line] = []
    for part in parts or _PARTS:
        if not isinstance(part, str) or part not in _PARTS:
            raise InvalidInputError(f"a picture has no part {part!r}; it has {', '.join(_PARTS)}")
        lines += [[], *_PARTS[part](manager)]
    return Picture(lines[1:])
