"""What the log of llama.cpp, Ollama or vLLM says was allocated, and what its requests reused."""

from typing import NamedTuple, TextIO

from kvcache.errors import InvalidInputError
from kvcache.servers.logs import loads, requests
from kvcache.servers.logs.events import Events

LARGEST_LOG = 2 << 30
_MOST_LOAD_LINES = 500_000  # a load has about ten
_MOST_REQUESTS = 2_000_000


class Log(NamedTuple):
    loads: list[loads.Load]
    requests: list[requests.Request]
    is_quiet: bool
    """Whether it is llama-server's, at a verbosity that leaves the caches out."""


def read_log(text: TextIO) -> Log:
    load_reader, request_reader, load_lines = loads.Reader(), requests.Reader(), 0
    for name, event in Events(loads.LINES | requests.LINES).read(text):
        if name in requests.LINES:
            request_reader.take(name, event)
            load_reader.note_serving()
        else:
            load_reader.take(name, event)
            load_lines += 1
            if name in loads.RESTARTS:
                request_reader.restart()
        if load_lines > _MOST_LOAD_LINES or len(request_reader) > _MOST_REQUESTS:
            raise InvalidInputError(
                f"the log has more lines about caches than the limit of {_MOST_LOAD_LINES:,}, or "
                f"more than {_MOST_REQUESTS:,} requests; give a part"
            )
    return Log(load_reader.loads(), request_reader.requests(), load_reader.is_quiet)
