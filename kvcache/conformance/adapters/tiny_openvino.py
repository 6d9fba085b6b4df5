"""A tiny model for OpenVINO GenAI, written as a graph so that no exporter is needed.

It has one attention layer. As a hybrid, it has a causal convolution before that, as LFM2 does,
whose last inputs are a recurrent state. OpenVINO finds both by their shape, and pages them.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from kvcache._util.extras import require

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # or the import reports itself to Intel
ov = require("openvino", "openvino")
ops = require("openvino.opset13", "openvino")

VOCABULARY, HEADS, HEAD_DIM, KERNEL = 32, 2, 32, 16
HIDDEN = HEADS * HEAD_DIM
_POSITIONS = 4096


def write(folder: Path, hybrid: bool) -> None:
    """The model's likeliest token is always 0, but how likely it is depends on every token."""
    graph = _Graph()
    x = graph.embedding("input_ids", VOCABULARY) + graph.embedding("position_ids", _POSITIONS)
    if hybrid:
        x = x + graph.convolution(x)
    x = x + graph.attention(x)
    lead = np.float32(3) * (np.arange(VOCABULARY) == 0)  # more than tanh can make up
    logits = ops.add(ops.tanh(graph.linear(x, VOCABULARY, gain=0.3)), lead)
    logits.output(0).set_names({"logits"})
    model = ov.Model([ops.result(logits)], graph.writes, list(graph.inputs.values()))
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)


class _Graph:
    """Layers take and give [batch, tokens, HIDDEN]."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        names = "input_ids", "attention_mask", "position_ids"
        self.inputs = {name: ops.parameter([-1, -1], np.int64, name=name) for name in names}
        self.inputs["beam_idx"] = ops.parameter([-1], np.int32, name="beam_idx")
        for name, node in self.inputs.items():
            node.output(0).set_names({name})
        self.writes: list[Any] = []

    def embedding(self, name: str, rows: int) -> Any:
        return ops.gather(self._weights(1, rows, HIDDEN), self.inputs[name], 0)

    def linear(self, x: Any, width: int = HIDDEN, gain: float = 1) -> Any:
        return ops.matmul(x, self._weights(gain * HIDDEN**-0.5, width, HIDDEN), False, True)

    def convolution(self, x: Any) -> Any:
        past, variable = self._state("cache_params.past.conv.0", [HIDDEN, KERNEL])
        joined = ops.concat([past, ops.transpose(self.linear(x), [0, 2, 1])], -1)
        self.writes.append(ops.assign(ops.slice(joined, [-KERNEL], [2**62], [1], [2]), variable))
        weights = self._weights(KERNEL**-0.5, HIDDEN, 1, 1, KERNEL)
        mixed = ops.group_convolution(joined, weights, [1], [0], [0], [1])
        return self.linear(ops.transpose(ops.slice(mixed, [1], [2**62], [1], [2]), [0, 2, 1]))

    def attention(self, x: Any) -> Any:
        def heads(gain: float = 1) -> Any:
            split = ops.reshape(self.linear(x, gain=gain), [0, 0, HEADS, HEAD_DIM], True)
            return ops.transpose(split, [0, 2, 1, 3])

        rows = []
        for name in ("key", "value"):
            past, variable = self._state(f"past_key_values.0.{name}", [HEADS, -1, HEAD_DIM])
            rows.append(ops.concat([past, heads()], -2))
            self.writes.append(ops.assign(rows[-1], variable))
        # Paging puts a causal mask of its own in the place of this one.
        mask = ops.unsqueeze(ops.convert(self.inputs["attention_mask"], np.float32), [1, 2])
        mixed = ops.scaled_dot_product_attention(heads(0.3), *rows, mask)
        return self.linear(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, HIDDEN], True))

    def _state(self, name: str, shape: list[int]) -> tuple[Any, Any]:
        """What is kept between calls, and its variable. It starts as zeros, and -1 as empty."""
        info = ov.op.util.VariableInfo()
        info.variable_id, info.data_type = name, ov.Type.f32
        info.data_shape = ov.PartialShape([-1, *shape])
        variable = ov.op.util.Variable(info)
        batch = ops.gather(ops.shape_of(self.inputs["input_ids"]), [0], 0)
        zeros = ops.broadcast(np.float32(0), ops.concat([batch, np.maximum(shape, 0)], 0))
        return ops.gather(ops.read_value(zeros, variable), self.inputs["beam_idx"], 0), variable

    def _weights(self, deviation: float, *shape: int) -> Any:
        return ops.constant(self._rng.normal(0, deviation, shape).astype(np.float32))
