"""Cache faults that other engines had and have fixed. They were chosen before the benchmark ran."""

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

from kvcache.conformance import Finding


class Fault(NamedTuple):
    engine: str
    old: str
    fixed: str
    """The first release with the fix."""
    report: str
    summary: str
    target: str
    fits: Callable[[Finding], bool]
    """Whether a finding has what the report describes. The oracle never sees this."""


def _uses(finding: Finding, operation: str) -> bool:
    return any(name == operation for name, *_ in finding.operations)


def _given(finding: Finding, option: str) -> list:
    """The values that its prompts have for an argument of `begin`."""
    return [
        rest[2][option]
        for name, *rest in finding.operations
        if name == "begin" and rest[2].get(option)
    ]


def _has_layer(finding: Finding, rule: str) -> bool:
    return any(getattr(layer, rule, None) for layer in finding.setup.layers)


def _wrong_window(finding: Finding) -> bool:
    """A window layer goes wrong with nothing but steps."""
    steps_alone = {name for name, *_ in finding.operations} == {"begin", "step"}
    return _has_layer(finding, "window") and not finding.setup.sinks and steps_alone


def _recording_window(finding: Finding) -> bool:
    return finding.setup.options["kind"] == "recording" and _wrong_window(finding)


def _image_moved(finding: Finding) -> bool:
    images = {image for media in _given(finding, "media") for image in media}
    places = {(start, stop - start, digest) for start, stop, digest in images}
    return finding.rule in ("hit", "rows") and len({each[1:] for each in places}) < len(places)


def _salt_is_adapter(finding: Finding) -> bool:
    return bool(set(_given(finding, "salt")) & set(_given(finding, "adapter")))


def _images_share_a_block(finding: Finding) -> bool:
    """The block that a prompt ends in has parts of two images."""
    size = finding.setup.block_size
    return any(
        sum(stop > len(rest[1]) // size * size for _, stop, _ in rest[2].get("media", ())) > 1
        for name, *rest in finding.operations
        if name == "begin"
    )


def _load_under_a_pass(finding: Finding) -> bool:
    """Wrong rows where passes overlap loads. Unless it is delayed, a pass writes at once."""
    is_slow = any(each[:2] == ("delay", "compute") for each in finding.operations)
    is_ordinary = not (_uses(finding, "fail") or _uses(finding, "reload_weights"))
    overlaps = {"overlap", "connector"} <= set(finding.setup.options)
    return finding.rule == "rows" and overlaps and is_slow and is_ordinary


def _window_in_batch(finding: Finding) -> bool:
    return (
        _uses(finding, "batch")
        and "broadcast_shapes" in str(finding.actual)
        and _has_layer(finding, "window")
    )


def _window_after_batch(finding: Finding) -> bool:
    """738 also mends a crash. That is not counted, since the fixed release crashes alike: 983."""
    is_wrong = finding.rule == "attention" and _uses(finding, "batch")
    return is_wrong and _has_layer(finding, "window")


def _empty_in_batch(finding: Finding) -> bool:
    return _uses(finding, "batch") and "NoneType" in str(finding.actual)


def _wrong_chunk(finding: Finding) -> bool:
    """A chunked layer goes wrong in one sequence that only grows."""
    names = [name for name, *_ in finding.operations]
    return _has_layer(finding, "chunk") and [n for n in names if n != "step"] == ["begin"]


def _requests(finding: Finding) -> list[list[list[int]]]:
    """For each step or batch, the whole of each of its sequences. OpenVINO is sent just these."""
    tokens: dict[int, list[int]] = {}
    passes = []
    for name, *rest in finding.operations:
        if parts := {"step": [rest], "batch": rest[0]}.get(name):
            tokens |= {seq: tokens.get(seq, []) + new for seq, new in parts}
            passes.append([tokens[seq] for seq, _ in parts])
    return passes


def _shared(a: list[int], b: list[int]) -> int:
    """The length of their common prefix."""
    return len(list(itertools.takewhile(bool, map(operator.eq, a, b))))


def _twin_blocks(finding: Finding) -> bool:
    """Wrong logits after a batch in which two requests computed the same new block."""
    size, passes = finding.setup.block_size, _requests(finding)
    for at, batch in enumerate(passes[:-1]):
        earlier = list(itertools.chain(*passes[:at]))
        for a, b in itertools.combinations(batch, 2):
            cached = max((_shared(a, each) for each in earlier), default=0)
            if a == b or _shared(a, b) // size > cached // size:
                return finding.rule == "logits"
    return False


def _rows_without_a_state(finding: Finding) -> bool:
    """A hybrid's request shares a block with an earlier one, and parts from it between states."""
    setup, (*before, last) = finding.setup, _requests(finding)
    return setup.options["hybrid"] and any(
        (shared := _shared(old, new)) < min(len(old), len(new))
        and shared % setup.checkpoint_interval >= setup.block_size
        for old in itertools.chain(*before)
        for new in last
    )


_VLLM = "https://github.com/vllm-project/vllm"
_TRANSFORMERS = "https://github.com/huggingface/transformers"
_MLX_LM = "https://github.com/ml-explore/mlx-lm"
_OPENVINO = "https://github.com/openvinotoolkit/openvino.genai"
_PAST = "benchmarks.past_adapters"

FAULTS = [
    Fault(
        "transformers",
        "5.14.1",
        "5.16.0",
        f"{_TRANSFORMERS}/pull/47708",
        "continuous batching reads a window's ring from the wrong slot",
        f"{_PAST}.transformers:Allocators",
        _wrong_window,
    ),
    Fault(
        "transformers",
        "5.17.0",
        "5.18.0",
        f"{_TRANSFORMERS}/pull/48280",
        "a window layer that records its past returns more rows than its mask has",
        "transformers",
        _recording_window,
    ),
    Fault(
        "vllm",
        "0.17.1",
        "0.19.0",
        f"{_VLLM}/pull/36708",
        "a block's hash leaves out where an image starts",
        f"{_PAST}.vllm:Vllm",
        _image_moved,
    ),
    Fault(
        "vllm",
        "0.22.1",
        "0.31.0",
        f"{_VLLM}/issues/44701",
        "an adapter's name and an equal salt give one hash",
        f"{_PAST}.vllm:Vllm",
        _salt_is_adapter,
    ),
    Fault(
        "vllm",
        "0.22.1",
        "0.31.0",
        f"{_VLLM}/pull/51694",
        "a block that an answer completes is hashed with only its last image",
        f"{_PAST}.vllm:Vllm",
        _images_share_a_block,
    ),
    Fault(
        "vllm",
        "0.23.0",
        "0.24.0",
        f"{_VLLM}/pull/45357",
        "a block is freed and loaded into while a pass in flight still writes to it",
        f"{_PAST}.vllm_scheduler:Scheduler",
        _load_under_a_pass,
    ),
    Fault(
        "mlx-lm",
        "0.28.0",
        "0.28.1",
        f"{_MLX_LM}/pull/503",
        "a step of several tokens on a ring that has wrapped keeps the wrong rows",
        f"{_PAST}.mlx_lm:LayersAlone",
        _wrong_window,
    ),
    Fault(
        "mlx-lm",
        "0.29.1",
        "0.30.4",
        f"{_MLX_LM}/pull/738",
        "a window layer goes wrong as it joins or leaves a batch",
        f"{_PAST}.mlx_lm:MlxLm",
        _window_after_batch,
    ),
    Fault(
        "mlx-lm",
        "0.29.1",
        "0.30.4",
        f"{_MLX_LM}/pull/755",
        "an empty cache cannot join a batch",
        f"{_PAST}.mlx_lm:MlxLm",
        _empty_in_batch,
    ),
    Fault(
        "mlx-lm",
        "0.31.1",
        "0.31.2",
        f"{_MLX_LM}/issues/983",
        "a ring that has wrapped cannot join a batch",
        f"{_PAST}.mlx_lm:MlxLm",
        _window_in_batch,
    ),
    Fault(
        "mlx-lm",
        "0.31.2",
        "0.32.0",
        f"{_MLX_LM}/pull/1673",
        "a chunked layer drops rows that it needs, as it counts its padding",
        f"{_PAST}.mlx_lm:MlxLm",
        _wrong_chunk,
    ),
    Fault(
        "openvino-genai",
        "2026.0.0.0",
        "2026.1.0.0",
        f"{_OPENVINO}/pull/3489",
        "of two blocks with one hash, the one that was freed is still found",
        "openvino-attention",
        _twin_blocks,
    ),
    Fault(
        "openvino-genai",
        "2026.2.1.0",
        "2026.3.0.0",
        f"{_OPENVINO}/pull/3854",
        "a hybrid restores its rows and its state to different lengths",
        "openvino",
        _rows_without_a_state,
    ),
]
