"""Read the log of llama.cpp, Ollama, vLLM or SGLang: what was allocated, and what was reused.

Each engine's reader writes what its lines state into one `Log`, and `verdict` judges that.
A line that no reader understands leaves a thing unknown.
"""

from typing import TextIO

from kvcache.errors import InvalidInputError
from kvcache.servers.logs import llama_cpp, llama_server, ollama, python_servers, sglang, vllm
from kvcache.servers.logs.events import Events
from kvcache.servers.logs.record import Log

LARGEST_LOG = 2 << 30
_MOST_LOAD_LINES = 500_000  # a load has about ten
_MOST_REQUESTS = 2_000_000


def read_log(text: TextIO) -> Log:
    log = Log()
    tasks, python_server = llama_server.Reader(log), python_servers.Reader(log)
    readers = [
        (llama_cpp.Reader(log), llama_cpp.line),
        (tasks, llama_server.line),
        (ollama.Reader(log), ollama.line),
        (python_server, python_servers.line),
        (vllm.Reader(log, python_server), vllm.line),
        (sglang.Reader(log, python_server), sglang.line),
    ]
    for _ in Events(readers).read(text):
        if log.loads.lines > _MOST_LOAD_LINES or len(log.requests) > _MOST_REQUESTS:
            raise InvalidInputError(
                f"the log has more lines about caches than the limit of {_MOST_LOAD_LINES:,}, or "
                f"more than {_MOST_REQUESTS:,} requests; give a part"
            )
    tasks.finish()
    python_server.finish()
    log.ends_in_a_load = python_server.is_loading
    log.loads.finish()
    return log
