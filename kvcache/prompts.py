"""Check the arguments of `Cache.begin`, and make a track of them."""

import itertools
import reprlib
from typing import Any

import numpy as np

from kvcache._util import inputs
from kvcache._util.buffer import Buffer
from kvcache.cells.runs import Runs
from kvcache.core.manager import Manager
from kvcache.core.track import Track
from kvcache.errors import InvalidInputError
from kvcache.prefix.chain import Chain, Label, Media, marks_for, tagged
from kvcache.prefix.node import Place


def new_track(
    manager: Manager, prompt: Any, salt: Any, adapter: Any, media: Any, positions: Any
) -> Track:
    tokens = Buffer(inputs.ids("the prompt's token ids", prompt))
    placed = None if positions is None else inputs.ordered_positions(positions, len(tokens))
    items = _media(media, len(tokens))
    scope = b"".join(
        tagged(tag, _label(name, value))
        for tag, name, value in ((b"S", "salt", salt), (b"L", "adapter", adapter))
        if value is not None
    )
    return Track(
        tokens=tokens,
        runs=Runs(np.arange(len(tokens)) if placed is None else placed),
        chain=Chain(tokens, manager.settings.block_size, scope, marks_for(items, placed)),
        place=Place(manager.retention.tree.root, 0),
        prompt_length=len(tokens),
        resend_length=max(len(tokens) - 1, 0),
        media=items,
    )


def _label(name: str, value: Any) -> Label:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    raise InvalidInputError(
        f"{name} must be a string, bytes or an integer, not {reprlib.repr(value)}"
    )


def _media(media: Any, length: int) -> tuple[Media, ...]:
    items = []
    for item in media if np.iterable(media) else [media]:
        if not (isinstance(item, tuple | list) or np.ndim(item) == 1) or len(item) != 3:
            raise InvalidInputError(
                f"media must be a list of (start, stop, digest), but has {reprlib.repr(item)}"
            )
        start, stop = (inputs.integer("a media span's bound", bound) for bound in item[:2])
        if not start < stop <= length:
            raise InvalidInputError(
                f"the media span ({start}, {stop}) must cover some of the prompt's "
                f"{length:,} tokens, and nothing beyond them"
            )
        items.append(Media(start, stop, _label("a media digest", item[2])))
    items.sort(key=lambda item: item.start)
    for before, after in itertools.pairwise(items):
        if after.start < before.stop:
            raise InvalidInputError(f"the media spans {before[:2]} and {after[:2]} overlap")
    return tuple(items)
