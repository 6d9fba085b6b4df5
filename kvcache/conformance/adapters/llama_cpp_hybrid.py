"""llama.cpp's hybrid memory, on a tiny Qwen3.5. A cold run is that of a second, empty context."""

import ctypes
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require
from kvcache.conformance.adapter import Feed, Refused, Setup
from kvcache.conformance.adapters.llama_context import LlamaContext, llama, load_model
from kvcache.layers import Attention, Recurrent

_VOCABULARY, _WIDTH, _HEADS, _STATE, _KERNEL = 32, 32, 2, 16, 4
_STATE_ONLY = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def write_model(path: Path) -> None:
    """A gated delta rule layer whose state is slow to forget, and then an attention layer."""
    writer = require("gguf", "llama-cpp").GGUFWriter(path, "qwen35")
    settings = {
        "tokenizer_model": "none",
        "vocab_size": _VOCABULARY,
        "context_length": 4096,
        "block_count": 2,
        "full_attention_interval": 2,
        "head_count": 1,
        "head_count_kv": 1,
        "layer_norm_rms_eps": 1e-6,
        "rope_dimension_sections": [6, 5, 5, 0],
        "ssm_conv_kernel": _KERNEL,
        "ssm_inner_size": _HEADS * _STATE,
        "ssm_state_size": _STATE,
        "ssm_time_step_rank": _HEADS,
        "ssm_group_count": _HEADS,
    }
    widths = "embedding_length", "feed_forward_length", "key_length", "value_length"
    for key, value in (settings | dict.fromkeys(widths, _WIDTH)).items():
        getattr(writer, f"add_{key}")(value)

    rng, inner = np.random.default_rng(0), _HEADS * _STATE
    shapes: dict[str, tuple[int, ...]] = {
        "token_embd": (_VOCABULARY, _WIDTH),
        "output_norm": (_WIDTH,),
        "blk.0.attn_qkv": (3 * inner, _WIDTH),
        "blk.0.attn_gate": (inner, _WIDTH),
        "blk.0.ssm_conv1d": (3 * inner, _KERNEL),
        "blk.0.ssm_alpha": (_HEADS, _WIDTH),
        "blk.0.ssm_beta": (_HEADS, _WIDTH),
        "blk.0.ssm_norm": (_STATE,),
        "blk.0.ssm_out": (_WIDTH, inner),
        "blk.1.attn_q": (2 * _WIDTH, _WIDTH),  # the queries and their gates
        **{f"blk.1.attn_{name}": (_WIDTH, _WIDTH) for name in ("k", "v", "output")},
        **{f"blk.1.attn_{name}_norm": (_WIDTH,) for name in "qk"},
    }
    for block in range(2):
        shapes |= {f"blk.{block}.{name}_norm": (_WIDTH,) for name in ("attn", "post_attention")}
        shapes |= {f"blk.{block}.ffn_{name}": (_WIDTH, _WIDTH) for name in ("gate", "up", "down")}
    for name, shape in shapes.items():
        weight = rng.normal(0, shape[1] ** -0.5, shape) if shape[1:] else np.ones(shape)
        writer.add_tensor(f"{name}.weight", weight.astype(np.float32))
    writer.add_tensor("blk.0.ssm_a", np.array([-0.002, -0.05], np.float32))
    writer.add_tensor("blk.0.ssm_dt.bias", np.zeros(_HEADS, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@functools.cache
def _model() -> Any:
    return load_model(write_model)


class LlamaCppHybrid(LlamaContext):
    """`n_rs_seq` is how many tokens a state can be rolled back by, for rejected drafts."""

    setups = tuple(
        Setup(
            [Recurrent({"state": (_HEADS, _STATE, _STATE)}), Attention(1, _WIDTH)],
            256,
            rewind=snapshots,
            vocabulary=_VOCABULARY,
            options={"n_rs_seq": snapshots},
        )
        for snapshots in (0, 3)
    )
    examples = 100
    enlarged_capacity = 512

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, _model())
        self._cold = LlamaContext(replace(setup, options={}), _model())
        self._checkpoints: dict[int, tuple[int, Any]] = {}  # a length, and the state there

    def cold(self, tokens: list[int], positions: list[int]) -> Array:
        self._cold.begin(0)
        for start in range(0, len(tokens), self.n_batch):
            piece = slice(start, start + self.n_batch)
            (logits,) = self._cold.decode([(0, tokens[piece], positions[piece])])
        self._cold.release(0)
        return logits

    def length(self, seq: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self.memory, self.slots[seq])) + 1

    def speculate(self, feed: Feed, accepted: int) -> Array:
        if len(feed.tokens) - 1 > self.setup.rewind:
            raise Refused("the draft is longer than n_rs_seq")
        logits = self.step(feed)
        self.seq_rm(feed.seq, feed.start + accepted, None)
        return logits

    def checkpoint(self, seq: int) -> None:
        """As llama-server does: keep the recurrent state, and leave the rows where they are."""
        size = llama.llama_state_seq_get_size_ext(self.context, self.slots[seq], _STATE_ONLY)
        state = (ctypes.c_uint8 * size)()
        llama.llama_state_seq_get_data_ext(self.context, state, size, self.slots[seq], _STATE_ONLY)
        self._checkpoints[seq] = self.length(seq), state

    def truncate(self, seq: int, length: int) -> None:
        pinned, state = self._checkpoints.get(seq, (-1, None))
        if 0 < length == pinned:
            slot = self.slots[seq]
            llama.llama_state_seq_set_data_ext(self.context, state, len(state), slot, _STATE_ONLY)
        self.seq_rm(seq, length, None)
        if length < pinned:
            del self._checkpoints[seq]

    def close(self) -> None:
        self._cold.close()
        super().close()
