"""What the oracle needs from a cache under test."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from kvcache._util import inputs
from kvcache._util.arrays import Array, Floats
from kvcache.conformance import fingerprints
from kvcache.errors import InvalidInputError, KVCacheError
from kvcache.layers import Layer, checked_layers

PROMISES = ("room", "reuse", "block_reuse", "rewind", "guards", "store")


class Refused(KVCacheError):
    """Raise this from an adapter when its cache says no. The sequences must be as they were.

    After a refused `truncate`, `nearest` may name a length that works.
    """

    def __init__(self, message: str = "", nearest: int | None = None) -> None:
        super().__init__(message)
        self.nearest = nearest


@dataclass(frozen=True)
class Setup:
    """One way to build the cache. The oracle crowds its inputs around the sizes in it.

    The sizes mean what `Cache`'s do. Keep them small: faults live at the edges.
    """

    layers: Sequence[Layer]
    capacity: int = 128
    _: KW_ONLY
    block_size: int = 4
    checkpoint_interval: int = 16
    sequences: int = 4
    max_batch: int = 16
    checkpoints: int = 4
    rewind: int = 0
    exact_recent: int = 0
    vocabulary: int = 2**31
    """Token ids stay below this."""
    tolerance: float = 2e-3
    """The root-mean-square error allowed in a row of unit variance, or in the logits.

    Each move of a key may add as much again, unless `exact_moves` is true.
    """
    exact_edits: bool = False
    """Whether edited sequences give a cold run's logits, as in a model of one layer."""
    promises: Sequence[str] = ()
    """Which of `PROMISES` the cache makes. Without them, any miss or refusal is allowed."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Anything else that the adapter wants to know."""
    sinks: int = 0
    """How many of a sequence's first tokens stay visible to window layers, behind the window."""
    exact_moves: bool = False
    """Whether moving a key adds no rounding error, however often it is moved."""
    adapters: int = 2
    """How many LoRA adapters are loaded at once. The oracle uses more."""
    without: Sequence[str] = ()
    """Operations, and arguments of `begin`, that the cache does not have when it is built so."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", checked_layers(self.layers))
        for name in ("capacity", "block_size", "checkpoint_interval", "sequences", "max_batch"):
            inputs.integer(name, getattr(self, name), 1)
        for name, least in (
            ("checkpoints", 0),
            ("rewind", 0),
            ("exact_recent", 0),
            ("sinks", 0),
            ("adapters", 1),
            ("vocabulary", 2),
        ):
            inputs.integer(name, getattr(self, name), least)
        inputs.real("tolerance", self.tolerance, positive=True)
        if isinstance(self.promises, str) or not set(self.promises) <= set(PROMISES):
            raise InvalidInputError(f"promises must be a list of some of {', '.join(PROMISES)}")
        if isinstance(self.without, str):
            raise InvalidInputError("without must be a list of names")


@dataclass(frozen=True)
class Feed:
    """One sequence's part of a step. `k`, `v` and `q` are by layer number, [tokens, heads, dim]."""

    seq: int
    start: int
    """How many tokens the sequence has already."""
    tokens: list[int]
    positions: list[int]
    k: dict[int, Floats]
    v: dict[int, Floats]
    q: dict[int, Floats]
    _changes: dict[int, dict[str, Array]]

    def advance(self, layer: int, state: Mapping[str, Array] | None) -> dict[str, Floats]:
        """A recurrent layer's next state, from the one that your cache has; None for zeros."""
        changes = self._changes[layer].items()
        return {name: fingerprints.add(state[name] if state else 0, by) for name, by in changes}

    def part(self, start: int, stop: int) -> "Feed":
        """The tokens from `start` to `stop` of this feed, for a cache that works in pieces."""

        def cut(arrays: dict[Any, Any]) -> dict[Any, Any]:
            return {key: array[start:stop] for key, array in arrays.items()}

        return Feed(
            self.seq,
            self.start + start,
            self.tokens[start:stop],
            self.positions[start:stop],
            cut(self.k),
            cut(self.v),
            cut(self.q),
            {layer: cut(changes) for layer, changes in self._changes.items()},
        )


class Adapter:
    """Subclass this, and write only the methods that your cache has. `begin` and `step` are needed.

    A new adapter is made for each example. Sequences are numbers that the oracle picks, and never
    uses twice. A method may raise `Refused`; any other exception is a finding.

    An adapter can rely on these:

    - Calls come one at a time, and only for live sequences.
    - Steps follow the prompt: they bring what the hit left of it, in order and with its positions,
      before any other token. A step may stop anywhere, or run on past the prompt's end, but never
      ends inside a bidirectional span.
    - A step has at least one token. A draft comes only once the prompt is finished.
    - `truncate` never lengthens a sequence, and drops what is left of its prompt.
    - Unless `guards` is promised, no edit reorders tokens or meets a recurrent layer.

    It cannot rely on the sizes. Steps go beyond `max_batch` and `capacity`, and live sequences up
    to two beyond `sequences`. Raise `Refused` for what your engine's scheduler would never ask.
    """

    setups: ClassVar[Sequence[Setup]] = ()
    """The ways to build the cache, the simplest first."""
    examples: ClassVar[int] = 200
    """How many examples a run has by default."""
    timeout: ClassVar[float] = 10.0
    """The seconds after which a call counts as a hang."""
    engine: ClassVar[str] = ""
    """The engine's name and version, for the report."""
    enlarged_capacity: ClassVar[int] = 1280
    """Some examples raise a set-up's capacity to this, to pass sizes hidden in the engine.

    They are spared the promises that depend on the capacity. With 0 there are none.
    """
    empty_sequences: ClassVar[bool] = True
    """If False, no prompt is empty, and no sequence is cut to nothing.

    One that has no tokens yet is then only stepped or released.
    """
    keeps_logits: ClassVar[bool] = False
    """If True, a hit may cover a whole prompt. Its rows are checked, but not the kept logits."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    # What the cache can do

    begin: Callable[..., int | None]
    """`begin(seq)` starts an empty sequence.

    To have prefix reuse checked, take a second parameter, `prompt`, and return how many of its
    tokens the sequence starts with. Also name any of `salt`, `adapter`, `media`, `positions`,
    `bidirectional` and `checkpoint_at` that the cache knows, each with a default.
    """

    def step(self, feed: Feed) -> Any:
        """Add tokens to a sequence.

        Return None; or a dict by layer of the attention of `feed.q`, or of a recurrent layer's new
        state, or for a `Parallel` layer a tuple of both; or, if there is a `cold`, the last token's
        logits.
        """
        raise NotImplementedError

    def batch(self, feeds: list[Feed]) -> Sequence[Any] | None:
        """`step` for several sequences, all or none. Return a result for each, or None."""
        raise NotImplementedError

    def abort(self, feeds: list[Feed]) -> None:
        """Do the work of a step, and then abandon it."""
        raise NotImplementedError

    def speculate(self, feed: Feed, accepted: int) -> Any:
        """`step` through a draft, and keep only its first `accepted` tokens, at least one.

        Without this method, a draft is a `step` and a `truncate`.
        """
        raise NotImplementedError

    def fork(self, seq: int, new: int) -> None:
        raise NotImplementedError

    def truncate(self, seq: int, length: int) -> None:
        raise NotImplementedError

    def remove(self, seq: int, start: int, stop: int | None) -> None:
        """Drop the positions in [start, stop). Here and in other edits, None is the end."""
        raise NotImplementedError

    def shift(self, seq: int, start: int, stop: int | None, delta: int) -> None:
        raise NotImplementedError

    def divide(self, seq: int, start: int, stop: int | None, divisor: int) -> None:
        raise NotImplementedError

    def checkpoint(self, seq: int) -> None:
        """Pin the present length for `truncate`."""
        raise NotImplementedError

    def release(self, seq: int) -> None:
        raise NotImplementedError

    def save(self, seq: int) -> Any:
        """Anything that can be pickled, and that `restore` takes."""
        raise NotImplementedError

    def restore(self, new: int, saved: Any) -> None:
        raise NotImplementedError

    def restart(self) -> None:
        """Go on with a new cache, as a new process would. No sequence is live."""
        raise NotImplementedError

    def reload_weights(self, adapter: str | None) -> None:
        """A LoRA adapter, or with None the model, has new weights under its old name.

        Do what the engine does about that. Live sequences keep their rows and go on, but no new
        sequence may reuse a row that the old weights had a part in.
        """
        raise NotImplementedError

    # What the cache can show

    def read(self, seq: int, layer: int) -> tuple[Array, Array]:
        """The last keys and values, [rows, kv_heads, dim]: at least those the next token sees.

        Any sink tokens come first.
        """
        raise NotImplementedError

    def state(self, seq: int, layer: int) -> Mapping[str, Array] | None:
        """A recurrent layer's state; None for zeros."""
        raise NotImplementedError

    def length(self, seq: int) -> int:
        raise NotImplementedError

    def positions(self, seq: int) -> Sequence[int]:
        """The positions of the last tokens, in order: at least of those the next token sees."""
        raise NotImplementedError

    def token_at(self, seq: int, position: int) -> int:
        raise NotImplementedError

    def cold(self, tokens: list[int], positions: list[int]) -> Array:
        """The last token's logits, computed with no cache."""
        raise NotImplementedError

    def used(self) -> int:
        """Cells, blocks or slots that live sequences hold. It must be 0 when none is live."""
        raise NotImplementedError

    def audit(self) -> None:
        """The cache's own check of its invariants, which raises on a breach."""
        raise NotImplementedError

    def close(self) -> None:
        """The example is over."""
