"""What `kvcache check URL` says of llama-server with real weights, healthy and with stale hits."""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import MissingPeer, Table, peer

WEIGHTS = "F16", "Q8_0", "Q4_0"
OPTIONS = "--prompt-tokens 200 --answer-tokens 32 --max-requests 115 --max-seconds 3600"


def real_verdicts() -> Table:
    if not shutil.which("llama-server"):
        raise MissingPeer("llama-server")
    real_weights = peer("tests.integration.real_weights")
    servers = peer("tests.integration.model_servers")
    stale_server = peer("tests.integration.stale_proxy").stale_llama_server
    table = Table(
        "Verdicts on real weights",
        f"`kvcache check URL {OPTIONS}` on llama-server with SmolLM2-135M-Instruct, once a row. "
        "*Stale* is behind a proxy that changes one stretch of 5% of the words in each prompt that "
        "hits the cache. The gaps are the probes' own, and the limit is that for rounding.",
        ["weights", "cache", "resend", "next turn", "warm output", "gaps", "limit"],
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for weights in WEIGHTS:
            model = real_weights.write(folder / "model.gguf", weights)
            for cache, server in ("healthy", servers.llama_server), ("stale", stale_server):
                with server(folder, model) as url:
                    report = servers.check(url, *OPTIONS.split())
                table.add(weights, cache, *_cells(report))
                print(
                    *table.rows[-1], report["questions"]["warm output"]["reason"], file=sys.stderr
                )
    return table


def _cells(report: dict) -> list[str]:
    questions = (report["questions"][name] for name in ("resend", "next turn", "warm output"))
    gaps = [each["logprob_gap"] for each in report["probes"] if each["logprob_gap"] is not None]
    answers = [each["answer"] for each in questions]
    return [*answers, f"{min(gaps):.2f} to {max(gaps):.2f}", f"{report['logprob_limit']:.2f}"]
