"""What a run of the oracle found, and what it could not look at."""

import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any

from kvcache.conformance.adapter import Setup
from kvcache.conformance.runner import Operation
from kvcache.conformance.violation import Violation

_REPRODUCED = {
    True: "fails in a new process too",
    False: "does NOT fail in a new process: the fault needs earlier examples, or chance",
    None: "not tried in a new process, which could not import the adapter",
}


@dataclass(frozen=True)
class Finding:
    """A fault, shrunk to the `operations` that show it. `script` is a program that does.

    `reproduced` says whether the script failed in a new process. It is None if no other process
    can import the adapter.
    """

    target: str
    rule: str
    message: str
    expected: Any
    actual: Any
    seed: int
    setup: Setup
    operations: list[Operation]
    reproduced: bool | None = None

    @property
    def script(self) -> str:
        return script(self.target, self.setup, self.operations)

    def __str__(self) -> str:
        broken = Violation(self.rule, self.message, self.expected, self.actual)
        program = textwrap.indent(self.script, "    ")
        head = f"{broken.explanation}\n  seed:     {self.seed}"
        return f"{head}\n  script:   {_REPRODUCED[self.reproduced]}\n\n{program}"

    def as_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"setup": source(self.setup), "script": self.script}


@dataclass(frozen=True)
class Report:
    """`operations` counts each kind by how it went: `done` or `refused`."""

    target: str
    engine: str
    seed: int
    examples: int
    operations: dict[str, dict[str, int]]
    findings: list[Finding]
    not_checked: list[str]

    def __str__(self) -> str:
        total = sum(sum(counts.values()) for counts in self.operations.values())
        refused = sum(counts["refused"] for counts in self.operations.values())
        count = len(self.findings)
        return "\n".join(
            [
                *(f"Finding {n}: {finding}" for n, finding in enumerate(self.findings, 1)),
                f"{self.engine}: {count or 'no'} finding{'s' * (count != 1)} in {self.examples:,} "
                f"examples, seed {self.seed}",
                f"{total:,} operations, of which {refused:,} were refused",
                *(["Not checked:"] if self.not_checked else []),
                *(f"  - {item}" for item in self.not_checked),
            ]
        )

    def as_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"findings": [finding.as_json() for finding in self.findings]}


def script(target: str, setup: Setup, operations: list[Operation]) -> str:
    """A program that runs the operations again."""
    lines = "".join(f"    {_operation(operation)},\n" for operation in operations)
    return (
        "from kvcache import Attention, Parallel, Recurrent, Rope, Shared\n"
        "from kvcache.conformance import Setup, replay\n\n"
        f"setup = {source(setup)}\n"
        f"replay({target!r}, setup, [\n{lines}])\n"
    )


def _operation(operation: Operation) -> str:
    """A long list of one token is written as a product."""

    def argument(value: Any) -> str:
        is_run = isinstance(value, list) and len(value) > 8 and value == value[:1] * len(value)
        return f"{value[:1]!r} * {len(value)}" if is_run else repr(value)

    return f"({', '.join(map(argument, operation))}{',' * (len(operation) == 1)})"


def source(value: Any) -> str:
    """Python source for a set-up or a part of one, without the fields that have their defaults."""
    if dataclasses.is_dataclass(value):
        given = [
            f"{field.name}={source(item)}" if field.kw_only else source(item)
            for field in dataclasses.fields(value)
            if (item := getattr(value, field.name)) != field.default and item != {}
        ]
        return f"{type(value).__name__}({', '.join(given)})"
    return f"[{', '.join(map(source, value))}]" if isinstance(value, list | tuple) else repr(value)
