"""Cache faults that other engines had and have fixed. The list was written before any was run."""

from typing import NamedTuple


class Fault(NamedTuple):
    engine: str
    old: str
    fixed: str
    """The first release with the fix."""
    report: str
    summary: str


_VLLM = "https://github.com/vllm-project/vllm"
_TRANSFORMERS = "https://github.com/huggingface/transformers"
_MLX_LM = "https://github.com/ml-explore/mlx-lm"
_OPENVINO = "https://github.com/openvinotoolkit/openvino.genai"

FAULTS = [
    Fault(
        "transformers",
        "5.14.1",
        "5.16.0",
        f"{_TRANSFORMERS}/pull/47708",
        "continuous batching reads a window's ring from the wrong slot",
    ),
    Fault(
        "transformers",
        "5.17.0",
        "5.18.0",
        f"{_TRANSFORMERS}/pull/48280",
        "a window layer that records its past returns more rows than its mask has",
    ),
    Fault(
        "vllm",
        "0.17.1",
        "0.19.0",
        f"{_VLLM}/pull/36708",
        "a block's hash leaves out where an image starts",
    ),
    Fault(
        "vllm",
        "0.22.1",
        "0.31.0",
        f"{_VLLM}/issues/44701",
        "an adapter's name and an equal salt give one hash",
    ),
    Fault(
        "vllm",
        "0.22.1",
        "0.31.0",
        f"{_VLLM}/pull/51694",
        "a block that an answer completes is hashed with only its last image",
    ),
    Fault(
        "vllm",
        "0.23.0",
        "0.24.0",
        f"{_VLLM}/pull/45357",
        "a block is freed and loaded into while a pass in flight still writes to it",
    ),
    Fault(
        "mlx-lm",
        "0.28.0",
        "0.28.1",
        f"{_MLX_LM}/pull/503",
        "a step of several tokens on a ring that has wrapped keeps the wrong rows",
    ),
    Fault(
        "mlx-lm",
        "0.29.1",
        "0.30.4",
        f"{_MLX_LM}/pull/738",
        "a window that is past its size cannot join a batch",
    ),
    Fault(
        "mlx-lm", "0.29.1", "0.30.4", f"{_MLX_LM}/pull/755", "an empty cache cannot join a batch"
    ),
    Fault(
        "mlx-lm",
        "0.31.1",
        "0.31.2",
        f"{_MLX_LM}/issues/983",
        "a ring that has wrapped cannot join a batch",
    ),
    Fault(
        "mlx-lm",
        "0.31.2",
        "0.32.0",
        f"{_MLX_LM}/pull/1673",
        "a chunked layer drops rows that it needs, as it counts its padding",
    ),
    Fault(
        "openvino-genai",
        "2026.0.0.0",
        "2026.1.0.0",
        f"{_OPENVINO}/pull/3489",
        "of two blocks with one hash, the one that was freed is still found",
    ),
    Fault(
        "openvino-genai",
        "2026.2.1.0",
        "2026.3.0.0",
        f"{_OPENVINO}/pull/3854",
        "a hybrid restores its rows and its state to different lengths",
    ),
]
