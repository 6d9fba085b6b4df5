"""SGLang's lines. Each rank logs its own pools, and its GB are GiB."""

import re

from kvcache.servers.logs import python_servers
from kvcache.servers.logs.events import COUNT, NUMBER, REST, Event, Lines, prefix
from kvcache.servers.logs.loads import FORMAT, Load, Pool, to_bytes
from kvcache.servers.logs.record import Incident, Log, Request

_CACHING_OFF = Incident(
    "the radix cache is off, so nothing is reused",
    "Start SGLang without --disable-radix-cache, if it supports that for the model",
)
_RETRACTED = Incident(
    "running requests were evicted from a full cache, and computed again",
    "Raise --mem-fraction-static or --schedule-conservativeness, or lower --max-running-requests",
)
_PROMPT_CUT = Incident(
    "a prompt was cut to fit the context",
    "Raise --context-length, or --mem-fraction-static if the cache is the limit",
)
_IS = r"'?(?:=|: )"  # the arguments are printed as a call, or as a dict
_RANK = re.compile(r"\b(?:DP|PP|TP)\d+\b")

line = Lines()


class Reader:
    def __init__(self, log: Log, server: python_servers.Reader) -> None:
        self._log, self._loads, self._server = log, log.loads, server

    def _load(self) -> Load:
        return self._server.progress("SGLang")

    def _add_pool(
        self, event: Event, kind: str, cells: int | None, formats: dict[str, str]
    ) -> None:
        if self._loads.is_serving or self._loads.current.failed:
            self._loads.next()
        self._load()
        sizes = re.findall(rf"size:\s+({NUMBER})\s*GB", event[0])
        nbytes = sum(to_bytes(size, "GiB") for size in sizes)
        self._loads.add_pool(Pool(kind, nbytes, cells, None, formats))
        if ranks := _RANK.findall(prefix(event)):
            self._loads.add_buffer(" ".join(ranks), nbytes)

    @line(
        "server_args=",
        rf"server_args=(?:ServerArgs\(|\{{)(?:'?model_path{_IS}'(?P<model>[^'\n]{{0,500}})')?",
    )
    def _start(self, event: Event) -> None:
        self._server.finish()
        self._server.start("SGLang").model = event["model"]

    @line("page_size", rf"page_size(?<!\wpage_size){_IS}(?P<count>{COUNT}),")
    def _page_size(self, event: Event) -> None:
        if self._log.server == "SGLang" and self._server.is_loading:
            self._load().block_size = int(event["count"])

    @line("disable_radix_cache", rf"disable_radix_cache{_IS}(?P<is_off>True|False)")
    def _caching(self, event: Event) -> None:
        self._load().prefix_caching = event["is_off"] == "False"
        if event["is_off"] == "True":
            self._server.note_of_load(_CACHING_OFF)

    @line("Radix", r"Radix cache is disabled")
    def _caching_disabled(self, _: Event) -> None:
        self._load().prefix_caching = False

    @line(
        "#tokens:",
        rf"KV Cache is allocated\. (?:dtype: (?:torch\.)?(?P<type>{FORMAT}), )?"
        rf"#tokens: (?P<count>{COUNT}), (?:K size: {NUMBER} GB, (?P<v>V)|KV) size: {NUMBER} GB",
    )
    def _pool(self, event: Event) -> None:
        name = event["type"] and python_servers.format_named(event["type"])
        formats = dict.fromkeys("KV" if event["v"] else "K", name) if name else {}
        kind = "window" if "SWA" in prefix(event) else "full"
        self._add_pool(event, kind, int(event["count"]), formats)
        load = self._loads.current
        load.tokens = max(load.tokens or 0, int(event["count"]))

    @line("SWAKVPool", rf"swa size: (?P<window>{COUNT}), full size: (?P<full>{COUNT})")
    def _window(self, event: Event) -> None:
        """Older releases say only afterwards which pool is the window's."""
        for pool in self._loads.current.pools[-2:]:
            if pool.cells == int(event["window"]) != int(event["full"]):
                pool.kind = "window"

    @line("Mamba", rf"Mamba Cache is allocated\. max_mamba_cache_size: (?P<count>{COUNT}),{REST}")
    def _state(self, event: Event) -> None:
        self._add_pool(event, "recurrent", int(event["count"]), {})

    @line("max_total_num_tokens=", rf"max_total_num_tokens=(?P<count>{COUNT}), chunked")
    def _tokens(self, event: Event) -> None:
        self._load().tokens = int(event["count"])

    @line("fired", r"The server is fired up")
    def _ready(self, _: Event) -> None:
        self._load()
        self._loads.is_serving = True

    @line("Scheduler", r"Scheduler hit an exception")
    def _exception(self, _: Event) -> None:
        """Its traceback follows."""
        self._load()
        if self._loads.is_serving:
            self._server.crash()
        else:
            self._server.fail()

    @line("sigquit dead.", r"Received sigquit from a child process|scheduler is dead\.")
    def _child_died(self, _: Event) -> None:
        if self._server.is_loading:
            self._server.fail()

    @line("#cached-token:", rf"#new-token: (?P<new>{COUNT}), #cached-token: (?P<cached>{COUNT}),")
    def _prefill(self, event: Event) -> None:
        self._log.server, self._log.has_batches = "SGLang", True
        self._log.add(Request(int(event["new"]) + int(event["cached"]), int(event["cached"])))

    @line("Retract happened.", r"KV cache pool is full\. Retract|Decode out of memory happened\.")
    def _retraction(self, _: Event) -> None:
        self._log.report(_RETRACTED)

    @line("Truncating", rf"input \((?P<count>{COUNT}) tokens\) is longer [^\n]{{0,120}}Truncating")
    @line("Truncated.", rf"Truncated\. len\(req\.origin_input_ids\)=(?P<count>{COUNT})")
    def _cut(self, event: Event) -> None:
        self._log.report(_PROMPT_CUT, f"of {int(event['count']):,} tokens")
