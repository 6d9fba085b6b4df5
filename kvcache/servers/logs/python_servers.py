"""What vLLM's and SGLang's logs have in common: PyTorch's formats, tracebacks, and one refusal."""

import re

from kvcache.servers.logs.events import COUNT, Event, Lines, prefix
from kvcache.servers.logs.loads import Load
from kvcache.servers.logs.record import Incident, Log

_FORMATS = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e4m3fnuz": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
}
_CONTEXT_OPTIONS = {"vLLM": "--max-model-len", "SGLang": "--context-length"}
_PASSED_ON = re.compile(r"initialization failed|EngineDeadError|^EOFError", re.IGNORECASE)
_VLLM_QUOTES = r"Received request \S+:|Request \S+ details:|Generated response \S+:"
_CRASHED = Incident("the server crashed while it was serving", "")

line = Lines()


def format_named(dtype: str) -> str:
    """A PyTorch type by the name that `--cache-type` has for it, if it has one."""
    name = dtype.removeprefix("torch.")
    return _FORMATS.get(name, name)


class Reader:
    """An exception fails a load if the server says so, or if the load gets no further."""

    def __init__(self, log: Log) -> None:
        self._log, self._loads = log, log.loads
        self._started: Load | None = None
        self._exception: str | None = None
        self._has_traceback = self._awaits_crash_cause = False

    @property
    def is_loading(self) -> bool:
        """Whether the log has shown the present load's start, and not yet its end."""
        loads = self._loads
        return self._started is loads.current and not (loads.is_serving or loads.current.failed)

    def start(self, server: str) -> Load:
        """A server, or one of its several engines, starts."""
        if not self.is_loading or self._loads.current.has_size:
            self._loads.setting_of_server = {}
            self._loads.next()
        self._started = self.progress(server)
        return self._started

    def progress(self, server: str) -> Load:
        """The server has logged something that shows it alive."""
        self._log.server, self._loads.is_announced = server, True
        self._exception, self._has_traceback = None, False
        return self._loads.current

    def end_load(self) -> None:
        self._started = None

    def finish(self) -> None:
        """The log ends, or another process begins."""
        if self._exception and self._has_traceback and self.is_loading:
            self._loads.fail(self._exception)
        self._exception, self._has_traceback = None, False

    def fail(self) -> None:
        """The cause is the exception that follows, or else the one before."""
        self._loads.fail(self._exception)

    def crash(self) -> None:
        self._awaits_crash_cause = _CRASHED not in self._log.incidents
        self._log.report(_CRASHED)

    def note_of_load(self, incident: Incident) -> None:
        """A log may hold later starts, with other settings."""
        self._log.note(incident, f"load {len(self._loads.done) + 1}")

    @line("Received details: Generated", rf"(?:{_VLLM_QUOTES})[^\n]*")
    @line("obj=", r"(?:Receive|Receive OpenAI|Finish): obj=[^\n]*")
    def _quoted(self, _: Event) -> None:
        """A prompt or an answer may quote another server's log, so its line is passed over."""

    @line("Traceback", r"Traceback \(most recent call last\)")
    def _traceback(self, _: Event) -> None:
        self._has_traceback = True

    @line("Error Exception", r"(?:Error|Exception)(?=(?P<text>: [^\n]{1,600}|[^\S\n]*(?:\n|\Z)))")
    def _raised(self, event: Event) -> None:
        before, load = prefix(event), self._loads.current
        name = re.split(r"[^\w.]", before)[-1] + event[0]
        if name == "Error" or re.search(r"WARN|INFO|DEBUG|\b(?:raise|except|import) ", before):
            return
        text = " ".join(f"{name}{event['text']}".split())
        if _PASSED_ON.search(text):
            return
        if self._awaits_crash_cause:
            self._log.incidents[_CRASHED].example, self._awaits_crash_cause = text, False
        elif load.failed or re.search("To serve at least one|No available memory for", text):
            self._loads.fail(text)
        elif not self._loads.is_serving:
            self._exception = text

    @line("startup", r"Application startup complete")
    def _ready(self, _: Event) -> None:
        self._loads.is_serving = not self._loads.current.failed

    @line("maximum", rf"(?P<why>maximum context length is {COUNT} tokens)")
    @line(
        "maximum",
        rf"(?P<why>prompt \(length {COUNT}\) [^\n]{{0,80}}"
        rf"than the maximum model length of {COUNT})",
    )
    @line(
        "maximum",
        rf"(?P<why>Input length \({COUNT} tokens\) exceeds the maximum[^\n.]{{0,80}})"
        r"[^\n]{0,99}",  # the rest of the line says it again
    )
    @line(
        "context", rf"(?P<why>input \({COUNT} tokens\) is longer than the model's context length)"
    )
    @line("maximum", rf"(?P<why>exceeds the model's maximum context length of {COUNT} tokens)")
    def _refused(self, event: Event) -> None:
        option = _CONTEXT_OPTIONS.get(self._log.server or "")
        either = " or ".join(f"{name}'s {each}" for name, each in _CONTEXT_OPTIONS.items())
        remedy = f"Raise {option or either}, if the model and the cache allow it"
        self._log.report(Incident("a request was refused as too long", remedy), event["why"])
