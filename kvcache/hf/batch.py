"""What transformers takes for its cache: a batch of rows, each a sequence of the real one.

A row's tokens are the truth. Its sequence may lag behind them, or be released; the next call
catches up, from the prefix cache if it can. So `generate` always sees a cache that starts empty
and can be cropped to any length, and it never has to know what was reused.
"""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol

import numpy as np
import transformers

from kvcache._util.arrays import Ints, Mask
from kvcache._util.inputs import Label
from kvcache.errors import InvalidInputError, KVCacheError, RewindError, UnsupportedError
from kvcache.hf import images
from kvcache.hf.identity import Name
from kvcache.hf.images import Image
from kvcache.hf.limits import Limits
from kvcache.sequence import Sequence


@dataclass(eq=False)
class Row:
    tokens: list[int] = field(default_factory=list)
    origin: int = 0
    """The position of the first token."""
    seq: Sequence | None = None
    prompt: object = None
    """The same object in all the beams and samples of one prompt."""
    pin: int | None = None
    """The length before the draft."""
    images: tuple[Image, ...] = ()
    spans: tuple[tuple[int, int], ...] = ()
    """Those that are bidirectional."""

    @property
    def text_start(self) -> int:
        """From here on it is plain text. Only a prompt can tell the cache of what comes before."""
        return max([0, *(each.stop for each in self.images), *(stop for _, stop in self.spans)])

    def identity(self, tenant: Label | None = None) -> dict[str, Any]:
        """What sets its rows apart besides its tokens, as arguments of `Cache.begin`."""
        salt = (self.origin or None) if tenant is None else ascii((tenant, self.origin))
        media = [(each.start, each.stop, each.digest) for each in self.images]
        return {"salt": salt, "media": media, "bidirectional": self.spans}

    def positions(self, start: int, stop: int) -> Ints:
        """[axes, tokens]."""
        return self.origin + images.positions(self.images, start, stop)

    def span_around(self, length: int) -> tuple[int, int]:
        """The bidirectional span that this length would split; if there is none, an empty one."""
        return next(((a, b) for a, b in self.spans if a < length < b), (length, length))

    def fork(self) -> "Row":
        seq = None if self.seq is None else self.seq.fork()
        return replace(self, tokens=self.tokens.copy(), seq=seq, pin=None)

    def cut(self, length: int, rewind: float = 0) -> None:
        """Further back than `rewind`, go to the pin, whatever earlier calls may have left nearer.

        So a resend does the same arithmetic.
        """
        del self.tokens[length:]
        self.images = tuple(each for each in self.images if each.stop <= length)
        self.spans = tuple(each for each in self.spans if each[1] <= length)
        if self.seq is None or len(self.seq) <= length:
            return
        if self.pin is not None and self.pin <= length < len(self.seq) - rewind:
            length = self.pin
        try:
            self.seq.truncate(length)
        except RewindError as error:
            self.seq.truncate(error.nearest)
        if len(self.seq) < self.text_start:
            self.release(keep=False)

    def release(self, keep: bool) -> None:
        try:
            if self.seq is not None:
                self.seq.release(keep)
            self.seq = self.pin = None
        except BaseException:  # after a Ctrl-C, the row must not go on with a released sequence
            if self.seq is not None:
                self.seq.release(keep=False)
            self.seq = self.pin = None
            raise


class Owner(Protocol):
    def confirm(self) -> None:
        """See to it that no row is kept under the name of a model that did not compute it."""


class Batch(transformers.Cache):  # type: ignore[misc]
    def __init__(self, owner: Owner, limits: Limits) -> None:
        super().__init__(layers=[])
        self.owner, self.limits = owner, limits
        self.rows: list[Row] = []
        self.real: Mask = np.ones((0, 0), np.bool_)  # [rows, columns]; false where padding was
        self.name: Name | None = None  # of the model, when its sequences began
        self.salt: Label | None = None
        self.checkpoint_at: list[int] | None = None  # the caller's own boundaries
        self.is_decoding = False  # whether its last plain call brought one token
        self.drafting = False

    @property
    def is_running(self) -> bool:
        """Whether it can go on with no lookup in the prefix cache."""
        return bool(self.rows) and all(row.seq is not None for row in self.rows)

    def trim(self) -> None:
        """Cut each row to its columns, which also undoes a call that was interrupted."""
        for row, length in zip(self.rows, self.real.sum(axis=1).tolist(), strict=False):
            row.cut(length, self.limits.rewind)

    def park(self, error: BaseException | None = None) -> None:
        """Release the sequences. One answer to each prompt gets a checkpoint.

        An `error` that is no refusal may have left a step open, with no handle to abort it by.
        """
        sequences = [row.seq for row in self.rows if row.seq is not None]
        if sequences:
            self.owner.confirm()
        if error is not None and not isinstance(error, KVCacheError):
            for seq in sequences:
                seq.__exit__(type(error), error, None)  # which aborts it
        unseen = {row.prompt for row in self.rows}
        for row in self.rows:
            row.release(keep=row.prompt in unseen)
            unseen.discard(row.prompt)

    # What transformers calls

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.real.shape[1])

    def reorder_cache(self, beam_idx: Any) -> None:
        chosen = [self.rows[index] for index in beam_idx.tolist()]
        for row in self.rows:
            if row not in chosen:
                row.release(keep=False)
        rows = [row.fork() if row in chosen[:at] else row for at, row in enumerate(chosen)]
        self.rows, self.real = rows, self.real[beam_idx.tolist()]

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(np.arange(len(self.rows)).repeat(repeats))

    def activate_past_recording(self, **options: Any) -> None:
        self.drafting = True

    def crop(self, tokens_to_remove: int) -> None:
        """Drop `-n` columns; or keep `n`, which is what transformers means by a positive number."""
        kept = self.real[:, : int(tokens_to_remove) or None]
        cuts = zip(self.rows, kept.sum(axis=1).tolist(), strict=False)
        if any(each.start < length < each.stop for row, length in cuts for each in row.images):
            raise UnsupportedError("the cache cannot be cropped in the middle of an image")
        self.real = kept
        self.trim()

    def reset(self) -> None:
        self.park()
        self.rows, self.real = [], self.real[:0, :0]

    def update(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InvalidInputError("this cache works only with its own model, inside its attach()")

    get_mask_sizes = get_conv_state = get_recurrent_state = update

    def __deepcopy__(self, memo: object) -> "Batch":
        twin = copy.copy(self)
        twin.rows = [replace(row, tokens=row.tokens.copy(), seq=None) for row in self.rows]
        return twin

    def __repr__(self) -> str:
        return f"<kvcache batch of {len(self.rows)} rows and {self.get_seq_length():,} columns>"
