"""Ollama's own lines: its server, its Go runners and its MLX runner.

Where it runs llama.cpp or llama-server, their lines stand in the same log and have their readers.
"""

import re
from typing import NamedTuple

from kvcache.servers.logs.events import COUNT, NUMBER, REST, Event, Lines
from kvcache.servers.logs.loads import FORMAT, Load, to_bytes
from kvcache.servers.logs.record import Incident, Log, Request

_LONGER = "Raise num_ctx or OLLAMA_CONTEXT_LENGTH"
_PROMPT_CUT = Incident("a prompt was cut to fit the context", _LONGER)
_MESSAGES_CUT = Incident("a chat's oldest messages were dropped to fit the context", _LONGER)
_SHIFTED = Incident("the context filled up, and its older tokens were dropped", _LONGER)
_NO_ROOM = Incident("the cache had no room for a batch", "Lower OLLAMA_NUM_PARALLEL, or upgrade")

_CANNOT_GO_BACK = (
    "Ollama's own engine cannot go back once an answer has pushed a sliding window or a recurrent "
    "state on. No setting helps; llama-server keeps checkpoints for this, and Ollama runs it from "
    "0.30 on"
)
_RESEND = f"it has the length of the prompt before it, in tokens and in bytes. {_CANNOT_GO_BACK}"
_PERHAPS_A_RESEND = (
    "it has the length of the prompt before it, but the log does not show that it is the same "
    f"prompt. If it is: {_CANNOT_GO_BACK}"
)
_NO_SNAPSHOT = (
    "the MLX runner had no snapshot of the model's state near there. It has no setting for this; "
    "a GGUF model runs on llama-server, which has"
)
_UNRESTORED = (
    "the MLX runner failed to restore its cache, and freed all of it. No setting helps; upgrade, "
    "or use a GGUF model"
)

line = Lines()


class _Length(NamedTuple):
    tokens: int
    nbytes: int | None


class Reader:
    def __init__(self, log: Log) -> None:
        self._log, self._loads = log, log.loads
        self._committed: Load | None = None
        self._estimated: Load | None = None
        self._last_in_slot: dict[str, _Length] = {}
        self._prompt_bytes: list[int] = []  # of the requests that have not yet got a slot
        self._has_freed = False

    # Loads

    @line('msg="server', r'msg="server config"')
    def _server(self, _: Event) -> None:
        self._log.server, self._loads.setting_of_server = "Ollama", {}
        self._loads.next()
        self._loads.begin()

    @line("OLLAMA_KV", rf"OLLAMA_KV_CACHE_TYPE:(?P<type>{FORMAT})")
    def _setting(self, event: Event) -> None:
        self._loads.setting_of_server = dict.fromkeys("kv", event["type"].lower())
        self._loads.next()
        self._loads.current.asked |= self._loads.setting_of_server

    @line('msg="starting', rf'msg="starting (?:runner|llama.server)"(?=(?P<command>{REST}))')
    def _runner(self, event: Event) -> None:
        command = event["command"]
        if "--port" in command and "--model" not in command:  # it only looks for GPUs
            return
        load = self._begin_runner()
        # Where Ollama runs a model through llama.cpp, its own sizes are estimates made beforehand.
        self._estimated = load if "cmd=" in command and "--ollama-engine" not in command else None
        if option := re.search(rf"--kv-cache-type\s+({FORMAT})", command):
            load.asked = dict.fromkeys("kv", option[1].lower()) | load.asked

    @line("mlx", r'msg="starting mlx runner subprocess"(?: model=(?P<model>\S{1,200}))?')
    def _mlx_runner(self, event: Event) -> None:
        """It logs no size, and takes no format."""
        load = self._begin_runner()
        load.model, load.asked, self._loads.is_announced = event["model"], {}, True

    def _begin_runner(self) -> Load:
        self._log.server, self._last_in_slot, self._prompt_bytes = "Ollama", {}, []
        self._loads.next()
        return self._loads.current

    @line("KvCacheType", r"Operation:(?P<operation>\w+)[^}]{0,400}?KvCacheType:(?P<type>\w{0,32})")
    def _load_request(self, event: Event) -> None:
        """Two processes write the log, so the last request may stand after the sizes it led to."""
        if event["operation"] == "close":
            return
        if self._committed is self._loads.current:
            self._loads.next()
        self._loads.current.requested = event["type"] or "f16"
        if event["operation"] == "commit":
            self._committed = self._loads.current

    @line('msg="kv', r'level=DEBUG source=\S{1,64} msg="kv cache"')
    def _trial(self, _: Event) -> None:
        """Ollama tries layouts out before it commits to one. Their sizes do not count."""

    @line(
        'msg="kv',
        rf'msg="kv cache" device=(?P<on>\S{{1,64}}) size="(?P<size>{NUMBER}) (?P<unit>[KMGT]iB|B)"',
    )
    def _device(self, event: Event) -> None:
        load = self._loads.current
        if not (self._estimated is load or load.pools):
            load.devices.pop(event["on"], None)
            self._loads.add_buffer(event["on"], to_bytes(event["size"], event["unit"]))

    @line(
        "level=WARN",
        r'level=WARN [^\n"]{0,80}msg="(?P<text>[^\n"]{0,80}'
        rf"(?i:kv(?: |_)cache|flash(?: |_)attention){REST})",
    )
    def _warning(self, event: Event) -> None:
        if "find a kv cache slot" in event["text"]:
            self._log.report(_NO_ROOM)
            return
        self._loads.next()
        self._loads.warn(event["text"].replace('"', ""))
        if asked := re.search(rf"\btype=({FORMAT})", event["text"]):
            self._loads.current.asked = dict.fromkeys("kv", asked[1].lower())

    @line(
        "error=",
        r'msg="(?:error loading llama server|Load failed)"'
        r'[^\n]{0,400}?error="(?P<why>[^\n]{1,500})"',
    )
    def _failure(self, event: Event) -> None:
        self._loads.fail(event["why"])

    @line("started ready", r"llama.(?:runner|server) started in|mlx runner is ready")
    def _ready(self, _: Event) -> None:
        self._loads.is_serving = True

    # Requests to a Go runner, which are logged with OLLAMA_DEBUG=1

    @line('msg="completion', rf'msg="completion request" images={COUNT} prompt=(?P<count>{COUNT}) ')
    def _completion(self, event: Event) -> None:
        self._prompt_bytes = [*self._prompt_bytes[-1:], int(event["count"])]

    @line(
        'msg="loading',
        rf'msg="loading cache slot" id=(?P<slot>{COUNT}) cache=(?P<held>{COUNT}) '
        rf"prompt=(?P<count>{COUNT}) used=(?P<used>{COUNT}) ",
    )
    def _slot(self, event: Event) -> None:
        """It does not say how much matched, so only lengths can suggest that a miss is a resend."""
        count, held, used = int(event["count"]), int(event["held"]), int(event["used"])
        sizes, self._prompt_bytes = self._prompt_bytes, []
        length = _Length(count, sizes[0] if len(sizes) == 1 else None)
        earlier, self._last_in_slot[event["slot"]] = self._last_in_slot.get(event["slot"]), length
        request = Request(count, used, parts_at=used)
        request.earlier_tokens = min(earlier.tokens, held) if earlier else held
        if not used and earlier and earlier.tokens == count < held:
            # Where a token is a byte, equal bytes say no more than equal tokens.
            if length == earlier and (length.nbytes or 0) > 2 * count:
                request.matched_tokens, request.obstacle = count, _RESEND
            elif None in (length.nbytes, earlier.nbytes) or length == earlier:
                request.suspicion = _PERHAPS_A_RESEND
        self._log.server = "Ollama"
        self._log.add(request)

    # Requests to the MLX runner

    @line("freeing", r"failed to restore cache, freeing all caches")
    def _freed(self, _: Event) -> None:
        self._has_freed = True

    @line(
        "matched=",
        rf'cache (?:hit|miss)"? total=(?P<count>{COUNT}) matched=(?P<matched>{COUNT}) '
        rf"cached=(?P<used>{COUNT}) ",
    )
    def _lookup(self, event: Event) -> None:
        count, matched = int(event["count"]), int(event["matched"])
        earlier, self._last_in_slot[""] = self._last_in_slot.get(""), _Length(count, None)
        request = Request(count, int(event["used"]), matched_tokens=matched, parts_at=matched)
        request.obstacle = _UNRESTORED if self._has_freed else _NO_SNAPSHOT
        request.earlier_tokens = earlier.tokens if earlier else None
        self._log.server, self._has_freed = "Ollama", False
        self._log.add(request)

    # What befell requests

    @line(
        "truncating",
        rf'truncating input prompt"?(?: limit=(?P<limit>{COUNT}) prompt=(?P<count>{COUNT}) )?',
    )
    def _cut(self, event: Event) -> None:
        example = event["count"] and f"{int(event['count']):,} tokens to {int(event['limit']):,}"
        self._log.report(_PROMPT_CUT, example or "")

    @line("truncating", r"truncating input messages which exceed context length")
    def _messages_cut(self, _: Event) -> None:
        self._log.report(_MESSAGES_CUT)

    @line("shifting", r"context limit hit - shifting")
    def _shift(self, _: Event) -> None:
        self._log.report(_SHIFTED)
