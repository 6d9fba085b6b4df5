"""What the adapters for llama.cpp share: a context, driven through the C API."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require
from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup

os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or each failed assertion starts a debugger
llama = require("llama_cpp", "llama-cpp")

_SLOTS = 8
_MICRO_BATCH = 32
_NO_ROOM = 1


def load_model(write: Callable[[Path], None]) -> Any:
    """The model in the GGUF file that `write` makes."""
    llama.llama_backend_init()
    params = llama.llama_model_default_params()
    params.n_gpu_layers = 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write(path := Path(folder) / "tiny.gguf")
        loaded = llama.llama_model_load_from_file(bytes(path), params)
    if not loaded:
        raise RuntimeError("llama.cpp could not load the adapter's model")
    return loaded


class LlamaContext(Adapter):
    """Each `llama_decode` is one micro-batch. A set-up's options are the context's parameters."""

    n_batch = _MICRO_BATCH
    engine = f"llama.cpp in llama-cpp-python {llama.__version__}"

    def __init__(self, setup: Setup, model: Any) -> None:
        super().__init__(setup)
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_batch = setup.capacity, self.n_batch
        params.n_ubatch, params.n_seq_max = _MICRO_BATCH, _SLOTS
        params.n_threads = params.n_threads_batch = 1
        params.kv_unified, params.swa_full = True, False
        params.type_k = params.type_v = llama.GGML_TYPE_F32
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED  # it rounds more coarsely
        for name, value in setup.options.items():
            setattr(params, name, value)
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
        return self.decode([(feed.seq, feed.tokens, feed.positions) for feed in feeds])

    def decode(self, parts: list[tuple[int, list[int], list[int]]]) -> list[Array]:
        """Each part is a sequence, its tokens and their positions. Return its last logits."""
        total = sum(len(tokens) for _, tokens, _ in parts)
        if total > min(self.n_batch, self.setup.capacity):
            raise Refused("more tokens than n_batch")
        batch, lasts = llama.llama_batch_init(total, 0, 1), []
        for seq, tokens, positions in parts:
            for row, pair in enumerate(zip(tokens, positions, strict=True), batch.n_tokens):
                batch.token[row], batch.pos[row] = pair
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, self.slots[seq]
                batch.logits[row] = False
            batch.n_tokens += len(tokens)
            lasts.append(batch.n_tokens - 1)
            batch.logits[lasts[-1]] = True
        status = llama.llama_decode(self.context, batch)
        llama.llama_batch_free(batch)
        if status:
            raise (Refused if status == _NO_ROOM else RuntimeError)(
                f"llama_decode returned {status}"
            )
        rows = (llama.llama_get_logits_ith(self.context, row) for row in lasts)
        return [np.array(row[: self.setup.vocabulary]) for row in rows]

    def fork(self, seq: int, new: int) -> None:
        self.begin(new)
        llama.llama_memory_seq_cp(self.memory, self.slots[seq], self.slots[new], -1, -1)

    def release(self, seq: int) -> None:
        self.seq_rm(seq, 0, None)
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

    def seq_rm(self, seq: int, start: int, stop: int | None) -> None:
        if not llama.llama_memory_seq_rm(
            self.memory, self.slots[seq], start, -1 if stop is None else stop
        ):
            raise Refused("llama_memory_seq_rm returned false")
