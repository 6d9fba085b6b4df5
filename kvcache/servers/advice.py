"""Each cause in words, and the setting that helps on each server."""

from kvcache.servers.discovery import LLAMA_SERVER, OLLAMA, OTHER
from kvcache.servers.report import Cause

_CAUSES = {
    Cause.NO_CACHE: "prompt caching is off, unless each request met another of many replicas",
    Cause.REPLICAS: "requests go to several replicas or slots, each with a cache of its own",
    Cause.TEMPLATE: "the chat template does not keep the earlier text as it was",
    Cause.NO_CHECKPOINT: "the answer moves a sliding window or a recurrent state on, and the "
    "server keeps no checkpoint to go back to",
    Cause.WHOLE_PROMPTS: "the cache reuses only whole prompts",
    Cause.MOVED_STATE: "the server resumes from a recurrent state or a window that the earlier "
    "answer has moved on",
    Cause.KEPT_TOO_MUCH: "rows or state from beyond the shared part are kept",
    Cause.RESTORE: "a prompt that others have pushed aside, as to another tier, comes back wrong",
    Cause.BATCH: "requests in one batch see each other's cells or state",
}
_SETTINGS = {
    Cause.NO_CACHE: {
        LLAMA_SERVER: "Leave out --no-cache-prompt and --cache-ram 0, and try -np 1.",
        OLLAMA: "Keep the model loaded with OLLAMA_KEEP_ALIVE, and if others use the server, "
        "raise OLLAMA_NUM_PARALLEL.",
        OTHER: "Turn prefix caching on (vLLM: --enable-prefix-caching; SGLang: no "
        "--disable-radix-cache; OpenVINO Model Server: --enable_prefix_caching true; "
        "transformers serve: --continuous-batching).",
    },
    Cause.REPLICAS: {OTHER: "Have the load balancer keep a conversation on one replica."},
    Cause.TEMPLATE: {
        LLAMA_SERVER: "Give --chat-template-file a template that only appends.",
        OLLAMA: "Give the Modelfile a TEMPLATE that only appends.",
        OTHER: "Use a template that only appends (vLLM and SGLang: --chat-template).",
    },
    Cause.NO_CHECKPOINT: {
        LLAMA_SERVER: "Raise --ctx-checkpoints above 0, or for a window model add --swa-full, "
        "which takes more memory.",
        OLLAMA: "Ollama's own engine has no setting for this. llama-server keeps checkpoints, and "
        "Ollama runs GGUF models through it from 0.30 on.",
        OTHER: "Look for a setting that keeps checkpoints or the whole window, such as SGLang's "
        "--disable-hybrid-swa-memory or vLLM's --disable-hybrid-kv-cache-manager.",
    },
}
_TURN_OFF = {
    LLAMA_SERVER: 'Until it is fixed, send "cache_prompt": false, or start with --no-cache-prompt.',
    OLLAMA: "Ollama cannot turn its cache off. Try OLLAMA_KV_CACHE_TYPE=f16, and a newer version.",
    OTHER: "Until it is fixed, turn prefix caching off (vLLM: --no-enable-prefix-caching; SGLang: "
    "--disable-radix-cache; OpenVINO Model Server: --enable_prefix_caching false).",
}


def on_lost_reuse(server: str, cause: Cause | None) -> str:
    if not cause:
        return ""
    settings = _SETTINGS.get(cause, {})
    setting = settings.get(server) or settings.get(OTHER, "")
    return f"The likely cause is that {_CAUSES[cause]}. {setting}".strip()


def on_caching_that_may_be_off(server: str) -> str:
    return f"Rule out the first: {_SETTINGS[Cause.NO_CACHE][server]}"


def on_wrong_output(server: str, cause: Cause | None) -> str:
    if not cause:
        return _TURN_OFF[server]
    return (
        f"A resend after a short answer is right, so the likely cause is that {_CAUSES[cause]}. "
        f"{_TURN_OFF[server]}"
    )


def on_lost_middle(server: str) -> str:
    setting = "--cache-reuse asks for" if server == LLAMA_SERVER else "a setting must ask for"
    return (
        "When a prompt loses its middle, the server reuses the part after the gap. Those rows were "
        f"computed with the middle in view, so the answer is not a cold run's. This is an "
        f"approximation that {setting}, and no finding."
    )
