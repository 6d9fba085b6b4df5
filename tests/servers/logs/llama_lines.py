"""Lines in the wording of llama-server at commit 0c1e570, for requests whose truth is given."""

import itertools

READY = (
    "I srv    load_model: initializing, n_slots = 2, n_ctx_slot = 65536, kv_unified = 'true'\n"
    "I srv  llama_server: model loaded\n"
    "I srv  llama_server: listening on http://127.0.0.1:8080\n"
)
EVICTION = (
    "W srv         alloc:  - making room for prompt cache entry, removing oldest entry "
    "(size = 911.250 MiB)\n"
)
FORCED = (
    "forcing full prompt re-processing due to lack of cache data (likely due to SWA or "
    "hybrid/recurrent memory)"
)
_TASKS = itertools.count(1)


def start(verbosity=3):
    return (
        f"I cmn  common_param: common_params_print_info: verbosity = {verbosity} (adjust with the "
        "`-lv N` CLI arg)\nI srv    load_model: loading model 'm.gguf'\n"
    )


def request(prompt, matched=0, held=0, *, reused=None, loud=False, slot=0, before="", **more):
    """`matched` of the `held` tokens in the slot begin the prompt. The answer has 20 tokens.

    `before` follows the choice of the slot. `during` are lines of the task, and `surplus` drafts
    are accepted past its end.
    """
    reused, task = matched if reused is None else reused, next(_TASKS)

    def say(function, text, task=task):
        return f"I slot {function:>12}: id {slot:2} | task {task} | {text}\n"

    share, log = matched / prompt, ""
    if loud and held:
        text = f" - checking sim = {share:.3f} ({matched}/{prompt}) > 0.100"
        log += say("get_availabl", text, -1)
    how = "LRU, t_last = 77"
    if share > 0.1:
        how = (
            f"LCP similarity, f_sim_best = {share:.3f} (> 0.100 thold), "
            f"f_keep = {matched / held:.3f}"
        )
    log += say("get_availabl", f"selected slot by {how}", -1) + before
    log += say("launch_slot_", "processing task, is_child = 0")
    if loud:
        text = f"new prompt, n_ctx_slot = 65536, n_keep = 0, task.n_tokens = {prompt}"
        log += say("operator()", text)
    log += "".join(say("operator()", text) for text in more.get("during", ()))
    if loud:
        log += say("operator()", f"cached n_tokens = {reused}, memory_seq_rm [{reused}, end)")
    log += say("print_timing", f"prompt eval time =  90.00 ms / {prompt - reused:5} tokens (")
    log += say("print_timing", "       eval time =  50.00 ms /    20 tokens (")
    if "surplus" in more:
        log += say("print_timing", "draft acceptance = 0.75000 (   15 accepted /    20 generated)")
    final = prompt + 19 + more.get("surplus", 0)
    return log + say("release", f"stop processing: n_tokens = {final}, truncated = 0")


def parting(lengths, at, **options):
    """Prompts of these lengths, each of which shares `at` tokens with the one before."""
    first = request(lengths[0], loud=options.get("loud", False))
    pairs = itertools.pairwise(lengths)
    return first + "".join(request(now, at, earlier + 19, **options) for earlier, now in pairs)
