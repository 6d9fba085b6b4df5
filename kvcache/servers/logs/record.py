"""What a log states. Readers fill it in, and `verdict` judges it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvcache.servers.logs.loads import Loads


@dataclass(slots=True)
class Request:
    """Each count is None where the log does not give it."""

    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    is_estimate: bool = False
    """Whether those two may be a few tokens too high."""
    matched_tokens: int | None = None
    """How many matched what was cached for it."""
    match_is_rounded: bool = False
    """Whether that comes from a ratio of three decimals."""
    has_lost_match: bool = False
    """Whether the log says that it lost a match, of whatever length."""
    obstacle: str | None = None
    """What kept matched tokens from being reused, if any were not, and the setting that helps."""
    may_have_opted_out: bool = False
    """Whether the log names no obstacle though it would have. A request can ask for a cold run."""
    suspicion: str | None = None
    """Why reuse may have been lost, where the log does not show a match."""
    parts_at: int | None = None
    """How many tokens it shares with the earlier prompt that is most like it."""
    earlier_tokens: int | None = None
    """The length of that prompt."""
    eviction_remedy: str | None = None
    """Set if its server had dropped prompts from the host's prompt cache before it came."""


class Incident(NamedTuple):
    """A fault that the log states outright, as that a request was refused, cut or evicted."""

    what: str
    remedy: str


@dataclass
class Tally:
    example: str
    count: int = 0


@dataclass
class Log:
    loads: Loads = field(default_factory=Loads)
    requests: list[Request] = field(default_factory=list)
    incidents: dict[Incident, Tally] = field(default_factory=dict)
    evictions: int = 0
    """How many prompts llama-server's prompt cache, in the host's memory, dropped."""
    server: str | None = None
    """Ollama, vLLM or SGLang, by the latest line that told. Ollama also runs llama.cpp."""
    is_quiet: bool = False
    """Whether it is llama-server's, at a verbosity that leaves the caches out."""
    ends_in_a_load: bool = False
    """Whether it shows a load begin, and then stops, as when the server is killed."""
    has_batches: bool = False
    """Whether some of the requests are SGLang's prefill batches, which may hold several or part."""

    def report(self, incident: Incident, example: str = "") -> None:
        """It befell a request, so the present load is serving."""
        self.loads.is_serving = True
        self.note(incident, example)

    def note(self, incident: Incident, example: str = "") -> None:
        self.incidents.setdefault(incident, Tally(" ".join(example.split()))).count += 1

    def add(self, request: Request) -> None:
        self.loads.is_serving = True
        self.requests.append(request)
