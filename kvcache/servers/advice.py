"""The likely cause of a finding, and the setting that helps on each server."""

from kvcache.servers import probes
from kvcache.servers.agenda import Probe
from kvcache.servers.discovery import LLAMA_SERVER, OLLAMA, OTHER

_MOVED_ON = (
    "The likely cause is a sliding window or a recurrent state: the answer has moved it on, and "
    "the server kept no checkpoint to go back to."
)
_KEEP_CHECKPOINTS = {
    LLAMA_SERVER: "Raise --ctx-checkpoints above 0, or for a window model add --swa-full, which "
    "takes more memory.",
    OLLAMA: "Ollama's own engine has no setting for this. llama-server keeps checkpoints, and "
    "Ollama runs GGUF models through it from 0.30 on.",
    OTHER: "Look for a setting that keeps checkpoints or the whole window, such as SGLang's "
    "--disable-hybrid-swa-memory or vLLM's --disable-hybrid-kv-cache-manager.",
}
_NO_CACHE = (
    "The likely cause is that prompt caching is off, or that the request met another slot or "
    "replica than the one that holds its prompt."
)
_TURN_ON = {
    LLAMA_SERVER: "Leave out --no-cache-prompt and --cache-ram 0, and try -np 1.",
    OLLAMA: "Keep the model loaded with OLLAMA_KEEP_ALIVE, and if others use the server, raise "
    "OLLAMA_NUM_PARALLEL.",
    OTHER: "Turn prefix caching on (vLLM: --enable-prefix-caching; SGLang: no "
    "--disable-radix-cache; OpenVINO Model Server: --enable_prefix_caching true), and have any "
    "load balancer keep a conversation on one replica.",
}
_REWRITTEN = (
    "A resend is reused, so the likely cause is a chat template or a tokenizer that gives the "
    "earlier answer other tokens than were generated, on a model that cannot go back."
)
_TURN_OFF = {
    LLAMA_SERVER: 'Until it is fixed, send "cache_prompt": false, or start with --no-cache-prompt.',
    OLLAMA: "Ollama cannot turn its cache off. Try OLLAMA_KV_CACHE_TYPE=f16, and a newer version.",
    OTHER: "Until it is fixed, turn prefix caching off (vLLM: --no-enable-prefix-caching; SGLang: "
    "--disable-radix-cache; OpenVINO Model Server: --enable_prefix_caching false).",
}


def on_lost_reuse(server: str, probe: Probe, others_hit: bool) -> str:
    """`others_hit` says whether any other resend or next turn was reused."""
    if not others_hit:
        return f"{_NO_CACHE} {_TURN_ON[server]}"
    cause = _REWRITTEN if probe.function is probes.next_turn else _MOVED_ON
    return f"{cause} {_KEEP_CHECKPOINTS[server]}"


def on_wrong_output(server: str, probe: Probe) -> str:
    cause = {
        probes.side_by_side: "requests in one batch see each other's cells or state",
        probes.return_after_another: "another prompt's rows or state were taken for this one's",
        probes.parting: "rows or state from beyond the shared part were kept",
    }.get(
        probe.function,
        "the server resumed from a recurrent state or a window that belongs to another position, "
        "such as one that the earlier answer had moved on",
    )
    return f"The likely cause is that {cause}. {_TURN_OFF[server]}"
