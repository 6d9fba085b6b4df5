"""llama-server's requests: what each matched and reused, and what befell it.

A request's lines name its slot and task. Those that choose its slot come first, and name no task.
"""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field

from kvcache.servers.logs.events import COUNT, NUMBER, Event, Lines, number, prefix
from kvcache.servers.logs.llama_tasks import Choice, Task
from kvcache.servers.logs.record import Incident, Log, Request

_SLOT = rf"id (?P<slot>{COUNT}) \| task -?{COUNT} \|\s*"
_TASK = rf"id (?P<slot>{COUNT}) \| task (?P<task>{COUNT}) \|\s*"
_TIME = rf"eval time =\s*{NUMBER} ms /\s*(?P<count>{COUNT}) (?:tokens|runs)"
_RATIOS = rf"f_keep = (?P<keep>-?{NUMBER}), (?:f_)?sim = (?P<sim>{NUMBER})"
_ERROR = rf"task id = {COUNT}, error: "
_TOKENS = rf"(?: \((?P<count>{COUNT}) tokens\))?"
_LIMIT = rf" context size(?: \((?P<limit>{COUNT}) tokens\))?"
_PORT = re.compile(r"(?:^|\s)\[\s*(\d{4,5})\] ")  # a router marks each model's lines with it

_LONGER = "Raise --ctx-size, which --parallel may divide among the slots"
_REFUSED = Incident("a request was refused as too long", _LONGER)
_PROMPT_CUT = Incident("a prompt was cut to fit the context", _LONGER)
_ANSWER_CUT = Incident("an answer was cut off at the end of the context", _LONGER)
_SHIFTED = Incident("the context filled up, and its older tokens were dropped", _LONGER)
_OVER_BATCH = Incident("a request was refused as longer than a micro-batch", "Raise --ubatch-size")
_ROOM = "The slots share one cache and overfill it: raise --ctx-size, or lower --parallel"
_NO_ROOM = Incident("the cache had no room for a batch", _ROOM)
_PURGED = Incident("an idle slot's prompt was evicted", _ROOM)
_ABORTED = Incident("a request failed for lack of room", _ROOM)

_CHECKPOINTS = "Raise --ctx-checkpoints or lower --checkpoint-min-step"
_SWA_FULL = "set --swa-full, which takes more memory"
_MOVED_ON = (
    "the sliding window or recurrent state had moved on, and no checkpoint was near. "
    f"{_CHECKPOINTS}; for a window, {_SWA_FULL}"
)
_WINDOW = (
    "the sliding window of {:,} tokens had moved on, and no checkpoint was near. "
    f"{_CHECKPOINTS}, or {_SWA_FULL}"
)
_STATE = f"the recurrent state had moved on, and no checkpoint was near. {_CHECKPOINTS}"
_UNRESTORED = "it could not be brought back from the host's prompt cache"
_NO_CELLS = (
    f"{_UNRESTORED}, for lack of free cells. Lower --parallel to 1 or raise --ctx-size; for a "
    f"sliding window, {_SWA_FULL}"
)
_CLEARED = (
    "the cache could not be cut back to where the prompts part, so the server cleared it. "
    f"A recurrent state needs a checkpoint for that. {_CHECKPOINTS}, or upgrade"
)
_LORA = "the request changed the LoRA adapters, which clears the slot. Keep them the same"
_UNEXPLAINED = (
    "the log does not say why. The request may have set `cache_prompt` to false. If the model has "
    "a sliding window or a recurrent state, it may lack a checkpoint, which `-lv 4` would show. "
    f"{_CHECKPOINTS} for that; for a window, {_SWA_FULL}"
)
_NO_OBSTACLE = (
    "the log gives no reason, though it would name a window or a state. See whether the request "
    "sets `cache_prompt` to false, or the server has --no-cache-prompt"
)
_EVICTED = "Raise --cache-ram, or --parallel so that each chat keeps a slot"
_UNDER_OLLAMA = {
    ", which --parallel may divide among the slots": "",
    "--ctx-size": "num_ctx or OLLAMA_CONTEXT_LENGTH",
    "--parallel": "OLLAMA_NUM_PARALLEL",
    "--ubatch-size": "num_batch",
    "--cache-ram": "LLAMA_ARG_CACHE_RAM",
    "--ctx-checkpoints": "LLAMA_ARG_CTX_CHECKPOINTS",
    "--checkpoint-min-step": "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT",
    "--swa-full": "LLAMA_ARG_SWA_FULL=1",
}

line = Lines()


@dataclass
class _Process:
    """One llama-server. Each numbers its tasks and slots afresh."""

    tasks: dict[tuple[str, str], Task] = field(default_factory=dict)
    last_in_slot: dict[str, Task] = field(default_factory=dict)
    shared_with_slot: dict[str, int] = field(default_factory=dict)
    """For the coming request, how many tokens it shares with each idle slot."""
    shared_with_saved: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The same for the prompt cache: by similarity as printed, the tokens shared and held."""
    choice: Choice = field(default_factory=Choice)
    timed: Task | None = None
    has_evicted: bool = False
    is_verbose: bool = False


class Reader:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._processes: defaultdict[str, _Process] = defaultdict(_Process)

    def finish(self) -> None:
        for process in self._processes.values():
            for task in process.tasks.values():
                task.complete()

    def _process(self, event: Event) -> _Process:
        port = _PORT.search(prefix(event))
        return self._processes[port[1] if port else ""]

    def _task(self, event: Event, is_new: bool = False) -> Task:
        process, slot = self._process(event), event["slot"]
        key = slot, event["task"]
        if key in process.tasks and not is_new:
            return process.tasks[key]
        earlier = process.last_in_slot.get(slot)
        if key in process.tasks:  # of another run
            process.tasks[key].complete()
        elif earlier and earlier.has_ended:
            earlier.complete()
            process.tasks.pop(earlier.key, None)
        choice, process.choice = process.choice, Choice()
        request = Request(obstacle=self._worded(_UNEXPLAINED))
        if process.has_evicted:
            request.eviction_remedy = self._worded(_EVICTED)
        task = Task(key, request, choice if choice.slot in (slot, None) else Choice())
        task.follow(earlier)
        process.tasks[key] = process.last_in_slot[slot] = task
        self._log.add(request)
        if task.choice.is_unrestored:
            self._blame(task, _NO_CELLS if task.choice.lacks_cells else _UNRESTORED)
        elif task.choice.changes_lora:
            self._blame(task, _LORA)
        elif process.is_verbose:
            self._expect_obstacles(task)
        return task

    def _worded(self, advice: str) -> str:
        """Ollama starts llama-server itself, so its users have other names for the options."""
        return _for_ollama(advice) if self._log.server == "Ollama" else advice

    def _blame(self, task: Task, obstacle: str) -> None:
        if not task.is_explained:
            task.request.obstacle, task.is_explained = self._worded(obstacle), True
            task.request.may_have_opted_out = False

    def _report(self, incident: Incident, example: str = "") -> None:
        self._log.report(incident._replace(remedy=self._worded(incident.remedy)), example)

    @line("n_slots", rf"initializing(?: slots)?, n_slots = {COUNT}")
    def _start(self, event: Event) -> None:
        process = self._process(event)
        process.last_in_slot, process.has_evicted, process.is_verbose = {}, False, False

    # The choice of a slot

    @line("checking", rf"{_SLOT}- checking sim = {NUMBER} \((?P<count>{COUNT})/")
    def _compared(self, event: Event) -> None:
        self._process(event).shared_with_slot[event["slot"]] = int(event["count"])

    @line(
        "selected",
        rf"{_SLOT}selected slot by (?:LCP similarity, (?:f_)?sim_best = (?P<sim>{NUMBER})"
        rf"(?: \([^()]{{0,40}}\), f_keep = (?P<keep>{NUMBER}))?)?",
    )
    def _selected(self, event: Event) -> None:
        process, slot = self._process(event), event["slot"]
        shared, process.shared_with_slot = process.shared_with_slot, {}
        process.choice = choice = Choice(slot, matched=shared.get(slot))
        process.shared_with_saved = {}
        if event["sim"]:
            choice.similarity, choice.kept = number(event["sim"]), number(event["keep"] or "0")
        if shared:
            closest = max(shared, key=shared.__getitem__)
            if closest != slot and (task := process.last_in_slot.get(closest)):
                task.complete()
                choice.other_slot = shared[closest], task.request.prompt_tokens

    @line("better", rf"looking for better prompt, base {_RATIOS}")
    def _searching(self, event: Event) -> None:
        process = self._process(event)
        process.is_verbose, choice = True, process.choice
        choice.similarity, choice.kept = number(event["sim"]), number(event["keep"])

    @line("lcp", rf"prompt with length (?P<held>{COUNT}), lcp = (?P<count>{COUNT}), {_RATIOS}")
    def _compared_with_saved(self, event: Event) -> None:
        saved = self._process(event).shared_with_saved
        saved[event["sim"] + event["keep"]] = int(event["count"]), int(event["held"])

    @line("better", rf"found better prompt with {_RATIOS}")
    def _found(self, event: Event) -> None:
        self._searching(event)
        process = self._process(event)
        choice, ratios = process.choice, event["sim"] + event["keep"]
        choice.matched, choice.held = process.shared_with_saved.get(ratios, (None, None))
        choice.is_from_host, choice.other_slot = True, None

    @line("failed", r"failed to load prompt from cache")
    def _unrestored(self, event: Event) -> None:
        self._process(event).choice.is_unrestored = True

    @line("available", rf"failed to find (?:{COUNT} )?available cells")
    def _no_cells(self, event: Event) -> None:
        self._process(event).choice.lacks_cells = True

    @line("lora", r"clearing cache for lora change")
    def _lora(self, event: Event) -> None:
        self._process(event).choice.changes_lora = True

    @line("oldest", r"removing oldest entry")
    @line("exceeds", rf"prompt state size {NUMBER} MiB exceeds cache size limit")
    def _evicted(self, event: Event) -> None:
        self._process(event).has_evicted = True
        self._log.evictions += 1

    # A task's prompt

    @line("launch_slot", rf"{_TASK}processing task(?:, is_child = (?P<is_child>\d))?")
    def _launch(self, event: Event) -> None:
        self._task(event, is_new=True).is_child = event["is_child"] == "1"

    @line(
        "n_ctx_slot",
        rf"{_TASK}new prompt, [^|]{{0,80}}?(?:n_prompt_tokens|task\.n_tokens) = (?P<count>{COUNT})",
    )
    def _prompt(self, event: Event) -> None:
        is_of_another_run = self._task(event).resumed_at is not None
        task = self._task(event, is_of_another_run)
        task.prompt = int(event["count"])
        self._expect_obstacles(task)

    def _expect_obstacles(self, task: Task) -> None:
        """The log is verbose enough to name a window or a state, if one is in the way."""
        if not task.is_explained:
            task.request.obstacle, task.request.may_have_opted_out = _NO_OBSTACLE, True

    @line(
        "evaluate", rf"{_TASK}need to evaluate at least [^(]{{0,60}}\(n_past = (?P<count>{COUNT}),"
    )
    def _resend(self, event: Event) -> None:
        task = self._task(event)
        task.prompt = task.matched = int(event["count"])

    @line(
        "pos_min",
        rf"{_TASK}n_past = (?P<count>{COUNT}), [\w.]{{1,32}}\(\) = (?P<held>{COUNT}), "
        rf"seq_id = {COUNT}, pos_min = -?{COUNT}(?:, n_swa = (?P<window>{COUNT}))?",
    )
    def _moved_on(self, event: Event) -> None:
        task, window = self._task(event), int(event["window"] or -1)
        task.matched, task.held = int(event["count"]), int(event["held"])
        # A recurrent state is logged as a window of 0 or 1.
        obstacle = _WINDOW.format(window) if window > 1 else _STATE if window >= 0 else _MOVED_ON
        self._blame(task, obstacle)

    @line("against", rf"{_TASK}[Cc]hecking checkpoint with [^|]{{0,40}} against (?P<at>{COUNT})\.")
    def _checkpoint_tried(self, event: Event) -> None:
        self._task(event).least_matched = int(event["at"])

    @line("restored", rf"{_TASK}restored context checkpoint")
    def _checkpoint_restored(self, event: Event) -> None:
        self._blame(self._task(event), _MOVED_ON)

    @line("forcing", rf"{_TASK}forcing full prompt re-processing")
    def _forced(self, event: Event) -> None:
        task = self._task(event)
        task.resumed_at = 0
        self._blame(task, _MOVED_ON)

    @line("end)", rf"{_TASK}kv cache rm \[(?P<count>{COUNT}), end\)")
    @line("end)", rf"{_TASK}(?:cached )?n_\w{{4,6}} = (?P<count>{COUNT}), memory_seq_rm \[")
    def _resume(self, event: Event) -> None:
        """Each batch of a prompt has such a line, and the first is where it resumed."""
        if (task := self._task(event)).resumed_at is None:
            task.resumed_at = int(event["count"])

    @line("truncate", rf"{_TASK}failed to truncate tokens (?:with position|beyond)")
    def _cleared(self, event: Event) -> None:
        task = self._task(event)
        task.matched, task.resumed_at = task.matched or task.resumed_at, 0
        self._blame(task, _CLEARED)

    # A task's end

    @line("print_timing", rf"print_timing: {_TASK}")
    def _timing(self, event: Event) -> None:
        """In older builds the times follow on lines that name no task."""
        self._process(event).timed = self._task(event)

    @line("eval", rf"(?P<of_prompt>prompt )?{_TIME}")
    def _time(self, event: Event) -> None:
        if (task := self._process(event).timed) and task.generated is None:
            if event["of_prompt"]:
                task.computed = int(event["count"])
            else:
                task.generated = int(event["count"])

    @line("acceptance", rf"draft acceptance (?:rate )?= {NUMBER} \(\s*(?P<count>{COUNT}) accepted")
    def _drafts(self, event: Event) -> None:
        if task := self._process(event).timed:
            task.accepted_drafts = int(event["count"])

    @line(
        "processing:",
        rf"{_TASK}stop processing: n_\w{{4,6}} = (?P<count>{COUNT}), truncated = (?P<cut>\d)",
    )
    def _end(self, event: Event) -> None:
        task = self._task(event)
        task.final_tokens = int(event["count"])
        if event["cut"] != "0" and not (task.discarded or task.is_cut):
            self._report(_ANSWER_CUT, f"at {task.final_tokens:,} tokens")

    # What befell requests

    @line("n_discard", rf"{_TASK}slot context shift, .{{0,80}}n_discard = (?P<count>{COUNT})")
    def _shift(self, event: Event) -> None:
        self._task(event).discarded += int(event["count"])
        self._report(_SHIFTED, f"{int(event['count']):,} tokens")

    @line(
        "truncated,", rf"{_TASK}input truncated, [^|]{{0,80}}n_prompt_tokens = (?P<count>{COUNT})"
    )
    def _cut(self, event: Event) -> None:
        task = self._task(event)
        task.prompt, task.is_cut = int(event["count"]), True
        self._report(_PROMPT_CUT, f"to {task.prompt:,} tokens")

    @line("exceeds", rf"{_ERROR}(?:(?:the )?request|input){_TOKENS} exceeds the available{_LIMIT}")
    @line("larger", rf"{_ERROR}input{_TOKENS} is larger than the max{_LIMIT}")
    def _refused(self, event: Event) -> None:
        sizes = event["count"] and event["limit"] and (int(event["count"]), int(event["limit"]))
        self._report(_REFUSED, "{:,} tokens, where {:,} fit".format(*sizes) if sizes else "")

    @line("large", rf"{_ERROR}input{_TOKENS} is too large to process")
    def _over_batch(self, _: Event) -> None:
        self._report(_OVER_BATCH)

    @line("shift", rf"{_ERROR}context shift (?:is disabled|cannot be used)")
    def _unshifted(self, _: Event) -> None:
        self._report(_ANSWER_CUT)

    @line("exceeded.", rf"{_ERROR}Context size has been exceeded")
    @line("increasing", rf"{_ERROR}Input prompt is too big compared to KV size")
    def _aborted(self, _: Event) -> None:
        self._report(_ABORTED)

    @line("purging", rf"purging slot {COUNT} with (?P<count>{COUNT}) tokens")
    def _purged(self, event: Event) -> None:
        self._report(_PURGED, f"{int(event['count']):,} tokens")

    @line("free", r"failed to find free space in the KV cache")
    def _no_room(self, _: Event) -> None:
        self._report(_NO_ROOM)


@functools.lru_cache(maxsize=64)  # requests share the text
def _for_ollama(advice: str) -> str:
    for option, setting in _UNDER_OLLAMA.items():
        advice = advice.replace(option, setting)
    return advice
