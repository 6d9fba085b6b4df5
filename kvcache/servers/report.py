"""What a check of a server found. The fields are those of `kvcache check URL --json`."""

import enum
from dataclasses import dataclass, field

RUN_AGAIN = "run it again, with a larger budget if that ran out"


class Answer(enum.StrEnum):
    SOUND = "sound"
    FAULTY = "faulty"
    UNKNOWN = "not known"


class Cause(enum.StrEnum):
    """What a probe has told from the other causes."""

    NO_CACHE = "no cache"
    REPLICAS = "replicas"
    TEMPLATE = "template"
    NO_CHECKPOINT = "no checkpoint"
    WHOLE_PROMPTS = "whole prompts only"
    MOVED_STATE = "state moved by the answer"
    KEPT_TOO_MUCH = "kept beyond the shared part"
    RESTORE = "restored wrongly"
    BATCH = "batch"


@dataclass
class Question:
    answer: Answer
    reason: str
    to_settle: str | None = None
    """What would settle one that is not known."""


@dataclass
class Finding:
    rule: str
    probe: str
    message: str
    expected: int | str
    """For `reuse`, the prompt's tokens. For `logits`, the start of the cold answer."""
    actual: int | str
    script: str
    cause: Cause | None


@dataclass
class Result:
    """Of one probe. None is what could not be told."""

    name: str
    prompt_tokens: int
    reused_tokens: int | None
    hits: int
    tries: int
    """Those that were a clear hit or a clear miss."""
    output: str | None
    logprob_gap: float | None


@dataclass
class Report:
    server: str
    version: str
    model: str | None
    endpoint: str
    reuse_measured_by: str | None = None
    output_compared_by: str | None = None
    logprob_limit: float | None = None
    questions: dict[str, Question] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    approximations: list[str] = field(default_factory=list)
    probes: list[Result] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
