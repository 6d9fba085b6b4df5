"""What a check of a server found. The fields are those of `kvcache check URL --json`."""

from dataclasses import dataclass, field


@dataclass
class Finding:
    rule: str
    probe: str
    message: str
    expected: int | str
    """For `reuse`, the prompt's tokens. For `logits`, the start of the cold answer."""
    actual: int | str
    script: str


@dataclass
class Result:
    """Of one probe. None is what could not be told."""

    name: str
    prompt_tokens: int
    reused_tokens: int | None = None
    output: str | None = None
    logprob_gap: float | None = None


@dataclass
class Report:
    server: str
    version: str
    model: str | None
    reuse_measured_by: str | None = None
    output_compared_by: str | None = None
    findings: list[Finding] = field(default_factory=list)
    probes: list[Result] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
