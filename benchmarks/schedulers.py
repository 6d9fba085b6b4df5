"""The tokens that vLLM's schedulers compute on a kvcache, and on their own manager."""

from benchmarks.harness import Table, peer, times


def schedulers() -> Table:
    peer("vllm")
    from tests.integration.vllm_engine.traffic import COMPARISONS, compare

    table = Table(
        "Under vLLM's schedulers",
        "The tokens that are computed, drafts included, when vLLM's scheduler runs on "
        "[kvcache](vllm.md) and on its own manager, with ample room and a pretend model. The first "
        "three rows are 16 chats of 4 turns that share 70 tokens, and the others have one turn. "
        "Scheduling is asynchronous but in the first row. A pass has up to 8 requests and 128 "
        "tokens; in the burst, all 16 prompts fit in one. Every answer equals a cold run's.",
        ["traffic", "kvcache", "over vLLM's", "passes, over vLLM's"],
    )
    for name in COMPARISONS:
        ours, theirs = compare(name)
        ratios = (times(ours[count] / theirs[count]) for count in ("computed", "passes"))
        table.add(name, ours["computed"], *ratios)
    return table
