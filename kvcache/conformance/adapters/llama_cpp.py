"""llama.cpp's cell cache, judged by its logits and its saved positions."""

import functools
import struct
from typing import Any, ClassVar

from kvcache._util.arrays import Array
from kvcache.conformance.adapter import Refused, Setup
from kvcache.conformance.adapters import tiny_gguf
from kvcache.conformance.adapters.llama_context import LlamaContext, llama, load_model
from kvcache.conformance.adapters.tiny_gguf import TinyModel
from kvcache.layers import Attention, Rope


def _setup(windows: list[int | None], capacity: int = 256, *, deep: bool = False) -> Setup:
    """Unless it is `deep`, a row depends on its token and position alone: edits are exact."""
    shape = tiny_gguf.KV_HEADS, tiny_gguf.HEAD_DIM
    layers = [Attention(*shape, window=window, rope=Rope()) for window in windows]
    return Setup(
        layers, capacity, vocabulary=tiny_gguf.VOCABULARY, tolerance=1e-4, exact_edits=not deep
    )


@functools.cache
def _model(depth: int, window: int | None, deep: bool) -> tuple[TinyModel, Any]:
    tiny = TinyModel(depth, window, deep)
    return tiny, load_model(tiny.write)


class LlamaCpp(LlamaContext):
    setups: ClassVar[tuple[Setup, ...]] = (
        _setup([None]),
        _setup([8, None]),
        _setup([8, None], 512, deep=True),
    )
    examples = 400
    enlarged_capacity = 512

    def __init__(self, setup: Setup) -> None:
        window = getattr(setup.layers[0], "window", None)
        self.tiny, model = _model(len(setup.layers), window, not setup.exact_edits)
        super().__init__(setup, model)

    def cold(self, tokens: list[int], positions: list[int]) -> Array:
        return self.tiny.logits(tokens, positions)

    def positions(self, seq: int) -> list[int]:
        """From the saved state: a header, a count, then each cell's position and owners."""
        data, found, at = self.save(seq), [], 16
        for _ in range(*struct.unpack_from("<I", data, 12)):
            position, owners = struct.unpack_from("<iI", data, at)
            found.append(position)
            at += 8 + 4 * owners
        return sorted(found)

    def truncate(self, seq: int, length: int) -> None:
        positions = self.positions(seq)
        kept, first_gone = positions[:length], positions[length : length + 1]
        if first_gone and kept[-1:] == first_gone:
            raise Refused("llama.cpp cuts by position, so not between two tokens that share one")
        if first_gone:
            self._require_rows(
                seq, [at for at in kept if kept[-1] + 1 - at < (self.tiny.window or 0)]
            )
            self.seq_rm(seq, first_gone[0], None)

    def remove(self, seq: int, start: int, stop: int | None) -> None:
        self._require_rows(seq, self.positions(seq))
        self.seq_rm(seq, start, stop)

    def shift(self, seq: int, start: int, stop: int | None, delta: int) -> None:
        self._move(llama.llama_memory_seq_add, seq, start, stop, delta)

    def divide(self, seq: int, start: int, stop: int | None, divisor: int) -> None:
        self._move(llama.llama_memory_seq_div, seq, start, stop, divisor)

    def _move(self, function: Any, seq: int, start: int, stop: int | None, amount: int) -> None:
        if not llama.llama_memory_can_shift(self.memory):
            raise Refused("llama_memory_can_shift returned false")
        self._require_rows(seq, self.positions(seq))
        function(self.memory, self.slots[seq], start, -1 if stop is None else stop, amount)

    def _require_rows(self, seq: int, positions: list[int]) -> None:
        """llama.cpp leaves it to its caller to ask whether a window still has what is needed."""
        least = llama.llama_memory_seq_pos_min(self.memory, self.slots[seq])
        if self.tiny.window and positions and not 0 <= least <= positions[0]:
            raise Refused("llama_memory_seq_pos_min says that the window has moved on")


class LlamaCppCorners(LlamaCpp):
    """Batches longer than the window pool, and a model with no full layer."""

    setups = (_setup([8, None], 512, deep=True), _setup([8]))
    n_batch = 512
