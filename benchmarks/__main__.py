"""Run the benchmarks: all of them, or those named."""

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import (
    attach,
    attention,
    batches,
    calibrated,
    chats,
    codecs,
    conversations,
    crowds,
    history,
    oracle,
    prefixes,
    quality,
    real_verdicts,
    routing,
    schedulers,
    soak,
    startup,
    steps,
    store,
    traces,
    verdicts,
)
from benchmarks.harness import MissingPeer, Table, peer

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
BENCHMARKS = {
    run.__name__: run
    for run in (
        *(attention.fastest, attention.decode, attention.formats, batches.short, batches.shared),
        *(attention.threads, attention.prefill, codecs.codecs),
        prefixes.prefixes,
        steps.batches,
        *(crowds.growth, startup.startup, soak.soak, real_verdicts.real_verdicts),
        *(quality.quality, calibrated.calibrated),
        *(attach.attach, attach.cuts, store.store, store.document),
        store.transfer,
        *(
            conversations.conversations,
            schedulers.schedulers,
            traces.checkpoints,
            traces.eviction,
            traces.traffic,
            traces.replay,
            chats.chats,
        ),
        routing.routing,
        oracle.mutants,
        history.history,
        verdicts.verdicts,
    )
}
PACKAGES = ("numpy", "numba", "llama-cpp-python", "torch", "transformers", "vllm")


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    named = re.search(r"model name\s*: (.*)", cpuinfo)
    extensions = [name.upper() for name in ("avx2", "avx512f") if f" {name} " in cpuinfo]
    installed = {
        each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()
    }
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    parts = [named[1] if named else platform.machine(), f"{os.cpu_count()} cores", *extensions]
    return (
        f"{', '.join(parts)}; {platform.system()}, Python {platform.python_version()}, {versions}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--write", action="store_true", help=f"put the tables in docs/{PAGE.name}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    names = arguments.names or list(BENCHMARKS)
    if len(names) == 1:
        _run(names[0], arguments.write)
        return
    # A process each: vLLM patches torch and runs with the hub off, which others need.
    for name in names:
        command = [sys.executable, "-m", "benchmarks", name, *["--write"] * arguments.write]
        subprocess.run(command, check=True)


def _run(name: str, write: bool) -> None:
    try:
        table = BENCHMARKS[name]()
        print(table.markdown(), f"Measured on: {machine()}.\n", sep="\n", flush=True)
        if write:
            _write(name, table)
    except MissingPeer as missing:
        print(f"SKIPPED {name}: {missing} is not installed\n", file=sys.stderr)


def _write(name: str, table: Table) -> None:
    section = table.markdown()
    if table.draw:
        figure = peer("matplotlib.figure").Figure(figsize=(7, 4), layout="constrained")
        table.draw(figure.subplots())
        (PAGE.parent / "plots").mkdir(exist_ok=True)
        figure.savefig(PAGE.parent / "plots" / f"{name}.png", dpi=100)
        section += f"\n![{table.title}](plots/{name}.png)\n"
    page = _replace(PAGE.read_text("utf-8"), "machine", f"Measured on: {machine()}.\n")
    PAGE.write_text(_replace(page, name, section), "utf-8")


def _replace(page: str, name: str, text: str) -> str:
    """Put `text` between the page's two markers for `name`, adding them if they are new."""
    opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
    before, found, rest = page.partition(opening)
    return (
        (before if found else before + "\n") + opening + text + closing + rest.partition(closing)[2]
    )


main()
