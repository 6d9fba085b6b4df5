"""A log's requests: how much of each prompt was reused, and what was cached and yet lost."""

import re
from dataclasses import dataclass

from kvcache.servers.logs.events import COUNT, NUMBER, Line

_TASK = rf"\| task (?P<task>{COUNT}) \|\s*"
_TIME = rf"eval time =\s*{NUMBER} ms /\s*(?P<count>{COUNT}) (?:tokens|runs)"

LINES = {
    # llama-server
    "prompt": Line(
        "n_ctx_slot",
        rf"{_TASK}new prompt, [^|]{{0,80}}?(?:n_prompt_tokens|task\.n_tokens) = (?P<count>{COUNT})",
    ),
    "match": Line(
        "pos_min",
        rf"{_TASK}n_past = (?P<count>{COUNT}), [\w.]{{1,32}}\(\) = {COUNT}, seq_id = {COUNT}, "
        rf"pos_min = -?{COUNT}(?:, n_swa = (?P<window>{COUNT}))?",
    ),
    "forced": Line("forcing", rf"{_TASK}forcing full prompt re-processing"),
    "resume": Line(
        "end)",
        rf"{_TASK}(?:kv cache rm|[\w.]{{0,8}}\s*n_\w{{4,6}} = {COUNT}, memory_seq_rm) "
        rf"\[(?P<count>{COUNT}), end\)",
    ),
    "timing": Line("print_timing", rf"print_timing: id {COUNT} {_TASK}"),
    "computed": Line("eval", rf"prompt {_TIME}"),
    "generated": Line("eval", _TIME),
    "end": Line(
        "processing:",
        rf"{_TASK}stop processing: n_\w{{4,6}} = (?P<count>{COUNT}), truncated = (?P<cut>\d)",
    ),
    "shift": Line(
        "n_discard", rf"{_TASK}slot context shift, .{{0,80}}n_discard = (?P<count>{COUNT})"
    ),
    "unrestored": Line("failed", r"failed to load prompt from cache"),
    "launch": Line("launch_slot", rf"{_TASK}processing task"),
    # Ollama, with OLLAMA_DEBUG=1
    "slot": Line(
        'msg="loading',
        rf'msg="loading cache slot" id=(?P<slot>{COUNT}) cache=(?P<held>{COUNT}) '
        rf"prompt=(?P<count>{COUNT}) used=(?P<used>{COUNT})",
    ),
}

_WORTH_TELLING = 64  # tokens; any two prompts of a chat model share a few
_KEEP_MORE = "In llama-server, raise --ctx-checkpoints"
_FORCED = (
    f"its sliding window or recurrent state was no longer there. {_KEEP_MORE}, or add --swa-full"
)
_UNRESTORED = (
    "it could not be brought back from the prompt cache, as happens when the slots share one "
    "sliding window. Start llama-server with -np 1 or --swa-full"
)
_OLLAMA = (
    "it has the length of the prompt before it, so it is taken for a resend (ignore this if you "
    "send unlike prompts of one length). Ollama cannot go back once an answer has pushed the "
    "model's sliding window (or recurrent state) on. No setting helps; llama-server keeps "
    "checkpoints for this, and Ollama runs it from 0.30 on"
)


@dataclass(slots=True)
class Request:
    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    cached_tokens: int | None = None
    """How many matched the cache, where the log says that some could not be reused."""
    cause: str | None = None
    """Why, if less than half of those was reused."""

    @property
    def is_a_guess(self) -> bool:
        """Whether the log only suggests that the prompt was cached."""
        return self.cause == _OLLAMA


@dataclass(slots=True)
class _Task:
    """At its default verbosity llama-server gives only counts from which the rest follows."""

    request: Request
    computed: int | None = None
    generated: int | None = None
    total: int | None = None
    discarded: int = 0
    """By context shifts."""


class Reader:
    """Takes the events of `LINES` in order. Each has a method of its name."""

    def __init__(self) -> None:
        self._tasks: list[_Task] = []
        self.restart()

    def __len__(self) -> int:
        return len(self._tasks)

    def restart(self) -> None:
        """A new process numbers its tasks and slots afresh."""
        self._by_number: dict[str, _Task] = {}
        self._last_in_slot: dict[str, int] = {}
        self._timed: _Task | None = None
        self._next_cause: str | None = None

    def take(self, name: str, event: re.Match[str]) -> None:
        getattr(self, f"_{name}")(event)

    def requests(self) -> list[Request]:
        found = map(_completed, self._tasks)
        return [each for each in found if each.reused_tokens is not None]

    def _task(self, event: re.Match[str]) -> _Task:
        if (number := event["task"]) not in self._by_number:
            self._by_number[number] = task = _Task(Request(cause=self._next_cause))
            self._tasks.append(task)
            self._next_cause = None
        return self._by_number[number]

    def _launch(self, event: re.Match[str]) -> None:
        self._by_number.pop(event["task"], None)
        self._task(event)

    def _prompt(self, event: re.Match[str]) -> None:
        if self._task(event).request.reused_tokens is not None:  # the excerpt of another run
            self._launch(event)
        self._task(event).request.prompt_tokens = int(event["count"])

    def _match(self, event: re.Match[str]) -> None:
        request, window = self._task(event).request, int(event["window"] or -1)
        request.cached_tokens, request.cause = int(event["count"]), _FORCED
        if window > 1:  # a recurrent state is logged as a window of 0 or 1
            request.cause = (
                f"the sliding window of {window:,} tokens had moved on from there. {_KEEP_MORE} "
                "(in an old build, upgrade), or add --swa-full, which takes more memory"
            )
        elif window >= 0:
            request.cause = f"no recurrent state was kept there. {_KEEP_MORE}"

    def _forced(self, event: re.Match[str]) -> None:
        request = self._task(event).request
        request.reused_tokens, request.cause = 0, request.cause or _FORCED

    def _resume(self, event: re.Match[str]) -> None:
        """Each batch of a prompt has such a line, and the first is where it resumed."""
        if (request := self._task(event).request).reused_tokens is None:
            request.reused_tokens = int(event["count"])

    def _timing(self, event: re.Match[str]) -> None:
        self._timed = self._task(event)

    def _computed(self, event: re.Match[str]) -> None:
        if self._timed:
            self._timed.computed = int(event["count"])

    def _generated(self, event: re.Match[str]) -> None:
        if self._timed:
            self._timed.generated, self._timed = int(event["count"]), None

    def _end(self, event: re.Match[str]) -> None:
        task = self._task(event)
        if event["cut"] == "0" or task.discarded:  # otherwise tokens are missing, uncounted
            task.total = int(event["count"]) + task.discarded

    def _shift(self, event: re.Match[str]) -> None:
        self._task(event).discarded += int(event["count"])

    def _unrestored(self, _: re.Match[str]) -> None:
        self._next_cause = _UNRESTORED

    def _slot(self, event: re.Match[str]) -> None:
        """Ollama does not say how much matched. A slot that holds an answer too has generated."""
        count, held = int(event["count"]), int(event["held"])
        request = Request(count, int(event["used"]))
        if not request.reused_tokens and self._last_in_slot.get(event["slot"]) == count < held:
            request.cached_tokens, request.cause = count, _OLLAMA
        self._last_in_slot[event["slot"]] = count
        self._tasks.append(_Task(request))


def _completed(task: _Task) -> Request:
    request = task.request
    if request.prompt_tokens is None and task.total and task.generated:
        request.prompt_tokens = task.total - task.generated + 1  # the last token is never fed
    if request.reused_tokens is None and request.prompt_tokens and task.computed:
        request.reused_tokens = max(request.prompt_tokens - task.computed, 0)
    could = request.prompt_tokens if request.cached_tokens is None else request.cached_tokens
    if could is not None and (could < _WORTH_TELLING or 2 * (request.reused_tokens or 0) >= could):
        request.cause = None
    return request
