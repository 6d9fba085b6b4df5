"""Caches to mend. Each is a step's solution with one fault, of a kind that a real engine has had.

The code is ours, and much simpler than the engine's. Each `link` is the engine's own report.
"""

from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    step: int
    symptom: str
    engine: str
    link: str
    edits: dict[str, str]
    """Text of the solution, and what takes its place."""


FAULTS = [
    Fault(
        "resend",
        4,
        "Some repeated prompts leave the model nothing to compute",
        "mlx-lm",
        "https://github.com/ml-explore/mlx-lm/issues/1215",
        {"self.block_hashes(seq, prompt[:-1])": "self.block_hashes(seq, prompt)"},
    ),
    Fault(
        "tenants",
        4,
        "A tenant gets rows that a LoRA adapter computed",
        "vLLM",
        "https://github.com/vllm-project/vllm/issues/44701",
        {
            "digest(sequence.salt, sequence.lora)": (
                "digest(*[key for key in (sequence.salt, sequence.lora) if key])"
            )
        },
    ),
    Fault(
        "twins",
        5,
        "After equal prompts in one batch, a later one goes wrong",
        "OpenVINO GenAI",
        "https://github.com/openvinotoolkit/openvino.genai/pull/3489",
        {"            self.by_name[name] = page": "        self.by_name[name] = page"},
    ),
    Fault(
        "lost-rows",
        6,
        "A layer lacks rows that it still needs",
        "mlx-lm",
        "https://github.com/ml-explore/mlx-lm/pull/1673",
        {
            "table, first = self.table(seq), self.first_needed(self.length(seq))": (
                "table = self.table(seq)\n"
                "        first = self.first_needed((max(table) + 1) * self.page_size)"
            )
        },
    ),
    Fault(
        "hybrid",
        7,
        "A hybrid model's answer changes after a hit",
        "OpenVINO GenAI",
        "https://github.com/openvinotoolkit/openvino.genai/pull/3854",
        {"prompt[: count * self.page_size + 1], salt": "prompt, salt"},
    ),
    Fault(
        "overwritten",
        8,
        "When one client leaves, another's answer is spoilt",
        "vLLM",
        "https://github.com/vllm-project/vllm/pull/45357",
        {
            "            self.end(seq)\n            return None\n": "            return None\n",
            "self.cancelled.add(seq)\n            return\n": "self.cancelled.add(seq)\n",
        },
    ),
]
