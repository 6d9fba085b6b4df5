"""A tiny model for llama.cpp: its GGUF file, and its forward pass with no cache.

It is a Llama, or with a window a Gemma 3. Its feed-forward weights are zero, so that nothing but
attention moves the logits.
"""

from pathlib import Path

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require

VOCABULARY, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 32, 64, 2, 1, 32
_EPSILON, _THETA = 1e-5, 100.0


class TinyModel:
    """With a `window`, every other layer slides, starting with the first.

    Unless the model is `deep`, the layers after the first keep rows but add nothing.
    """

    def __init__(self, depth: int, window: int | None, deep: bool) -> None:
        self.depth, self.window = depth, window
        rng = np.random.default_rng(0)

        def matrix(rows: int) -> Array:
            return rng.normal(0, HIDDEN**-0.5, (rows, HIDDEN)).astype(np.float32)

        self._embedding = matrix(VOCABULARY)
        sizes = {"q": HEADS * HEAD_DIM, "k": KV_HEADS * HEAD_DIM, "v": KV_HEADS * HEAD_DIM}
        self._layers = [
            {name: matrix(rows) for name, rows in (sizes | {"output": HIDDEN}).items()}
            for _ in range(depth)
        ]
        self._active = self._layers if deep else self._layers[:1]
        for layer in self._layers[len(self._active) :]:
            layer["output"][...] = 0

    def write(self, path: Path) -> None:
        writer = require("gguf", "llama-cpp").GGUFWriter(path, "gemma3" if self.window else "llama")
        writer.add_tokenizer_model("none")
        for key, value in {
            "vocab_size": VOCABULARY,
            "context_length": 4096,
            "embedding_length": HIDDEN,
            "block_count": self.depth,
            "feed_forward_length": HIDDEN,
            "head_count": HEADS,
            "head_count_kv": KV_HEADS,
            "key_length": HEAD_DIM,
            "value_length": HEAD_DIM,
            "layer_norm_rms_eps": _EPSILON,
            "rope_freq_base": _THETA,
        }.items():
            getattr(writer, f"add_{key}")(value)
        norms = {"attn_norm": HIDDEN, "ffn_norm": HIDDEN}
        if self.window:
            writer.add_sliding_window(self.window)
            writer.add_uint32("gemma3.attention.sliding_window_pattern", 2)
            writer.add_float32("gemma3.rope.freq_base_swa", _THETA)
            norms |= {"post_attention_norm": HIDDEN, "post_ffw_norm": HIDDEN}
            norms |= {"attn_q_norm": HEAD_DIM, "attn_k_norm": HEAD_DIM}
        tensors = {"token_embd": self._embedding, "output_norm": np.ones(HIDDEN)}
        for number, layer in enumerate(self._layers):
            own = {f"attn_{name}": weight for name, weight in layer.items()}
            own |= {name: np.ones(size) for name, size in norms.items()}
            own |= {f"ffn_{name}": np.zeros((HIDDEN, HIDDEN)) for name in ("gate", "up", "down")}
            tensors |= {f"blk.{number}.{name}": weight for name, weight in own.items()}
        for name, tensor in tensors.items():
            writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def logits(self, tokens: list[int], positions: list[int]) -> Array:
        at = np.array(positions)
        x = self._embedding[tokens].astype(np.float64) * (HIDDEN**0.5 if self.window else 1)
        for number, layer in enumerate(self._active):
            asked = slice(-1 if layer is self._active[-1] else 0, None)  # only the last row counts
            q, k, v = ((_norm(x) @ layer[n].T).reshape(len(x), -1, HEAD_DIM) for n in "qkv")
            if self.window:
                q, k = _norm(q), _norm(k)
            scores = self._turned(q[asked], at[asked]) @ self._turned(k, at).conj().swapaxes(1, 2)
            weights = np.exp(scores.real / HEAD_DIM**0.5) * np.tri(len(x), dtype=bool)[asked]
            if self.window and number % 2 == 0:
                weights *= at[asked, None] - at < self.window
            x, mixed = x[asked], weights @ v.swapaxes(0, 1) / weights.sum(axis=2, keepdims=True)
            out = mixed.swapaxes(0, 1).reshape(len(x), -1) @ layer["output"].T
            x = x + (_norm(out) if self.window else out)
        logits: Array = self._embedding @ _norm(x[-1])
        return logits

    def _turned(self, x: Array, at: Array) -> Array:
        """RoPE as complex numbers, [heads, tokens, pairs]. The two families pair differently."""
        real, imaginary = np.split(x, 2, axis=2) if self.window else (x[..., ::2], x[..., 1::2])
        angles = at[:, None] * _THETA ** (-np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        turned: Array = (real + 1j * imaginary).swapaxes(0, 1) * np.exp(1j * angles)
        return turned


def _norm(x: Array) -> Array:
    normed: Array = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + _EPSILON)
    return normed
