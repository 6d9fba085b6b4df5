"""A decoder, and the loop that generates with it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

import kvcache as kv
from kvcache._util import inputs
from kvcache._util.arrays import Array, Floats, Ints
from kvcache.calibration import recorder
from kvcache.calibration.fingerprint import fingerprint
from kvcache.engine.attention import SelfAttention
from kvcache.engine.delta_rule import DeltaRule
from kvcache.engine.parts import FeedForward, Linear, RMSNorm


@dataclass(frozen=True)
class Block:
    mixer_norm: RMSNorm
    mixer: SelfAttention | DeltaRule
    feed_forward_norm: RMSNorm
    feed_forward: FeedForward


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Made by `load` or `tiny_model`."""

    embedding: Floats
    blocks: tuple[Block, ...]
    norm: RMSNorm
    head: Linear
    stop_tokens: frozenset[int] = frozenset()
    max_positions: int | None = None
    idle_window: int | None = None
    """A window that covers the model's whole context, and that `layers` therefore leave out."""

    @property
    def layers(self) -> list[kv.Attention | kv.Recurrent]:
        """What to build its cache from."""
        return [block.mixer.layer for block in self.blocks]

    def forward(
        self,
        cache: kv.Cache,
        batch: Mapping[kv.Sequence, ArrayLike],
        *,
        every_token: bool = False,
        rows: Ints | None = None,
    ) -> Floats:
        """Add tokens to sequences. Return the logits after each one's last, or `every_token`.

        Or after just some `rows` of the step's tokens, as logits take much time and memory.
        """
        if list(cache.layers) != self.layers:
            raise kv.InvalidInputError("the cache is for another model; build it from model.layers")
        if cache.calibration:
            cache.calibration.require_weights(self._fingerprint, cache.model_id)
        with cache.step(batch) as step:
            if step.tokens.max() >= len(self.embedding):
                raise kv.InvalidInputError(
                    f"token {step.tokens.max():,} is outside the model's vocabulary "
                    f"of {len(self.embedding):,}"
                )
            if self.idle_window and step.positions.max() >= self.idle_window:
                raise kv.UnsupportedError(
                    f"position {step.positions.max():,} is beyond the model's context, where its "
                    f"window of {self.idle_window:,} would apply; remove and shift earlier tokens"
                )
            x = self.embedding[step.tokens]
            for number, block in enumerate(self.blocks):
                x = x + block.mixer(block.mixer_norm(x), step, number, batch)
                x = x + block.feed_forward(block.feed_forward_norm(x))
            lasts = [step.rows(seq).stop - 1 for seq in batch]
            return self.head(self.norm(x if every_token else x[lasts if rows is None else rows]))

    def prefill(
        self, cache: kv.Cache, seq: kv.Sequence, progress: Callable[[int], None] | None = None
    ) -> Floats:
        """Compute the rest of a prompt, telling `progress` each new length. Return its logits."""
        logits: Floats | None = None
        for chunk in seq.chunks():
            logits = self.forward(cache, {seq: chunk})[0]
            if progress:
                progress(len(seq))
        if logits is None:
            raise kv.InvalidInputError("the sequence has no prompt left to compute")
        return logits

    def generate(
        self,
        cache: kv.Cache,
        seq: kv.Sequence,
        max_tokens: int,
        progress: Callable[[int], None] | None = None,
    ) -> Iterator[int]:
        """`prefill`, then yield the likeliest token each time, up to and including a stop token."""
        max_tokens = inputs.integer("max_tokens", max_tokens)
        logits = self.prefill(cache, seq, progress)
        for count in range(1, max_tokens + 1):
            yield (token := int(np.argmax(logits)))
            if token in self.stop_tokens or count == max_tokens:
                return
            logits = self.forward(cache, {seq: [token]})[0]

    def calibrate(
        self, ids: ArrayLike, progress: Callable[[int], None] | None = None
    ) -> "kv.Calibration":
        """Learn from token ids, [pieces, tokens], telling `progress` how many have been run."""
        pieces, done = recorder.checked_pieces(ids, len(self.embedding), self.max_positions), 0

        def run(piece: Ints) -> None:
            nonlocal done
            with cache.begin(piece) as seq:
                self.prefill(cache, seq)
            done += len(piece)
            if progress:
                progress(done)

        with recorder.Recorder(self.layers, pieces.shape[1], **recorder.SETTINGS) as cache:
            samples = cache.samples(pieces, run)
            return kv.Calibration.from_samples(self.layers, samples, weights=_weights(self))

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(_weights(self))


def _weights(part: object) -> Iterator[Array]:
    """Every array in a model, or in a part of one."""
    if isinstance(part, np.ndarray):
        yield part
    elif isinstance(part, tuple):
        for each in part:
            yield from _weights(each)
    elif is_dataclass(part):
        yield from _weights(tuple(getattr(part, field.name) for field in fields(part)))
