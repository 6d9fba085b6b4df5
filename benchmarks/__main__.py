"""Run the benchmarks: all of them, or those named."""

import argparse
import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

from benchmarks import attention, bookkeeping, soak
from benchmarks.harness import MissingPeer

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
BENCHMARKS = {
    run.__name__: run
    for run in (attention.decode, bookkeeping.index, bookkeeping.step, bookkeeping.crowd, soak.soak)
}
PACKAGES = ("numpy", "numba", "llama-cpp-python")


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
    print(machine(), end="\n\n")
    page = PAGE.read_text() if arguments.write else ""
    for name in arguments.names or BENCHMARKS:
        try:
            section = BENCHMARKS[name]().markdown()
        except MissingPeer as missing:
            print(f"SKIPPED {name}: {missing} is not installed\n", file=sys.stderr)
            continue
        print(section, flush=True)
        page = _replace(_replace(page, name, section), "machine", f"Measured on: {machine()}.\n")
        if arguments.write:
            PAGE.write_text(page)


def _replace(page: str, name: str, text: str) -> str:
    """Put `text` between the page's two markers for `name`, adding them if they are new."""
    opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
    before, found, rest = page.partition(opening)
    return (
        (before if found else before + "\n") + opening + text + closing + rest.partition(closing)[2]
    )


main()
