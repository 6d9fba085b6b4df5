"""OpenVINO GenAI's prefix cache, through `ContinuousBatchingPipeline`, judged by log-probabilities.

The pipeline takes whole requests. So each step sends all of a sequence's tokens so far, and the
pipeline reuses what it can. It shows no logits, only the log-probability of each token it picks.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require
from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.conformance.adapters import tiny_openvino as tiny
from kvcache.layers import Attention, Layer, Recurrent

genai = require("openvino_genai", "openvino")  # after `tiny`, which turns telemetry off

_BLOCK = 32  # fixed on a CPU
_COLD_CAPACITY = 4096
_PROPERTIES = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "INFERENCE_NUM_THREADS": 1,
    "sampler_num_threads": 1,
}


def _setup(*, hybrid: bool, answer: int, interval: int = 2 * _BLOCK) -> Setup:
    """Each request generates `answer` tokens, or one more.

    They are zeros, as most of the oracle's tokens are, so later requests often quote an answer.
    """
    layers: list[Layer] = [Attention(tiny.HEADS, tiny.HEAD_DIM)]
    if hybrid:
        layers.insert(0, Recurrent({"conv": (tiny.HIDDEN, tiny.KERNEL)}))
    return Setup(
        layers,
        4 * interval,
        block_size=_BLOCK,
        checkpoint_interval=interval,
        max_batch=interval,
        vocabulary=tiny.VOCABULARY,
        tolerance=2e-5,
        options={"hybrid": hybrid, "answer": answer},
    )


@functools.cache
def _folder(hybrid: bool) -> tempfile.TemporaryDirectory[str]:
    """Where the model is. Python removes it at exit."""
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    tiny.write(Path(folder.name), hybrid)
    return folder


def _pipeline(hybrid: bool, capacity: int, interval: int | None = None) -> Any:
    """With an `interval` between checkpoints it caches prefixes, and without one it does not."""
    config = genai.SchedulerConfig()
    config.num_kv_blocks, config.enable_prefix_caching = capacity // _BLOCK, bool(interval)
    if hybrid and interval:
        config.cache_interval_multiplier = interval // _BLOCK
    return genai.ContinuousBatchingPipeline(_folder(hybrid).name, config, "CPU", _PROPERTIES)


@functools.cache
def _cold_pipeline(hybrid: bool) -> Any:
    return _pipeline(hybrid, _COLD_CAPACITY)


class OpenVino(Adapter):
    """A model with attention alone, and a hybrid. Sequences live here, and not in the engine."""

    setups: ClassVar[tuple[Setup, ...]] = (
        _setup(hybrid=False, answer=3),
        _setup(hybrid=True, answer=1),
        _setup(hybrid=True, answer=3),
        _setup(hybrid=True, answer=3, interval=8 * _BLOCK),  # the engine's default
    )
    examples = 40
    enlarged_capacity = 0  # the last set-up is long already
    engine = f"OpenVINO GenAI {genai.__version__.partition('-')[0]}"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.hybrid, self.answer = setup.options["hybrid"], setup.options["answer"]
        # Twice the capacity leaves room for answers, and still makes the engine evict.
        self.pipeline = _pipeline(self.hybrid, 2 * setup.capacity, setup.checkpoint_interval)
        self.tokens: dict[int, list[int]] = {}

    def begin(self, seq: int, prompt: list[int]) -> int:
        """The engine does not say what it reuses. Taking a prompt gets us ones that overlap."""
        self.tokens[seq] = []
        return 0

    def step(self, feed: Feed) -> Array:
        return self.batch([feed])[0]

    def batch(self, feeds: list[Feed]) -> list[Array]:
        prompts = {feed.seq: self.tokens[feed.seq] + feed.tokens for feed in feeds}
        if sum(map(len, prompts.values())) > self.setup.capacity:
            raise Refused("the requests are longer than the capacity")
        self.tokens |= prompts
        return self._generate(self.pipeline, prompts)

    def cold(self, tokens: list[int], positions: list[int]) -> Array:
        return self._generate(_cold_pipeline(self.hybrid), {0: tokens})[0]

    def release(self, seq: int) -> None:
        del self.tokens[seq]

    def close(self) -> None:
        del self.pipeline

    def _generate(self, pipeline: Any, prompts: dict[int, list[int]]) -> list[Array]:
        """Run the requests together, and give the log-probabilities of each one's answer.

        Every other sequence gets a token more, so that requests do not always end in order.
        """
        handles = []
        for seq, prompt in prompts.items():
            # With no tokenizer to name an end token, we must. The model never picks this one.
            config = genai.GenerationConfig(
                max_new_tokens=self.answer + seq % 2, logprobs=1, eos_token_id=1
            )
            tokens = tiny.ov.Tensor(np.array([prompt], np.int64))
            handles.append(pipeline.add_request(seq, tokens, config))
        while pipeline.has_non_finished_requests():
            pipeline.step()
        return [np.array(each.read_all()[0].generated_log_probs[: self.answer]) for each in handles]


class OpenVinoAttention(OpenVino):
    """The model with no recurrent state, alone."""

    setups = (_setup(hybrid=False, answer=1), _setup(hybrid=False, answer=3, interval=8 * _BLOCK))
