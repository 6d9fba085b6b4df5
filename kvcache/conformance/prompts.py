"""The sizes, tokens and prompts that scenarios are made of.

Sizes crowd around the edges of blocks, windows, chunks and checkpoints. Prompts are made of pieces
of earlier sequences, from so few distinct tokens that equal blocks turn up after different pasts.
"""

import itertools
from random import Random
from typing import Any, TypeAlias

from kvcache.conformance.adapter import Setup
from kvcache.conformance.reference import Sequence
from kvcache.conformance.targets import IDENTITY
from kvcache.layers import attention_layers

Prompt: TypeAlias = tuple[list[int], dict[str, Any]]
"""Tokens, and the other arguments of `begin`."""
Image: TypeAlias = tuple[int, int, str]
"""Its start, its stop and its digest."""

OPTIONS = IDENTITY[1:]
HIDDEN_SIZES = (64, 128, 256, 256, 512)  # what engines grow their buffers by, or count up to
_DIGESTS = [f"{first}{'0' * 31}{last}" for first in "ab" for last in "ab"]  # unlike at an end only


class Prompts:
    """`sent` has every prompt so far, and every sequence as it was before it lost a token."""

    def __init__(self, setup: Setup, features: frozenset[str], random: Random) -> None:
        self._setup, self._features, self._random = setup, features, random
        self.sent: list[Prompt] = []
        reaches = [each.window or each.chunk for each in attention_layers(setup.layers).values()]
        self.units = [
            setup.block_size,
            setup.checkpoint_interval,
            *filter(None, [*reaches, setup.exact_recent, setup.sinks]),
        ]
        self._hidden = [size for size in HIDDEN_SIZES if 2 * size < setup.capacity]

    def chance(self, probability: float) -> bool:
        """A whole number decides, since Hypothesis draws those evenly, and shrinks to False."""
        return self._random.randrange(100) >= 100 * (1 - probability)

    def size(self, offset: int = 0) -> int:
        """A count of tokens that, from `offset`, ends at or beside an edge."""
        random = self._random
        if self._hidden and self.chance(0.25):
            unit, times = random.choice(self._hidden), 1
        else:
            unit, times = random.choice(self.units), random.choice([1, 1, 1, 2, 3])
        edge = unit * times - offset % unit + random.choice([0, 0, -1, 1])
        return max(1, min(random.choice([random.randint(1, 6), edge, edge]), self._setup.capacity))

    def cut(self, length: int) -> int:
        """A place from 0 to `length`."""
        random = self._random
        passed = [size for size in self._hidden if size <= length]
        unit, anywhere = random.choice(self.units + passed), random.randint(0, length)
        edge = anywhere // unit * unit + random.choice([0, 0, -1, 1])
        return min(max(random.choice([length, length - 1, anywhere, edge, edge]), 0), length)

    def tokens(self, count: int) -> list[int]:
        """One draw settles them all, however many. A draw of 0 gives zeros."""
        if not (seed := self._random.randrange(2**16)):
            return [0] * count
        random, largest = Random(seed), self._setup.vocabulary - 1
        alphabet = [0, 1, min(random.choice([2, 2, 256, 65_536, largest]), largest)]
        return random.choices(alphabet, [6, 3, 1], k=max(count, 0))

    def other_token(self, token: int) -> int:
        """It may differ only in bits that a narrow integer drops."""
        other = token ^ self._random.choice([1, 1, 256, 65_536, 2**24])
        return other if other < self._setup.vocabulary else int(not token)

    def stranger(self, length: int) -> Prompt:
        """A prompt that is unlikely to share a block with any other."""
        random = Random(self._random.randrange(2**32))
        return [random.randrange(self._setup.vocabulary) for _ in range(length)], {}

    def related(self, live: list[Prompt]) -> Prompt:
        """Some of an earlier prompt or a `live` sequence, a new ending, maybe a new identity."""
        if "prompt" not in self._features:
            return [], {}
        random = self._random
        known = self.sent if self.chance(0.15) else self.sent[-6:] + live
        base, old = random.choice(known) if known and self.chance(0.85) else ([], {})
        kept = min(random.choice([len(base), self.cut(len(base))]), self._setup.capacity * 2 // 3)
        tokens = base[:kept] + self.tokens(random.choice([not kept, 1, self.size(kept)]))
        options = fitted(old, len(tokens))
        for name in OPTIONS:
            if name in self._features and self.chance(0.15):
                options[name] = self.option(name, len(tokens), options.get(name))
        return tokens, {name: value for name, value in options.items() if value}

    def option(self, name: str, length: int, old: Any) -> Any:
        """A value for an argument of `begin`, close to the `old` one."""
        if name == "media":
            return self._media(length, list(old or ()))
        random = self._random
        start = min(self.cut(length), length - 1)
        stop = min(start + self.size(), length)
        if name == "bidirectional":
            earlier = [span for span in old or () if span[1] <= start and self.chance(0.7)]
            return [*earlier, (start, stop)]
        if name == "positions":
            strides = [int(not start < index < stop) for index in range(length)]
            strides[stop % length] += random.choice([0, 2, self.size()])
            return [total - 1 for total in itertools.accumulate(strides)]
        return [start] if name == "checkpoint_at" else random.choice([None, "x", "x", "y"])

    def ending_in_images(self, tokens: list[int], options: dict[str, Any]) -> Prompt:
        """The prompt, and then a message that closes with two or three small images."""
        random, images = self._random, list(options.get("media", ()))
        stop = len(tokens) + self.size(len(tokens))
        for _ in range(random.choice([2, 2, 3])):
            start, stop = stop, stop + random.choice([1, 1, 1, 2])
            images.append((start, stop, random.choice(_DIGESTS)))
        tokens = tokens + self.tokens(stop + self.chance(0.3) - len(tokens))
        return tokens, fitted(options | {"media": images}, len(tokens))

    def other_image(self, image: Image) -> Image:
        """Another picture in the same place."""
        start, stop, digest = image
        return start, stop, self._random.choice([other for other in _DIGESTS if other != digest])

    def _media(self, length: int, images: list[Image]) -> list[Image]:
        """The images with one of them changed, moved or dropped, or with more before them."""
        random = self._random
        how = random.choice(["change", "change", "move", "move", "swap", "drop", "add"])
        if how == "add" or not images:
            for _ in range(random.choice([1, 1, 2, 3])):
                stop = images[0][0] - self.chance(0.3) if images else max(self.cut(length), 1)
                start = max(stop - random.choice([1, 2, self.size()]), 0)
                images.insert(0, (start, stop, random.choice(_DIGESTS)))
        else:
            start, stop, digest = images.pop(at := random.randrange(len(images)))
            if how == "move":
                by = random.choice([1, 1, self._setup.block_size]) * random.choice([1, -1])
                start, stop = start + by, stop + by
            elif how == "swap" and images:
                digest, images[0] = images[0][2], (*images[0][:2], digest)
            else:
                *_, digest = self.other_image((start, stop, digest))
            images[at:at] = [] if how == "drop" else [(start, stop, digest)]
        kept: list[Image] = []
        for start, stop, digest in images:
            if (kept[-1][1] if kept else 0) <= start < stop <= length:
                kept.append((start, stop, digest))
        return kept

    def remember(self, model: Sequence, options: dict[str, Any], more: list[int]) -> None:
        """Keep a sequence as it is now, and `more` tokens, as the stuff of later prompts."""
        if "positions" in self._features:
            plain = model.positions == list(range(len(model.rows)))
            options = options | {"positions": None if plain else model.positions}
        self.sent.append((model.tokens + more, fitted(options, len(model.rows) + len(more))))

    def longest(self) -> list[Prompt]:
        """All that was sent, the newest first, less what another prompt begins with."""
        order = sorted(
            (repr(options), tokens, at) for at, (tokens, options) in enumerate(self.sent)
        )
        covered = {
            at
            for (identity, tokens, at), (next_identity, longer, _) in itertools.pairwise(order)
            if identity == next_identity and longer[: len(tokens)] == tokens
        }
        return [each for at, each in enumerate(self.sent) if each[0] and at not in covered][::-1]


def fitted(options: dict[str, Any], length: int) -> dict[str, Any]:
    """A prompt's options, cut or extended to suit a prompt of `length` tokens."""
    new = dict(options) if length else {}
    for name in new.keys() & {"media", "bidirectional"}:
        new[name] = [item for item in new[name] or () if item[1] <= length]
    if old := new.get("positions"):
        new["positions"] = [*old, *range(old[-1] + 1, old[-1] + 1 + length)][:length]
    return {name: value for name, value in new.items() if value}
