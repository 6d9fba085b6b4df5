"""The parts of a picture, by name."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kvcache.core.manager import Manager
from kvcache.core.pools import Visibility
from kvcache.errors import InvalidInputError
from kvcache.pictures import cells, prefixes, sequences
from kvcache.pictures.canvas import Line, Picture


def draw(manager: Manager, masks: list[Visibility], parts: Sequence[str]) -> Picture:
    drawers: dict[str, Callable[[Manager], Iterator[Line]]] = {
        "cells": cells.cells,
        "sequences": sequences.sequences,
        "checkpoints": prefixes.checkpoints,
        "tree": prefixes.tree,
        "mask": partial(sequences.mask, masks),
    }
    lines: list[Line] = []
    for part in parts or drawers:
        if not isinstance(part, str) or part not in drawers:
            raise InvalidInputError(f"a picture has no part {part!r}; it has {', '.join(drawers)}")
        lines += [[], *drawers[part](manager)]
    return Picture(lines[1:])
