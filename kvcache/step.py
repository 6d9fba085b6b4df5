"""One forward pass over some sequences: a transaction that takes effect in all pools or in none."""

from collections.abc import Callable
from typing import NoReturn, Self, TypeVar, TypeVarTuple

from numpy.typing import ArrayLike

from kvcache._util import inputs, memory
from kvcache._util.arrays import Floats, Ints, Ints32, Mask
from kvcache.core.batch import StepBatch
from kvcache.core.gate import Gate
from kvcache.core.settings import TensorMode
from kvcache.core.tables import StepTables
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import value_dim
from kvcache.sequence import Sequence, checked_state
from kvcache.table import Table
from kvcache.tensors.kernels.attention import NO_SINKS
from kvcache.tensors.pools import Tensors
from kvcache.tensors.states import State
from kvcache.tensors.step import TensorStep

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class Step:
    """Made by `Cache.step`. Leaving its `with` commits it; an exception aborts it.

    Its tokens are the sequences' in the order of the mapping, with no padding.
    """

    def __init__(self, gate: Gate, tensors: Tensors, batch: StepBatch) -> None:
        self._gate, self._tensors, self._batch = gate, tensors, batch
        # Who carries the step out. With tensors=False, nobody does.
        self._own = TensorStep(tensors, batch) if tensors.is_own else None
        self._external = (
            StepTables(batch, tensors.pools) if tensors.mode is TensorMode.EXTERNAL else None
        )

    @property
    def tokens(self) -> Ints:
        return self._batch.tokens

    @property
    def positions(self) -> Ints:
        return self._batch.positions

    def rows(self, seq: Sequence) -> slice:
        """The part of `tokens` that is a sequence's."""
        return self._batch.queries[self._number(seq)]

    def prev_tokens(self, n: int) -> Ints:
        """[tokens, n], in which column `j` is the token at `position - n + j`, or -1."""
        n = inputs.integer("n", n, 0, inputs.MAX_ID)
        with memory.claim(32 * n * len(self.tokens), f"prev_tokens({n:,})", "ask for fewer"):
            return self._while_open(self._batch.prev_tokens, n)

    # With the cache's own tensors

    def write(self, layer: int, k: ArrayLike, v: ArrayLike | None = None) -> None:
        """Store a layer's rotated keys and its values, each [tokens, kv_heads, dim]."""
        own, binding = self._own_step("write"), self._tensors.bindings.attention(layer)
        spec = binding.layer
        if binding.source != layer:
            raise InvalidInputError(
                f"layer {layer} shares the rows of layer {binding.source}: write that"
            )
        if spec.latent != (v is None):
            needs = "is latent, and takes keys only" if spec.latent else "needs values too"
            raise InvalidInputError(f"layer {layer} {needs}")
        keys = self._shaped("k", k, spec.kv_heads, spec.head_dim)
        values = None if v is None else self._shaped("v", v, spec.kv_heads, value_dim(spec))
        self._while_open(own.store, binding, own.encode(binding, keys, values))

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
        own, binding = self._own_step("attend"), self._tensors.bindings.attention(layer)
        attention = self._while_open(own.attention, binding)
        spec, count, queries = binding.layer, len(self.tokens), inputs.floats("q", q)
        heads = queries.shape[1] if queries.ndim == 3 else 0
        if queries.shape != (count, heads or 1, spec.head_dim) or heads % spec.kv_heads:
            raise InvalidInputError(
                f"q must have shape [{count} tokens, a multiple of {spec.kv_heads} "
                f"heads, {spec.head_dim} values], not {list(queries.shape)}"
            )
        extra = NO_SINKS if sinks is None else inputs.finite("sinks", sinks)
        if sinks is not None and extra.shape != (heads,):
            raise InvalidInputError(f"sinks must have shape [{heads}], not {list(extra.shape)}")
        scale = spec.head_dim**-0.5 if scale is None else inputs.real("scale", scale)
        softcap = 0.0 if softcap is None else inputs.real("softcap", softcap, positive=True)
        out = attention(queries, scale, softcap, extra)
        self._batch.require_open()  # if another thread has aborted it, the rows may have changed
        if out is None:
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
        own, binding = self._own_step("read"), self._tensors.bindings.attention(layer)
        return self._while_open(own.read, binding, self._number(seq))

    def state(self, layer: int, seq: Sequence) -> State:
        """A sequence's private, writable state in a recurrent layer. Valid until the step ends."""
        own, pool = self._own_step("state"), self._tensors.bindings.state(layer)
        return self._while_open(own.state, pool, layer, self._number(seq))

    # With tensors="external"

    def table(self, layer: int) -> Table:
        """Where an attention layer's new rows go, and which rows each token sees.

        Layers with the same pool and mask get the same object.
        """
        external = self._external_step("table")
        return self._while_open(external.table, self._tensors.bindings.attention(layer))

    def state_slots(self, layer: int) -> tuple[Ints32, Ints32]:
        """For each sequence, the slot to read its state from (-1: zeros), and the one to write."""
        external = self._external_step("state_slots")
        return self._while_open(external.state_slots, self._tensors.bindings.state(layer))

    # Ending

    def commit(self) -> None:
        """Make the tokens part of their sequences. An incomplete step aborts and raises."""
        try:
            if worker := self._own or self._external:
                self._batch.require_open()
                worker.require_complete()
            self._gate.change(self._gate.manager.commit_step, self._batch)
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        """Leave every sequence as it was before the step. Harmless once the step has ended."""
        if self._batch.is_open:
            self._gate.change(self._gate.manager.abort_step, self._batch)

    def __enter__(self) -> Self:
        self._batch.require_open()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if error is None and (self._batch.is_open or self._batch.was_interrupted):
                self.commit()
        finally:
            self.abort()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a step cannot be copied or pickled; its tables can")

    def _while_open(
        self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Call a function inside the gate, where no other thread can end the step."""
        return self._gate.read(_if_open, self._batch, function, arguments)

    def _own_step(self, call: str) -> TensorStep:
        self._batch.require_open()
        if not self._own:
            raise self._tensors.absent(call)
        return self._own

    def _external_step(self, call: str) -> StepTables:
        self._batch.require_open()
        if not self._external:
            raise self._tensors.present(call)
        return self._external

    def _number(self, seq: Sequence) -> int:
        state = checked_state(seq, self._gate)
        if state not in self._batch.new:
            raise InvalidInputError("the sequence is not in this step")
        return self._batch.numbers[state]

    def _shaped(self, name: str, values: ArrayLike, heads: int, dim: int) -> Floats:
        array = inputs.floats(name, values)
        if array.shape != (len(self.tokens), heads, dim):
            raise InvalidInputError(
                f"{name} must have shape [{len(self.tokens)} tokens, {heads} KV heads, "
                f"{dim} values], not {list(array.shape)}"
            )
        return array


def _if_open(
    batch: StepBatch,
    function: Callable[[*_Arguments], _Result],
    arguments: tuple[*_Arguments],
) -> _Result:
    batch.require_open()
    return function(*arguments)
