"""One forward pass over some sequences: a transaction that takes effect in all pools or in none."""

import collections.abc
import itertools
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kvcache import lookup
from kvcache._util import inputs, memory
from kvcache._util.arrays import Floats, Ints, Mask, read_only
from kvcache.core.manager import Manager
from kvcache.core.track import Track
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Recurrent, value_dim
from kvcache.pools.attention import AttentionPool
from kvcache.pools.reach import Reach
from kvcache.sequence import Sequence, live_track
from kvcache.state import State
from kvcache.tensors.kernels.attention import NO_SINKS, Sight, attend


class Step:
    """Made by `Cache.step`. Leaving its `with` commits it; an exception aborts it.

    Its rows are the sequences' tokens in the order of the mapping, with no padding.
    """

    def __init__(
        self, manager: Manager, batch: collections.abc.Mapping[Sequence, ArrayLike]
    ) -> None:
        if manager.stepping:
            raise InvalidInputError("another step is open; commit or abort it first")
        if not isinstance(batch, collections.abc.Mapping) or not batch:
            raise InvalidInputError("a step needs a mapping of sequences to tokens: {seq: tokens}")
        checked = dict(_continuation(manager, seq, tokens) for seq, tokens in batch.items())
        self._positions = read_only(np.concatenate(manager.open_step(checked)))
        self._tokens = read_only(np.concatenate(list(checked.values())))
        self._manager, self._batch = manager, manager.stepping
        edges = itertools.pairwise(itertools.accumulate(map(len, checked.values()), initial=0))
        self._rows = {track: slice(*edge) for track, edge in zip(checked, edges, strict=True)}
        self._written: set[int] = set()
        self._states: dict[tuple[int, Track], State] = {}
        # Worked out once a pool, however many layers ask.
        self._cells: dict[AttentionPool, Ints] = {}
        self._sights: dict[object, dict[Track, tuple[Sight, ...]]] = {}

    @property
    def tokens(self) -> Ints:
        return self._tokens

    @property
    def positions(self) -> Ints:
        return self._positions

    def rows(self, seq: Sequence) -> slice:
        """The rows that hold a sequence's tokens."""
        return self._rows[self._member(seq)]

    def prev_tokens(self, n: int) -> Ints:
        """[tokens, n], in which column `j` is the token at `position - n + j`, or -1."""
        self._require_open()
        n = inputs.integer("n", n, 0, inputs.MAX_ID)
        with memory.claim(32 * n * len(self._tokens), f"prev_tokens({n:,})", "ask for fewer"):
            wanted = self._positions[:, None] + np.arange(-n, 0)
            return np.concatenate([t.tokens_at(wanted[rows]) for t, rows in self._rows.items()])

    def write(self, layer: int, k: ArrayLike, v: ArrayLike | None = None) -> None:
        """Store a layer's rotated keys and its values, each [tokens, kv_heads, dim]."""
        self._require_open()
        number, pools = lookup.attention_layer(self._manager, layer)
        spec = pools[0].rows[number].layout.layer
        if number != layer:
            raise InvalidInputError(f"layer {layer} shares the rows of layer {number}: write that")
        if spec.latent != (v is None):
            needs = "is latent, and takes keys only" if spec.latent else "needs values too"
            raise InvalidInputError(f"layer {number} {needs}")
        keys = self._shaped("k", k, spec.kv_heads, spec.head_dim)
        values = None if v is None else self._shaped("v", v, spec.kv_heads, value_dim(spec))
        encoded = {pool: pool.rows[number].encode(keys, values) for pool in pools}
        for pool, rows in encoded.items():
            pool.rows[number].store(self._new_cells(pool), rows)
        self._written.add(number)

    def attend(
        self,
        layer: int,
        q: ArrayLike,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: ArrayLike | None = None,
    ) -> Floats:
        """Attention of `q`, [tokens, heads, head_dim], on the stored rows of old and new tokens.

        Scores are multiplied by `scale` (1/√head_dim by default), then squashed into ±`softcap`.
        `sinks` has one more score for each head, which takes weight and has no value.
        """
        number, pools = self._written_layer(layer)
        spec = pools[0].rows[number].layout.layer
        queries = inputs.floats("q", q)
        heads = queries.shape[1] if queries.ndim == 3 else 0
        if queries.shape != (len(self._tokens), heads or 1, spec.head_dim) or heads % spec.kv_heads:
            raise InvalidInputError(
                f"q must have shape [{len(self._tokens)} tokens, a multiple of {spec.kv_heads} "
                f"heads, {spec.head_dim} values], not {list(queries.shape)}"
            )
        extra = NO_SINKS if sinks is None else inputs.finite("sinks", sinks)
        if sinks is not None and extra.shape != (heads,):
            raise InvalidInputError(f"sinks must have shape [{heads}], not {list(extra.shape)}")
        out = np.empty((len(queries), heads, value_dim(spec)), np.float32)
        finite = attend(
            queries,
            [pool.rows[number].packed for pool in pools],
            self._seen(number, pools).values(),
            out,
            spec.head_dim**-0.5 if scale is None else inputs.real("scale", scale),
            0.0 if softcap is None else inputs.real("softcap", softcap, positive=True),
            extra,
            self._manager.threads,
        )
        if not finite:
            inputs.finite("q", queries)
            raise InvalidInputError(
                f"attention in layer {layer} overflowed float32; the queries, keys or values "
                "are too large, or the scale is"
            )
        return out

    def read(self, layer: int, seq: Sequence) -> tuple[Floats, Floats, Mask]:
        """For an engine with its own attention: a sequence's keys, values and mask.

        Keys and values are [rows, kv_heads, dim], in order, with this step's. The mask is
        [the sequence's tokens in this step, rows], true where a row is visible.
        """
        number, (pool, *exact) = self._written_layer(layer)
        if exact:
            raise UnsupportedError(
                f"with exact_recent, each query sees other values in layer {layer}, which one "
                "pair of arrays cannot show; use attend(), or set exact_recent=0"
            )
        rows, (sight,) = pool.rows[number], self._seen(number, [pool])[self._member(seq)]
        first, stop = sight.ranges[:, :, None]
        indices = np.arange(first.item(0), len(sight.cells))
        return *rows.read(sight.cells[indices]), (first <= indices) & (indices < stop)

    def state(self, layer: int, seq: Sequence) -> State:
        """A sequence's private, writable state in a recurrent layer. Valid until the step ends."""
        self._require_open()
        track = self._member(seq)
        number, holding = lookup.recurrent_layer(self._manager, track, layer)
        if (number, track) not in self._states:
            self._states[number, track] = State(holding.start_next(number))
        return self._states[number, track]

    def commit(self) -> None:
        """Make the tokens part of their sequences. An incomplete step aborts and raises."""
        self._require_open()
        try:
            if self._manager.settings.tensors:
                self._require_complete()
        except BaseException:
            self.abort()
            raise
        self._freeze_states()
        self._manager.commit_step()

    def abort(self) -> None:
        """Leave every sequence as it was before the step. Harmless once the step has ended."""
        self._freeze_states()
        if self._is_open:
            self._manager.abort_step()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None and self._is_open:
            self.commit()
        else:
            self.abort()

    @property
    def _is_open(self) -> bool:
        return self._manager.stepping is self._batch

    def _require_open(self) -> None:
        if not self._is_open:
            raise InvalidInputError("the step has ended; open a new one with cache.step()")

    def _require_complete(self) -> None:
        for number, layer in enumerate(self._manager.layers):
            if isinstance(layer, Attention) and number not in self._written:
                raise InvalidInputError(f"the step was aborted: layer {number} was never written")
            if isinstance(layer, Recurrent) and any(
                (number, track) not in self._states for track in self._rows
            ):
                raise InvalidInputError(
                    f"the step was aborted: a state of layer {number} was never fetched, "
                    "so it cannot have taken in the new tokens"
                )
        for (number, _), state in self._states.items():
            for name, array in state.items():
                inputs.finite(f"the step was aborted: state {name!r} of layer {number}", array)

    def _freeze_states(self) -> None:
        for state in self._states.values():
            for array in state.values():
                array.flags.writeable = False

    def _member(self, seq: Sequence) -> Track:
        track = live_track(seq, self._manager)
        if track not in self._rows:
            raise InvalidInputError("the sequence is not in this step")
        return track

    def _shaped(self, name: str, values: ArrayLike, heads: int, dim: int) -> Floats:
        array = inputs.floats(name, values)
        if array.shape != (len(self._tokens), heads, dim):
            raise InvalidInputError(
                f"{name} must have shape [{len(self._tokens)} tokens, {heads} KV heads, "
                f"{dim} values], not {list(array.shape)}"
            )
        return array

    def _written_layer(self, layer: int) -> tuple[int, list[AttentionPool]]:
        self._require_open()
        number, pools = lookup.attention_layer(self._manager, layer)
        if number not in self._written:
            raise InvalidInputError(f"layer {number} has no rows for this step yet; write it first")
        return number, pools

    def _new_cells(self, pool: AttentionPool) -> Ints:
        if pool not in self._cells:
            tails = [t.holdings[pool].span.cells[-len(new) :] for t, new in self._batch.items()]
            self._cells[pool] = np.concatenate(tails)
        return self._cells[pool]

    def _seen(self, number: int, pools: list[AttentionPool]) -> dict[Track, tuple[Sight, ...]]:
        """What each sequence sees of each of a layer's pools."""
        reach = pools[0].rows[number].layout.reach

        def sights(track: Track, own: slice) -> tuple[Sight, ...]:
            def of(pool: AttentionPool, reach: Reach) -> Sight:
                return lookup.attention_holding(track, pool).sight(reach, own, self._positions[own])

            whole = of(pools[0], reach)
            return whole.split(of(pools[1], pools[1].layout.reach)) if pools[1:] else (whole,)

        if (key := (reach, *pools)) not in self._sights:
            self._sights[key] = {track: sights(track, own) for track, own in self._rows.items()}
        return self._sights[key]


def _continuation(manager: Manager, seq: Sequence, tokens: ArrayLike) -> tuple[Track, Ints]:
    """A live sequence's track and its new tokens, which must follow any prompt left."""
    track, new = live_track(seq, manager), inputs.ids("token ids", tokens)
    if not len(new):
        raise InvalidInputError("a sequence in a step needs at least one token; leave it out")
    if known := min(track.prompt_left, len(new)):
        expected = track.tokens.values[track.length : track.length + known]
        if len(wrong := (expected != new[:known]).nonzero()[0]):
            at = wrong.item(0)
            raise InvalidInputError(
                f"token {track.length + at:,} of the prompt is {expected[at]}, not {new[at]}. "
                f"The sequence has {track.length:,} of its tokens already; step seq.chunks()"
            )
    return track, new
