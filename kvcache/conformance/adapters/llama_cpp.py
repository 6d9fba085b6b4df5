"""llama.cpp's cell cache, through its C API, judged by its logits and its saved positions."""

import ctypes
import functools
import os
import struct
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require
from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.conformance.adapters import tiny_gguf
from kvcache.conformance.adapters.tiny_gguf import TinyModel
from kvcache.layers import Attention, Rope

os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or each failed assertion starts a debugger
llama = require("llama_cpp", "llama-cpp")

_SLOTS = 8
_MICRO_BATCH = 32
_NO_ROOM = 1


def _setup(windows: list[int | None], capacity: int = 256, *, deep: bool = False) -> Setup:
    """Unless it is `deep`, a row depends on its token and position alone: edits are exact."""
    shape = tiny_gguf.KV_HEADS, tiny_gguf.HEAD_DIM
    layers = [Attention(*shape, window=window, rope=Rope()) for window in windows]
    return Setup(
        layers, capacity, vocabulary=tiny_gguf.VOCABULARY, tolerance=1e-4, exact_edits=not deep
    )


@functools.cache
def _model(depth: int, window: int | None, deep: bool) -> tuple[TinyModel, Any]:
    llama.llama_backend_init()
    tiny, params = TinyModel(depth, window, deep), llama.llama_model_default_params()
    params.n_gpu_layers = 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tiny.write(path := Path(folder) / "tiny.gguf")
        loaded = llama.llama_model_load_from_file(bytes(path), params)
    if not loaded:
        raise RuntimeError("llama.cpp could not load the adapter's model")
    return tiny, loaded


class LlamaCpp(Adapter):
    """Each `llama_decode` is one micro-batch."""

    setups: ClassVar[tuple[Setup, ...]] = (
        _setup([None]),
        _setup([8, None]),
        _setup([8, None], 512, deep=True),
    )
    n_batch = _MICRO_BATCH
    examples = 400
    engine = f"llama.cpp in llama-cpp-python {llama.__version__}"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        window = getattr(setup.layers[0], "window", None)
        self.tiny, model = _model(len(setup.layers), window, not setup.exact_edits)
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_batch = setup.capacity, self.n_batch
        params.n_ubatch, params.n_seq_max = _MICRO_BATCH, _SLOTS
        params.n_threads = params.n_threads_batch = 1
        params.kv_unified, params.swa_full = True, False
        params.type_k = params.type_v = llama.GGML_TYPE_F32
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED  # it rounds more coarsely
        self.context = llama.llama_init_from_model(model, params)
        if not self.context:
            raise RuntimeError("llama.cpp could not make a context")
        self.memory = llama.llama_get_memory(self.context)
        self.slots: dict[int, int] = {}

    def begin(self, seq: int) -> None:
        if len(self.slots) == _SLOTS:
            raise Refused("every sequence id is taken")
        self.slots[seq] = min(set(range(_SLOTS)) - set(self.slots.values()))

    def step(self, feed: Feed) -> Array:
        return self.batch([feed])[0]

    def batch(self, feeds: list[Feed]) -> list[Array]:
        total = sum(len(feed.tokens) for feed in feeds)
        if total > min(self.n_batch, self.setup.capacity):
            raise Refused("more tokens than n_batch")
        batch, lasts = llama.llama_batch_init(total, 0, 1), []
        for feed in feeds:
            for row, pair in enumerate(
                zip(feed.tokens, feed.positions, strict=True), batch.n_tokens
            ):
                batch.token[row], batch.pos[row] = pair
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, self.slots[feed.seq]
                batch.logits[row] = False
            batch.n_tokens += len(feed.tokens)
            lasts.append(batch.n_tokens - 1)
            batch.logits[lasts[-1]] = True
        status = llama.llama_decode(self.context, batch)
        llama.llama_batch_free(batch)
        if status:
            raise (Refused if status == _NO_ROOM else RuntimeError)(
                f"llama_decode returned {status}"
            )
        rows = (llama.llama_get_logits_ith(self.context, row) for row in lasts)
        return [np.array(row[: tiny_gguf.VOCABULARY]) for row in rows]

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

    def fork(self, seq: int, new: int) -> None:
        self.begin(new)
        llama.llama_memory_seq_cp(self.memory, self.slots[seq], self.slots[new], -1, -1)

    def truncate(self, seq: int, length: int) -> None:
        positions = self.positions(seq)
        kept, first_gone = positions[:length], positions[length : length + 1]
        if first_gone and kept[-1:] == first_gone:
            raise Refused("llama.cpp cuts by position, so not between two tokens that share one")
        if first_gone:
            self._require_rows(
                seq, [at for at in kept if kept[-1] + 1 - at < (self.tiny.window or 0)]
            )
            self._remove(seq, first_gone[0], None)

    def remove(self, seq: int, start: int, stop: int | None) -> None:
        self._require_rows(seq, self.positions(seq))
        self._remove(seq, start, stop)

    def shift(self, seq: int, start: int, stop: int | None, delta: int) -> None:
        self._move(llama.llama_memory_seq_add, seq, start, stop, delta)

    def divide(self, seq: int, start: int, stop: int | None, divisor: int) -> None:
        self._move(llama.llama_memory_seq_div, seq, start, stop, divisor)

    def release(self, seq: int) -> None:
        self._remove(seq, 0, None)
        del self.slots[seq]

    def save(self, seq: int) -> bytes:
        size = llama.llama_state_seq_get_size(self.context, self.slots[seq])
        buffer = (ctypes.c_uint8 * size)()
        llama.llama_state_seq_get_data(self.context, buffer, size, self.slots[seq])
        return bytes(buffer)

    def restore(self, new: int, saved: bytes) -> None:
        self.begin(new)
        buffer = (ctypes.c_uint8 * len(saved)).from_buffer_copy(saved)
        if not llama.llama_state_seq_set_data(self.context, buffer, len(saved), self.slots[new]):
            self.release(new)
            raise Refused("llama_state_seq_set_data failed")

    def close(self) -> None:
        llama.llama_free(self.context)

    def _remove(self, seq: int, start: int, stop: int | None) -> None:
        if not llama.llama_memory_seq_rm(
            self.memory, self.slots[seq], start, -1 if stop is None else stop
        ):
            raise Refused("llama_memory_seq_rm returned false")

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
